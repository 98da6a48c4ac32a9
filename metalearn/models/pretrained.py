"""A pretrained backbone under a new head."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn import nn
from metalearn.core.errors import InputError, require_count, require_flag
from metalearn.core.hubs import loading_model, tokenizer_of
from metalearn.core.wording import worded
from metalearn.models.backbones import architecture_of, backbone, preprocessing_of
from metalearn.tasks import TaskSource
from metalearn.tasks.source import PreprocessingSource

log = logging.getLogger(__name__)

# Features of this length give usable logits and inner rates, whatever the backbone.
_SQUARED_LENGTH = 10.0


class Pretrained(nn.Module):
    """Images (N, C, H, W) from 0 to 1, or the dict from ``tokenize``, to (N, outputs).

    It normalises images as the backbone expects. The backbone stays in eval mode, so it has no
    dropout, and an algorithm's ``norm`` defaults to ``"frozen"`` for it.

    Args:
        name: ``"torchvision/resnet18"``, ``"timm/resnet18.a1_in1k"``, a Hugging Face repository
            such as ``"facebook/dinov2-small"``, or a folder with a timm or Hugging Face model.
        outputs: The number of classes, or of values to predict.
        tune: How many of the backbone's last blocks are not frozen, or ``"all"``.
        adapter: Put a residual linear layer between the features and the head. It starts as the
            identity.
        middle: For texts, join the mean tokens at two thirds of the depth to the last layer's
            features. They keep more of the wording.
        weights: For torchvision, a file with the state dict, in place of the download.
        architecture: As ``description`` holds it. It builds the network with random weights.

    Attributes:
        preprocessing: The arguments to give ``tasks.Images`` or ``tasks.Texts``. ``Trainer`` and
            ``evaluate`` fill in those that were left open.
    """

    default_norm = "frozen"

    def __init__(
        self,
        name: str,
        outputs: int,
        *,
        tune: int | str = 1,
        adapter: bool = False,
        middle: bool = False,
        weights: str | None = None,
        architecture: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        require_count("outputs", outputs)
        require_flag("adapter", adapter)
        require_flag("middle", middle)
        if tune != "all":
            require_count("tune", tune, minimum=0)
        plan = dict(architecture or architecture_of(str(name)))
        self.name, self.preprocessing = str(name), preprocessing_of(str(name), plan)
        self.description = {
            "_target_": "metalearn.models.Pretrained",
            **{"name": self.name, "outputs": outputs, "tune": tune, "architecture": plan},
            **{key: True for key, is_on in {"adapter": adapter, "middle": middle}.items() if is_on},
        }
        self._takes_text = "mean" not in plan
        if middle and not self._takes_text:
            raise InputError("middle is for text models. Turn it off.", argument="middle")
        self._body_options = {"output_hidden_states": True} if middle else {}
        for key in () if self._takes_text else ("mean", "std"):
            self.register_buffer(key, torch.tensor(plan[key]).view(-1, 1, 1), persistent=False)
        # Modules of their own, so that a frozen trunk can be skipped together with them.
        self.normalize = _Normalize(plan.get("is_bgr", False))
        self.body = backbone(plan, None if architecture else self.name, weights).eval()
        self.pool = _Pool(plan.get("pooling", "mean"), middle)
        if isinstance(tune, int):
            _freeze_before_last_blocks(self.body, tune)
        with torch.no_grad(), loading_model(self.name):
            width = self.features(self._example()).shape[1]
        self.adapter = _Adapter(width) if adapter else None
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Any, *, weights: Any = None) -> Tensor:  # type: ignore[override]
        if weights is not None:
            return self(x, weights=weights)
        features = self.features(x)
        return self.head(features if self.adapter is None else self.adapter(features))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.body.eval()
        return self

    def tokenize(self, texts: Sequence[str], *, length: int = 64) -> dict[str, Tensor]:
        """Return a text model's inputs: a dict of ``input_ids`` and ``attention_mask``.

        Args:
            texts: The strings.
            length: Each is truncated or padded to this many tokens.
        """
        options = {"padding": "max_length", "truncation": True, "max_length": length}
        return dict(tokenizer_of(self.name)(list(texts), return_tensors="pt", **options))

    def _example(self) -> Any:
        if self._takes_text:
            return {"input_ids": torch.ones(1, 2, dtype=torch.long)}
        return torch.zeros(1, 3, *self.image_size())

    def features(self, x: Any) -> Tensor:
        """The backbone's pooled features, scaled to a squared length of 10.

        Args:
            x: Images, or the dict from ``tokenize``.
        """
        if self._takes_text != isinstance(x, Mapping) or not (self._takes_text or x.ndim == 4):
            wanted = "texts, as tokens" if self._takes_text else "images of shape (N, C, H, W)"
            raise InputError(f"{self.name} takes {wanted}. Choose a model that suits the data.")
        if self._takes_text:
            mask = x.get("attention_mask", torch.ones_like(x["input_ids"]))
            return self.pool(self.body(**x, **self._body_options), mask)
        if 2 * x.shape[2] <= self.image_size()[0]:
            _warn_of_small_images(self.name, x.shape[2], self.image_size()[0])
        return self.pool(self.body(self.normalize(x, self.mean, self.std)), None)

    def image_size(self) -> list[int]:
        """The height and width that an image model was trained on."""
        size = self.preprocessing["size"]
        return [size] * 2 if isinstance(size, int) else list(size)


def backbone_in(model: torch.nn.Module) -> Pretrained | None:
    return next((part for part in model.modules() if isinstance(part, Pretrained)), None)


def take_preprocessing(tasks: TaskSource, model: torch.nn.Module) -> None:
    """Let a source prepare its inputs as the model's pretrained backbone expects."""
    if isinstance(tasks, PreprocessingSource) and (found := backbone_in(model)) is not None:
        tasks.use_preprocessing(found.preprocessing)


@cache  # to warn once
def _warn_of_small_images(name: str, height: int, own: int) -> None:
    log.warning(
        "Warning: %s was trained on images %d pixels high, but gets %d, which costs much "
        "accuracy. %s.",
        *(name, own, height),
        worded(python="Use Images(root, **model.preprocessing)", command="Leave data.size out"),
    )


class _Normalize(torch.nn.Module):
    def __init__(self, is_bgr: bool) -> None:
        super().__init__()
        self._is_bgr = is_bgr

    def forward(self, x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        return ((x.flip(1) if self._is_bgr else x) - mean) / std


class _Pool(torch.nn.Module):
    def __init__(self, text_pooling: str, middle: bool) -> None:
        super().__init__()
        self.text_pooling, self._middle = text_pooling, middle

    def forward(self, output: Any, mask: Tensor | None) -> Tensor:
        if mask is None:
            return _scaled(_image_features(output))
        last = output.last_hidden_state
        features = _scaled(last[:, 0] if self.text_pooling == "first" else _mean(last, mask))
        if not self._middle:
            return features
        middle = output.hidden_states[2 * (len(output.hidden_states) - 1) // 3]
        return _scaled(torch.cat([features, _scaled(_mean(middle, mask))], 1))


class _Adapter(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(width, width))
        self.bias = torch.nn.Parameter(torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        return features + F.linear(features, self.weight, self.bias)


def _mean(tokens: Tensor, mask: Tensor) -> Tensor:
    return (tokens * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)


def _scaled(features: Tensor) -> Tensor:
    squared_length = (features * features).sum(1, keepdim=True)
    return features * torch.rsqrt(squared_length / _SQUARED_LENGTH + 1e-12)


def _image_features(output: Any) -> Tensor:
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
