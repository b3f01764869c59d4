"""How a command tells of its progress. Nothing below the command line prints."""

from pathlib import Path

from runner.commands.finished import Finished
from runner.results.records import Result


class Listener:
    """Hears everything and does nothing. Override what you want to know."""

    def notice(self, text: str) -> None:
        """Something that the user should read, in one line."""

    def built(self, count: int, total: int, entry: str | None) -> None:
        """`count` of `total` sources have been compiled, `entry` last."""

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
        """Called while the other hosts of a launch still wait, since their exit may end this process too."""

    def elsewhere(self) -> "Listener":
        """The listener of a job that a launcher runs in another process. It is pickled."""
        return Listener()
