"""Which MLflow run stands for a series, and which parts of it are the user's.

MLflow cannot take back a metric, so a series whose results change gets a new run. Only what follows from the results
is replaced. All else is the user's, and moves to the new run. The old run is marked before kernrig deletes it, so a
deleted run with no mark was deleted by the user, and an active run with a mark was restored.
"""

import contextlib
import json
import posixpath
import re
from typing import Any

from runner.mlflow.colours import is_users_colour
from runner.mlflow.entry import (
    COLOUR_GIVEN_TAG,
    COLOUR_TAG,
    DIGEST_TAG,
    LOGS_HINT,
    NAME_TAG,
    NOTE_GIVEN_TAG,
    NOTE_TAG,
    REPLACED_TAG,
    REPLACING_TAG,
    RUN_NAME_TAG,
    SERIES_TAG,
    VIEWS_TAG,
    Entry,
    Identity,
    note_line,
)
from runner.mlflow.experiment import Copy
from runner.mlflow.keys import MAX_VALUE, short_hash

OLD_PREFIX = "(old) "  # of a replaced run's name, so that it cannot pass for the current one once it is restored
_RESULT_TAG = re.compile(r"kernrig\..*|last\.at|best\..*\.at")

StoredResults = list[dict[str, Any]]


def standing(copies: list[Copy], identity: Identity) -> list[Copy]:
    """The runs that stand for a series: the best, and then any that are to be merged into it.

    If the user deleted the series, this is one deleted run.
    """
    active = {copy.id for copy in copies if copy.is_active}
    # To delete a half-made run, and keep the one that it was to replace, is not to delete the series.
    abandoned = {copy.id for copy in copies if not copy.is_active and copy.tags.get(REPLACING_TAG) in active}
    live = [
        copy
        for copy in copies
        if copy.id not in abandoned
        and (REPLACED_TAG not in copy.tags or (copy.is_active and copy.tags[REPLACED_TAG] in abandoned))
    ]

    def rank(copy: Copy) -> tuple[bool, bool, bool, str]:
        return (not copy.is_active, not is_current(copy, identity), not copy.is_whole, copy.id)

    heads: list[Copy] = []
    for series in (identity["series"], *identity["former"]):
        group = sorted((copy for copy in live if copy.tags.get(SERIES_TAG) == series), key=rank)
        # Earlier releases marked nothing. Of their runs one stands for the series, and the others are left alone.
        unmarked = sorted(group, key=lambda copy: not is_current(copy, identity))[:1]
        heads += [copy for copy in group if NOTE_GIVEN_TAG in copy.tags] or unmarked
    return heads[:1] if is_deleted(heads) else [copy for copy in heads if copy.is_active]


def is_current(copy: Copy, identity: Identity) -> bool:
    return copy.tags.get(DIGEST_TAG) == identity["digest"]


def is_deleted(heads: list[Copy]) -> bool:
    return bool(heads) and not heads[0].is_active


def needs_replacing(heads: list[Copy], identity: Identity) -> bool:
    return len(heads) > 1 or any(REPLACING_TAG in copy.tags or not is_current(copy, identity) for copy in heads)


def parse_results(text: bytes) -> StoredResults:
    """A run's artifact `results.jsonl`. What a damaged line would have named is taken for the user's, and kept."""
    results = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError):
            results.append(json.loads(line))
    return [result for result in results if isinstance(result, dict) and {"case", "status"} <= result.keys()]


def result_files(results: StoredResults, entry: Entry) -> set[str]:
    """The artifacts that kernrig logged with these results, or will log with the entry."""
    names = {"plot.svg", *entry["texts"], *entry["files"]}
    for result in results:
        trace = result.get("trace") or {}
        files = [*result.get("files", ()), *trace.get("files", ()), trace.get("merged")]
        names.update(posixpath.normpath(name) for name in files if name)
    return names


def has_users_name(tags: dict[str, str]) -> bool:
    name, given = tags.get(RUN_NAME_TAG), tags.get(NAME_TAG)
    return given is None or name not in (given, OLD_PREFIX + given)


def _has_users_note(tags: dict[str, str], results: StoredResults, description: str) -> bool:
    note = tags.get(NOTE_TAG, "")
    if NOTE_GIVEN_TAG in tags:
        return short_hash([note]) != tags[NOTE_GIVEN_TAG]
    # Earlier releases kept no hash. Their note is made of these parts, in their own order and wrapping.
    lines = [note_line(one["case"], one["status"], one.get("reason")) for one in results if one["status"] != "ok"]
    parts = sorted(("".join(part.split()) for part in (*lines, description) if part.strip()), key=len, reverse=True)
    if not (rest := "".join(note.removeprefix(LOGS_HINT).split())):
        return bool(parts)
    for part in parts:
        rest = rest.replace(part, "")
    was_cut = len(note) == MAX_VALUE and any(part.startswith(rest) for part in parts)
    return bool(rest) and not was_cut


def inherited_tags(
    old: dict[str, str], new: dict[str, str], entry: Entry, old_results: StoredResults
) -> dict[str, str | None]:
    """The user's changes to the old run's tags, where the new run has none of its own. None is for a removed tag."""

    def changed(tags: dict[str, str], name: str) -> bool:
        if name == RUN_NAME_TAG:
            return has_users_name(tags)
        if name == NOTE_TAG:
            return _has_users_note(tags, old_results, entry["description"])
        if name in (COLOUR_TAG, COLOUR_GIVEN_TAG):  # a line keeps even our colour, unless the new run has one
            return is_users_colour(tags) or (tags is old and COLOUR_TAG not in new)
        if _RESULT_TAG.fullmatch(name) and name != VIEWS_TAG:
            return False
        return tags.get(name) != entry["tags"].get(name)

    return {
        name: old.get(name)
        for name in sorted(old.keys() | new.keys())
        if changed(old, name) and not changed(new, name) and old.get(name) != new.get(name)
    }
