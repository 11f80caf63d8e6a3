"""Turns a network on whole sequences into one that takes a chunk at a time and keeps state."""

from rushlight.streaming.conversion import stream

__all__ = ["stream"]
