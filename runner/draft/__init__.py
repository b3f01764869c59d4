"""Drafting a benchmark's YAML from the code that it is to measure, for `kernrig init`."""
