"""A command's progress and its ending, as the command line shows them."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.redaction import redact_text
from runner.report.console import print_tables, print_verdicts, print_why
from runner.report.outcome import closed_gates, failed_cases
from runner.report.tables import gpus_of
from runner.report.verdicts import count_verdicts, format_ratio
from runner.results.folder import Run, open_runs
from runner.results.records import Result
from runner.results.verdicts import Bisection, Verdict, as_json
from runner.runs.finished import Finished, Listener, shown
from runner.textfiles import printable
from runner.units import abridged, counted, format_time

_REDRAW_S = 0.05
_NAMED_FAILURES = 3
_ALIVE_S = 15.0  # between the lines that show builds or candidates to be going on, where there is no bar


def notice(text: str) -> None:
    """Print a line on stderr, without secrets or control characters."""
    print(printable(redact_text(text)), file=sys.stderr, flush=True)


def show_verdicts(verdicts: list[Verdict], in_json: bool, differences: list[str] | None = None) -> None:
    if in_json:
        print(as_json(verdicts, differences), end="", flush=True)
    else:
        print_verdicts(verdicts, sys.stdout, differences)


def _show_bisection(bisection: Bisection, in_json: bool) -> None:
    if in_json:
        print(bisection.as_json(), end="")
    elif bisection.commit:
        print(f"The first slow commit is {bisection.commit}\n  {printable(bisection.reason)}")
        print(f"  {printable(str(bisection.case))}: {format_ratio(bisection.ratio) if bisection.ratio else 'timeout'}")
        if bisection.verdict:
            print_why(bisection.verdict, sys.stdout)
    else:
        print(f"No commit is named: {printable(bisection.reason)}.")
        if bisection.range:
            print("It is one of:", *bisection.range, sep="\n  ")
        else:
            print()
    sys.stdout.flush()


def _describe(result: Result, with_host: bool) -> str:
    """The progress line of one result."""
    text = result.case
    if gpus := gpus_of(result):
        text += f" on {gpus}"
    elif with_host:
        text += f" on {result.host} {result.device}"
    elif ":" in result.device:
        text += f" on {result.device}"
    if result.round:
        text += f" round {result.round + 1}"
    if result.status != "ok":
        reason = str(result.reason).partition("\n")[0]
        return f"{text}: {result.status}: {reason}"
    if tool := result.method.get("sanitizer"):
        return f"{text}: {tool} found no error"
    return f"{text}: {format_time(result.metrics['time_us']) if 'time_us' in result.metrics else 'profiled'}"


def _tally(runs: Sequence[Run]) -> str:
    """Count the results by status, and say why the command failed if no case did."""
    results = [result for run in runs for result in run.results]
    counts = Counter(result.status for result in results)
    text = ", ".join(f"{counts[status]:,} {status}" for status in sorted(counts, key=lambda status: status != "ok"))
    if failed := list(dict.fromkeys(result.bench for result in results if result.failed)):
        text += f" (failed: {abridged(failed, _NAMED_FAILURES)})"
    elif results and not counts["ok"]:
        text += " (nothing was measured)"
    elif gates := closed_gates(runs):
        text += f" (fail_on has {' and '.join(gates)})"
    return text or "nothing was measured"


class _Bar:
    """The progress bar on a terminal. It is drawn only when asked, so that no thread runs beside a measurement."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._drawn_at = 0.0

    def _start(self) -> None:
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

    def draw(self, done: int, total: int, text: str, force: bool) -> None:
        if not sys.stderr.isatty():
            return
        if self._bar is None:
            self._start()
        if force or time.monotonic() - self._drawn_at > _REDRAW_S:
            self._bar.update(0, total=total, completed=done, description=printable(text), refresh=True)
            self._drawn_at = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = None


class _BuildClock:
    """Shows that builds are alive while none ends. Its thread is gone before anything is measured."""

    def __init__(self, bar: _Bar, total: int) -> None:
        self.done, self.text = 0, "building"
        self._bar, self._total = bar, total
        self._began_s = time.monotonic()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._tick, daemon=True)
        self._thread.start()

    def _tick(self) -> None:
        is_terminal = sys.stderr.isatty()
        while not self._is_over.wait(1.0 if is_terminal else _ALIVE_S):
            if is_terminal:
                self._bar.draw(self.done, self._total, self.text, force=True)
            else:
                notice(f"building: {self.done} of {self._total} done after {time.monotonic() - self._began_s:.0f} s")

    def stop(self) -> None:
        self._is_over.set()
        self._thread.join()


class Terminal(Listener):
    """The listener of the command line.

    Tables and verdicts go to stdout. Progress goes to stderr: a bar on a terminal, or a line for each result.
    """

    def __init__(self, verdicts_as_json: bool = False) -> None:
        self._verdicts_as_json = verdicts_as_json
        self._bar = _Bar()
        self._clock: _BuildClock | None = None
        self._total = self._done = 0
        self._hosts: set[str] = set()
        self._last_line_s = time.monotonic()

    def notice(self, text: str) -> None:
        notice(text)

    def built(self, count: int, total: int, entry: str | None) -> None:
        text = f"built {entry}" if entry else "building"
        self._bar.draw(count, total, text, force=True)
        self._clock = self._clock or _BuildClock(self._bar, total)
        self._clock.done, self._clock.text = count, text
        if count == total:
            self.idle()

    def expect(self, count: int) -> None:
        self._total += count

    def begin(self, case: str, new_series: bool = False) -> None:
        self._bar.draw(self._done, self._total, case, new_series)

    def measured(self, result: Result, is_one_of_many: bool = False) -> None:
        self._done += 1
        self._hosts.add(result.host)
        is_quiet = sys.stderr.isatty() or time.monotonic() - self._last_line_s < _ALIVE_S
        if result.candidate and is_quiet and not is_one_of_many:  # the ranking will tell of it
            return
        if result.failed or not (is_one_of_many or sys.stderr.isatty()):
            self._last_line_s = time.monotonic()
            notice(f"[{self._done}/{self._total}] {_describe(result, len(self._hosts) > 1)}")

    def idle(self) -> None:
        if self._clock:
            self._clock.stop()
        self._clock = None
        self._bar.close()

    def stopped(self, folder: Path, cause: BaseException, resumable: bool) -> None:
        runs = open_runs(folder)
        if resumable:
            print_tables(runs, sys.stdout)
        advice = f"Finish with: kernrig resume {shown(folder)}" if resumable else f"Results: {shown(folder)}"
        notice(f"{'Interrupted' if isinstance(cause, KeyboardInterrupt) else 'Stopped'}: {_tally(runs)}. {advice}")

    def finished(self, finished: Finished) -> None:
        runs, folder = finished.runs, shown(Path(finished))
        if bisection := finished.bisection:
            _show_bisection(bisection, self._verdicts_as_json)
            headline = counted(len(runs) // 2, "comparison")
        elif finished.verdicts is None:
            print_tables(runs, sys.stdout)
            headline = _tally(runs)
        else:
            show_verdicts(finished.verdicts, self._verdicts_as_json)
            headline = count_verdicts(finished.verdicts)
            if not any(verdict.fails for verdict in finished.verdicts):  # the command may fail all the same
                gates = [f"fail_on has {gate}" for gate in closed_gates(runs)]
                headline = "; ".join([headline, *failed_cases(runs), *gates])
        for link in (finished.curves or "").splitlines():
            notice(link)
        if problem := finished.mlflow_problem:
            notice(f"The copy in MLflow is incomplete ({problem}). Complete it with: kernrig sync {folder}")
        if unfinished := sum(not run.is_over for run in runs):
            headline += f"; {unfinished} of {counted(len(runs), 'job')} did not finish (kernrig resume)"
        notice(f"{headline}. Results: {folder}")

    def elsewhere(self) -> "Terminal":
        return Terminal()
