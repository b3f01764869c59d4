"""The JSON messages between a supervisor and its workers, and the records that they carry.

A worker is sent Probe, Compile, Precompile or Discover, or else Join, Connect and a Task for each case. It answers a
Task with Measured and then Done, and anything with Failed.
"""

import re
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from runner.framing import frame
from runner.results.measurement import Measurement, Observation
from runner.results.records import CompiledKernel, Record
from runner.trees import Tree
from runner.units import AxisValue

SCRATCH_VARIABLE = "KERNRIG_SCRATCH"  # a folder of the worker's own; what it leaves there is kept with the run
ALLOCATIONS_FILE = "tensors.json"  # in that folder, under compute-sanitizer: each tensor's address and size


class GpuInfo(Record):
    """One GPU, as a probe finds it."""

    index: int  # among its host's
    own_index: int | None = None  # among those that its process sees, where processes have shared a host's out
    name: str
    uuid: str
    bus_id: str = ""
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
    gpus: tuple[GpuInfo, ...] = ()
    gpu_problem: str | None = None  # there is an NVIDIA GPU that torch cannot use: why, and the cure
    versions: dict[str, str] = {}
    missing: dict[str, str] = {}  # cupy, nvrtc, nvcc, triton or nccl -> why it cannot be used, and the cure


def asks_for_rdc(options: Sequence[str]) -> bool:
    """Whether nvcc's options ask for relocatable device code."""
    return re.findall(r"(?:^| )(?:-rdc|--relocatable-device-code)[= ](\w+)", " ".join(options))[-1:] == ["true"]


class KernelSource(Record):
    """One compilation of CUDA C++. Cases that share it share what is built."""

    type: Literal["kernel"] = "kernel"
    files: tuple[str, ...] = ()  # included in order, or else compiled apart and linked
    code: str = ""  # in place of files
    folder: str | None = None  # relative paths in the options start here
    entry: str  # with its template arguments
    parameters: str | None = None  # in C++, to tell overloads apart
    arity: int = 0  # how many arguments it is given
    host: bool = False  # the entry is a host function
    compiler: str = "auto"
    options: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    libraries: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # the names under `globals`
    setup: str | None = None  # a host function that is built into one library with the entry
    constants: tuple[str, ...] = ()  # the names whose values are wanted in place of the entry
    capability: int

    @property
    def is_relocatable(self) -> bool:
        return asks_for_rdc(self.options)


class ExtensionSource(Record):
    """One build of a torch extension."""

    type: Literal["extension"] = "extension"
    files: tuple[str, ...]
    folder: str | None = None
    entry: str  # the function that is called
    options: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    capability: int | None = None  # None where there is no CUDA file


Source = KernelSource | ExtensionSource


class CType(Record):
    """A C++ type, as far as it takes to make a value of it."""

    spelling: str
    dtype: str | None = None  # of a number, of an enum's integer, or of what a pointer points to
    pointer: bool = False
    size_bytes: int = 0
    members: tuple[tuple[str, int, "CType"], ...] | None = None  # a struct's names, offsets and types
    enumerators: dict[str, int] | None = None
    element: "CType | None" = None  # of an array
    target: "CType | None" = None  # what a pointer points to, where that is a pointer or a tensor map
    alignment_bytes: int = 1  # of what a pointer points to


class Limits(Record):
    """What a compiled kernel asks of its launch."""

    capability: int  # that it was compiled for
    max_threads: int | None = None  # __launch_bounds__
    cluster: tuple[int, int, int] | None = None  # __cluster_dims__
    needs_cluster: bool = False
    max_cluster_blocks: int | None = None
    syncs_grid: bool = False
    always_syncs_grid: bool = False  # whatever its arguments are
    uses_dynamic_shared: bool = False


class Signature(Record):
    """What compiling a source has shown of its entry, or why it could not be compiled."""

    compiler: str | None = None
    capability: int = 0  # of the GPU that it was built for, whatever architecture the options name
    parameters: tuple[CType, ...] = ()
    returns: str = "void"
    variables: dict[str, tuple[str, CType]] = {}  # the symbol and the type of each name under `globals`
    constants: dict[str, int] = {}  # the values of those that the source was asked for
    has_state: bool = False  # there are __constant__ or __device__ variables, which outlast a launch
    unfilled: tuple[str, ...] = ()  # __constant__ variables that would be read as zeros
    unused_macros: tuple[str, ...] = ()  # under `defines`, but nowhere in the user's files
    kernels: tuple[CompiledKernel, ...] = ()  # the entry, or those that a host function or an extension can launch
    limits: Limits | None = None  # None for a host function
    error: str | None = None  # the compiler's lines
    missing: str | None = None  # the compiler that it needs is not installed: why, and the cure


class Secrets(Record):
    """The variables that a worker under a profiler is started without, since the report has that environment."""

    type: Literal["secrets"] = "secrets"
    env: dict[str, str]


class Probe(Record):
    """Describe the machine. Answered by Machine."""

    type: Literal["probe"] = "probe"


class Compile(Record):
    """Build these sources. Answered by a Compiled for each as it is ready, and then by Done."""

    type: Literal["compile"] = "compile"
    sources: list[Annotated[Source, Field(discriminator="type")]]
    at_once: int


class Compiled(Record):
    """The signature of the source at this index of a Compile."""

    type: Literal["compiled"] = "compiled"
    index: int
    signature: Signature


class Discover(Record):
    """List the cases that a benchmark's code has. Answered by Discovery."""

    type: Literal["discover"] = "discover"
    benchmark: dict[str, Any]
    seed: int
    tree: Tree | None = None


class DiscoveredCase(Record):
    """One case that a kind has found in the user's code, or a part of that code which could not be collected."""

    test: str = ""  # with `parameters`, it must be the same in every process and checkout
    parameters: dict[str, AxisValue] = {}
    plain: tuple[str, ...] = ()  # the parameters that can take a value from the config
    overrides: dict[str, AxisValue] = {}  # those that do, which planning decides
    location: str = ""  # for the kind to find it again
    timeout_s: float | None = None  # that the code asks for
    skip: str | None = None
    error: str | None = None


class Discovery(Record):
    """The cases that a benchmark's code has, and what the user should know of the rest."""

    type: Literal["discovery"] = "discovery"
    cases: list[DiscoveredCase]
    notices: list[str] = []


class CaseName(Record):
    """A case, as one host tells another which of its own is meant."""

    job: int
    bench: str
    variant: str | None
    values: dict[str, AxisValue | None] | None = None  # of its axes, only to look them up. None for a probe.
    # What planning found, on which axes and `where` can depend:
    device_type: Literal["cpu", "cuda"] = "cpu"
    pool_size: int = Field(default=1, gt=0, le=1 << 20)
    pair_size: int | None = Field(default=None, gt=0, le=1 << 20)
    sm_count: int = Field(default=1, gt=0, le=1 << 16)
    device_name: str = ""
    hosts: int = 1


class Place(Record):
    """A rank's place in its group, which planning decides."""

    rank: int = Field(ge=0)
    world_size: int
    device: str = Field(pattern=r"^(cpu|cuda:[0-9]{1,4})$")  # as its process calls it
    shown_device: str  # as results do
    cores: int | None = Field(gt=0)  # its share of the host's. None leaves it to OMP_NUM_THREADS.
    group: str = Field(pattern="^[0-9a-f]{16}$")
    spans_processes: bool  # of the launch


class Join(Place):
    """Become a rank. Answered by Ready once the device is, and by Ready again after Connect."""

    type: Literal["join"] = "join"
    threads: int | None  # None leaves it to OMP_NUM_THREADS
    threads_are_a_share: bool = False  # of the host's cores, and not the user's number
    backend: str | None  # None: no process group
    store: str  # file:PATH (from the scratch folder), or tcp:HOST:PORT/PREFIX
    init_s: float
    op_s: float
    case_s: float


class Connect(Record):
    """Make the process group. Every rank is up by now, so the rendezvous will not have to wait for a slow one."""

    type: Literal["connect"] = "connect"


class Ready(Record):
    """The answer to Join and to Connect."""

    type: Literal["ready"] = "ready"


class Turns(Record):
    """How two workers of `ab`, on one host, take their samples in turn."""

    address: str
    is_first: bool
    core: int  # that both move to, if their code uses one thread


class Pass(Record):
    """How to go through a case this time, which no config says."""

    case: str
    passes: tuple[Literal["time", "counters", "trace", "breakdown", "assembly", "capture"], ...] = ("time",)
    classes: tuple[str, ...] = ()  # of the modules that a capture takes whole
    round: int = Field(default=0, ge=0)
    window: int | None = None  # its number in a soak
    batch: int | None = Field(default=None, gt=0)  # `ab` gives both sides the same
    period: int | None = Field(default=None, gt=0)  # what the measurement that chose the batch found
    is_try_out: bool = False  # it chooses the batch for the rounds of `ab`
    full_budget_s: float | None = None  # where `ab` has cut measure.budget short: what it would have been
    brief: bool = False  # an earlier process has made the slower parts of this case's check
    hosts: tuple[int, ...] = ()  # the number of each rank's host
    discovered: DiscoveredCase | None = None
    answers: str | None = None  # the folder of the reference's answers, which candidates share
    stands_in: bool = False  # the code is the reference, and the pass only fills that folder


class Task(Pass):
    """Run one pass of a case. Answered by Measured if it is timed, and then by Done."""

    type: Literal["task"] = "task"
    name: CaseName | None = Field(default=None, exclude=True)  # what another host is sent in its place
    benchmark: dict[str, Any]  # a dumped Benchmark: the variant's, with its settings
    values: dict[str, AxisValue | None]  # every axis, defaults included, with device_type and sm_count
    seed: int
    profile: dict[str, Any]
    tree: Tree | None = None
    turns: Turns | None = None


class Precompile(Record):
    """Compile a case's kernels as its first call would, and run nothing. Answered by Precompiled."""

    type: Literal["precompile"] = "precompile"
    task: Task
    capability: int | None  # None where there is no GPU


class Precompiled(Record):
    """The kernels that a case may launch, or why they are not known."""

    type: Literal["precompiled"] = "precompiled"
    kernels: list[CompiledKernel] = []
    error: str | None = None


class Ping(Record):
    """Say at once how far you have come. Answered by a Beat."""

    type: Literal["ping"] = "ping"


class Quit(Record):
    """Exit normally, so that a profiler writes its report."""

    type: Literal["quit"] = "quit"


class Beat(Record):
    """A heartbeat from a rank's side thread, which says how far the rank has come."""

    type: Literal["beat"] = "beat"
    progress: tuple[int, int]  # meetings entered, then operations entered since the last meeting
    waiting: bool  # its main thread is inside torch.distributed
    answer: bool = False  # to a Ping
    clock_s: float = 0.0  # by its own host's clock, from just before it looked


class LoadedCode(Record):
    """What a worker has imported since it last said so."""

    files: dict[str, str] = {}  # the user's: path -> SHA-256 of what was run
    new: list[str] = []  # those of them that were written while it lived, perhaps by the code itself
    packages: dict[str, str] = {}  # the installed ones, with their versions
    # The next two are told only by a full pass.
    modules: dict[str, str] = {}  # installed or not: path -> the end of that path which the module's name gives
    libraries: list[str] = []  # the files that it has mapped as code
    # And these only by a try-out.
    opened: list[str] = []  # by its Python code
    programs: list[str] = []  # that the commands of its child processes name


class Measured(Record):
    """The timing, handed over before counters or traces can put it at risk."""

    type: Literal["measured"] = "measured"
    measurement: Measurement
    loaded: LoadedCode = Field(default_factory=LoadedCode)


class Done(Record):
    """The end of a Task or a Compile, with any counters and trace."""

    type: Literal["done"] = "done"
    observation: Observation = Field(default_factory=Observation)
    left_state: bool = False  # the next case in this process might notice this one
    is_capture: bool = False

    @property
    def has_files(self) -> bool:
        """Whether the worker has left files for the supervisor in its scratch folder."""
        return bool(self.is_capture or self.observation.trace or self.observation.kernels)


class Missing(Record):
    """What a worker's code raised for the lack of, if anything. An older revision may well lack it."""

    file: bool = False
    attribute: str | None = None  # of a module


class Failed(Record):
    """The exception that ended an order. The worker stays, so that the other ranks keep their connections."""

    type: Literal["failed"] = "failed"
    cause: Literal["raised", "skip", "timeout", "peer"]  # its own doing, or else how its wait for the others ended
    summary: str
    traceback: str
    beat: Beat | None = None
    error_type: str | None = None  # the name of the exception's class
    missing: Missing = Missing()


Message = Annotated[
    Machine
    | Secrets
    | Probe
    | Compile
    | Compiled
    | Discover
    | Discovery
    | Join
    | Connect
    | Ready
    | Task
    | Precompile
    | Precompiled
    | Ping
    | Quit
    | Beat
    | Measured
    | Done
    | Failed,
    Field(discriminator="type"),
]


@cache
def _adapter() -> TypeAdapter[Message]:
    return TypeAdapter(Message)


def encode(message: Message) -> bytes:
    """Frame a message for the worker's socket."""
    return frame(message.model_dump_json().encode())


def decode(line: bytes | str) -> Message:
    return _adapter().validate_json(line)
