"""Progress on stderr: a bar on a terminal, a line per result elsewhere. It draws only between cases."""

import sys
import time
from typing import Any

from runner.redaction import redact_text
from runner.report.tables import printable
from runner.results.records import Result
from runner.units import format_time

_REDRAW_S = 0.05


def notice(text: str) -> None:
    print(printable(redact_text(text)), file=sys.stderr, flush=True)


def describe(result: Result, with_host: bool) -> str:
    seat = f" on {result.host} {result.device}" if with_host else f" on {result.device}" * (":" in result.device)
    place = seat + f" round {result.round + 1}" * (result.round > 0)
    if result.status != "ok":
        reason = str(result.reason).partition("\n")[0]
        return f"{result.case}{place}: {result.status}: {reason}"
    if "time_us" not in result.metrics:
        return f"{result.case}{place}: profiled"
    return f"{result.case}{place}: {format_time(result.metrics['time_us'])}"


class Progress:
    def __init__(self) -> None:
        self._total = 0
        self._done = 0
        self._hosts: set[str] = set()
        self._bar: Any = None
        self._drawn_at = 0.0

    def expect(self, count: int) -> None:
        self._total += count

    def _draw(self, text: str, force: bool) -> None:
        if self._bar is None:
            from rich import progress
            from rich.console import Console
            from rich.table import Column

            name = Column(ratio=1, no_wrap=True, overflow="ellipsis")
            self._bar = progress.Progress(
                progress.BarColumn(20),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.description}", markup=False, table_column=name),
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                expand=True,
                redirect_stdout=False,
            )
            self._bar.add_task("")
            self._bar.start()
        if force or time.monotonic() - self._drawn_at > _REDRAW_S:
            self._bar.update(0, total=self._total, completed=self._done, description=printable(text), refresh=True)
            self._drawn_at = time.monotonic()

    def begin(self, case: str, new_series: bool = False) -> None:
        if sys.stderr.isatty():
            self._draw(case, new_series)

    def end(self, result: Result, quiet: bool = False) -> None:
        """`quiet` leaves out the line for a result that did not fail."""
        self._done += 1
        self._hosts.add(result.host)
        if result.failed or not (quiet or sys.stderr.isatty()):
            notice(f"[{self._done}/{self._total}] {describe(result, len(self._hosts) > 1)}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = None
