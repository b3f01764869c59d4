"""The `pytest` and `asv` kinds, which run the benchmarks that a project already has."""
