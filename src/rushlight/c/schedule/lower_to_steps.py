"""From the IR to steps, with a move wherever a copy could be needed.

%2 = scatter %cache, %1, %row     ->     %2 <- %cache          (a move)
                                         %2[%1] = %row         (a kernel)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from rushlight.bundle.tosa import PartitionCall
from rushlight.c.index.expression import (
    Apply,
    Expression,
    Index,
    Indices,
    Load,
    Variable,
    as_index,
    flatten,
)
from rushlight.c.index.indexer import Indexer, indices_of, reindex, with_index
from rushlight.c.index.operands import (
    attention_operands,
    companions_of,
    geometry_of,
    input_of,
    matrix_of,
)
from rushlight.c.passes.legalize_int8 import FilledConvolution
from rushlight.c.schedule import steps
from rushlight.c.schedule.fusion import stored_values, without_reshape
from rushlight.c.schedule.limits import Limits, Needs
from rushlight.c.schedule.scheduling import Task, schedule
from rushlight.c.schedule.steps import Compute, Kernel, Move, Moves, Step
from rushlight.c.weights.constant_pool import ConstantPool
from rushlight.errors import Origin
from rushlight.ir import kinds
from rushlight.ir.program import Operation, Region, Value
from rushlight.ir.types import Shape

Placing = Callable[[Indexer, Indices], tuple[Index, Expression]]
"""Gives the position and the element that a kernel stores at some indices."""


@dataclass(frozen=True)
class Destination:
    """The buffer to which a result of a region goes."""

    buffer: Value
    purpose: str


def lower_to_steps(
    body: Region, destinations: Sequence[Destination], pool: ConstantPool
) -> list[Step]:
    """The steps of a function. A parameter that is a destination too is state."""
    changing = set(body.parameters).intersection(d.buffer for d in destinations)
    state = tuple(value for value in body.parameters if value in changing and value.size)
    return _StepBuilder(body, pool).region(body, destinations, Origin(), state)


class _StepBuilder:
    def __init__(self, body: Region, pool: ConstantPool) -> None:
        self.pool = pool
        self.stored = stored_values(body)
        self.needs = Needs(body)
        self.used = body.users().keys()
        self.carries: dict[Value, Value] = {}
        """A loop's results are also the buffers for the parameters of both its regions."""

    def buffer_of(self, value: Value) -> Value | None:
        if value.operation is None:
            return self.carries.get(value, value)
        return value if value in self.stored else None

    def indexer(self) -> Indexer:
        return Indexer(self.buffer_of, self.pool.constants)

    def region(
        self,
        region: Region,
        destinations: Sequence[Destination],
        origin: Origin,
        state: tuple[Value, ...] = (),
    ) -> list[Step]:
        tasks: dict[Operation, Task] = {}
        predecessors = region.effect_order()
        for operation in region.operations:
            stores = any(result in self.stored for result in operation.results)
            if stores or operation.regions or operation.must_run:
                after = tuple(tasks[earlier] for earlier in predecessors.get(operation, ()))
                tasks[operation] = Task.of(self.operation(operation), after)
        ending = self.assign(destinations, region.results, origin)
        return schedule(list(tasks.values()), ending, state)

    def assign(
        self, destinations: Sequence[Destination], values: Sequence[Value], origin: Origin
    ) -> list[Step]:
        made: list[Step] = []
        moves = []
        for destination, value in zip(destinations, values, strict=True):
            if value.size:
                source = self.buffer(value, made, origin)
                if source is not destination.buffer:
                    moves.append(Move(destination.buffer, source, destination.purpose))
        return [*made, Moves(tuple(moves), origin)]

    def buffer(self, value: Value, made: list[Step], origin: Origin) -> Value:
        """Where the value's bytes are. A constant first takes a step, which goes into `made`."""
        if value.data is None:
            buffer = self.buffer_of(without_reshape(value))
            assert buffer is not None
            return buffer
        filled = Value(value.type)
        if value.size:
            made.append(self.whole(filled, value, origin))
        return filled

    # ---- Operations ----

    def operation(self, operation: Operation) -> list[Step]:
        kind, operands, origin = operation.kind, operation.operands, operation.origin
        made: list[Step] = []
        match kind:
            case kinds.If():
                test = steps.Condition(self.buffer(operands[0], made, origin), origin)
                results = [Destination(v, "a branch's result") for v in operation.results]
                arms = (self.region(arm, results, origin) for arm in operation.regions)
                made.append(steps.BranchStep(test, *arms))
            case kinds.While():
                made += self.loop(operation)
            case kinds.Call():
                made += self.call(operation, kind)
            case kinds.Guard():
                indexer = self.indexer()
                variables = indexer.variables(operands[1].shape)
                ok = indexer.element(operands[1], indices_of(variables))
                limits = self.limits(indexer, variables, self.needs.filled(operands[1], True))
                made.append(Kernel(steps.Assertion(variables, ok, kind, limits), origin))
                if operation.result in self.used and operation.result.size:
                    made.append(self.whole(operation.result, operation.result, origin))
            case kinds.Attention():
                query, keys, values, mask = attention_operands(operation, self.indexer())
                limits = self.limits(
                    self.indexer(), query.variables, self.needs.of(operation.result)
                )
                attend = steps.Attend(operation.result, query, keys, values, mask, kind, limits)
                made.append(Kernel(attend, origin))
            case kinds.ArgSort(axis, descending):
                source, shape = self.buffer(operands[0], made, origin), operands[0].shape
                lengths = shape[axis], prod(shape[axis + 1 :])
                sort = steps.Sort(operation.result, source, *lengths, descending)
                made.append(Kernel(sort, origin))
            case kinds.Fourier():
                source, indexer = self.buffer(operands[0], made, origin), self.indexer()
                rows = indexer.variables(operation.result.shape[:1])
                needed = self.needs.of(operation.result)
                limits = self.limits(indexer, rows, {0: needed[0]} if 0 in needed else {})
                transform = steps.Fft(operation.result, source, kind, rows[0], limits)
                made.append(Kernel(transform, origin))
            case kinds.Pack() | kinds.Unpack():
                packs, (x, *counts) = isinstance(kind, kinds.Pack), operands
                shape = x.shape if packs else operation.result.shape
                extents = tuple(self.indexer().element(count, ()) for count in counts)
                source = self.buffer(x, made, origin)
                repack = steps.Repack(operation.result, source, shape, extents, packs)
                made.append(Kernel(repack, origin))
            case kinds.Concat(axis):
                start = 0
                for part in operands:
                    kernel = self.window(operation, part, kinds.UpdateSlice(axis, start))
                    made.append(kernel if start else replace(kernel, updated=()))
                    start += part.shape[axis]
            case kinds.UpdateSlice() | kinds.Scatter():
                updated = Destination(operation.result, "the tensor that an update changes")
                made += self.assign([updated], operands[:1], origin)
                made.append(self.window(operation, operands[-1], kind))
            case kinds.Cumulate():
                made.append(self.cumulate(operation, kind))
            case _:
                made.append(self.whole(operation.result, operation.result, origin))
        return made

    def loop(self, operation: Operation) -> list[Step]:
        (test, body), origin = operation.regions, operation.origin
        for region in operation.regions:
            self.carries.update(zip(region.parameters, operation.results, strict=True))
        starts = [Destination(value, "a loop's first carry") for value in operation.results]
        carries = [Destination(value, "a loop's carry") for value in operation.results]
        more = Value(test.results[0].type)
        head = self.region(test, [Destination(more, "a loop's test")], origin)
        loop = steps.LoopStep(
            head, steps.Condition(more, origin), self.region(body, carries, origin)
        )
        return [*self.assign(starts, operation.operands, origin), loop]

    def call(self, operation: Operation, kind: kinds.Call) -> list[Step]:
        origin, mutated = operation.origin, operation.results[: len(kind.mutated)]
        copies = [
            Destination(value, f"an argument that {kind.symbol} changes") for value in mutated
        ]
        made = self.assign(copies, [operation.operands[n] for n in kind.mutated], origin)
        given = dict(zip(kind.mutated, mutated, strict=True))
        for number, operand in enumerate(operation.operands):
            if number not in given:
                constant = operand.data is not None
                given[number] = operand if constant else self.buffer(operand, made, origin)
        arguments = [given[a.number] if isinstance(a, kinds.Operand) else a for a in kind.arguments]
        written = tuple(value for value in operation.results if value.size)
        partition = kind.partition if isinstance(kind, PartitionCall) else None
        work = steps.ExternalCall(
            kind.symbol, (*arguments, *operation.results[len(mutated) :]), written, partition
        )
        updated = tuple(value for value in mutated if value.size)
        return [*made, Kernel(work, origin, updated)]

    # ---- Kernels that store ----

    def whole(self, output: Value, value: Value, origin: Origin) -> Kernel:
        def place(indexer: Indexer, at: Indices) -> tuple[Index, Expression]:
            return flatten(at, value.shape), indexer.compute(value, at)

        return self.store(output, value.shape, place, origin, self.needs.of(value))

    def window(
        self, operation: Operation, update: Value, kind: kinds.UpdateSlice | kinds.Scatter
    ) -> Kernel:
        """Writes `update` into part of the operation's result."""
        output, axis = operation.result, kind.axis

        def place(indexer: Indexer, at: Indices) -> tuple[Index, Expression]:
            element = indexer.element(update, at)
            if isinstance(kind, kinds.UpdateSlice):
                at = with_index(at, axis, at[axis] * kind.step + kind.start)
                return flatten(at, output.shape), element
            indices = operation.operands[1]
            indices = indices.operands[0] if taken and indices not in self.stored else indices
            chosen = as_index(indexer.element(indices, at[axis : axis + indices.rank]))
            position = flatten((*at[:axis], chosen, *at[axis + indices.rank :]), output.shape)
            if kind.combine:
                there = Load(output.dtype, output, position)
                element = Apply(output.dtype, kind.combine, (there, element))
            return position, element

        ordered = isinstance(kind, kinds.Scatter) and not kind.unique
        taken = (
            self.needs.filled(operation.operands[1], -1) if isinstance(kind, kinds.Scatter) else {}
        )
        needed = {**self.needs.of(update), **{axis + at: size for at, size in taken.items()}}
        kernel = self.store(output, update.shape, place, operation.origin, needed, ordered)
        if taken and isinstance(work := kernel.work, Compute):
            kernel = replace(kernel, work=replace(work, exact=work.variables[axis]))
        return replace(kernel, updated=(output,))

    def cumulate(self, operation: Operation, kind: kinds.Cumulate) -> Kernel:
        output, indexer = operation.result, self.indexer()
        variables = indexer.variables(output.shape)
        at, along = indices_of(variables), variables[kind.axis]
        order = (*(variable for variable in variables if variable is not along), along)
        element = indexer.element(operation.operands[0], at)
        store = Compute(output, order, flatten(at, output.shape), element, scan=kind.function)
        limits = self.limits(indexer, variables, self.needs.of(output))
        return Kernel(replace(store, limits=limits), operation.origin)

    def limits(
        self, indexer: Indexer, variables: Sequence[Variable], needed: Limits
    ) -> steps.LoopLimits:
        """For these variables by axis, and for those of the reductions that the indexer has met."""
        found = {variables[axis]: size for axis, size in needed.items()}
        for variable, (x, axis, identity) in indexer.reduced.items():
            if axis in (filled := self.needs.filled(x, identity)):
                found[variable] = filled[axis]
        return tuple((variable, self.needs.expression(size)) for variable, size in found.items())

    def store(
        self,
        output: Value,
        shape: Shape,
        place: Placing,
        origin: Origin,
        needed: Limits,
        ordered: bool = False,
    ) -> Kernel:
        indexer = self.indexer()
        variables = indexer.variables(shape)
        position, element = place(indexer, indices_of(variables))
        if not indexer.gemms:
            limits = self.limits(indexer, variables, needed)
            return Kernel(
                Compute(output, variables, position, element, (), ordered, limits=limits), origin
            )
        # The GEMMs decide the loops. They hold their elements in the order in which we store.
        first = indexer.gemms[0]
        assert first.operation is not None
        tiled = geometry_of(first).shape
        variables = indexer.variables(tiled)
        position, element = place(indexer, reindex(indices_of(variables), tiled, shape))
        gemms = tuple(self.gemm(value, indexer) for value in list(indexer.gemms))
        pixel_limits = []
        for axis, size in needed.items():
            pixels, rest = divmod(prod(shape[axis + 1 :]), prod(tiled[3:]))
            if not rest:
                pixel_limits.append((pixels * shape[axis], self.needs.expression(pixels * size)))
        work = Compute(
            output, variables, position, element, gemms, limits=self.limits(indexer, (), {})
        )
        return Kernel(replace(work, pixel_limits=tuple(pixel_limits)), first.operation.origin)

    def gemm(self, value: Value, indexer: Indexer) -> steps.Gemm:
        weights, x = value.operands[1], input_of(value, indexer)
        matrix = self.pool.panels(value) if weights.is_constant else matrix_of(value, indexer)
        fill = value.kind.fill if isinstance(value.kind, FilledConvolution) else 0
        microkernel = self.pool.microkernel(value)
        depth, companions = weights.shape[-2], companions_of(value, indexer)
        return steps.Gemm(geometry_of(value), microkernel, x, matrix, depth, fill, companions)
