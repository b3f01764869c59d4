"""The parts of asv-runner's benchmarks that it keeps private: the values of their parameters, and their set-ups."""

from typing import Any


def parameter_values(benchmark: Any) -> list[list[Any]]:
    """The values of each parameter. The public `params` has only their reprs."""
    return list(benchmark._params)


def choose_values(benchmark: Any, values: list[Any]) -> None:
    """Set the parameters of a benchmark, also to values that it does not list."""
    benchmark._current_params = tuple(values)


def has_set_up(benchmark: Any) -> bool:
    return bool(benchmark._setups)
