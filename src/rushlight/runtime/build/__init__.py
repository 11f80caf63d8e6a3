"""Builds C with a compiler of this machine, through a cache."""
