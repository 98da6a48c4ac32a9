"""``Predictor``: an adapted model that takes a user's files and answers in their terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_format
from metalearn.core.files import read_tensors, write_tensors
from metalearn.core.trees import map_tensors, tensors_in
from metalearn.deploy.adapting import adapt_to_support
from metalearn.deploy.exporting import export_network
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.learner.placement import set_precision
from metalearn.nn import materialize
from metalearn.nn.module import call_model
from metalearn.nn.wrappers import Wrapper
from metalearn.storage.inputs import input_format_from, inputs_of
from metalearn.storage.loading import load, stored_inputs
from metalearn.storage.rebuilding import model_from
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.targets import built, targets_in
from metalearn.storage.trust import require_trust
from metalearn.tasks import InputFormat, TaskSource
from metalearn.tasks.tensors import input_format_of

#: The versions of a predictor's file, and of an export's metadata.
FORMAT, EXPORT_FORMAT = 2, 1
_INPUTS_AT_A_TIME = 64


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """For classes, ``labels`` and ``probabilities`` (N, classes); else ``values`` (N, targets)."""

    labels: list[str] | None = None
    probabilities: Tensor | None = None
    values: Tensor | None = None


class Predictor:
    """A model that is adapted to one support set, with its preprocessing and class names.

    Make one with ``from_run``, ``from_algorithm`` or ``load``. Its answer for an input does not
    depend on the other inputs.

    Attributes:
        classes: The names of the probabilities' columns; ``None`` in regression.
        input_format: The ``InputFormat`` that reads its inputs.
    """

    def __init__(
        self,
        stored: Mapping[str, Any],
        model: torch.nn.Module,
        input_format: InputFormat | None = None,
    ) -> None:
        self.classes: list[str] | None = stored["classes"]
        self._stored = dict(stored)
        self.input_format = input_format or input_format_from(
            stored["inputs"], "The predictor", False
        )
        self._dtype = next(w.dtype for w in stored["weights"].values() if w.is_floating_point())
        fixed = materialize(model, stored["weights"]).cpu().requires_grad_(False)
        set_precision(fixed, self._dtype)
        self._network = _Network(self.input_format, fixed, self.classes is not None).eval()

    @classmethod
    def from_run(
        cls,
        run: str | Path,
        support: Any,
        *,
        steps: int | None = None,
        trust_code: bool = False,
        extras: Any = None,
        **table_options: Any,
    ) -> "Predictor":
        """Adapt the best checkpoint of a run, of the train command or of ``Trainer``.

        Args:
            run: The run's folder.
            support: A folder of class folders, or a dict from class to images; a table's file, or
                a DataFrame; or a tuple of inputs and targets.
            steps: Inner steps. Defaults to those of the run's test.
            trust_code: Allow the run to import a user's own model, algorithm, loss or format.
            extras: For an objective that reads a task's ``extras``.
            table_options: ``decimal``, ``encoding`` and ``sheet``, as for ``tasks.Table``.
        """
        algorithm, stored = load(run, trust_code=trust_code), stored_inputs(RunFolder(run))
        inputs = input_format_from(stored["inputs"], Path(run) / "inputs.json", trust_code)
        return cls._from_support(algorithm, stored, inputs, support, steps, extras, table_options)

    @classmethod
    def from_algorithm(
        cls,
        algorithm: Algorithm,
        tasks: TaskSource,
        support: Any,
        *,
        steps: int | None = None,
        extras: Any = None,
        **table_options: Any,
    ) -> "Predictor":
        """Adapt an algorithm that was trained on ``tasks``. The rest is as in ``from_run``."""
        stored, inputs = inputs_of(algorithm, tasks), input_format_of(tasks)
        return cls._from_support(algorithm, stored, inputs, support, steps, extras, table_options)

    @classmethod
    def load(
        cls, path: str | Path, *, trust_code: bool = False, model: torch.nn.Module | None = None
    ) -> "Predictor":
        """Open a saved predictor. ``model`` stands in for the one that the file describes."""
        stored = read_tensors(Path(path), "Make it again with the adapt command.")
        require_format(stored, FORMAT, path)
        if stored.get("kind") != "predictor":
            raise InputError(f"{path} is not a predictor. Make one with the adapt command.")
        if stored["format"] == 1:  # its only wrapper had a key of its own
            context = stored.pop("context")
            wrapper = context and {"_target_": "metalearn.nn.WithContext", **context}
            stored |= {"format": FORMAT, "wrapper": wrapper}
        if model is None:
            if stored["model"] is None:
                raise InputError(
                    f"{path} was made from a module in Python, which it cannot build. Use "
                    "Predictor.load(path, model=an_instance)."
                )
            require_trust(targets_in(stored["model"]), path, trust_code)
            with torch.random.fork_rng(devices=[]):
                model = model_from(stored["model"])
        if stored["wrapper"]:
            require_trust(targets_in(stored["wrapper"]), path, trust_code)
            with torch.random.fork_rng(devices=[]):
                model = built("wrapper", stored["wrapper"] | {"_partial_": True})(model)
        return cls(stored, model, input_format_from(stored["inputs"], path, trust_code))

    def predict(self, inputs: Any, **table_options: Any) -> Predictions:
        """Take image files or PIL images; a table's file or a DataFrame; or a batch of tensors."""
        batches = self.input_format.read_batches(inputs, **table_options)
        outputs = torch.cat([self._outputs(raw) for raw in batches])
        if not (is_finite := outputs.flatten(1).isfinite().all(1)).all():
            raise InputError(
                f"The answer for input {int((~is_finite).nonzero()[0]) + 1} is not finite. Look "
                "for an extreme or missing value in it."
            )
        if self.classes is None:
            return Predictions(values=outputs)
        labels = [self.classes[place] for place in outputs.argmax(1).tolist()]
        return Predictions(labels=labels, probabilities=outputs)

    def save(self, path: str | Path) -> None:
        """Write tensors and plain values, which ``load`` opens without the run or the data."""
        write_tensors(Path(path), self._stored)

    def export(self, path: str | Path) -> None:
        """Write a ``.pt2`` or an ``.onnx`` file that runs without this package."""
        metadata = {
            "format": EXPORT_FORMAT,
            **{key: self._stored[key] for key in ("classes", "inputs")},
        }
        export_network(self._network, self.input_format, metadata, Path(path))

    @classmethod
    def _from_support(
        cls,
        algorithm: Algorithm,
        run: Mapping[str, Any],
        inputs: InputFormat,
        support: Any,
        steps: int | None,
        extras: Any,
        table_options: dict[str, Any],
    ) -> "Predictor":
        model = algorithm.model
        raw, y = inputs.read_support(support, **table_options)
        result = adapt_to_support(algorithm, inputs, raw, y, run["has_classes"], steps, extras)
        kept = model.state_dict().keys()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in kept}
        stored = {
            "format": FORMAT,
            "kind": "predictor",
            "model": run["model"],
            "wrapper": model.description if isinstance(model, Wrapper) else None,
            "inputs": run["inputs"],
            "classes": result.classes,
            "weights": {n: w.detach().cpu().clone() for n, w in (buffers | result.weights).items()},
        }
        predictor = cls(stored, model, inputs)
        predictor._require_independent_answers(map_tensors(lambda tensor: tensor[:4], raw))
        return predictor

    @torch.no_grad()
    def _outputs(self, raw: Any) -> Tensor:
        def part(start: int) -> Any:
            return map_tensors(lambda t: t[start : start + _INPUTS_AT_A_TIME].cpu(), raw)

        if not (count := len(next(tensors_in(raw)))):
            raise InputError("There are no inputs. Give at least one.")
        return torch.cat(
            [self._network(part(start)) for start in range(0, count, _INPUTS_AT_A_TIME)]
        )

    def _require_independent_answers(self, raw: Any) -> None:
        together, alone = self._outputs(raw)[:1], self._outputs(map_tensors(lambda t: t[:1], raw))
        if not torch.allclose(together, alone, rtol=1e-3, atol=1e-3):
            raise InputError(
                "In eval mode, the model answers differently for an input alone than in a batch. "
                "Remove what mixes a batch's inputs or draws random numbers."
            )


class _Network(torch.nn.Module):
    """From raw inputs to probabilities, or to values in the user's units."""

    def __init__(self, inputs: InputFormat, model: torch.nn.Module, has_classes: bool) -> None:
        super().__init__()
        self.inputs, self.model, self._has_classes = inputs, model, has_classes

    def forward(self, x: Any) -> Tensor:
        dtype = next(p.dtype for p in self.model.parameters() if p.is_floating_point())
        prepared = map_tensors(
            lambda t: t.to(dtype) if t.is_floating_point() else t, self.inputs.encode(x)
        )
        outputs = scores_in(call_model(self.model, prepared))
        if self._has_classes:
            return outputs.softmax(1)
        is_float = isinstance(x, Tensor) and x.is_floating_point()
        return self.inputs.decode(outputs.to(x.dtype) if is_float else outputs)
