"""What crosses to the process that talks to MLflow."""

from typing import Any, Final, TypedDict

RUN_TAG = "kernrig.run"
STATUS_TAG = "kernrig.status"
REASON_TAG = "kernrig.reason"
SERIES_TAG = "kernrig.series"
DIGEST_TAG = "kernrig.digest"
ORDER_TAG = "kernrig.order"  # MLflow sorts names as text, so views sort by this
NAME_TAG = "kernrig.name"  # the name that we gave, which tells whether the user has given another since
VIEWS_TAG = "kernrig.views"  # the views of several runs that show it; MLflow's filters have no OR
NOTE_GIVEN_TAG = "kernrig.note"  # a hash of the note that we gave
COLOUR_GIVEN_TAG = "kernrig.colour"  # the colour that we gave
REPLACED_TAG = "kernrig.replaced_by"  # marks a run that we delete, with the id of its successor
REPLACING_TAG = "kernrig.replacing"  # the id of a run's predecessor, until it has inherited the user's work
DELETING_TAG = "kernrig.deleting"  # the same id, until the predecessor has been deleted
RUN_NAME_TAG = "mlflow.runName"
NOTE_TAG = "mlflow.note.content"
COLOUR_TAG = "mlflow.runColor"
VIEW_TAG = "mlflow.sharedViewState."
METHOD_PARAMS: Final = ("timer", "cache", "placement")  # under `method.`; no other params follow from the results
LOGS_HINT = "The ranks' logs are under Artifacts.\n\n"

Metrics = list[tuple[str, float, int]]  # name, value, step


def note_line(case: str, status: str, reason: str | None) -> str:
    return f"{case}: {status}: {(reason or '')[:400]}"


class Opening(TypedDict):
    """The first request: which store, and which experiment in it."""

    uri: str | None
    database: str | None
    artifacts: str | None
    experiment: str | None
    experiment_id: str | None
    patience_s: float


class Identity(TypedDict):
    """What finds a series' MLflow runs, and tells a current one from a stale one."""

    series: str
    former: list[str]  # its ids on the hosts that `resume` moved it from
    digest: str


class Entry(TypedDict):
    """One series, as one MLflow run."""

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


class Look(TypedDict):
    """How a series is to appear in a view."""

    identity: Identity
    name: str
    tags: dict[str, str]  # the view needs these and the metrics, which a copy by the first release lacks
    metrics: Metrics


class Reply(TypedDict, total=False):
    """A line from that process. It sends deadlines while it works, then a value or an error."""

    deadline: float  # on the monotonic clock, which all processes share
    value: Any
    error: str
