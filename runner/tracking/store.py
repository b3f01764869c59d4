"""The operations on MLflow. Each may be cut short at any point, and is safe to repeat."""

import contextlib
import json
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import mlflow
import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, Run
from mlflow.exceptions import MlflowException

from runner.tracking import sqlite
from runner.tracking.address import relative_uri
from runner.tracking.entry import DIGEST_TAG, RUN_TAG, SERIES_TAG, STATUS_TAG, VIEW_TAG, Entry

_BATCH = 900  # a server takes 1,000 metrics and params in one request
_KEPT_VIEWS = 100  # they are tags of the experiment, which the UI loads whole
_MAX_LISTED_RUNS = 300  # more ids would not fit in a tag


class Store:
    def __init__(
        self, uri: str | None, database: str | None, artifacts: str | None, progress: Callable[[], None]
    ) -> None:
        """`progress` is called before each request."""
        self._progress = progress
        self._location = Path(artifacts).as_uri() if artifacts else None
        self._lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self._experiment_id = ""
        if database:
            path = Path(database)
            path.parent.mkdir(parents=True, exist_ok=True)
            os.chdir(path.parent)
            uri = relative_uri(path)
            self._lock = FileLock(path.with_name(f".{path.name}.lock"))
        elif uri and artifacts:
            # A database server. MLflow would try for minutes and not say why it fails.
            sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()
        mlflow.set_tracking_uri(uri or "")  # artifact repositories look there, not at the client
        with self._lock:
            if database:
                sqlite.create(path)
            self._mlflow = MlflowClient(uri)
            if database and artifacts:
                sqlite.mend_artifact_paths(path, Path(artifacts))

    @property
    def _client(self) -> MlflowClient:
        self._progress()
        return self._mlflow

    def open_experiment(self, name: str) -> str:
        with self._lock:
            found: Experiment | None = self._client.get_experiment_by_name(name)
            if found and found.lifecycle_stage != "active":
                # A deleted experiment holds on to its name, and only an active one can be renamed.
                self._client.restore_experiment(found.experiment_id)
                self._client.rename_experiment(found.experiment_id, f"{name[:400]} (deleted, {found.experiment_id})")
                self._client.delete_experiment(found.experiment_id)
                found = None
            self._experiment_id = found.experiment_id if found else self._create_experiment(name)
        return self._experiment_id

    def _create_experiment(self, name: str) -> str:
        tags = {sqlite.OWN_ARTIFACTS_TAG: "local"} if self._location else {}
        try:
            return self._client.create_experiment(name, self._location, tags)
        except MlflowException as error:
            if error.error_code == "RESOURCE_ALREADY_EXISTS" and (found := self._client.get_experiment_by_name(name)):
                return str(found.experiment_id)  # another run was quicker
            raise

    def _tagged(self, tag: str, value: str) -> Iterator[Run]:
        token = None
        pattern = value.replace("'", "_").replace("\\", "_")  # filters cannot escape these, and `_` matches any one
        condition = f"tags.`{tag}` {'=' if pattern == value else 'LIKE'} '{pattern}'"
        while True:
            page = self._client.search_runs([self._experiment_id], condition, max_results=200, page_token=token)
            yield from (run for run in page if run.data.tags.get(tag) == value)
            if not (token := page.token):
                return

    def _keep(self, runs: list[Run], digests: dict[str, str]) -> dict[str, Run]:
        """One current copy of each series. Stale ones are deleted, since MLflow cannot take back a metric."""
        kept: dict[str, Run] = {}
        for run in sorted(runs, key=lambda run: (not _is_whole(run), run.info.run_id)):
            series = run.data.tags.get(SERIES_TAG)
            if series is None:
                continue
            if series not in kept and digests.get(series) == run.data.tags.get(DIGEST_TAG):
                kept[series] = run
            else:
                if run.info.status == "RUNNING":
                    self._client.set_terminated(run.info.run_id, "KILLED")
                self._client.delete_run(run.info.run_id)
        return kept

    def reconcile(self, run_id: str, digests: dict[str, str]) -> list[str]:
        """Delete the copies that the folder no longer bears out, and give the series that need no copying."""
        with self._lock:
            kept = self._keep(list(self._tagged(RUN_TAG, run_id)), digests)
        return [series for series, run in kept.items() if _is_whole(run)]

    def put(self, entry: Entry) -> bool:
        """False if it was there already."""
        series = entry["tags"][SERIES_TAG]
        with self._lock:
            run = self._keep(list(self._tagged(SERIES_TAG, series)), {series: entry["tags"][DIGEST_TAG]}).get(series)
            if run and _is_whole(run):
                return False
            run = run or self._client.create_run(self._experiment_id, entry["start_ms"], entry["tags"], entry["name"])
            run_id = run.info.run_id
            # With a fixed timestamp, MLflow takes a metric that is logged again for the one it has.
            metrics = [Metric(name, value, entry["start_ms"], step) for name, value, step in entry["metrics"]]
            params = [Param(name, value) for name, value in entry["params"].items()]
            for start in range(0, max(len(metrics), 1), _BATCH):
                batch = metrics[start : start + _BATCH]
                self._client.log_batch(run_id, batch, [] if start else params, synchronous=True)
            self._upload(run_id, entry)
            self._client.set_terminated(run_id, entry["status"], entry["end_ms"])  # last: it marks the copy as whole
        return True

    def _upload(self, run_id: str, entry: Entry) -> None:
        with tempfile.TemporaryDirectory(prefix="kernrig-") as folder:
            files = {name: Path(folder, name) for name in entry["texts"]}
            for name, text in entry["texts"].items():
                files[name].write_text(text, encoding="utf-8", errors="replace")
            for name, path in (files | {name: Path(path) for name, path in entry["files"].items()}).items():
                self._client.log_artifact(run_id, str(path), posixpath.dirname(name) or None)

    def save_view(self, key: str, view: dict[str, Any], search: str | None, run_ids: list[str]) -> None:
        with self._lock:
            if search is None:
                runs = [run for run_id in run_ids for run in self._tagged(RUN_TAG, run_id)]
                shown = [run for run in runs if run.data.tags.get(STATUS_TAG) != "skipped"] or runs
                listed = ", ".join(f"'{run.info.run_id}'" for run in shown[:_MAX_LISTED_RUNS])
                search = f"attributes.run_id IN ({listed or repr('0')})"
            state = json.dumps({**view, "searchFilter": search}, separators=(",", ":"))
            self._client.set_experiment_tag(self._experiment_id, VIEW_TAG + key, state)
            tags = self._client.get_experiment(self._experiment_id).tags
            others = sorted(tag for tag in tags if tag.startswith(f"{VIEW_TAG}kernrig-") and tag != VIEW_TAG + key)
            for tag in others[:-_KEPT_VIEWS]:
                with contextlib.suppress(MlflowException):  # another run was quicker, or an old server cannot
                    self._client.delete_experiment_tag(self._experiment_id, tag)


def _is_whole(run: Run) -> bool:
    location = urlsplit(run.info.artifact_uri)
    lost = location.scheme == "file" and not Path(unquote(location.path), "results.jsonl").is_file()
    return run.info.status != "RUNNING" and not lost
