"""Inlines each loop that makes one trip, and drops the constants that nothing reads.

    for i < 1:
        t0 = x[0]       ->      t1 = y[0]
        t1 = y[0]               out[0] = t1
        out[0] = t1

Generators may thus bind a value before they know whether they need it, and C gives no warning.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rushlight.c.index.expression import Node, Variable, walk
from rushlight.c.kernels.loop_ir import (
    Address,
    Argument,
    For,
    IfThenElse,
    Intrinsic,
    Let,
    Local,
    Statement,
    Store,
)


def eliminate_dead_code(statements: Sequence[Statement]) -> list[Statement]:
    return _block(statements)[0]


def _block(statements: Sequence[Statement]) -> tuple[list[Statement], set[Node]]:
    """Returns the statements that stay, and the names that they read from outside the block."""
    kept: list[Statement] = []
    live: set[Node] = set()
    for statement in reversed(list(_without_single_trips(statements))):
        match statement:
            case Let(name, value, mutable):
                if not mutable and name not in live:
                    continue
                live.discard(name)
                live.update(_names_in(value))
            case Store(destination, value):
                live.update(_names_in(destination, value))
            case For(variable, start, stop):
                body, read = _block(statement.body)
                statement = replace(statement, body=body)
                live.update(read - {variable}, _names_in(start, stop))
            case IfThenElse(conditions):
                then, read_by_then = _block(statement.then)
                otherwise, read_by_otherwise = _block(statement.otherwise)
                statement = IfThenElse(conditions, then, otherwise)
                live.update(read_by_then, read_by_otherwise, _names_in(*conditions))
            case Intrinsic():
                live.update(_names_in(statement))
        kept.append(statement)
    return kept[::-1], live


def _without_single_trips(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        if isinstance(statement, For) and statement.trips == 1:
            yield Let(statement.variable, statement.start)
            yield from _without_single_trips(statement.body)
        else:
            yield statement


def _names_in(*arguments: Argument) -> Iterator[Node]:
    for argument in arguments:
        match argument:
            case Intrinsic():
                yield from _names_in(*argument.arguments)
            case Address(element):
                yield from _names_in(element)
            case Node():
                yield from (node for node in walk(argument) if isinstance(node, Local | Variable))
