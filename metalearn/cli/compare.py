"""``metalearn compare``."""

import argparse
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from metalearn.core.errors import InputError
from metalearn.core.trees import dotted
from metalearn.evaluation.estimates import student_t
from metalearn.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

#: These do not make two runs different experiments.
_INCIDENTAL: tuple[str, ...] = ("seed", "run_dir", "resume", "execution.", "data.root")
_INCIDENTAL += ("trainer.log_every", "trainer.checkpoint_every", "trainer.check", "trainer.device")
_PROTOCOL = ("data._target_", "data.ways", "data.shots", "data.queries", "data.eval_seed")


@dataclass(frozen=True)
class _Finished:
    path: Path
    seed: Any
    settings: dict[str, Any]
    results: dict[str, Any]
    split: str


def compare_command(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="metalearn compare",
        description="Print one table of test results. Runs that differ only in their seed share a "
        "row, whose 95% interval is over the seeds; that of a single run is over its tasks.",
    )
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder, or one above runs")
    paths = {
        found.resolve(): found
        for given in parser.parse_args(arguments).runs
        for found in _runs_in(Path(given))
    }
    runs = [run for path in paths.values() if (run := _read(path))]
    if not runs:
        raise InputError("None of these runs has finished. Go on with them by resume=true.")
    pools: dict[str, dict[Any, _Finished]] = defaultdict(dict)
    for run in runs:
        pool = pools[repr((sorted(run.settings.items()), run.split))]
        if pool.setdefault(run.seed, run) is not run:
            log.warning(
                "Left out %s, which repeats %s, seed and all.", run.path, pool[run.seed].path
            )
    if len({(run.split, *(run.settings.get(key) for key in _PROTOCOL)) for run in runs}) > 1:
        log.warning("Warning: these runs were not all tested on the same tasks.")
    print(_table([_row(list(pool.values()), _differing(runs)) for pool in pools.values()]))
    return 0


def _runs_in(folder: Path, *, is_named: bool = True) -> Iterator[Path]:
    if any((folder / name).exists() for name in ("results.json", "checkpoints")):
        yield folder
        return
    inside = sorted(path for path in folder.iterdir() if path.is_dir()) if folder.is_dir() else []
    found = [run for path in inside for run in _runs_in(path, is_named=False)]
    if is_named and not found:
        raise InputError(f"{folder} holds no run. Name a run_dir, or a folder above some.")
    yield from found


def _read(path: Path) -> _Finished | None:
    folder = RunFolder(path)
    results = folder.read_json("results.json")
    config = dotted(folder.read_config()) if folder.config.exists() else {"run": str(path)}
    if results is None or results["steps"] != config.get("trainer.steps", results["steps"]):
        log.warning("Left out %s, which has not finished.", path)
        return None
    settings = {key: str(value) for key, value in config.items() if not key.startswith(_INCIDENTAL)}
    return _Finished(
        path, config.get("seed"), settings, results, repr(folder.read_json("split.json"))
    )


def _differing(runs: list[_Finished]) -> list[str]:
    """A key that only some classes have counts where it differs among the runs of one class."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)

    def differs(key: str) -> bool:
        values = defaultdict(set)
        for run in runs:
            owner = None if key.endswith("_target_") else f"{key.partition('.')[0]}._target_"
            values[run.settings.get(owner or "")].add(run.settings.get(key))
        is_common = all(key in run.settings for run in runs)
        return any(
            len(v) > 1 for v in ([set().union(*values.values())] if is_common else values.values())
        )

    return list(filter(differs, keys))


def _row(runs: list[_Finished], keys: list[str]) -> dict[str, str]:
    row = {"run": f"{runs[0].path}{f' and {len(runs) - 1} more' * (len(runs) > 1)}"}
    for key in keys:
        value = runs[0].settings.get(key, "-")
        row[key.removesuffix("._target_")] = (
            value.rpartition(".")[2] if "_target_" in key else value
        )
    row["seeds"] = ",".join(str(run.seed) for run in runs)
    tests = [run.results["test"] for run in runs]
    for metric, form in (("accuracy", ".2%"), ("loss", ".4f")):
        if metric in tests[0]:
            means = [
                math.nan if test[metric]["mean"] is None else test[metric]["mean"] for test in tests
            ]
            ci95 = tests[0][metric]["ci95"] if len(runs) == 1 else _over_seeds(means)
            row[metric] = f"{fmean(means):{form}}" + ("" if ci95 is None else f" +/- {ci95:{form}}")
    row["interval over"] = "seeds" if len(runs) > 1 else "tasks"
    row["transductive"] = "yes" if tests[0]["transductive"] else "no"
    row["seconds"] = f"{fmean(run.results['seconds'] for run in runs):.0f}"
    return row


def _over_seeds(means: list[float]) -> float | None:
    if any(map(math.isnan, means)):
        return None
    return student_t(len(means) - 1) * stdev(means) / math.sqrt(len(means))


def _table(rows: list[dict[str, str]]) -> str:
    names = [*sorted(rows, key=len)[-1]]
    lines = [names, *([row.get(name, "-") for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
