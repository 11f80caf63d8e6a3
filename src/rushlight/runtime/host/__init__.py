"""Runs a model in this process, as a shared library."""
