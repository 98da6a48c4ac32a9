"""What follows the last outer step: the test with its intervals and comparison, and a final fit."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import InputError, NotFiniteError
from metalearn.core.files import write_tensors
from metalearn.core.kernels import in_task
from metalearn.core.task import Task
from metalearn.core.trees import Weights
from metalearn.embedding.source import compute_ahead
from metalearn.evaluation.by_step import Observer, metrics_by_step
from metalearn.evaluation.comparison import OBSERVED, Comparison
from metalearn.evaluation.estimates import Evaluation, Scores
from metalearn.evaluation.intervals import (
    LEVEL,
    MOST_TARGETS,
    HeldOut,
    error_quantile,
    held_out_rows,
    thinned,
)
from metalearn.evaluation.lag_errors import lag_errors
from metalearn.evaluation.verdicts import as_text
from metalearn.execution import ranks
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import evaluating
from metalearn.storage.outputs import PICTURE, require_writable, write_picture
from metalearn.storage.specs import Stored
from metalearn.tasks import Table
from metalearn.tasks.tensors import input_format_of
from metalearn.training.run_state import RunState

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

#: The entry of the scores that has each task's predictions, for intervals.
_QUERIES = "(queries)"
_MOST_QUERIES, _MOST_VALUES = 256, 2**21


class FinalTest:
    """Tests the best checkpoint, which it loads.

    The algorithm adapts once to each test task. Observers take the errors for intervals and the
    ablations for the comparison from that same pass. ``write`` gets all the results so far after
    each part, so that a failure loses none.
    """

    def __init__(self, state: RunState, write: Callable[[Stored], None]) -> None:
        self._state, self._trial, self._trainer = state, state.trial, state.trainer
        self._source, self._write = state.trainer.tasks, write
        self.best = state.load("best")
        self._coverage_line = ""

    def run(self) -> Evaluation:
        state, trainer = self._state, self._trainer
        val, test = (state.held_out(self._trial.tasks, split) for split in ("val", "test"))
        observers, comparison = self._interval_observers(), self._comparison()
        observers += [comparison.observe] if trainer.compare else []
        evaluator = state.evaluator  # it may have a compiled graph already
        if observers:
            score, count = partial(metrics_by_step, observers=observers), val.wanted + test.wanted
            evaluator = state.make_evaluator(trainer.algorithm, score, expected_tasks=count)
        scores = test.scores(evaluator.scores)
        metrics = {n: rows for n, rows in scores.items() if not n.startswith((_QUERIES, OBSERVED))}
        evaluation = evaluator.summary(metrics, "test", ("loss", state.monitor.name))
        results = self._results(evaluation)
        if _QUERIES in scores and _QUERIES in (of_val := val.scores(evaluator.scores)):
            queries = of_val[_QUERIES], scores[_QUERIES]
            results |= ranks.on_first_rank(partial(self._keep_errors, *queries))
        self._finish(results, evaluation)
        if trainer.compare:
            self._add_others(comparison)
            self._write(results | {"comparison": (found := comparison.results(scores))})
            state.say(f"{as_text(found)}{self._coverage_line}")
        return evaluation

    def after_final_fit(self) -> None:
        """Adjust what was measured with the best checkpoint to the weights of ``final.pt``."""

    def _finish(self, results: Stored, evaluation: Evaluation) -> None:
        """Write the results, add the tests on other data to them, and tell the callbacks."""
        self._write(results)
        state, evaluator = self._state, self._state.evaluator
        for name, tasks in self._trial.other_tests.items():
            found = evaluator.summary(state.held_out(tasks, "test").scores(evaluator.scores), name)
            state.say(f"Test on {name}: {found}")
            results.setdefault("test_on", {})[name] = found.as_dict()
            self._write(results)
        for callback in self._state.callbacks:
            callback.on_test(self._trainer, self._state.record.step, evaluation)

    def _results(self, evaluation: Evaluation) -> Stored:
        record, monitor, pruner = self._state.record, self._state.monitor, self._trainer.pruner
        return {
            "steps": record.step,
            **({"stopped_early": True} if record.step < self._trainer.steps else {}),
            "best_step": self.best["step"],
            "seconds": round(record.seconds, 1),
            "execution": record.execution,
            "execution_reason": record.reason,
            **({"sparsity": pruner.sparsity} if pruner else {}),
            "monitor_mode": monitor.mode,
            "val": {monitor.name: monitor.signed(record.best_score)},
            "test": evaluation.as_dict(),
        }

    def _interval_observers(self) -> list[Observer]:
        """One for a regression whose targets are what the model returns, and otherwise none."""
        task, tasks = self._trial.example, self._trainer.val_tasks + self._trainer.test_tasks
        y = task.query_y

        def observe(algorithm: Algorithm, task: Task, weights: Weights) -> Scores:
            """Each task gives as many rows, spread over its queries or filled up with NaN."""
            rows = held_out_rows(algorithm, task, weights)
            count = min(max(_MOST_VALUES // (tasks * rows.shape[2]), 1), _MOST_QUERIES)
            rows = rows[:, :: math.ceil(rows.shape[1] / count)]
            rows = F.pad(rows, (0, 0, 0, count - rows.shape[1]), value=math.nan)
            return {_QUERIES: rows} if task.query_y.shape[1:] == y.shape[1:] else {}

        if task.target.is_continuous and isinstance(y, Tensor) and y.ndim and not y.is_complex():
            with suppress(Exception), evaluating(self._trainer.algorithm) as view, in_task(task):
                with random_state_kept():
                    rows = held_out_rows(view, task, view.adapt_to(task, steps=0))
                return [observe] if rows.shape[2] <= MOST_TARGETS else []
        return []

    def _keep_errors(self, of_val: Tensor, of_test: Tensor) -> dict[str, object]:
        """Write ``intervals.json``. The coverage is the test's, with a quantile from validation."""
        val, test, both = map(_held_out, (of_val, of_test, torch.cat([of_val, of_test])))
        errors, folder = {"adapted": both.errors(), "prior": both.prior_errors}, self._state.folder
        if not all(each.isfinite().all() for each in errors.values()):
            return {}
        if isinstance(table := self._source, Table) and table.make_input_format().unit:
            kept = lag_errors(self._trainer.algorithm, table)
        else:
            kept = {name: thinned(each) for name, each in errors.items()}
        folder.write_json("intervals.json", kept)
        if len(val.targets) < 1 / (1 - LEVEL):
            return {}
        quantile = error_quantile(val.errors().sort(0).values, LEVEL)
        coverage = (test.errors() <= quantile).double().mean().item()
        summary = f"{LEVEL:.0%} intervals cover {coverage:.1%} of the test's queries"
        self._coverage_line = f"\n{summary}."
        if self._trainer.compare:
            from metalearn.training.pictures import interval_picture  # slow to import

            inputs = input_format_of(self._source)
            self._write_picture(interval_picture(test, quantile, inputs, summary))
        return {"intervals": {"level": LEVEL, "test_coverage": coverage}}

    def _write_picture(self, figure: "Figure") -> None:
        path = str(self._state.folder.path / "predictions.png")
        try:
            require_writable("", path, PICTURE)
            write_picture(path, figure)
        except InputError as error:  # a file of that name is the user's own
            log.warning("Warning: no picture of the predictions is written.%s", error)

    def _comparison(self) -> Comparison:
        state, trainer, trial = self._state, self._trainer, self._trial
        val, test = (state.held_out(trial.tasks, split, "comparison") for split in ("val", "test"))
        context = trial.example, trial.evaluation.metrics, state.make_evaluator
        return Comparison(trainer.algorithm, self._source, val, test, *context)

    def _add_others(self, comparison: Comparison) -> None:
        state = self._state
        try:
            if ranks.on_first_rank(state.folder.start.exists):
                state.load("start")
                comparison.add_algorithm("untrained_start", self._trainer.algorithm)
            comparison.add_baselines()
        finally:
            state.load_weights(self.best)
        for name, rival in self._trained_rivals():
            comparison.add_algorithm(name, rival)

    def _trained_rivals(self) -> Iterator[tuple[str, Algorithm]]:
        for name, rival in self._trainer.rivals.items():
            log.info("Training %s, for the comparison.", name)
            try:
                rival.fit(resume=True)
            except NotFiniteError as error:
                log.warning("Warning: %s is left out of the comparison. %s", name, error)
            else:
                yield name, rival.algorithm


def _held_out(by_task: Tensor) -> HeldOut:
    rows = by_task.transpose(0, 1).flatten(1, 2)
    return HeldOut(*rows[:, ~rows[0].isnan().all(1)])


def fit_on_all_data(state: RunState, best: Stored) -> None:
    """Repeat the run up to its best step, unless ``final.pt`` is there. Then return to ``best``."""
    if ranks.on_first_rank(state.folder.final.exists):
        return
    trainer, steps, rates = state.trainer, best["step"], state.outer.rates()
    tasks, size = state.trial.tasks.with_held_out_data(), trainer.meta_batch
    try:
        state.outer.rewind()
        state.load("start")
        compute_ahead(tasks, [("train", steps * size, trainer.seed)], state.reporter("embedding"))
        state.reporter("final fit")(0, steps * size)
        trainer.algorithm.train()
        with random_state_kept():
            for step in range(steps):
                state.take_step(tasks, step, is_repeated=True)
                state.outer.after_validation(step + 1, state.record.validation)
                for callback in state.callbacks:
                    callback.on_progress(trainer, "final fit", (step + 1) * size, steps * size)
                if state.requests.is_interrupted:
                    raise ranks.Interrupted
        state.require_finite_steps(tasks)
        if ranks.rank() == 0:
            write_tensors(state.folder.final, state.checkpoint(steps))
    finally:
        state.load_weights(best)
        trainer.algorithm.set_progress(max(state.record.step - 1, 0), trainer.steps)
        state.outer.set_rates(rates)
    state.say(f"Final fit: {steps} steps on all the data. Predictors use those weights.")
