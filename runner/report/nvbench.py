"""Export results as NVBench's JSON, format 1.0.0, for its compare tools.

Those read only the tags of cold GPU times, so every time goes under them. Its description names the real method.
"""

import json
import statistics
from typing import Any

from runner.errors import ConfigError
from runner.report.prediction import prediction_data
from runner.report.ranking import rankings_data
from runner.report.rows import DEVICE, HOST, Key, Row, Section, gather_sections
from runner.report.verdicts import verdicts_in
from runner.results.folder import Run
from runner.results.prediction import predictions_of
from runner.results.ranking import rankings_of
from runner.results.records import as_text, device_models

_VERSION = {"major": 1, "minor": 0, "patch": 0, "string": "1.0.0"}
_TIME = "nv/cold/time/gpu"
_RATES = {  # metric -> tag, hint and the factor to NVBench's unit
    "items_per_s": ("nv/cold/bw/item_rate", "item_rate", 1),
    "bandwidth_gb_s": ("nv/cold/bw/global/bytes_per_second", "byte_rate", 1e9),
    "bandwidth_pct": ("nv/cold/bw/global/utilization", "percentage", 0.01),
    "sm_clock_mhz": ("nv/cold/sm_clock_rate/mean", "frequency", 1e6),
    "algbw_gb_s": ("kernrig/algbw", "byte_rate", 1e9),
    "busbw_gb_s": ("kernrig/busbw", "byte_rate", 1e9),
}


def _summary(tag: str, hint: str, value: float | None, description: str = "") -> dict[str, Any]:
    """One figure, in the form that NVBench calls a summary."""
    kind = "int64" if hint == "sample_size" else "float64"
    data = [{"name": "value", "type": kind, "value": None if value is None else repr(value)}]
    return {"tag": tag, "name": tag, "description": description, "hint": hint, "data": data}


def _sample_times_s(row: Row) -> list[float]:
    """The time of the slowest rank in each sample, over all rounds."""
    times = []
    for result in row.point.rounds:
        if "time_us" in result.metrics and (samples := row.run.samples(result)):
            times += [max(ranks) * 1e-6 for ranks in zip(*filter(None, samples.times_us), strict=False)]
    return times


def _summaries(row: Row) -> list[dict[str, Any]]:
    metrics, method = row.metrics, row.result.method
    times = _sample_times_s(row)
    median = metrics["time_us"] * 1e-6
    mean = statistics.fmean(times) if times else metrics.get("time_mean_us", metrics["time_us"]) * 1e-6
    durations = {"mean": mean, "median": median}
    shares: dict[str, float | None] = {"stdev/relative": None}  # the tools pass over a state that lacks this
    if len(times) > 1 and mean > 0 and median > 0:
        q1, _, q3 = statistics.quantiles(times, method="inclusive")
        stdev = statistics.stdev(times)
        durations |= {"min": min(times), "max": max(times), "q1": q1, "q3": q3}
        durations |= {"stdev/absolute": stdev, "iqr/absolute": q3 - q1}
        shares = {"stdev/relative": stdev / mean, "iqr/relative": (q3 - q1) / median}
    how = f"timer {method.get('timer')}, {method.get('cache')} cache"
    summaries = [_summary("nv/cold/sample_size", "sample_size", len(times))] if times else []
    summaries += [_summary(f"{_TIME}/{name}", "duration", value, how) for name, value in durations.items()]
    summaries += [_summary(f"{_TIME}/{name}", "percentage", value, how) for name, value in shares.items()]
    for name, (tag, hint, scale) in _RATES.items():
        if name in metrics:
            summaries.append(_summary(tag, hint, metrics[name] * scale))
    return summaries


def _axis_type(values: list[object]) -> str:
    if all(type(value) is int for value in values):
        return "int64"
    return "float64" if all(type(value) in (int, float) for value in values) else "string"


def _value(row: Row, key: Key) -> object:
    return row.result.axes.get(key.name, "-") if key.is_axis else row.labels.get(key, "-")


def _place(row: Row, by_host: bool) -> tuple[str, str]:
    """The host and the device that make up one device of NVBench's."""
    return (row.result.host if by_host else "", row.result.device)


def _axis(name: str, axis_type: str, values: list[object]) -> dict[str, Any]:
    distinct = {as_text(value): value for value in values}
    entries = [
        {"input_string": text, "description": "", "value": text if axis_type == "string" else value}
        for text, value in distinct.items()
    ]
    return {"name": name, "type": axis_type, "flags": "", "values": entries}


def _state(row: Row, device: int, axis_types: dict[Key, str]) -> dict[str, Any]:
    """One case, in the form that NVBench calls a state."""
    result = row.result
    axis_values = [
        {"name": key.name, "type": axis_type, "value": as_text(_value(row, key))}
        for key, axis_type in axis_types.items()
    ]
    is_measured = result.status in ("ok", "missed") and "time_us" in row.metrics
    state = {
        "name": " ".join([f"Device={device}", *(f"{axis['name']}={axis['value']}" for axis in axis_values)]),
        "device": device,
        "type_config_index": 0,
        "axis_values": axis_values,
        "summaries": _summaries(row) if is_measured else [],
        "is_skipped": not is_measured,
    }
    if not is_measured:
        state["skip_reason"] = f"{result.status}: {result.reason}"
    return state


def _benchmark(index: int, section: Section, devices: list[tuple[str, str]], by_host: bool) -> dict[str, Any]:
    keys = [key for key in (*section.fixed, *section.varied) if key not in (HOST, DEVICE)]
    keys.sort()  # states match by name, which must not depend on which axes happen to vary
    values = {key: [_value(row, key) for row in section.rows] for key in keys}
    types = {key: _axis_type(values[key]) for key in keys}
    states = [_state(row, devices.index(_place(row, by_host)), types) for row in section.rows]
    return {
        "name": section.name,
        "index": index,
        "devices": sorted({state["device"] for state in states}),
        "axes": [_axis(key.name, types[key], values[key]) for key in keys],
        "states": states,
    }


def render_nvbench(runs: list[Run]) -> str:
    sections = gather_sections(runs)
    rows = [row for section in sections for row in section.rows]
    if profiled := next((row for row in rows if "profiled_time_us" in row.metrics), None):
        raise ConfigError(f"{profiled.run.id} ran in profile mode, so it holds no measurement to export")
    by_host = any(HOST in section.varied for section in sections)
    models = {}
    for run in runs:
        models.update(device_models(run.info.environment))
    names = {_place(row, by_host): models.get((row.result.host, row.result.device)) for row in rows}
    devices = sorted(names, key=lambda place: (place[0], len(place[1]), place[1]))
    document = {
        "meta": {"argv": runs[0].info.command if runs else [], "version": {"json": _VERSION}},
        "devices": [{"id": index, "name": names[place] or place[1]} for index, place in enumerate(devices)],
        "benchmarks": [_benchmark(index, section, devices, by_host) for index, section in enumerate(sections)],
    }
    if (verdicts := verdicts_in(runs)) is not None:
        document["verdicts"] = [verdict.as_data() for verdict in verdicts]
    if rankings := rankings_of(runs):
        document["rankings"] = rankings_data(rankings)
    if predictions := predictions_of(runs):
        document["predictions"] = list(map(prediction_data, predictions))
    return json.dumps(document, indent=1) + "\n"
