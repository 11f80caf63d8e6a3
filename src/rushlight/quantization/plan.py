"""The choices that make one quantised program of a float model. The program keeps a record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

_RECORD = "rushlight.quantize"


@dataclass(frozen=True)
class Plan:
    """What stays float and what is int16. Everything else is int8 where it can be."""

    int8_io: bool = False
    integer_only: bool = False
    kept: Mapping[Node, str] = field(default_factory=dict)
    """The operators that stay float, each with the reason."""
    wide: frozenset[Node] = frozenset()
    """The tensors that are int16."""
    whole: tuple[str, ...] = ()
    """The names of the recurrent layers that stay float, and so are not spelt out."""

    @property
    def has_ports(self) -> bool:
        """Whether the inputs and outputs are codes."""
        return self.int8_io or self.integer_only

    def keeping(self, nodes: Iterable[Node], reason: str) -> "Plan":
        return replace(self, kept={**dict.fromkeys(nodes, reason), **self.kept})

    def widening(self, nodes: Iterable[Node]) -> "Plan":
        return replace(self, wide=self.wide.union(nodes))


def as_record(plan: Plan, places: Mapping[str, Node]) -> dict[str, Any]:
    return {
        "int8_io": plan.int8_io,
        "integer_only": plan.integer_only,
        "kept": {place: plan.kept[node] for place, node in places.items() if node in plan.kept},
        "wide": [place for place, node in places.items() if node in plan.wide],
        "whole": list(plan.whole),
    }


def write_record(program: ExportedProgram, plan: Plan, places: Mapping[str, Node]) -> None:
    """Stores the plan as plain data under `custom`, which a saved program keeps."""
    meta = program.graph_module.meta
    meta["custom"] = {**meta.get("custom", {}), _RECORD: as_record(plan, places)}


def record_of(program: ExportedProgram) -> dict[str, Any]:
    """The stored plan, which is empty for a program from another quantizer."""
    return dict(program.graph_module.meta.get("custom", {}).get(_RECORD, {}))


def recorded_plan(record: Mapping[str, Any], places: Mapping[str, Node]) -> Plan:
    kept = {places[at]: why for at, why in record.get("kept", {}).items() if at in places}
    wide = frozenset(places[at] for at in record.get("wide", ()) if at in places)
    whole = tuple(record.get("whole", ()))
    return Plan(bool(record.get("int8_io")), bool(record.get("integer_only")), kept, wide, whole)
