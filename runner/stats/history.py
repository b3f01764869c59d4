"""Follow each case over stored runs, and find where its time changed."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from runner.results.credit import BEARING_ON_FIGURES, clocks_of, codes_with, has_credit, warnings_with
from runner.results.definitions import definition
from runner.results.folder import Run
from runner.results.records import UNCOLLECTED, Result
from runner.results.series import gather_points
from runner.stats.ancestry import Ancestry
from runner.stats.changepoints import Step, fit_steps
from runner.units import abridged

# These choose cases, or say how long to sample and what to do with the result. A case's own values are in its name.
_IGNORED_KEYS = ("axes", "points", "variants", "check", "work", "metrics", "on_invalid", "trace", "counters", "device")
_SAMPLING = ("measure.warmup", "measure.samples", "measure.precision", "measure.budget", "measure.peak")
_SHARED_RUNS = 50  # of its ancestors, that a branch is fitted with
_LEAST_OWN_RUNS = 3  # that a branch needs to be called steady
_MARGIN = 0.05  # a line that would show a change of this size is called steady, as `same` is

Doubt = Literal["unconfirmed", "few_runs", "noisy", "inputs"]
_Definition = tuple[tuple[str, str], ...]


class Sighting(NamedTuple):
    """A case in one run."""

    run: str
    commit: str | None
    started: str | None
    time_us: float  # 0 for a failure that left no time
    warnings: tuple[str, ...] = ()  # the codes of those that bear on the time
    has_credit: bool = True
    dirty: bool = False  # the run had uncommitted edits
    subject: str | None = None  # of the commit
    failure: str | None = None  # the status and the reason
    warning_texts: tuple[tuple[str, str], ...] = ()  # of those warnings, each after its code


@dataclass(frozen=True)
class Shift:
    """A change of a case's time from one run on. `ratio` is the new level over the old."""

    case: str
    device: str
    run: str  # the first after the change
    commit: str | None
    ratio: float
    previous_run: str
    previous_commit: str | None
    warnings: tuple[str, ...]  # of those two runs
    subject: str | None
    dirty: bool  # it is seen only with runs that had uncommitted edits, so it has no commits
    blames: Literal["commit", "range"] | None  # `commit` alone, or the commits since `previous_commit`
    earliest_run: str  # this and the next bound the runs that could be the first after it
    latest_run: str
    previous_us: float  # the level of `previous_run`
    inputs: str | None = None  # how those of `previous_run`, as A, differ from those of `run`, as B


@dataclass(frozen=True)
class Trend:
    """The times of one case over many runs, with one definition, on one type of device and on one branch."""

    case: str
    device: str
    model: str
    sightings: list[Sighting]  # those with a time, so none if all its runs failed
    levels_us: list[float]  # one for each sighting
    shifts: list[Shift]
    began_with: str | None  # what tells it from the line of this case before it
    possible: list[Shift]  # changes that outliers or noise could have made too
    detectable: float | None  # about the smallest change that would be seen; None for too few runs
    doubt: Doubt | None  # why the runs cannot tell whether the time changed
    failures: list[Sighting]  # the latest runs, if they failed
    ancestors: list[Sighting]  # of a branch: the runs of another line that it is compared with
    is_apart: bool  # its runs have no commit that the repository has, and other runs do
    runs: list[Sighting]  # all its own, also those that failed without a time
    inputs: str | None = None  # how those of its first run differ from those of its latest, if that is the doubt


class _Line(NamedTuple):
    """What must stay the same for the times of a case to be comparable."""

    model: str
    definition: _Definition
    clocks: tuple[str, ...]


@dataclass(frozen=True)
class Lineage:
    """What a repository tells of the runs. Without `orders_runs`, they are compared in the order given."""

    ancestry: Ancestry = field(default_factory=lambda: Ancestry({}, {}))
    root: str | None = None  # of its working tree
    orders_runs: bool = False


def _case_definition(run: Run, result: Result, root: str | None) -> _Definition:
    """The keys that say what a case does, wherever its checkout lay. It starts a new line where one changes."""
    bench: Mapping[str, Any] = run.info.config.get("bench", {}).get(result.bench, {})
    variant = bench.get("variants", {}).get(str(result.axes.get("variant")), bench)
    keys = definition(variant, _IGNORED_KEYS)
    environment = run.info.environment
    tops = sorted(filter(None, {environment.get("git_folder"), environment.get("git_checkout_of"), root}), reverse=True)
    in_checkout = rf"(?:{'|'.join(map(re.escape, tops))})(?![\w.-])"
    kept = {
        key: re.sub(in_checkout, ".", value) if any(top in value for top in tops) else value
        for key, value in keys.items()
        if not key.startswith(_SAMPLING) and key.removeprefix("env.") not in result.axes
    }
    return tuple(sorted(kept.items()))


def _model(run: Run, result: Result) -> str:
    """The model of the device that a result was measured on, or an empty text if it is not known."""
    for device in run.info.environment.get("devices") or []:
        if (device.get("host"), device.get("device")) == (result.host, result.device):
            return f"{device.get('name')}, {device['cores']} cores" if "cores" in device else str(device.get("name"))
    return run.info.environment.get("cpu", "") if result.device == "cpu" else ""


def _what_changed(earlier: _Line, later: _Line) -> str | None:
    """Name what tells a case's line from the one before it."""
    names = ["device"] if earlier.model != later.model else []
    names += sorted({key for key, _ in set(earlier.definition) ^ set(later.definition)})
    return abridged(names, 4) or ("clock" if earlier.clocks != later.clocks else None)


def _sightings(
    run: Run, is_wanted: Callable[[Result], bool], lineage: Lineage
) -> Iterator[tuple[Result, _Line, Sighting]]:
    """Yield the first round, the line and the sighting of each wanted case that has a time in a run, or failed."""
    definitions: dict[object, _Definition] = {}  # one for all the cases of a variant
    commit, started = run.info.environment.get("git_commit"), run.info.started_iso
    is_dirty, subject = run.info.environment.get("git_dirty", False), lineage.ancestry.subjects.get(commit or "")
    for point in gather_points(filter(is_wanted, run.results)):
        time_us, failure = max(point.metrics.get("time_us", 0), 0), None
        if point.result.failed:
            failure = ": ".join([point.result.status, *(point.result.reason or "").splitlines()[:1]])
        elif not time_us:
            continue
        result = point.rounds[0]
        variant = (result.bench, result.axes.get("variant"))
        if variant not in definitions:
            definitions[variant] = _case_definition(run, result, lineage.root)
        line = _Line(_model(run, result), definitions[variant], clocks_of(point.rounds))
        warnings, credit = tuple(codes_with(point.rounds)), has_credit(point.rounds)
        texts = tuple(warnings_with(point.rounds, BEARING_ON_FIGURES).items())
        sighting = Sighting(run.id, commit, started, time_us, warnings, credit, is_dirty, subject, failure, texts)
        yield result, line, sighting


def _lines(seen: Sequence[tuple[_Line, Sighting]]) -> dict[_Line, list[Sighting]]:
    """Sort one case's sightings into lines. A failure without a time joins the last line that is most like its own."""
    lines: dict[_Line, list[Sighting]] = {line: [] for line, sighting in seen if sighting.time_us}
    last = None
    for line, sighting in seen:
        if sighting.time_us:
            last = line
        elif lines:
            likeness = {other: (other[:2] == line[:2], other.model == line.model, other == last) for other in lines}
            line = max(likeness, key=likeness.__getitem__)
        lines.setdefault(line, []).append(sighting)
    return lines


class _Chain(NamedTuple):
    """Sightings of which each may be compared with those before it."""

    shared: list[Sighting]
    own: list[Sighting]
    is_apart: bool = False


def _chains(sightings: list[Sighting], lineage: Lineage) -> Iterator[_Chain]:
    """Split a line into its branches. The runs that the repository cannot place are one more chain."""
    if not lineage.orders_runs:
        yield _Chain([], sightings)
        return
    by_commit = defaultdict(list)
    for sighting in sightings:
        by_commit[sighting.commit if sighting.commit in lineage.ancestry.order else None].append(sighting)
    for branch in lineage.ancestry.branches([commit for commit in by_commit if commit]):
        shared, own = ([sighting for commit in commits for sighting in by_commit[commit]] for commits in branch)
        yield _Chain([sighting for sighting in shared if sighting.time_us][-_SHARED_RUNS:], own)
    if None in by_commit:
        yield _Chain([], by_commit[None], is_apart=True)


class _Follower:
    """Makes the trends of one line, and names each of its changes once, however many branches show it."""

    def __init__(self, case: str, device: str, model: str, threshold: float, ancestry: Ancestry) -> None:
        self._case, self._device, self._model = case, device, model
        self._threshold = threshold
        self._ancestry = ancestry
        self._named: set[tuple[str, bool]] = set()  # each run that a change may have come with, and if it is slower

    def trend(self, chain: _Chain, began_with: str | None) -> Trend:
        """Fit a chain. Only what its committed runs show by themselves is blamed on commits."""
        own = [sighting for sighting in chain.own if sighting.time_us]
        whole = chain.shared + own if own else []
        clean = [sighting for sighting in whole if not sighting.dirty]
        fitted = [clean, whole] if len(clean) < len(whole) else [whole]
        fits = [fit_steps([sighting.time_us for sighting in series], self._threshold) for series in fitted]
        shifts: list[Shift] = []
        possible: list[Shift] = []
        for series, fit in zip(fitted, fits, strict=True):
            shifts += self._shifts(fit.changes, fit.levels, series, whole, len(chain.shared), self._named)
        doubted = set(self._named)  # a later branch may yet confirm one
        for series, fit in zip(fitted, fits, strict=True):
            possible += self._shifts(fit.possible, fit.levels, series, whole, len(chain.shared), doubted)

        detectable = fits[-1].detectable
        doubt: Doubt | None = None
        if possible:
            doubt = "unconfirmed"
        elif not shifts and (detectable is None or len(own) < _LEAST_OWN_RUNS):
            doubt = "few_runs"
        elif not shifts and detectable and detectable > max(self._threshold, _MARGIN):
            doubt = "noisy"
        passed = [count for count, sighting in enumerate(chain.own, 1) if not sighting.failure]
        return Trend(
            self._case,
            self._device,
            self._model,
            sightings=own,
            levels_us=fits[-1].levels[len(chain.shared) :],
            shifts=shifts,
            began_with=began_with,
            possible=possible,
            detectable=None if doubt == "few_runs" else detectable,
            doubt=doubt,
            failures=chain.own[max(passed, default=0) :],
            ancestors=chain.shared,
            is_apart=chain.is_apart,
            runs=chain.own,
        )

    def _shifts(
        self,
        steps: list[Step],
        levels_us: list[float],
        series: list[Sighting],
        whole: list[Sighting],
        shared: int,
        named: set[tuple[str, bool]],
    ) -> Iterator[Shift]:
        """Describe those steps of a part of a chain that are not yet `named`, and add them there."""
        is_dirty = any(sighting.dirty for sighting in series)
        for step in steps:
            before, after = series[step.start - 1 : step.start + 1]
            span = whole[whole.index(series[step.earliest - 1]) + 1 : whole.index(series[step.latest]) + 1]
            marks = {(sighting.run, step.ratio > 1) for sighting in span}
            # The ancestors' own line judges them, but for the last two, after which it may have too few runs.
            if marks & named or whole.index(after) < shared - 2:
                continue
            named |= marks
            if step.ratio < 1 and not (before.has_credit and after.has_credit):
                continue
            blames: Literal["commit", "range"] | None = None
            if not is_dirty and self._ancestry.is_ancestor(before.commit, after.commit):
                blames = "commit" if self._ancestry.is_only_parent(before.commit, after.commit) else "range"
            yield Shift(
                self._case,
                self._device,
                after.run,
                None if is_dirty else after.commit,
                step.ratio,
                before.run,
                None if is_dirty else before.commit,
                warnings=tuple(sorted({*before.warnings, *after.warnings})),
                subject=None if is_dirty else after.subject,
                dirty=is_dirty,
                blames=blames,
                earliest_run=series[step.earliest].run,
                latest_run=series[step.latest].run,
                previous_us=levels_us[step.start - 1],
            )


def find_trends(
    runs: Sequence[Run], is_wanted: Callable[[Result], bool], threshold: float, lineage: Lineage | None = None
) -> list[Trend]:
    """Find the trends of the wanted cases over `runs`, which are in order."""
    lineage = lineage or Lineage()
    cases: dict[tuple[str, str], list[tuple[_Line, Sighting]]] = defaultdict(list)
    latest_runs = {result.bench: run.id for run in runs for result in run.results}
    for run in runs:
        for result, line, sighting in _sightings(run, is_wanted, lineage):
            # A suite's broken file is in every run until it is mended, so only the latest run can tell of it.
            if not (result.reason or "").startswith(UNCOLLECTED) or run.id == latest_runs[result.bench]:
                cases[result.case, result.device].append((line, sighting))
    trends = []
    for (case, device), seen in cases.items():
        earlier: _Line | None = None
        for line, sightings in _lines(seen).items():
            follower = _Follower(case, device, line.model, threshold, lineage.ancestry)
            began_with = _what_changed(earlier, line) if earlier else None
            for number, chain in enumerate(_chains(sightings, lineage)):
                trends.append(follower.trend(chain, None if number else began_with))
            earlier = line
    return trends
