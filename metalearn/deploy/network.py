"""Running a predictor's model: from raw inputs to answers."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from metalearn.core.errors import InputError
from metalearn.core.targets.base import Answers
from metalearn.core.trees import Batch, Tree, Weights, concatenated, count_of, map_tensors, rows_of
from metalearn.deploy.adapted import Adapted, Group
from metalearn.deploy.ridge_head import RidgeHead
from metalearn.deploy.support import INPUTS_AT_A_TIME
from metalearn.learner.losses import scores_in
from metalearn.learner.normalization import bind_with_norm
from metalearn.learner.placement import real_parameter, set_precision
from metalearn.nn import materialize
from metalearn.nn.module import call_model
from metalearn.tasks.input_format import in_batches
from metalearn.tasks.tables.format import TableFormat

_NO_SCALE = torch.full((1, 2), torch.nan, dtype=torch.float64)


def model_holding(weights: Weights, model: Module) -> Module:
    """A separate model in eval mode on the CPU, for ``Network``.

    Statistics for each call of a layer are left to ``bind``, which shares them without a lock.
    """
    by_call = _statistics_by_call(weights)
    own = materialize(model, {n: w for n, w in weights.items() if n not in by_call}).cpu()
    set_precision(own, next(w.dtype for w in weights.values() if w.is_floating_point()))
    return own.eval()


class Network(Module):
    """A predictor's content with the model that runs it. No call changes either of them."""

    def __init__(self, adapted: Adapted, model: Module) -> None:
        super().__init__()
        self.adapted, self.model = adapted, model
        self.ridge_head = RidgeHead(**adapted.ridge.state if adapted.ridge else {})
        # A ridge head for classes, or a posterior for values, takes the input of one layer.
        self._layer = reader.layer if (reader := adapted.ridge or adapted.errors) else None
        self._weights = dict(model.named_parameters()) | _statistics_by_call(adapted.weights)
        scales = (group.scale for group in (*adapted.groups, Group()))
        self._scales = torch.cat([_NO_SCALE if scale is None else scale for scale in scales])

    def forward(self, x: Batch, groups: Tensor | None = None) -> Tensor:
        """Only exports call this. Their model already holds its weights, so nothing is bound."""
        scale = self._scales[:1] if groups is None else self._scales[groups]
        return self._answer(self.model, x, Group(scale=scale), None, None).outputs

    @torch.no_grad()
    def answer(
        self, raw: Batch, group: Group, level: float | None = None, threshold: float | None = None
    ) -> Answers:
        """One group's answers. A level asks for intervals, and a threshold for novelty."""
        answer = partial(self._answer, group=group, level=level, threshold=threshold)
        return self._map(answer, raw, group)

    @torch.no_grad()
    def features(self, raw: Batch, layer: str) -> Tensor:
        """The input of one of the model's layers, in float32 or better."""
        found = self._map(lambda model, x: self._run(model, x, layer)[1], raw, Group())
        return found.to(torch.promote_types(found.dtype, torch.float32))

    def require_independent_answers(self, raw: Batch) -> None:
        group = self.adapted.groups[0]
        together, alone = (self.answer(x, group).outputs[0] for x in (raw, rows_of(raw, [0])))
        if not torch.allclose(together, alone, rtol=1e-3, atol=1e-3):
            raise InputError(
                "In eval mode, the model answers differently for an input alone than in a batch. "
                "Remove what mixes a batch's inputs or draws random numbers."
            )

    def _map(self, function: Callable[[Module, Batch], Tree], raw: Batch, group: Group) -> Tree:
        """Call the function on the model with the group's weights, a few inputs at a time."""
        if not count_of(raw):
            raise InputError("There are no inputs. Give at least one.")
        device, places, parts = real_parameter(self.model).device, [], []
        weights = {name: w.to(device) for name, w in (self._weights | group.weights).items()}
        raw = map_tensors(Tensor.cpu, raw)
        for rows, x in in_batches(self.adapted.inputs, raw, INPUTS_AT_A_TIME):
            binding = bind_with_norm(self.model, weights, "frozen")
            with binding as model:
                parts.append(binding.result(function(model, x)))
            places.append(rows)
        return rows_of(concatenated(parts), torch.cat(places).argsort())

    def _answer(
        self, model: Module, x: Batch, group: Group, level: float | None, threshold: float | None
    ) -> Answers:
        ridge, errors, inputs = self.adapted.ridge, self.adapted.errors, self.adapted.inputs
        decode: Callable[[Tensor], Tensor] = inputs.decode
        if isinstance(inputs, TableFormat) and inputs.unit and isinstance(x, Tensor):
            # A series without support rows is scaled by the lags themselves.
            scale = inputs.scale_of(x[:, inputs.lag_places])
            if group.scale is not None:
                scale = torch.where(group.scale.isnan(), scale, group.scale.to(x))
            x, start = inputs.in_scale(x, scale)
            decode = partial(torch.addcmul, start, scale[:, 1:])
        outputs, features = self._run(model, x, self._layer)
        if level is not None and errors:
            margin = errors.quantile(level, group.is_adapted)
            if group.posterior:
                margin = margin * group.posterior.spread(features)
            middle = decode(outputs.double())
            upper = decode(outputs + margin.expand(len(outputs), -1).reshape(outputs.shape))
            return Answers(middle, middle - (upper - middle).abs(), middle + (upper - middle).abs())
        scores = self.ridge_head(features) if ridge and ridge.answers else outputs
        # Raw inputs in float64 get answers in float64, which a target with a large mean needs.
        dtype = x.dtype if isinstance(x, Tensor) and x.is_floating_point() else scores.dtype
        decoded = self.adapted.target.decode(scores, lambda values: decode(values.to(dtype)))
        if threshold is None:
            return Answers(decoded)
        novelty = self.ridge_head.novelty(features)
        return Answers(decoded, novelty=novelty, unknown=novelty > threshold)

    def _run(self, model: Module, x: Batch, layer: str | None) -> tuple[Tensor, Tensor]:
        """The model's outputs and the layer's input. Without a layer, the outputs twice."""
        like, seen = real_parameter(model), list[Tensor]()
        encoded = self.adapted.inputs.encode(x)
        x = map_tensors(lambda t: t.to(like.dtype) if t.is_floating_point() else t, encoded)
        if not like.is_cpu:  # an export must not name a device
            x = map_tensors(lambda tensor: tensor.to(like.device), x)
        with ExitStack() as hooks:
            if layer is not None:  # the hook is on this call's own copy of the model
                watch = model.get_submodule(layer).register_forward_pre_hook
                hooks.enter_context(watch(lambda _, arguments: seen.append(arguments[0])))
            outputs = scores_in(call_model(model, x))
        found = outputs, seen[0] if seen else outputs
        return found if like.is_cpu else map_tensors(Tensor.cpu, found)


def _statistics_by_call(weights: Weights) -> Weights:
    ends = "running_mean", "running_var"
    return {name: rows for name, rows in weights.items() if name.endswith(ends) and rows.ndim == 2}
