"""How memory and time grow with the inner steps and with the meta-batch."""

from dataclasses import replace
from typing import Any

import metalearn as ml
from benchmarks.contenders import ours
from benchmarks.measuring import fresh_process, median_seconds, peak_megabytes, set_up
from benchmarks.workloads import INNER_RATE, WORKLOADS

#: (what, workload, tasks, inner steps, execution)
CASES = [
    *(
        (what, "mini", 1, steps, "loop")
        for what in ("meta-gradient", "recompute", "evaluation")
        for steps in (5, 50)
    ),
    *(("recompute", "mini", 1, steps, "batched") for steps in (5, 50)),
    *(("meta-gradient", "conv5", tasks, 1, "batched") for tasks in (32, 320)),
]


def measure_scaling() -> list[dict[str, Any]]:
    rows = []
    for case in CASES:
        with fresh_process() as process:
            labels = dict(
                zip(("what", "workload", "tasks", "steps", "execution"), case, strict=True)
            )
            rows.append(labels | process.submit(_measure, *case).result())
    return rows


def _measure(what: str, name: str, tasks: int, steps: int, execution: str) -> dict[str, float]:
    set_up()
    work = replace(WORKLOADS[name], tasks=tasks, steps=steps)
    model, batch = work.model(), work.batch()
    maml = ml.MAML(model, loss=work.loss, lr=INNER_RATE, steps=steps, norm="transductive")
    (step,) = ours(work, model, batch, execution=execution, recompute=what == "recompute")

    def call() -> object:
        return ml.evaluate(maml, batch, execution=execution) if what == "evaluation" else step()

    # The first two calls trace and check the graph; the fourth would check it again.
    from_start = peak_megabytes(lambda: [call() for _ in range(1 if execution == "loop" else 2)])
    seconds: list[float] = []
    working = peak_megabytes(lambda: seconds.append(median_seconds(call)))
    return {"from_start_megabytes": from_start, "working_megabytes": working, "seconds": seconds[0]}
