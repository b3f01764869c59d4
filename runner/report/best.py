"""`--best`: for each value of the other axes, the fastest case over some."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from runner.errors import ConfigError, suggest
from runner.report.rows import Row, gather_sections
from runner.results.folder import Run, Winners
from runner.results.records import Result

_LEAST_NOISE = 0.005  # of a time, each way


def can_win(row: Row) -> bool:
    """A case that missed a requirement, or failed in any round, may have a time all the same."""
    return row.result.status == "ok" and row.metrics.get("time_us", 0) > 0


def _noise_factor(row: Row) -> float:
    """By what factor its time may be off each way, going by its samples, its rounds and its clock.

    It is a factor because a noise of over 200%, once subtracted, would let any time tie with any other.
    """
    time_us = row.metrics["time_us"]
    rounds = [each.metrics["time_us"] for each in row.point.rounds if "time_us" in each.metrics]
    width_us = max(max(rounds) - min(rounds), row.metrics.get("resolution_us", 0))
    return 1 + max(row.metrics.get("noise_pct", 0) / 100 / 2, width_us / time_us / 2, _LEAST_NOISE)


def is_within_noise(row: Row, best: Row, metric: str = "time_us") -> bool:
    """`metric` is the time, or a rate that follows from it."""
    low, high = sorted((row.metrics[metric], best.metrics[metric]))
    return high <= low * _noise_factor(row) * _noise_factor(best)


def _contest(rows: list[Row], over: Sequence[str]) -> tuple[Row, list[str]]:
    """The winner, and those that cannot be told from it. Where none has passed, a failure speaks for them."""
    timed = list(filter(can_win, rows))
    if not timed:
        return min(rows, key=lambda row: (not row.result.failed, row.metrics.get("time_us", math.inf))), []
    best, *others = sorted(timed, key=lambda row: row.metrics["time_us"])
    close = (row for row in others if is_within_noise(row, best))
    return best, [
        ",".join(f"{key.name}={label}" for key, label in row.labels.items() if key.name in over) for row in close
    ]


def _over_best_baseline(best: Row, baselines: list[Row], over: Sequence[str]) -> list[Result]:
    """Its rounds, with their speed-up over the best of the first variant and not over its own twin."""
    own = best.labels.items()
    times = [
        row.metrics["time_us"]
        for row in baselines
        if all(item in own for item in row.labels.items() if item[0].name not in (*over, "variant", "job"))
    ]
    if best.speedup is None or not times:
        return list(best.point.rounds)
    speedup = {"speedup": min(times) / best.metrics["time_us"]}
    return [
        each.model_copy(update={"metrics": each.metrics | speedup, "baseline_case": ""}) for each in best.point.rounds
    ]


def keep_best(runs: list[Run], axes: Sequence[str]) -> list[Run]:
    rows = [row for section in gather_sections(runs) for row in section.rows]
    known = {key.name for row in rows for key in row.labels}
    over = tuple(name if name in known else name.removeprefix("env.") for name in axes)
    for name in (name for name in over if name not in known):
        raise ConfigError(f"--best: no case has an axis '{name}'. {suggest(name, known)}")
    rivals = defaultdict(list)
    for row in rows:
        # The jobs of a sweep are told apart by what it sweeps.
        others = frozenset(item for item in row.labels.items() if item[0].name not in (*over, "job"))
        rivals[row.result.bench, others].append(row)
    winners = {run.path: Winners(over, [], {}) for run in runs}
    firsts = [row for row in rows if row.result.axes.get("variant", "") == row.result.baseline and row.speedup]
    for found in rivals.values():
        best, ties = _contest(found, over)
        baselines = [row for row in firsts if row.result.bench == best.result.bench]
        winners[best.run.path].results.extend(_over_best_baseline(best, baselines, over))
        winners[best.run.path].ties[best.result.key[:3]] = ties
    return [replace(run, winners=winners[run.path]) for run in runs]
