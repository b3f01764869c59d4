"""The operations on a store. Each may be cut short at any point, and is safe to repeat."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from runner.tracking import mlflow_internals, sqlite
from runner.tracking.colours import distinct_colours
from runner.tracking.entry import (
    COLOUR_TAG,
    DIGEST_TAG,
    NAME_TAG,
    ORDER_TAG,
    RUN_NAME_TAG,
    RUN_TAG,
    SERIES_TAG,
    VIEW_TAG,
    VIEWS_TAG,
    Entry,
    Look,
    Opening,
)
from runner.tracking.experiment import Amendment, Copy, Experiment

_KEPT_VIEWS = 100  # they are tags of the experiment, which the UI loads whole


def _open_tables(opening: Opening, location: str, progress: Callable[[], None]) -> Experiment | None:
    """The quick way to the embedded store, where nothing calls for MLflow's client."""
    database, name = Path(opening["database"] or ""), opening["experiment"]
    if opening["uri"] or opening["experiment_id"] or not name or not mlflow_internals.has_known_tables(database):
        return None
    mlflow_internals.mend_artifact_paths(database, location)
    experiment = mlflow_internals.TableExperiment(database, location, progress)
    return experiment if experiment.open_by_name(name) else None


def _open_experiment(opening: Opening, progress: Callable[[], None]) -> Experiment:
    uri, database = opening["uri"], Path(opening["database"]) if opening["database"] else None
    location = Path(opening["artifacts"]).as_uri() if opening["artifacts"] else None
    if database and location:
        os.chdir(database.parent)
        sqlite.create(database, Path(opening["cache"]))
        if tables := _open_tables(opening, location, progress):
            return tables
        uri = sqlite.relative_uri(database)

    from runner.tracking.client import ClientExperiment, check_database_server

    progress()
    if uri and location and not database:
        check_database_server(uri)
    experiment = ClientExperiment(uri, progress)
    if database and location:
        mlflow_internals.mend_artifact_paths(database, location)
    if opening["experiment_id"]:
        experiment.open_by_id(opening["experiment_id"], opening["experiment"])
    else:
        experiment.open_by_name(opening["experiment"] or "", location)
    return experiment


def _amendment(copy: Copy, look: Look, colour: str, view: str | None) -> Amendment:
    is_by_first_release = ORDER_TAG not in copy.tags
    tags = {COLOUR_TAG: colour} | (look["tags"] if is_by_first_release else {})
    if NAME_TAG in copy.tags and copy.tags[NAME_TAG] == copy.tags.get(RUN_NAME_TAG):
        tags |= {RUN_NAME_TAG: look["name"], NAME_TAG: look["name"]}
    if view and view not in (views := copy.tags.get(VIEWS_TAG, "").split()):
        tags[VIEWS_TAG] = " ".join([*views, view][-_KEPT_VIEWS:])
    changed = {name: value for name, value in tags.items() if copy.tags.get(name) != value}
    return copy, changed, look["metrics"] if is_by_first_release else []


class Store:
    def __init__(self, opening: Opening, progress: Callable[[], None]) -> None:
        """`progress` is called before each request."""
        self._lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if opening["database"]:
            path = Path(opening["database"])
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(path.with_name(f".{path.name}.lock"))
        with self._lock:
            self.experiment = _open_experiment(opening, progress)

    def _keep(self, copies: list[Copy], digests: dict[str, str]) -> dict[str, Copy]:
        """One current copy of each series. Stale ones are deleted, since MLflow cannot take back a metric."""
        kept: dict[str, Copy] = {}
        for copy in sorted(copies, key=lambda copy: (not copy.is_whole, copy.id)):
            series = copy.tags.get(SERIES_TAG)
            if series is None:
                continue
            if series not in kept and digests.get(series) == copy.tags.get(DIGEST_TAG):
                kept[series] = copy
            else:
                self.experiment.delete(copy)
        return kept

    def reconcile(self, run_id: str, digests: dict[str, str]) -> list[str]:
        """Delete the copies that the folder no longer bears out, and give the series that need no copying."""
        with self._lock:
            kept = self._keep(self.experiment.copies(RUN_TAG, [run_id]), digests)
        return [series for series, copy in kept.items() if copy.is_whole]

    def put(self, entries: list[Entry]) -> int:
        """How many of them were not there already."""
        digests = {entry["tags"][SERIES_TAG]: entry["tags"][DIGEST_TAG] for entry in entries}
        with self._lock:
            kept = self._keep(self.experiment.copies(SERIES_TAG, list(digests)), digests)
            paired = [(entry, kept.get(entry["tags"][SERIES_TAG])) for entry in entries]
            missing = [(entry, copy) for entry, copy in paired if not (copy and copy.is_whole)]
            self.experiment.write(missing)
        return len(missing)

    def dress(self, run_ids: list[str], looks: list[Look], view: str | None) -> dict[str, str]:
        """Name and colour the series of a view, and mark them for it if it is given. Gives MLflow's id of each."""
        with self._lock:
            copies = {copy.tags.get(SERIES_TAG): copy for copy in self.experiment.copies(RUN_TAG, run_ids)}
            shown = [(copies[look["series"]], look) for look in looks if look["series"] in copies]
            colours = distinct_colours([copy.tags.get(COLOUR_TAG) for copy, _ in shown])
            amendments = [_amendment(*pair, colour, view) for pair, colour in zip(shown, colours, strict=True)]
            self.experiment.amend([(copy, tags, metrics) for copy, tags, metrics in amendments if tags])
        return {look["series"]: copy.id for copy, look in shown}

    def save_view(self, key: str, state: str) -> None:
        with self._lock:
            self.experiment.set_tag(VIEW_TAG + key, state)
            names = self.experiment.tag_names()
            others = sorted(name for name in names if name.startswith(f"{VIEW_TAG}kernrig-") and name != VIEW_TAG + key)
            for name in others[:-_KEPT_VIEWS]:
                self.experiment.delete_tag(name)
