"""The JSON that NVBench writes with --json, as results."""

import math
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from runner.errors import ConfigError, shorten
from runner.importers.imported import Imported, Items, limit_results, numbered
from runner.results.records import Environment, Method, Metrics, Result, case_name
from runner.units import AxisValue

_HOST = "unknown"  # NVBench does not record it
# The first that a state has is its time, measured in this way.
_TIMES: dict[str, Method] = {
    "nv/cold/time/gpu": {"timer": "event", "cache": "cold"},
    "nv/batch/time/gpu": {"timer": "event", "cache": "warm"},
    "nv/cpu_only/time/cpu": {"timer": "host"},
}
_RATES = {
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
    try:
        if math.isfinite(number := int(str(value.value)) if value.type == "int64" else float(str(value.value))):
            return number
    except (ValueError, OverflowError):
        pass
    raise ConfigError(f"{place}: {value.name} is {shorten(value.value)}, which is not a number")


def _measured(state: _State, place: str) -> tuple[Metrics, Method] | None:
    given = {each.tag: value for each in state.summaries or () for value in each.data or () if value.name == "value"}

    def figure(tag: str) -> float | None:
        return _number(given[tag], f"{place}, {tag}") if tag in given and given[tag].value is not None else None

    for tag, method in _TIMES.items():
        mean_s, median_s, family = figure(f"{tag}/mean"), figure(f"{tag}/median"), tag.partition("/time")[0]
        if (time_s := median_s or mean_s) is None:
            continue
        if not 1e-12 < time_s < 1e6:
            raise ConfigError(f"{place}: the time is {time_s:g} s")
        metrics: Metrics = {"time_us": time_s * 1e6, **({"time_mean_us": mean_s * 1e6} if mean_s else {})}
        for name, (ending, scale) in _RATES.items():
            if rate := figure(f"{family}/{ending}"):  # NVBench's rates are of the mean
                metrics[name] = rate * scale * (mean_s or time_s) / time_s
        if samples := figure(f"{family}/sample_size"):
            metrics["samples"] = samples
        if not all(math.isfinite(value) and value > 0 for value in metrics.values()):
            raise ConfigError(f"{place}: a figure is out of range")
        return metrics, {**method, "statistic": "median" if median_s else "mean"}
    return None


def _result(benchmark: str, state: _State, name: str) -> Result:
    place = f"{name}: {shorten(benchmark)}, {shorten(state.name)}"
    axes: dict[str, AxisValue | None] = {
        each.name: _number(each, place) if each.type in ("int64", "float64") else each.value
        for each in state.axis_values or ()
    }
    labels = {axis: str(value) for axis, value in axes.items()}
    method: Method = {"source": "nvbench", "profile": "none"}
    outcome: dict[str, Any]
    if state.is_skipped:  # which is also what NVBench makes of an exception
        status = "error" if state.skip_reason.startswith("Unexpected error") else "skipped"
        outcome = {"status": status, "reason": state.skip_reason}
    elif measured := _measured(state, place):
        outcome, method = {"status": "ok", "metrics": measured[0]}, method | measured[1]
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
    try:
        file = _File.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise ConfigError(f"{name} is not NVBench's JSON: {f'{field}: ' if field else ''}{first['msg']}") from None
    if (major := file.meta.version.format.get("major", 1)) != 1:
        raise ConfigError(f"{name} is in version {shorten(major)} of NVBench's format, and only version 1 is read")
    limit_results(sum(len(benchmark.states or ()) for benchmark in file.benchmarks), name)
    results = [_result(each.name, state, name) for each in file.benchmarks for state in each.states or ()]
    if not results:
        raise ConfigError(f"{name} holds no results of NVBench")
    version = file.meta.version.nvbench.get("string")
    environment: Environment = {
        "host": _HOST,
        "versions": {"nvbench": str(version)} if version else {},
        "devices": [{"host": _HOST, "device": f"cuda:{each.id}", "name": each.name} for each in file.devices or ()],
        "variables": {},
    }
    has_means = any(result.method.get("statistic") == "mean" for result in results)
    notices = ["NVBench gives no median here, so the times are means. kernrig's own are medians"] * has_means
    return Imported(numbered(results), environment, notices)
