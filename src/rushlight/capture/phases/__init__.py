"""Successive calls as a state machine, made as small as it can be."""
