"""The tables and charts of docs/results.md, from the records. ``docs/generate.py`` writes them."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import matplotlib.figure
from matplotlib import colormaps

from benchmarks import report
from benchmarks.catalogue import ALGORITHMS, BALANCING, PRUNING, RETURNS, TABLES
from benchmarks.published import FIGURES, FSMOL_FIGURES, Figure
from benchmarks.reproduce import RECORDS

Record: TypeAlias = dict[str, Any]


def read_records(folder: Path = RECORDS) -> dict[str, Record]:
    return {path.stem: json.loads(path.read_bytes()) for path in folder.glob("*.json")}


def blocks() -> dict[str, str]:
    """The Markdown for each marked place of the page, by name."""
    records = read_records()
    cpu, gpu = (read_records(RECORDS / device).get("results") for device in ("cpu", "gpu"))

    def among(names: Iterable[str]) -> dict[str, Record]:
        return {name: records[name] for name in names}

    on_gpu = [_machine(gpu), *report.sections(gpu).values()] if gpu else ["No GPU has been tried."]
    return {
        "papers": _papers(records),
        "quick": _quick(records["omniglot_quick"]),
        "algorithms": _algorithms(among(sorted(ALGORITHMS))),
        "tables": _comparisons(among(TABLES)),
        "fsmol": _fsmol(records["fsmol"]),
        "returns": _returns(among(RETURNS)),
        "pruning": _pruning(among(PRUNING)),
        "balancing": _balancing(among(BALANCING)),
        **{name: _figures(record) for name, record in read_records(RECORDS / "figures").items()},
        "gpu": "\n\n".join(on_gpu),
        **({"machine": _machine(cpu), **report.sections(cpu)} if cpu else {}),
    }


def _machine(results: Record) -> str:
    return "Hardware: {machine}, torch {torch}.".format(**results)


def _table(header: str, rows: Iterable[Sequence[str]], records: Iterable[Record]) -> str:
    """Each row has its record. A note that holds for only some rows marks those."""
    records = list(records)
    machines = {"{processor}, torch {torch}, threads: {threads}".format(**r) for r in records}
    notes = sorted({record["note"] for record in records if "note" in record})
    if notes and any("note" not in record for record in records):
        notes.insert(0, "†")
        pairs = zip(rows, records, strict=True)
        rows = [[row[0] + " †" * ("note" in record), *row[1:]] for row, record in pairs]
    listed = report.table(header.split("; "), rows, numbers=False)
    return " ".join([f"{listed}\n\nHardware: {'; '.join(sorted(machines))}.", *notes])


def _figures(record: Record) -> str:
    columns = list(dict.fromkeys(column for row in record["rows"] for column in row))
    rows = [[row.get(column, "") for column in columns] for row in record["rows"]]
    listed = _table("; ".join(columns), rows, [record] * len(rows))
    return f"{listed} Command: `{record['command']}`."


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
        record = records[figure.run]
        test = record["retests"][figure.retest] if figure.retest else record["results"]["test"]
        ours, tasks = _score(test, figure.after), f"{test['tasks']:,}"
        how = figure.differences, _minutes(record), _overrides(record)
        return [figure.what, ours, figure.published, tasks, *how]

    header = "Benchmark; Ours; Published; Test tasks; Differences; Minutes; Overrides"
    return _table(header, map(row, FIGURES), (records[f.run] for f in FIGURES))


def _quick(record: Record) -> str:
    tests = record["results"]["test"], *record["retests"].values()
    starts = " / ".join(f"{test['accuracy']['by_step'][0]:.2%}" for test in tests)
    row = [_overrides(record), *map(_score, tests), starts, _minutes(record)]
    header = "Overrides; 5-way; 20-way; 20-way within an alphabet; Before the inner step; Minutes"
    return _table(header, [row], [record])


def _fsmol(record: Record) -> str:
    ours = "**{mean:.3f}** ± {ci95:.3f}".format(**record["results"]["test"]["delta_auprc"])
    rows = [["`experiment=fsmol`, on count fingerprints", ours, _minutes(record)]]
    rows += [[name, value, ""] for name, value in FSMOL_FIGURES.items()]
    return _table("Method; ΔAUPRC; Minutes", rows, [record] * len(rows))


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
    return _table(header, (row(*item) for item in records.items()), records.values())


def _comparisons(records: dict[str, Record]) -> str:
    def row(name: str, record: Record) -> list[str]:
        comparison = record["results"]["comparison"]
        is_accuracy, others = comparison["metric"] == "accuracy", comparison["against"]

        def shown(value: float, sign: str = "") -> str:
            form = ".1%" if is_accuracy else ",.2f" if abs(value) < 100 else ",.0f"
            return format(value, sign + form)

        best = others[comparison["best_other"]]
        gap, interval = best["difference"]["mean"], best["difference"]["ci95"]
        verdict = "ahead" if (gap > 0) == is_accuracy else "behind"
        return [
            f"`{name}`",
            comparison["metric"].replace("_", " "),
            shown(comparison["meta_learned"]["mean"]),
            f"{shown(best['mean'])}, {comparison['best_other'].replace('_', ' ')}",
            f"{shown(gap, '+')} ± {shown(interval)}",
            verdict if abs(gap) > interval else "no clear difference",
            str(record["results"]["test"].get("groups", "")),
            _overrides(record),
        ]

    header = "Run; Score; Meta-learned; The best other; Difference; Verdict; Test groups; Overrides"
    return _table(header, (row(*item) for item in records.items()), records.values())


def _returns(records: dict[str, Record]) -> str:
    def row(record: Record) -> list[str]:
        test, comparison = (record["results"].get(key) for key in ("test", "comparison"))
        by_step = ", ".join(f"{value:.2f}" for value in test["return"]["by_step"])
        others = comparison["against"] if comparison else {}
        rivals = (
            "{mean:.2f} ± {ci95:.2f}".format(**others[name]) if name in others else ""
            for name in ("finetune", "untrained_start")
        )
        ours = f"{by_step} ± {test['return']['ci95']:.2f}"
        return [_overrides(record), ours, *rivals, f"{test['tasks']:,}"]

    header = "Overrides; After 0, 1, ... steps; Ordinary policy, fine-tuned; "
    header += "Untrained policy, adapted; Test tasks"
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
