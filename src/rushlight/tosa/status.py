"""Turns guards into one more result, which names the first that failed.

A TOSA graph cannot stop early. So loops end once a guard has failed, and whatever would then be
undefined gets a harmless operand.

    %2 = guard %0, %1              %2 = select %1, 0, 1
    %3 = gather %x, %2      ->     %3 = gather %x, (minimum (maximum %0, 0), 7)
    yield %3                       yield %3, %2
"""

from collections.abc import Callable, Sequence

from rushlight.bundle.tosa import Check
from rushlight.ir import kinds
from rushlight.ir.builder import Body, Builder
from rushlight.ir.program import Operation, Region, Value, types_of
from rushlight.ir.rewrite import Rewriter
from rushlight.ir.simplify import uniform
from rushlight.ir.types import INT32
from rushlight.tosa.bounds import Bounds, within
from rushlight.tosa.patterns import match_scalar

MOST_TRIPS = 10_000
"""The reference model ends a loop after so many, and reports success."""
_CUT_SHORT = f"the reference model cut this loop short, as it does after {MOST_TRIPS:,} trips"


def add_status(region: Region) -> tuple[Region, tuple[Check, ...]]:
    """The region with a status as its last result, if it can fail, and the checks behind that."""
    b = Builder()
    threader = _StatusThreader(b, Bounds(region))

    def body(*parameters: Value) -> list[Value]:
        results = threader.inline(region, parameters)
        return [*results, threader.status] if threader.checks else results

    return b.region(types_of(region.parameters), body), tuple(threader.checks)


class _StatusThreader(Rewriter):
    def __init__(self, b: Builder, bounds: Bounds) -> None:
        super().__init__(b=b)
        self.bounds = bounds
        self.status = b.constant(0, INT32)
        self.checks: dict[Check, int] = {}

    def has_not_failed(self) -> Value:
        return self.b.apply("equal", self.status, 0)

    def needs_check(self, operation: Operation) -> bool:
        if isinstance(operation.kind, kinds.Guard):
            return self.bounds[operation.operands[1]] != (1, 1)
        if isinstance(operation.kind, kinds.While) and _counted_trips(operation) is None:
            return True
        inner = (each for region in operation.regions for each in region.operations)
        return any(map(self.needs_check, inner))

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        b, kind = self.b, operation.kind
        match kind:
            case kinds.Guard(fault, message):
                if self.needs_check(operation):
                    self.check(Check(operation.origin, fault, message), operands[1])
                return operands[:1]
            case kinds.If() if self.needs_check(operation):
                return self.branch(operation, operands)
            case kinds.While() if self.needs_check(operation):
                return self.loop(operation, operands)
            case kinds.While():
                test, body = operation.regions
                return _loop_of(operation)(
                    b, operands, lambda *c: self.inline(test, c)[0], lambda *c: self.inline(body, c)
                )
            case kinds.Gather(axis) | kinds.Scatter(axis):
                last = operands[0].shape[axis] - 1
                if not within(self.bounds[operation.operands[1]], (0, last)):
                    operands[1] = b.clamp(operands[1], 0, last)
            case kinds.Elementwise("quotient" | "fmod" as function):
                if within((0, 0), self.bounds[operation.operands[1]]):
                    zero = b.apply("equal", operands[1], 0)
                    x = b.apply("select", zero, 0, operands[0])
                    return [b.apply(function, x, b.apply("select", zero, 1, operands[1]))]
            case kinds.Elementwise("shift_left" | "shift_right" as function):
                if not within(self.bounds[operation.operands[1]], (0, 31)):
                    x, count = operands
                    valid = b.apply("equal", b.clamp(count, 0, 31), count)
                    x = b.apply("select", valid, x, 0) if function == "shift_left" else x
                    return [b.apply(function, x, b.apply("select", valid, count, 31))]
        return super().copy(operation, operands)

    def check(self, check: Check, ok: Value) -> None:
        b, number = self.b, self.checks.setdefault(check, len(self.checks) + 1)
        all_ok = b.reshape(b.reduce("minimum", b.reshape(ok, [ok.size]), [0]), ())
        own = b.apply("select", all_ok, b.constant(0, INT32), number)
        self.status = b.apply("select", self.has_not_failed(), own, self.status)

    def branch(self, operation: Operation, operands: list[Value]) -> list[Value]:
        before = self.status

        def pack(results: Sequence[Value]) -> list[Value]:
            own, self.status = self.status, before  # from which the other arm starts too
            return [*results, own]

        *results, self.status = self.control_flow(operation, operands, pack)
        return results

    def loop(self, operation: Operation, starts: list[Value]) -> list[Value]:
        """Carries the status. A loop's test cannot return it, so the test moves into the body."""
        b, (test, body) = self.b, operation.regions

        def tested(carries: Sequence[Value]) -> list[Value]:
            (more,) = self.inline(test, carries)
            return [b.apply("and", more, self.has_not_failed()), self.status, *carries]

        def trip(_: Value, status: Value, *carries: Value) -> list[Value]:
            self.status = status
            return tested(self.inline(body, carries))

        carries = tested(starts)
        b.origin = operation.origin
        more, self.status, *results = _loop_of(operation)(b, carries, lambda more, *_: more, trip)
        if _counted_trips(operation) is None:
            self.check(Check(operation.origin, "assertion", _CUT_SHORT), b.apply("not", more))
        return results


def _counted_trips(loop: Operation) -> int | None:
    """How often a loop runs whose test is `counter < constant`, if its body adds one to that."""
    test, body = loop.regions
    counter, stop = match_scalar(test.results[0], "less", 0)
    if counter is test.results[0] or counter not in test.parameters or counter.dtype != INT32:
        return None
    number = test.parameters.index(counter)
    start = uniform(loop.operands[number])
    counts = match_scalar(body.results[number], "add", 0) == (body.parameters[number], 1)
    return int(stop - start) if counts and start is not None else None


def _loop_of(loop: Operation) -> Callable[..., Sequence[Value]]:
    return _nested_loop if (_counted_trips(loop) or 0) >= MOST_TRIPS else Builder.loop


def _nested_loop(
    b: Builder, starts: Sequence[Value], test: Callable[..., Value], body: Body
) -> Sequence[Value]:
    """The loop as two nested ones, so that neither reaches the reference model's limit."""

    def inner_loop(*carries: Value) -> Sequence[Value]:
        return b.loop(
            [b.constant(1, INT32), *carries],
            lambda trip, *own: b.apply("and", b.apply("less", trip, MOST_TRIPS), test(*own)),
            lambda trip, *own: [b.apply("add", trip, 1), *body(*own)],
        )[1:]

    return b.loop(starts, test, inner_loop)
