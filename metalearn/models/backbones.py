"""Loading a pretrained network, without its head, from torchvision, timm or Hugging Face."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired

import torch
from PIL import Image

from metalearn.core.errors import InputError, require_choice
from metalearn.core.hubs import loading_model, model_file, optional_library
from metalearn.core.parameters import head_candidates
from metalearn.models.pooling import Pooling, declared_pooling
from metalearn.models.preprocessing import Preprocessing, image_size_in, matching_preprocessing
from metalearn.models.sound_encoders import SOUND_ENCODERS

#: A key of a model's preprocessing, and the kind of input that it shows.
INPUT_KINDS = {"size": "images", "tokenizer": "texts", "rate": "sounds"}
_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
#: What torchvision changes in these networks when it loads their pretrained weights.
_AS_PRETRAINED = {
    "inception_v3": {"transform_input": True, "init_weights": False},
    "googlenet": {"transform_input": True, "init_weights": False, "aux_logits": False},
}
#: Settings of transformers that would hide patches at random, or change the form of the output.
_AS_ENCODER = {"mask_ratio": 0.0, "use_cache": False, "return_dict": True}
#: These make their decoder's input from the text. Of other such models, only the encoder is used.
_FEED_THEIR_DECODER = ("bart", "bigbird_pegasus", "fsmt", "led", "mbart", "mvp", "plbart")


class Architecture(Pooling, Preprocessing):
    """Plain values from which the same network is built again, with no download.

    Attributes:
        model: The name in torchvision or timm, whose constructor gets ``arguments``.
        config: The configuration of a transformers model.
        extractor: The settings of a sound model's feature extractor.
        adds_pooler: The model pools by a mean, but its class leaves that layer out unless asked.
        revision: The commit of the Hugging Face repository that it was read from.
        weights: The file of a torchvision model's weights.
        tuned: The parameters that train, if they are not those that ``tune`` finds.
    """

    library: str
    model: NotRequired[str]
    arguments: NotRequired[dict[str, object]]
    config: NotRequired[dict[str, Any]]
    extractor: NotRequired[dict[str, int]]
    adds_pooler: NotRequired[bool]
    revision: NotRequired[str]
    weights: NotRequired[str]
    tuned: NotRequired[list[str]]


def architecture_of(name: str) -> Architecture:
    """Reads only the model's small configuration files."""
    with loading_model(name):
        if Path(name).is_dir():
            config = json.loads((Path(name) / "config.json").read_text(encoding="utf-8"))
            if "architecture" in config:
                own, arguments = config["pretrained_cfg"], config.get("model_args", {})
                return _timm_architecture(config["architecture"], own, arguments)
        elif name.startswith("torchvision/"):
            return _torchvision_architecture(name.removeprefix("torchvision/"))
        elif name.startswith("timm/"):
            timm, tagged = optional_library("timm"), name.removeprefix("timm/")
            require_choice("The timm model", model := tagged.partition(".")[0], timm.list_models())
            return _timm_architecture(model, timm.get_pretrained_cfg(tagged).to_dict(), {})
        return _transformers_architecture(name)


def preprocessing_of(name: str, architecture: Architecture | None = None) -> dict[str, Any]:
    """The arguments with which ``tasks.Images``, ``Texts`` or ``Sounds`` suit this model."""
    return dict((architecture or architecture_of(name))["preprocessing"] or {"tokenizer": name})


def input_kind(preprocessing: Mapping[str, object]) -> str:
    return next(kind for key, kind in INPUT_KINDS.items() if key in preprocessing)


def backbone(architecture: Architecture, name: str | None = None) -> torch.nn.Module:
    """The network with the weights of the model ``name`` or else random ones.

    A weight that the model's files lack is NaN, so the features show whether they use it.
    """
    builders = {"torchvision": _torchvision, "timm": _timm, "transformers": _transformers}
    require_choice("The library", architecture["library"], builders)
    with loading_model(name or architecture["library"]):
        return builders[architecture["library"]](architecture, name)


def _torchvision_architecture(model: str) -> Architecture:
    from torchvision import models

    require_choice("The torchvision model", model, models.list_models(models))
    own = models.get_model_weights(model).DEFAULT.transforms()
    crop = own.crop_size[0] / own.resize_size[0]
    images = matching_preprocessing(own, [crop], own.interpolation.value)
    arguments: dict[str, object] = {**_AS_PRETRAINED.get(model, {})}
    return {"library": "torchvision", "model": model, "arguments": arguments, **images}


def _torchvision(architecture: Architecture, name: str | None) -> torch.nn.Module:
    from torchvision import models

    if name is not None and "weights" not in architecture:
        network = models.get_model(architecture["model"], weights="DEFAULT")
    else:
        network = models.get_model(architecture["model"], **architecture.get("arguments", {}))
    for path in head_candidates(network)[:1]:
        network.set_submodule(path, torch.nn.Identity())
    if name is not None and "weights" in architecture:
        state = torch.load(architecture["weights"], map_location="cpu", weights_only=True)
        # torchvision's own files of DenseNet have "norm.1" for "norm1".
        renamed = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])")
        state = {renamed.sub(r"\1\2", key): value for key, value in state.items()}
        _mark_missing(network, network.load_state_dict(state, strict=False).missing_keys)
    return network


def _timm_architecture(
    model: str, own: dict[str, object], arguments: dict[str, object]
) -> Architecture:
    timm = optional_library("timm")
    settings = timm.data.resolve_data_config(pretrained_cfg=own)
    if settings["input_size"][0] != 3:
        raise InputError(f"{model} does not take colour images. Choose a model that does.")
    process = timm.data.create_transform(**settings)
    images = matching_preprocessing(process, [settings["crop_pct"]], settings["interpolation"])
    images["preprocessing"]["size"] = list(settings["input_size"][1:])
    return {"library": "timm", "model": model, "arguments": arguments, **images}


def _timm(architecture: Architecture, name: str | None) -> torch.nn.Module:
    timm, arguments = optional_library("timm"), architecture["arguments"]
    require_choice("The timm model", architecture["model"], timm.list_models())
    options = {**arguments, "num_classes": 0, "pretrained": False}
    # Some networks take their size from the settings of their default weights, not of these.
    size = {"input_size": (3, *image_size_in(architecture["preprocessing"]))}
    network = timm.create_model(architecture["model"], pretrained_cfg_overlay=size, **options)
    if name is not None:
        # Asked for another head than the file's, timm would pass over all missing weights.
        source = f"local-dir:{name}" if Path(name).is_dir() else name.removeprefix("timm/")
        state = timm.create_model(source, pretrained=True, **arguments).state_dict()
        _mark_missing(network, network.load_state_dict(state, strict=False).missing_keys)
    return network


def _transformers_architecture(name: str) -> Architecture:
    transformers = optional_library("transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    settings = json.loads(config.to_json_string(use_diff=False))
    unwanted = ("id2label", "label2id", "auto_map", "architectures", "dtype")
    settings = {k: v for k, v in settings.items() if k not in unwanted and k[0] != "_"}
    found: Architecture = {"library": "transformers", "config": settings, "preprocessing": {}}
    if not Path(name).is_dir() and (path := model_file(name, "config.json")):
        found["revision"] = path.parent.name  # the hub's cache has a folder for each commit
    if encoder := SOUND_ENCODERS.get(config.model_type):
        own = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        extractor = {key: vars(own)[key] for key in encoder.extractor_keys}
        return {**found, "extractor": extractor, "preprocessing": {"rate": own.sampling_rate}}
    with torch.device("meta"):
        network = _transformers(found, None)
    if (takes := network.main_input_name) == "input_ids":
        return {**found, **declared_pooling(name, found.get("revision"))}
    if takes != "pixel_values":
        raise InputError(
            f"{name} is a {config.model_type} model, which takes {takes}. Choose an encoder of "
            "images or texts, or for sounds a Whisper or wav2vec 2.0 model."
        )
    if not any(re.search("cls_token|class_", key) for key, _ in network.named_parameters()):
        found["has_class_token"] = False
    if config.model_type == "data2vec-vision" and config.use_mean_pooling:
        found["adds_pooler"] = True
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    own = processor.to_dict()
    resized = own["size"].get("shortest_edge") or own["size"].get("height") or 1
    kept = (own.get("crop_size") or {}).get("height")
    # LeViT's processor keeps the usual 224 of 256 pixels without stating it.
    crops = [crop for crop in (own.get("crop_pct"), kept and kept / resized, 1.0, 0.875) if crop]

    def process(image: Image.Image) -> torch.Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    interpolation = _INTERPOLATIONS[own.get("resample", 2)]
    return {**found, **matching_preprocessing(process, crops, interpolation)}


def _transformers(architecture: Architecture, name: str | None) -> torch.nn.Module:
    transformers, settings = optional_library("transformers"), architecture["config"]
    settings = {key: _AS_ENCODER.get(key, value) for key, value in settings.items()}
    config, kind = transformers.AutoConfig.for_model(**settings), settings["model_type"]
    is_t5 = kind in ("t5", "mt5", "umt5")  # their files often have no decoder
    loader = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
    options = {"attn_implementation": "eager", "dtype": torch.float32, "trust_remote_code": False}
    options |= {"add_pooling_layer": True} if architecture.get("adds_pooler") else {}
    if name is None:
        network = loader.from_config(config, **options)
    else:
        options |= {"revision": architecture.get("revision"), "output_loading_info": True}
        network, report = loader.from_pretrained(name, config=config, **options)
        # A pooler that is kept is only a norm, which starts as the identity.
        _mark_missing(network, [key for key in report["missing_keys"] if "pooler." not in key])
    if kind in SOUND_ENCODERS:
        return SOUND_ENCODERS[kind](network, architecture["extractor"])
    if kind == "mobilebert":  # a token reads the next one's embedding, which is 0 after the end
        network.get_input_embeddings().weight.data[config.pad_token_id] = 0
    if "vision_config" in settings:  # a model of images and texts, such as CLIP
        return network.vision_model
    if config.is_encoder_decoder and not is_t5 and kind not in _FEED_THEIR_DECODER:
        return network.get_encoder() if network.main_input_name == "input_ids" else network
    pooler = dict(network.named_children()).get("pooler")
    if pooler is not None and any(isinstance(m, torch.nn.Linear) for m in pooler.modules()):
        # It was trained for another purpose, or not at all. Some text models always call it.
        network.pooler = torch.nn.Identity() if network.main_input_name == "input_ids" else None
    return network


def _mark_missing(network: torch.nn.Module, names: list[str]) -> None:
    for name, tensor in network.state_dict().items():
        if name in names and tensor.is_floating_point():
            tensor.fill_(torch.nan)
