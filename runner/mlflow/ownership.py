"""Which MLflow run stands for a series, and which parts of it are the user's.

MLflow cannot take back a metric, so a series whose results change gets a new run. Only what follows from the results
is replaced. All else is the user's, and moves to the new run. The old run is marked before kernrig deletes it, so a
deleted run with no mark was deleted by the user. An active run with a mark was restored, or kernrig may not delete it.
"""

import contextlib
import json
import posixpath
import re
from dataclasses import dataclass
from typing import Any

from runner.mlflow.colours import has_users_colour
from runner.mlflow.mlflow_internals import COLOUR_TAG
from runner.mlflow.schema import (
    COLOUR_GIVEN_TAG,
    DIGEST_TAG,
    LOGS_HINT,
    MAX_VALUE,
    NAME_GIVEN_TAG,
    NOTE_GIVEN_TAG,
    NOTE_TAG,
    PLOT_ARTIFACT,
    REPLACED_TAG,
    REPLACING_TAG,
    RUN_NAME_TAG,
    RUN_TAG,
    SERIES_TAG,
    VIEWS_TAG,
    Entry,
    Identity,
    SeriesState,
    is_whole,
    log_artifact_name,
    note_line,
    short_hash,
)

OLD_PREFIX = "(old) "  # of a replaced run's name, so that it cannot pass for the current one once it is restored
_LINEAGE_TAGS = (SERIES_TAG, DIGEST_TAG, REPLACED_TAG, NAME_GIVEN_TAG, NOTE_GIVEN_TAG, COLOUR_GIVEN_TAG)
_RESULT_TAG = re.compile(r"kernrig\..*|last\.at|best\..*\.at")

StoredResults = list[dict[str, Any]]


@dataclass(frozen=True)
class LoggedRun:
    """An MLflow run that holds a series."""

    id: str
    status: str
    start_ms: int
    artifact_uri: str
    is_active: bool
    tags: dict[str, str]
    params: dict[str, str]

    @property
    def folder_id(self) -> str:
        """The id of the run or sweep that its series is of."""
        return self.tags[RUN_TAG].partition("/")[0]

    @property
    def job(self) -> str:
        """The number of its job in that sweep. It is empty for a single run, and for a curve across jobs."""
        return self.tags[RUN_TAG].partition("/")[2]

    @property
    def is_whole(self) -> bool:
        return is_whole(self.status, self.artifact_uri)

    def is_current(self, identity: Identity) -> bool:
        """Whether it was logged from the results that the series has now."""
        return self.tags.get(DIGEST_TAG) == identity["digest"]


def not_replaced(runs: list[LoggedRun]) -> list[LoggedRun]:
    """The runs that no other has replaced, whether or not the user deleted them.

    To delete a half-made run, and keep the one that it was to replace, is not to delete the series.
    """
    active = {run.id for run in runs if run.is_active}
    abandoned = {run.id for run in runs if not run.is_active and run.tags.get(REPLACING_TAG) in active}

    def is_replaced(run: LoggedRun) -> bool:
        if REPLACED_TAG not in run.tags:
            return False
        return not run.is_active or run.tags[REPLACED_TAG] not in abandoned

    return [run for run in runs if run.id not in abandoned and not is_replaced(run)]


def runs_of_series(runs: list[LoggedRun], identity: Identity) -> list[LoggedRun]:
    """The runs that stand for a series: the best, and then any that are to be merged into it.

    If the user deleted the series, this is one deleted run.
    """

    def best_first(run: LoggedRun) -> tuple[bool, bool, bool, str]:
        return (not run.is_active, not run.is_current(identity), not run.is_whole, run.id)

    candidates = not_replaced(runs)
    chosen: list[LoggedRun] = []
    for series in (identity["series"], *identity["former"]):
        group = sorted((run for run in candidates if run.tags.get(SERIES_TAG) == series), key=best_first)
        if marked := [run for run in group if NOTE_GIVEN_TAG in run.tags]:
            chosen += marked
        elif group:
            # Earlier releases marked nothing. Of their runs one stands for the series, and the others are left alone.
            chosen.append(min(group, key=lambda run: not run.is_current(identity)))
    if is_deleted(chosen):
        return chosen[:1]
    return [run for run in chosen if run.is_active]


def is_deleted(series_runs: list[LoggedRun]) -> bool:
    """Whether the user has deleted the series."""
    return bool(series_runs) and not series_runs[0].is_active


def series_state(series_runs: list[LoggedRun], identity: Identity) -> SeriesState:
    if is_deleted(series_runs):
        return "deleted"
    if len(series_runs) != 1:
        return "outdated"
    (run,) = series_runs
    if run.is_whole and run.is_current(identity) and REPLACING_TAG not in run.tags:
        return "current"
    return "outdated"


def parse_results(text: bytes) -> StoredResults:
    """Read a run's artifact `results.jsonl`. What a damaged line would have named is taken for the user's, and kept."""
    results = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError):
            results.append(json.loads(line))
    return [result for result in results if isinstance(result, dict) and {"case", "status"} <= result.keys()]


def result_files(results: StoredResults, entry: Entry) -> set[str]:
    """The artifacts that kernrig logged with these results, or will log with the entry."""
    names = {PLOT_ARTIFACT, *entry["texts"], *entry["files"]}
    for result in results:
        trace = result.get("trace") or {}
        files = [*result.get("files", ()), *trace.get("files", ()), trace.get("merged")]
        names.update(posixpath.normpath(name) for name in files if name)
        names.update(log_artifact_name(name) for name in files if name)
    return names


def showing_tags(tags: dict[str, str]) -> list[str]:
    """The tags of kernrig's by which a view or a search could take a replaced run for the current one."""
    return [name for name in tags if name.startswith("kernrig.") and name not in _LINEAGE_TAGS]


def has_users_name(tags: dict[str, str]) -> bool:
    given = tags.get(NAME_GIVEN_TAG)
    return given is None or tags.get(RUN_NAME_TAG) not in (given, OLD_PREFIX + given)


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _has_users_note(tags: dict[str, str], results: StoredResults, description: str) -> bool:
    note = tags.get(NOTE_TAG, "")
    if NOTE_GIVEN_TAG in tags:
        return short_hash([note]) != tags[NOTE_GIVEN_TAG]

    # Earlier releases kept no hash. Their note is made of these parts, in their own order and wrapping.
    troubled = [result for result in results if result["status"] != "ok"]
    lines = [note_line(result["case"], result["status"], result.get("reason")) for result in troubled]
    parts = [_without_spaces(part) for part in (*lines, description) if part.strip()]
    rest = _without_spaces(note.removeprefix(LOGS_HINT))
    if not rest:
        return bool(parts)  # the user has removed it
    for part in sorted(parts, key=len, reverse=True):
        rest = rest.replace(part, "")
    was_cut = len(note) == MAX_VALUE and any(part.startswith(rest) for part in parts)
    return bool(rest) and not was_cut


def inherited_tags(
    old: dict[str, str], new: dict[str, str], entry: Entry, old_results: StoredResults
) -> dict[str, str | None]:
    """The user's changes to the old run's tags, where the new run has none of its own. None is for a removed tag."""

    def is_changed(tags: dict[str, str], name: str) -> bool:
        if name == RUN_NAME_TAG:
            return has_users_name(tags)
        if name == NOTE_TAG:
            return _has_users_note(tags, old_results, entry["description"])
        if name in (COLOUR_TAG, COLOUR_GIVEN_TAG):  # a line keeps even kernrig's colour, unless the new run has one
            return has_users_colour(tags) or (tags is old and COLOUR_TAG not in new)
        if _RESULT_TAG.fullmatch(name) and name != VIEWS_TAG:
            return False
        return tags.get(name) != entry["tags"].get(name)

    return {
        name: old.get(name)
        for name in sorted(old.keys() | new.keys())
        if is_changed(old, name) and not is_changed(new, name) and old.get(name) != new.get(name)
    }
