"""Parses a .tflite file with the schema's own accessors, and checks each record that it reads."""

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from rushlight.importers.graph import DEEPEST_NESTING, MOST_NODES, BadFile, Names, check_size
from rushlight.importers.tflite.scales import Scale
from rushlight.ir.types import INT8, UINT8, Array, DType, Shape

_SCHEMA_VERSION = 3
_MOST_AXES = 16
_LONGEST_NAME = 1000
_OPERANDS_IN_A_NODE = 32
"""An operator with more counts as several nodes."""
_DAMAGED = "is truncated or damaged: it points to data that it does not hold."


def _names_in(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


_OPERATORS, _TYPE_NAMES = _names_in(schema.BuiltinOperator), _names_in(schema.TensorType)
_TYPES: dict[str, DType] = {
    name.upper(): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32")
} | {"INT4": INT8}


@dataclass(frozen=True, eq=False)
class TensorRecord:
    name: str
    dtype: DType = UINT8
    shape: Shape = ()
    open_axes: tuple[int, ...] = ()
    """Those that the file's `shape_signature` lets take another length."""
    data: Array | None = None
    scale: Scale | None = None
    is_variable: bool = False
    is_resource: bool = False
    """Whether it is the handle of a resource variable, and holds no numbers."""
    problem: str = ""
    """Why it cannot be imported. That is said only once the operators are known to be supported."""


@dataclass(frozen=True, eq=False)
class OperatorRecord:
    kind: str
    name: str
    inputs: tuple[TensorRecord | None, ...]
    outputs: tuple[TensorRecord, ...]
    options: Mapping[str, Any]
    """Those that differ from the schema's defaults, by their names in the schema."""
    subgraphs: tuple["SubgraphRecord", ...]
    """The ones that it calls, in the order of its options."""


@dataclass(frozen=True, eq=False)
class SubgraphRecord:
    inputs: tuple[TensorRecord, ...]
    outputs: tuple[TensorRecord, ...]
    operators: tuple[OperatorRecord, ...]
    size: int
    """How many nodes it has, if each call of a subgraph is replaced by that subgraph."""
    height: int
    """How deeply those calls nest."""

    def walk(self) -> Iterator[OperatorRecord]:
        for operator in self.operators:
            yield operator
            for inner in operator.subgraphs:
                yield from inner.walk()


def parse(content: bytes, names: Names) -> SubgraphRecord:
    """The main subgraph. Whatever it does not reach is not read."""
    if content[4:8] != b"TFL3":
        raise BadFile("is not a TensorFlow Lite model: it lacks the identifier TFL3.")
    try:
        return _Parser(content, names).subgraph(0, 0)
    except (struct.error, AttributeError, IndexError, OverflowError, TypeError, ValueError):
        raise BadFile(_DAMAGED) from None


def _check_index(index: int, count: int, what: str) -> None:
    if not 0 <= index < count:
        raise BadFile(f"is inconsistent: it refers to {what} {index}, and has {count} of those.")


def _check_limits(size: int, depth: int) -> None:
    if size > MOST_NODES:
        raise BadFile(f"is beyond the limit of {MOST_NODES:,} nodes.")
    if depth > DEEPEST_NESTING:
        raise BadFile(f"is nested beyond the limit of {DEEPEST_NESTING} levels.")


class _Parser:
    def __init__(self, content: bytes, names: Names) -> None:
        self.content, self.names = content, names
        self.model = schema.Model.GetRootAs(content, 0)
        self.budget = 8 * len(content) + (1 << 16)
        """The bytes left to read. Records may overlap, so a small file can stand for any amount."""
        self.subgraphs: dict[int, SubgraphRecord] = {}
        self.tensors: dict[tuple[int, int], TensorRecord] = {}
        self.buffers: dict[tuple[int, str], Array] = {}
        self.variables: dict[tuple[str, str], str] = {}
        if (version := self.model.Version()) != _SCHEMA_VERSION:
            raise BadFile(f"has version {version} of the schema, and only 3 is supported.")

    def spend(self, count: int) -> None:
        self.budget -= count
        if self.budget < 0:
            raise BadFile("is damaged: its records overlap.")

    def vector(self, found: Any) -> Array:
        """An accessor gives a view of the file, or 0 if the field is absent."""
        array = found if isinstance(found, np.ndarray) else np.zeros(0, np.int32)
        self.spend(array.nbytes)
        return array

    def text(self, found: bytes | None) -> str:
        self.spend(len(found or b""))
        return (found or b"")[:_LONGEST_NAME].decode(errors="replace")

    # ---- Subgraphs and operators ----

    def subgraph(self, number: int, depth: int) -> SubgraphRecord:
        _check_limits(0, depth)
        _check_index(number, self.model.SubgraphsLength(), "subgraph")
        if number in self.subgraphs:
            return self.subgraphs[number]
        table = self.model.Subgraphs(number)
        inputs = self.required(number, table, table.InputsAsNumpy())
        outputs = self.required(number, table, table.OutputsAsNumpy())
        _check_limits(table.OperatorsLength(), depth)
        operators, size, height = [], 0, 0
        for place in range(table.OperatorsLength()):
            operators.append(new := self.operator(number, table, place, depth))
            size += 1 + len((*new.inputs, *new.outputs)) // _OPERANDS_IN_A_NODE
            size += sum(inner.size for inner in new.subgraphs)
            height = max([height, *(inner.height + 1 for inner in new.subgraphs)])
            _check_limits(size, depth + height)
        self.subgraphs[number] = SubgraphRecord(inputs, outputs, tuple(operators), size, height)
        return self.subgraphs[number]

    def required(self, number: int, subgraph: Any, indices: Any) -> tuple[TensorRecord, ...]:
        return tuple(self.tensor(number, subgraph, n) for n in self.vector(indices).tolist())

    def operator(self, number: int, subgraph: Any, place: int, depth: int) -> OperatorRecord:
        table = subgraph.Operators(place)
        kind, indices = self.kind(table.OpcodeIndex()), self.vector(table.InputsAsNumpy()).tolist()
        inputs = tuple(None if n == -1 else self.tensor(number, subgraph, n) for n in indices)
        outputs = self.required(number, subgraph, table.OutputsAsNumpy())
        given = schema.BuiltinOptionsCreator(table.BuiltinOptionsType(), table.BuiltinOptions())
        fields = vars(given) if given else {}
        called = [fields.pop(key) for key in list(fields) if key.endswith("SubgraphIndex")]
        options = self.options(fields, vars(type(given)()) if given else {})
        if kind == "VAR_HANDLE":
            options = {"variable": self.variable(options)}
        name = outputs[0].name if outputs else f"{kind}_{place}"
        subgraphs = tuple(self.subgraph(each, depth + 1) for each in called)
        return OperatorRecord(kind, name, inputs, outputs, options, subgraphs)

    def kind(self, index: int) -> str:
        _check_index(index, self.model.OperatorCodesLength(), "operator code")
        code = self.model.OperatorCodes(index)
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        if number == schema.BuiltinOperator.CUSTOM:
            return f"custom:{self.text(code.CustomCode())}"
        return _OPERATORS.get(number, f"builtin:{number}")

    def options(self, fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for key, value in fields.items():
            if isinstance(value, np.ndarray):
                value = tuple(self.vector(value).tolist())
            elif isinstance(value, bytes):
                value = self.text(value)
            if value != defaults[key]:
                found[re.sub("(?=[A-Z])", "_", key).lower()] = value
        return found

    def variable(self, options: Mapping[str, Any]) -> str:
        """Handles with the same container and shared name stand for one variable."""
        key = options.get("container", ""), options.get("shared_name", "")
        if key not in self.variables:
            self.variables[key] = self.names.claim("/".join(filter(None, key)) or "variable")
        return self.variables[key]

    # ---- Tensors ----

    def tensor(self, number: int, subgraph: Any, index: int) -> TensorRecord:
        if (number, index) not in self.tensors:
            _check_index(index, subgraph.TensorsLength(), "tensor")
            self.tensors[number, index] = self.new_tensor(subgraph.Tensors(index), index)
        return self.tensors[number, index]

    def new_tensor(self, table: Any, index: int) -> TensorRecord:
        stem = self.text(table.Name()) or f"tensor_{index}"
        type_name = _TYPE_NAMES.get(table.Type(), str(table.Type()))
        if type_name == "RESOURCE":
            return TensorRecord(stem, is_resource=True)
        name, quantization = self.names.claim(stem), table.Quantization()
        problems = {
            f"has the type {type_name}, which rushlight lacks": type_name not in _TYPES,
            "is sparse": table.Sparsity(),
            "is kept in another file": table.ExternalBuffer(),
            "is quantised in blocks or by a custom scheme": quantization
            and quantization.DetailsType(),
        }
        if problem := next((text for text, applies in problems.items() if applies), ""):
            return TensorRecord(name, problem=problem)
        record = TensorRecord(name, _TYPES[type_name], *self.shape(table, name))
        return replace(
            record,
            data=self.data(table.Buffer(), record, type_name),
            scale=self.scale(quantization, record),
            is_variable=bool(table.IsVariable()),
        )

    def shape(self, table: Any, name: str) -> tuple[Shape, tuple[int, ...]]:
        """The shape, and its open axes."""
        lengths, signature = map(self.vector, (table.ShapeAsNumpy(), table.ShapeSignatureAsNumpy()))
        if len(lengths) > _MOST_AXES:
            raise BadFile(f"is beyond the limit of {_MOST_AXES} axes in `{name}`.")
        shape = tuple(lengths.tolist())
        check_size(shape, f"`{name}`")
        fits = len(signature) == len(shape)
        return shape, tuple(np.flatnonzero(signature == -1).tolist()) if fits else ()

    def data(self, index: int, tensor: TensorRecord, type_name: str) -> Array | None:
        if (index, type_name) not in self.buffers:
            self.buffers[index, type_name] = self.elements(index, type_name)
        elements, count = self.buffers[index, type_name], prod(tensor.shape)
        if not len(elements):
            return None
        if len(elements) != count + (count % 2 if type_name == "INT4" else 0):
            raise BadFile(
                f"is inconsistent: `{tensor.name}` has the shape {list(tensor.shape)}, and data "
                f"for {len(elements):,} elements."
            )
        return elements[:count].reshape(tensor.shape)

    def elements(self, index: int, type_name: str) -> Array:
        """A copy, which is aligned and may be written, as PyTorch wants."""
        raw = self.vector(self.bytes_of(index) if index else None).astype(UINT8, copy=False)
        if type_name == "INT4":  # two to a byte, the first in its lower half
            return np.asarray(np.stack([raw << 4, raw], 1).view(INT8).reshape(-1) >> 4)
        if len(raw) % _TYPES[type_name].itemsize:
            raise BadFile(f"is inconsistent: buffer {index} ends within a number.")
        return np.asarray(raw != 0) if type_name == "BOOL" else raw.copy().view(_TYPES[type_name])

    def bytes_of(self, index: int) -> Any:
        _check_index(index, self.model.BuffersLength(), "buffer")
        buffer = self.model.Buffers(index)
        if buffer.Offset() > 1:  # the data follows the flatbuffer
            return np.frombuffer(self.content, UINT8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy()

    def scale(self, table: Any, tensor: TensorRecord) -> Scale | None:
        if table is None or tensor.dtype.kind not in "iu":
            return None
        steps, zero_points = map(self.vector, (table.ScaleAsNumpy(), table.ZeroPointAsNumpy()))
        if not steps.any():
            return None
        zero_points = zero_points if len(zero_points) else np.zeros(1, np.int64)
        # Early converters gave a bias the axis of its weights.
        axis = table.QuantizedDimension() if len(tensor.shape) > 1 else 0
        counts: Sequence[int] = (1, *(tensor.shape[axis:][:1] if axis >= 0 else ()))
        limits = np.iinfo(tensor.dtype)
        if len(steps) not in counts or len(zero_points) not in (1, len(steps)):
            raise BadFile(f"is inconsistent: the scales of `{tensor.name}` do not fit its shape.")
        is_positive = np.isfinite(steps).all() and steps.min() >= 0
        if not is_positive or zero_points.min() < limits.min or zero_points.max() > limits.max:
            raise BadFile(
                f"is inconsistent: `{tensor.name}` has an impossible scale or zero point."
            )
        return Scale(tensor.dtype, steps.astype(np.float64), zero_points.copy(), axis)
