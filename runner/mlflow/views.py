"""What a saved view shows: which series, under which names, and with which charts and columns."""

import re
from collections import defaultdict
from typing import Literal, NamedTuple

from runner.metrics import METRICS
from runner.mlflow import layout, names
from runner.mlflow.figures import CHARTED, LAST_AT_TAG, MEAN_SPEEDUP, Figures, chart_key, figures_of_run, section_of
from runner.mlflow.mlflow_internals import BarChart, Chart, Column, LineChart, view_state
from runner.mlflow.schema import (
    COMMIT_TAG,
    MAX_VALUE,
    ORDER_TAG,
    REASON_TAG,
    RUN_TAG,
    STATUS_TAG,
    VIEW_KEY_PREFIX,
    VIEWS_TAG,
    WARNINGS_TAG,
    Label,
    safe_key,
    short_hash,
)
from runner.results.credit import codes_with
from runner.results.fit import FIT_METRICS
from runner.results.folder import Run

_MAX_COLUMNS = 8  # of axes, and of what tells runs apart
_TITLES = {"speedup": "speed-up over the first variant", "ab.ratio": "time of B over time of A"}
_WITHOUT_BEST = ("speedup", "ab.ratio", "profiled_time_us")
_LINEAR_UP_TO = 256  # steps that include 0 and spread wider than this stay on a logarithmic axis


class _Field(NamedTuple):
    """A tag or a param that may tell runs apart."""

    part: Literal["tags", "params"]
    name: str

    def word(self, value: str) -> str:
        """How the value stands in a series' name."""
        if self.name == COMMIT_TAG:
            return f"commit={value[:7]}"
        return f"{self.name.removeprefix('kernrig.').removeprefix('version.')}={value}"


class View:
    """The series of some runs, overlaid. One that was wholly skipped is left out."""

    def __init__(self, runs: list[Run]) -> None:
        self._runs = runs
        everything = [figures for run in runs for figures in figures_of_run(run)]
        measured = [figures for figures in everything if layout.statuses(figures.series)[1] != "skipped"]
        self._hides_skipped = bool(measured)
        self._shown = sorted(measured or everything, key=names.order)
        self._differences = _differences(self._shown)
        self._has_several_folders = len({_folder_id(run) for run in runs}) > 1
        self.charts = _charts(measured)
        failed = [figures for figures in measured if layout.first_failure(figures.series)]
        self.failed = [layout.series_id(figures.run, figures.series) for figures in failed]

    @property
    def key(self) -> str:
        """The beginning of the view's key. Keys sort by time, as ids do, so that the oldest views can be dropped."""
        ids = sorted(run.id for run in self._runs)
        time_digits = re.sub(r"[^0-9]", "", ids[-1])[:14]
        return f"{VIEW_KEY_PREFIX}{time_digits}-{short_hash(ids)[:6]}"

    @property
    def selects_by_key(self) -> bool:
        """Whether its series must be tagged with its key, since no filter on the run's id can select them."""
        return self._has_several_folders or not re.fullmatch(r"[\w./-]+", self._runs[0].id)

    def labels(self) -> list[Label]:
        """How each series appears, in the view's order."""
        return [
            Label(
                identity=layout.identity_of(figures),
                name=name,
                tags=layout.view_tags(figures),
                metrics=figures.for_views(),
            )
            for figures, name in zip(self._shown, names.distinct_names(self._shown, self._run_words()), strict=True)
        ]

    def state(self) -> str:
        """The text that is saved. Older servers limit it to 5,000 characters, so the last charts may have to go."""
        columns = self._columns()
        charts = self.charts
        while True:
            text = view_state(self._filter(), Column("tags", ORDER_TAG), columns, charts, compress_over=MAX_VALUE)
            if len(text) <= MAX_VALUE or not charts:
                return text
            charts = charts[: len(charts) * 9 // 10]

    def _filter(self) -> str:
        """The search that selects the view's series."""
        if self.selects_by_key:
            return f"tags.`{VIEWS_TAG}` LIKE '%{self.key}%'"
        first = self._runs[0]
        if len(self._runs) == 1:
            search = f"tags.`{RUN_TAG}` = '{first.id}'"
        else:
            search = f"tags.`{RUN_TAG}` LIKE '{_folder_id(first)}/%'"
        if self._hides_skipped:
            search += f" AND tags.`{STATUS_TAG}` != 'skipped'"
        return search

    def _run_words(self) -> list[list[str]]:
        """Map each series to the words that tell its run from the others.

        The jobs of one sweep need none: they are told apart by what was swept, which their names have anyway.
        """
        if not self._has_several_folders:
            return [[] for _ in self._shown]
        by_series = []
        for figures, differences in zip(self._shown, self._differences, strict=True):
            words = [field.word(value) for field, value in differences.items() if value is not None]
            end_of_id = _folder_id(figures.run).rpartition("-")[2]
            by_series.append(words or [f"#{end_of_id}"])
        return by_series

    def _columns(self) -> list[Column]:
        differing = dict.fromkeys(
            Column(field.part, safe_key(field.name)) for differences in self._differences for field in differences
        )
        columns = list(differing)[:_MAX_COLUMNS]
        if self.failed:
            columns += [Column("tags", STATUS_TAG), Column("tags", REASON_TAG)]
        columns += _figure_columns(self._shown)
        if any(codes_with(figures.series.results) for figures in self._shown):
            columns.append(Column("tags", WARNINGS_TAG))

        fixed_axes: dict[str, None] = {}
        for figures in self._shown:
            fixed_axes |= dict.fromkeys(axis for axis in figures.first.axes if axis != figures.x)
        params = ["bench", "device", *list(fixed_axes)[:_MAX_COLUMNS]]
        columns += [Column("params", safe_key(name)) for name in params]
        return list(dict.fromkeys(columns))


def _folder_id(run: Run) -> str:
    """The id of a run's sweep, or else its own."""
    return run.id.partition("/")[0]


def _figure_columns(shown: list[Figures]) -> list[Column]:
    """The columns of figures: the mean speed-up, those at the largest x, each best with where it is, and the fit."""
    metrics = [name for name in CHARTED if any(name in figures.curves for figures in shown)]
    columns = []
    if "speedup" in metrics:
        columns.append(Column("metrics", MEAN_SPEEDUP))
    if any(figures.x for figures in shown):
        columns.append(Column("tags", LAST_AT_TAG))
    columns += [Column("metrics", name) for name in metrics if name != "speedup"]
    for name in metrics:
        if name not in _WITHOUT_BEST and any(len(figures.curves.get(name, ())) > 1 for figures in shown):
            columns += [Column("metrics", f"best.{name}"), Column("tags", f"best.{name}.at")]
    fitted = {name for figures in shown for name in figures.fitted}
    return columns + [Column("metrics", name) for name in FIT_METRICS if name in fitted]


def _charts(shown: list[Figures]) -> list[Chart]:
    """The charts of all metrics, for each x axis in turn."""
    by_axis: dict[str | None, list[Figures]] = defaultdict(list)
    for figures in shown:
        by_axis[figures.x].append(figures)
    charts = []
    for x, on_axis in by_axis.items():
        for name in CHARTED:
            if with_metric := [figures for figures in on_axis if name in figures.curves]:
                charts += _charts_of_metric(x, name, with_metric)
    return charts


def _title(name: str) -> str:
    if name in _TITLES:
        return _TITLES[name]
    unit = ", µs" if name.endswith("_us") else ""
    return f"{METRICS[name].chart}{unit}"


def _charts_of_metric(x: str | None, name: str, shown: list[Figures]) -> list[Chart]:
    """The charts that give every point of a metric a place: bars for one step, and otherwise lines."""
    section = section_of(x)
    key = chart_key(x, name)
    title = _title(name)
    if not x:
        return [BarChart(section, key, title)]
    steps = sorted({step for figures in shown for step in figures.curves[name]})
    if len(steps) == 1:
        point = next(point for point in shown[0].series.points if point.step == steps[0])
        return [BarChart(section, key, f"{title}, at {x}={point.result.label(x)}")]

    is_wide_from_zero = steps[0] == 0 and steps[-1] > _LINEAR_UP_TO * steps[1]
    log_x = steps[0] > 0 or is_wide_from_zero
    charts: list[Chart] = [LineChart(section, key, f"{title} (Step is {x})", log_x, log_y=name.endswith("time_us"))]
    if is_wide_from_zero:
        charts.append(BarChart(section, chart_key(x, name, at_zero=True), f"{title}, at {x}=0"))
    return charts


def _fields(figures: Figures) -> dict[_Field, str]:
    """A series' tags and settings, the most telling first. The code's hash tells least."""
    run, series = figures.run, figures.series
    tags = layout.baseline_tag(series) | layout.origin_tags(run)
    code = tags.pop(layout.CODE_TAG, None)
    fields = {_Field("tags", name): value for name, value in tags.items()}
    fields |= {_Field("params", name): value for name, value in layout.settings(run, series).items()}
    if device_name := layout.device_name(run, series):
        fields[_Field("tags", layout.DEVICE_NAME_TAG)] = device_name
    if code:
        fields[_Field("tags", layout.CODE_TAG)] = code
    return fields


def _differing_fields(series: list[tuple[str, dict[_Field, str]]]) -> list[_Field]:
    """The fields whose values are not the same in every run. Each series is given as its run's id and its fields."""
    values: dict[_Field, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for run_id, fields in series:
        for field, value in fields.items():
            values[field][run_id].add(value)
    run_ids = {run_id for run_id, _ in series}
    return [field for field, by_run in values.items() if len({frozenset(by_run[run_id]) for run_id in run_ids}) > 1]


def _differences(shown: list[Figures]) -> list[dict[_Field, str | None]]:
    """Map each series to its values of the fields in which its benchmark differs from run to run."""
    if len({figures.run.id for figures in shown}) < 2:
        return [{} for _ in shown]
    all_fields = [_fields(figures) for figures in shown]
    by_bench = defaultdict(list)
    for figures, fields in zip(shown, all_fields, strict=True):
        by_bench[figures.first.bench].append((figures.run.id, fields))
    differing = {bench: _differing_fields(series) for bench, series in by_bench.items()}
    return [
        {field: fields.get(field) for field in differing[figures.first.bench]}
        for figures, fields in zip(shown, all_fields, strict=True)
    ]
