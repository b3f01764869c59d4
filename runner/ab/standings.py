"""How each case of a watch's latest pass stands beside its last time and its best."""

from dataclasses import replace
from typing import NamedTuple

from runner.ab.compare import compare, device_label
from runner.ab.inputs import got_other_arguments
from runner.results.credit import has_credit
from runner.results.folder import Run, Winners
from runner.results.series import Point, gather_points
from runner.results.verdicts import Verdict
from runner.stats.verdict import DEFAULT_THRESHOLD


class Earlier(NamedTuple):
    """An earlier time of a case, and what `compare` says of the present one against it."""

    number: int  # of its pass
    time_us: float
    verdict: Verdict | None


class Standing(NamedTuple):
    """A case of the latest pass."""

    case: str
    device: str
    status: str
    time_us: float | None
    last: Earlier | None
    best: Earlier | None  # among the earlier passes


class _Timed(NamedTuple):
    number: int
    run: Run  # with only this case's results
    time_us: float


def _with_only(run: Run, point: Point) -> Run:
    return replace(run, winners=Winners((), list(point.rounds), {}))


class Standings:
    """The last and the best time of each case so far. A time that earns no credit is never the best."""

    def __init__(self) -> None:
        self._last: dict[object, _Timed] = {}
        self._best: dict[object, _Timed] = {}

    def add(self, number: int, runs: list[Run]) -> list[Standing]:
        """Take in a pass, and return its cases."""
        standings = []
        for run in runs:
            for point in gather_points(run.results):
                result, key = point.result, point.result.case_key
                time_us = point.metrics.get("time_us") if result.status == "ok" else None
                now = _Timed(number, _with_only(run, point), time_us) if time_us else None
                last, best = (_against(times.get(key), now) for times in (self._last, self._best))
                standings.append(Standing(result.case, device_label(result, False), result.status, time_us, last, best))
                if now is None:
                    continue
                self._last[key] = now
                if best and best.verdict and best.verdict.verdict == "failed":  # its inputs or its clock have changed
                    del self._best[key]
                if has_credit(point.rounds) and (key not in self._best or now.time_us < self._best[key].time_us):
                    self._best[key] = now
        return standings


def _against(earlier: _Timed | None, now: _Timed | None) -> Earlier | None:
    if earlier is None:
        return None
    verdict = compare([earlier.run], [now.run], DEFAULT_THRESHOLD, ())[0] if now else None
    if verdict and now and got_other_arguments(earlier.run.results, now.run.results):
        verdict = replace(verdict, verdict="failed")  # a gate would let `slower` stand
    return Earlier(earlier.number, earlier.time_us, verdict)
