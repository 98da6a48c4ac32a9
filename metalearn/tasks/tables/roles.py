"""The parts that the user gives to the columns of a training table."""

from collections.abc import Sequence

from metalearn.core.errors import InputError, listing
from metalearn.core.names import listed_names
from metalearn.tasks.tables.cells import Cells


class Roles:
    """Columns as the header names them, with ``""`` for a part that no column has.

    Args:
        names: The columns of the group, the target, the order and the split.
        features: By default, all but the group, the target and the split.
        codes: The features whose numbers are names.
        forecasts: The order is no feature by default either. Every forecast lies beyond the times
            that were trained on, where a model is arbitrary.
    """

    def __init__(
        self,
        cells: Cells,
        names: Sequence[object],
        features: object,
        codes: object,
        forecasts: bool,
    ) -> None:
        task, target, order, split = ("" if n is None else cells.title(str(n)) for n in names)
        self.cells, self.task, self.target = cells, task, target
        self.order, self.split = order, split
        self.categorical = set(map(cells.title, listed_names(codes)))
        if order and order in (task, target):
            fault = f"is also the {'group' if order == task else 'target'}"
            raise InputError(f"order_column {fault}. Name one of times.")
        if features is None:
            unnamed = (f"column {number}" for number in cells.unnamed)
            cells.findings.leave_out("columns without a name", *unnamed)
            taken = (task, target, order) if forecasts else (task, target)
            features = [name for name in cells.names if name not in taken]
        self.features = [n for n in map(cells.title, listed_names(features)) if n != split]
        if len({task, target, *self.features}) < 2 + len(self.features):
            raise InputError(
                f"The group ({task!r}), the target ({target!r}) and the features "
                f"({listing(self.features)}) must all be different columns."
            )
        numeric = target, order, *(n for n in self.features if n not in self.categorical)
        cells.settle_mark([name for name in numeric if name])
