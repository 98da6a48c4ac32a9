"""A pretrained backbone under a new head."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from metalearn import nn
from metalearn.core.errors import InputError, require_count
from metalearn.models.backbones import architecture_of, backbone, tokenizer_of

# Features of this length give usable logits and inner rates, whatever the backbone.
_SQUARED_LENGTH = 10.0


class Pretrained(nn.Module):
    """Images (N, C, H, W) from 0 to 1, or the dict from ``tokenize``, to (N, outputs).

    It normalises images as the backbone expects. The backbone stays in eval mode, so it has no
    dropout; give the algorithm ``norm="frozen"`` to keep its batch statistics too.

    Args:
        name: ``"torchvision/resnet18"``, ``"timm/resnet18.a1_in1k"``, a Hugging Face repository
            such as ``"facebook/dinov2-small"``, or a folder with a timm or Hugging Face model.
        tune: How many of the backbone's last blocks are not frozen, or ``"all"``.
        weights: For torchvision, a file with the state dict, in place of the download.
        architecture: As ``description`` holds it. It builds the network with random weights.

    Attributes:
        preprocessing: The ``size``, ``crop`` and ``interpolation`` to give ``tasks.Images``.
    """

    def __init__(
        self,
        name: str,
        outputs: int,
        *,
        tune: int | str = 1,
        weights: str | None = None,
        architecture: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        require_count("outputs", outputs)
        if tune != "all":
            require_count("tune", tune, minimum=0)
        plan = dict(architecture or architecture_of(str(name)))
        self.name, self.preprocessing = str(name), plan["preprocessing"]
        self.description = {
            "_target_": "metalearn.models.Pretrained",
            **{"name": self.name, "outputs": outputs, "tune": tune, "architecture": plan},
        }
        self._takes_text = "mean" not in plan
        for key in () if self._takes_text else ("mean", "std"):
            self.register_buffer(key, torch.tensor(plan[key]).view(-1, 1, 1), persistent=False)
        self.body = backbone(plan, None if architecture else self.name, weights).eval()
        if isinstance(tune, int):
            _freeze_before_last_blocks(self.body, tune)
        with torch.no_grad():
            self.head = nn.Linear(self._features(self._example()).shape[1], outputs)

    def forward(self, x: Any, *, weights: Any = None) -> Tensor:  # type: ignore[override]
        return self.head(self._features(x)) if weights is None else self(x, weights=weights)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.body.eval()
        return self

    def tokenize(self, texts: Sequence[str], *, length: int = 64) -> dict[str, Tensor]:
        """A text model's inputs, cut or padded to ``length`` tokens."""
        options = {"padding": "max_length", "truncation": True, "max_length": length}
        return dict(tokenizer_of(self.name)(list(texts), return_tensors="pt", **options))

    def _example(self) -> Any:
        if self._takes_text:
            return {"input_ids": torch.ones(1, 2, dtype=torch.long)}
        size = self.preprocessing["size"]
        return torch.zeros(1, 3, *([size] * 2 if isinstance(size, int) else size))

    def _features(self, x: Any) -> Tensor:
        if self._takes_text != isinstance(x, Mapping) or not (self._takes_text or x.ndim == 4):
            wanted = (
                "the dict from tokenize" if self._takes_text else "images of shape (N, C, H, W)"
            )
            raise InputError(f"{self.name} takes {wanted}. Choose a model that suits the data.")
        if self._takes_text:
            states = self.body(**x).last_hidden_state
            mask = x.get("attention_mask", torch.ones_like(x["input_ids"])).unsqueeze(-1)
            features = (states * mask).sum(1) / mask.sum(1)
        else:
            features = _pooled(self.body((x - self.get_buffer("mean")) / self.get_buffer("std")))
        squared_length = (features * features).sum(1, keepdim=True)
        return features * torch.rsqrt(squared_length / _SQUARED_LENGTH + 1e-12)


def _pooled(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    pooled, states = getattr(output, "pooler_output", None), output.last_hidden_state
    if pooled is not None:
        return pooled.flatten(1)
    return states[:, 0] if states.ndim == 3 else states.mean((2, 3))


def _blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The items of the outermost lists of layers."""
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList | torch.nn.Sequential):
            yield from (block for block in child if list(block.parameters()))
        else:
            yield from _blocks(child)


def _freeze_before_last_blocks(body: torch.nn.Module, count: int) -> None:
    blocks = list(_blocks(body))
    if count > len(blocks):
        raise InputError(
            f"tune is {count}, but the model has {len(blocks)} blocks. Use 'all'.", argument="tune"
        )
    first = next(blocks[-count].parameters()) if count else None
    for parameter in body.parameters():
        if parameter is first:
            break
        parameter.requires_grad_(False)
