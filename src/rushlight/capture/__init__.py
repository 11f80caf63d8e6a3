"""From a module or a file to a functional `ExportedProgram`, with all its state found."""

from rushlight.capture.sources import Methods, Source, capture, capture_methods, open_program

__all__ = ["Methods", "Source", "capture", "capture_methods", "open_program"]
