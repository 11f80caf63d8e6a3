"""Bufferization, the memory plan, and the checker of that plan."""
