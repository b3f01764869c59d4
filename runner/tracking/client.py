"""An experiment, through MLflow's own client."""

import contextlib
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import mlflow
import sqlalchemy
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from runner.tracking.entry import Entry, Metrics
from runner.tracking.experiment import OWN_ARTIFACTS_TAG, Amendment, Copy

_BATCH = 800  # a server takes 1,000 metrics, params and tags in one request


def check_database_server(uri: str) -> None:
    """MLflow would try for minutes and not say why it fails."""
    sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()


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
            page = self._client.search_runs([self.id], condition, max_results=200, page_token=token)
            for run in page:
                if run.data.tags.get(tag) == value:
                    info = run.info
                    yield Copy(info.run_id, info.status, info.start_time, info.artifact_uri, run.data.tags)
            if not (token := page.token):
                return

    def copies(self, tag: str, values: list[str]) -> list[Copy]:
        return [copy for value in values for copy in self._tagged(tag, value)]

    def _log(self, run_id: str, start_ms: int, metrics: Metrics, params: dict[str, str], tags: dict[str, str]) -> None:
        # With a fixed timestamp, MLflow takes a metric that is logged again for the one it has.
        left = [Metric(name, value, start_ms, step) for name, value, step in metrics]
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
            for name, path in (files | {name: Path(path) for name, path in entry["files"].items()}).items():
                self._client.log_artifact(run_id, str(path), posixpath.dirname(name) or None)

    def write(self, entries: list[tuple[Entry, Copy | None]]) -> None:
        for entry, unfinished in entries:
            if unfinished:
                run_id = unfinished.id
            else:
                run_id = self._client.create_run(self.id, entry["start_ms"], entry["tags"], entry["name"]).info.run_id
            self._log(run_id, entry["start_ms"], entry["metrics"], entry["params"], {})
            self._upload(run_id, entry)
            self._client.set_terminated(run_id, entry["status"], entry["end_ms"])  # last: it marks the copy as whole

    def amend(self, amendments: list[Amendment]) -> None:
        for copy, tags, metrics in amendments:
            self._log(copy.id, copy.start_ms, metrics, {}, tags)

    def delete(self, copy: Copy) -> None:
        if copy.status == "RUNNING":
            self._client.set_terminated(copy.id, "KILLED")
        self._client.delete_run(copy.id)

    def tag_names(self) -> list[str]:
        return list(self._client.get_experiment(self.id).tags)

    def set_tag(self, name: str, value: str) -> None:
        self._client.set_experiment_tag(self.id, name, value)

    def delete_tag(self, name: str) -> None:
        with contextlib.suppress(MlflowException):  # another run was quicker, or an old server cannot
            self._client.delete_experiment_tag(self.id, name)
