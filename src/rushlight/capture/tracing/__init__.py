"""One call of a model, exported as a graph over the tensors and numbers that it holds."""
