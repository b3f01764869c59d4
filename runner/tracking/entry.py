"""What crosses to the process that talks to MLflow."""

from typing import Any, TypedDict

RUN_TAG = "kernrig.run"
STATUS_TAG = "kernrig.status"
REASON_TAG = "kernrig.reason"
SERIES_TAG = "kernrig.series"
DIGEST_TAG = "kernrig.digest"
ORDER_TAG = "kernrig.order"  # MLflow sorts names as text, so views sort by this
NAME_TAG = "kernrig.name"  # the name that we gave, which tells whether the user has given another since
VIEWS_TAG = "kernrig.views"  # the views of several runs that show it; MLflow's filters have no OR
RUN_NAME_TAG = "mlflow.runName"
COLOUR_TAG = "mlflow.runColor"
VIEW_TAG = "mlflow.sharedViewState."

Metrics = list[tuple[str, float, int]]  # name, value, step


class Opening(TypedDict):
    """The first request: which store, and which experiment in it."""

    uri: str | None
    database: str | None
    artifacts: str | None
    experiment: str | None
    experiment_id: str | None
    cache: str
    patience_s: float


class Entry(TypedDict):
    """One series, as one MLflow run."""

    name: str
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

    series: str
    name: str
    tags: dict[str, str]  # the view needs these and the metrics, which a copy by the first release lacks
    metrics: Metrics


class Reply(TypedDict, total=False):
    """A line from that process. It sends deadlines while it works, then a value or an error."""

    deadline: float  # on the monotonic clock, which all processes share
    value: Any
    error: str
