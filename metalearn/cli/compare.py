"""``metalearn compare``."""

import argparse
import logging
import math
from collections import defaultdict
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from metalearn.core.errors import InputError, listing
from metalearn.core.trees import dotted
from metalearn.evaluation.estimates import student_t
from metalearn.storage.run_folder import RunFolder, is_command_config
from metalearn.storage.specs import Stored

log = logging.getLogger(__name__)

#: Keys with these prefixes do not make two runs different experiments.
_INCIDENTAL = (
    *("seed", "run_dir", "resume", "composed_from", "execution.", "trainer.check"),
    *("trainer.checkpoint_every", "trainer.log_every", "trainer.device", "trainer.progress"),
)
#: Runs that differ in one of these keys of ``data`` were tested on different tasks.
_PROTOCOL = ("_target_", "ways", "shots", "queries", "eval_seed", "first_test_task")
_MOST_KEYS = 6


class _Finished(NamedTuple):
    path: Path
    seed: int | None
    settings: dict[str, str]
    results: Stored
    split: str
    is_from_command: bool


def compare_command(options: argparse.Namespace) -> None:
    paths: dict[Path, Path] = {}
    for given in options.runs:
        if not (found := _runs_in(Path(given))):
            raise InputError(f"{given} holds no run. Name a run_dir, or a folder above some.")
        paths |= {path.resolve(): path for path in found}
    pools: dict[object, list[_Finished]] = defaultdict(list)
    for run in filter(None, map(_read, paths.values())):
        experiment = frozenset(run.settings.items()), run.split
        # The same seed again would narrow the interval, so such a run gets a row of its own.
        is_repeat = any(other.seed == run.seed for other in pools[experiment])
        pools[run.path if is_repeat else experiment].append(run)
    if not (firsts := [pool[0] for pool in pools.values()]):
        raise InputError("None of these runs has finished. Resume them with resume=true.")
    keys = _telling_keys(firsts)
    rows = [_row(pool, keys) for pool in pools.values()]
    # A run of the command and one from Python record different keys, so shared ones decide.
    shared = [k for k in (f"data.{k}" for k in _PROTOCOL) if all(k in r.settings for r in firsts)]
    tests = [(run.split, *map(run.settings.get, shared)) for run in firsts]
    if len(kinds := list(dict.fromkeys(tests))) > 1:
        for row, test in zip(rows, tests, strict=True):
            row["test set"] = str(kinds.index(test) + 1)
        log.warning("Warning: only runs with the same test set were tested on the same tasks.")
    print(_table(rows))


def _runs_in(folder: Path) -> list[Path]:
    if any((folder / name).exists() for name in ("results.json", "checkpoints")):
        return [folder]
    return [run for inside in sorted(folder.glob("*/")) for run in _runs_in(inside)]


def _read(path: Path) -> _Finished | None:
    folder = RunFolder(path)
    results, stored = folder.read_json("results.json"), folder.read_settings()
    config = dotted(stored)
    if str(config.get("data._target_")).startswith("metalearn."):
        config.pop("data.root", None)  # split.json tells our sources' data apart, wherever it lies
    planned = results and config.get("trainer.steps", results["steps"])
    if results is None or not (results["steps"] == planned or results.get("stopped_early")):
        log.warning("Left out %s, which has not finished.", path)
        return None
    # A key that is null counts like one that is absent.
    keys = [key for key in config if not key.removeprefix("config.").startswith(_INCIDENTAL)]
    settings = {key: str(config[key]) for key in keys if config[key] is not None}
    split = repr(folder.read_json("split.json"))
    return _Finished(path, config.get("seed"), settings, results, split, is_command_config(stored))


def _telling_keys(runs: list[_Finished]) -> list[str]:
    """The keys in which the runs differ. If there are many, enough of them to tell each apart."""
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    by_pair = [[key for key in keys if _differ(key, pair)] for pair in combinations(runs, 2)]
    differing = [key for key in keys if any(key in found for found in by_pair)]
    if len(differing) <= _MOST_KEYS:
        return differing
    firsts = {min(found, key=lambda key: "_target_" not in key) for found in by_pair if found}
    chosen = [key for key in differing if key in firsts or "_target_" in key]
    log.info("The runs also differ in %s.", listing(k for k in differing if k not in chosen))
    return chosen


def _differ(key: str, pair: tuple[_Finished, _Finished]) -> bool:
    """A key that one run lacks counts only if that run could have recorded it."""
    values, owner = [run.settings.get(key) for run in pair], key.partition(".")[0]
    kinds = {(run.settings.get(f"{owner}._target_"), run.is_from_command) for run in pair}
    return values[0] != values[1] and (None not in values or "_target_" in key or len(kinds) == 1)


def _row(runs: list[_Finished], keys: list[str]) -> dict[str, str]:
    row = {"run": f"{runs[0].path}{f' and {len(runs) - 1} more' * (len(runs) > 1)}"}
    for key in keys:
        value = runs[0].settings.get(key, "-")
        row[key.removesuffix("._target_")] = value.split(".")[-1] if "_target_" in key else value
    row["seeds"] = ",".join("-" if run.seed is None else str(run.seed) for run in runs)
    tests = [run.results["test"] for run in runs]
    metrics = [name for name, of in tests[0].items() if isinstance(of, dict) and "mean" in of]
    for metric in dict.fromkeys(["accuracy", *metrics]):
        form = ".2%" if metric == "accuracy" else ".4f"
        if all(metric in test for test in tests):
            means = [math.nan if (m := test[metric]["mean"]) is None else m for test in tests]
            ci95 = tests[0][metric]["ci95"]
            if len(runs) > 1:  # Student's interval
                ci95 = student_t(len(runs) - 1) * np.std(means, ddof=1) / math.sqrt(len(runs))
            row[metric] = f"{fmean(means):{form}}" + ("" if ci95 is None else f" +/- {ci95:{form}}")
    row["interval over"] = "seeds" if len(runs) > 1 else "tasks"
    row["transductive"] = "yes" if tests[0]["transductive"] else "no"
    row["seconds"] = f"{fmean(run.results['seconds'] for run in runs):.0f}"
    return row


def _table(rows: list[dict[str, str]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    names.sort(key=lambda name: name in ("interval over", "transductive", "seconds"))
    lines = [names, *([row.get(name, "-") for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
