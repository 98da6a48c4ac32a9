"""Hold the features of ``Pretrained`` to each library's own, for tiny models of many families.

``python -m benchmarks.encoders [WORD ...]`` prints one row for each family: the largest difference
in its features, after rebuilding it too, and what ``tune=1`` trains. A family that is refused shows
the reason. It needs the ``pretrained`` extra, and downloads nothing.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import metalearn as ml
from metalearn.core.errors import first_line

#: What a family's function returns: our input, and the library's features for it.
Sample = tuple[Tensor | dict[str, Tensor], Tensor]

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnop"]
TEXTS = ["a b c d e f g", "h i", "j k l m"]
LAYERS = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
SMALL = LAYERS | {"intermediate_size": 64}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 32}
T5 = {"d_model": 64, "d_kv": 8, "d_ff": 64, "num_layers": 3, "num_heads": 2}
BART = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "decoder_start_token_id": 2}
BERTS = (
    "bert roberta xlm-roberta xlm-roberta-xl roberta-prelayernorm camembert mpnet albert electra "
    "deberta deberta-v2 ernie megatron-bert rembert roformer data2vec-text nomic_bert esm "
    "mobilebert convbert fnet nystromformer"
)
TEXT_FAMILIES: dict[str, Any] = {
    **dict.fromkeys(BERTS.split(), SMALL),
    **dict.fromkeys(("gpt2", "gpt_neox", "opt", "bloom", "xlm", "flaubert"), LAYERS),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text"), DECODER),
    **dict.fromkeys(("t5", "mt5", "umt5", "longt5"), T5),
    **dict.fromkeys(("bart", "mbart", "pegasus", "m2m_100"), BART),
    "eurobert": DECODER | {"mask_token_id": 4},
    "modernbert": SMALL | {"cls_token_id": 2, "sep_token_id": 3},
    "distilbert": LAYERS | {"hidden_dim": 64},
    "squeezebert": SMALL | {"embedding_size": 64},
    "longformer": SMALL | {"attention_window": 4},
    "big_bird": SMALL | {"attention_type": "original_full", "sep_token_id": 3},
    "xlnet": {"d_model": 64, "n_layer": 3, "n_head": 2, "d_inner": 64},
}
PATCHES = SMALL | {"image_size": 64, "patch_size": 16}
STAGES = {"hidden_sizes": [16, 16, 32, 32], "depths": [1, 1, 2, 2]}
WINDOWS = {"image_size": 64, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2]}
TOWERS = {"vision_config": PATCHES, "text_config": SMALL}
VITS = "vit vit_mae vit_msn deit beit data2vec-vision dinov2 dinov2_with_registers dinov3_vit ijepa"
IMAGE_FAMILIES: dict[str, Any] = {
    **dict.fromkeys([*VITS.split(), "clip_vision_model", "siglip_vision_model"], PATCHES),
    **dict.fromkeys(("clip", "siglip", "chinese_clip", "altclip", "blip"), TOWERS),
    **dict.fromkeys(("resnet", "convnext", "convnextv2", "poolformer"), STAGES),
    **dict.fromkeys(("swin", "swinv2"), WINDOWS | {"window_size": 4}),
    **dict.fromkeys(("segformer", "pvt_v2"), STAGES | {"num_attention_heads": [1] * 4}),
    "mobilenet_v1": {"depth_multiplier": 0.25},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "regnet": STAGES | {"groups_width": 8},
    "bit": STAGES | {"num_groups": 2},
    "focalnet": {"image_size": 64, "embed_dim": 16},
    "cvt": {"embed_dim": [16, 24, 36], "depth": [1, 2, 3]},
    "levit": {"image_size": 64, "depths": [2, 2, 2]},
    "mobilevit": {"image_size": 64, "hidden_sizes": [16] * 3},
    "mobilevitv2": {"image_size": 64, "width_multiplier": 0.25},
    "efficientnet": {"width_coefficient": 0.2, "depth_coefficient": 0.3, "hidden_dim": 256},
}
TIMM_FAMILIES = (
    "resnet18 resnetv2_18 test_resnet seresnet18 regnety_002 densenet121 vgg11 inception_v3 "
    "legacy_xception efficientnet_b0 test_efficientnet mobilenetv2_050 mobilenetv3_small_050 "
    "mobilenetv4_conv_small_035 ghostnet_050 repvgg_a0 test_nfnet test_byobnet convnext_atto "
    "convnextv2_atto edgenext_xx_small test_vit test_vit3 deit_tiny_distilled_patch16_224 "
    "eva02_tiny_patch14_224 swin_tiny_patch4_window7_224 maxvit_rmlp_pico_rw_256 mobilevit_xxs "
    "levit_128s efficientvit_b0 fastvit_t8 tiny_vit_5m_224 poolformer_s12 pvt_v2_b0 "
    "xcit_nano_12_p16_224 gmlp_ti16_224 test_mambaout"
)


def text_sample(kind: str, sizes: dict[str, object], folder: Path) -> Sample:
    """The library gets each text alone, and we get them padded in one batch."""
    ids = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(WORDS), **ids | sizes)
    network = _livened(transformers.AutoModel.from_config(config), None)
    network.save_pretrained(folder)
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    if config.is_encoder_decoder and "bart" not in kind:
        network = network.get_encoder()
    alone = (network(input_ids=torch.tensor([tokenizer(text).input_ids])) for text in TEXTS)
    x = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    return dict(x), torch.cat([output.last_hidden_state.mean(1) for output in alone])


def image_sample(kind: str, sizes: dict[str, object], folder: Path) -> Sample:
    """The features are what the library's own classifier reads, where the family has one."""
    config = transformers.AutoConfig.for_model(kind, architectures=[], **sizes)
    processor = transformers.ViTImageProcessor(size={"height": 64, "width": 64})
    processor.save_pretrained(folder)
    x = torch.rand(3, 3, 64, 64)
    pixels = processor(x, do_rescale=False, return_tensors="pt")["pixel_values"]
    has_classifier = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    # These classifiers pool in a way of their own, and not as the model was pretrained.
    if (
        has_classifier
        and "vision_config" not in sizes
        and not kind.startswith(("dino", "cvt", "pool"))
    ):
        network = _livened(transformers.AutoModelForImageClassification.from_config(config), pixels)
        head, seen = [m for m in network.modules() if isinstance(m, torch.nn.Linear)][-1], []
        head = network.classifier if kind == "levit" else head
        head.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0]))
        network(pixels)
        network.save_pretrained(folder)
        return x, seen[0]
    network = _livened(transformers.AutoModel.from_config(config), None)
    network.save_pretrained(folder)
    if kind == "vit_mae":
        network.config.mask_ratio = 0.0
        return x, network(pixels).last_hidden_state[:, 0]
    if kind in ("cvt", "poolformer"):
        return x, network(pixels).last_hidden_state.mean((2, 3))
    return x, (network.vision_model if "vision_config" in sizes else network)(pixels).pooler_output


def timm_sample(kind: str, folder: Path) -> Sample:
    network = timm.create_model(kind)
    settings = timm.data.resolve_model_data_config(network)
    x = torch.rand(2, *settings["input_size"])
    mean, std = (torch.tensor(settings[key]).view(3, 1, 1) for key in ("mean", "std"))
    _livened(network, (x - mean) / std)
    timm.models.save_for_hf(network, folder, safe_serialization=True)
    return x, network.forward_head(network.forward_features((x - mean) / std), pre_logits=True)


def _livened(network: Any, x: Tensor | None) -> Any:
    """Weights that start at zero would hide faults, as would features that vanish with depth."""
    for parameter in network.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    layers = [m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    for layer in layers:
        layer.momentum = 1.0
        torch.nn.init.ones_(layer.weight)
    if layers and x is not None:
        network.train()(x)
    return network.eval()


def row_for(sample: Callable[[Path], Sample], folder: Path) -> str:
    torch.manual_seed(0)
    with torch.no_grad():
        x, expected = sample(folder)
        try:
            model = ml.models.Pretrained(folder, 2)
        except ml.InputError as error:
            return f"refused: {str(error).replace(str(folder), 'it')}"
        stored: Any = model.description["architecture"]
        rebuilt = ml.models.Pretrained(folder, 2, architecture=stored)
        rebuilt.load_state_dict(model.state_dict())
        found = [F.normalize(each.features(x)) for each in (model, rebuilt)]
    gap = max((each - F.normalize(expected)).abs().max().item() for each in found)
    sizes = {name: p.numel() for name, p in model.body.named_parameters() if p.requires_grad}
    share = sum(sizes.values()) / sum(p.numel() for p in model.body.parameters())
    verdict = "same" if gap < 1e-4 else "DIFFERS"
    return f"{verdict} {gap:.0e}, {share:.0%} tuned from {next(iter(sizes))}"


def main(words: list[str]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    samples = {f"text/{k}": partial(text_sample, k, v) for k, v in TEXT_FAMILIES.items()}
    samples |= {f"image/{k}": partial(image_sample, k, v) for k, v in IMAGE_FAMILIES.items()}
    samples |= {f"timm/{kind}": partial(timm_sample, kind) for kind in TIMM_FAMILIES.split()}
    for name, sample in samples.items():
        if not words or any(word in name for word in words):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    row = row_for(sample, Path(folder))
                except Exception as error:
                    row = f"FAILED: {type(error).__name__}: {first_line(error)}"
            print(f"{name:38} {row}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
