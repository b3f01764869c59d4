"""The typed config. In a resolved Config each benchmark and variant is whole, with the settings that apply to it."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from runner.config.fields import (
    AutoCount,
    Count,
    Counters,
    Devices,
    EnvName,
    EnvValue,
    Expression,
    Fill,
    Flag,
    Listed,
    PositiveCount,
    Seconds,
    Share,
    Text,
    TimeoutSeconds,
    Tolerance,
    TraceCalls,
    Warmup,
    choice,
    shorthand,
)


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Measure(Model):
    warmup: Warmup = Field(default=0.1, description="A duration with its unit, or a whole number of calls.")
    samples: AutoCount = Field(default=None, description="A count, or auto: at least 10, until precision or budget.")
    precision: Share = Field(default=0.01, description="Half-width of the median's 95% interval.")
    budget_s: Seconds = Field(default=1.0, alias="budget", description="How long to sample at most.")
    batch: AutoCount = Field(default=None, description="Calls per sample.")
    cache: Annotated[str, choice("auto", "cold", "warm")] = "auto"
    timer: Annotated[str, choice("auto", "host", "event", "graph", "cupti")] = "auto"


class Timeout(Model):
    init_s: TimeoutSeconds = Field(default=120.0, alias="init", description="Start-up and rendezvous.")
    op_s: TimeoutSeconds = Field(default=60.0, alias="op", description="The timeout of the process group under test.")
    case_s: TimeoutSeconds = Field(
        default=300.0, alias="case", description="Hard deadline, kept from outside the worker."
    )


class Settings(Model):
    """What the root, a benchmark and the command line can each set."""

    device: Devices = Field(default="auto", description="auto, cpu, cuda, cuda:1, a list of GPUs, or all.")
    env: dict[EnvName, EnvValue] = Field(
        default={}, description="For the workers. A list makes an axis, and null unsets."
    )
    threads: AutoCount = Field(default=None, description="CPU threads per rank; auto shares the cores out.")
    measure: Measure = Field(default_factory=Measure)
    timeout: Timeout = Field(default_factory=Timeout)
    counters: Counters = Field(
        default=(), description="CUPTI counters: short or raw names, or true for the five short ones."
    )
    trace: TraceCalls = Field(
        default=0, description="true (10 calls), or a number of calls to record with torch.profiler."
    )


class Tensor(Model):
    shape: Expression
    dtype: Expression = None
    requires_grad: Flag = False
    fill: Fill | None = Field(
        default=None, description="normal, randint, uniform, zeros, ones, arange, output or a number."
    )
    high: Expression = Field(default=None, description="The exclusive upper bound of randint.")


class Launch(Model):
    grid: Expression
    block: Expression = None
    shared: Expression = Field(default=0, description="Dynamic shared memory in bytes.")


class Check(Model):
    enabled: Flag = Field(default=True, description="`check: false` turns the check off, a collective's too.")
    expect: dict[str, Expression] = Field(default={}, description="A tensor's name, or result, to its expected value.")
    reference: Text | None = Field(default=None, description="A function that gets copies of the same arguments.")
    rtol: Tolerance | None = None
    atol: Tolerance | None = None


class Work(Model):
    bytes: Expression = None
    flops: Expression = None
    items: Expression = None


class Straggler(Model):
    rank: Expression
    delay_s: Seconds = Field(alias="delay")


class Requirement(Model):
    that: Expression
    where: Expression = None


class Benchmark(Settings):
    kind: Annotated[str, choice("python", "cuda", "triton", "collective")] | None = None
    description: Text = ""
    folder: Text | None = Field(
        default=None, description="Where its modules are looked up; by default the file's folder."
    )

    axes: dict[str, Any] = Field(default={}, description="Name to a value, a list or a range such as 1KiB..1MiB:x4.")
    points: list[dict[str, Any]] = Field(default=[], description="Rows of values that vary together.")
    let: dict[str, Expression] = Field(default={}, description="Derived names.")
    where: Expression = Field(default=None, description="A filter on cases.")
    x: Text | None = Field(default=None, description="The whole-number axis that curves run along.")
    variants: dict[str, "Benchmark"] = Field(default={}, description="Name to keys that replace the benchmark's.")

    tensors: dict[str, Tensor] = {}
    args: Annotated[list[Expression], Listed] = []
    kwargs: dict[str, Expression] = {}
    reset: Annotated[list[Text], Listed] = Field(default=[], description="Tensors restored before every call.")
    check: Annotated[Check | None, shorthand("enabled", Check | Flag | None)] = None
    work: Work = Field(default_factory=Work)
    require: Annotated[list[Annotated[Requirement, shorthand("that", Requirement | str)]], Listed] = []

    call: Text | None = Field(default=None, description="package.module:name, file.py:name or a dotted name.")
    setup: Text | None = Field(default=None, description="A function that returns the function to time.")
    arrays: Annotated[str, choice("torch", "cupy", "numpy")] = "torch"

    source: Text | None = Field(default=None, description="A CUDA C++ file.")
    code: Text | None = Field(default=None, description="CUDA C++, inline.")
    entry: Text | None = None
    template: Annotated[list[Expression], Listed] = []
    defines: dict[str, Expression] = {}
    options: Annotated[list[Text], Listed] = []
    launch: Launch | None = None

    # A collective's axes may be written as keys. Resolving moves them to `axes`.
    op: Any = None
    world_size: Any = None
    size: Any = None
    dtype: Any = None
    reduce: Any = None
    root: Any = None
    backend: Any = None
    overlap: Any = None
    group: Expression = Field(default=None, description="The ranks of a subgroup, numbered in the world.")
    straggler: Straggler | None = None


class Profile(Model):
    mode: Annotated[str, choice("none", "external", "nsys", "ncu")] = "none"
    warmup: Count = 1
    calls: PositiveCount = 1
    args: Annotated[list[Text], Listed] = Field(default=[], description="Passed to nsys or ncu.")

    @property
    def active(self) -> bool:
        return self.mode != "none"


class Mlflow(Model):
    enabled: Flag = True
    uri: Text | None = None
    experiment: Text | None = None


class Config(Settings):
    bench: dict[str, Benchmark] = {}
    axes: dict[str, Any] = Field(default={}, description="Replaces that axis in every benchmark that has it.")
    parallel: Flag = Field(default=False, description="Measure on several GPUs at the same time.")
    rounds: PositiveCount = Field(default=1, description="Repeats of each case, each in fresh processes.")
    seed: Count = 0
    profile: Profile = Field(default_factory=Profile)
    fail_fast: Flag = False
    fail_on: Annotated[list[Annotated[str, choice("skipped", "inconclusive")]], Listed] = []
    objective: Text | None = Field(default=None, description="The metric that a job returns to an optimising sweeper.")
    output_dir: Text = "outputs"
    tags: dict[str, Text] = {}
    mlflow: Mlflow = Field(default_factory=Mlflow)
