"""The end of a run: the test of its best checkpoint, and the comparison."""

import logging
from typing import Any

from metalearn.evaluation.comparison import Comparison, as_text
from metalearn.evaluation.estimates import Evaluation, Scores, summarised
from metalearn.execution.ranks import on_first_rank, rank
from metalearn.storage.checkpoints import load_weights, read_checkpoint
from metalearn.training.run import Run

log = logging.getLogger(__name__)


def tested(run: Run) -> Evaluation:
    trainer, record = run.trainer, run.record
    best = on_first_rank(lambda: read_checkpoint(run.folder.best_checkpoint()))
    load_weights(run.algorithm, best, model_only=False)
    rows = run.evaluator.scores_over_ranks(
        trainer.tasks, "test", trainer.test_tasks, trainer.eval_seed
    )
    scores = summarised(rows, transductive=run.algorithm.transductive)
    run.board.evaluation("test", record.step, scores)
    results = {
        "steps": record.step,
        "best_step": best["step"],
        "seconds": round(record.seconds, 1),
        "execution": record.execution,
        "execution_reason": record.reason,
        **({"sparsity": trainer.pruner.sparsity} if trainer.pruner else {}),
        "val": {"accuracy": record.best_score} if scores.accuracy else {"loss": -record.best_score},
        "test": scores.as_dict(),
    }
    _report(run, results, f"Test, with the weights of step {best['step']}: {scores}")
    if trainer.compare:
        results["comparison"] = comparison = _comparison(run, rows, best)
        _report(run, results, as_text(comparison))
    return scores


def _report(run: Run, results: dict[str, Any], text: str) -> None:
    if rank() == 0:
        run.folder.write_json("results.json", results)
    run.progress.say(text)


def _comparison(run: Run, test: Scores, best: dict[str, Any]) -> dict[str, Any]:
    trainer, algorithm, path = run.trainer, run.algorithm, run.folder.start
    comparison = Comparison(
        tasks=trainer.tasks,
        test_tasks=trainer.test_tasks,
        val_tasks=trainer.val_tasks,
        seed=trainer.eval_seed,
    )
    own = comparison.of_algorithm(algorithm)
    others = comparison.without_adaptation(algorithm)
    if start := on_first_rank(lambda: read_checkpoint(path) if path.exists() else None):
        load_weights(algorithm, start, model_only=False)
        try:
            others["untrained_start"] = comparison.with_best_rate(algorithm)
        finally:
            load_weights(algorithm, best, model_only=False)
    others |= comparison.of_simple_learners()
    for name, rival in trainer.rivals.items():
        log.info("Training %s, for the comparison.", name)
        rival.fit(resume=True)
        others[name] = comparison.with_best_rate(rival.algorithm)
    return comparison.paired(own, others, test)
