"""The settings, which say how a benchmark is measured. The root, a benchmark and the command line can each set them."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from runner.config.fields import (
    AutoCount,
    AutoFlag,
    Count,
    Counters,
    Devices,
    EnvName,
    EnvValue,
    Flag,
    Peak,
    Seconds,
    Share,
    Text,
    TimeoutSeconds,
    TraceCalls,
    Warmup,
    WarningCodes,
    choice,
)


def _written_defaults(schema: dict[str, Any], model: type[BaseModel]) -> None:
    """Put the defaults into a JSON Schema as a file has them.

    Editors offer them, so they are `auto` where the model has None.
    """
    defaults = model.model_construct().model_dump(mode="json", by_alias=True)
    defaults |= {name: key.default for name, key in getattr(model, "axis_keys", {}).items()}
    for name, field in model.model_fields.items():
        key = field.alias or name
        if "default" in schema["properties"][key]:
            is_seconds = name == f"{key}_s" and defaults[key] is not None
            schema["properties"][key]["default"] = f"{defaults[key]:g}s" if is_seconds else defaults[key]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, json_schema_extra=_written_defaults)


class Measure(Model):
    warmup: Warmup = Field(
        default=0.1, description="How long to call the code before sampling: a duration, or a number of calls."
    )
    samples: AutoCount = Field(
        default=None,
        description="How many samples to take. `auto` takes at least 10, and stops at `precision` or `budget`.",
    )
    precision: Share = Field(
        default=0.01, description="Sampling stops once the median's 95% interval is within this of it."
    )
    budget_s: Seconds = Field(
        default=1.0,
        alias="budget",
        description="Sampling stops after this long, once it has 10 samples, unless `samples` is a number.",
    )
    screen: AutoFlag = Field(
        default=None,
        description="Whether `warmup` is cut to 10 ms and `budget` to 20 ms. `auto` does so for a candidate, unless "
        "it has `require` or you have set how long to sample.",
    )
    duration_s: Seconds | None = Field(
        default=None,
        alias="duration",
        description="Makes a soak: each case is measured and checked for this long, in place of `budget` and "
        "`precision`.",
    )
    batch: AutoCount = Field(
        default=None, description="How many calls one sample times. `auto` goes by the kind and the length of a call."
    )
    cache: Annotated[str, choice("auto", "cold", "warm")] = Field(
        default="auto",
        description="`cold` flushes the cache before each sample, and `warm` does not. `auto` is cold for a case on "
        "one GPU, unless `batch` is above 1.",
    )
    timer: Annotated[str, choice("auto", "host", "event", "graph", "cupti")] = Field(
        default="auto",
        description="The clock: `host`, or on a GPU also `event`, `graph` or `cupti`. `auto` is `event` on a GPU "
        "and `host` on the CPU.",
    )
    isolate: AutoFlag = Field(
        default=None,
        description="Whether each case gets a fresh process. `auto` starts one after a case that left state behind.",
    )
    peak_tflops: Peak = Field(
        default=None,
        description="The peak for `flops_pct`. `auto` takes the published figure, if kernrig knows the device.",
    )
    peak_gb_s: Peak = Field(
        default=None, description="The peak for `bandwidth_pct`. `auto` takes what the GPU reports."
    )
    leaders: Count = Field(
        default=3, description="How many of the best candidates are measured again. With 0, no winner is named."
    )
    explain: Flag = Field(
        default=False,
        description="Whether one more pass finds where the time goes, and keeps each kernel's PTX and SASS. "
        "`--explain` sets it.",
    )


class Timeout(Model):
    init_s: TimeoutSeconds = Field(
        default=120.0,
        alias="init",
        description="How long the workers may take to start and find each other, and hosts to join a launch.",
    )
    op_s: TimeoutSeconds = Field(
        default=60.0,
        alias="op",
        description="How long one collective operation may take, as the process group's timeout.",
    )
    case_s: TimeoutSeconds = Field(
        default=300.0, alias="case", description="How long a whole case may take. It ends any hang."
    )


class Interpreter(Model):
    python: Text | None = Field(
        default=None,
        description="The workers' Python, or the folder of its environment. By default it is kernrig's own.",
    )


class Settings(Model):
    device: Devices = Field(
        default="auto",
        description="Where to measure: `cpu`, `cuda`, `cuda:1`, a list of GPUs, or `all`. `auto` prefers GPUs.",
    )
    env: dict[EnvName, EnvValue] = Field(
        default={}, description="Environment variables for the workers. A list makes an axis, and `null` unsets one."
    )
    threads: AutoCount = Field(
        default=None,
        description="CPU threads for each rank. `auto` follows OMP_NUM_THREADS, or else divides the cores among the "
        "ranks.",
    )
    measure: Measure = Field(default_factory=Measure, description="How each case is timed.")
    timeout: Timeout = Field(default_factory=Timeout, description="How long to wait before a case fails.")
    runtime: Interpreter = Field(default_factory=Interpreter, description="The environment that the workers run in.")
    counters: Counters = Field(
        default=(),
        description="Hardware counters to read after the timing: short names or CUPTI metrics. `true` reads all five "
        "short names.",
    )
    trace: TraceCalls = Field(
        default=0, description="How many calls to record with torch.profiler after the timing. `true` records 10."
    )
    accept: WarningCodes = Field(
        default=(),
        description="The codes of warnings that are meant, and so cost a case neither its figures nor its credit.",
    )
