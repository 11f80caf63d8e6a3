"""Groups a region's operations into the fewest partitions that do not form a cycle."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rushlight.ir import kinds
from rushlight.ir.program import Operation, Region, Value
from rushlight.ir.rewrite import Users
from rushlight.ir.traits import Trait, has_trait

Reasons = dict[Operation, str]
"""Each operation that stays in C, with the reason."""
_ONLY_A_VIEW = "it is only a view, which costs nothing in C"


@dataclass(frozen=True, eq=False)
class Partition:
    operations: tuple[Operation, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


def group(region: Region, kept_in_c: Reasons) -> list[Operation | Partition]:
    """The partitions and the operations in C, in an order in which they can run.

    Adds to `kept_in_c` the operations that are not worth a partition.
    """
    users: Users = defaultdict(list)
    for operation in region.operations:
        for value in operation.uses:
            users[value].append(operation)
    for value in region.results:
        users[value].append(None)
    readers = {op: [user for v in op.results for user in users[v]] for op in region.operations}
    _keep_checks_and_views_in_c(region, kept_in_c, readers)

    stages: dict[tuple[int, bool], list[Operation]] = defaultdict(list)
    levels = _levels(region, kept_in_c, readers)
    for operation in region.operations:
        stages[levels[operation], operation not in kept_in_c].append(operation)
    made: list[Operation | Partition] = []
    for (_, delegated), operations in sorted(stages.items()):
        if delegated and all(has_trait(each.kind, Trait.VIEW) for each in operations):
            kept_in_c.update(dict.fromkeys(operations, _ONLY_A_VIEW))
        made += operations if operations[0] in kept_in_c else [_partition(operations, users)]
    return made


def _keep_checks_and_views_in_c(
    region: Region, kept_in_c: Reasons, readers: dict[Operation, list[Operation | None]]
) -> None:
    """Adds to `kept_in_c` the operations that only feed checks, and the views that only C reads."""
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
            kept_in_c.setdefault(operation, "only a check reads it")
        elif has_trait(operation.kind, Trait.VIEW) and all(
            each in kept_in_c for each in readers[operation]
        ):
            kept_in_c.setdefault(operation, _ONLY_A_VIEW)


def _levels(
    region: Region, kept_in_c: Reasons, readers: dict[Operation, list[Operation | None]]
) -> dict[Operation, int]:
    """For each operation, how many partitions must have returned to C before it can run."""
    levels: dict[Operation, int] = {}
    predecessors = region.effect_order()
    for operation in region.operations:
        sources = [v.operation for v in operation.uses if v.operation and v.operation in levels]
        sources += predecessors.get(operation, [])
        returns = (levels[s] + (operation in kept_in_c and s not in kept_in_c) for s in sources)
        levels[operation] = max(returns, default=0)
    for operation in reversed(region.operations):  # widen late, so that less crosses to C
        given = sum(value.type.nbytes for value in operation.uses if not value.is_constant)
        widens = sum(type_.nbytes for type_ in operation.types) >= given
        later = [levels[each] for each in readers[operation] if each and each not in kept_in_c]
        movable = operation not in kept_in_c and not operation.must_run
        if widens and movable and later and len(later) == len(readers[operation]):
            levels[operation] = min(later)
    return levels


def _partition(operations: list[Operation], users: Users) -> Partition:
    inside = set(operations)
    made = (value for operation in operations for value in operation.results)
    outputs = [value for value in made if not inside.issuperset(users[value])]
    inputs = Region((), tuple(operations), ()).captures
    return Partition(tuple(operations), inputs, tuple(outputs))
