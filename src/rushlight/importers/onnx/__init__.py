"""ONNX's default domain, and the quantised operators that ONNX Runtime's tools add to it."""

from rushlight.importers.onnx import (  # noqa: F401  Each adds its rules.
    control_flow,
    elementwise,
    indexing,
    layers,
    movement,
    quantized,
    recurrent,
    reductions,
    resampling,
    windows,
)
from rushlight.importers.onnx.reading import read
from rushlight.importers.onnx.table import RULES

__all__ = ["RULES", "read"]
