"""NVBench's JSON, format 1.0.0, for its compare tools.

They read only the tags of cold GPU times, so every time goes under those. Its description names the real method.
"""

import json
import statistics
from dataclasses import asdict
from typing import Any

from runner.errors import ConfigError
from runner.report.rows import DEVICE, HOST, Key, Row, Section, gather_sections
from runner.report.verdicts import verdicts_in
from runner.results.folder import Run
from runner.results.records import as_text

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
    kind = "int64" if hint == "sample_size" else "float64"
    data = [{"name": "value", "type": kind, "value": None if value is None else repr(value)}]
    return {"tag": tag, "name": tag, "description": description, "hint": hint, "data": data}


def _sample_times_s(row: Row) -> list[float]:
    """Each sample's slowest rank, over all rounds."""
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
    return [
        *([_summary("nv/cold/sample_size", "sample_size", len(times))] if times else []),
        *(_summary(f"{_TIME}/{name}", "duration", value, how) for name, value in durations.items()),
        *(_summary(f"{_TIME}/{name}", "percentage", value, how) for name, value in shares.items()),
        *(_summary(tag, hint, metrics[name] * scale) for name, (tag, hint, scale) in _RATES.items() if name in metrics),
    ]


def _axis_type(values: list[object]) -> str:
    if all(type(value) is int for value in values):
        return "int64"
    return "float64" if all(type(value) in (int, float) for value in values) else "string"


def _value(row: Row, key: Key) -> object:
    return row.result.axes.get(key.name, "-") if key.is_axis else row.labels.get(key, "-")


def _benchmark(index: int, benchmark: Section, devices: list[tuple[str, str]], by_host: bool) -> dict[str, Any]:
    keys = [key for key in (*benchmark.fixed, *benchmark.varied) if key not in (HOST, DEVICE)]
    keys.sort()  # states match by name, which must not depend on which axes happen to vary
    values = {key: [_value(row, key) for row in benchmark.rows] for key in keys}
    types = {key: _axis_type(found) for key, found in values.items()}
    states = []
    for row in benchmark.rows:
        result = row.result
        device = devices.index(_place(row, by_host))
        given = [{"name": key.name, "type": types[key], "value": as_text(_value(row, key))} for key in keys]
        measured = result.status in ("ok", "missed") and "time_us" in row.metrics
        states.append(
            {
                "name": " ".join([f"Device={device}", *(f"{axis['name']}={axis['value']}" for axis in given)]),
                "device": device,
                "type_config_index": 0,
                "axis_values": given,
                "summaries": _summaries(row) if measured else [],
                "is_skipped": not measured,
                **({} if measured else {"skip_reason": f"{result.status}: {result.reason}"}),
            }
        )
    axes = [
        {
            "name": key.name,
            "type": types[key],
            "flags": "",
            "values": [
                {"input_string": as_text(value), "description": "", "value": value if types[key] != "string" else text}
                for text, value in {as_text(value): value for value in found}.items()
            ],
        }
        for key, found in values.items()
    ]
    used = sorted({devices.index(_place(row, by_host)) for row in benchmark.rows})
    return {"name": benchmark.name, "index": index, "devices": used, "axes": axes, "states": states}


def _place(row: Row, by_host: bool) -> tuple[str, str]:
    return (row.result.host if by_host else "", row.result.device)


def render_nvbench(runs: list[Run]) -> str:
    benchmarks = gather_sections(runs)
    rows = [row for benchmark in benchmarks for row in benchmark.rows]
    if profiled := next((row for row in rows if "profiled_time_us" in row.metrics), None):
        raise ConfigError(f"{profiled.run.id} ran in profile mode, so it holds no measurement to export")
    by_host = any(HOST in benchmark.varied for benchmark in benchmarks)
    models = {
        (entry.get("host"), entry.get("device")): entry.get("name")
        for run in runs
        for entry in run.info.environment.get("devices") or []
    }
    names = {_place(row, by_host): models.get((row.result.host, row.result.device)) for row in rows}
    devices = sorted(names, key=lambda place: (place[0], len(place[1]), place[1]))
    document = {
        "meta": {"argv": runs[0].info.command if runs else [], "version": {"json": _VERSION}},
        "devices": [{"id": index, "name": names[place] or place[1]} for index, place in enumerate(devices)],
        "benchmarks": [_benchmark(index, benchmark, devices, by_host) for index, benchmark in enumerate(benchmarks)],
    }
    if (verdicts := verdicts_in(runs)) is not None:
        document["verdicts"] = list(map(asdict, verdicts))
    return json.dumps(document, indent=1) + "\n"
