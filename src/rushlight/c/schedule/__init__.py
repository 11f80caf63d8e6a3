"""Fusion, the steps of a function, and their order."""
