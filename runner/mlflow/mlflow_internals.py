"""What kernrig knows of MLflow beyond its public interface.

The UI's saved views, links and colours have formats of its own, which tests/mlflow/test_ui.py holds against a browser.

MLflow stores the paths of artifacts as absolute, and its client cannot change them. So they are changed with SQL, in a
store that has moved and in the temporary copy of a read-only one. Nothing is logged that way.
"""

import base64
import contextlib
import importlib.util
import json
import shutil
import sqlite3
import uuid
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from runner.mlflow.schema import OWN_ARTIFACTS_TAG, SERIES_TAG, is_whole, local_folder

COLOUR_TAG = "mlflow.runColor"  # of a run's line
VIEW_TAG_PREFIX = "mlflow.sharedViewState."  # a saved view is a tag of the experiment, named by this and its key
RUNS_ON_A_PAGE = 100  # the table and its charts have no more until the user asks for them
_TEXT_WIDTH = 300  # pixels of a column of sentences
_WORKFLOW = "workflowType=machine_learning"  # without it, a new browser lands on the GenAI pages
_OTHER_METRICS = "Model metrics"  # the section where the UI makes a chart for each metric that has none
_BUSY_TIMEOUT_S = 20  # as MLflow's own


class Column(NamedTuple):
    """A column of the UI's table of runs."""

    part: Literal["tags", "params", "metrics"]
    key: str
    is_text: bool = False


@dataclass(frozen=True)
class BarChart:
    """A chart with a bar for each run that has the metric."""

    section: str
    metric: str


@dataclass(frozen=True)
class LineChart:
    """A chart with a line over the steps for each run that has the metric."""

    section: str
    metric: str
    log_x: bool
    log_y: bool


Chart = BarChart | LineChart


def has_ui() -> bool:
    """Whether the installed MLflow has the UI's files, which mlflow-skinny lacks."""
    spec = importlib.util.find_spec("mlflow")
    if spec is None or spec.origin is None:
        return False
    return (Path(spec.origin).parent / "server/js/build").is_dir()


def workspace_of(experiment_id: str) -> str | None:
    """An experiment's workspace, if its server has workspaces. Only the client's store knows whether it has."""
    import mlflow

    if not mlflow.get_tracking_uri().startswith("http"):
        return None
    client = mlflow.MlflowClient()
    if not getattr(client._tracking_client.store, "supports_workspaces", False):
        return None
    return str(client.get_experiment(experiment_id).workspace)


class Pages(NamedTuple):
    """The links into one experiment of the UI at `base`."""

    base: str
    experiment_id: str
    workspace: str | None

    def _link(self, path: str = "", query: str = "") -> str:
        workspace = f"&workspace={self.workspace}" if self.workspace else ""
        return f"{self.base}/#/experiments/{self.experiment_id}/runs{path}?{query}{_WORKFLOW}{workspace}"

    def experiment(self) -> str:
        return self._link()

    def run(self, run_id: str) -> str:
        return self._link(f"/{run_id}")

    def view(self, key: str, *, charts: bool) -> str:
        """The link to a saved view, which opens on its charts or on its table."""
        return self._link(query=f"viewStateShareKey={key}&compareRunsMode={'CHART' if charts else 'TABLE'}&")


def _column_id(column: Column) -> str:
    return f"{column.part}.`{column.key}`"


def _section_state(name: str, is_open: bool) -> dict[str, Any]:
    # With two columns, a laptop's screen leaves each chart 180 px.
    return {"uuid": name, "name": name, "display": is_open, "isReordered": True, "columns": 1, "cardHeight": 440}


def _chart_state(chart: Chart) -> dict[str, Any]:
    state = {
        "uuid": chart.metric,
        "type": "BAR",
        "metricSectionId": chart.section,
        "metricKey": chart.metric,
    }
    if isinstance(chart, BarChart):
        return state
    return state | {
        "type": "LINE",
        "selectedMetricKeys": [chart.metric],
        "xAxisKey": "step",
        "xAxisScaleType": "log" if chart.log_x else "linear",
        "scaleType": "log" if chart.log_y else "linear",
        "useGlobalXaxisKey": False,
        "lineSmoothness": 0,
        "range": {},
        "selectedXAxisMetricKey": "",
        "yAxisKey": "metric",
        "yAxisExpressions": [],
        "displayPoints": True,
    }


def view_state(search: str, order_by: Column, columns: list[Column], charts: list[Chart], compress_over: int) -> str:
    """The text of a saved view of the runs that `search` selects. The UI also reads one that is compressed."""
    column_ids = [_column_id(column) for column in columns]
    sections = [_section_state(name, is_open=True) for name in dict.fromkeys(chart.section for chart in charts)]
    state = {
        "searchFilter": search,
        "runsHiddenMode": "SHOW_ALL",
        "orderByKey": _column_id(order_by),
        "orderByAsc": True,
        "selectedColumns": column_ids,
        "columnOrder": column_ids,
        "columnWidths": {_column_id(column): _TEXT_WIDTH for column in columns if column.is_text},
        "isAccordionReordered": True,
        "compareRunSections": [*sections, _section_state(_OTHER_METRICS, is_open=False)],
        "compareRunCharts": [_chart_state(chart) for chart in charts],
    }
    text = json.dumps(state, separators=(",", ":"))
    if len(text) <= compress_over:
        return text
    return "deflate;" + base64.b64encode(zlib.compress(text.encode(), 9)).decode()


@contextlib.contextmanager
def _transaction(database: Path) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(database, timeout=_BUSY_TIMEOUT_S)) as connection, connection:
        yield connection


def mend_artifact_paths(database: Path, location: str) -> None:
    """Point kernrig's experiments and their runs at `location`.

    After a move, MLflow would otherwise list no files and recreate the old folder.
    """
    with _transaction(database) as connection:
        moved = connection.execute(
            "SELECT experiment_id, artifact_location FROM experiments JOIN experiment_tags USING (experiment_id) "
            "WHERE key = ? AND artifact_location != ?",
            (OWN_ARTIFACTS_TAG, location),
        ).fetchall()
        for experiment_id, old_location in moved:
            values = {"id": experiment_id, "old": old_location, "new": location}
            connection.execute(
                "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1) "
                "WHERE experiment_id = :id AND substr(artifact_uri, 1, length(:old)) = :old",
                values,
            )
            connection.execute("UPDATE experiments SET artifact_location = :new WHERE experiment_id = :id", values)


def _copy_files(source: Path, target: Path) -> None:
    """Copy a tree's files without their permissions, which `shutil.copytree` would leave read-only."""
    for path in source.rglob("*"):
        if path.is_file():
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def divert_artifacts(database: Path, folder: Path) -> None:
    """Have all new files go to `folder`. A run that kernrig would add files to moves there, with those that it has."""
    with _transaction(database) as connection:
        connection.execute("UPDATE experiments SET artifact_location = ?", (folder.as_uri(),))
        query = "SELECT run_uuid, status, artifact_uri FROM runs JOIN tags USING (run_uuid) WHERE key = ?"
        for run_id, status, artifact_uri in connection.execute(query, (SERIES_TAG,)).fetchall():
            if is_whole(status, artifact_uri):
                continue
            target = folder / uuid.uuid4().hex / "artifacts"
            if source := local_folder(artifact_uri):
                _copy_files(source, target)
            connection.execute("UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", (target.as_uri(), run_id))


def refuse_changes(database: Path) -> None:
    """Make every later change to a temporary copy fail, so that the UI accepts no note that would be lost with it."""
    refusal = "SELECT RAISE(ABORT, 'This store is read-only, so the change was not saved')"
    with _transaction(database) as connection:
        connection.execute("BEGIN")
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        for number, (name,) in enumerate(connection.execute(query).fetchall()):
            table = '"{}"'.format(name.replace('"', '""'))
            for event in ("INSERT", "UPDATE", "DELETE"):
                trigger = f"read_only_{number}_{event}"
                connection.execute(f"CREATE TRIGGER {trigger} BEFORE {event} ON {table} BEGIN {refusal}; END")
