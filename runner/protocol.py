"""The JSON messages between a supervisor and its workers, one to a line."""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from runner.results.measurement import Measurement, Observation
from runner.results.records import Record
from runner.units import Scalar


class Gpu(Record):
    index: int
    name: str
    uuid: str
    memory_bytes: int
    sm_count: int
    capability: int  # 90 for sm_90
    l2_bytes: int = 0
    peak_bytes_per_s: float | None = None


class Machine(Record):
    """What one launched process can use."""

    type: Literal["machine"] = "machine"
    host: str
    cpu: str = ""
    cores: int
    memory_bytes: int
    gpus: tuple[Gpu, ...] = ()
    gpu_problem: str | None = None  # there is an NVIDIA GPU that torch cannot use: why, and the cure
    versions: dict[str, str] = {}
    missing: dict[str, str] = {}  # cupy, nvrtc, triton or nccl -> why it cannot be used, and the cure


class KernelSource(Record):
    """One compilation. Cases that share it share the compiled kernel."""

    code: str
    path: str | None  # for the compiler's messages
    include_dir: str | None
    entry: str  # with its template arguments
    options: tuple[str, ...]  # the user's flags and -D definitions
    capability: int


class Parameter(Record):
    ctype: str  # as C++ spells it
    dtype: str | None  # of the value or of what is pointed to; None where no dtype matches
    pointer: bool


class Signature(Record):
    parameters: tuple[Parameter, ...] = ()
    registers: int | None = None
    shared_bytes: int | None = None
    error: str | None = None  # the compiler's lines


class Probe(Record):
    type: Literal["probe"] = "probe"


class Compile(Record):
    type: Literal["compile"] = "compile"
    kernels: list[KernelSource]


class Compiled(Record):
    type: Literal["compiled"] = "compiled"
    signatures: list[Signature]


class Join(Record):
    """Become a rank. Answered by Ready once the device is, and by Ready again after Connect."""

    type: Literal["join"] = "join"
    rank: int
    world_size: int
    device: str
    threads: int | None  # None leaves it to OMP_NUM_THREADS
    backend: str | None  # None: no process group
    store: str  # file:PATH (from the scratch folder), or tcp:HOST:PORT/PREFIX
    init_s: float
    op_s: float
    case_s: float


class Connect(Record):
    """Every rank is up, so the rendezvous will not have to wait for a slow one."""

    type: Literal["connect"] = "connect"


class Ready(Record):
    type: Literal["ready"] = "ready"


class Task(Record):
    type: Literal["task"] = "task"
    case: str
    benchmark: dict[str, Any]  # a dumped Benchmark: the variant's, with its settings
    values: dict[str, Scalar | None]  # every axis, defaults included, with device_type and sm_count
    seed: int
    profile: dict[str, Any]
    passes: tuple[Literal["time", "counters", "trace"], ...] = ("time",)
    batch: int | None = None  # `ab` gives both sides the same


class Ping(Record):
    type: Literal["ping"] = "ping"


class Quit(Record):
    type: Literal["quit"] = "quit"


class Beat(Record):
    """How far a rank has come, from its side thread."""

    type: Literal["beat"] = "beat"
    progress: tuple[int, int]  # meetings entered, then operations entered since the last meeting
    waiting: bool  # its main thread is inside torch.distributed
    answer: bool = False  # to a Ping


class Measured(Record):
    """The timing, handed over before counters or traces can put it at risk."""

    type: Literal["measured"] = "measured"
    measurement: Measurement


class Done(Record):
    type: Literal["done"] = "done"
    observation: Observation = Field(default_factory=Observation)


class Failed(Record):
    type: Literal["failed"] = "failed"
    cause: Literal["raised", "timeout", "peer"]  # its own fault, or else how its wait for the others ended
    summary: str
    traceback: str
    beat: Beat | None = None


Message = Annotated[
    Machine
    | Probe
    | Compile
    | Compiled
    | Join
    | Connect
    | Ready
    | Task
    | Ping
    | Quit
    | Beat
    | Measured
    | Done
    | Failed,
    Field(discriminator="type"),
]

SCRATCH_VARIABLE = "KERNRIG_SCRATCH"  # a folder of the worker's own; what it leaves there is kept with the run


@cache
def _adapter() -> TypeAdapter[Message]:
    return TypeAdapter(Message)


def encode(message: Message) -> bytes:
    return message.model_dump_json().encode() + b"\n"


def decode(line: bytes | str) -> Message:
    return _adapter().validate_json(line)
