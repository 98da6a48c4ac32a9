"""What a check found."""

from dataclasses import dataclass, field

from metalearn.core.errors import listing


@dataclass(kw_only=True)
class CheckReport:
    """True if there are no faults. Print it to see all the findings.

    Attributes:
        faults: What is wrong, each with its cause if the check has established one.
        inconclusive: Why finite differences could neither confirm nor refute the gradient.
        declared: The approximations that were made on purpose.
        difference_error: The largest relative distance from finite differences.
        executions: For each, its relative distance from the loop, or why it cannot run.
        first_order_distance: Between the first-order and the second-order gradient, relative to the
            second.
        no_gradient: The parameters that get no meta-gradient.
        not_adapting: The parameters that the inner loop leaves unchanged.
    """

    faults: list[str] = field(default_factory=list)
    inconclusive: str | None = None
    declared: list[str] = field(default_factory=list)
    difference_error: float | None = None
    executions: dict[str, float | str] = field(default_factory=dict)
    first_order_distance: float | None = None
    no_gradient: list[str] = field(default_factory=list)
    not_adapting: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        def figure(value: float | str | None, form: str) -> str:
            if value is None:
                return "not compared"
            return value if isinstance(value, str) else form.format(value)

        rows = {
            "Finite differences": figure(self.difference_error, "off by {:.1e}"),
            **{
                f"{name.capitalize()} against the loop": figure(result, "off by {:.1e}")
                for name, result in self.executions.items()
            },
            "First against second order": figure(self.first_order_distance, "{:.1%} apart"),
            "Declared approximations": listing(self.declared) or "none",
            "Without a gradient": listing(self.no_gradient, limit=30) or "none",
            "Not adapting": listing(self.not_adapting, limit=30) or "none",
        }
        lines = [f"{label + ':':29}{text}" for label, text in rows.items()]
        verdict = [f"FAULT: {fault}" for fault in self.faults]
        if self.inconclusive:
            verdict.append(f"Finite differences are inconclusive: {self.inconclusive}.")
        if self.difference_error is None and verdict:
            return "\n".join(verdict)
        return "\n".join(lines + (verdict or ["No fault found."]))
