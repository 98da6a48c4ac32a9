"""Hold the meta-gradient of tiny library models to finite differences, in each execution.

``python -m benchmarks.architectures [WORD ...]`` prints one row for each model. It needs the
``pretrained`` extra, and downloads nothing.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torchvision import models

import metalearn as ml
from metalearn.core.errors import first_line

WAYS, TOKENS, SIDE = 3, 11, 32


class Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x).logits


def from_timm(name: str, *, checkpointed: bool = False, **options: Any) -> nn.Module:
    model: Any = timm.create_model(name, num_classes=WAYS, **options)
    model.set_grad_checkpointing(checkpointed)
    return model


def from_transformers(kind: str, *, checkpointed: bool = False, **options: Any) -> nn.Module:
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 8, "vocab_size": TOKENS, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, num_labels=WAYS, use_cache=False, **sizes | options
    )
    task = "Image" if kind == "vit" else "Sequence"
    network = getattr(transformers, f"AutoModelFor{task}Classification").from_config(config)
    if checkpointed:
        network.gradient_checkpointing_enable()
    return Logits(network)


_VIT = {"img_size": SIDE, "embed_dim": 8, "depth": 2, "num_heads": 2, "drop_path_rate": 0.2}
_CONVNEXT = {"depths": (1, 1, 1, 1), "dims": (4, 4, 8, 8), "ls_init_value": 0.5}
IMAGE_MODELS: dict[str, Callable[[], nn.Module]] = {
    "torchvision DenseNet, checkpointed": partial(
        models.DenseNet, 4, (1, 2), 4, 2, num_classes=WAYS, memory_efficient=True
    ),
    "torchvision MobileNetV2": partial(
        models.MobileNetV2, WAYS, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2]]
    ),
    "torchvision ViT": partial(models.VisionTransformer, SIDE, 16, 2, 2, 8, 8, num_classes=WAYS),
    "torchvision Swin": partial(
        models.SwinTransformer, [4, 4], 4, [2, 1], [2, 2], [4, 4], num_classes=WAYS
    ),
    "timm ResNet": partial(from_timm, "resnet10t", channels=(4, 4, 8, 8), stem_width=4),
    "timm MobileNetV3": partial(from_timm, "mobilenetv3_small_050"),
    "timm NFNet": partial(from_timm, "test_nfnet"),
    "timm ConvNeXt, checkpointed": partial(
        from_timm, "convnext_atto", checkpointed=True, **_CONVNEXT
    ),
    "timm ViT, checkpointed": partial(from_timm, "vit_tiny_patch16_224", checkpointed=True, **_VIT),
    "transformers ViT": partial(from_transformers, "vit", image_size=SIDE),
}
TEXT_MODELS: dict[str, Callable[[], nn.Module]] = {
    "transformers BERT, checkpointed": partial(from_transformers, "bert", checkpointed=True),
    "transformers GPT-2": partial(from_transformers, "gpt2"),
    "transformers Llama": partial(from_transformers, "llama"),
    "transformers Llama, checkpointed": partial(from_transformers, "llama", checkpointed=True),
}


def meta_gradient(maml: ml.MAML, tasks: list[ml.Task], **options: Any) -> Tensor:
    maml.zero_grad()
    ml.MetaGradient(maml, **options)(tasks)
    return torch.cat([p.grad.flatten() for p in maml.parameters() if p.grad is not None])


def row(name: str) -> str:
    torch.manual_seed(0)
    model = (IMAGE_MODELS | TEXT_MODELS)[name]().double().train()
    with torch.no_grad():  # some layers start at zero, which would hide the others
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    images = torch.randn(2, 2, 2 * WAYS, 3, SIDE, SIDE, dtype=torch.float64)
    x = images if name in IMAGE_MODELS else torch.randint(1, TOKENS, (2, 2, 2 * WAYS, 5))
    y = torch.arange(WAYS).repeat(2)
    tasks = [ml.Task(x[n, 0], y, x[n, 1], y, ways=WAYS, key=n) for n in range(2)]
    maml = ml.MAML(model, loss=F.cross_entropy, lr=0.01, steps=2)
    report = ml.check(maml, tasks[0], executions=[])
    cells = [f"{name:36}", f"{report.difference_error:.0e}"]
    expected = meta_gradient(maml, tasks, execution="loop")
    for execution, recompute in (("loop", True), ("batched", False), ("batched", True)):
        try:
            found = meta_gradient(maml, tasks, execution=execution, recompute=recompute)
        except ml.MetalearnError as error:
            cells.append(f"refused ({first_line(error)})")
        else:
            cells.append(f"{(found - expected).norm() / expected.norm():.0e}")
    return "  ".join([*cells, *report.faults, *report.declared, report.inconclusive or ""])


if __name__ == "__main__":
    print("The loop's relative distance from: finite differences, recompute, batched, and both")
    for title in IMAGE_MODELS | TEXT_MODELS:
        if not sys.argv[1:] or any(word in title for word in sys.argv[1:]):
            print(row(title), flush=True)
