"""What the supervisor and its MLflow process share: kernrig's tags, the limits on keys, and the messages."""

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, Final, Literal, TypedDict
from urllib.parse import quote, unquote, urlsplit

from runner.redaction import redact_text

RUN_TAG = "kernrig.run"
SWEEP_TAG = "kernrig.sweep"
STATUS_TAG = "kernrig.status"
REASON_TAG = "kernrig.reason"
WARNINGS_TAG = "kernrig.warnings"
CAVEATS_TAG = "kernrig.caveats"  # the same warnings in words
VERDICT_TAG = "kernrig.verdict"
WORST_CASE_TAG = "kernrig.worst"
AB_TAG = "kernrig.ab"
PREDICTION_TAG = "kernrig.prediction"
SERIES_TAG = "kernrig.series"
DIGEST_TAG = "kernrig.digest"
CODE_TAG = "kernrig.code"
DIRTY_TAG = "kernrig.git_dirty"
DEVICE_NAME_TAG = "kernrig.device_name"
FIT_TAG = "kernrig.fit"
ORDER_TAG = "kernrig.order"  # MLflow sorts names as text, so views sort by this
PLACE_TAG = "kernrig.place"  # and by this where the series are too many for one page
SHOWN_TAG = "kernrig.shown"  # a hash of the tags and metrics that views need, which older copies lack
VIEWS_TAG = "kernrig.views"  # the views of several runs that show it; MLflow's filters have no OR

# What overlays of several folders have left on a run. These are no `kernrig.*` tags, so its successor inherits them.
OVERLAY_WORDS_TAG = "overlay.words"  # that its name begins with, one to a line
OVERLAY_RUNS_TAG = "overlay.runs"  # the other folders that it has been shown with

# What kernrig gave a run, which tells whether the user has changed that since.
NAME_GIVEN_TAG = "kernrig.name"
NOTE_GIVEN_TAG = "kernrig.note"  # a hash
COLOUR_GIVEN_TAG = "kernrig.colour"

# The steps of replacing a run.
REPLACED_TAG = "kernrig.replaced_by"  # marks a run that kernrig deletes, with the id of its successor
REPLACING_TAG = "kernrig.replacing"  # the id of a run's predecessor, until it has inherited the user's work
DELETING_TAG = "kernrig.deleting"  # the same id, until the predecessor has been deleted

OWN_ARTIFACTS_TAG = "kernrig.artifacts"  # marks the experiments whose files kernrig placed, and so may look for

# The record, from which other machines read a folder.
RECORD_TAG = "kernrig.record"  # on the series that has it, under RECORD_FOLDER
AWAITS_RECORD_TAG = "kernrig.recorded"  # its folder gets one when it ends, which earlier releases did not write

# MLflow's documented system tags.
RUN_NAME_TAG = "mlflow.runName"
NOTE_TAG = "mlflow.note.content"
COMMIT_TAG = "mlflow.source.git.commit"
SOURCE_TAG = "mlflow.source.name"
PARENT_TAG = "mlflow.parentRunId"

METHOD_PARAMS: Final = ("timer", "cache", "placement")  # under `method.`; no other params follow from the results
RESULTS_ARTIFACT = "results.jsonl"
CONFIG_ARTIFACT = "config.yaml"
PLOT_ARTIFACT = "plot.svg"
RECORD_FOLDER = "kernrig-record"
LOGS_HINT = "The ranks' logs are under Artifacts.\n\n"
VIEW_KEY_PREFIX = "kernrig-"
MAX_VALUE = 5000  # characters of a tag, on older servers
_DOT = " · "  # in a name, between the words that tell it from others and the rest
_MAX_KEY = 240
_MAX_NAME = 240  # a database server's column holds 250 characters

Metrics = list[tuple[str, float, int]]  # name, value, step
SeriesState = Literal["current", "outdated", "deleted"]  # one that is missing or half made is outdated too


class StoreSpec(TypedDict):
    """The first request: which store to open, and which experiment in it."""

    uri: str | None
    database: str | None
    artifacts: str | None
    experiment: str | None
    experiment_id: str | None
    timeout_s: float  # for one call to MLflow


class Identity(TypedDict):
    """What finds a series' MLflow runs, and tells a current one from a stale one."""

    series: str
    former: list[str]  # its ids on the hosts that `resume` moved it from
    digest: str


class Entry(TypedDict):
    """All that is logged for one series, as one MLflow run."""

    identity: Identity
    name: str
    description: str
    status: str
    start_ms: int
    end_ms: int
    params: dict[str, str]
    tags: dict[str, str]
    metrics: Metrics
    texts: dict[str, str]  # artifact -> its content
    files: dict[str, str]  # artifact -> the file to copy


class Label(TypedDict):
    """How a series appears in a view."""

    identity: Identity
    folder: str
    words: list[str]  # that its name is to begin with
    tags: dict[str, str]  # the view needs these and the metrics, which a copy by an earlier release lacks
    metrics: Metrics


class Reply(TypedDict, total=False):
    """A message from the MLflow process. It sends deadlines while it works, and then a value or an error."""

    deadline: float  # on the monotonic clock, which all processes share
    value: Any
    error: str
    may_pass: bool  # of an error, so the request is worth sending again


def short_hash(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:24]


@lru_cache(maxsize=4096)
def safe_key(name: str) -> str:
    """Make a name into a key that MLflow accepts, since it refuses a whole batch for one bad key.

    A name that has to change gets a suffix, to stay distinct.
    """
    key = re.sub(r"[^\w.\-: ]", "_", name)[:_MAX_KEY]
    if key == name and name.strip(".") and not name.startswith(".."):
        return name
    return f"{key.strip('.')}_{short_hash([name])[:4]}"


def safe_value(text: str) -> str:
    """Make a tag, param or name fit to store. Secrets go before the cut, which could leave half of one."""
    return redact_text(text).replace("\0", "\\0").encode(errors="replace").decode()[:MAX_VALUE]


def safe_pairs(pairs: dict[str, str]) -> dict[str, str]:
    return {safe_key(name): safe_value(value) for name, value in pairs.items()}


def led_by(words: list[str], name: str) -> str:
    """A series' name with these words moved or added to its beginning, and cut to fit. Its id stays at the end."""
    text, _, end_of_id = name.rpartition(" #")
    leading, _, rest = text.rpartition(_DOT)
    for word in words:
        leading, rest = (f" {half} ".replace(f" {word} ", " ", 1).strip() for half in (leading, rest))
    text = _DOT.join(filter(None, [" ".join([*words, leading]).strip(), rest]))
    return f"{text[: _MAX_NAME - 12]} #{end_of_id}"


def log_artifact_name(path: str) -> str:
    """The name of a rank's log in MLflow, with the rank first, since the page cuts off the end of a name."""
    return re.sub(r"^logs/(.*)\.(rank\d+)\.log$", r"logs/\2.\1.log", path)


def note_line(case: str, status: str, reason: str | None) -> str:
    """The line of a run's description for a case that is not `ok`."""
    return f"{case}: {status}: {(reason or '')[:400]}"


def local_folder(artifact_uri: str) -> Path | None:
    """The folder of a run's artifacts, if they are plain files."""
    location = urlsplit(artifact_uri)
    return Path(unquote(location.path)) if location.scheme == "file" else None


def is_whole(status: str, artifact_uri: str) -> bool:
    """Whether a series' run was logged to its end, and has not lost its files since."""
    folder = local_folder(artifact_uri)
    has_lost_files = folder is not None and not (folder / RESULTS_ARTIFACT).is_file()
    return status != "RUNNING" and not has_lost_files


def relative_uri(database: Path) -> str:
    """An SQLite store's URI, for a process in its folder. A `?` or `%` in a whole path could open some other file."""
    return f"sqlite:///{quote(database.name)}"


def lock_file(database: Path) -> Path:
    """The file that kernrig's processes lock while they work on an SQLite store."""
    return database.with_name(f".{database.name}.lock")
