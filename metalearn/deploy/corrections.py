"""Adding, relabelling and removing the examples of a predictor that keeps their features."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_choice
from metalearn.core.names import label_names, matched_to_classes
from metalearn.core.targets import Categories
from metalearn.core.trees import Batch
from metalearn.core.wording import worded
from metalearn.deploy.adapted import Adapted
from metalearn.deploy.calibration import ROUNDING, fitted_to, name_features
from metalearn.deploy.network import Network
from metalearn.deploy.ridge_head import Examples
from metalearn.deploy.support import Options, read_examples, require_equal_counts
from metalearn.learner.placement import real_parameter
from metalearn.tasks.input_format import ItemFormat
from metalearn.tasks.layouts import FileFormat, is_table

#: A GPU's convolutions round to ten bits.
_GPU_ROUNDING = 3e-3
_COMPARED_AT_A_TIME = 1024


class Correction:
    """One change to a predictor's examples. It returns new content, and alters nothing.

    An input is recognised by its features, so the predictor stores neither inputs nor digests.
    """

    def __init__(self, network: Network) -> None:
        self._adapted = adapted = network.adapted
        # An algorithm's own head cannot be fitted again without the algorithm.
        if not (adapted.examples and adapted.ridge and adapted.ridge.answers):
            command = worded(python="Predictor.from_run", command="'metalearn adapt RUN SUPPORT'")
            raise InputError(
                "Only a ridge head on frozen features can be corrected, and this predictor answers "
                "by another. Make it again from all the examples that it should have, with "
                f"{command}. A ridge head comes from a backbone, from a run that adapts only the "
                "head of a pretrained model, or from ProtoNet or R2D2 with "
                f"{worded(python='calibrate=True', command='--calibrate')}."
            )
        self._network, self._old, self._layer = network, adapted.examples, adapted.ridge.layer
        self._members = adapted.categories.members(self._old.y)
        self._classes = adapted.target.names or []
        self._rounding = ROUNDING if real_parameter(network.model).is_cpu else _GPU_ROUNDING

    def adding(self, support: object, options: Options) -> Adapted:
        start, _, batches, y, groups = read_examples(self._adapted, support, options)
        self._adapted.groups_for([group.name or "" for group in groups])  # refuses other tasks
        features, members = self._features(batches), start.categories.members(y)
        require_equal_counts("The support set", len(features), len(y))
        is_kept = ~self._matches(features)[0]
        old = F.pad(self._members[is_kept], (0, members.shape[1] - len(self._classes)))
        features = torch.cat([self._old.features[is_kept], features])
        return self._refitted(features, torch.cat([old, members]), start.categories)

    def removing(self, inputs: object, classes: Iterable[object], options: Options) -> Adapted:
        names = matched_to_classes(label_names(classes), self._classes)
        for name in names:
            require_choice("A class to remove", name, self._classes)
        is_removed = torch.zeros(len(self._members), dtype=torch.bool)
        if inputs is not None:
            is_removed, is_found = self._matches(self._features(self._read(inputs, options)))
            if places := listing((~is_found).nonzero()[:, 0].add(1).tolist()):
                raise InputError(
                    f"Of the inputs to remove, the predictor does not have number {places}, so "
                    "nothing was removed. Give each one exactly as it was added."
                )
        features, members = self._old.features[~is_removed], self._members[~is_removed]
        return self._refitted(features, members, self._adapted.categories, names)

    def _read(self, inputs: object, options: Options) -> Iterator[Batch]:
        """Inputs as for ``predict``, or else with their labels, as they were added."""
        form, usual = self._adapted.inputs, self._adapted.target.reading_options()
        is_list = isinstance(form, FileFormat) and isinstance(inputs, str | Path)
        is_labelled = is_table(Path(str(inputs))) if is_list else isinstance(inputs, Mapping)
        if isinstance(form, ItemFormat) and is_labelled:
            inputs = form.list_labelled(inputs, **usual | dict(options))[0]
        return form.read_batches(inputs, **options)

    def _features(self, batches: Iterable[Batch]) -> Tensor:
        return torch.cat([self._network.features(raw, self._layer) for raw in batches])

    def _matches(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Which stored examples are among these inputs, and which of these inputs are stored."""
        stored = self._old.features.double()
        limits = self._rounding * stored.norm(dim=1)
        parts = features.double().split(_COMPARED_AT_A_TIME)
        is_same = torch.cat([torch.cdist(part, stored) <= limits for part in parts])
        return is_same.any(0), is_same.any(1)

    def _refitted(
        self, features: Tensor, members: Tensor, target: Categories, removed: Sequence[str] = ()
    ) -> Adapted:
        """A class without examples goes too, unless the model was trained with it."""
        inputs, used = self._adapted.inputs, members.any(0).tolist()
        columns = {
            name: column
            for column, name in enumerate(target.names or [])
            if (used[column] or name in inputs.classes) and name not in removed
        }
        rows, y = target.from_members(members[:, list(columns.values())])
        if len(classes := list(columns)) < 2 or not len(y):
            raise InputError(
                f"A predictor needs examples of two or more classes, but this would leave "
                f"{f'only {listing(classes)}' if len(y) and classes else 'none'}. Add others first."
            )
        adapted = replace(self._adapted, target=target.named(classes))
        return fitted_to(Examples(features[rows], y, self._names(classes)), adapted, self._layer)

    def _names(self, classes: list[str]) -> Tensor | None:
        """The features of the classes' names. Only new names go through the model."""
        stored = self._old.names
        known = {} if stored is None else dict(zip(self._classes, stored, strict=True))
        new = [name for name in classes if name not in known]
        if (found := name_features(self._network, new, self._layer)) is not None:
            known |= zip(new, found, strict=True)
        return torch.stack([known[name] for name in classes]) if known else None
