"""The child process that works on an MLflow store: its operations, and the loop that serves them.

It reads JSON requests from its input, and writes replies to its output. Each operation may be cut short at any point,
and is safe to repeat.
"""

import contextlib
import gc
import itertools
import json
import os
import resource
import select
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from runner.framing import frame, read_frames
from runner.mlflow import http_errors, ownership, record, saved_views
from runner.mlflow.fetcher import Fetcher
from runner.mlflow.ownership import LoggedRun
from runner.mlflow.schema import (
    REPLACING_TAG,
    RUN_TAG,
    SERIES_TAG,
    Entry,
    Identity,
    Label,
    Reply,
    SeriesState,
    StoreSpec,
    lock_file,
)
from runner.results.folder import open_sweep

_MAX_ERROR_WORDS = 90
_UPLOAD_BLOCK_BYTES = 8192  # http.client sends a file in such blocks


class Store:
    """The operations that the supervisor can ask for. On an SQLite store, each holds a lock against other runs.

    `progress` is called before each call to MLflow.
    """

    def __init__(self, spec: StoreSpec, progress: Callable[[], None]) -> None:
        from runner.mlflow.client import Experiment  # before the lock, so that runs import MLflow side by side

        self._lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if spec["database"]:
            database = Path(spec["database"])
            database.parent.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(lock_file(database))
        self._open = partial(Experiment, spec, progress)
        self.reopen()

    def reopen(self) -> str:
        """Open the experiment, and return its id."""
        with self._lock:
            self.experiment = self._open()
        return self.experiment.id

    def _runs_of_one(self, identity: Identity) -> list[LoggedRun]:
        """The MLflow runs that stand for a series."""
        runs = []
        for series in (identity["series"], *identity["former"]):
            runs += self.experiment.runs_tagged(SERIES_TAG, series)
        return ownership.runs_of_series(runs, identity)

    def _runs_of_many(self, run_ids: list[str], identities: list[Identity]) -> list[list[LoggedRun]]:
        """The MLflow runs that stand for each series of these kernrig runs, with one search for each of those."""
        by_series = defaultdict(list)
        for run_id in run_ids:
            for run in self.experiment.runs_tagged(RUN_TAG, run_id):
                by_series[run.tags.get(SERIES_TAG)].append(run)
        by_identity = []
        for identity in identities:
            runs = [run for series in (identity["series"], *identity["former"]) for run in by_series[series]]
            by_identity.append(ownership.runs_of_series(runs, identity))
        return by_identity

    def states(self, run_id: str, identities: list[Identity]) -> list[SeriesState]:
        """The state of each series of a run."""
        with self._lock:
            return list(map(ownership.series_state, self._runs_of_many([run_id], identities), identities))

    def put(self, entry: Entry) -> bool:
        """Log a series if it is outdated, and tell whether it was."""
        identity = entry["identity"]
        with self._lock:
            runs = self._runs_of_one(identity)
            if ownership.series_state(runs, identity) != "outdated":
                return False
            if half_replaced := [run for run in runs if REPLACING_TAG in run.tags]:
                for run in half_replaced:
                    self.experiment.finish_replacing(run.id, entry)
                runs = self._runs_of_one(identity)
            if ownership.is_deleted(runs):
                return True
            kept = runs.pop(0) if runs and runs[0].is_current(identity) else None
            for old in runs:
                kept = self.experiment.replace(old, entry, kept)
            if kept is None or not kept.is_whole:
                self.experiment.write(entry, kept)
        return True

    def record(self, path: str) -> str | None:
        """Upload the record of a run's folder, or of the sweep that it is a job of. Returns a note for the user."""
        folder = Path(path)
        if self.experiment.takes_records:
            with self._lock:
                record.upload(self.experiment, folder.parent if open_sweep(folder.parent) else folder)
        return self.experiment.note_on_files

    def apply_labels(self, run_ids: list[str], labels: list[Label], view_key: str | None) -> dict[str, str]:
        """Name and colour the series of a view, and tag them with its key if that is given.

        Returns MLflow's run id for each series that the view will show.
        """
        with self._lock:
            by_label = self._runs_of_many(run_ids, [label["identity"] for label in labels])
            return saved_views.apply_labels(self.experiment, by_label, labels, view_key)

    def save_view(self, stem: str, state: str) -> tuple[str, str | None]:
        with self._lock:
            return saved_views.save_view(self.experiment, stem, state)


def _describe(error: BaseException) -> str:
    """Say briefly what went wrong. MLflow wraps a network error in layers of text, of which the innermost helps."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and isinstance(cause.strerror, str) and cause.errno and not cause.filename:
            return cause.strerror
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, ImportError):
        return f"{error}. Install it, or go without MLflow: mlflow.enabled=false"
    words = str(error).split()[:_MAX_ERROR_WORDS]  # whole words, since half a URI would escape redaction
    return " ".join(words) or type(error).__name__


def _report_long_calls(spec: StoreSpec, progress: Callable[[], None]) -> None:
    """Call `progress` during the single calls that may be long: an upload, and creating a database server's tables."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "http.client.send" and isinstance(arguments[1], bytes) and len(arguments[1]) >= _UPLOAD_BLOCK_BYTES:
            progress()

    sys.addaudithook(on_event)
    is_database_server = spec["artifacts"] and not spec["database"]
    if is_database_server:
        from sqlalchemy import Engine, event

        event.listen(Engine, "after_cursor_execute", lambda *_: progress())


def _exit_with_reader(descriptor: int) -> None:
    """End this process once nobody reads its replies. A request that hangs would outlive the supervisor by minutes."""
    poller = select.poll()
    poller.register(descriptor, select.POLLERR)
    poller.poll()
    os._exit(1)


def main() -> None:
    """Open the store that the first request names, and answer each later one with that method of `Store`.

    With the argument `read`, the methods are those of `Fetcher`. A request that fails may be sent again.
    """
    is_reading = sys.argv[1:] == ["read"]
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # MLflow prints links and hints
    threading.Thread(target=_exit_with_reader, args=(replies.fileno(),), daemon=True).start()
    requests = map(json.loads, read_frames(lambda size: os.read(0, size)))
    spec: StoreSpec = next(requests)

    def send(reply: Reply) -> None:
        replies.write(frame(json.dumps(reply).encode()))
        replies.flush()

    def progress() -> None:
        send({"deadline": time.monotonic() + spec["timeout_s"]})

    if is_reading and not spec["database"]:  # MLflow's client has no limit on a download
        with contextlib.suppress(ValueError):  # the user's own limit is lower
            resource.setrlimit(resource.RLIMIT_FSIZE, (record.MAX_FILE_BYTES,) * 2)
    gc.disable()  # collections take a good part of the import's time, and find next to nothing
    _report_long_calls(spec, progress)
    store: Store | Fetcher | None = None
    opening: dict[str, Any] = {"call": "reopen"}
    for request in itertools.chain([opening], requests):
        try:
            if store is None:
                store = (Fetcher if is_reading else Store)(spec, progress)
                gc.freeze()
                gc.enable()
                send({"value": store.experiment.id})
            else:
                send({"value": getattr(store, request.pop("call"))(**request)})
        except Exception as error:
            cause = http_errors.explain(error, spec, "READ" if is_reading else "EDIT") or _describe(error)
            may_pass = not spec["artifacts"] and http_errors.may_pass(error, has_answered=store is not None)
            send({"error": cause, "may_pass": may_pass})


if __name__ == "__main__":
    main()
    os._exit(0)  # everything is committed, and unloading MLflow takes half a second
