"""Everything that is needed to run a compiled model, beside its files."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from enum import IntEnum
from pathlib import PurePath
from typing import Any, Protocol

import msgspec
import numpy as np

from rushlight.bundle.report import Report
from rushlight.bundle.tosa import TosaFile
from rushlight.errors import Origin
from rushlight.ir.interface import Signature
from rushlight.ir.kinds import Fault
from rushlight.ir.state_format import StateFormat
from rushlight.ir.types import Array, Shape, TensorType

FORMAT_VERSION = 1


class Status(IntEnum):
    """What a call returns. The C header has each of these under the model's prefix."""

    OK = 0
    ERROR_INDEX = 1
    ERROR_DIVISION = 2
    ERROR_ASSERTION = 3
    ERROR_KERNEL = 4
    ERROR_NEEDS_RESET = 5
    ERROR_WEIGHTS_MISSING = 6
    ERROR_WEIGHTS_TRUNCATED = 7
    ERROR_WEIGHTS_OVERFLOW = 8
    ERROR_WEIGHTS_MISALIGNED = 9
    ERROR_WEIGHTS_MISMATCH = 10
    ERROR_WEIGHTS_READ = 11
    ERROR_DELEGATE_MISSING = 12
    ERROR_SIZE = 13

    @staticmethod
    def of(fault: Fault) -> "Status":
        return Status[f"ERROR_{fault.upper()}"]

    @property
    def has_site(self) -> bool:
        """Whether the call leaves the number of a `Site` at the start of its scratch."""
        return self <= Status.ERROR_NEEDS_RESET or self is Status.ERROR_SIZE


STATUS_MEANINGS = {
    Status.OK: "success",
    Status.ERROR_INDEX: "an index is out of range",
    Status.ERROR_DIVISION: "an integer was divided by zero",
    Status.ERROR_ASSERTION: "a check in the model failed",
    Status.ERROR_KERNEL: "a function that you supplied failed",
    Status.ERROR_NEEDS_RESET: "the call failed after it had begun to write, so reset the state",
    Status.ERROR_WEIGHTS_MISSING: "the context gives no weights, or too small a window",
    Status.ERROR_WEIGHTS_TRUNCATED: "the weights are shorter than this model's",
    Status.ERROR_WEIGHTS_OVERFLOW: "the weights would end beyond the last address",
    Status.ERROR_WEIGHTS_MISALIGNED: "the weights or their window are not aligned",
    Status.ERROR_WEIGHTS_MISMATCH: "the weights belong to another model or format",
    Status.ERROR_WEIGHTS_READ: "the reader of the weights failed",
    Status.ERROR_DELEGATE_MISSING: "the context gives no hook for the TOSA partitions",
    Status.ERROR_SIZE: "a size is out of range",
}


@dataclass(frozen=True)
class Site:
    """A place in the model at which a call can fail, such as an index that is checked."""

    origin: Origin
    message: str


@dataclass(frozen=True)
class StoredState:
    """One tensor within the model's state, which is plain bytes."""

    format: StateFormat
    dtype: str
    shape: Shape
    offset: int

    def view(self, state: Array) -> Array:
        size = TensorType(np.dtype(self.dtype), self.shape).nbytes
        return state[self.offset : self.offset + size].view(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Library:
    """A shared library in a saved folder, which `load` takes in place of building one."""

    path: str
    platform: str
    """`sys.platform` and `platform.machine()`, joined by a hyphen."""
    target: str
    flags: tuple[str, ...]
    """Those of the target, which say what the processor must have."""
    harness_version: int


@dataclass(frozen=True)
class Manifest:
    """Describes a compiled model: its methods, its state, its costs and how to build it."""

    name: str
    target: str
    signatures: tuple[Signature, ...]
    states: tuple[StoredState, ...]
    sites: tuple[Site, ...]
    report: Report
    functions: tuple[str, ...] = ()
    """The C name of each method."""
    sources: tuple[str, ...] = ()
    """The files to compile."""
    include_dirs: tuple[str, ...] = ()
    weights_file: str | None = None
    """The blob that the caller must provide, if the weights are external."""
    weight_dtype: str = "float32"
    quantized: bool = False
    tosa_files: tuple[TosaFile, ...] = ()
    """The file of each method on the target tosa, or of each partition with a delegate."""
    threads: int = 1
    """The most that one call may use."""
    extension: str | None = None
    """An instruction set beyond `target`, for which the code has a second set of kernels."""
    integer_arithmetic: int = 0
    """The version of the rules by which its quantised layers round, if `verify` can follow them."""
    import_options: str | None = None
    """What `import_model` was given, as JSON, if the model came from it."""
    libraries: tuple[Library, ...] = ()
    """With the fastest for each platform first."""

    def __post_init__(self) -> None:
        """The report takes its inputs and outputs from the signatures, which every folder has."""
        sizes = (
            [
                sum(p.type.nbytes for p in ports)
                for ports in (each.tensor_inputs, each.tensor_outputs)
            ]
            for each in self.signatures
        )
        inputs, outputs = max(sizes, key=sum, default=(0, 0))
        report = replace(self.report, input_bytes=inputs, output_bytes=outputs)
        object.__setattr__(self, "report", report)

    @property
    def pool_file(self) -> str | None:
        """The source of the optional pool of threads."""
        return f"{self.name}_threads.c" if self.threads > 1 else None

    def to_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=_portable)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Manifest":
        """Raises `msgspec.ValidationError` if the fields do not match the annotations."""
        return msgspec.convert(fields, Manifest)


def _portable(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """One dataclass's fields, without Python functions and the folders of the model's source."""
    fields = {name: value for name, value in pairs if not callable(value)}
    return fields | {"file": PurePath(fields["file"]).name} if "file" in fields else fields


class LargeFile(Protocol):
    """Contents that are never all in memory as one piece."""

    @property
    def digest(self) -> str: ...

    def chunks(self) -> Iterable[bytes | memoryview]: ...


Contents = bytes | LargeFile


@dataclass(frozen=True)
class Bundle:
    """A compiled model as data: what a back end returns, and what a saved folder holds."""

    manifest: Manifest
    files: Mapping[str, Contents]
    """The keys are relative paths with forward slashes."""
