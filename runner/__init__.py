"""kernrig: a declarative benchmark runner for GPU kernels and collectives."""

import os
from typing import TYPE_CHECKING, Any

from runner.errors import Skip
from runner.version import __version__

if TYPE_CHECKING:
    from collections.abc import Iterable

    import pandas

    from runner.api import Place, Store
    from runner.runs.finished import Finished

__all__ = ["Skip", "__version__", "bench", "load", "run"]


def run(*arguments: "str | os.PathLike[str]") -> "Finished":
    """Do what `kernrig ARGUMENTS` does, and give the run: its `path`, `id`, `exit_code` and `results`.

    A failed case is a result. A bad config raises `runner.errors.ConfigError`. `runner.api` prints nothing.
    """
    from runner.cli.main import find_command
    from runner.runs.finished import Finished
    from runner.runs.warm import of_this_process

    command, rest = find_command([os.fspath(argument) for argument in arguments])
    with of_this_process().in_use():
        ending: Finished | int = command.main(rest)
    return Finished(None, ending) if isinstance(ending, int) else ending


def bench(subject: Any = None, /, **keys: Any) -> "pandas.DataFrame":
    """Measure a function, a module or a Triton kernel, or a mapping of variant names to those, in isolated workers.

    `keys` are a benchmark's and the root's, and `name`. The run is shown, stored and logged as the command's is.
    """
    from runner import api
    from runner.cli.terminal import Terminal
    from runner.runs.warm import of_this_process

    with of_this_process().in_use():
        return api.load(api.bench(subject, listener=Terminal(), **keys))


def load(
    run: "Place | Iterable[Place]" = "latest", *more: "Place", output_dir: "Place | None" = None, mlflow: "Store" = None
) -> "pandas.DataFrame":
    """Load the results of runs and sweeps, a row each. A run is a result of `run()`, a folder, an id or "latest".

    `mlflow` names a store to read as well, as in {"uri": "http://tracker:5000", "experiment": "nightly"}.
    """
    from runner import api
    from runner.cli.terminal import Terminal

    return api.load(run, *more, output_dir=output_dir, mlflow=mlflow, listener=Terminal())
