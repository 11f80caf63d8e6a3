"""From a module or a file to a functional `ExportedProgram`, with all its state found."""

from rushlight.capture.sources import Methods, Source, capture, capture_methods

__all__ = ["Methods", "Source", "capture", "capture_methods"]
