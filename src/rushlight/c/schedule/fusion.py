"""Decides which values are stored. Each of the rest is computed inside the kernel that reads it.

    %1 = mat_mul %x, weights
    %2 = add %1, bias            ->    one kernel stores %3
    %3 = tanh %2

The walk goes backwards. Each use asks for its operand in some `_Demand`; a view satisfies any
number of them, and arithmetic is fused when there is exactly one and it reads each element once.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace

from rushlight.c.index.indexer import ConstantReader, Indexer
from rushlight.c.index.operands import geometry_of, unreadable_operands
from rushlight.ir import kinds
from rushlight.ir.program import Operation, Region, Value
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import INDEX, INT8

# These keep a kernel's expression small.
_DEEPEST = 40
_MOST_JOINS = 2
_MOST_PARTS = 4
_MOST_PRODUCTS = 6


@dataclass(frozen=True)
class _Demand:
    """Equal demands read the same element of a value for each element that they store."""

    kernel: Hashable
    path: Hashable = None
    """The last operation on the way here that changed the order of elements."""
    repeats: bool = False
    """Whether an element may be read many times."""
    joins: int = 0
    level: int = field(default=0, compare=False)
    depth: int = field(default=0, compare=False)


def stored_values(body: Region) -> set[Value]:
    """The values that get memory, apart from parameters."""
    forced: set[Value] = set()
    while True:
        fusion = _Fusion(body, forced)
        more = {*_scattered_operands(body, fusion.stored), *_stale_reads(body, fusion.stored)}
        if more <= forced:
            return fusion.stored
        forced |= more


def same_bytes(value: Value) -> Value:
    """The value of which this one is only a reshape."""
    return value.operands[0] if isinstance(value.kind, kinds.Reshape) else value


def _nest_of(product: Value) -> Hashable:
    return geometry_of(product), product.dtype


def _keeps_order(kind: kinds.Kind) -> bool:
    return isinstance(kind, kinds.Reshape) or has_trait(kind, Trait.POINTWISE)


def _is_view(value: Value) -> bool:
    if isinstance(value.kind, kinds.Elementwise):  # index arithmetic, as a ring's
        offsets = value.kind.function in ("add", "wrap") and value.operands[1].data is not None
        return offsets and value.dtype == INDEX
    return has_trait(value.kind, Trait.VIEW | Trait.GATHER | Trait.JOIN)


class _Fusion:
    def __init__(self, body: Region, forced: set[Value]) -> None:
        self.stored = set(forced)
        self.demands: dict[Value, dict[_Demand, _Demand]] = defaultdict(dict)
        self.gemms: dict[Hashable, list[Hashable]] = defaultdict(list)
        self.levels: dict[Value, int] = defaultdict(int)
        """The most products on any path from the parameters."""
        self.behind: dict[Value, set[Hashable]] = defaultdict(set)
        """The nests of the products whose wide sums a value is made from, element by element."""
        for operation in body.walk():
            if has_trait(operation.kind, Trait.CONTRACTION):
                self.behind[operation.result] = {_nest_of(operation.result)}
            elif _keeps_order(operation.kind):
                wide = (self.behind[v] for v in operation.operands if v.dtype != INT8)
                self.behind[operation.result] = set().union(*wide)
            level = max((self.levels[value] for value in operation.uses), default=0)
            level += has_trait(operation.kind, Trait.CONTRACTION)
            self.levels.update(dict.fromkeys(operation.results, level))
        self.region(body)

    def region(self, region: Region) -> None:
        self.store(*region.results)
        for operation in reversed(region.operations):
            for inner in operation.regions:
                self.region(inner)
                for value in inner.captures:  # an outer value is computed once, and outside
                    self.ask(value, _Demand(inner, repeats=True))
            self.operation(operation)

    def store(self, *values: Value) -> None:
        self.stored.update(map(same_bytes, values))

    def ask(self, value: Value, demand: _Demand) -> None:
        known = self.demands[value].get(demand, demand)
        self.demands[value][demand] = replace(demand, depth=max(demand.depth + 1, known.depth))

    def operation(self, operation: Operation) -> None:
        kind, operands = operation.kind, operation.operands
        if isinstance(kind, kinds.If | kinds.While | kinds.Call | kinds.ArgSort):
            self.store(*operands, *operation.results)
            return
        value = operation.result
        if value not in self.stored and self.fuses(value):
            for demand in self.demands[value].values():
                self.pass_on(operation, demand)
            return
        self.stored.add(value)
        own = _Demand(value, level=self.levels[value])
        if isinstance(kind, kinds.Concat):  # each part is written straight into its place
            for number, part in enumerate(operands):
                self.ask(part, replace(own, kernel=(value, number)))
        elif has_trait(kind, Trait.UPDATE):
            self.store(operands[0])
            in_any_order = not isinstance(kind, kinds.Scatter) or kind.unique
            self.ask(operands[-1], own if in_any_order else replace(own, path=operation))
            for indices in operands[1:-1]:
                self.ask(indices, replace(own, repeats=True))
        else:
            if has_trait(kind, Trait.CONTRACTION):
                self.gemms[value].append(_nest_of(value))
            self.pass_on(operation, own)

    def fuses(self, value: Value) -> bool:
        demands = list(self.demands[value].values())
        if any(demand.depth > _DEEPEST for demand in demands):
            return False
        if has_trait(value.kind, Trait.JOIN):
            nested = any(demand.joins >= _MOST_JOINS for demand in demands)
            return not nested and len(value.operands) <= _MOST_PARTS
        if _is_view(value):
            return True
        if len(demands) != 1 or demands[0].repeats:
            return False
        (demand,) = demands
        if has_trait(value.kind, Trait.CONTRACTION):
            return demand.path is None and self.adopts(demand.kernel, _nest_of(value))
        # Unless their products can come too, storing codes beats storing the sums behind them.
        nests = self.behind[value] if value.dtype == INT8 else ()
        if any(demand.path or not self.adopts(demand.kernel, nest) for nest in nests):
            return False
        if has_trait(value.kind, Trait.POINTWISE):
            # Putting it off past a product would keep several operands alive in place of one.
            spread = kinds.Broadcast(value.shape)
            whole = {v for v in value.operands if not v.is_constant and v.kind != spread}
            return len(whole) < 2 or self.levels[value] == demand.level
        return has_trait(value.kind, Trait.REDUCTION)

    def adopts(self, kernel: Hashable, nest: Hashable) -> bool:
        """Products share a kernel when one loop nest fits them all."""
        others = self.gemms[kernel]
        if len(others) >= _MOST_PRODUCTS or any(other != nest for other in others):
            return False
        others.append(nest)
        return True

    def pass_on(self, operation: Operation, demand: _Demand) -> None:
        kind = operation.kind
        for number, operand in enumerate(operation.operands):
            if _keeps_order(kind):
                self.ask(operand, demand)
                continue
            repeats = isinstance(kind, kinds.Broadcast | kinds.Attention)
            repeats |= has_trait(kind, Trait.GATHER | Trait.CONTRACTION)
            if isinstance(kind, kinds.Pool):
                repeats = any(window.size > window.stride for window in kind.windows)
            path = (demand.path, operation, number) if demand.path else (operation, number)
            joins = demand.joins + has_trait(kind, Trait.JOIN)
            self.ask(
                operand, replace(demand, path=path, repeats=demand.repeats or repeats, joins=joins)
            )


def _scattered_operands(body: Region, stored: set[Value]) -> Iterator[Value]:
    """Views that products and attention cannot read as rows in memory."""
    constants = ConstantReader()
    for operation in body.walk():
        if isinstance(operation.kind, kinds.Attention) or has_trait(
            operation.kind, Trait.CONTRACTION
        ):
            indexer = Indexer(lambda v: v if v in stored or not v.operation else None, constants)
            yield from map(same_bytes, unreadable_operands(operation, indexer))


def _stale_reads(body: Region, stored: set[Value]) -> Iterator[Value]:
    """Small fused values that would read a tensor during or after its update in place.

    Storing such a value first is cheaper than copying the tensor.
    """
    updates = [op for op in body.walk() if has_trait(op.kind, Trait.UPDATE)]
    overwrites: dict[Value, int] = defaultdict(int)
    for number, update in enumerate(updates):
        overwrites[same_bytes(update.operands[0])] |= 1 << number
    own = {update: 1 << number for number, update in enumerate(updates)}
    follows: dict[Value, int] = defaultdict(int)  # the updates on which a value depends
    reads: dict[Value, int] = defaultdict(int, overwrites)  # the updates that destroy what it reads

    def union(of: Callable[[Value], int], values: tuple[Value, ...]) -> int:
        bits = 0
        for value in values:
            bits |= of(value)
        return bits

    for operation in body.walk():
        after = union(follows.__getitem__, operation.uses) | own.get(operation, 0)
        follows.update(dict.fromkeys(operation.results, after))
        for value in operation.uses[operation in own :]:
            stale = reads[value] & after if value.operation and value not in stored else 0
            if stale and 2 * value.size <= updates[stale.bit_length() - 1].result.size:
                reads[value] = 0
                yield value
        if len(operation.results) == 1 and operation.result not in stored:
            reads[operation.result] |= union(reads.__getitem__, operation.operands)
