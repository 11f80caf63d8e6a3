"""Kernels that are one loop nest around an index expression: stores, scans and assertions."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from rushlight.c.index.expression import ZERO, Apply, Index, Load, Variable
from rushlight.c.kernels.accumulators import combine, identity, splat
from rushlight.c.kernels.elements import lower_element, resolved, scalar
from rushlight.c.kernels.kernel_builder import Bounds, KernelBuilder
from rushlight.c.kernels.loop_ir import Address, Argument, Form, Return, Store, call
from rushlight.c.kernels.loop_nest import Lanes, Nodes, nest
from rushlight.c.kernels.vectorisation import INTEGER_TYPES, gathers_few, vectorising_pays
from rushlight.c.schedule.steps import Assertion, Compute
from rushlight.ir.program import Value
from rushlight.ir.types import BOOL, FLOAT32, SHORT_NAMES

_LONGEST_PLAIN_SCAN = 16
_SCAN_BLOCK = 64
"""A running total is normalised after so many terms."""


def build_stores(b: KernelBuilder, work: Compute) -> None:
    def vectorises(nodes: Nodes, variable: Variable) -> bool:
        has_vectors = work.output.dtype in (FLOAT32, *INTEGER_TYPES)
        has_vectors &= variable not in nodes[2].variables
        if work.output.dtype != FLOAT32 and gathers_few(nodes[1], variable, b.target.lanes):
            return False
        return (
            has_vectors and nodes[0].stride(variable) == 1 and vectorising_pays(nodes[1], variable)
        )

    beyond = work.exact.index - b.limits[work.exact] if work.exact else ZERO - 1
    nodes, loop = (work.position, work.element, beyond), partial(b.loop, parallel=not work.ordered)
    for (position, element, beyond), lanes in nest(b, work.variables, nodes, loop, vectorises):
        with b.when(beyond):
            _store(b, work.output, position, lower_element(b, element, lanes), lanes)


def _store(b: KernelBuilder, to: Value, position: Index, x: Argument, lanes: Lanes | None) -> None:
    element = Load(to.dtype, to, resolved(b, position))
    if not lanes:
        b.emit(Store(element, x))
    elif to.dtype != FLOAT32:
        b.emit(call(f"i_store_{SHORT_NAMES[to.dtype]}", Address(element), x, lanes.count))
    elif lanes.count == b.target.lanes:
        b.emit(call("v_store", Address(element), x))
    else:
        b.emit(call("v_store_part", Address(element), x, lanes.count))


def build_scan(b: KernelBuilder, work: Compute, function: str) -> None:
    """The last variable's loop is serial, and carries a total."""
    dtype, (*others, along) = work.output.dtype, work.variables
    start = identity(function, dtype)
    rounds = dtype == FLOAT32 and function in ("add", "multiply")

    def vectorises(nodes: Nodes, variable: Variable) -> bool:
        return (
            dtype == FLOAT32
            and nodes[0].stride(variable) == 1
            and vectorising_pays(nodes[1], variable)
        )

    def plain(nodes: Nodes, lanes: Lanes | None) -> None:
        initial, form = (splat(start), Form.VECTOR) if lanes else (start, Form.SCALAR)
        total = b.let(dtype, initial, form, mutable=True)
        for (position, element), _ in nest(b, [along], nodes, partial(b.loop, parallel=False)):
            b.emit(combine(function, total, lower_element(b, element, lanes)))
            _store(b, work.output, position, total, lanes)

    def compensated(nodes: Nodes, lanes: Lanes | None) -> None:
        """The total carries its rounding error, where PyTorch uses a double."""
        b.headers.add("rushlight_scan.h")
        total = b.let(dtype, call("rl_scan_start", start), Form.RUNNING_TOTAL, mutable=True)

        @contextmanager
        def normalised() -> Iterator[None]:
            yield
            b.emit(Store(total, call("rl_scan_normalise", total)))

        def loop(variable: Variable, step: int, bounds: Bounds) -> AbstractContextManager[Index]:
            sizes = [_SCAN_BLOCK] if variable.extent > _SCAN_BLOCK else []
            return b.strip_mined(variable, step, bounds, sizes, normalised)

        for (position, element), _ in nest(b, [along], nodes, loop):
            term, value = lower_element(b, element, lanes), call("rl_scan_value", total)
            b.emit(Store(total, call(f"rl_scan_{function}", total, term if lanes else splat(term))))
            _store(b, work.output, position, value if lanes else call("v_first", value), lanes)

    scan = compensated if rounds and along.extent > _LONGEST_PLAIN_SCAN else plain
    loop = partial(b.loop, parallel=True)
    for nodes, lanes in nest(b, others, (work.position, work.element), loop, vectorises):
        scan(nodes, lanes)


def build_assertion(b: KernelBuilder, work: Assertion) -> None:
    for (holds,), _ in nest(b, work.variables, (work.element,), partial(b.loop, parallel=False)):
        with b.when(Apply(BOOL, "not", (scalar(b, holds),))):
            b.emit(Return(1))
    b.emit(Return(0))
