"""Writes a graph with Arm's serializer. This is the only place in which a tensor gets a name.

A name ends in a number that is unique within its region, and then in the region's own name.
"""

import re
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np

from rushlight.errors import RushlightError, missing_extra
from rushlight.ir.types import BOOL, FLOAT32, INT8, INT16, INT32, INT64
from rushlight.tosa.graph import INT48, BasicBlock, Operator, Tensor

_TYPES = {
    BOOL: "BOOL",
    INT8: "INT8",
    INT16: "INT16",
    INT32: "INT32",
    INT48: "INT48",
    FLOAT32: "FP32",
}
_ENUMERATIONS = {"nan_mode": "NanPropagationMode", "rounding_mode": "RoundingMode"}
_REGIONS = {"COND_IF": ("then", "else"), "WHILE_LOOP": ("test", "body")}
_LARGEST_FILE_BYTES = 2**31 - 1


def serializer() -> Any:
    try:
        from tosa_tools import tosa_serializer
    except ImportError:
        raise missing_extra("Writing TOSA", "tosa") from None
    return tosa_serializer


def serialise(main: BasicBlock, stems: Mapping[Tensor, str]) -> tuple[bytes, dict[Tensor, str]]:
    """The file, and the names in its main block. `stems` says how some of those should begin."""
    if (size := constant_bytes(main)) > _LARGEST_FILE_BYTES:
        raise RushlightError(
            f"The weights take {size:,} bytes, and a TOSA file holds at most "
            f"{_LARGEST_FILE_BYTES:,}. Quantise the model, or split it."
        )
    file = _File()
    names = file.region("main", main, stems)
    for name, block in file.pending:  # which grows as regions are written
        file.writer.startRegion(name)
        file.writer.addBasicBlock(name)
        file.region(name, block, {})
    return file.writer.serialize(), names


def constant_bytes(main: BasicBlock) -> int:
    tensors = {tensor for operator in main.walk() for tensor in operator.inputs}
    return sum(t.data.nbytes for t in tensors if t.data is not None and t.dtype != INT64)


class _File:
    def __init__(self) -> None:
        self.tosa = serializer()
        self.writer = self.tosa.TosaSerializer(
            targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False
        )
        self.pending: list[tuple[str, BasicBlock]] = []
        self.numbers = count(1)

    def region(
        self, region: str, block: BasicBlock, stems: Mapping[Tensor, str]
    ) -> dict[Tensor, str]:
        written = self.writer.currRegion.currBasicBlock
        names: dict[Tensor, str] = {}

        def name(tensor: Tensor, stem: str) -> str:
            assert tensor not in names
            stem = re.sub(r"\W", "_", stems.get(tensor, stem), flags=re.ASCII)
            return names.setdefault(tensor, f"{stem}_{len(names)}_{region}")

        def declare(tensor: Tensor, stem: str) -> str:
            written.addTensor(name(tensor, stem), tensor.shape, self.type(tensor.dtype))
            return names[tensor]

        for tensor in block.inputs:
            written.addInput(declare(tensor, "input"))
        for operator in block.operators:
            for tensor in operator.inputs:
                if tensor not in names:
                    self.constant(tensor, name(tensor, "constant"))
            inputs = [names[tensor] for tensor in operator.inputs]
            outputs = [declare(tensor, operator.name.lower()) for tensor in operator.outputs]
            code = getattr(self.tosa.Op, operator.name)
            written.addOperator(code, inputs, outputs, self.attributes(operator))
        for tensor in block.outputs:
            written.addOutput(names[tensor])
        return names

    def type(self, dtype: np.dtype[Any]) -> Any:
        return getattr(self.tosa.DType, _TYPES[dtype])

    def constant(self, tensor: Tensor, name: str) -> None:
        """The reference model would accept too little data, or data of another type."""
        data = tensor.data
        assert data is not None and (data.dtype, data.shape) == (tensor.dtype, tensor.shape)
        dtype = self.tosa.DType.SHAPE if data.dtype == INT64 else self.type(data.dtype)
        data = data.view(INT64) if data.dtype == INT48 else data
        self.writer.addConst(data.shape, dtype, np.ascontiguousarray(data), name)

    def attributes(self, operator: Operator) -> Any:
        values = [self.attribute(key, value) for key, value in operator.attributes.items()]
        if operator.blocks:
            number = next(self.numbers)
            values = [f"{role}{number}" for role in _REGIONS[operator.name]]
            self.pending += zip(values, operator.blocks, strict=True)
        attributes = self.tosa.TosaSerializerAttribute()
        attributes.setAttribute(getattr(self.tosa.Op, operator.name), *values)
        return attributes

    def attribute(self, key: str, value: Any) -> Any:
        if key in _ENUMERATIONS:
            return getattr(getattr(self.tosa, _ENUMERATIONS[key]), value)
        if isinstance(value, np.generic):
            return list(value.tobytes())
        return self.type(value) if isinstance(value, np.dtype) else value
