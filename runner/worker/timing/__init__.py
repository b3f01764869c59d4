"""Timers and sampling, on the CPU and on GPUs. Start at measurement.py."""
