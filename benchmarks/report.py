"""The results as Markdown tables and a chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.workloads import WORKLOADS

_LOOPS = ("plain loop", "higher", "TorchOpt")
_COLOURS = ("#d1495b", "#8d99ae", "#adb5bd", "#6c757d", "#00798c", "#edae49")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _fastest_loop(rows: dict[str, Any]) -> float:
    return min(rows[name]["milliseconds"] for name in _LOOPS if name in rows)


def speed_tables(results: dict[str, Any]) -> str:
    columns = [result["contenders"] for result in results.values()]

    def time_and_spread(row: dict[str, Any]) -> str:
        spread = (max(row["turns"]) - min(row["turns"])) / 2 / row["milliseconds"]
        return f"{_number(row['milliseconds'])} ±{spread:.0%}"

    def by_contender(title: str, cell: Any) -> str:
        rows = [[name, *(cell(column[name]) for column in columns)] for name in columns[0]]
        return _table([title, *results], rows)

    def summary(name: str, result: dict[str, Any]) -> dict[str, str]:
        ours = result["contenders"]["metalearn"]
        rate = WORKLOADS[name].gigaflops / ours["milliseconds"] * 1000
        speed_up = _fastest_loop(result["contenders"]) / ours["milliseconds"]
        share = rate / result["convolution_gigaflops"]
        return {
            "Times as fast as the fastest loop": f"{speed_up:.1f}",
            "Nominal GFLOP/s": _number(rate),
            "As a share of one large convolution's": f"{share:.0%}",
            "First call, nothing cached (s)": _number(ours["first_call_seconds"]),
            "First call, cached (s)": _number(ours["first_call_cached_seconds"]),
            "Gradient's distance from the plain loop's": f"{ours['gradient_error']:.0e}",
        }

    summaries = [summary(name, result) for name, result in results.items()]
    ours = [[label, *(column[label] for column in summaries)] for label in summaries[0]]
    return "\n\n".join(
        [
            by_contender("Milliseconds", time_and_spread),
            _table(["metalearn", *results], ours),
            by_contender("Peak memory of a call (MB)", lambda row: f"{row['peak_megabytes']:,.0f}"),
        ]
    )


def scaling_table(rows: list[dict[str, Any]]) -> str:
    header = ["What", "Network", "Tasks", "Inner steps", "Execution"]
    header += ["Above start-up (MB)", "In a later call (MB)", "Seconds"]
    cells = [[_number(v) if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    return _table(header, cells)


def user_table(rows: list[dict[str, Any]]) -> str:
    header = ["Workload", "Execution", "Plain loop (ms)", "metalearn (ms)", "Times as fast"]
    cells = [[_number(v) if isinstance(v, float) else v for v in row.values()] for row in rows]
    return _table([*header, "First call, nothing cached (s)"], cells)


def long_loop_table(rows: list[dict[str, Any]]) -> str:
    header = ["Execution", "`recompute`", "Tasks", "Inner steps", "Tracing (s)", "First call (s)"]
    cells = [[_number(v) if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    return _table([*header, "Later call (s)", "Its memory (MB)"], cells)


def draw_chart(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(2.2 * len(results) + 1, 2.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (name, result) in zip(panels, results.items(), strict=True):
        rows = result["contenders"]
        speeds = [_fastest_loop(rows) / row["milliseconds"] for row in rows.values()]
        axes.bar_label(axes.barh(list(rows), speeds, color=_COLOURS), fmt="%.1f", padding=2)
        axes.set(title=name, xticks=[], xlim=(0, 1.3 * max(speeds)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Speed, where the fastest task-by-task loop is 1", fontsize="medium")
    figure.savefig(path, dpi=110)
