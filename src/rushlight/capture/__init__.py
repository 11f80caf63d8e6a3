"""From a module or a file to a functional `ExportedProgram`, with all its state found."""

from rushlight.capture.sources import Source, capture

__all__ = ["Source", "capture"]
