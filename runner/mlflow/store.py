"""The operations on a store. Each may be cut short at any point, and is safe to repeat."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from runner.mlflow import mlflow_internals, ownership, sqlite
from runner.mlflow.client import ClientExperiment, check_database_server
from runner.mlflow.colours import distinct_colours, is_users_colour
from runner.mlflow.entry import (
    COLOUR_GIVEN_TAG,
    COLOUR_TAG,
    NAME_TAG,
    ORDER_TAG,
    REPLACING_TAG,
    RUN_NAME_TAG,
    RUN_TAG,
    SERIES_TAG,
    VIEW_TAG,
    VIEWS_TAG,
    Entry,
    Identity,
    Look,
    Opening,
)
from runner.mlflow.experiment import Amendment, Copy
from runner.mlflow.keys import short_hash

_KEPT_VIEWS = 100  # they are tags of the experiment, which the UI loads whole


def _open_experiment(opening: Opening, progress: Callable[[], None]) -> ClientExperiment:
    uri, database = opening["uri"], Path(opening["database"]) if opening["database"] else None
    location = Path(opening["artifacts"]).as_uri() if opening["artifacts"] else None
    if database and location:
        os.chdir(database.parent)
        sqlite.create(database)
        uri = sqlite.relative_uri(database)

    progress()
    if uri and location and not database:
        check_database_server(uri)
    experiment = ClientExperiment(uri, progress)
    if database and location and experiment.has_moved(location):
        mlflow_internals.mend_artifact_paths(database, location)
    if opening["experiment_id"]:
        experiment.open_by_id(opening["experiment_id"], opening["experiment"])
    else:
        experiment.open_by_name(opening["experiment"] or "", location)
    return experiment


def _amendment(copy: Copy, look: Look, colour: str | None, view: str | None) -> Amendment:
    is_by_first_release = ORDER_TAG not in copy.tags
    tags = dict(look["tags"]) if is_by_first_release else {}
    if colour:
        tags |= {COLOUR_TAG: colour, COLOUR_GIVEN_TAG: colour}
    if not ownership.has_users_name(copy.tags):
        tags |= {RUN_NAME_TAG: look["name"], NAME_TAG: look["name"]}
    if view and view not in (views := copy.tags.get(VIEWS_TAG, "").split()):
        tags[VIEWS_TAG] = " ".join([*views, view][-_KEPT_VIEWS:])
    changed = {name: value for name, value in tags.items() if copy.tags.get(name) != value}
    return copy, changed, look["metrics"] if is_by_first_release else []


def _state(heads: list[Copy], identity: Identity) -> str:
    if ownership.is_deleted(heads):
        return "deleted"
    return "current" if heads and heads[0].is_whole and not ownership.needs_replacing(heads, identity) else "wanting"


def _view_suffix(state: str) -> str:
    return f"-{short_hash([state])[:6]}"


class Store:
    def __init__(self, opening: Opening, progress: Callable[[], None]) -> None:
        """`progress` is called before each request."""
        self._lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if opening["database"]:
            path = Path(opening["database"])
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(sqlite.lock_file(path))
        with self._lock:
            self.experiment = _open_experiment(opening, progress)

    def _standing(self, identities: list[Identity], run_ids: list[str] | None = None) -> list[list[Copy]]:
        """For each series, the runs that stand for it. With `run_ids` they take fewer requests to find."""
        ids = [[identity["series"], *identity["former"]] for identity in identities]
        tag, values = (RUN_TAG, run_ids) if run_ids else (SERIES_TAG, sorted({one for some in ids for one in some}))
        by_series = defaultdict(list)
        for copy in self.experiment.copies(tag, values):
            by_series[copy.tags.get(SERIES_TAG)].append(copy)
        return [
            ownership.standing([copy for series in some for copy in by_series[series]], identity)
            for some, identity in zip(ids, identities, strict=True)
        ]

    def survey(self, run_id: str, identities: list[Identity]) -> list[str]:
        """The state of each series of a run: `deleted` by the user, `current`, or `wanting`."""
        with self._lock:
            return list(map(_state, self._standing(identities, [run_id]), identities))

    def put(self, entry: Entry) -> bool:
        """Copy a series if it is wanting, and tell whether it was."""
        identity = entry["identity"]
        with self._lock:
            (heads,) = self._standing([identity])
            if _state(heads, identity) != "wanting":
                return False
            if unfinished := [copy for copy in heads if copy.is_active and REPLACING_TAG in copy.tags]:
                for copy in unfinished:
                    self.experiment.finish_replacing(copy.id, entry)
                (heads,) = self._standing([identity])
            if ownership.is_deleted(heads):
                return True
            kept = heads.pop(0) if heads and ownership.is_current(heads[0], identity) else None
            for old in heads:
                kept = self.experiment.replace(old, entry, kept)
            if not (kept and kept.is_whole):
                self.experiment.write(entry, kept)
        return True

    def dress(self, run_ids: list[str], looks: list[Look], view: str | None) -> dict[str, str]:
        """Name and colour the series of a view, and mark them for it if it is given. Gives MLflow's id of each."""
        with self._lock:
            standing = zip(self._standing([look["identity"] for look in looks], run_ids), looks, strict=True)
            firsts = [(copy, look) for heads, look in standing for copy in heads[:1]]
            shown = [(copy, look) for copy, look in firsts if copy.is_active and REPLACING_TAG not in copy.tags]
            ours = {copy.id: copy.tags.get(COLOUR_TAG) for copy, _ in shown if not is_users_colour(copy.tags)}
            users = [copy.tags.get(COLOUR_TAG) for copy, _ in shown if copy.id not in ours]
            colours = dict(zip(ours, distinct_colours(list(ours.values()), users), strict=True))
            amendments = [_amendment(copy, look, colours.get(copy.id), view) for copy, look in shown]
            self.experiment.amend([(copy, tags, metrics) for copy, tags, metrics in amendments if tags])
        return {look["identity"]["series"]: copy.id for copy, look in shown}

    def save_view(self, stem: str, state: str) -> str:
        """Gives the view's key. That ends in a hash of the state, which tells whether the user has changed it since."""
        key = stem + _view_suffix(state)
        with self._lock:
            tags = self.experiment.tags()
            if tags.pop(VIEW_TAG + key, None) is None:
                self.experiment.set_tag(VIEW_TAG + key, state)
            ours = [name for name in tags if name.startswith(f"{VIEW_TAG}kernrig-")]
            for name in sorted(name for name in ours if name.endswith(_view_suffix(tags[name])))[:-_KEPT_VIEWS]:
                self.experiment.delete_tag(name)
        return key
