"""Loading a pretrained network, without its head, from torchvision, timm or Hugging Face.

An *architecture* is plain values from which the same network is built again, with no download.
"""

import importlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from metalearn.core.errors import InputError, MetalearnError, first_line, require_choice
from metalearn.nn.head import head_candidates

_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


def architecture_of(name: str) -> dict[str, Any]:
    """Reads only the model's small configuration files."""
    with _loading(name):
        library = _library_of(name)
        if library == "torchvision":
            return _torchvision_architecture(name.removeprefix("torchvision/"))
        return _timm_architecture(name) if library == "timm" else _transformers_architecture(name)


def preprocessing_of(name: str) -> dict[str, Any]:
    return architecture_of(name)["preprocessing"]


def backbone(
    architecture: Mapping[str, Any], name: str | None, weights: str | None
) -> torch.nn.Module:
    """With the weights of the model ``name``, or of the file ``weights``, or else random ones."""
    library = architecture["library"]
    require_choice("The library", library, ("torchvision", "timm", "transformers"))
    if weights is not None and library != "torchvision":
        raise InputError(
            "weights is for torchvision's models. Give the model's folder as name.",
            argument="weights",
        )
    with _loading(name or library):
        if library == "transformers":
            return _transformers_backbone(architecture["config"], name)
        if library == "timm":
            require_choice("The timm model", architecture["model"], _import("timm").list_models())
            source = architecture["model"] if name is None else _timm_source(name)
            options = {**architecture["arguments"], "num_classes": 0}
            return _import("timm").create_model(source, pretrained=name is not None, **options)
        return _torchvision_backbone(architecture["model"], name is not None, weights)


def tokenizer_of(name: str) -> Any:
    with _loading(name):
        return _import("transformers").AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _import(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise InputError(
            f"This model needs {library}. Run: pip install {library}, or install metalearn's extra "
            "'pretrained'."
        ) from error


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except MetalearnError:
        raise
    except Exception as error:  # each library and hub raises its own kinds
        raise InputError(
            f"The model {name!r} cannot be loaded ({first_line(error)[:160]}). Name "
            "torchvision/MODEL, timm/MODEL, a Hugging Face repository or a folder; a name needs "
            "the network once."
        ) from error


def _library_of(name: str) -> str:
    if Path(name).is_dir():
        config = json.loads((Path(name) / "config.json").read_text(encoding="utf-8"))
        return "timm" if "architecture" in config else "transformers"
    owner = name.partition("/")[0]
    return owner if owner in ("torchvision", "timm") else "transformers"


def _for_images(size: Any, crop: Any, interpolation: str, mean: Any, std: Any) -> dict[str, Any]:
    preprocessing = {"size": size, "crop": crop, "interpolation": interpolation}
    return {"preprocessing": preprocessing, "mean": list(mean), "std": list(std)}


def _torchvision_architecture(model: str) -> dict[str, Any]:
    from torchvision import models

    require_choice("The torchvision model", model, models.list_models(models))
    own = models.get_model_weights(model).DEFAULT.transforms()
    crop = min(own.crop_size[0] / own.resize_size[0], 1.0)
    images = _for_images(own.crop_size[0], crop, own.interpolation.value, own.mean, own.std)
    return {"library": "torchvision", "model": model, **images}


def _torchvision_backbone(model: str, is_trained: bool, weights: str | None) -> torch.nn.Module:
    from torchvision import models

    network = models.get_model(model, weights="DEFAULT" if is_trained and not weights else None)
    if is_trained and weights:
        network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    for path in head_candidates(network)[:1]:
        network.set_submodule(path, torch.nn.Identity())
    return network


def _timm_source(name: str) -> str:
    return f"local-dir:{name}" if Path(name).is_dir() else name.removeprefix("timm/")


def _timm_architecture(name: str) -> dict[str, Any]:
    timm, arguments = _import("timm"), {}
    if Path(name).is_dir():
        config = json.loads((Path(name) / "config.json").read_text(encoding="utf-8"))
        model, own = config["architecture"], config["pretrained_cfg"]
        arguments = config.get("model_args", {})
    else:
        model = _timm_source(name).partition(".")[0]
        require_choice("The timm model", model, timm.list_models())
        own = timm.models.get_pretrained_cfg(_timm_source(name)).to_dict()
    size = list(own["input_size"][1:])
    crop = None if own.get("crop_mode") == "squash" else min(own.get("crop_pct", 1.0), 1.0)
    images = _for_images(size, crop, own["interpolation"], own["mean"], own["std"])
    return {"library": "timm", "model": model, "arguments": arguments, **images}


def _transformers_architecture(name: str) -> dict[str, Any]:
    transformers = _import("transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    settings = json.loads(config.to_json_string(use_diff=False))
    unwanted = ("id2label", "label2id", "auto_map", "architectures", "dtype")
    settings = {k: v for k, v in settings.items() if k not in unwanted and k[0] != "_"}
    found = {"library": "transformers", "config": settings, "preprocessing": {}}
    if "vocab_size" in settings:
        return found
    own = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    sides, cropped = own["size"], own.get("do_center_crop") and own["crop_size"]
    resized = sides.get("shortest_edge") or sides["height"]
    size = cropped["height"] if cropped else resized
    crop = own.get("crop_pct") or (min(size / resized, 1.0) if cropped else None)
    is_normalised = own.get("do_normalize", True)
    moments = (own["image_mean"], own["image_std"]) if is_normalised else ([0.0] * 3, [1.0] * 3)
    return found | _for_images(size, crop, _INTERPOLATIONS[own.get("resample", 2)], *moments)


def _transformers_backbone(settings: Mapping[str, Any], name: str | None) -> torch.nn.Module:
    transformers = _import("transformers")
    options = {"attn_implementation": "eager", "dtype": torch.float32, "trust_remote_code": False}
    if name is not None:
        network = transformers.AutoModel.from_pretrained(name, **options)
    else:
        config = transformers.AutoConfig.for_model(**settings)
        network = transformers.AutoModel.from_config(config, **options)
    pooler = getattr(network, "pooler", None)
    if pooler is not None and list(pooler.parameters()):
        network.pooler = None  # trained for another purpose, or not at all
    return network
