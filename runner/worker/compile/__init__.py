"""Compiling the CUDA and C++ files that a benchmark names. Start at builder.py. Compiling needs no GPU."""
