"""Runs chains of layers a band of rows at a time, so that the tensors between them never exist."""
