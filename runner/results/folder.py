"""Read run folders, and find one by its id, its tag or `latest`."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from runner.errors import ConfigError, suggest
from runner.redaction import redact_text
from runner.results.records import FORMAT, Record, Result, RunInfo, SweepInfo, first_problem
from runner.results.verdicts import Bisection, StoredBisection, StoredVerdicts, Verdict, place_of
from runner.textfiles import expand_home

RUN_FILE = "run.json"
SWEEP_FILE = "sweep.json"
RESULTS_FILE = "results.jsonl"
VERDICTS_FILE = "verdicts.json"
BISECTION_FILE = "bisection.json"
RANKING_FILE = "ranking.json"
REPORT_FILE = "report.html"
PROVISIONAL_SUFFIX = ".unfinished.json"
LOCK_FILE = ".lock"
LACKS_FILE = "lacks.txt"  # only in a folder that was laid out from a store
LATEST = "latest"
TAG_PREFIX = "tag:"
_ID = re.compile(r"\d{8}-\d{6}-\d{3}-[0-9a-f]{4}")
RUN_ID = rf"(?a){_ID.pattern}(/\d{{1,9}})?"  # of a run, a sweep or a sweep's job

_R = TypeVar("_R", bound=Record)
_T = TypeVar("_T")


class Samples(Record):
    """A file under samples/. Times are per call, with a list per rank that took part."""

    ranks: list[int]
    times_us: list[list[float]]
    throttled: list[int] = []  # the samples taken while a clock was held down


@dataclass(frozen=True, eq=False)
class Winners:
    """The results of a run that are the fastest over some axes."""

    over: tuple[str, ...]
    results: list[Result]
    ties: dict[tuple[str, str, str], list[str]]  # by case, host and device: the other values that are within the noise


@dataclass(frozen=True)
class Run:
    """A run, or one job of a sweep."""

    path: Path
    info: RunInfo
    winners: Winners | None = None  # where only some of its results are to be shown

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def folder_id(self) -> str:
        """The id of the sweep that it is a job of, or else its own."""
        return self.id.partition("/")[0]

    @property
    def is_job(self) -> bool:
        """Whether it was made as one job of a sweep."""
        return "/" in self.id

    @property
    def is_over(self) -> bool:
        """Whether it has run to its end, whatever became of its cases."""
        return self.info.status in ("finished", "failed")

    @property
    def fail_on(self) -> tuple[str, ...]:
        return tuple(self.info.config.get("fail_on", ()))

    @cached_property
    def results(self) -> list[Result]:
        return self.winners.results if self.winners else read_results(self.path / RESULTS_FILE)

    @cached_property
    def lacks(self) -> str | None:
        """What is missing, if the run was read from a store that has only a part of it."""
        path = self.path / LACKS_FILE
        return _read(path).decode(errors="replace") if path.is_file() else None

    @cached_property
    def provisional(self) -> list[Result]:
        """The results that stand in for long cases which have not ended."""
        return _read_provisional(self.path)

    @cached_property
    def verdicts(self) -> list[Verdict] | None:
        """The verdicts of the `ab` that this run is a side of, if it is one."""
        stored = self._of_sweep(StoredVerdicts, VERDICTS_FILE)
        return stored.cases if stored else None

    @cached_property
    def bisection(self) -> Bisection | None:
        """The answer of the `bisect` that this run is a part of, if it is one."""
        stored = self._of_sweep(StoredBisection, BISECTION_FILE)
        return stored.as_bisection() if stored else None

    @cached_property
    def sweep(self) -> SweepInfo | None:
        return self._of_sweep(SweepInfo, SWEEP_FILE)

    def _of_sweep(self, record: type[_R], name: str) -> _R | None:
        path = self.path.parent / name
        return _parse(record, _read(path), str(path)) if self.is_job and path.is_file() else None

    @cached_property
    def _verdicts_by_place(self) -> dict[tuple[str, str], Verdict]:
        is_new_side = self.info.swept.get("side") == "B"
        own = (verdict for verdict in self.verdicts or () if is_new_side != (verdict.verdict == "missing"))
        return {(verdict.case, verdict.device): verdict for verdict in own}

    @cached_property
    def _worked_out(self) -> dict[str, list[Any]]:
        return {}

    def verdict_on(self, result: Result) -> Verdict | None:
        """The verdict on a result's case. It belongs to side B, unless the case is missing there."""
        for place in place_of(result):
            if place in self._verdicts_by_place:
                return self._verdicts_by_place[place]
        return None

    def samples(self, result: Result) -> Samples | None:
        path = self.file(result.samples_file) if result.samples_file else None
        return _parse(Samples, _read(path), str(path)) if path else None

    def file(self, relative: str) -> Path | None:
        """A file that a result names, if it exists. A folder from elsewhere cannot point outside itself."""
        try:
            path = (self.path / relative).resolve()
            return path if path.is_relative_to(self.path.resolve()) and path.is_file() else None
        except (OSError, ValueError):
            return None


def once_for_each_run(work_out: Callable[[Run], list[_T]]) -> Callable[[Iterable[Run]], list[_T]]:
    """Turn a function of one run into one of several runs, which joins their lists and caches each on its run."""

    @wraps(work_out)
    def of_runs(runs: Iterable[Run]) -> list[_T]:
        items, name = [], work_out.__qualname__
        for run in runs:
            if name not in run._worked_out:
                run._worked_out[name] = work_out(run)
            items += run._worked_out[name]
        return items

    return of_runs


def _read(path: Path) -> bytes:
    """A file's bytes, without the byte order mark that an editor may have added."""
    try:
        return path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def _parse(record: type[_R], data: bytes, place: str) -> _R:
    """Parse a stored record, and redact it, since it may have been stored before its secret was known for one."""
    try:
        parsed = record.model_validate_json(data)
    except ValidationError as error:
        raise ConfigError(f"{place} is damaged: {first_problem(error)}") from None
    text = data.decode()
    return parsed.redacted() if record is RunInfo or redact_text(text) != text else parsed


def is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _read_provisional(folder: Path) -> list[Result]:
    results = []
    for file in sorted(folder.glob(f"*{PROVISIONAL_SUFFIX}")):
        with contextlib.suppress(FileNotFoundError):  # the case has just ended
            results.append(_parse(Result, file.read_bytes(), str(file)))
    return results


def read_results(path: Path) -> list[Result]:
    """Read the latest result for each key. A last line that a kill tore is left out; other damage is an error."""
    if not path.exists():
        return []
    lines = _read(path).split(b"\n")
    if not is_json(lines[-1]):
        lines.pop()
    results: dict[tuple[str, str | None, str, int], Result] = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            result = _parse(Result, line, f"{path}:{number}")
            results.pop((result.case, result.replaces_host, result.device, result.round), None)
            results[result.key] = result
    results.update((result.key, result) for result in _read_provisional(path.parent))
    return list(results.values())


def _read_info(record: type[_R], path: Path) -> _R:
    """Read run.json or sweep.json, and refuse a format that is newer than this kernrig's."""
    data = _read(path)
    header = json.loads(data) if is_json(data) else None
    if isinstance(header, dict) and isinstance(header.get("format"), int) and header["format"] > FORMAT:
        raise ConfigError(f"{path} has format {header['format']}, which needs a newer kernrig")
    return _parse(record, data, str(path))


def open_run(path: Path) -> Run:
    return Run(path, _read_info(RunInfo, path / RUN_FILE))


def open_sweep(path: Path) -> SweepInfo | None:
    """Read a sweep's record, or return None if the folder is no sweep."""
    return _read_info(SweepInfo, path / SWEEP_FILE) if os.path.isfile(path / SWEEP_FILE) else None


def open_runs(path: Path) -> list[Run]:
    """Open a run as a list of one, or all the jobs of a sweep."""
    if open_sweep(path) is None:
        return [open_run(path)]
    jobs = [job for job in path.iterdir() if job.name.isdecimal() and (job / RUN_FILE).is_file()]
    return [open_run(job) for job in sorted(jobs, key=lambda job: int(job.name))]


def _holds_run(path: Path) -> bool:
    try:
        return (path / RUN_FILE).is_file() or (path / SWEEP_FILE).is_file()
    except PermissionError:  # so that opening it says why, where it would otherwise be missed
        return bool(_ID.fullmatch(path.name))
    except (OSError, ValueError):
        return False


def is_outputs_folder(path: Path) -> bool:
    """Whether a path is a folder of runs, and not itself one."""
    return not _holds_run(path) and bool(list_folders(path))


def is_named_as_a_run(path: Path) -> bool:
    """Whether a path is that of a run or a sweep under the name that kernrig gave it, or `latest`."""
    return bool(_ID.fullmatch(path.name)) or (path.name == LATEST and _holds_run(path))


def stored_id(folder: Path) -> str | None:
    """The id of a run or sweep, whatever its folder is called by now."""
    if _ID.fullmatch(folder.name):
        return folder.name
    try:
        stored = (open_sweep(folder) or open_run(folder).info).id
    except ConfigError:
        return None
    return stored if _ID.fullmatch(stored) else None


def list_folders(output_dir: Path) -> list[Path]:
    """The runs and sweeps under `output_dir`, oldest first. `latest` counts only if it is its run's only copy."""
    if not output_dir.is_dir():
        return []
    paths = [path for path in output_dir.iterdir() if not path.name.startswith(f".{LATEST}") and _holds_run(path)]
    ids = {path: stored_id(path) or "" for path in paths if path.name != LATEST}
    latest = output_dir / LATEST
    if latest in paths and not latest.is_symlink():
        latest_id = stored_id(latest) or ""
        if latest_id not in ids.values():
            ids[latest] = latest_id
    return sorted(ids, key=lambda path: (ids[path], path.name))


def has_tags(run: Run, tags: Iterable[str]) -> bool:
    """Whether a run has all these tags. Each is NAME=VALUE, or NAME for any value."""
    run_tags = run.info.config.get("tags", {})
    for tag in tags:
        name, equals, value = tag.partition("=")
        if name not in run_tags or (equals and run_tags[name] != value):
            return False
    return True


def is_paired(folder: Path) -> bool:
    """Whether a folder holds the two sides of an `ab`."""
    return bool((sweep := open_sweep(folder)) and sweep.paired)


def latest_tagged(tag: str, newest_first: Iterable[Path], place: str, other_than: Path | None) -> Path:
    """Find the last run or sweep that has ended with this tag. An `ab` does not count."""
    for folder in newest_first:
        try:
            runs = [] if folder.resolve() == other_than or is_paired(folder) else open_runs(folder)
        except ConfigError as error:
            raise ConfigError(f"{error}. It may be the last run with the tag {tag}, so move it away") from None
        if runs and all(has_tags(run, [tag]) and run.is_over for run in runs):
            return folder.resolve()
    raise ConfigError(f"no {'other ' if other_than else ''}run in {place} has ended with the tag {tag}. No `ab` counts")


def _resolve_latest(path: Path) -> Path:
    """Resolve a path. Where a copy has made a folder of the link `latest`, it still means the last run there."""
    if path.name != LATEST or path.is_symlink():
        return path.resolve()
    beside = [folder for folder in list_folders(path.parent) if folder.name == LATEST or _ID.fullmatch(folder.name)]
    return (beside[-1] if beside else path).resolve()


def find_folder(reference: str | Path, output_dir: Path, other_than: Path | None = None) -> Path:
    """Find the folder that a command's RUN names: a path, an id, `latest`, or `tag:NAME=VALUE`.

    A tag stands for the latest run that has it, apart from `other_than`.
    """
    if str(reference).startswith(TAG_PREFIX):
        tag = str(reference).removeprefix(TAG_PREFIX)
        return latest_tagged(tag, reversed(list_folders(output_dir)), str(output_dir), other_than)
    for candidate in (expand_home(reference), output_dir / reference):
        if _holds_run(candidate):
            return _resolve_latest(candidate)
    folders = list_folders(output_dir)
    if str(reference) == LATEST and folders:
        return folders[-1].resolve()
    hint = suggest(reference, [LATEST, *(path.name for path in folders[-10:])]) if folders else "It holds no runs."
    raise ConfigError(f"'{reference}' is neither a run's folder nor a run in {output_dir}. {hint}")


def output_dir_of(folder: Path) -> Path:
    """The outputs folder that holds a run, a sweep or a sweep's job, wherever it has been moved."""
    return folder.parent.parent if (folder.parent / SWEEP_FILE).is_file() else folder.parent
