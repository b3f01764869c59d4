"""kernrig: a declarative benchmark runner for GPU kernels and collectives."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas

    from runner.pipeline.ending import Finished

__version__ = "0.1.0"
__all__ = ["__version__", "load", "run"]


def run(*arguments: "str | os.PathLike[str]") -> "Finished":
    """Do what `kernrig ARGUMENTS` does, and give the run: its `path`, `id`, `exit_code` and `results`.

    A failed case is a result. A bad config raises `runner.errors.ConfigError`.
    """
    from runner.cli.main import find_command
    from runner.pipeline.ending import Finished

    command, rest = find_command([os.fspath(argument) for argument in arguments])
    if hasattr(command, "execute"):
        return command.execute(rest) or Finished(None, 0)
    return Finished(None, command.main(rest))


def load(
    run: "str | os.PathLike[str]" = "latest", output_dir: "str | os.PathLike[str]" = "outputs"
) -> "pandas.DataFrame":
    """The results of a run or sweep, a row each. `run` is what `run()` gave, a folder, an id, or "latest"."""
    from pathlib import Path

    from runner.results.folder import find_folder, open_runs
    from runner.results.frame import to_frame

    return to_frame(open_runs(find_folder(os.fspath(run), Path(output_dir))))
