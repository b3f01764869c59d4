"""What a saved view shows: which series, under which names, and with which charts and columns."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Literal, NamedTuple

from runner.metrics import RATES
from runner.mlflow import layout, names
from runner.mlflow.curves import curves_of, jobs_beside, own_figures
from runner.mlflow.figures import CHARTED, LAST_AT_TAG, MEAN_SPEEDUP, WORST_RATIOS, Figures, chart_key, section_of
from runner.mlflow.mlflow_internals import RUNS_ON_A_PAGE, BarChart, Chart, Column, LineChart, view_state
from runner.mlflow.places import places_of
from runner.mlflow.schema import (
    AB_TAG,
    CAVEATS_TAG,
    CODE_TAG,
    COMMIT_TAG,
    DEVICE_NAME_TAG,
    MAX_VALUE,
    ORDER_TAG,
    PLACE_TAG,
    PREDICTION_TAG,
    REASON_TAG,
    RUN_TAG,
    STATUS_TAG,
    VERDICT_TAG,
    VIEW_KEY_PREFIX,
    VIEWS_TAG,
    WORST_CASE_TAG,
    Label,
    safe_key,
    safe_pairs,
    short_hash,
)
from runner.results.fit import FIT_METRICS
from runner.results.folder import Run

_MAX_COLUMNS = 8  # of axes, and of what tells runs apart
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
        by_folder = defaultdict(list)
        for run in runs:
            by_folder[run.folder_id].append(run)
        self._has_several_folders = len(by_folder) > 1
        folders = [(jobs, _series_of(jobs)) for jobs in map(jobs_beside, by_folder.values())]
        self._hides_skipped = any(not _is_skipped(figures) for _, series in folders for figures in series)
        self._is_crowded = sum(len(series) for _, series in folders) > RUNS_ON_A_PAGE

        ordered = [pair for jobs, series in folders for pair in self._with_orders(jobs, series)]
        chosen = {run.id for run in runs}
        lines = [(order, figures) for order, figures in ordered if any(part.run.id in chosen for part in figures.parts)]
        lines.sort(key=lambda line: line[0])
        self._is_partial = len(lines) < len(ordered)
        self._orders = [order for order, _ in lines]
        self._shown = [figures for _, figures in lines]
        self._tags = list(map(layout.view_tags, self._shown))
        self._differences = _differences(self._shown)
        self.run_ids = list(dict.fromkeys(figures.run.id for figures in self._shown))  # as MLflow's runs are tagged
        self.charts = _charts(self._shown)
        self.has_verdicts = any(figures.outcome for figures in self._shown)
        self.failed = [layout.series_id(figures) for figures in self._shown if layout.statuses(figures)[0] == "FAILED"]

    def _with_orders(self, jobs: list[Run], series: list[Figures]) -> list[tuple[str, Figures]]:
        """Pair a folder's series with the keys that they sort by, which are the same in every view."""
        shown = [figures for figures in series if not (self._hides_skipped and _is_skipped(figures))]
        orders = list(map(names.order, shown))
        if self._is_crowded:
            orders = [f"{place} {order}" for place, order in zip(places_of(jobs, shown), orders, strict=True)]
        return list(zip(orders, shown, strict=True))

    @property
    def key(self) -> str:
        """The beginning of the view's key. Keys sort by time, as ids do, so that the oldest views can be dropped."""
        ids = sorted(run.id for run in self._runs)
        time_digits = re.sub(r"[^0-9]", "", ids[-1])[:14]
        return f"{VIEW_KEY_PREFIX}{time_digits}-{short_hash(ids)[:6]}"

    @property
    def selects_by_key(self) -> bool:
        """Whether its series must be tagged with its key, since no filter on the run's id can select them."""
        mixes_jobs_and_curves = len({"/" in run_id for run_id in self.run_ids}) > 1
        is_odd = not re.fullmatch(r"[\w./-]+", self._runs[0].id)
        return self._has_several_folders or self._is_partial or mixes_jobs_and_curves or is_odd

    def labels(self) -> list[Label]:
        """How each series appears, in the view's order."""
        all_words = names.leading_words(self._shown, self._run_words())
        return [
            Label(
                identity=layout.identity_of(figures),
                folder=figures.run.folder_id,
                words=words,
                tags=tags | (safe_pairs({PLACE_TAG: order}) if self._is_crowded else {}),
                metrics=figures.for_views(),
            )
            for figures, order, words, tags in zip(self._shown, self._orders, all_words, self._tags, strict=True)
        ]

    def state(self) -> str:
        """The text that is saved. Older servers limit it to 5,000 characters, so the last charts may have to go."""
        columns = self._columns()
        order = Column("tags", PLACE_TAG if self._is_crowded else ORDER_TAG)
        charts = self.charts
        while True:
            text = view_state(self._filter(), order, columns, charts, compress_over=MAX_VALUE)
            if len(text) <= MAX_VALUE or not charts:
                return text
            charts = charts[: len(charts) * 9 // 10]

    def _filter(self) -> str:
        """The search that selects the view's series."""
        if self.selects_by_key:
            return f"tags.`{VIEWS_TAG}` LIKE '%{self.key}%'"
        if len(self.run_ids) > 1:
            search = f"tags.`{RUN_TAG}` LIKE '{self._runs[0].folder_id}/%'"
        else:
            search = f"tags.`{RUN_TAG}` = '{next(iter(self.run_ids), self._runs[0].id)}'"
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
            end_of_id = figures.run.folder_id.rpartition("-")[2]
            by_series.append(words or [f"#{end_of_id}"])
        return by_series

    def _columns(self) -> list[Column]:
        differing = dict.fromkeys(
            Column(field.part, safe_key(field.name)) for differences in self._differences for field in differences
        )
        columns = list(differing)[:_MAX_COLUMNS]
        if self.has_verdicts:  # the sides' names say how they differ
            columns = [Column("tags", VERDICT_TAG), Column("tags", WORST_CASE_TAG)]
            columns += [Column("metrics", name) for name in WORST_RATIOS]
            columns.append(Column("tags", AB_TAG))
        elif self.failed or not self._hides_skipped:
            columns.append(Column("tags", STATUS_TAG))
        for tag in (REASON_TAG, CAVEATS_TAG, PREDICTION_TAG):  # before the figures, which they qualify
            if any(tag in tags for tags in self._tags):
                columns.append(Column("tags", tag, is_text=True))
        columns += _figure_columns(self._shown)

        fixed_axes: dict[str, None] = {}
        for figures in self._shown:
            fixed_axes |= dict.fromkeys(axis for axis in figures.first.axes if axis != figures.x)
        params = ["bench", "device", *list(fixed_axes)[:_MAX_COLUMNS]]
        columns += [Column("params", safe_key(name)) for name in params]
        return list(dict.fromkeys(columns))


def _series_of(jobs: list[Run]) -> list[Figures]:
    return [*(figures for job in jobs for figures in own_figures(job)), *curves_of(jobs)]


def _is_skipped(figures: Figures) -> bool:
    return layout.statuses(figures)[1] == "skipped"


def _charted(shown: list[Figures]) -> list[str]:
    """The metrics that any of these series charts, with the users' own last."""
    present = dict.fromkeys(name for figures in shown for name in figures.charted)
    return [name for name in dict.fromkeys([*CHARTED, *present]) if name in present]


def _figure_columns(shown: list[Figures]) -> list[Column]:
    """The columns of figures: the mean speed-up, those at the largest x, each best with where it is, and the fit."""
    metrics = _charted(shown)
    columns = []
    if "speedup" in metrics:
        columns.append(Column("metrics", MEAN_SPEEDUP))
    if any(figures.x for figures in shown):
        columns.append(Column("tags", LAST_AT_TAG))
    columns += [Column("metrics", safe_key(name)) for name in metrics if name not in ("speedup", "ab.ratio")]
    for name in metrics:
        is_curve = any(len(figures.curves.get(name, ())) > 1 for figures in shown)
        if is_curve and name in ("time_us", *RATES) and name != "speedup":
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
        for name in _charted(on_axis):
            charts += _charts_of_metric(x, name, [figures for figures in on_axis if name in figures.charted])
    if len(shown) > RUNS_ON_A_PAGE:
        remark = f"best {RUNS_ON_A_PAGE} of {len(shown):,}"
        charts = [replace(chart, section=f"{chart.section}: {remark}") for chart in charts]
    return charts


def _charts_of_metric(x: str | None, name: str, shown: list[Figures]) -> list[Chart]:
    """The charts that give every point of a metric a place: bars for one step, and otherwise lines."""
    section = section_of(x)
    if not x:
        return [BarChart(section, chart_key(x, name))]
    steps = sorted({step for figures in shown for step in figures.curves[name]})
    is_wide_from_zero = len(steps) > 1 and steps[0] == 0 and steps[-1] > _LINEAR_UP_TO * steps[1]
    charts: list[Chart] = []
    if len(steps) > 1:
        log_x = steps[0] > 0 or is_wide_from_zero
        charts.append(LineChart(section, chart_key(x, name), log_x, log_y=name.endswith("time_us")))
    if len(steps) == 1 or is_wide_from_zero:
        labels = dict.fromkeys(figures.label_at(steps[0]) for figures in shown if steps[0] in figures.curves[name])
        charts += [BarChart(section, chart_key(x, name, label)) for label in labels]
    return charts


def _fields(figures: Figures) -> dict[_Field, str]:
    """A series' tags and settings, the most telling first. The code's hash tells least."""
    run, series = figures.run, figures.series
    tags = layout.baseline_tag(series) | layout.origin_tags(run)
    code = tags.pop(CODE_TAG, None)
    fields = {_Field("tags", name): value for name, value in tags.items()}
    fields |= {_Field("params", name): value for name, value in layout.settings(figures).items()}
    if device_name := layout.device_name(run, series):
        fields[_Field("tags", DEVICE_NAME_TAG)] = device_name
    if code:
        fields[_Field("tags", CODE_TAG)] = code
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
