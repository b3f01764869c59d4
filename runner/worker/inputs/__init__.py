"""The tensors and other arguments of a case."""
