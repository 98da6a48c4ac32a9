"""Time and memory for thousands of inner steps, on the sine workload."""

from dataclasses import replace
from typing import Any

from benchmarks.contenders import ours
from benchmarks.measuring import fresh_process, median_seconds, peak_megabytes, set_up
from benchmarks.workloads import WORKLOADS
from metalearn.execution.graph import tracing

#: (execution, recompute, tasks, inner steps)
CASES = [
    *(("loop", recompute, 1, steps) for recompute in (False, True) for steps in (200, 2000)),
    *(("batched", recompute, 25, steps) for recompute in (False, True) for steps in (100, 1000)),
]


def measure_long_loops() -> list[dict[str, Any]]:
    rows = []
    for case in CASES:
        with fresh_process() as process:
            labels = dict(zip(("execution", "recompute", "tasks", "steps"), case, strict=True))
            rows.append(labels | process.submit(_measure, *case).result())
    return rows


def _measure(execution: str, recompute: bool, tasks: int, steps: int) -> dict[str, float]:
    def step_of(steps: int) -> Any:
        work = replace(WORKLOADS["sine"], tasks=tasks, steps=steps)
        return ours(work, work.model(), work.batch(), execution=execution, recompute=recompute)[0]

    def timed_trace(*arguments: Any) -> Any:
        graphs: list[Any] = []
        seconds["tracing"] = median_seconds(lambda: graphs.append(trace(*arguments)))
        return graphs[0]

    set_up()
    step_of(32)()  # torch's own start-up
    seconds, step, trace = {"tracing": 0.0}, step_of(steps), tracing._trace
    tracing._trace = timed_trace  # type: ignore[assignment]
    for _ in range(0 if execution == "loop" else 2):  # the second compares the graph again
        seconds.setdefault("first_call", median_seconds(step))
    megabytes = peak_megabytes(lambda: seconds.update(later_call=median_seconds(step)))
    return {
        "tracing_seconds": seconds["tracing"],
        "first_call_seconds": seconds.get("first_call", seconds["later_call"]),
        "later_call_seconds": seconds["later_call"],
        "megabytes": megabytes,
    }
