"""Index expressions: each element of a tensor as a function of loop variables."""
