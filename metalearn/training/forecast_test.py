"""The test of a run on series: forecasts of a later period, in the user's units."""

from torch import Tensor

from metalearn.evaluation.backtest import Backtest
from metalearn.evaluation.estimates import Evaluation
from metalearn.evaluation.forecast_baselines import simple_forecasts
from metalearn.evaluation.forecasts import Calibration
from metalearn.evaluation.intervals import LEVEL
from metalearn.evaluation.verdicts import as_text, paired_differences
from metalearn.execution import ranks
from metalearn.learner.algorithm import Algorithm
from metalearn.storage.specs import Stored
from metalearn.tasks import Series
from metalearn.training.finishing import FinalTest


class ForecastTest(FinalTest):
    """The test's forecasts are calibrated on validation alone, and a predictor's on both."""

    _source: Series

    def run(self) -> Evaluation:
        state, source = self._state, self._source
        scores = state.held_out(source, "test").scores(state.evaluator.scores)
        self._own = own = self._backtest(self._trainer.algorithm)
        losses = state.evaluator.summary(scores, "test", ("loss", state.monitor.name))
        evaluation = own.added_to(losses)
        self._keep(kept := Calibration.fitted(*own.both))
        is_new = source.held_out.is_new[own.origins.series]
        parts = {"known": ~is_new, "held_out": is_new}
        by_kind = {name: own.scores(rows) for name, rows in parts.items() if rows.any()}
        results = self._results(evaluation) | {
            "forecast": by_kind | {"network_weight": kept.weight},
            "intervals": {"level": LEVEL, "test_coverage": own.scores(is_new | True)["coverage"]},
        }
        self._finish(results, evaluation)
        lines = [_summary(name, found) for name, found in by_kind.items()]
        if kept.errors is None:
            lines.append("Those are too few values to calibrate on. Predictors give no intervals.")
        if self._trainer.compare and len(own.groups):
            others = {name: own.mase(values) for name, values in self._others().items()}
            found = paired_differences(own.mase(own.values), others, own.groups, "mase")
            self._write(results | {"comparison": found})
            lines.insert(0, as_text(found))
            if ranks.rank() == 0:
                from metalearn.training.pictures import forecast_picture  # slow to import

                self._write_picture(forecast_picture(source, "test", own.values, own.bounds))
        state.say("\n".join(lines))
        return evaluation

    def after_final_fit(self) -> None:
        """Keep each step's intervals as wide, on average, as those that were measured to hold.

        The final network has seen the errors of later periods, so its own bounds are often wider.
        """
        state, (tested, truth) = self._state, self._own.both
        try:
            state.load("final")
            final = self._backtest(self._trainer.algorithm).both[0]
        finally:
            state.load_weights(self.best)
        ratios = (tested.below + tested.above) / (final.below + final.above)
        self._keep(Calibration.fitted(tested, truth).scaled(ratios.nanmedian(0).values))

    def _backtest(self, algorithm: Algorithm) -> Backtest:
        return Backtest(algorithm, self._source, self._trainer.test_tasks)

    def _keep(self, calibration: Calibration) -> None:
        if ranks.rank() == 0:
            self._state.folder.write_json("intervals.json", calibration._asdict())

    def _others(self) -> dict[str, Tensor]:
        own, source, report = self._own, self._source, self._state.reporter("comparison")
        others = {"no_adaptation": own.unadapted(), "smoothing_alone": own.test.start}
        others |= {name: self._backtest(rival).values for name, rival in self._trained_rivals()}
        return others | ranks.on_first_rank(lambda: simple_forecasts(source, own.origins, report))


def _summary(kind: str, scores: Stored) -> str:
    shares = [share for share in scores["coverage_by_step"] if share is not None]
    mase = "" if scores["mase"] is None else f"MASE {scores['mase']:.3f}; "
    return (
        f"{scores['series']} {kind.replace('_', '-')} series: {mase}{LEVEL:.0%} intervals cover "
        f"{scores['coverage']:.1%} ({min(shares):.0%} to {max(shares):.0%} by step)."
    )
