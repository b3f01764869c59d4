"""Every call to MLflow's client. Only the child process imports this module, since that takes seconds."""

import contextlib
import os
import posixpath
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mlflow
import sqlalchemy
from mlflow import MlflowClient
from mlflow.entities import Experiment as StoredExperiment
from mlflow.entities import Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from runner.mlflow import http_errors, mlflow_internals, ownership
from runner.mlflow.ownership import LoggedRun
from runner.mlflow.schema import (
    AWAITS_RECORD_TAG,
    DELETING_TAG,
    METHOD_PARAMS,
    OWN_ARTIFACTS_TAG,
    PARENT_TAG,
    RECORD_FOLDER,
    REPLACED_TAG,
    REPLACING_TAG,
    RESULTS_ARTIFACT,
    RUN_NAME_TAG,
    RUN_TAG,
    Entry,
    Metrics,
    StoreSpec,
    relative_uri,
)

_METRICS_AT_ONCE = 800  # a server takes 1,000 metrics, params and tags in one request
_RUNS_AT_ONCE = 200
_OWN_ARTIFACTS = "local"  # the value of OWN_ARTIFACTS_TAG
_FILES_STAY = (
    "the server does not take files (--no-serve-artifacts), so they stay on the disk of the machine that made the "
    "copy, under {}. Its UI and other machines can read them only if they share that folder"
)

Page = tuple[list[LoggedRun], str | None]


def _create_database(database: Path) -> None:
    """Have MLflow create an SQLite store, unless there is one.

    Its migrations leave a broken file when they are cut short, so the file only gets its name once it is whole.
    """
    if database.exists() and database.stat().st_size:
        return
    draft = database.with_name(f".draft-{database.name}")
    for stale in (draft, Path(f"{draft}-journal"), Path(f"{database}-journal")):
        stale.unlink(missing_ok=True)
    MlflowClient(relative_uri(draft))
    os.replace(draft, database)


def _snapshot(database: Path) -> Path:
    """Copy an SQLite store to the temporary folder. Merely to open one, MLflow may migrate it."""
    if not database.is_file():
        raise LookupError("there is no such file")
    copy = Path(tempfile.mkdtemp(), database.name)
    source = sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True, timeout=60)
    with contextlib.closing(source), contextlib.closing(sqlite3.connect(copy)) as target:
        source.backup(target)
    return copy


def _check_database_server(uri: str, needs_tables: bool) -> None:
    """Connect once to a database server. MLflow would try for minutes, and not say why it fails."""
    with sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect() as connection:
        if needs_tables and not sqlalchemy.inspect(connection).has_table("experiments"):
            raise LookupError("the database holds no store of MLflow's")


def _has_value(tag: str, value: str, ending: str = "") -> str:
    """A filter for a tag's value, which may match more: it cannot escape quotes, and `_` matches any one character."""
    pattern = value.replace("'", "_").replace("\\", "_") + ending
    return f"tags.`{tag}` {'=' if pattern == value else 'LIKE'} '{pattern}'"


def _logged_run(run: Run) -> LoggedRun:
    return LoggedRun(
        id=run.info.run_id,
        status=run.info.status,
        start_ms=run.info.start_time,
        artifact_uri=run.info.artifact_uri,
        is_active=run.info.lifecycle_stage == "active",
        tags=run.data.tags,
        params=run.data.params,
    )


def _points(metrics: Metrics, start_ms: int) -> list[Metric]:
    """Stamp metrics with their run's start time. That tells them from the user's, and makes a repeat harmless."""
    return [Metric(name, value, start_ms, step) for name, value, step in metrics]


def _is_cut_short(part: Path, whole: Path) -> bool:
    """Whether one file is the beginning of a longer one."""
    with part.open("rb") as part_file, whole.open("rb") as whole_file:
        while block := part_file.read(1 << 20):
            if block != whole_file.read(len(block)):
                return False
        return bool(whole_file.read(1))


class Experiment:
    """An experiment in a store. Opening it creates whichever of the two is missing, unless `is_read_only`.

    `progress` is called before each call to MLflow. For an SQLite store, the process moves into its folder.
    """

    def __init__(self, spec: StoreSpec, progress: Callable[[], None], is_read_only: bool = False) -> None:
        self._progress = progress
        self._is_read_only = is_read_only
        self.takes_records = spec["uri"] is not None  # the default store lies beside the folders themselves
        uri = spec["uri"]
        database = Path(spec["database"]) if spec["database"] else None
        location = Path(spec["artifacts"]).as_uri() if spec["artifacts"] else None
        if database:
            database = _snapshot(database) if is_read_only else database
            os.chdir(database.parent)
            _create_database(database)
            uri = relative_uri(database)
        progress()
        if uri and location and not database:
            _check_database_server(uri, needs_tables=is_read_only)

        mlflow.set_tracking_uri(uri or "")  # artifact repositories look there, not at the client
        self._mlflow = MlflowClient(uri)
        if database and location and self._has_moved(location):
            mlflow_internals.mend_artifact_paths(database, location)
        if spec["experiment_id"]:
            experiment = self._open_by_id(spec["experiment_id"], spec["experiment"])
        else:
            experiment = self._open_by_name(spec["experiment"] or "", location)
        self.id = str(experiment.experiment_id)
        is_server = (uri or "").startswith(("http://", "https://"))
        stays_here = is_server and urlsplit(experiment.artifact_location).scheme in ("", "file")
        self.note_on_files = _FILES_STAY.format(experiment.artifact_location) if stays_here else None

    @property
    def _client(self) -> MlflowClient:
        self._progress()
        return self._mlflow

    def _has_moved(self, location: str) -> bool:
        """Whether an experiment whose files kernrig placed expects them anywhere but at `location`."""
        condition = f"tags.`{OWN_ARTIFACTS_TAG}` = '{_OWN_ARTIFACTS}'"
        token = None
        while True:
            page = self._client.search_experiments(ViewType.ALL, filter_string=condition, page_token=token)
            if any(experiment.artifact_location != location for experiment in page):
                return True
            token = page.token
            if not token:
                return False

    def _open_by_id(self, experiment_id: str, name: str | None) -> StoredExperiment:
        chosen = f"MLFLOW_EXPERIMENT_ID is {experiment_id}"
        try:
            experiment = self._client.get_experiment(experiment_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise LookupError(f"{chosen}, but the store has no such experiment") from None
        if experiment.lifecycle_stage != "active":
            raise LookupError(f"{chosen}, but that experiment has been deleted")
        if name not in (None, experiment.name):
            raise LookupError(
                f"{chosen}, which is {experiment.name!r}, but MLFLOW_EXPERIMENT_NAME is {name!r}. Unset one"
            )
        return experiment

    def _open_by_name(self, name: str, location: str | None) -> StoredExperiment:
        experiment = self._client.get_experiment_by_name(name)
        if experiment is not None and experiment.lifecycle_stage == "active":
            return experiment
        if self._is_read_only:
            raise LookupError(f"there is no experiment {name!r}. Name the one that has the runs: mlflow.experiment=")
        if experiment is None:
            return self._create(name, location)
        # A deleted experiment holds on to its name, and only an active one can be renamed.
        experiment_id = str(experiment.experiment_id)
        if not self._is_allowed(self._client.restore_experiment, experiment_id):
            raise LookupError(
                f"the experiment {name!r} has been deleted, and this user may not restore or rename it. "
                "Ask its owner to, or choose another with mlflow.experiment="
            )
        self._client.rename_experiment(experiment_id, f"{name[:400]} (deleted, {experiment_id})")
        self._client.delete_experiment(experiment_id)
        return self._create(name, location)

    def _create(self, name: str, location: str | None) -> StoredExperiment:
        tags = {OWN_ARTIFACTS_TAG: _OWN_ARTIFACTS} if location else {}
        try:
            return self._client.get_experiment(self._client.create_experiment(name, location, tags))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            experiment = self._client.get_experiment_by_name(name)  # another run was quicker
            if experiment is None:
                raise
            return experiment

    @staticmethod
    def _is_allowed(call: Callable[[str], None], stored_id: str) -> bool:
        """Delete or restore something, and tell whether this user may. The permission EDIT allows neither."""
        try:
            call(stored_id)
        except MlflowException as error:
            if http_errors.status_of(error) != 403:
                raise
            return False
        return True

    def tags(self) -> dict[str, str]:
        return dict(self._client.get_experiment(self.id).tags)

    def set_tag(self, name: str, value: str) -> None:
        self._client.set_experiment_tag(self.id, name, value)

    def delete_tag(self, name: str) -> None:
        with contextlib.suppress(MlflowException):  # another run was quicker, or an old server cannot
            self._client.delete_experiment_tag(self.id, name)

    def _page(self, condition: str, token: str | None, order: list[str] | None = None) -> Page:
        """One page of a search, and the next one's token. Deleted runs count, so deleting one moves no other."""
        page = self._client.search_runs([self.id], condition, ViewType.ALL, _RUNS_AT_ONCE, order, token)
        return [_logged_run(run) for run in page], page.token

    def _search(self, condition: str) -> list[LoggedRun]:
        runs: dict[str, LoggedRun] = {}  # a run that is added meanwhile makes a page repeat a row
        token = None
        while True:
            page, token = self._page(condition, token)
            runs |= {run.id: run for run in page}
            if not token:
                return list(runs.values())

    def runs_tagged(self, tag: str, value: str) -> list[LoggedRun]:
        """The runs whose tag has this value, deleted ones too."""
        return [run for run in self._search(_has_value(tag, value)) if run.tags.get(tag) == value]

    def runs_of_folder(self, folder_id: str) -> list[LoggedRun]:
        """The series of a run, or those of a sweep and of its jobs, deleted ones too."""
        runs = self._search(_has_value(RUN_TAG, folder_id, ending="%"))
        return [run for run in runs if run.folder_id == folder_id]

    def page_by_folder(self, token: str | None) -> Page:
        """One page of all series. Those of a folder stand together, and the newest folder is first."""
        return self._page(_has_value(RUN_TAG, "", ending="%"), token, [f"tags.`{RUN_TAG}` DESC"])

    def _log(self, run_id: str, points: list[Metric], params: dict[str, str], tags: dict[str, str]) -> None:
        """Log all three in one batch. Many points take several, so that each request has a timeout of its own."""
        while len(points) > _METRICS_AT_ONCE:
            self._client.log_batch(run_id, points[:_METRICS_AT_ONCE], synchronous=True)
            points = points[_METRICS_AT_ONCE:]
        self._client.log_batch(
            run_id,
            points,
            [Param(name, value) for name, value in params.items()],
            [RunTag(name, value) for name, value in tags.items()],
            synchronous=True,
        )

    def _set_run_tags(self, run_id: str, tags: dict[str, str]) -> None:
        self._log(run_id, [], {}, tags)

    def _create_run(self, entry: Entry, tags: dict[str, str]) -> LoggedRun:
        if self.takes_records:
            tags = tags | {AWAITS_RECORD_TAG: "at its end"}
        return _logged_run(self._client.create_run(self.id, entry["start_ms"], tags, entry["name"]))

    def _log_artifact(self, run_id: str, name: str, path: Path) -> None:
        with self._explaining_files():
            self._client.log_artifact(run_id, str(path), posixpath.dirname(name) or None)

    @contextlib.contextmanager
    def _explaining_files(self) -> Iterator[None]:
        """Say why a server's files are looked for on this machine, if that fails."""
        try:
            yield
        except (OSError, MlflowException) as error:
            if self.note_on_files and not http_errors.is_from_server(error):
                cause = error.strerror if isinstance(error, OSError) else None
                raise LookupError(f"{self.note_on_files} ({cause or 'a file is missing here'})") from None
            raise

    def attach(self, run: LoggedRun, name: str, data: bytes) -> None:
        """Add a file to a run's artifacts."""
        with tempfile.TemporaryDirectory(prefix="kernrig-") as folder:
            path = Path(folder, posixpath.basename(name))
            path.write_bytes(data)
            self._log_artifact(run.id, name, path)

    def _upload(self, run_id: str, entry: Entry) -> None:
        with tempfile.TemporaryDirectory(prefix="kernrig-") as folder:
            paths = {}
            for name, text in entry["texts"].items():
                path = paths[name] = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8", errors="replace")
            paths |= {name: Path(path) for name, path in entry["files"].items()}
            paths[RESULTS_ARTIFACT] = paths.pop(RESULTS_ARTIFACT)  # last: it marks the artifacts as whole
            for name, path in paths.items():
                self._log_artifact(run_id, name, path)

    def write(self, entry: Entry, unfinished: LoggedRun | None) -> None:
        """Log a series to a new run, or complete an `unfinished` one."""
        run = unfinished or self._create_run(entry, entry["tags"])
        params = {name: value for name, value in entry["params"].items() if name not in run.params}  # none can change
        self._log(run.id, _points(entry["metrics"], entry["start_ms"]), params, {})
        self._upload(run.id, entry)
        self._client.set_terminated(run.id, entry["status"], entry["end_ms"])  # last: it marks the run as whole

    def amend(self, run: LoggedRun, tags: dict[str, str], metrics: Metrics) -> None:
        """Set tags of a run and add metrics to it."""
        self._log(run.id, _points(metrics, run.start_ms), {}, tags)

    def replace(self, old: LoggedRun, entry: Entry, new: LoggedRun | None) -> LoggedRun:
        """Put a new run, or the one that is given, in the place of `old`. It gets the user's work but no results."""
        claim = {REPLACING_TAG: old.id, DELETING_TAG: old.id}
        if new:
            self._set_run_tags(new.id, claim)
        else:
            new = self._create_run(entry, entry["tags"] | claim)
        self.finish_replacing(new.id, entry)
        return new

    def finish_replacing(self, run_id: str, entry: Entry) -> None:
        """Delete the run that this one replaces, and move the user's work from there.

        The old run is deleted before it is read, since from then on nobody can change it. One that this user may
        not delete is retired instead.
        """
        tags = self._client.get_run(run_id).data.tags
        try:
            old = _logged_run(self._client.get_run(tags[REPLACING_TAG]))
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            old = None  # `mlflow gc` has erased it
        if DELETING_TAG in tags:
            if old:
                self._mark_and_delete(old, run_id)
            self._client.delete_tag(run_id, DELETING_TAG)
        if old:
            left = self._client.get_run(old.id)
            self._inherit(left, self._client.get_run(run_id), entry)
            if (old := _logged_run(left)).is_active:
                self._retire(old)
        self._client.delete_tag(run_id, REPLACING_TAG)

    def _mark_and_delete(self, old: LoggedRun, successor_id: str) -> None:
        # Where the user was quicker, the run is restored first, since only an active one can be marked.
        if not old.is_active and (REPLACED_TAG in old.tags or not self._is_allowed(self._client.restore_run, old.id)):
            return
        marks = {REPLACED_TAG: successor_id}
        if not ownership.has_users_name(old.tags):
            marks[RUN_NAME_TAG] = ownership.OLD_PREFIX + old.tags[RUN_NAME_TAG].removeprefix(ownership.OLD_PREFIX)
        self._set_run_tags(old.id, marks)
        if old.status == "RUNNING":
            self._client.set_terminated(old.id, "KILLED")
        self._is_allowed(self._client.delete_run, old.id)

    def _retire(self, old: LoggedRun) -> None:
        """Take a replaced run out of all views, and have even a name of the user's say that it is old."""
        name = old.tags[RUN_NAME_TAG].removeprefix(ownership.OLD_PREFIX)
        self._set_run_tags(old.id, {RUN_NAME_TAG: ownership.OLD_PREFIX + name})
        for tag in ownership.showing_tags(old.tags):
            self._client.delete_tag(old.id, tag)

    def _artifacts(self, run_id: str, folder: str | None = None) -> Iterator[str]:
        """The names of a run's files, at any depth."""
        for artifact in self._client.list_artifacts(run_id, folder):
            if artifact.is_dir:
                yield from self._artifacts(run_id, artifact.path)
            else:
                yield artifact.path

    def _repository(self, artifact_uri: str) -> Any:
        """A run's files. The client's own way to them would call a busy server's file missing."""
        self._progress()
        return get_artifact_repository(artifact_uri, self._mlflow.tracking_uri)

    def has_file(self, run: LoggedRun, name: str) -> bool:
        listed = self._repository(run.artifact_uri).list_artifacts(posixpath.dirname(name))
        return any(file.path == name for file in listed)

    @contextlib.contextmanager
    def downloaded(self, artifact_uri: str, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="kernrig-") as folder:
            with self._explaining_files():
                path = Path(self._repository(artifact_uri).download_artifacts(name, folder))
            yield path

    def _inherit(self, old: Run, new: Run, entry: Entry) -> None:
        """Copy the user's work to the new run. Where the user has worked on both, the new one's version stays.

        It is safe to repeat.
        """
        old_id = old.info.run_id
        artifacts = {name for name in self._artifacts(old_id) if not name.startswith(f"{RECORD_FOLDER}/")}
        results = []
        if RESULTS_ARTIFACT in artifacts:
            with self.downloaded(old.info.artifact_uri, RESULTS_ARTIFACT) as path:
                results = ownership.parse_results(path.read_bytes())
        self._inherit_data(old, new, entry, results)
        self._inherit_files(old, new, artifacts - ownership.result_files(results, entry))
        self._inherit_links(old, new)

    def _inherit_data(self, old: Run, new: Run, entry: Entry, old_results: ownership.StoredResults) -> None:
        """Copy the user's tags, params and metrics."""
        tags = {}
        for name, value in ownership.inherited_tags(old.data.tags, new.data.tags, entry, old_results).items():
            if value is None:
                self._client.delete_tag(new.info.run_id, name)
            else:
                tags[name] = value
        taken = {*(f"method.{name}" for name in METHOD_PARAMS), *entry["params"], *new.data.params}
        params = {name: value for name, value in old.data.params.items() if name not in taken}
        points = []
        for name in old.data.metrics:
            history = self._client.get_metric_history(old.info.run_id, name)
            points += [point for point in history if point.timestamp != old.info.start_time]
        self._log(new.info.run_id, points, params, tags)

    def _inherit_files(self, old: Run, new: Run, names: set[str]) -> None:
        """Copy these artifacts. One that the new run has is kept, unless a kill has cut it short."""
        if not names:
            return
        new_id = new.info.run_id
        present = set(self._artifacts(new_id))
        for name in sorted(names):
            with self.downloaded(old.info.artifact_uri, name) as old_file:
                if name in present:
                    with self.downloaded(new.info.artifact_uri, name) as new_file:
                        if not _is_cut_short(new_file, old_file):
                            continue
                self._log_artifact(new_id, name, old_file)

    def _inherit_links(self, old: Run, new: Run) -> None:
        """Link the old run's datasets, models and child runs to the new one."""
        new_id = new.info.run_id
        if old.inputs and (old.inputs.dataset_inputs or old.inputs.model_inputs):
            self._client.log_inputs(new_id, old.inputs.dataset_inputs, old.inputs.model_inputs)
        if old.outputs:
            linked = {model.model_id for model in new.outputs.model_outputs} if new.outputs else set()
            if models := [model for model in old.outputs.model_outputs if model.model_id not in linked]:
                self._client.log_outputs(new_id, models)
        for child in self.runs_tagged(PARENT_TAG, old.info.run_id):
            if child.is_active:
                self._set_run_tags(child.id, {PARENT_TAG: new_id})
