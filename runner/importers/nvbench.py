"""Import the JSON that NVBench writes with --json."""

import math
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from runner.errors import ConfigError, shorten
from runner.importers.imported import Imported, Items, limit_results, number_rounds
from runner.results.records import Environment, Method, Metrics, Result, case_name, first_problem
from runner.units import AxisValue

_HOST = "unknown"  # NVBench does not record it
# The tags of times, each with the method behind it. A state's time is that of the first tag that it has.
_TIMES: dict[str, Method] = {
    "nv/cold/time/gpu": {"timer": "event", "cache": "cold"},
    "nv/batch/time/gpu": {"timer": "event", "cache": "warm"},
    "nv/cpu_only/time/cpu": {"timer": "host"},
}
_RATES = {  # metric -> the end of its tag, and the factor from NVBench's unit
    "items_per_s": ("bw/item_rate", 1.0),
    "bandwidth_gb_s": ("bw/global/bytes_per_second", 1e-9),
    "bandwidth_pct": ("bw/global/utilization", 100.0),
}


class _Model(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _Value(_Model):
    name: str
    type: str = "string"
    value: str | None = None


class _Summary(_Model):
    tag: str
    data: Items[_Value] | None = None


class _State(_Model):
    name: str = ""
    device: int | None = None
    axis_values: Items[_Value] | None = None
    summaries: Items[_Summary] | None = None
    is_skipped: bool = False
    skip_reason: str = "skipped"


class _Benchmark(_Model):
    name: str
    states: Items[_State] | None = None


class _Device(_Model):
    id: int
    name: str | None = None


class _Versions(_Model):
    format: dict[str, Any] = Field(default={}, alias="json")
    nvbench: dict[str, Any] = {}


class _Meta(_Model):
    version: _Versions = _Versions()


class _File(_Model):
    meta: _Meta = _Meta()
    devices: Items[_Device] | None = None
    benchmarks: Items[_Benchmark]


def _number(value: _Value, place: str) -> int | float:
    """Parse a value, which NVBench writes as a string whatever its type."""
    with suppress(ValueError, OverflowError):
        text = str(value.value)
        number = int(text) if value.type == "int64" else float(text)
        if math.isfinite(number):
            return number
    raise ConfigError(f"{place}: {value.name} is {shorten(value.value)}, which is not a number")


def _measurement(state: _State, place: str) -> tuple[Metrics, Method] | None:
    """A state's metrics and how they were measured, or None if it has no time."""
    values = {}
    for summary in state.summaries or ():
        for value in summary.data or ():
            if value.name == "value":
                values[summary.tag] = value

    def figure(tag: str) -> float | None:
        if tag not in values or values[tag].value is None:
            return None
        return _number(values[tag], f"{place}, {tag}")

    for tag, method in _TIMES.items():
        mean_s, median_s = figure(f"{tag}/mean"), figure(f"{tag}/median")
        time_s = median_s or mean_s
        if time_s is None:
            continue
        if not 1e-12 < time_s < 1e6:
            raise ConfigError(f"{place}: the time is {time_s:g} s")
        metrics: Metrics = {"time_us": time_s * 1e6}
        if mean_s:
            metrics["time_mean_us"] = mean_s * 1e6
        family = tag.partition("/time")[0]
        for name, (ending, scale) in _RATES.items():
            if rate := figure(f"{family}/{ending}"):  # NVBench's rates are of the mean
                metrics[name] = rate * scale * (mean_s or time_s) / time_s
        if samples := figure(f"{family}/sample_size"):
            metrics["samples"] = samples
        if not all(math.isfinite(metric) and metric > 0 for metric in metrics.values()):
            raise ConfigError(f"{place}: a figure is out of range")
        return metrics, {**method, "statistic": "median" if median_s else "mean"}
    return None


def _result(benchmark: str, state: _State, name: str) -> Result:
    place = f"{name}: {shorten(benchmark)}, {shorten(state.name)}"
    axes: dict[str, AxisValue | None] = {
        axis.name: _number(axis, place) if axis.type in ("int64", "float64") else axis.value
        for axis in state.axis_values or ()
    }
    labels = {axis: str(value) for axis, value in axes.items()}
    method: Method = {"source": "nvbench", "profile": "none"}
    outcome: dict[str, Any]
    if state.is_skipped:  # which is also what NVBench makes of an exception
        status = "error" if state.skip_reason.startswith("Unexpected error") else "skipped"
        outcome = {"status": status, "reason": state.skip_reason}
    elif measurement := _measurement(state, place):
        metrics, timing_method = measurement
        method |= timing_method
        outcome = {"status": "ok", "metrics": metrics}
    else:
        outcome = {"status": "error", "reason": "NVBench recorded no time, as with --profile"}
    return Result(
        case=case_name(benchmark, labels),
        bench=benchmark,
        kind="cuda",
        axes=axes,
        labels=labels,
        x=next((axis for axis, value in axes.items() if isinstance(value, int) and 0 <= value < 2**63), None),
        host=_HOST,
        device="cpu" if state.device is None or state.device < 0 else f"cuda:{state.device}",
        method=method,
        **outcome,
    )


def read_nvbench(text: str, name: str) -> Imported:
    """Make a result of each state of each benchmark. `name` is the file's, for messages."""
    try:
        file = _File.model_validate_json(text)
    except ValidationError as error:
        raise ConfigError(f"{name} is not NVBench's JSON: {first_problem(error)}") from None
    if (major := file.meta.version.format.get("major", 1)) != 1:
        raise ConfigError(f"{name} is in version {shorten(major)} of NVBench's format, and only version 1 is read")
    limit_results(sum(len(benchmark.states or ()) for benchmark in file.benchmarks), name)
    results = [_result(bench.name, state, name) for bench in file.benchmarks for state in bench.states or ()]
    if not results:
        raise ConfigError(f"{name} holds no results of NVBench")
    version = file.meta.version.nvbench.get("string")
    environment: Environment = {
        "host": _HOST,
        "versions": {"nvbench": str(version)} if version else {},
        "devices": [{"host": _HOST, "device": f"cuda:{gpu.id}", "name": gpu.name} for gpu in file.devices or ()],
        "variables": {},
    }
    notices = []
    if any(result.method.get("statistic") == "mean" for result in results):
        notices.append("NVBench gives no median here, so the times are means. kernrig's own are medians")
    return Imported(number_rounds(results), environment, notices)
