"""Clocks, caches and health of the CPU and of GPUs."""
