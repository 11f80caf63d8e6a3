"""Gathers a report's steps into layers, each with all of its figures."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from rushlight.bundle.manifest import Manifest
from rushlight.bundle.report import KernelUse, Operand
from rushlight.runtime.runner import Timing

if TYPE_CHECKING:
    from rushlight.quantization.error_report import QuantizationError


@dataclass(frozen=True)
class Layer:
    method: str
    name: str
    steps: tuple[int, ...]
    """Their numbers among the report's kernels."""
    place: str
    operators: str
    shapes: str
    types: str
    multiply_adds: float
    flash_bytes: int
    ram_bytes: int
    cost: float | None
    """Its time or its instructions in one call, if they were measured."""
    error: float | None
    stays_float: str
    """In a quantised model, why it computes in float, if it does."""

    @property
    def weight(self) -> float:
        """What layers are ranked by."""
        return self.multiply_adds if self.cost is None else self.cost


def layers_of(
    manifest: Manifest, timings: Sequence[Timing] | None, error: "QuantizationError | None"
) -> list[Layer]:
    """In the order in which they first run. `timings` has one for each of the report's kernels."""
    kernels, image = manifest.report.kernels, manifest.report.image
    code, uses = dict(image.function_bytes if image else ()), Counter(k.function for k in kernels)
    title, grouped = manifest.report.layer_of, defaultdict(list)
    for number, kernel in enumerate(kernels):
        grouped[kernel.method, title(kernel.origin)].append(number)
    errors, reasons = defaultdict(list), {}
    if error:
        for part, each in error.layers.items():
            errors[title(error.origins[part])].append(each.own)
        reasons = {title(error.origins[part]): reason for part, reason in error.floats.items()}

    def layer(method: str, name: str, steps: list[int]) -> Layer:
        own, runs = [kernels[n] for n in steps], [timings[n].runs if timings else 1 for n in steps]
        main = max(own, key=lambda k: (k.multiply_adds, k.weight_bytes, _bytes(k.result)))
        source = max(main.operands, key=_bytes, default=None)
        is_float = manifest.quantized and main.multiply_adds and source and source[0] == "float32"
        weights = {key: size for kernel in own for key, _, size in kernel.weights}
        return Layer(
            method,
            name,
            tuple(steps),
            place=replace(main.origin, function="").place if main.origin.line else "",
            operators=_listed(map(_operator, [main, *own])),
            shapes=" → ".join("×".join(map(str, x[1])) or "1" for x in (source, main.result) if x),
            types=_types(source, main),
            multiply_adds=sum(k.multiply_adds * count for k, count in zip(own, runs, strict=True)),
            flash_bytes=sum(weights.values())
            + sum(code.get(k.function, 0) // uses[k.function] for k in own),
            ram_bytes=max(_bytes(k.result) for k in own),
            cost=sum(timings[n].cost for n in steps) if timings else None,
            error=max(errors[name], default=None),
            stays_float=reasons.get(name) or "it multiplies floats" * bool(is_float),
        )

    return [layer(*key, steps) for key, steps in grouped.items()]


def _bytes(operand: Operand | None) -> int:
    return np.dtype(operand[0]).itemsize * prod(operand[1]) if operand else 0


def _operator(kernel: KernelUse) -> str:
    return kernel.origin.operator.removeprefix("aten.")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(filter(None, dict.fromkeys(names)))


def _types(source: Operand | None, kernel: KernelUse) -> str:
    """As in `int8 × int8 → int8`, or just `float32` if that is all there is."""
    taken = [source[0]] if source else []
    taken += [dtype for _, dtype, _ in kernel.weights[:1] if kernel.multiply_adds]
    given = [kernel.result[0]] if kernel.result else []
    if len({*taken, *given}) == 1:
        return [*taken, *given][0]
    return " → ".join(filter(None, [" × ".join(taken), *given]))
