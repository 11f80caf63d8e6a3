"""Makes an `ExportedProgram` from an .onnx or .tflite file."""

from rushlight.importers.loading import import_model, is_model_file, way_to_convert

__all__ = ["import_model", "is_model_file", "way_to_convert"]
