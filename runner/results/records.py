"""The stored records of format 1. Readers ignore fields that they do not know."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from runner.units import Scalar

FORMAT = 1
Status = Literal["ok", "skipped", "wrong", "missed", "error", "crashed", "timeout"]
RunStatus = Literal["pending", "running", "finished", "failed", "interrupted"]
Metrics = dict[str, int | float]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)


class RankResult(Record):
    rank: int
    host: str
    device: str
    time_us: float | None = None


class Trace(Record):
    calls: int
    expected: list[int | None]  # None where the calls' collectives are the user's own business
    counted: list[int]
    files: list[str]
    merged: str | None = None
    ops: dict[str, Metrics] = {}  # name -> count, total_us, median_us, max_us


class Result(Record):
    """One line of results.jsonl."""

    case: str
    bench: str
    kind: str
    axes: dict[str, Scalar | None]
    host: str
    device: str
    round: int = 0
    elapsed_s: float = 0.0
    status: Status
    reason: str | None = None
    culprits: list[int] = []
    checked: bool = False
    warnings: list[str] = []  # each says what was seen, then what to do
    metrics: Metrics = {}
    method: dict[str, Any] = {}
    trace: Trace | None = None
    ranks: list[RankResult] = []
    labels: dict[str, str] = {}  # each axis value as it was written
    x: str | None = None  # the axis that the curve runs along
    series_length: int = 1  # results planned for this series over all rounds; fewer means it was cut short
    baseline: str | None = None  # the first variant
    given_up: bool = False  # skipped because of earlier failures, so `resume --failed` runs it
    replaces_host: str | None = None  # a retry on another host also replaces the result from this one
    samples_file: str | None = None  # this and the next are relative to the run's folder
    files: list[str] = []  # logs and profiler reports

    @property
    def key(self) -> tuple[str, str, str, int]:
        return (self.case, self.host, self.device, self.round)

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "skipped")

    def label(self, axis: str) -> str:
        return self.labels.get(axis, str(self.axes[axis]))


class RunInfo(Record):
    """run.json. `config` is a dumped Config with secrets redacted; an imported run has an empty one."""

    format: int = FORMAT
    id: str  # a sweep's job is "<sweep id>/<number>"
    status: RunStatus
    command: list[str] = []
    config: dict[str, Any] = {}
    environment: dict[str, Any] = {}  # host, versions, devices, git_commit, git_dirty, variables; hosts if several
    started: float = 0.0  # seconds since the epoch
    swept: dict[str, Scalar | None] = {}  # the settings that tell this job from the sweep's others
    sources: dict[str, str] = {}  # path -> SHA-256 of the code that is measured


class SweepInfo(Record):
    """sweep.json, beside the jobs' folders."""

    format: int = FORMAT
    id: str
    command: list[str] = []
    paired: bool = False  # the two sides of `ab`


def case_name(bench: str, labels: dict[str, str]) -> str:
    return f"{bench}[{','.join(f'{name}={label}' for name, label in labels.items())}]" if labels else bench
