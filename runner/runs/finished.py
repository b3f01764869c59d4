"""What a command tells its caller: its progress through a Listener, and its ending as a Finished.

Nothing below the command line prints.
"""

import contextlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from runner.errors import KernrigError
from runner.report.formats import write_report
from runner.report.outcome import reasons_in_results
from runner.results.folder import Run, open_runs
from runner.results.records import Result
from runner.results.verdicts import Bisection, Verdict
from runner.results.writer import note_failure


@dataclass(frozen=True)
class Finished:
    """A command that has ended. It can stand wherever a path to its run can."""

    path: Path | None  # None on a host that only served another, and for a command that stores nothing
    exit_code: int
    verdicts: list[Verdict] | None = None  # of `ab`
    curves: str | None = None  # where they are to be seen in MLflow
    mlflow_problem: str | None = None  # why the copy there is incomplete
    bisection: Bisection | None = None
    opened: list[Run] | None = field(default=None, repr=False, compare=False)  # its runs, with all that they keep

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def id(self) -> str | None:
        return self.path.name if self.path else None

    @cached_property
    def runs(self) -> list[Run]:
        """The stored runs, one for each job."""
        return self.opened or (open_runs(self.path) if self.path else [])

    @cached_property
    def results(self) -> list[Result]:
        return [result for run in self.runs for result in run.results]


def shown(path: Path) -> str:
    """Spell a path as it would be typed in the working folder."""
    return shlex.quote(os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path))


def has_failed(runs: Sequence[Run]) -> bool:
    """Whether the results fail their runs, which need not be over."""
    return bool(reasons_in_results(runs))


def write_stopped_report(folder: Path) -> None:
    """Write the page of a command that was cut short, unless the disk is what stopped it."""
    with contextlib.suppress(KernrigError):
        if all(run.is_over for run in open_runs(folder)):  # it was between two jobs
            note_failure(folder, "Interrupted, so jobs may be missing.")
        write_report(folder)


class Listener:
    """The receiver of a command's progress. This one does nothing: override what you want to know."""

    def notice(self, text: str) -> None:
        """There is something that the user should read, in one line."""

    def built(self, count: int, total: int, entry: str | None) -> None:
        """Another source has been compiled: `entry`, which makes `count` of `total`."""

    def expect(self, count: int) -> None:
        """This many more results are to come."""

    def begin(self, case: str, new_series: bool = False) -> None:
        """A case is about to be measured."""

    def measured(self, result: Result, is_one_of_many: bool = False) -> None:
        """A result has been stored. A round of `ab` is one of many."""

    def idle(self) -> None:
        """Nothing more will be built or measured, however that came about."""

    def stopped(self, folder: Path, cause: BaseException, resumable: bool) -> None:
        """The run was cut short, and `cause` is about to be raised."""

    def finished(self, finished: Finished) -> None:
        """The command has ended. The other hosts of a launch still wait, since their exit may end this process too."""

    def elsewhere(self) -> "Listener":
        """The listener of a job that a launcher runs in another process. It is pickled."""
        return Listener()
