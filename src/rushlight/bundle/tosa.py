"""What a manifest and a report say about TOSA files, partitions and NPUs."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rushlight.errors import Origin
from rushlight.ir import kinds
from rushlight.ir.kinds import Fault
from rushlight.ir.types import Shape, TensorType, round_up

TARGET = "tosa"
INITIAL_STATE = "initial_state.bin"
"""The whole state of a model for that target, laid out as the manifest's `states` say."""

CACHE_LINE = 32
"""In bytes, of the cores that an Ethos-U is paired with."""

Role = Literal["input", "state", "output", "status"]


@dataclass(frozen=True)
class PartitionCall(kinds.Call):
    """Stands in the IR for a partition. In C it is a call of the context's `delegate` hook."""

    partition: int
    """The number of the TOSA file to run."""


@dataclass(frozen=True)
class TosaPort:
    """An input or output of a file. An output for an `input` or `state` is its next value."""

    name: str
    dtype: str
    shape: Shape
    role: Role
    number: int
    """Its place among the signature's inputs or outputs, or among the manifest's states."""

    @property
    def type(self) -> TensorType:
        return TensorType(np.dtype(self.dtype), self.shape)


@dataclass(frozen=True)
class Check:
    """One check in a TOSA file, whose failure the file's status output reports."""

    origin: Origin
    fault: Fault
    message: str


@dataclass(frozen=True)
class TosaFile:
    """The TOSA file of one method, or of one delegated partition."""

    path: str
    inputs: tuple[TosaPort, ...]
    outputs: tuple[TosaPort, ...]
    checks: tuple[Check, ...] = ()
    """A status of `n` says that the `n`th of these failed, and zero that none did."""
    profiles: tuple[str, ...] = ()
    extensions: tuple[str, ...] = ()
    """What a device must implement, by the specification's names, as in `EXT-CONTROLFLOW`."""
    beyond_level_8k: tuple[str, ...] = ()
    """Each limit of that level that the file passes."""


@dataclass(frozen=True)
class GraphUse:
    """What one file holds, and where it is called."""

    path: str
    method: str
    regions: tuple[str, ...]
    """The regions in C around the call, outermost first: `then`, `else`, `test` or `body`."""
    operators: tuple[tuple[str, int], ...]
    """How often each TOSA operator occurs."""
    needs: tuple[str, ...] = ()
    """Its profiles, its extensions and its level."""

    @property
    def row(self) -> tuple[str, ...]:
        listed = ", ".join(f"{count} {name}" for name, count in self.operators)
        return self.path, "/".join([self.method, *self.regions]), ", ".join(self.needs), listed


@dataclass(frozen=True)
class LeftInC:
    """An operator that was not delegated."""

    method: str
    origin: Origin
    reason: str


@dataclass(frozen=True)
class Placement:
    """Where a command stream expects one port, in bytes from the base address of a region."""

    name: str
    role: Role
    number: int
    region: int
    offset: int
    bytes: int


@dataclass(frozen=True)
class Memory:
    """One memory region that the NPU is given a base address for."""

    purpose: Literal["weights", "scratch", "fast scratch"]
    region: int
    bytes: int


@dataclass(frozen=True)
class CommandStream:
    """Vela's output for one TOSA file: NPU commands, their memories, and estimates of cost."""

    source: str
    accelerator: str
    commands_file: str
    weights_file: str
    memories: tuple[Memory, ...]
    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    sram_bytes: int
    cycles: int
    limits: tuple[str, ...]
    """What the estimates of SRAM and cycles assume and leave out."""

    @property
    def region_bytes(self) -> list[int]:
        """By the number of the region: weights, scratch and fast scratch."""
        sizes = {memory.region: memory.bytes for memory in self.memories}
        return [sizes.get(region, 0) for region in range(3)]

    @property
    def working_bytes(self) -> int:
        """Both kinds of scratch, each in whole cache lines, and room to align the first."""
        return sum(round_up(size, CACHE_LINE) for size in self.region_bytes[1:]) + CACHE_LINE

    @property
    def row(self) -> tuple[str, ...]:
        return self.commands_file, self.accelerator, f"{self.sram_bytes:,}", f"{self.cycles:,}"
