"""Branches, loops and variables."""

from collections.abc import Sequence

from rushlight.importers import regions
from rushlight.importers.graph import BadFile
from rushlight.importers.interpreter import Subgraph
from rushlight.importers.tflite.table import rule
from rushlight.importers.values import Refused, Tensor, Value, is_constant, number

Tensors = list[Tensor]
_MOST_UNROLLED = 10_000
"""Of nodes, in all the trips of one loop."""


@rule("IF", folds=False)
def _if(condition: Tensor, *inputs: Tensor, then: Subgraph, otherwise: Subgraph) -> Sequence[Value]:
    return regions.branch(condition, (then, otherwise), inputs)


@rule("WHILE", folds=False)
def _while(*starts: Tensor, test: Subgraph, body: Subgraph) -> Sequence[Value]:
    """It stays a loop unless its body needs the counter at compile time.

    That is so where the converter writes a row of a sequence as two slices and a concatenation.
    """
    count, depth = len(test.captures), len(body.interpreter.running)

    def ask(carries: Tensors, held: Tensors) -> Sequence[Value]:
        return test(*carries, captures=held[:count])

    def step(carries: Tensors, held: Tensors) -> Sequence[Value]:
        return body(*carries, captures=held[count:])

    try:
        return regions.loop(ask, step, starts, [*test.captures, *body.captures])
    except BadFile as problem:
        del body.interpreter.running[depth:]
        if isinstance(problem.__cause__, Refused) and (last := _unrolled(starts, test, body)):
            return last
        raise


def _unrolled(carries: Sequence[Value], test: Subgraph, body: Subgraph) -> Sequence[Value] | None:
    """None if the trips depend on data or are too many, or if the loop holds another."""
    nodes = [node for part in (test, body) for graph in part.graph.walk() for node in graph.nodes]
    if any(node.operator == "WHILE" for node in nodes):
        return None
    for _ in range(_MOST_UNROLLED // len(nodes)):
        if not is_constant(goes_on := test(*carries)[0]):
            return None
        if not number(goes_on, "its condition"):
            return carries
        carries = body(*carries)
    return None


@rule("READ_VARIABLE", "ASSIGN_VARIABLE", folds=False)
def _copy(value: Tensor) -> Tensor:
    return value


@rule("CALL_ONCE", "VAR_HANDLE")
def _nothing() -> Tensors:
    """The reader does all that these do."""
    return []
