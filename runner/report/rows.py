"""The cases of one or more runs, gathered by benchmark and told apart. Every table and chart starts here.

The heading of a page or a comment.

The logs of a failed case, and how the terminal and a page point to them.
"""

import os
import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from runner.results.folder import Run
from runner.results.records import Metrics, Result
from runner.results.series import Point, gather_points, speedups
from runner.units import counted

SLOW_DEVICE_RATIO = 1.25


class Key(NamedTuple):
    """Something that tells cases apart. An axis may itself be called `run` or `host`, so the name is not enough."""

    name: str
    is_axis: bool = False


RUN, JOB, HOST, DEVICE = Key("run"), Key("job"), Key("host"), Key("device")
VARIANT = Key("variant", is_axis=True)


@dataclass(frozen=True)
class Row:
    run: Run
    point: Point
    result: Result
    metrics: Metrics
    labels: dict[Key, str]
    speedup: float | None
    slower: float | None  # its time over that of like devices, where that is far above 1

    @property
    def ties(self) -> list[str]:
        return self.run.winners.ties[self.result.key[:3]] if self.run.winners else []

    def describe(self, keys: list[Key]) -> str:
        return ",".join([f"{key.name}={self.labels[key]}" for key in keys if key in self.labels])


@dataclass(frozen=True)
class Section:
    name: str
    fixed: dict[Key, str]
    varied: list[Key]
    rows: list[Row]

    def name_of(self, row: Row) -> str:
        """Its case, with whatever else it takes to tell it from the other rows."""
        more = (f"{key.name}={row.labels[key]}" for key in self.varied if not key.is_axis and key in row.labels)
        return " ".join([row.result.case, *more])

    def describe(self, row: Row) -> str:
        """What tells a row from the benchmark's others."""
        return row.describe(self.varied)

    def subject(self, shared: str) -> str:
        """For the title of a chart whose cases have `shared` in common."""
        return f"{self.name}[{shared}]" if shared else self.name


@cache
def _axis_key(name: str) -> Key:
    return Key(name, is_axis=True)


def x_key(result: Result) -> Key | None:
    return _axis_key(result.x) if result.x is not None and result.x in result.axes else None


def _folder_id(run: Run) -> str:
    return run.id.partition("/")[0]


def run_numbers(runs: list[Run]) -> dict[str, str]:
    """Ids are too long for a column, so several runs or sweeps are numbered. One needs no number."""
    ids = dict.fromkeys(map(_folder_id, runs))
    return {run_id: str(number) for number, run_id in enumerate(ids, 1)} if len(ids) > 1 else {}


def _slower_than_like(run: Run, points: list[Point], metrics: list[Metrics]) -> dict[int, float]:
    """By index, the points that are far slower than the same case on other devices of the same model."""
    devices = run.info.environment.get("devices") or []
    models = {(entry.get("host"), entry.get("device")): entry.get("name") for entry in devices}
    like = defaultdict(list)
    for index, point in enumerate(points):
        result = point.rounds[0]
        model = models.get((result.host, result.device))
        if model and metrics[index].get("time_us"):
            like[result.case, model].append(index)
    slower = {}
    for indices in like.values():
        usual = statistics.median_low(metrics[index]["time_us"] for index in indices)
        for index in indices:
            if (ratio := metrics[index]["time_us"] / usual) >= SLOW_DEVICE_RATIO:
                slower[index] = ratio
    return slower


def _rows(run: Run, number: str | None) -> list[Row]:
    points = gather_points(run.results)
    metrics = [point.metrics for point in points]
    ratios = speedups(points) if any(point.rounds[0].baseline for point in points) else [None] * len(points)
    slower = _slower_than_like(run, points, metrics)
    rows = []
    for index, point in enumerate(points):
        result = point.result
        labels = {_axis_key(axis): result.label(axis) for axis in result.axes}
        labels |= {HOST: result.host, DEVICE: result.device}
        for name, value in run.info.swept.items():
            if name not in result.axes and name != "bench":
                labels.setdefault(Key(name), str(value))
        if number:
            labels[RUN] = number
        rows.append(Row(run, point, result, metrics[index], labels, ratios[index], slower.get(index)))
    return rows


def _benchmark(name: str, rows: list[Row]) -> Section:
    if rows[0].run is not rows[-1].run and len({frozenset(row.labels.items()) for row in rows}) < len(rows):
        rows = [replace(row, labels={**row.labels, JOB: row.run.id.partition("/")[2] or "-"}) for row in rows]
    keys = list(dict.fromkeys(key for row in rows for key in row.labels))
    ranks: dict[Key, dict[str | None, int]] = {}
    for key in keys:
        labels = list(dict.fromkeys(row.labels.get(key) for row in rows))
        if key in (HOST, DEVICE) or (
            key.name == "pair" and "pairs" in rows[0].result.method
        ):  # measured in parallel, they end in any order
            labels.sort(key=lambda label: (len(label or ""), label))
        ranks[key] = {label: rank for rank, label in enumerate(labels)}
    # What one compares changes fastest, so that variants, devices and runs stand next to each other.
    x = x_key(rows[0].result)
    won = winners.over if (winners := rows[0].run.winners) else ()
    varied = [key for key in keys if len(ranks[key]) > 1 or key.name in won]
    varied.sort(key=lambda key: (key.name in won, not key.is_axis, key == VARIANT, key == x))
    rows.sort(key=lambda row: [row.point.step if key == x else ranks[key][row.labels.get(key)] for key in varied])
    fixed = {key: rows[0].labels[key] for key in keys if key not in varied}
    return Section(name, fixed, varied, rows)


def gather_sections(runs: list[Run]) -> list[Section]:
    numbers = run_numbers(runs)
    rows = defaultdict(list)
    for run in runs:
        for row in _rows(run, numbers.get(_folder_id(run))):
            rows[row.result.bench].append(row)
    return [_benchmark(name, found) for name, found in rows.items()]


def title(runs: list[Run]) -> str:
    if run_numbers(runs) or not runs:
        return f"{len(run_numbers(runs))} runs"
    return runs[0].id if len(runs) == 1 else runs[0].id.partition("/")[0]


def outcome_counts(runs: list[Run], benchmarks: list[Section]) -> str:
    counts = Counter(row.result.status for benchmark in benchmarks for row in benchmark.rows)
    total = counts.total()
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    text = f"{counted(total, 'case')}: {parts}." if parts else "0 cases."
    if unfinished := [run.id for run in runs if run.info.status in ("pending", "running", "interrupted")]:
        more = f" and {len(unfinished) - 3} more" if len(unfinished) > 3 else ""
        text += f" Not finished, so cases may be missing: {', '.join(unfinished[:3])}{more}."
    return text


_RANK = re.compile(r"logs/.*\.rank(\d+)\.log")


class RankLog(NamedTuple):
    path: Path
    rank: int


def logs_of(row: Row) -> list[RankLog]:
    """Of the round that failed, with the ranks at fault first. A rank that printed nothing has none."""
    result = row.result
    matches = filter(None, map(_RANK.fullmatch, result.files))
    logs = [RankLog(path, int(match[1])) for match in matches if (path := row.run.file(match[0]))]
    return sorted(logs, key=lambda log: (log.rank not in result.culprits, log.rank))


def typed(path: Path) -> str:
    """Relative to the working folder, if it lies within it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def link(path: Path, page_folder: Path | None) -> str:
    """Relative, so that it survives a move of both. Absolute for a page whose place is not known."""
    return quote(os.fsencode(os.path.relpath(path, page_folder))) if page_folder else path.as_uri()
