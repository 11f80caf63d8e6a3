"""Moves whatever TOSA supports out of a program, and leaves calls of the firmware's hook.

    %1 = mat_mul %x, weights           %1 = partition_call %x partition=0
    %2 = tanh %1                 ->    %2 = arg_sort %1
    %3 = arg_sort %2

What is supported is found by trying: each partition is drafted, whatever it cannot hold stays in C,
and the rest is grouped anew.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace

from rushlight.bundle.manifest import Bundle
from rushlight.bundle.tosa import LeftInC, PartitionCall
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.printer import titled_regions
from rushlight.ir.program import Method, Operation, Program, Region, Value
from rushlight.ir.rewrite import Rewriter, rewrite
from rushlight.ir.types import INT32, INT64, TensorType
from rushlight.ir.verifier import verify_program
from rushlight.tosa.bounds import Bounds, limits
from rushlight.tosa.devices import Npu
from rushlight.tosa.files import Draft, Label, TosaFiles, draft
from rushlight.tosa.grouping import Partition, Reasons, group
from rushlight.tosa.narrowing import require_fit
from rushlight.tosa.preparation import prepare
from rushlight.tosa.state_in_place import slice_to_taps, touching_state
from rushlight.tosa.support import better_in_c, never_delegated
from rushlight.tosa.translation import non_empty


def compile_with_delegate(
    program: Program, npu: Npu | None, to_c: Callable[[Program], Bundle]
) -> Bundle:
    """Writes the partitions, and has `to_c` compile the rest of the program."""
    program = prepare(slice_to_taps(program) if npu else program, npu)
    program, b = rewrite(program, _with_its_own_origin), Builder()
    written, left_in_c, methods = TosaFiles(npu), list[LeftInC](), []
    for method in program.methods:
        plan = _plan(method, npu)
        methods.append(_PartitionReplacer(b, method, plan, written).method(method, program.states))
        kept = (each for each in plan.kept if each in plan.kept_in_c)
        left_in_c += [LeftInC(method.name, each.origin, plan.kept_in_c[each]) for each in kept]
    program = replace(program, methods=tuple(methods))
    verify_program(program)
    bundle = to_c(program)
    manifest = written.listed_in(bundle.manifest)
    report = replace(manifest.report, left_in_c=tuple(dict.fromkeys(left_in_c)))
    return Bundle(replace(manifest, report=report), {**bundle.files, **written.contents})


def _with_its_own_origin(b: Builder, operation: Operation, operands: list[Value]) -> None:
    """Copies each origin, so that the origin of a draft's problem identifies one operation."""
    b.origin = copy(operation.origin)


@dataclass
class _Plan:
    kept_in_c: Reasons
    orders: dict[Region, list[Operation | Partition]] = field(default_factory=dict)
    """The partitions and operations of each region that stays in C."""
    drafts: dict[Partition, Draft] = field(default_factory=dict)

    @property
    def kept(self) -> Iterator[Operation]:
        items = (item for order in self.orders.values() for item in order)
        return (item for item in items if isinstance(item, Operation))


def _plan(method: Method, npu: Npu | None) -> _Plan:
    body = method.body
    unsupported, bounds = dict(never_delegated(body)), Bounds(body)
    unsupported |= dict(touching_state(method) if npu else ())
    by_origin = {id(operation.origin): operation for operation in body.walk()}
    while True:
        plan, known = _Plan(dict(unsupported)), len(unsupported)
        for partition in _partitions(body, plan, bounds):
            plan.drafts[partition] = made = draft(_as_region(partition), npu)
            for origin, problem in made.problems:
                culprit = by_origin.get(id(origin), partition.operations[-1])
                unsupported.setdefault(culprit, problem)
        if len(unsupported) == known:
            return plan


def _partitions(region: Region, plan: _Plan, bounds: Bounds) -> Iterator[Partition]:
    for operation in region.operations:
        inner = (each for part in operation.regions for each in part.walk())
        if blocking := next((each for each in inner if each in plan.kept_in_c), None):
            what = blocking.origin.operator or "an operator"
            plan.kept_in_c.setdefault(operation, f"{what}, inside it, stays in C")
    plan.kept_in_c |= dict(better_in_c(region, bounds)) | plan.kept_in_c
    plan.orders[region] = group(region, plan.kept_in_c)
    for item in plan.orders[region]:
        if isinstance(item, Partition):
            yield item
        else:
            for part in item.regions:
                yield from _partitions(part, plan, bounds)


def _as_region(partition: Partition) -> Region:
    return Region(partition.inputs, partition.operations, non_empty(partition.outputs))


def _narrowed(value: Value) -> TensorType:
    return TensorType(INT32, value.shape) if value.dtype == INT64 else value.type


class _PartitionReplacer(Rewriter):
    def __init__(self, b: Builder, method: Method, plan: _Plan, written: TosaFiles) -> None:
        super().__init__(b=b)
        self.name, self.plan, self.written = method.name, plan, written
        self.bounds = Bounds(method.body)
        self.paths: dict[Region, tuple[str, ...]] = {method.body: ()}

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        self.new.update(zip(region.parameters, arguments, strict=True))
        for item in self.plan.orders[region]:
            if isinstance(item, Partition):
                self.call(item, self.paths[region])
                continue
            for title, part in titled_regions(item):
                self.paths[part] = (*self.paths[region], title)
            super().inline(Region((), (item,), ()), ())
        return [self.value(result) for result in region.results]

    def call(self, partition: Partition, path: tuple[str, ...]) -> None:
        b, made, number = self.b, self.plan.drafts[partition], len(self.written.files)
        inputs, outputs = non_empty(partition.inputs), non_empty(partition.outputs)
        taken: list[Label] = [("input", "input", n) for n in range(len(inputs))]
        given: list[Label] = [("output", "output", n) for n in range(len(outputs))]
        self.written.add(f"partition_{number}", made, taken, given, self.name, path)

        b.origin = replace(partition.operations[0].origin, operator=f"TOSA partition {number}")
        returned = (*map(_narrowed, outputs), *[TensorType(INT32, ())] * bool(made.checks))
        arguments = tuple(map(kinds.Operand, range(len(inputs))))
        kind = PartitionCall("delegate", arguments, (), returned, number)
        results = list(b.emit_all(kind, [*map(self.argument, inputs)]))
        status = results.pop() if made.checks else b.constant(0, INT32)
        for code, check in enumerate(made.checks, 1):
            b.origin, passed = check.origin, b.apply("not", b.apply("equal", status, code))
            results = [b.guard(x, passed, check.fault, check.message) for x in results or [status]]
        self.new |= {value: b.full(value.shape, 0, value.dtype) for value in partition.outputs}
        self.new |= {
            old: b.cast(new, old.dtype) for old, new in zip(outputs, results, strict=False)
        }

    def argument(self, old: Value) -> Value:
        value = self.value(old)
        if not self.bounds.fits_int32(old):
            value = require_fit(self.b, value, *limits(INT32))
        return self.b.cast(value, _narrowed(old).dtype)
