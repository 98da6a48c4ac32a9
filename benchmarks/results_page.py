"""The tables and charts of docs/results.md, from the records. ``docs/generate.py`` writes them."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import matplotlib.figure
from matplotlib import colormaps

from benchmarks import report
from benchmarks.catalogue import ALGORITHMS, BALANCING, PRUNING, QUICK, RETURNS, TABLES
from benchmarks.published import FIGURES, FSMOL_FIGURES, Figure
from benchmarks.reproduce import RECORDS

Record: TypeAlias = dict[str, Any]


def read_records(folder: Path = RECORDS) -> dict[str, Record]:
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


def blocks() -> dict[str, str]:
    """The Markdown for each marked place of the page, by name."""
    records = read_records()
    cpu, gpu = (read_records(RECORDS / device).get("results") for device in ("cpu", "gpu"))

    def among(names: Iterable[str]) -> dict[str, Record]:
        return {name: records[name] for name in names if name in records}

    on_gpu = [_machine(gpu), *report.sections(gpu).values()] if gpu else ["No GPU has been tried."]
    return {
        "papers": _papers(records),
        "quick": _quick(among(QUICK)),
        "algorithms": _algorithms(among(sorted(ALGORITHMS))),
        "tables": _tables(among(TABLES)),
        "fsmol": _fsmol(records["fsmol"]),
        "returns": _returns(among(RETURNS)),
        "pruning": _pruning(among(PRUNING)),
        "balancing": _balancing(among(BALANCING)),
        "gpu": "\n\n".join(on_gpu),
        **({"machine": _machine(cpu), **report.sections(cpu)} if cpu else {}),
    }


def _machine(results: Record) -> str:
    return "Hardware: {machine}, torch {torch}.".format(**results)


def _table(header: str, rows: Iterable[Sequence[str]], records: Iterable[Record]) -> str:
    machines = {"{processor}, torch {torch}, threads: {threads}".format(**r) for r in records}
    listed = report.table(header.split("; "), rows, numbers=False)
    return f"{listed}\n\nHardware: {'; '.join(sorted(machines))}."


def _score(test: Record, after: Sequence[int] = ()) -> str:
    if found := test.get("accuracy"):
        return f"{found['mean']:.2%} ± {100 * found['ci95']:.2f}"
    means = [test["loss"]["by_step"][step] for step in after or [-1]]
    return f"{', '.join(f'{mean:.3f}' for mean in means)} ± {test['loss']['ci95']:.3f}"


def _minutes(record: Record) -> str:
    return f"{(record['whole_seconds'] or record['results']['seconds']) / 60:.1f}"


def _overrides(record: Record) -> str:
    return f"`{record['command'].removeprefix('python train.py ')}`"


def _papers(records: dict[str, Record]) -> str:
    def row(figure: Figure) -> list[str]:
        if (record := records.get(figure.run)) is None:
            return [figure.what, "not run to its full length", figure.published, *[""] * 4]
        test = record["retests"][figure.retest] if figure.retest else record["results"]["test"]
        ours, tasks = _score(test, figure.after), f"{test['tasks']:,}"
        how = figure.differences, _minutes(record), _overrides(record)
        return [figure.what, ours, figure.published, tasks, *how]

    header = "Benchmark; Ours; Published; Test tasks; Differences; Minutes; Overrides"
    return _table(header, map(row, FIGURES), (records[f.run] for f in FIGURES if f.run in records))


def _quick(records: dict[str, Record]) -> str:
    def row(record: Record) -> list[str]:
        results = record["results"]
        tests = results["test"], *record["retests"].values()
        starts = " / ".join(f"{test['accuracy']['by_step'][0]:.2%}" for test in tests)
        minutes = _minutes(record), f"{results['seconds'] / 60:.1f}"
        return [_overrides(record), *map(_score, tests), starts, *minutes]

    header = "Overrides; 5-way; 20-way; 20-way within an alphabet; The three before the inner step"
    header += "; Minutes in all; Of training"
    return _table(header, map(row, records.values()), records.values())


def _fsmol(record: Record) -> str:
    ours = "**{mean:.3f}** ± {ci95:.3f}".format(**record["results"]["test"]["delta_auprc"])
    rows = [["`experiment=fsmol`, on count fingerprints", ours, _minutes(record)]]
    rows += [[name, value, ""] for name, value in FSMOL_FIGURES.items()]
    return _table("Method; ΔAUPRC; Minutes", rows, [record])


def _pruning(records: dict[str, Record]) -> str:
    rows = [[_overrides(record), _score(record["results"]["test"])] for record in records.values()]
    return _table("Overrides; Accuracy", rows, records.values())


def _balancing(records: dict[str, Record]) -> str:
    def row(record: Record) -> list[str]:
        test = record["results"]["test"]
        losses = [test["named_losses"][name] for name in ("data", "equation", "initial")]
        cells = ("{mean:.4f} ± {ci95:.4f}".format(**each) for each in (*losses, test["loss"]))
        return [_overrides(record), *cells]

    header = "Overrides; Data; Equation; Initial state; Sum"
    return _table(header, map(row, records.values()), records.values())


def _algorithms(records: dict[str, Record]) -> str:
    def row(name: str, record: Record) -> list[str]:
        results = record["results"]
        early = [
            f"{point['accuracy']:.1%}" for point in record["validation"] if point["step"] == 300
        ]
        return [
            f"`{name}`",
            _score(results["test"]),
            "yes" if results["test"]["transductive"] else "no",
            f"{results['steps']:,}",
            f"{results['seconds']:.0f}",
            "".join(early),
        ]

    header = "`algorithm=`; Test; Transductive; Outer steps; Seconds; Validation at step 300"
    rows = [row(*item) for item in records.items()]
    rows += [[f"`{name}`", "not run", *[""] * 4] for name in ALGORITHMS if name not in records]
    return _table(header, rows, records.values())


def _tables(records: dict[str, Record]) -> str:
    others = ["pooled_linear", "linear_with_offsets", "pooled_boosting", "boosting_with_offsets"]
    others.append("last_value")

    def row(name: str, record: Record) -> list[str]:
        comparison, intervals = (record["results"].get(key) for key in ("comparison", "intervals"))
        form, against = (
            ".1%" if comparison["metric"] == "accuracy" else ".4g",
            comparison["against"],
        )
        difference = against[comparison["best_other"]]["difference"]
        return [
            name,
            f"{comparison['meta_learned']['mean']:{form}}",
            *(f"{against[other]['mean']:{form}}" if other in against else "" for other in others),
            f"{difference['mean']:+{form}} ± {difference['ci95']:{form}}",
            f"{intervals['test_coverage']:.1%}" if intervals else "",
            _minutes(record),
        ]

    titles = "; ".join(name.replace("_", " ").capitalize() for name in others)
    header = f"Table; Meta-learned; {titles}; Minus the best other; 90% intervals cover; Minutes"
    return _table(header, (row(*item) for item in records.items()), records.values())


def _returns(records: dict[str, Record]) -> str:
    def row(record: Record) -> list[str]:
        test, comparison = (record["results"].get(key) for key in ("test", "comparison"))
        rival = comparison and comparison["against"]["finetune"]
        by_step = ", ".join(f"{value:.2f}" for value in test["return"]["by_step"])
        return [
            _overrides(record),
            f"{by_step} ± {test['return']['ci95']:.2f}",
            f"{rival['mean']:.2f} ± {rival['ci95']:.2f}" if rival else "",
            str(test["tasks"]),
            _minutes(record),
        ]

    header = "Overrides; After 0, 1, ... steps; Ordinary policy, fine-tuned; Test tasks; Minutes"
    return _table(header, map(row, records.values()), records.values())


def _draw_learning_curves(records: dict[str, Record], path: Path) -> None:
    figure = matplotlib.figure.Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.add_subplot(
        xlabel="minutes of training on one core",
        ylabel="validation accuracy, %",
        title="Omniglot, 5-way 1-shot",
    )
    for place, (name, record) in enumerate(records.items()):
        points = [(p["seconds"] / 60, 100 * p["accuracy"]) for p in record["validation"]]
        colour, line = colormaps["tab10"](place % 10), ".-" if place < 10 else ".--"
        axes.plot(*zip(*points, strict=True), line, label=name, color=colour)
    axes.set(ylim=(None, 100), xlim=(0, None))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def draw_charts(folder: Path) -> None:
    records = read_records()
    _draw_learning_curves({n: records[n] for n in sorted(ALGORITHMS)}, folder / "algorithms.png")
    speeds = report.speeds_in(read_records(RECORDS / "cpu")["results"])
    report.draw_chart(speeds, folder / "speed.png")
