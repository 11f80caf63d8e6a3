"""How far the scalar loads and stores of a loop move from one trip to the next."""

from collections.abc import Iterator, Sequence

from rushlight.c.index.expression import Index, Load, Node, walk
from rushlight.c.kernels.loop_ir import Address, For, IfThenElse, Let, Statement, Store


def word_strides(loop: For) -> set[int]:
    """In elements, for the accesses of four bytes that move by a fixed amount."""
    slopes: dict[object, int] = {loop.variable: loop.step}

    def slope(of: Index | Load) -> int:
        if isinstance(of, Load):
            return slopes.get(of.source, 0) + slope(of.position)
        return sum(factor * slopes.get(atom, 0) for atom, factor in of.terms)

    found = set()
    for statement in _flattened(loop.body):
        moved = statement.value.of if isinstance(statement.value, Address) else statement.value
        if isinstance(statement, Let) and isinstance(statement.value, Index | Address):
            slopes[statement.name] = slope(moved) if isinstance(moved, Index | Load) else 0
            continue
        parts = statement.value, statement.destination if isinstance(statement, Store) else None
        nodes = walk(*(part for part in parts if isinstance(part, Node)))
        found |= {abs(slope(n)) for n in nodes if isinstance(n, Load) and n.dtype.itemsize == 4}
    return found


def _flattened(statements: Sequence[Statement]) -> Iterator[Let | Store]:
    for statement in statements:
        match statement:
            case For():
                yield from _flattened(statement.body)
            case IfThenElse(_, then, otherwise):
                yield from _flattened([*then, *otherwise])
            case Let() | Store():
                yield statement
