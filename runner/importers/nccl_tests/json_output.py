"""Parse the JSON that nccl-tests writes with -J."""

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from runner.errors import ConfigError
from runner.importers.imported import Items, limit_results
from runner.importers.nccl_tests.log import (
    IN_PLACE,
    OUT_OF_PLACE,
    Figure,
    Invocation,
    Log,
    LogRank,
    LogRow,
    Timing,
    binary_in,
    nccl_version,
)
from runner.results.records import first_problem

_Whole = Annotated[int, Field(ge=0, lt=2**63)]
_Amount = Annotated[float, Field(ge=0, lt=1e15)]
_Stripped = BeforeValidator(lambda value: (value.strip() or None) if isinstance(value, str) else value)
_JSON_ERROR = 5e-7  # figures have six decimals


class _Model(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _Timing(_Model):
    time: _Amount | None = None
    cpu_time: _Amount | None = None
    bus_bw: _Amount | None = None
    nwrong: _Amount | None = None


class _Result(_Model):
    size: _Whole
    count: _Whole
    type: str
    redop: Annotated[str | None, _Stripped] = None
    root: Annotated[int | None, _Stripped] = None
    out_of_place: _Timing | None = None
    in_place: _Timing | None = None


class _Device(_Model):
    group: int = 0
    hostname: str = ""
    device: _Whole = 0
    device_info: str = ""


class _Config(_Model):
    nthreads: Annotated[int, Field(ge=1, le=1024)] = 1
    ngpus: Annotated[int, Field(ge=1, le=1024)] = 1
    minimum_bytes: _Whole | None = None
    step_factor: _Whole | None = None
    step_bytes: _Whole | None = None
    iterations: _Whole | None = None
    graph: int = 0
    devices: Items[_Device] = []


class _ValueCheck(_Model):
    okay: bool | None = None


class _BandwidthCheck(_Model):
    okay: bool | str | None = None  # "unchecked" where no limit was set


class _File(_Model):
    results: Items[_Result]
    args: Items[str] = []
    env: Items[str] | dict[str, Any] = []
    nccl_version: str | None = None
    config: _Config = _Config()
    out_of_bounds: _ValueCheck = _ValueCheck()
    # It was misspelt until February 2026.
    average: _BandwidthCheck = Field(
        _BandwidthCheck(), validation_alias=AliasChoices("average_bus_bandwidth", "average_bus_bandwidith")
    )
    errors: Items[str] = []


def _row(result: _Result, place: str) -> LogRow:
    timings = {}
    for placement, timing in ((OUT_OF_PLACE, result.out_of_place), (IN_PLACE, result.in_place)):
        if timing and timing.time is not None:
            busbw = None if timing.bus_bw is None else Figure(timing.bus_bw, 0.005)
            timings[placement] = Timing(Figure(timing.time, _JSON_ERROR), busbw, timing.nwrong)
        elif timing and timing.cpu_time is not None:
            raise ConfigError(f"{place}: with -C, nccl-tests gives CPU time and not the op's. Run it without -C")
    return LogRow(place, result.size, result.count, result.type.strip(), result.redop, result.root, timings)


def _variables(env: list[str] | dict[str, Any]) -> dict[str, str]:
    """The environment, which is written as a mapping or as a list of NAME=VALUE."""
    if isinstance(env, dict):
        return {name: str(value) for name, value in env.items()}
    entries = (entry.partition("=") for entry in env)
    return {name: value for name, _, value in entries}


def read_json(text: str, name: str) -> Log:
    """Parse a JSON file, which holds one invocation. `name` is the file's, for messages."""
    try:
        file = _File.model_validate_json(text)
    except ValidationError as error:
        in_env = error.errors()[0]["loc"][:1] == ("env",)
        problem = first_problem(error, depth=1 if in_env else None)
        raise ConfigError(f"{name} is not nccl-tests' JSON: {problem}") from None
    limit_results(len(file.results), name)
    config = file.config
    multiplies = (config.step_factor or 0) > 1
    invocation = Invocation(
        binary=binary_in(file.args[0]) if file.args else None,
        ranks={
            index: LogRank(device.group, device.hostname, device.device, device.device_info)
            for index, device in enumerate(config.devices)
        },
        ranks_per_entry=config.nthreads * config.ngpus,
        first_size=config.minimum_bytes,
        step=config.step_factor if multiplies else config.step_bytes,
        step_multiplies=multiplies,
        iterations=config.iterations,
        graph=config.graph > 0,
        passed=file.out_of_bounds.okay,
        too_slow=file.average.okay in (False, "false"),
        failure="; ".join(filter(None, map(str.strip, file.errors))) or None,
        rows=[_row(result, f"{name}: result {number}") for number, result in enumerate(file.results, 1)],
    )
    version = file.nccl_version or ""
    if version.isascii() and version.isdecimal() and len(version) < 10:
        version = nccl_version(int(version))
    return Log([invocation], {"nccl": version} if version else {}, _variables(file.env))
