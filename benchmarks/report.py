"""The results as Markdown tables and a chart."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS

_LOOPS = ("plain loop", "higher", "TorchOpt")
_COLOURS = ("#d1495b", "#8d99ae", "#adb5bd", "#6c757d", "#00798c", "#edae49")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: bool = True) -> str:
    lines = [header, ["---", *["--:" if numbers else "---"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _fastest_loop(rows: dict[str, Any]) -> float:
    return min(rows[name]["milliseconds"] for name in _LOOPS if name in rows)


def _speed_tables(results: dict[str, Any]) -> str:
    columns = [result["contenders"] for result in results.values()]

    def time_and_spread(row: dict[str, Any]) -> str:
        spread = (max(row["turns"]) - min(row["turns"])) / 2 / row["milliseconds"]
        return f"{_number(row['milliseconds'])} ±{spread:.0%}"

    def by_contender(title: str, cell: Any) -> str:
        rows = [[name, *(cell(column[name]) for column in columns)] for name in columns[0]]
        return table([title, *results], rows)

    def summary(name: str, result: dict[str, Any]) -> dict[str, str]:
        ours = result["contenders"]["metalearn"]
        rate = WORKLOADS[name].gigaflops / ours["milliseconds"] * 1000
        speed_up = _fastest_loop(result["contenders"]) / ours["milliseconds"]
        share = rate / result["convolution_gigaflops"]
        releases = {
            f"Times as fast as {who}": f"{row['milliseconds'] / ours['milliseconds']:.2f}"
            for who, row in result["contenders"].items()
            if who not in CONTENDERS
        }
        return {
            "Times as fast as the fastest loop": f"{speed_up:.1f}",
            **releases,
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
            table(["metalearn", *results], ours),
            by_contender("Peak memory of a call (MB)", lambda row: f"{row['peak_megabytes']:,.0f}"),
        ]
    )


def _rows_table(header: str, rows: list[dict[str, Any]]) -> str:
    cells = [[_number(v) if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    return table(header.split("; "), cells)


def _user_table(rows: list[dict[str, Any]]) -> str:
    others = list(dict.fromkeys(who for row in rows for who in row["others"]))

    def cells(row: dict[str, Any]) -> list[str]:
        return [
            row["workload"],
            row["execution"],
            _number(row["milliseconds"]),
            *(_number(row["others"][who]) if who in row["others"] else "" for who in others),
            f"{row['others']['plain loop'] / row['milliseconds']:.2f}",
            f"{row['first_call_seconds']:.1f}",
        ]

    header = ["Workload", "Execution", *(f"{who} (ms)" for who in ("metalearn", *others))]
    header += ["Times as fast as the plain loop", "First call, nothing cached (s)"]
    return table(header, map(cells, rows))


def _whole_run_table(rows: list[dict[str, Any]]) -> str:
    cells = {
        "Calls": [f"{row['calls']:,}" for row in rows],
        "Plain loop (s)": [f"{row['plain_seconds']:.1f}" for row in rows],
        "`auto` (s)": [f"{row['seconds']:.1f}" for row in rows],
        "Times as fast": [f"{row['plain_seconds'] / row['seconds']:.1f}" for row in rows],
    }
    header = ["A whole run", *(row["workload"] for row in rows)]
    return table(header, ([label, *values] for label, values in cells.items()))


_SECTIONS: dict[str, Callable[[Any], str]] = {
    "users": _user_table,
    "whole_runs": _whole_run_table,
    "scaling": partial(
        _rows_table,
        "What; Network; Tasks; Inner steps; Execution; Above start-up (MB); In a later call (MB); "
        "Seconds",
    ),
    "long_loops": partial(
        _rows_table,
        "Execution; `recompute=`; Tasks; Inner steps; Tracing (s); First call (s); Later call (s); "
        "Its memory (MB)",
    ),
    "navigation": lambda seconds: table(
        ["An iteration of MAML-TRPO", "Seconds"], ([k, f"{v:.2f}"] for k, v in seconds.items())
    ),
    "step": (
        "A whole step of `omniglot_5w1s`, with sampling, Adam and logging, takes "
        "{whole_milliseconds:.0f} ms, and its meta-gradient alone {bare_milliseconds:.0f} ms."
    ).format_map,
    "precision": (
        "conv5 takes {bfloat16:.0f} ms in bfloat16, and {float32:.0f} ms in float32."
    ).format_map,
}


def speeds_in(results: dict[str, Any]) -> dict[str, Any]:
    return {name: results[name] for name in WORKLOADS if name in results}


def sections(results: dict[str, Any]) -> dict[str, str]:
    """The Markdown for each part that was measured."""
    found = {"speed": _speed_tables(speeds)} if (speeds := speeds_in(results)) else {}
    return found | {
        name: show(results[name]) for name, show in _SECTIONS.items() if name in results
    }


def draw_chart(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(2.2 * len(results) + 1, 2.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (name, result) in zip(panels, results.items(), strict=True):
        rows = {who: row for who, row in result["contenders"].items() if who in CONTENDERS}
        speeds = [_fastest_loop(rows) / row["milliseconds"] for row in rows.values()]
        axes.bar_label(axes.barh(list(rows), speeds, color=_COLOURS), fmt="%.1f", padding=2)
        axes.set(title=name, xticks=[], xlim=(0, 1.3 * max(speeds)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Speed, where the fastest task-by-task loop is 1", fontsize="medium")
    figure.savefig(path, dpi=110)
