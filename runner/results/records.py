"""The records that a run folder stores, in format 1. Readers ignore fields that they do not know."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    WrapValidator,
)
from typing_extensions import TypedDict

from runner.redaction import redact, redact_command_line, redact_text
from runner.units import AxisValue, Scalar

FORMAT = 1
Status = Literal["ok", "skipped", "wrong", "missed", "error", "crashed", "timeout"]
RunStatus = Literal["pending", "running", "finished", "failed", "interrupted"]
Metrics = dict[str, int | float]
SafeKey = Annotated[str, AfterValidator(redact_text)]  # a key that the user's code has chosen


def _validate_and_keep(value: Any, validate: Callable[[Any], Any]) -> Any:
    validate(value)
    return value


# The types are checked, and the keys stay as they were written: in their order, and with any that are not known here.
AS_WRITTEN = (WrapValidator(_validate_and_keep), PlainSerializer(lambda value: value))


class Record(BaseModel):
    """The base of all that is stored or sent between processes: frozen, and without NaN or infinity."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)
    # Fields that other things are found by. A variable such as STEP_KEY may hold the same word by chance.
    identifiers: ClassVar[frozenset[str]] = frozenset()

    def redacted(self) -> Self:
        """This record with the secrets taken out of all fields but its `identifiers`."""
        data = self.model_dump(mode="json")
        safe = redact({name: value for name, value in data.items() if name not in self.identifiers})
        return self if data | safe == data else self.model_validate(data | safe)


class Method(TypedDict, total=False):
    """How a case was measured. A kind from outside may add keys of its own."""

    timer: str  # this and the next as they really were, where `auto` was asked for
    cache: str
    fallback: str
    gate: bool
    batch: int
    period: int  # the calls over which an uneven cost evens out; the batch is a multiple of it
    stop: str
    threads: int
    profile: str
    sanitizer: str  # the tool of compute-sanitizer that the case ran under
    sanitizer_args: list[str]  # the user's other flags for it, which may leave errors out
    cupti: bool
    tf32: bool
    autocast: str  # the dtype at which the check judged what autocast had a part in
    fp8_sums: bool  # the check allowed for an FP8 accumulator of 13 bits
    fine_clock: bool  # the GPU's clock is known to have no coarse ticks
    numa_node: int  # the GPU's
    cpus: str  # that the worker ran on, as in 0-15,32-47
    numa_local: bool  # its memory comes from the GPU's node
    held: list[str]  # inputs that the check could not give new values
    restored: list[str]  # inputs that were put back before each call without `reset` asking for it
    checked_calls: int  # with check.repeat: false
    compiler: str | None
    interpreter: bool
    threaded: bool  # on the CPU, threads beside the calling one were at work during the samples
    kept_bytes: int  # that each call takes and does not give back, if that is over 1 KiB
    no_host_memory: str  # why host_memory_bytes could not be measured
    in_turns: bool  # with the other side of `ab`
    compile: str  # this and the next two are of torch.compile
    graphs: int
    graph_breaks: int
    peak_tflops: float  # that flops_pct is a share of
    backend: str | None
    count: int
    root: int
    group: list[int]
    pairs: str  # hosts or ranks
    retest: bool  # the pair was chosen for what the others had shown
    source: str  # this and the next three are for an imported result
    statistic: str
    placement: str
    graph: bool


class DeviceInfo(TypedDict, total=False):
    """The model and the properties of one CPU or GPU."""

    host: str
    device: str
    name: str | None
    cores: int  # of a CPU; the rest are of a GPU
    uuid: str
    bus_id: str
    memory_bytes: int
    sm_count: int
    capability: int
    l2_bytes: int
    peak_bytes_per_s: float | None


class Environment(TypedDict, total=False):
    """Where a run was measured. A job that waits in a queue has only its commit."""

    host: str
    hosts: list[str]  # if there are several
    cpu: str
    cores: int
    versions: dict[str, str]
    packages: dict[str, str]  # the versions of the installed packages that the cases imported
    devices: list[DeviceInfo]
    variables: dict[str, str]
    git_commit: str
    git_dirty: bool
    git_folder: str  # the top of the working tree or the checkout
    git_checkout_of: str  # for a run of git:REV, the top of the working tree
    git_problem: str  # why there is no commit, though the folder is in a repository


class RankResult(Record):
    """Where one rank ran, and its own median time."""

    rank: int
    host: str
    device: str
    time_us: float | None = None
    numa_node: int | None = None  # that a GPU's rank was bound to


class GroupResult(Record):
    """One of the groups that `split` runs at the same time."""

    ranks: list[int]
    time_us: float
    busbw_gb_s: float | None = None


class Suspect(Record):
    """A host or a device that a run's results speak against."""

    host: str
    device: str | None = None  # None where it is the host as a whole, or its link
    reason: str


class Leader(Record):
    """One of the best candidates, as it was measured again beside the first variant."""

    bench: str
    variant: str
    rounds: int
    speedup: PositiveFloat  # the geometric mean over its cases
    low: PositiveFloat | None = None  # there is no interval for one that dropped out early
    high: PositiveFloat | None = None
    verdict: str  # faster, slower, same or inconclusive
    scatter: PositiveFloat = 1.0  # its best round's speed-up over that of its worst
    spread: PositiveFloat  # the first variant's slowest round over its fastest


class TracedCalls(Record):
    """The collectives of one kind in a trace. What the trace does not tell is None."""

    op: str
    size_bytes: int | None
    dtype: str | None
    group_size: int | None
    calls: int
    ranks: str | None = None  # of the group, as in 0-7 or 0-120:8; for a send or a receive, its two ends


class Trace(Record):
    """The summary of a case's traces. Its lists have an entry for each rank."""

    calls: int
    expected: list[int | None]  # None where the calls' collectives are the user's own business
    counted: list[int]
    files: list[str]
    merged: str | None = None
    ops: dict[SafeKey, Metrics] = {}  # name -> count, total_us, self_us, median_us, max_us
    collectives: list[TracedCalls] = []  # of rank 0, in the user's own code


class BreakdownRow(Record):
    """An op, a kernel or a Python function, with what it takes in one call, without what it calls."""

    name: str
    kind: Literal["op", "kernel", "function"]
    shapes: tuple[tuple[int, ...], ...] = ()  # of an op's tensors, or of those of the op that launched a kernel
    dtypes: tuple[str, ...] = ()
    calls: float
    self_us: float
    file: str | None = None  # where a function is defined
    line: int | None = None
    # The next two hold for most of its time.
    detail: str | None = None  # the op that an op or a kernel is a part of, or the builtin that a function is in
    caller: str | None = None  # the user's function that leads to it, with its file and line


class Finding(Record):
    """What one of Nsight Compute's rules says of a kernel. It has at most one of the two estimates."""

    rule: str
    title: str
    text: str
    speedup_pct: float | None = None  # the share of the whole kernel's time that could be saved
    local_speedup_pct: float | None = None  # the gain within one unit of the GPU, which says nothing of that time
    section: str
    kernel: str  # its signature


class ProfiledKernel(Record):
    """The launches of one kernel with one grid and block, in a report of Nsight Compute."""

    name: str
    signature: str
    grid: str | None = None  # as in 256x256
    block: str | None = None
    dynamic_shared_bytes: int = 0
    launches: int
    time_us: float | None = None  # of the median launch
    total_us: float | None = None
    sections: list[str] = []  # those that Nsight's rules were applied to


class CompiledKernel(Record):
    """One kernel of a case, as the compiler made it. results/kernels.py has what follows from it."""

    name: str
    symbol: str
    capability: int  # of the GPU that the figures are for
    registers: int  # of a thread
    shared_bytes: int  # of a block; with no `threads`, only the static part
    local_bytes: int  # of a thread
    spill_bytes: int  # that its code stores to local memory for want of registers
    barriers: int = 0
    uses_tensor_memory: bool = False
    config: str | None = None  # in a plan, one of those that an autotuner will choose from
    threads: int | None = None  # of a block; this and the next three only where the launch is known
    blocks_per_sm: int | None = None
    occupancy_pct: float | None = None
    limited_by: tuple[str, ...] = ()
    instructions: dict[str, int] | None = None  # static counts by class, with `explain`; empty with no disassembler
    sass_digest: str | None = None


UNCOLLECTED = "it cannot be collected"  # begins the reason of a result that stands for a broken file of a suite


class Input(Record):
    """One value that a timed call gets. worker/description.py makes it, and ab/inputs.py compares it."""

    form: str  # as in float32[1000, 8], or int
    digest: str | None = None  # of its values, if they count
    size_bytes: int = 0  # of an array or a long container
    is_given: bool = False  # as an argument; otherwise the code or an object holds it
    is_written: bool = False  # by the calls
    is_opaque: bool = False  # an argument that does not tell what it holds, such as a generator


class InputDescription(Record):
    """All that a timed call gets, by name."""

    values: dict[str, Input] = {}
    is_whole: bool = True


def short_digest(data: str | bytes) -> str:
    """A digest that shows a change, and is too short to confirm a guess at a secret."""
    return hashlib.sha256(data.encode(errors="replace") if isinstance(data, str) else data).hexdigest()[:4]


class ErrorMap(Record):
    """Where a tensor's wrong values are, on a small grid."""

    dims: list[int]  # that run down and across. Without any, the flat index is cut into rows
    sides: tuple[PositiveInt, PositiveInt]  # the number of indices down and across
    cell: tuple[PositiveInt, PositiveInt]  # and of those in one cell
    rows: list[str]  # a digit for each cell, by its share of wrong values: none, to 10%, to 50%, more, or all


class WrongValues(Record):
    """The values of the output that a `wrong` result's reason tells of."""

    output: str
    shape: list[int]
    count: int | None = None  # of those beyond the tolerance; None if they could not be examined
    patterns: list[str] = []  # sentences on what they have in common, with which the reason ends
    map: ErrorMap | None = None
    saved: list[tuple[int, int]] | None = None  # the part that is in the file: a start and a stop for each dimension
    not_saved: str | None = None  # why there is no file

    def without_tensors(self, why: str) -> Self:
        return self.model_copy(update={"saved": None, "not_saved": why})


class Result(Record):
    """One line of results.jsonl."""

    identifiers = frozenset(
        {"case", "bench", "kind", "host", "device", "status", "x", "baseline", "baseline_case", "samples_file", "files"}
        | {"trace", "warning_codes", "accepted", "part_of"}
    )

    case: str
    bench: str
    kind: str
    axes: dict[str, AxisValue | None]
    host: str
    device: str
    round: int = 0
    elapsed_s: float = 0.0
    status: Status
    reason: str | None = None
    error_type: str | None = None  # the class of the exception, if one made it an `error`
    culprits: list[int] = []
    wrong_values: WrongValues | None = None
    checked: bool = False
    checks: dict[str, str] = {}  # each probe of the check: `passed`, `failed` or `skipped: why`
    warnings: list[str] = []  # each says what was seen, then what to do
    warning_codes: list[str] = []  # one for each warning; none in results from before there were codes
    accepted: list[str] = []  # those of the codes that the benchmark's `accept` names, which have no consequence
    metrics: Metrics = {}
    method: Annotated[Method, *AS_WRITTEN] = {}
    inputs: InputDescription | None = None  # none in older results, or in imported ones
    trace: Trace | None = None
    breakdown: list[BreakdownRow] = []  # with --explain, the largest first
    findings: list[Finding] = []  # the largest gain first
    profiled_kernels: list[ProfiledKernel] = []  # the one with the most time first, and Nsight's metrics are of that
    kernels: list[CompiledKernel] = []  # of CUDA C++ or Triton
    ranks: list[RankResult] = []
    groups: list[GroupResult] = []
    labels: dict[str, str] = {}  # each axis value as it was written
    x: str | None = None  # the axis that the curve runs along
    series_length: int = 1  # results planned for this series over all rounds; fewer means it was cut short
    baseline: str | None = None  # the first variant
    baseline_case: str | None = None  # the case of that variant which its speed-up is over
    candidate: bool = False  # its variant is one, so it is ranked
    part_of: str | None = None  # the benchmark whose call makes this case as often as the axis `calls` says
    given_up: bool = False  # skipped because of earlier failures, so `resume --failed` runs it
    replaces_host: str | None = None  # a retry on another host also replaces the result from this one
    samples_file: str | None = None  # this and the next are relative to the run's folder
    files: list[str] = []  # logs and profiler reports

    @property
    def key(self) -> tuple[str, str, str, int]:
        """What tells this result from a run's others."""
        return (self.case, self.host, self.device, self.round)

    @property
    def case_key(self) -> tuple[str, str, str]:
        """What all rounds of its case share."""
        return (self.case, self.host, self.device)

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "skipped")

    def label(self, axis: str) -> str:
        """The value of an axis as it was written."""
        return self.labels.get(axis, str(self.axes[axis]))


class RunInfo(Record):
    """The contents of run.json. `config` is a dumped Config with secrets redacted, and empty for an import."""

    identifiers = frozenset({"id", "status", "sources", "loaded", "leaders"})

    format: int = FORMAT
    id: str  # a sweep's job is "<sweep id>/<number>"
    status: RunStatus
    command: list[str] = []
    config: dict[str, Any] = {}
    environment: Annotated[Environment, *AS_WRITTEN] = {}
    started: float = 0.0  # seconds since the epoch
    swept: dict[str, Scalar | None] = {}  # the settings that tell this job from the sweep's others
    side: str | None = None  # of a comparison: the revision, file or overrides that tell it from the other side
    sources: dict[str, str] = {}  # path -> SHA-256 of the code that is measured
    loaded: dict[str, str] = {}  # path -> SHA-256 of the user's modules, as the workers really imported them
    suspects: list[Suspect] = []
    leaders: list[Leader] = []
    secrets: dict[str, list[int]] = {}  # name -> which of the command's values for it the job had, counted from 0

    def redacted(self) -> Self:
        safe = super().redacted()
        commit = {name: value for name, value in self.environment.items() if name == "git_commit"}
        return safe.model_copy(
            update={"command": redact_command_line(self.command), "environment": {**safe.environment, **commit}}
        )

    @property
    def started_iso(self) -> str | None:
        if not 0 < self.started < 2**33:
            return None
        return datetime.fromtimestamp(self.started, UTC).isoformat(timespec="seconds")


class SweepInfo(Record):
    """The contents of sweep.json, which lies beside the jobs' folders."""

    format: int = FORMAT
    id: str
    command: list[str] = []
    paired: bool = False  # the two sides of `ab`
    failure: str | None = None  # why its command failed, where its jobs do not show that


def as_lines(results: Iterable[Result]) -> str:
    """The text of a results.jsonl."""
    return "".join(result.model_dump_json() + "\n" for result in results)


def case_name(bench: str, labels: dict[str, str]) -> str:
    """Name a case by its benchmark and its axes, as in `copy[size=1KiB,dtype=float32]`."""
    return f"{bench}[{','.join(map('='.join, labels.items()))}]" if labels else bench


def device_models(environment: Environment) -> dict[tuple[str | None, str | None], str | None]:
    """The model name of each device, by its host and device."""
    return {(info.get("host"), info.get("device")): info.get("name") for info in environment.get("devices") or ()}


def as_text(value: object) -> str:
    """A value as it would be typed in YAML."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Flatten nested mappings into one level of dotted names and text."""
    flat = {}
    for name, value in data.items():
        if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = as_text(value)
    return flat


def first_problem(error: ValidationError, depth: int | None = None) -> str:
    """Describe the first error in a JSON file by its field, of which `depth` levels are named.

    It never quotes the input, which may be a whole environment with its secrets.
    """
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"][:depth]))
    return f"{field}: {first['msg']}" if field else first["msg"]
