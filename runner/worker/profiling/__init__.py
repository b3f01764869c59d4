"""The passes beside the timing: hardware counters, traces, and the calls of profile mode."""
