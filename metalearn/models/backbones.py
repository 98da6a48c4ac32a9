"""Loading a pretrained network, without its head, from torchvision, timm or Hugging Face.

An *architecture* is plain values from which the same network is built again, with no download.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from metalearn.core.errors import InputError, require_choice
from metalearn.core.hubs import loading_model, model_library
from metalearn.core.parameters import head_candidates
from metalearn.models.preprocessing import matching_preprocessing

_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
#: What torchvision changes in these networks when it loads their pretrained weights.
_AS_PRETRAINED = {
    "inception_v3": {"transform_input": True, "init_weights": False},
    "googlenet": {"transform_input": True, "init_weights": False, "aux_logits": False},
}


def architecture_of(name: str) -> dict[str, Any]:
    """Reads only the model's small configuration files."""
    with loading_model(name):
        library = _library_of(name)
        if library == "torchvision":
            return _torchvision_architecture(name.removeprefix("torchvision/"))
        return _timm_architecture(name) if library == "timm" else _transformers_architecture(name)


def preprocessing_of(name: str, architecture: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The arguments with which ``tasks.Images`` or ``tasks.Texts`` suit this model."""
    return (architecture or architecture_of(name))["preprocessing"] or {"tokenizer": name}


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
    with loading_model(name or library):
        if library == "transformers":
            return _transformers_backbone(architecture["config"], name)
        if library == "timm":
            require_choice(
                "The timm model", architecture["model"], model_library("timm").list_models()
            )
            source = architecture["model"] if name is None else _timm_source(name)
            options = {**architecture["arguments"], "num_classes": 0}
            return model_library("timm").create_model(
                source, pretrained=name is not None, **options
            )
        return _torchvision_backbone(architecture, name is not None, weights)


def _library_of(name: str) -> str:
    if Path(name).is_dir():
        config = json.loads((Path(name) / "config.json").read_text(encoding="utf-8"))
        return "timm" if "architecture" in config else "transformers"
    owner = name.partition("/")[0]
    return owner if owner in ("torchvision", "timm") else "transformers"


def _torchvision_architecture(model: str) -> dict[str, Any]:
    from torchvision import models

    require_choice("The torchvision model", model, models.list_models(models))
    own = models.get_model_weights(model).DEFAULT.transforms()
    crop = own.crop_size[0] / own.resize_size[0]
    images = matching_preprocessing(own, [crop], own.interpolation.value)
    arguments = _AS_PRETRAINED.get(model, {})
    return {"library": "torchvision", "model": model, "arguments": arguments, **images}


def _torchvision_backbone(
    architecture: Mapping[str, Any], is_trained: bool, weights: str | None
) -> torch.nn.Module:
    from torchvision import models

    model, arguments = architecture["model"], dict(architecture.get("arguments", {}))
    if is_trained and not weights:
        network = models.get_model(model, weights="DEFAULT")
    else:
        network = models.get_model(model, **arguments)
    if is_trained and weights:
        state = torch.load(weights, map_location="cpu", weights_only=True)
        unused = ("aux1.", "aux2.")  # GoogLeNet's heads for training
        network.load_state_dict({k: v for k, v in state.items() if not k.startswith(unused)})
    for path in head_candidates(network)[:1]:
        network.set_submodule(path, torch.nn.Identity())
    return network


def _timm_source(name: str) -> str:
    return f"local-dir:{name}" if Path(name).is_dir() else name.removeprefix("timm/")


def _timm_architecture(name: str) -> dict[str, Any]:
    timm, arguments = model_library("timm"), {}
    if Path(name).is_dir():
        config = json.loads((Path(name) / "config.json").read_text(encoding="utf-8"))
        model, own = config["architecture"], config["pretrained_cfg"]
        arguments = config.get("model_args", {})
    else:
        model = _timm_source(name).partition(".")[0]
        require_choice("The timm model", model, timm.list_models())
        own = timm.models.get_pretrained_cfg(_timm_source(name)).to_dict()
    settings = timm.data.resolve_data_config(pretrained_cfg=own)
    if settings["input_size"][0] != 3:
        raise InputError(f"{name} does not take colour images. Choose a model that does.")
    process = timm.data.create_transform(**settings)
    images = matching_preprocessing(process, [settings["crop_pct"]], settings["interpolation"])
    images["preprocessing"]["size"] = list(settings["input_size"][1:])
    return {"library": "timm", "model": model, "arguments": arguments, **images}


def _transformers_architecture(name: str) -> dict[str, Any]:
    transformers = model_library("transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    settings = json.loads(config.to_json_string(use_diff=False))
    unwanted = ("id2label", "label2id", "auto_map", "architectures", "dtype")
    settings = {k: v for k, v in settings.items() if k not in unwanted and k[0] != "_"}
    found = {"library": "transformers", "config": settings, "preprocessing": {}}
    if "vocab_size" in settings and "image_size" not in settings:  # BEiT has both
        return found | {"pooling": _text_pooling(name)}
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    own = processor.to_dict()
    resized = own["size"].get("shortest_edge") or own["size"].get("height") or 1
    kept = (own.get("crop_size") or {}).get("height")
    crops = [crop for crop in (own.get("crop_pct"), kept and kept / resized, 1.0) if crop]

    def process(image: Any) -> torch.Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    return found | matching_preprocessing(process, crops, _INTERPOLATIONS[own.get("resample", 2)])


def _text_pooling(name: str) -> str:
    """The mean over tokens, unless a sentence-transformers model declares the first token."""
    try:
        path = model_library("transformers").utils.cached_file(name, "1_Pooling/config.json")
    except OSError:
        return "mean"
    declared = json.loads(Path(path).read_text(encoding="utf-8"))
    is_first = declared.get("pooling_mode_cls_token") or declared.get("pooling_mode") == "cls"
    return "first" if is_first else "mean"


def _transformers_backbone(settings: Mapping[str, Any], name: str | None) -> torch.nn.Module:
    transformers = model_library("transformers")
    options = {"attn_implementation": "eager", "dtype": torch.float32, "trust_remote_code": False}
    if name is not None:
        with _without_progress_bar(transformers.logging):
            network = transformers.AutoModel.from_pretrained(name, **options)
    else:
        config = transformers.AutoConfig.for_model(**settings)
        network = transformers.AutoModel.from_config(config, **options)
    if "vision_config" in settings:  # a model of images and texts, such as CLIP
        return network.vision_model
    pooler = getattr(network, "pooler", None)
    if pooler is not None and any(isinstance(m, torch.nn.Linear) for m in pooler.modules()):
        network.pooler = None  # trained for another purpose, or not at all
    return network


@contextmanager
def _without_progress_bar(settings: Any) -> Iterator[None]:
    """transformers draws one into log files too."""
    is_hidden = settings.is_progress_bar_enabled() and not sys.stderr.isatty()
    if is_hidden:
        settings.disable_progress_bar()
    try:
        yield
    finally:
        if is_hidden:
            settings.enable_progress_bar()
