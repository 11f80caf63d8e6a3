"""TensorFlow Lite's builtin operators: those of TFLite Micro, and a few of their neighbours."""

from rushlight.importers.tflite import (  # noqa: F401  Each adds its rules.
    control_flow,
    elementwise,
    indexing,
    layers,
    movement,
    recurrent,
    resampling,
    windows,
)
from rushlight.importers.tflite.reading import read
from rushlight.importers.tflite.table import RULES

__all__ = ["RULES", "read"]
