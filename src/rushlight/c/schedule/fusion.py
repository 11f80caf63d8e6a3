"""Decides which values are stored. Each of the rest is computed inside the kernel that reads it.

    %1 = mat_mul %x, weights
    %2 = add %1, bias            ->    one kernel stores %3
    %3 = tanh %2

The walk goes backwards, and records a `_Demand` for each way in which a value is read. A view is
fused into any number of readers. Arithmetic is fused if it has one, which reads each element once.
Integers that were widened to int32 are widened again by each reader, so only the codes are stored.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

from rushlight.c.index.constant_reader import ConstantReader
from rushlight.c.index.indexer import Indexer
from rushlight.c.index.operands import geometry_of, unreadable_operands
from rushlight.ir import kinds
from rushlight.ir.grouped_weights import is_grouped
from rushlight.ir.program import Operation, Region, Value
from rushlight.ir.quantization import CODE_TYPES
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import INDEX, INT32

# These keep a kernel's expression small.
_DEEPEST = 40
_MOST_JOINS = 2
_MOST_PARTS = 4
_MOST_GEMMS = 6
_CENTRING_STEPS = 2
"""A cast and the subtraction of a zero point, which cost about as much as a wider load."""
_FEWEST_WIDE = 1024
"""An int32 tensor of so many elements takes enough memory to be worth computing twice."""


@dataclass(frozen=True)
class _Demand:
    """How one kernel reads a value. Two uses that read it in the same order are equal demands."""

    kernel: Hashable
    path: Hashable = None
    """The last operation on the way here that changed the order of elements."""
    repeats: bool = False
    """Whether an element may be read many times."""
    joins: int = 0
    """How many concatenations and paddings lie between the value and the kernel's result."""
    level: int = field(default=0, compare=False)
    """The most GEMMs on any path from the parameters to the kernel's result."""
    depth: int = field(default=0, compare=False)
    """How many operations lie between the value and the kernel's result."""


def stored_values(body: Region) -> set[Value]:
    """The values that get memory, apart from parameters."""
    forced: set[Value] = set()
    while True:
        fusion = _Fusion(body, forced)
        more = {*_unreadable_views(body, fusion.stored), *_stale_reads(body, fusion.stored)}
        if more <= forced:
            return fusion.stored
        forced |= more


def without_reshape(value: Value) -> Value:
    """The operand of a reshape, which has the same bytes. Any other value is itself."""
    return value.operands[0] if isinstance(value.kind, kinds.Reshape) else value


def _nest_of(gemm: Value) -> Hashable:
    """GEMMs for which this is equal can share one loop nest."""
    return geometry_of(gemm), gemm.operands[0].dtype, is_grouped(gemm)


def _keeps_order(kind: kinds.Kind) -> bool:
    return isinstance(kind, kinds.Reshape | kinds.Truncate) or has_trait(kind, Trait.POINTWISE)


def _whole_operands(value: Value) -> set[Value]:
    """The operands of a pointwise operation that are neither constant nor broadcast."""
    spread = kinds.Broadcast(value.shape)
    return {v for v in value.operands if not v.is_constant and v.kind != spread}


def _is_view(value: Value) -> bool:
    if isinstance(value.kind, kinds.Elementwise):  # index arithmetic, as a ring's
        offsets = value.kind.function in ("add", "wrap") and value.operands[1].data is not None
        return offsets and value.dtype == INDEX
    if isinstance(value.kind, kinds.Truncate):
        return value.kind.fill is None
    return has_trait(value.kind, Trait.VIEW | Trait.GATHER | Trait.JOIN)


class _Fusion:
    def __init__(self, body: Region, forced: set[Value]) -> None:
        self.stored = set(forced)
        self.demands: dict[Value, dict[_Demand, _Demand]] = defaultdict(dict)
        self.gemms: dict[Hashable, list[Hashable]] = defaultdict(list)
        self.levels: dict[Value, int] = defaultdict(int)
        """The most GEMMs on any path from the parameters."""
        self.source_gemms: dict[Value, set[Hashable]] = defaultdict(set)
        """The nests of the GEMMs from whose sums a value follows by pointwise operations."""
        self.widened: dict[Value, int] = {}
        """The int32 values that follow pointwise from narrow integers, and in how many steps."""
        for operation in body.walk():
            if has_trait(operation.kind, Trait.POINTWISE) and operation.result.dtype == INT32:
                self.note_widening(operation.result)
            if has_trait(operation.kind, Trait.CONTRACTION):
                self.source_gemms[operation.result] = {_nest_of(operation.result)}
            elif _keeps_order(operation.kind):
                wide = (
                    self.source_gemms[v] for v in operation.operands if v.dtype not in CODE_TYPES
                )
                self.source_gemms[operation.result] = set().union(*wide)
            level = max((self.levels[value] for value in operation.uses), default=0)
            level += has_trait(operation.kind, Trait.CONTRACTION)
            self.levels.update(dict.fromkeys(operation.results, level))
        self.region(body)

    def note_widening(self, value: Value) -> None:
        whole = _whole_operands(value)
        wide = [v for v in whole if v.dtype.kind not in "iu" or v.dtype.itemsize >= INT32.itemsize]
        if whole and all(v in self.widened for v in wide):
            self.widened[value] = 1 + sum(self.widened[v] for v in wide)

    def region(self, region: Region) -> None:
        self.store(*region.results)
        for operation in reversed(region.operations):
            for inner in operation.regions:
                self.region(inner)
                for value in inner.captures:  # an outer value is computed once, and outside
                    self.add_demand(value, _Demand(inner, repeats=True))
            self.operation(operation)

    def store(self, *values: Value) -> None:
        self.stored.update(map(without_reshape, values))

    def add_demand(self, value: Value, demand: _Demand) -> None:
        known = self.demands[value].get(demand, demand)
        self.demands[value][demand] = replace(demand, depth=max(demand.depth + 1, known.depth))

    def operation(self, operation: Operation) -> None:
        kind, operands = operation.kind, operation.operands
        routines = kinds.Call | kinds.ArgSort | kinds.Fourier | kinds.Pack | kinds.Unpack
        if isinstance(kind, kinds.If | kinds.While | routines):
            self.store(*operands, *operation.results)
            return
        value = operation.result
        if value not in self.stored and self.fuses(value):
            for demand in self.demands[value].values():
                self.propagate(operation, demand)
            return
        self.stored.add(value)
        own = _Demand(value, level=self.levels[value])
        if isinstance(kind, kinds.Concat):  # each part is written straight into its place
            for number, part in enumerate(operands):
                self.add_demand(part, replace(own, kernel=(value, number)))
        elif has_trait(kind, Trait.UPDATE):
            self.store(operands[0])
            takes_all = not isinstance(operands[1].kind, kinds.Truncate)
            in_any_order = not isinstance(kind, kinds.Scatter) or (kind.unique and takes_all)
            self.add_demand(operands[-1], own if in_any_order else replace(own, path=operation))
            for indices in operands[1:-1]:
                self.add_demand(indices, replace(own, repeats=True))
        else:
            if has_trait(kind, Trait.CONTRACTION):
                self.gemms[value].append(_nest_of(value))
            self.propagate(operation, own)

    def fuses(self, value: Value) -> bool:
        demands = list(self.demands[value].values())
        if any(demand.depth > _DEEPEST for demand in demands):
            return False
        if has_trait(value.kind, Trait.JOIN):
            nested = any(demand.joins >= _MOST_JOINS for demand in demands)
            return not nested and len(value.operands) <= _MOST_PARTS
        if _is_view(value):
            return True
        repeats = any(demand.repeats for demand in demands)
        if steps := self.widened.get(value):
            is_wide = len(demands) > 1 and value.size >= _FEWEST_WIDE
            if demands and (steps <= _CENTRING_STEPS or (is_wide and not repeats)):
                return True
        if len(demands) != 1 or repeats:
            return False
        (demand,) = demands
        if isinstance(value.kind, kinds.SparseMatMul):  # stored floats let their reader use vectors
            return value.dtype.kind != "f"
        if has_trait(value.kind, Trait.CONTRACTION):
            return demand.path is None and self.try_add_gemm(demand.kernel, _nest_of(value))
        # If its GEMMs cannot be fused too, codes are stored, being smaller than their sums.
        nests = self.source_gemms[value] if value.dtype in CODE_TYPES else ()
        if any(demand.path or not self.try_add_gemm(demand.kernel, nest) for nest in nests):
            return False
        if has_trait(value.kind, Trait.POINTWISE):
            # Delaying it past a GEMM would keep several operands alive in place of one.
            return len(_whole_operands(value)) < 2 or self.levels[value] == demand.level
        return has_trait(value.kind, Trait.REDUCTION) or isinstance(value.kind, kinds.Truncate)

    def try_add_gemm(self, kernel: Hashable, nest: Hashable) -> bool:
        """Adds a GEMM to the kernel, if one loop nest fits it and those already there."""
        others = self.gemms[kernel]
        if len(others) >= _MOST_GEMMS or any(other != nest for other in others):
            return False
        others.append(nest)
        return True

    def propagate(self, operation: Operation, demand: _Demand) -> None:
        kind = operation.kind
        if isinstance(kind, kinds.SparseMatMul):
            self.store(*operation.operands)
            return
        for number, operand in enumerate(operation.operands):
            if number and isinstance(kind, kinds.Truncate):
                self.add_demand(operand, replace(demand, repeats=True))
                continue
            if _keeps_order(kind):
                self.add_demand(operand, demand)
                continue
            repeats = isinstance(kind, kinds.Broadcast | kinds.Attention)
            repeats |= has_trait(kind, Trait.GATHER | Trait.CONTRACTION)
            if isinstance(kind, kinds.Pool):
                repeats = any(window.size > window.stride for window in kind.windows)
            path = (demand.path, operation, number) if demand.path else (operation, number)
            joins = demand.joins + has_trait(kind, Trait.JOIN)
            self.add_demand(
                operand, replace(demand, path=path, repeats=demand.repeats or repeats, joins=joins)
            )


def _unreadable_views(body: Region, stored: set[Value]) -> Iterator[Value]:
    """Views that GEMMs and attention cannot read as rows in memory."""
    constants = ConstantReader()
    for operation in body.walk():
        kind = operation.kind
        if isinstance(kind, kinds.Attention) or has_trait(kind, Trait.CONTRACTION):
            indexer = Indexer(lambda v: v if v in stored or not v.operation else None, constants)
            yield from map(without_reshape, unreadable_operands(operation, indexer))


def _stale_reads(body: Region, stored: set[Value]) -> Iterator[Value]:
    """Small fused values that would read a tensor during or after its update in place.

    Storing such a value first is cheaper than copying the tensor. Sets of updates are bit masks.
    """
    updates = [op for op in body.walk() if has_trait(op.kind, Trait.UPDATE)]
    overwrites: dict[Value, int] = defaultdict(int)
    for number, update in enumerate(updates):
        overwrites[without_reshape(update.operands[0])] |= 1 << number
    own = {update: 1 << number for number, update in enumerate(updates)}
    follows: dict[Value, int] = defaultdict(int)  # the updates on which a value depends
    reads: dict[Value, int] = defaultdict(int, overwrites)  # the updates that destroy what it reads

    def union(masks: dict[Value, int], values: tuple[Value, ...]) -> int:
        return reduce(or_, (masks[value] for value in values), 0)

    for operation in body.walk():
        after = union(follows, operation.uses) | own.get(operation, 0)
        follows.update(dict.fromkeys(operation.results, after))
        for value in operation.uses[operation in own :]:
            stale = reads[value] & after if value.operation and value not in stored else 0
            if stale and 2 * value.size <= updates[stale.bit_length() - 1].result.size:
                reads[value] = 0
                yield value
        if len(operation.results) == 1 and operation.result not in stored:
            reads[operation.result] |= union(reads, operation.operands)
