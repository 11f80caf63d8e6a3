from rushlight.targets.boards import Cross

__all__ = ["Cross"]
