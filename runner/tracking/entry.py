"""What crosses to the process that talks to MLflow."""

from typing import Any, TypedDict

RUN_TAG = "kernrig.run"
STATUS_TAG = "kernrig.status"
SERIES_TAG = "kernrig.series"
DIGEST_TAG = "kernrig.digest"
VIEW_TAG = "mlflow.sharedViewState."


class Entry(TypedDict):
    """One series, as one MLflow run."""

    name: str
    status: str
    start_ms: int
    end_ms: int
    params: dict[str, str]
    tags: dict[str, str]
    metrics: list[tuple[str, float, int]]  # name, value, step
    texts: dict[str, str]  # artifact -> its content
    files: dict[str, str]  # artifact -> the file to copy


class Reply(TypedDict, total=False):
    """A line from that process. It sends deadlines while it works, then a value or an error."""

    deadline: float  # on the monotonic clock, which all processes share
    value: Any
    error: str
