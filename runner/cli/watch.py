"""`kernrig --watch`: measure again whenever a file of the run is saved, and show each case beside its earlier times."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from runner.ab.standings import Earlier, Standing, Standings
from runner.cli.terminal import Terminal, notice
from runner.config.folders import BUILT_IN
from runner.config.job import Job
from runner.config.request import Request
from runner.config.sweep import Jobs
from runner.errors import ConfigError, KernrigError
from runner.launch.host import Cancelled
from runner.launch.multinode.detect import detect_launch
from runner.plan.sources import hash_sources, is_cached_by_content
from runner.report.console import render_changes
from runner.report.tables import Column, Note, Table, describe_change
from runner.report.verdicts import format_ratio
from runner.runs.finished import Finished, shown
from runner.runs.run import run_sweep
from runner.runs.saves import Saves
from runner.runs.warm import Warm
from runner.textfiles import printable
from runner.units import abridged, counted, format_time


class _Refused(ConfigError):
    """The command cannot be watched, however its code is edited."""


def _change(time_us: float | None, earlier: Earlier | None) -> str:
    """Spell the change since an earlier time. Only one that `compare` would call so is `faster` or `slower`."""
    if not (time_us and earlier and (verdict := earlier.verdict)):
        return ""
    if verdict.verdict == "failed":
        return "not comparable"
    is_noise = verdict.verdict == "same" or (verdict.low or 0) <= 1 <= (verdict.high or 1)
    ratio = time_us / earlier.time_us
    if not is_noise and verdict.verdict in ("faster", "slower"):
        return describe_change(ratio)
    return f"{format_ratio(ratio)} {'(noise)' if is_noise else verdict.verdict}"


def _of_passes(reason: str, earlier: int, latest: int) -> str:
    """The first sentence of a verdict's reason, with its sides named as the passes that they are."""
    sentence = printable(reason.partition(". ")[0])
    return sentence.replace("side A", f"pass #{earlier}").replace("side B", f"pass #{latest}")


def standings_table(number: int, standings: list[Standing]) -> Table:
    keys = [Column("case", [printable(row.case) for row in standings], numeric=False)]
    if len({row.device for row in standings}) > 1:
        keys.append(Column("device", [row.device for row in standings], numeric=False))
    figures = [
        Column("time", [format_time(row.time_us) if row.time_us else row.status for row in standings]),
        Column("last", [format_time(row.last.time_us) if row.last else "" for row in standings]),
        Column("change", [_change(row.time_us, row.last) for row in standings], numeric=False),
        Column(
            "best", [f"{format_time(row.best.time_us)} #{row.best.number}" if row.best else "" for row in standings]
        ),
        Column("change", [_change(row.time_us, row.best) for row in standings], numeric=False),
    ]
    notes = [
        Note("note", printable(row.case), [_of_passes(verdict.reason, row.last.number, number)])
        for row in standings
        if row.last and (verdict := row.last.verdict) and verdict.reason
    ]
    return Table(f"Pass #{number}", [], keys, figures, notes)


class _Terminal(Terminal):
    """The listener of one pass."""

    def __init__(self, number: int, standings: Standings) -> None:
        super().__init__()
        self._number, self._standings = number, standings

    def stopped(self, folder: Path, cause: BaseException, resumable: bool) -> None:
        if not isinstance(cause, Cancelled):
            super().stopped(folder, cause, resumable)

    def finished(self, finished: Finished) -> None:
        super().finished(finished)
        standings = self._standings.add(self._number, finished.runs)
        if any(row.last for row in standings):
            print(f"\n{render_changes([standings_table(self._number, standings)], [])}", end="", flush=True)


def _watchable_jobs(sweep: Jobs) -> list[Job]:
    if sweep.adaptive or sweep.remote:
        raise _Refused("--watch measures the same cases on this machine each time, so it takes no sweeper or launcher")
    jobs = sweep.expand()
    if any(job.config.profile.mode == "external" for job in jobs):
        raise _Refused("--watch shows times, and under a profiler there are none. Leave out one of the two")
    return jobs


def _files_of(job: Job) -> Iterator[str | Path]:
    """Yield the files that a job is read from, and those that its keys, includes and imports name."""
    yield from (document.path for _, document in job.origins.files if not document.path.is_relative_to(BUILT_IN))
    yield from job.point_files
    yield from hash_sources(job.config)


def _files_named_in(error: Exception) -> Iterator[str]:
    """Yield the paths in the message of a config that could not be read far enough to tell its files."""
    for word in re.findall(r"[\w./~+-]*\w\.[A-Za-z]\w*", str(error)):
        if os.path.isfile(word) or (os.path.isabs(word) and os.path.isdir(os.path.dirname(word))):
            yield word


def _measure(request: Request, listener: Terminal, warm: Warm, saves: Saves) -> bool:
    """Make one pass, and return whether no new file could matter. Raises Cancelled if a file is edited meanwhile."""
    try:
        sweep = Jobs(request)
        files = [path for job in _watchable_jobs(sweep) for path in _files_of(job)]
        saves.add(files)
        if not saves.files:
            raise _Refused("--watch has nothing to watch, since the run loads no file of yours. Name a YAML file")
        with warm.in_use(), saves.calling_on_edit(warm.host.cancel):
            finished = run_sweep(sweep, request.recorded(), listener)
    except _Refused:
        raise
    except KernrigError as error:
        saves.add(_files_named_in(error))
        if not (saves.files or request.config_dirs):
            raise
        notice(f"kernrig: error: {error}")
        return False
    loaded = {*warm.host.loaded_files, *(path for run in finished.runs for path in run.info.loaded)}
    files += [path for path in loaded if not is_cached_by_content(path) and os.path.exists(path)]
    saves.add(files)
    if finished.exit_code == 0:
        saves.keep_only(files)
    return finished.exit_code == 0 and not any(result.candidate for result in finished.results)


def _folders_to_mend_in(request: Request, saves: Saves) -> set[Path]:
    """List the folders in which a new file could be a candidate, or mend a failed pass, as a header can."""
    groups = [inner for folder in request.config_dirs for inner in (folder, *folder.glob("*/"))]
    return {*groups, *(Path(path).parent for path in saves.files)}


def _listed(paths: list[str]) -> str:
    return abridged([shown(Path(path)) for path in paths], 3)


def watch(request: Request) -> NoReturn:
    """Measure a request again and again, until Ctrl-C."""
    if detect_launch(os.environ):
        raise _Refused("--watch runs on one machine, and not under torchrun or srun")
    standings, number = Standings(), 0
    with Saves() as saves, contextlib.closing(Warm()) as warm:
        while True:
            number += 1
            saves.begin([*saves.files, *filter(None, [request.file])])
            try:
                is_whole = _measure(request, _Terminal(number, standings), warm, saves)
            except Cancelled:
                notice("A file was saved, so the measurement starts again.")
                continue
            if not (saved := saves.end(() if is_whole else _folders_to_mend_in(request, saves))):
                notice(f"Watching {counted(len(saves.files), 'file')}. Ctrl-C ends it.")
                saved = saves.wait(lambda gone: notice(f"Gone: {_listed(gone)}. The watch waits for the next save."))
            notice("")
            notice(f"Saved: {_listed(saved)}")
