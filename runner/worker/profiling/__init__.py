"""Passes beside the timing: counters, traces and profile ranges."""
