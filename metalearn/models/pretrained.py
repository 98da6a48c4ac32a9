"""A pretrained backbone under a new head."""

import inspect
import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Self, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn import nn
from metalearn.core.errors import InputError, first_line, listing, require_count, require_each
from metalearn.core.hubs import loading_model
from metalearn.core.trees import Weights
from metalearn.core.wording import setting, worded
from metalearn.models.backbones import (
    Architecture,
    architecture_of,
    backbone,
    input_kind,
    preprocessing_of,
)
from metalearn.models.pooling import Pool
from metalearn.models.preprocessing import image_size_in
from metalearn.models.tuning import last_blocks
from metalearn.tasks import InputFormat, TaskSource
from metalearn.tasks.images.format import ImageFormat
from metalearn.tasks.sounds.format import SoundFormat
from metalearn.tasks.source import PreprocessingSource
from metalearn.tasks.text.format import TextFormat

log = logging.getLogger(__name__)

#: ``tokenize`` pads short texts to one length, so that the results of several calls can be stacked.
_LEAST_TOKENS = 64
_Inputs: TypeAlias = Tensor | Mapping[str, Tensor]


class Pretrained(nn.Module):
    """A pretrained backbone for images, texts or sounds, under a new head.

    It takes images (N, C, H, W) from 0 to 1, the dict from ``tokenize``, or zero-padded waveforms
    (N, samples) at the model's own rate. It prepares images and waveforms as the backbone expects.
    The backbone stays in eval mode, so it has no dropout, and an algorithm's ``norm`` defaults to
    ``"frozen"`` for it. A backbone is refused if its files lack weights, or if its features are
    random or depend on the padding.

    A sentence-transformers model is pooled as it declares, with its ``Dense`` layers. Other text
    models give their mean token, sound models their mean frame, and image models their own pooled
    output. Of a model such as CLIP it uses the image half, and of one such as T5 the encoder.

    Args:
        name: ``"torchvision/resnet18"``, ``"timm/resnet18.a1_in1k"``, a Hugging Face repository
            such as ``"facebook/dinov2-small"``, or a folder with a timm or Hugging Face model.
        outputs: The number of classes, or of values to predict.
        tune: How many of the backbone's last blocks are not frozen, or ``"all"``. A block is
            one transformer layer or residual unit. The layers after it train too.
        adapter: Put a residual linear layer between the features and the head. It starts as the
            identity.
        middle: For texts and sounds, join the mean token or frame at two thirds of the depth to
            the last layer's features. It keeps more of the wording or the sound.
        weights: For torchvision, a file with the state dict, in place of the download.
        architecture: As ``description`` holds it. It builds the network with random weights.

    Attributes:
        preprocessing: The arguments to give ``tasks.Images``, ``Texts`` or ``Sounds``. ``Trainer``
            and ``evaluate`` fill in those that were left open.
    """

    default_norm = "frozen"

    def __init__(
        self,
        name: str | Path,
        outputs: int,
        *,
        tune: int | str = 1,
        adapter: bool = False,
        middle: bool = False,
        weights: str | Path | None = None,
        architecture: Architecture | None = None,
    ) -> None:
        super().__init__()
        require_count("outputs", outputs)
        require_each("flag", adapter=adapter, middle=middle)
        if tune != "all":
            require_count("tune", tune, minimum=0)
        self._architecture = plan = (architecture or architecture_of(str(name))).copy()
        if weights is not None:
            if plan["library"] != "torchvision":
                problem = "weights is for torchvision's models. Give the model's folder as name."
                raise InputError(problem, argument="weights")
            plan["weights"] = str(weights)
        self.name, self.preprocessing = str(name), preprocessing_of(str(name), plan)
        self.description = {
            "_target_": "metalearn.models.Pretrained",
            **{"name": self.name, "outputs": outputs, "tune": tune, "architecture": plan},
            **{key: True for key, is_on in {"adapter": adapter, "middle": middle}.items() if is_on},
        }
        self._kind = input_kind(self.preprocessing)
        if middle and self._kind == "images":
            raise InputError("middle is for texts and sounds. Turn it off.", argument="middle")
        self._middle, self._own_size = middle, self.image_size() if self._kind == "images" else []
        # Modules of their own, so that a frozen trunk can be skipped together with them.
        self.normalize = _Normalize(plan) if self._kind == "images" else torch.nn.Identity()
        self.body = backbone(plan, None if architecture else self.name)
        self.pool = Pool(plan, middle)
        self.train()
        self._body_arguments = tuple(inspect.signature(self.body.forward).parameters)
        with torch.no_grad(), loading_model(self.name):
            run = partial(self.features, self._example())
            width = (run() if architecture else self._checked()).shape[1]
            if "tuned" in plan or tune == 0:
                self._train_only(plan.get("tuned", []))
            elif isinstance(tune, int):
                self._train_only(last_blocks(self.body, tune, run))
        self.adapter = _Adapter(width) if adapter else None
        self.head = nn.Linear(width, outputs)

    def forward(self, x: _Inputs, *, weights: Weights | None = None) -> Tensor:  # type: ignore[override]
        if weights is not None:
            return self(x, weights=weights)
        features = self.features(x)
        return self.head(features if self.adapter is None else self.adapter(features))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self.body.modules():
            # In eval mode, LeViT and its kin would keep using a copy of their first biases.
            part.training = "attention_bias_cache" in vars(part)
        return self

    def tokenize(self, texts: Sequence[str], *, length: int | None = None) -> dict[str, Tensor]:
        """Return a text model's inputs: a dict of ``input_ids`` and ``attention_mask``.

        Args:
            texts: The strings.
            length: Each is cut or padded to this many tokens, and at most to the model's own limit.
                By default they are padded to the longest, or to 64 tokens if that is more.
        """
        if self._kind != "texts":
            raise InputError(f"{self.name} takes {self._kind}, so it has no tokenizer.")
        form = self.preprocessing["tokenizer"]
        form = form if isinstance(form, TextFormat) else TextFormat.of_model(form, length)
        tokens = [each[:length] for each in form.tokens_of(list(texts))]
        width = length or max(_LEAST_TOKENS, *map(len, tokens))
        limit = json.loads(form.tokenizer)["truncation"]["max_length"]
        return form.padded(tokens, min(width, limit))

    def features(self, x: _Inputs) -> Tensor:
        """The backbone's pooled features, scaled to a squared length of 10.

        Args:
            x: Images, waveforms, or the dict from ``tokenize``.
        """
        if self._kind == "texts" and isinstance(x, Mapping):
            mask = x.get("attention_mask", torch.ones_like(x["input_ids"]))
            return self.pool(self.body(**x, output_hidden_states=self._middle), mask)
        if self._kind == "sounds" and isinstance(x, Tensor) and x.ndim == 2:
            return self.pool(self.body(x), x.new_ones(x.shape[0], 1))
        if self._kind == "images" and isinstance(x, Tensor) and x.ndim == 4:
            return self.pool(self._run_on_images(self.normalize(x)), None)
        wanted = {"images": "(N, C, H, W)", "texts": "as tokens", "sounds": "(N, samples)"}
        fault = f"{self.name} takes {self._kind} {wanted[self._kind]}"
        raise InputError(f"{fault}. Choose a model that suits the data.")

    def image_size(self) -> list[int]:
        """The height and width of the images that ``preprocessing`` asks for."""
        return image_size_in(self.preprocessing)

    def restore(self, architecture: Architecture | None, inputs: InputFormat | None) -> None:
        """Take over a stored run's settings, in place of what the model's files say today.

        Args:
            architecture: The one in the run's description of this model.
            inputs: The run's input format, which has its image size or its tokenizer.
        """
        if architecture is not None:
            if "tuned" in architecture and "tuned" not in self._architecture:
                self._train_only(architecture["tuned"])
            self.description["architecture"] = self._architecture = architecture
            self.pool.follow(architecture)
        if isinstance(inputs, TextFormat):
            self.preprocessing = {"tokenizer": inputs}
        elif isinstance(inputs, ImageFormat):
            stored, keys = inputs.describe(), ("size", "crop", "stretch", "interpolation")
            self.preprocessing = {key: stored[key] for key in keys if key in stored}

    def load_backbone(self) -> None:
        """Give a model that was built from an ``architecture`` its pretrained weights again."""
        with torch.no_grad(), loading_model(self.name):
            self.body.load_state_dict(backbone(self._architecture, self.name).state_dict())
            self._checked()

    def _run_on_images(self, x: Tensor) -> object:
        options: dict[str, object] = {}
        if "noise" in self._body_arguments:  # MAE would shuffle its patches at random
            patches = x[0, 0].numel() // self._architecture["config"]["patch_size"] ** 2
            options["noise"] = torch.arange(patches, device=x.device).expand(x.shape[0], -1)
        if (size := list(x.shape[2:])) == self._own_size:
            return self.body(x, **options)
        if 2 * size[0] <= self._own_size[0]:
            _warn_of_small_images(self.name, size[0], self._own_size[0])
        if "interpolate_pos_encoding" in self._body_arguments:
            options["interpolate_pos_encoding"] = True
        try:
            return self.body(x, **options)
        except (AssertionError, RuntimeError, ValueError) as error:
            if not re.search("size|shape|height|width", str(error)):
                raise
            raise InputError(
                f"{self.name} cannot take images of size {size} ({first_line(error)}). Use its "
                f"own, with {setting('data.size', self._own_size[0])}."
            ) from error

    def _train_only(self, names: list[str]) -> None:
        for name, parameter in self.body.named_parameters():
            parameter.requires_grad_(name in names)

    def _example(self, padding: int = 0) -> Tensor | dict[str, Tensor]:
        like = next(self.body.parameters())
        if self._kind == "sounds":
            return F.pad(torch.arange(4000).to(like).cos()[None], (0, 1000 * padding))
        if self._kind == "images":
            shape = 1, 3, *self._own_size
            return torch.arange(math.prod(shape)).to(like).view(shape).cos().abs()
        pad = self._architecture["config"].get("pad_token_id") or 0
        ids = torch.tensor([[3, 4, 2, 4, 3, 2] + [pad] * padding], device=like.device)
        return {"input_ids": ids, "attention_mask": (torch.arange(ids.numel()) < 6).to(ids)[None]}

    def _checked(self) -> Tensor:
        """Complete the loaded backbone and check it. Return the features of an example."""
        self.pool.load_dense_layers(self.name, self._architecture.get("revision"))
        missing = {name: w for name, w in self.body.state_dict().items() if w.isnan().any()}
        if not (features := self.features(self._example())).isfinite().all():
            raise InputError(
                f"The files of {self.name} lack weights for {listing(missing or ['it'], 3)}. "
                "Save the network itself, since a wrapper around it adds a prefix to each name."
            )
        for weight in missing.values():  # the features do not use it
            weight.nan_to_num_()
        for padding in [0] if self._kind == "images" else [0, 5]:
            if (self.features(self._example(padding)) - features).norm() > 1e-4 * features.norm():
                fault = "depend on the batch's padding" if padding else "differ from call to call"
                raise InputError(
                    f"The features of {self.name}, a {type(self.body).__name__}, {fault}. Choose a "
                    "model of another architecture."
                )
        return features


def backbone_in(model: torch.nn.Module) -> Pretrained | None:
    return next((part for part in model.modules() if isinstance(part, Pretrained)), None)


def input_format_for(model: Pretrained, length: int | None) -> InputFormat:
    """The format that reads files as the backbone expects. ``length`` truncates texts."""
    if (kind := input_kind(settings := model.preprocessing)) == "texts":
        return TextFormat.of_model(settings["tokenizer"], length)
    if length is not None:
        raise InputError(f"length is for texts, but {model.name} takes {kind}. Leave it out.")
    return (SoundFormat if kind == "sounds" else ImageFormat).from_settings(settings)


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
    def __init__(self, plan: Architecture) -> None:
        super().__init__()
        self._is_bgr = plan.get("is_bgr", False)
        units = torch.tensor([plan["mean"], plan["std"]])
        self.units = torch.nn.Buffer(units[..., None, None], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return ((x.flip(1) if self._is_bgr else x) - self.units[0]) / self.units[1]


class _Adapter(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(width, width))
        self.bias = torch.nn.Parameter(torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        return features + F.linear(features, self.weight, self.bias)
