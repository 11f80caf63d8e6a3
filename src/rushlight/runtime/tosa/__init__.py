"""Runs TOSA files on Arm's reference model."""
