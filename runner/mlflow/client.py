"""An experiment, through MLflow's own client."""

import contextlib
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import mlflow
import sqlalchemy
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from runner.mlflow import ownership
from runner.mlflow.entry import DELETING_TAG, METHOD_PARAMS, REPLACED_TAG, REPLACING_TAG, RUN_NAME_TAG, Entry, Metrics
from runner.mlflow.experiment import OWN_ARTIFACTS_TAG, Amendment, Copy

_BATCH = 800  # a server takes 1,000 metrics, params and tags in one request
_PARENT_TAG = "mlflow.parentRunId"


def check_database_server(uri: str) -> None:
    """MLflow would try for minutes and not say why it fails."""
    sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()


def _as_copy(run: Run) -> Copy:
    info = run.info
    is_active = info.lifecycle_stage == "active"
    return Copy(info.run_id, info.status, info.start_time, info.artifact_uri, is_active, run.data.tags, run.data.params)


def _points(metrics: Metrics, start_ms: int) -> list[Metric]:
    """Ours all bear the run's start time. That tells them from the user's, and makes it harmless to log one twice."""
    return [Metric(name, value, start_ms, step) for name, value, step in metrics]


def _is_cut_short(part: Path, whole: Path) -> bool:
    with part.open("rb") as first, whole.open("rb") as second:
        while block := first.read(1 << 20):
            if block != second.read(len(block)):
                return False
        return bool(second.read(1))


class ClientExperiment:
    id: str

    def __init__(self, uri: str | None, progress: Callable[[], None]) -> None:
        """`progress` is called before each request."""
        self._progress = progress
        mlflow.set_tracking_uri(uri or "")  # artifact repositories look there, not at the client
        self._mlflow = MlflowClient(uri)

    @property
    def _client(self) -> MlflowClient:
        self._progress()
        return self._mlflow

    def has_moved(self, location: str) -> bool:
        """Whether an experiment whose files kernrig placed expects them anywhere but at `location`."""
        own = self._client.search_experiments(ViewType.ALL, filter_string=f"tags.`{OWN_ARTIFACTS_TAG}` LIKE '%'")
        return bool(own.token) or any(experiment.artifact_location != location for experiment in own)

    def open_by_id(self, experiment_id: str, name: str | None) -> None:
        chosen = f"MLFLOW_EXPERIMENT_ID is {experiment_id}"
        try:
            found = self._client.get_experiment(experiment_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise LookupError(f"{chosen}, but the store has no such experiment") from None
        if found.lifecycle_stage != "active":
            raise LookupError(f"{chosen}, but that experiment has been deleted")
        if name not in (None, found.name):
            raise LookupError(f"{chosen}, which is {found.name!r}, but MLFLOW_EXPERIMENT_NAME is {name!r}. Unset one")
        self.id = found.experiment_id

    def open_by_name(self, name: str, location: str | None) -> None:
        found = self._client.get_experiment_by_name(name)
        if found and found.lifecycle_stage != "active":
            # A deleted experiment holds on to its name, and only an active one can be renamed.
            self._client.restore_experiment(found.experiment_id)
            self._client.rename_experiment(found.experiment_id, f"{name[:400]} (deleted, {found.experiment_id})")
            self._client.delete_experiment(found.experiment_id)
            found = None
        self.id = found.experiment_id if found else self._create(name, location)

    def _create(self, name: str, location: str | None) -> str:
        try:
            return self._client.create_experiment(name, location, {OWN_ARTIFACTS_TAG: "local"} if location else {})
        except MlflowException as error:
            if error.error_code == "RESOURCE_ALREADY_EXISTS" and (found := self._client.get_experiment_by_name(name)):
                return str(found.experiment_id)  # another run was quicker
            raise

    def _tagged(self, tag: str, value: str) -> Iterator[Copy]:
        token = None
        pattern = value.replace("'", "_").replace("\\", "_")  # filters cannot escape these, and `_` matches any one
        condition = f"tags.`{tag}` {'=' if pattern == value else 'LIKE'} '{pattern}'"
        while True:
            page = self._client.search_runs([self.id], condition, ViewType.ALL, max_results=200, page_token=token)
            yield from (_as_copy(run) for run in page if run.data.tags.get(tag) == value)
            if not (token := page.token):
                return

    def copies(self, tag: str, values: list[str]) -> list[Copy]:
        return [copy for value in values for copy in self._tagged(tag, value)]

    def _log(self, run_id: str, metrics: list[Metric], params: dict[str, str], tags: dict[str, str]) -> None:
        left = list(metrics)
        while len(left) > _BATCH:
            self._client.log_batch(run_id, left[:_BATCH], synchronous=True)
            del left[:_BATCH]
        last = [Param(*pair) for pair in params.items()], [RunTag(*pair) for pair in tags.items()]
        self._client.log_batch(run_id, left, *last, synchronous=True)

    def _upload(self, run_id: str, entry: Entry) -> None:
        with tempfile.TemporaryDirectory(prefix="kernrig-") as folder:
            files = {name: Path(folder, name) for name in entry["texts"]}
            for name, text in entry["texts"].items():
                files[name].parent.mkdir(parents=True, exist_ok=True)
                files[name].write_text(text, encoding="utf-8", errors="replace")
            files |= {name: Path(path) for name, path in entry["files"].items()}
            files["results.jsonl"] = files.pop("results.jsonl")  # last: it marks the artifacts as whole
            for name, path in files.items():
                self._client.log_artifact(run_id, str(path), posixpath.dirname(name) or None)

    def write(self, entry: Entry, unfinished: Copy | None) -> None:
        copy = unfinished or _as_copy(self._client.create_run(self.id, entry["start_ms"], entry["tags"], entry["name"]))
        params = {name: value for name, value in entry["params"].items() if name not in copy.params}
        self._log(copy.id, _points(entry["metrics"], entry["start_ms"]), params, {})
        self._upload(copy.id, entry)
        self._client.set_terminated(copy.id, entry["status"], entry["end_ms"])  # last: it marks the copy as whole

    def amend(self, amendments: list[Amendment]) -> None:
        for copy, tags, metrics in amendments:
            self._log(copy.id, _points(metrics, copy.start_ms), {}, tags)

    def replace(self, old: Copy, entry: Entry, new: Copy | None = None) -> Copy:
        """Put a new run, or the one that is given, in the place of `old`. It gets the user's work but no results."""
        claim = {REPLACING_TAG: old.id, DELETING_TAG: old.id}
        if new:
            self._log(new.id, [], {}, claim)
        else:
            new = _as_copy(self._client.create_run(self.id, entry["start_ms"], entry["tags"] | claim, entry["name"]))
        self.finish_replacing(new.id, entry)
        return new

    def finish_replacing(self, run_id: str, entry: Entry) -> None:
        """The old run is deleted before it is read, since from then on nobody can change it."""
        tags = self._client.get_run(run_id).data.tags
        try:
            old = _as_copy(self._client.get_run(tags[REPLACING_TAG]))
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            old = None  # `mlflow gc` has erased it
        if DELETING_TAG in tags:
            if old:
                self._retire(old, run_id)
            self._client.delete_tag(run_id, DELETING_TAG)
        if old:
            self._inherit(self._client.get_run(old.id), self._client.get_run(run_id), entry)
        self._client.delete_tag(run_id, REPLACING_TAG)

    def _retire(self, old: Copy, successor: str) -> None:
        if REPLACED_TAG in old.tags and not old.is_active:
            return
        if not old.is_active:  # the user was quicker, and only an active run can be marked
            self._client.restore_run(old.id)
        marks = {REPLACED_TAG: successor}
        if not ownership.has_users_name(old.tags):
            marks[RUN_NAME_TAG] = ownership.OLD_PREFIX + old.tags[RUN_NAME_TAG].removeprefix(ownership.OLD_PREFIX)
        self._log(old.id, [], {}, marks)
        if old.status == "RUNNING":
            self._client.set_terminated(old.id, "KILLED")
        self._client.delete_run(old.id)

    def _artifacts(self, run_id: str, folder: str | None = None) -> Iterator[str]:
        for info in self._client.list_artifacts(run_id, folder):
            yield from self._artifacts(run_id, info.path) if info.is_dir else [info.path]

    @contextlib.contextmanager
    def _downloaded(self, run_id: str, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="kernrig-") as folder:
            yield Path(self._client.download_artifacts(run_id, name, folder))

    def _inherit(self, old: Run, new: Run, entry: Entry) -> None:
        """Safe to repeat. Where the user has worked on both runs, the new one's version stays."""
        old_id, new_id = old.info.run_id, new.info.run_id
        names, results = set(self._artifacts(old_id)), []
        if "results.jsonl" in names:
            with self._downloaded(old_id, "results.jsonl") as path:
                results = ownership.parse_results(path.read_bytes())

        tags = ownership.inherited_tags(old.data.tags, new.data.tags, entry, results)
        for name in [name for name, value in tags.items() if value is None]:
            self._client.delete_tag(new_id, name)
        taken = {*(f"method.{name}" for name in METHOD_PARAMS), *entry["params"], *new.data.params}
        params = {name: value for name, value in old.data.params.items() if name not in taken}
        history = (point for name in old.data.metrics for point in self._client.get_metric_history(old_id, name))
        metrics = [point for point in history if point.timestamp != old.info.start_time]
        self._log(new_id, metrics, params, {name: value for name, value in tags.items() if value is not None})

        self._inherit_files(old_id, new_id, names - ownership.result_files(results, entry))
        self._inherit_links(old, new)

    def _inherit_files(self, old_id: str, new_id: str, names: set[str]) -> None:
        present = set(self._artifacts(new_id)) if names else set()
        for name in sorted(names):
            with self._downloaded(old_id, name) as path:
                if name in present:
                    with self._downloaded(new_id, name) as other:
                        if not _is_cut_short(other, path):
                            continue
                self._client.log_artifact(new_id, str(path), posixpath.dirname(name) or None)

    def _inherit_links(self, old: Run, new: Run) -> None:
        """Datasets, models and child runs."""
        run_id = new.info.run_id
        if old.inputs and (old.inputs.dataset_inputs or old.inputs.model_inputs):
            self._client.log_inputs(run_id, old.inputs.dataset_inputs, old.inputs.model_inputs)
        linked = {model.model_id for model in new.outputs.model_outputs} if new.outputs else set()
        if old.outputs and (models := [model for model in old.outputs.model_outputs if model.model_id not in linked]):
            self._client.log_outputs(run_id, models)
        for child in self.copies(_PARENT_TAG, [old.info.run_id]):
            if child.is_active:
                self._log(child.id, [], {}, {_PARENT_TAG: run_id})

    def tags(self) -> dict[str, str]:
        return dict(self._client.get_experiment(self.id).tags)

    def set_tag(self, name: str, value: str) -> None:
        self._client.set_experiment_tag(self.id, name, value)

    def delete_tag(self, name: str) -> None:
        with contextlib.suppress(MlflowException):  # another run was quicker, or an old server cannot
            self._client.delete_experiment_tag(self.id, name)
