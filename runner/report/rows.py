"""The cases of one or more runs as rows, gathered into a section for each benchmark.

Every table and chart starts here. A row also knows where the logs of its case are.
"""

import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from runner.report.rates import Units, units_for
from runner.results.fit import Fit, fits_of
from runner.results.folder import Run
from runner.results.records import Metrics, Result, device_models
from runner.results.series import Point, gather_points, speedups

SLOW_DEVICE_RATIO = 1.25
_RANK_LOG = re.compile(r"logs/.*\.rank(\d+)\.log")


class Key(NamedTuple):
    """Something that tells cases apart, such as an axis, the device or the run.

    An axis may itself be called `run` or `host`, so the name is not enough.
    """

    name: str
    is_axis: bool = False


RUN, JOB, HOST, DEVICE = Key("run"), Key("job"), Key("host"), Key("device")
VARIANT = Key("variant", is_axis=True)


@dataclass(frozen=True)
class Row:
    """One case of one run on one device, over all its rounds."""

    run: Run
    point: Point
    result: Result
    metrics: Metrics
    labels: dict[Key, str]
    speedup: float | None
    slower: float | None  # its time over that of like devices, where that is far above 1
    fit: Fit | None  # of its series
    units: Units  # of the page that it is on

    @property
    def best_over(self) -> tuple[str, ...]:
        """The axes over which `--best` has found this row the fastest."""
        return self.run.winners.over if self.run.winners else ()

    @property
    def ties(self) -> list[str]:
        """The other values of the axes of `--best` that are within the noise of this winner."""
        return self.run.winners.ties[self.result.case_key] if self.run.winners else []

    def describe(self, keys: list[Key]) -> str:
        """Spell the row's values of these keys, as in `n=64,dtype=float16`."""
        return ",".join([f"{key.name}={self.labels[key]}" for key in keys if key in self.labels])


@dataclass(frozen=True)
class Section:
    """The rows of one benchmark, with the keys that they share and those in which they vary."""

    name: str
    fixed: dict[Key, str]
    varied: list[Key]
    rows: list[Row]
    is_cut: bool = False  # it has only the first candidates of a ranking

    def name_of(self, row: Row) -> str:
        """A row's case, with whatever else it takes to tell it from the other rows."""
        more = (f"{key.name}={row.labels[key]}" for key in self.varied if not key.is_axis and key in row.labels)
        return " ".join([row.result.case, *more])

    def describe(self, row: Row) -> str:
        """What tells a row from the benchmark's others."""
        return row.describe(self.varied)

    def subject(self, shared: str) -> str:
        """The title of a chart whose cases have `shared` in common."""
        return f"{self.name}[{shared}]" if shared else self.name


class RankLog(NamedTuple):
    path: Path
    rank: int


@cache
def _axis_key(name: str) -> Key:
    return Key(name, is_axis=True)


def x_key(result: Result) -> Key | None:
    """The axis that a result's curve runs along, if it has one."""
    return _axis_key(result.x) if result.x is not None and result.x in result.axes else None


def run_numbers(runs: list[Run]) -> dict[str, str]:
    """A number for the id of each run or sweep, since ids are too long for a column. One alone needs none."""
    ids = dict.fromkeys(run.folder_id for run in runs)
    return {run_id: str(number) for number, run_id in enumerate(ids, 1)} if len(ids) > 1 else {}


def subject_in(runs: list[Run], run: Run, name: str) -> str:
    """A benchmark's name, with whatever tells its run from the others."""
    number = run_numbers(runs).get(run.folder_id)
    words = [f"run {number}"] if number else []
    words += [f"{key}={value}" for key, value in run.info.swept.items() if len(runs) > 1 and key != "bench"]
    return f"{name} ({', '.join(words)})" if words else name


def _slow_devices(run: Run, points: list[Point], metrics: list[Metrics]) -> dict[int, float]:
    """Find the points that are far slower than the same case on other devices of the same model.

    The result maps the index of each to how many times as long it takes.
    """
    models = device_models(run.info.environment)
    peers = defaultdict(list)
    for index, point in enumerate(points):
        result = point.rounds[0]
        model = models.get((result.host, result.device))
        if model and metrics[index].get("time_us"):
            peers[result.case, model].append(index)
    slower = {}
    for indices in peers.values():
        usual = statistics.median_low(metrics[index]["time_us"] for index in indices)
        for index in indices:
            if (ratio := metrics[index]["time_us"] / usual) >= SLOW_DEVICE_RATIO:
                slower[index] = ratio
    return slower


def _rows(run: Run, number: str | None, units: Units) -> list[Row]:
    points = gather_points(run.results)
    metrics = [point.metrics for point in points]
    has_variants = any(point.rounds[0].baseline for point in points)
    ratios = speedups(points) if has_variants else [None] * len(points)
    slower = _slow_devices(run, points, metrics)
    fits = fits_of(run)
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
        fit = fits.get(result.case_key)
        rows.append(Row(run, point, result, metrics[index], labels, ratios[index], slower.get(index), fit, units))
    return rows


def _label_order(rows: list[Row], key: Key) -> dict[str | None, int]:
    """The position of each of a key's labels in a table, which is the order in which they first came."""
    labels = list(dict.fromkeys(row.labels.get(key) for row in rows))
    is_pair = key.name == "pair" and "pairs" in rows[0].result.method
    if key in (HOST, DEVICE) or is_pair:  # these are measured in parallel, and end in any order
        labels.sort(key=lambda label: (len(label or ""), label))
    return {label: position for position, label in enumerate(labels)}


def section_of(name: str, rows: list[Row]) -> Section:
    """Work out which keys vary among a benchmark's rows, and sort the rows by them."""
    has_several_runs = rows[0].run is not rows[-1].run
    if has_several_runs and len({frozenset(row.labels.items()) for row in rows}) < len(rows):
        # Nothing but the job tells some rows apart.
        rows = [replace(row, labels={**row.labels, JOB: row.run.id.partition("/")[2] or "-"}) for row in rows]
    keys = list(dict.fromkeys(key for row in rows for key in row.labels))
    order = {key: _label_order(rows, key) for key in keys}
    x = x_key(rows[0].result)
    best_over = rows[0].best_over
    varied = [key for key in keys if len(order[key]) > 1 or key.name in best_over]
    # What one compares changes fastest, so that variants, devices and runs stand next to each other.
    varied.sort(key=lambda key: (key.name in best_over, not key.is_axis, key == VARIANT, key == x))
    rows.sort(key=lambda row: [row.point.step if key == x else order[key][row.labels.get(key)] for key in varied])
    fixed = {key: rows[0].labels[key] for key in keys if key not in varied}
    return Section(name, fixed, varied, rows)


def gather_sections(runs: list[Run]) -> list[Section]:
    """A section for each benchmark in these runs."""
    numbers = run_numbers(runs)
    units = units_for([result for run in runs for result in run.results])
    rows = defaultdict(list)
    for run in runs:
        for row in _rows(run, numbers.get(run.folder_id), units):
            rows[row.result.bench].append(row)
    return [section_of(name, bench_rows) for name, bench_rows in rows.items()]


def group_by(rows: list[Row], keys: list[Key]) -> dict[str, list[Row]]:
    """Group the rows that agree in these keys, under a name such as `n=64,dtype=float16`."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.describe(keys)].append(row)
    return groups


def logs_of(row: Row) -> list[RankLog]:
    """The logs of a row's failed round, with the ranks at fault first. A rank that printed nothing has none."""
    logs = []
    for name in row.result.files:
        match = _RANK_LOG.fullmatch(name)
        if match and (path := row.run.file(name)):
            logs.append(RankLog(path, int(match[1])))
    return sorted(logs, key=lambda log: (log.rank not in row.result.culprits, log.rank))
