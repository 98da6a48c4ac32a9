"""Write the accuracy tables and the chart of docs/results.md from the records of the runs."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import matplotlib.figure
from matplotlib import colormaps

from benchmarks.catalogue import ALGORITHMS, QUICK, RETURNS, TABLES
from benchmarks.published import FIGURES, Figure
from benchmarks.reproduce import RECORDS

PAGE = Path(__file__).parents[1] / "docs/results.md"
Record: TypeAlias = dict[str, Any]


def read_records(folder: Path = RECORDS) -> dict[str, Record]:
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


def filled(page: str, records: dict[str, Record]) -> str:
    """The page, with each table written anew between its two comments."""

    def among(names: Iterable[str]) -> dict[str, Record]:
        return {name: records[name] for name in names if name in records}

    blocks = {
        "papers": _papers(records),
        "quick": _quick(among(QUICK)),
        "algorithms": _algorithms(among(ALGORITHMS)),
        "tables": _tables(among(TABLES)),
        "returns": _returns(among(RETURNS)),
    }
    return re.sub(
        r"<!-- (\w+) -->.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{blocks[found[1]]}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def _table(header: str, rows: Iterable[Sequence[str]], records: Iterable[Record]) -> str:
    names = header.split("; ")
    lines = [f"| {' | '.join(line)} |" for line in (names, ["---"] * len(names), *rows)]
    machines = {"{processor}, torch {torch}, threads: {threads}".format(**r) for r in records}
    return "\n".join([*lines, "", f"Hardware: {'; '.join(sorted(machines))}."])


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
        tests = record["results"]["test"], record["retests"]["20-way"]
        starts = " / ".join(f"{test['accuracy']['by_step'][0]:.2%}" for test in tests)
        cost = str(record["threads"]), _minutes(record)
        return [_overrides(record), *map(_score, tests), starts, *cost]

    header = "Overrides; 5-way; 20-way; Both, before the inner step; Cores; Minutes"
    return _table(header, map(row, records.values()), records.values())


def _ranked(records: dict[str, Record]) -> list[tuple[str, Record]]:
    return sorted(records.items(), key=lambda item: -item[1]["results"]["test"]["accuracy"]["mean"])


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
    rows = [row(*item) for item in _ranked(records)]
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


def draw_chart(records: dict[str, Record], path: Path) -> None:
    figure = matplotlib.figure.Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.add_subplot(
        xlabel="minutes of training on one core",
        ylabel="validation accuracy, %",
        title="Omniglot, 5-way 1-shot",
    )
    for place, (name, record) in enumerate(_ranked(records)):
        points = [(p["seconds"] / 60, 100 * p["accuracy"]) for p in record["validation"]]
        colour, line = colormaps["tab10"](place % 10), ".-" if place < 10 else ".--"
        axes.plot(*zip(*points, strict=True), line, label=name, color=colour)
    axes.set(ylim=(None, 100), xlim=(0, None))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    records = read_records()
    PAGE.write_text(filled(PAGE.read_text("utf-8"), records), "utf-8")
    raced = {name: record for name, record in records.items() if name in ALGORITHMS}
    draw_chart(raced, PAGE.with_name("algorithms.png"))


if __name__ == "__main__":
    main()
