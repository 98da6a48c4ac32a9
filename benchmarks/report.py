"""The results as Markdown tables and a chart."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from benchmarks.contenders import CONTENDERS
from benchmarks.user_workloads import CASES
from benchmarks.workloads import WORKLOADS

_COLOURS = {"metalearn": "#d1495b", "plain loop": "#8d99ae", "higher": "#adb5bd"}
_COLOURS |= {"TorchOpt": "#6c757d", "vmap": "#00798c", "JAX": "#edae49"}
_LABELS = {"metalearn": "metalearn, `compiled`", "support": "the same, with `norm=support`"}
_LABELS |= {"batched": "metalearn, `batched`", "loop": "metalearn, `loop`"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: bool = True) -> str:
    lines = [header, ["---", *["--:" if numbers else "---"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ratios(rows: dict[str, Any], who: str, base: str) -> list[float]:
    return [b / a for a, b in zip(rows[who]["turns"], rows[base]["turns"], strict=True)]


def _speed_up(rows: dict[str, Any], who: str, base: str) -> str:
    """The median and the range of the ratios in each round."""
    if who not in rows or base not in rows:
        return ""
    ratios = _ratios(rows, who, base)
    middle, low, high = (
        f"{f(ratios):.{2 if median(ratios) < 2 else 1}f}" for f in (median, min, max)
    )
    return f"{middle} ({low}\N{EN DASH}{high})"


def _speed_tables(results: dict[str, Any]) -> str:
    everyone = list(dict.fromkeys(who for rows in results.values() for who in rows))
    revisions = [who for who in everyone if who not in CONTENDERS]

    def line(label: str, cell: Callable[[dict[str, Any]], str]) -> list[str]:
        return [label, *map(cell, results.values())]

    def of(who: str, key: str, show: Callable[[Any], str] = _number) -> Callable[..., str]:
        return lambda rows: show(rows[who][key]) if who in rows else ""

    def ratio(label: str, who: str, base: str) -> list[str]:
        return line(label, partial(_speed_up, who=who, base=base))

    times = [
        line(_LABELS.get(who, who), of(who, "turns", lambda turns: _number(median(turns))))
        for who in everyone
    ]
    ratios = [
        *(
            ratio(f"`compiled` against {base}", "metalearn", base)
            for base in ("plain loop", "JAX", *revisions)
        ),
        *(ratio(f"`{who}` against plain loop", who, "plain loop") for who in ("batched", "loop")),
    ]
    error = "{:.0e}".format
    costs = [
        line("First call, nothing cached (s)", of("metalearn", "first_call_seconds")),
        line("First call, cached (s)", of("metalearn", "first_call_cached_seconds")),
        line("Peak memory of a call (MB)", of("metalearn", "peak_megabytes", "{:,.0f}".format)),
        line("The plain loop's", of("plain loop", "peak_megabytes", "{:,.0f}".format)),
        line("Gradient's distance from float64", of("metalearn", "gradient_error", error)),
        line("The plain loop's", of("plain loop", "gradient_error", error)),
    ]
    tables = {"Milliseconds": times, "Times as fast": ratios, "`compiled`": costs}
    return "\n\n".join(table([title, *results], rows) for title, rows in tables.items())


def _rows_table(header: str, rows: list[dict[str, Any]]) -> str:
    cells = [[_number(v) if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    return table(header.split("; "), cells)


def _whole_run_table(rows: list[dict[str, Any]]) -> str:
    cells = {
        "Calls": [f"{row['calls']:,}" for row in rows],
        "`auto` (s)": [f"{row['seconds']:.1f}" for row in rows],
        "Times as fast": [f"{row['plain_seconds'] / row['seconds']:.1f}" for row in rows],
        "Longest call (s)": [f"{row['longest']:.1f}" for row in rows],
    }
    header = ["A minute of the plain loop", *(row["workload"] for row in rows)]
    return table(header, ([label, *values] for label, values in cells.items()))


_SECTIONS: dict[str, Callable[[Any], str]] = {
    "long_run": (
        "In a long run of sine from an empty cache, a call takes {early:.2f} ms while the compiler "
        "works and {late:.2f} ms afterwards. The longest takes {longest:.1f} s."
    ).format_map,
    "rounding": partial(_rows_table, "Distance from float64; Median; Largest; Draws above 1e-4"),
    "sharing": partial(
        _rows_table, "`python train.py`; Idle threads; One run (s); Two at once (s); Ratio"
    ),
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
}


def speeds_in(results: dict[str, Any]) -> dict[str, Any]:
    return {name: results[name] for name in CASES if name in results}


def sections(results: dict[str, Any]) -> dict[str, str]:
    """The Markdown for each part that was measured."""
    found = {"speed": _speed_tables(speeds)} if (speeds := speeds_in(results)) else {}
    return found | {
        name: show(results[name]) for name, show in _SECTIONS.items() if name in results
    }


def draw_chart(results: dict[str, Any], path: Path) -> None:
    results = {name: rows for name, rows in results.items() if name in WORKLOADS}
    figure = Figure(figsize=(2.2 * len(results) + 1, 2.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (name, rows) in zip(panels, results.items(), strict=True):
        shown = [who for who in _COLOURS if who in rows]
        speeds = [median(_ratios(rows, who, "plain loop")) for who in shown]
        bars = axes.barh(shown, speeds, color=[_COLOURS[who] for who in shown])
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.set(title=name, xticks=[], xlim=(0, 1.3 * max(speeds)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Speed, where the plain loop is 1", fontsize="medium")
    figure.savefig(path, dpi=110)
