"""How a command that measured ends: the tables, the page, the exit code and the last line."""

import contextlib
import os
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from runner.errors import ClusterError, StorageError
from runner.pipeline.publish import Publisher, write_report
from runner.report.console import print_tables
from runner.report.progress import Progress, notice
from runner.results.folder import Run, open_runs
from runner.results.records import Result

_NAMED_FAILURES = 3


@dataclass(frozen=True)
class Finished:
    """What `runner.run` returns. It can stand wherever a path to the run can."""

    path: Path | None  # None on a host that only served another, and for a command that stores nothing
    exit_code: int

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def id(self) -> str | None:
        return self.path.name if self.path else None

    @cached_property
    def results(self) -> list[Result]:
        return [result for run in open_runs(self.path) for result in run.results] if self.path else []


def shown(folder: Path) -> str:
    return shlex.quote(os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder))


def has_failed(runs: Sequence[Run]) -> bool:
    def fails(run: Run) -> bool:
        strict = "skipped" in run.info.config.get("fail_on", ())
        return any(result.failed or (strict and result.status == "skipped") for result in run.results)

    return any(map(fails, runs)) or not any(result.status == "ok" for run in runs for result in run.results)


def tally(runs: Sequence[Run]) -> str:
    results = [result for run in runs for result in run.results]
    counts = Counter(result.status for result in results)
    text = ", ".join(
        f"{count:,} {status}" for status, count in sorted(counts.items(), key=lambda item: item[0] != "ok")
    )
    if failed := list(dict.fromkeys(result.bench for result in results if result.failed)):
        text += f" (failed: {', '.join(failed[:_NAMED_FAILURES])}{', ...' * (len(failed) > _NAMED_FAILURES)})"
    elif results and has_failed(runs):
        text += " (fail_on has skipped)" if counts["ok"] else " (nothing was measured)"
    return text or "nothing was measured"


def _print_tables(runs: list[Run]) -> None:
    print_tables(runs, sys.stdout)
    sys.stdout.flush()


@contextlib.contextmanager
def interruptible(folder: Path, progress: Progress, resumable: bool = True) -> Iterator[None]:
    """If the block is cut short, show what was measured and how to go on. MLflow can wait for `resume` or `sync`."""
    try:
        yield
    except (KeyboardInterrupt, ClusterError, StorageError) as stop:
        progress.close()
        runs = open_runs(folder)
        if resumable:
            _print_tables(runs)
        advice = f"Finish with: kernrig resume {shown(folder)}" if resumable else f"Results: {shown(folder)}"
        notice(f"{'Interrupted' if isinstance(stop, KeyboardInterrupt) else 'Stopped'}: {tally(runs)}. {advice}")
        raise
    finally:
        progress.close()


def end(
    folder: Path,
    publisher: Publisher,
    failed: bool = False,
    show: Callable[[list[Run]], None] = _print_tables,
    headline: str | None = None,
) -> Finished:
    runs = open_runs(folder)
    try:
        write_report(folder)
    except StorageError as error:
        notice(f"warning: {error}")
    curves = publisher.finish(runs)
    show(runs)
    if curves:
        notice(curves)
    if publisher.problem:
        notice(
            f"The copy in MLflow is incomplete ({publisher.problem}). Complete it with: kernrig sync {shown(folder)}"
        )
    unfinished = sum(run.info.status not in ("finished", "failed") for run in runs)
    rest = f"; {unfinished} of {len(runs)} job{'s' * (len(runs) > 1)} did not finish (kernrig resume)" * bool(
        unfinished
    )
    notice(f"{headline or tally(runs)}{rest}. Results: {shown(folder)}")
    return Finished(folder, 1 if failed or unfinished or has_failed(runs) else 3 if publisher.problem else 0)
