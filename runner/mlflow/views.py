"""Saved views, which open MLflow's UI on overlaid curves. Their format is the UI's own, so a browser test guards it."""

import base64
import hashlib
import json
import re
import zlib
from typing import Any

from runner.mlflow import charts, layout, naming
from runner.mlflow.differences import differences
from runner.mlflow.entry import ORDER_TAG, REASON_TAG, RUN_TAG, STATUS_TAG, VIEWS_TAG, Look
from runner.mlflow.figures import CHARTED, LAST_AT_TAG, MEAN_SPEEDUP, Figures, figures_of
from runner.mlflow.keys import MAX_VALUE, safe_key
from runner.results.folder import Run
from runner.results.series import gather_series

_MAX_COLUMNS = 8  # of axes, and of what tells runs apart


def _folder_id(run: Run) -> str:
    return run.id.partition("/")[0]


def _packed(state: dict[str, Any]) -> str:
    """The UI also reads a view that is compressed."""
    text = json.dumps(state, separators=(",", ":"))
    return text if len(text) <= MAX_VALUE else f"deflate;{base64.b64encode(zlib.compress(text.encode(), 9)).decode()}"


class View:
    """The series of some runs, overlaid. One that was wholly skipped is left out."""

    def __init__(self, runs: list[Run]) -> None:
        self._runs = runs
        everything = [figures for run in runs for figures in figures_of(run, gather_series(run.results))]
        shown = [figures for figures in everything if layout.statuses(figures.series)[1] != "skipped"]
        self._hides_skipped = bool(shown)
        self._shown = sorted(shown or everything, key=naming.order)
        self._differences = differences(self._shown)
        self.charts = charts.charts(shown)
        self.failed = [
            layout.series_id(figures.run, figures.series) for figures in shown if layout.first_failure(figures.series)
        ]

    @property
    def key(self) -> str:
        """Keys sort by time, as ids do, so that the oldest views can be dropped."""
        ids = sorted(run.id for run in self._runs)
        digest = hashlib.sha256("\n".join(ids).encode()).hexdigest()[:6]
        return f"kernrig-{re.sub(r'[^0-9]', '', ids[-1])[:14]}-{digest}"

    @property
    def _has_several_folders(self) -> bool:
        return len(set(map(_folder_id, self._runs))) > 1

    @property
    def needs_marks(self) -> bool:
        """Whether no filter on the run's id can select its series."""
        return self._has_several_folders or not re.fullmatch(r"[\w./-]+", self._runs[0].id)

    def _filter(self) -> str:
        if self.needs_marks:
            return f"tags.`{VIEWS_TAG}` LIKE '%{self.key}%'"
        first = self._runs[0]
        match = f"= '{first.id}'" if len(self._runs) == 1 else f"LIKE '{_folder_id(first)}/%'"
        return f"tags.`{RUN_TAG}` {match}" + (f" AND tags.`{STATUS_TAG}` != 'skipped'" if self._hides_skipped else "")

    def _marks(self) -> list[list[str]]:
        """The jobs of one sweep are told apart by what was swept, which their names have anyway."""
        if not self._has_several_folders:
            return [[] for _ in self._shown]
        return [
            [trait.word(value) for trait, value in own.items() if value is not None]
            or [f"#{_folder_id(figures.run).rpartition('-')[2]}"]
            for figures, own in zip(self._shown, self._differences, strict=True)
        ]

    def looks(self) -> list[Look]:
        return [
            Look(
                identity=layout.identity_of(figures),
                name=name,
                tags=layout.view_tags(figures),
                metrics=figures.for_views(),
            )
            for figures, name in zip(self._shown, naming.names(self._shown, self._marks()), strict=True)
        ]

    def _columns(self) -> list[str]:
        traits = dict.fromkeys(trait.column for own in self._differences for trait in own)
        firsts = [figures.series.points[0].result for figures in self._shown]
        axes = dict.fromkeys(axis for first in firsts for axis in first.axes if axis != first.x)
        params = dict.fromkeys(["bench", "device", *map(safe_key, list(axes)[:_MAX_COLUMNS])])
        return [
            *list(traits)[:_MAX_COLUMNS],
            *([f"tags.`{STATUS_TAG}`", f"tags.`{REASON_TAG}`"] if self.failed else []),
            *_figure_columns(self._shown),
            *(f"params.`{name}`" for name in params),
        ]

    def state(self) -> str:
        """What is saved. Older servers limit it to 5,000 characters, so the last charts may have to go."""
        columns = list(dict.fromkeys(self._columns()))
        kept = list(self.charts)
        while True:
            state = {
                "searchFilter": self._filter(),
                "runsHiddenMode": "SHOW_ALL",
                "orderByKey": f"tags.`{ORDER_TAG}`",
                "orderByAsc": True,
                "selectedColumns": columns,
                "columnOrder": columns,
                "isAccordionReordered": True,
                "compareRunSections": charts.sections(kept),
                "compareRunCharts": kept,
            }
            if len(text := _packed(state)) <= MAX_VALUE or not kept:
                return text
            del kept[len(kept) * 9 // 10 :]


def _figure_columns(shown: list[Figures]) -> list[str]:
    """First those that compare: the mean speed-up, and the figures at the largest x. Each best says where it is."""
    names = [name for name in CHARTED if any(name in figures.curves for figures in shown)]
    columns = [f"metrics.`{MEAN_SPEEDUP}`"] if "speedup" in names else []
    if any(figures.x for figures in shown):
        columns.append(f"tags.`{LAST_AT_TAG}`")
    columns += [f"metrics.`{name}`" for name in names if name != "speedup"]
    for name in names:
        has_best = name not in ("speedup", "ab.ratio", "profiled_time_us")
        if has_best and any(len(figures.curves.get(name, ())) > 1 for figures in shown):
            columns += [f"metrics.`best.{name}`", f"tags.`best.{name}.at`"]
    return columns
