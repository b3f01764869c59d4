"""A Triton kernel, which may be autotuned."""
