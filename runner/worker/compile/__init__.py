"""Compiling what a benchmark names. None of it needs a GPU."""
