"""The comparison with baselines that ends a run."""

import logging
from typing import Any

from torch import Tensor

from metalearn.evaluation.comparison import Comparison, ReturnComparison
from metalearn.evaluation.estimates import Scores
from metalearn.execution.ranks import Report, on_first_rank
from metalearn.models.pretrained import backbone_in
from metalearn.storage.checkpoints import load_weights, read_checkpoint
from metalearn.storage.run_folder import RunFolder
from metalearn.tasks import Table, TaskSource
from metalearn.tasks.source import InteractiveSource
from metalearn.training.settings import Settings

log = logging.getLogger(__name__)


def compare_with_baselines(
    settings: Settings, tasks: TaskSource, test: Scores, best: dict[str, Any], report: Report
) -> dict[str, Any]:
    """The ``comparison`` entry of the results. The algorithm has the checkpoint ``best`` loaded."""
    algorithm, path = settings.algorithm, RunFolder(settings.run_dir).start
    kind = ReturnComparison if isinstance(tasks, InteractiveSource) else Comparison
    comparison = kind(
        tasks=settings.tasks if isinstance(tasks, InteractiveSource) else tasks,
        test=test,
        test_tasks=settings.test_tasks,
        val_tasks=settings.val_tasks,
        seed=settings.eval_seed,
        report=report,
    )
    own, others = comparison.with_ablations(algorithm)
    on_features: dict[str, Tensor] = {}
    if start := on_first_rank(lambda: read_checkpoint(path) if path.exists() else None):
        load_weights(algorithm, start, model_only=False)
        try:
            others["untrained_start"] = comparison.with_best_rate(algorithm)
            if (backbone := backbone_in(algorithm.model)) is not None:
                on_features = comparison.on_frozen_features(algorithm, backbone.pool)
        finally:
            load_weights(algorithm, best, model_only=False)
    others |= on_features or comparison.of_simple_learners()
    if isinstance(table := settings.tasks, Table):
        others |= on_first_rank(lambda: comparison.of_pooled_models(table))
    rival: Any
    for name, rival in settings.rivals.items():
        log.info("Training %s, for the comparison.", name)
        rival.fit(resume=True)
        others[name] = comparison.with_best_rate(rival.algorithm)
    found = comparison.paired(own, others)
    return found | {"on_frozen_features": True} if on_features else found
