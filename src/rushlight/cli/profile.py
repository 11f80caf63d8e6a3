"""Tabulates the cost of each kernel under its layer's name, beside its roofline bound."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rushlight.bundle.report import table
from rushlight.runtime.host.roofline import measure_roofline
from rushlight.runtime.model import Model
from rushlight.runtime.selection import target_of


@dataclass(frozen=True)
class KernelCost:
    layer: str
    operator: str
    place: str
    kernel: str
    cost: float
    """The total for one call of the model, in which the kernel may run many times."""
    floor: float | None


@dataclass(frozen=True)
class Profile:
    unit: str
    kernels: tuple[KernelCost, ...]

    def __str__(self) -> str:
        total = sum(kernel.cost for kernel in self.kernels)
        floor = sum(kernel.floor or 0 for kernel in self.kernels)
        digits = 2 if self.unit == "us" else 0

        def figures(cost: float, least: float | None) -> list[str]:
            own = [f"{cost:,.{digits}f}", f"{cost / (total or 1):.0%}"]
            if not least or not cost:
                return [*own, "", ""]
            return [*own, f"{least:,.2f}", f"{least / cost:.0%}"]

        rows = [[k.layer, k.operator, k.kernel, *figures(k.cost, k.floor)] for k in self.kernels]
        rows.append(["total", "", "", *figures(total, floor)])
        headings = ("layer", "operator", "kernel", self.unit, "of call", "floor", "floor/time")
        return table(headings, rows, right=range(3, 7))


def profile(model: Model, calls: Sequence[Any]) -> Profile:
    method, report = model.default_method, model.report
    timings = method.profile(calls)
    counted = any(timing.instructions is not None for timing in timings)
    target = None if counted else target_of(model.manifest)
    roofline = measure_roofline(target, report.weight_bytes) if target else None
    costs = (
        KernelCost(
            kernel.origin.layer,
            kernel.origin.operator,
            kernel.origin.place,
            kernel.function,
            timing.cost,
            roofline.floor(kernel) * timing.runs if roofline and kernel.multiply_adds else None,
        )
        for kernel, timing in zip(report.kernels, timings, strict=True)
        if kernel.method == method.signature.name
    )
    return Profile("instructions" if counted else "us", tuple(costs))
