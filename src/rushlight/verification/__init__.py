"""`rushlight.verify`: a compiled model beside PyTorch, call after call."""

from rushlight.verification.comparison import verify

__all__ = ["verify"]
