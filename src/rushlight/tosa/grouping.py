"""Groups the operations of one region into as few partitions as have no cycle between them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rushlight.ir import kinds
from rushlight.ir.program import Operation, Region, Value
from rushlight.ir.traits import Trait, has_trait

Reasons = dict[Operation, str]
"""The operations that stay in C."""


@dataclass(frozen=True, eq=False)
class Partition:
    operations: tuple[Operation, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


def group(region: Region, left: Reasons) -> list[Operation | Partition]:
    """In an order in which they can run. Adds to `left` what would not be worth a partition."""
    users: dict[Value, list[Operation | None]] = defaultdict(list)
    for operation in region.operations:
        for value in operation.uses:
            users[value].append(operation)
    for value in region.results:
        users[value].append(None)
    readers = {op: [user for v in op.results for user in users[v]] for op in region.operations}
    _leave_servants(region, left, readers)

    stages: dict[tuple[int, bool], list[Operation]] = defaultdict(list)
    levels = _levels(region, left, readers)
    for operation in region.operations:
        stages[levels[operation], operation not in left].append(operation)
    made: list[Operation | Partition] = []
    for (_, delegated), operations in sorted(stages.items()):
        if delegated and all(has_trait(each.kind, Trait.VIEW) for each in operations):
            left.update(dict.fromkeys(operations, "it is only a view, which costs nothing in C"))
        made += operations if operations[0] in left else [_partition(operations, users)]
    return made


def _leave_servants(
    region: Region, left: Reasons, readers: dict[Operation, list[Operation | None]]
) -> None:
    """What only a check reads, and views that only C reads."""
    checking = {each for each in region.operations if isinstance(each.kind, kinds.Guard)}

    def only_checked(operation: Operation) -> Iterator[bool]:
        for reader in readers[operation]:
            is_guard = reader and isinstance(reader.kind, kinds.Guard)
            passed_on = reader and is_guard and reader.operands[0] in operation.results
            yield reader in checking and not passed_on

    for operation in reversed(region.operations):
        if isinstance(operation.kind, kinds.Guard) or not readers[operation]:
            continue
        if all(only_checked(operation)):
            checking.add(operation)
            left.setdefault(operation, "only a check reads it")
        elif has_trait(operation.kind, Trait.VIEW) and all(
            each in left for each in readers[operation]
        ):
            left.setdefault(operation, "it is only a view, which costs nothing in C")


def _levels(
    region: Region, left: Reasons, readers: dict[Operation, list[Operation | None]]
) -> dict[Operation, int]:
    """How often control must have come back from a partition before each can run."""
    levels: dict[Operation, int] = {}
    predecessors = region.effect_order()
    for operation in region.operations:
        sources = [v.operation for v in operation.uses if v.operation and v.operation in levels]
        sources += predecessors.get(operation, [])
        returns = (levels[s] + (operation in left and s not in left) for s in sources)
        levels[operation] = max(returns, default=0)
    for operation in reversed(region.operations):  # what widens a tensor waits for its readers
        given = sum(value.type.nbytes for value in operation.uses if not value.is_constant)
        widens = sum(type_.nbytes for type_ in operation.types) >= given
        later = [levels[each] for each in readers[operation] if each and each not in left]
        movable = operation not in left and not operation.must_run
        if widens and movable and later and len(later) == len(readers[operation]):
            levels[operation] = min(later)
    return levels


def _partition(
    operations: list[Operation], users: dict[Value, list[Operation | None]]
) -> Partition:
    inside = set(operations)
    made = (value for operation in operations for value in operation.results)
    outputs = [value for value in made if not inside.issuperset(users[value])]
    inputs = Region((), tuple(operations), ()).captures
    return Partition(tuple(operations), inputs, tuple(outputs))
