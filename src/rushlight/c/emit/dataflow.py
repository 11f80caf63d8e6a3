"""Which steps of a method read from which, for the report's picture of the model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from rushlight.bundle.report import Edge, Node
from rushlight.c.emit.public_functions import PublicFunction
from rushlight.c.memory.planning import Place, Plan
from rushlight.c.schedule.steps import Kernel, Moves, leaves, reads_of
from rushlight.ir.program import Value


def edges_of(
    method: PublicFunction, plan: Plan, numbers: Mapping[Kernel, int], states: Mapping[Place, str]
) -> Iterator[Edge]:
    """`numbers` has each kernel's place in the report, and `states` the name of each buffer."""
    ends: dict[Place, Node] = {place: ("state", name) for place, name in states.items()}
    for argument in method.arguments:
        ends[argument.place] = ("input" if argument.is_input else "output", argument.port.name)
    named = {value: ends[place] for value, place in method.provided.items() if place in ends}
    sources = defaultdict[Value, list[Node]](list, {v: [end] for v, end in named.items()})

    pairs: list[tuple[Node, Node]] = []
    for leaf in leaves(plan.steps):
        if isinstance(leaf, Kernel) and leaf.writes:  # a check passes nothing on
            step: Node = ("step", numbers[leaf])
            pairs += ((source, step) for value in reads_of(leaf) for source in sources[value])
            sources |= {value: [step] for value in leaf.writes}
        elif isinstance(leaf, Moves):
            for to, given in [(move.destination, sources[move.source]) for move in leaf.moves]:
                if to in named:
                    pairs += ((source, named[to]) for source in given)
                else:  # both arms of a branch assign to its results
                    sources[to] = [*dict.fromkeys(sources[to] + given)]
    return (Edge(method.torch_name, a, b) for a, b in dict.fromkeys(pairs) if a != b)
