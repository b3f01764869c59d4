"""The ranks' measurements put together: times, rates and warnings."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.collectives import OPS, bandwidths
from runner.results.folder import Samples
from runner.results.measurement import Measurement, TraceCount
from runner.results.records import Metrics
from runner.results.statistics import drift, quantile, relative_noise
from runner.units import format_time

_HIGH_NOISE = 0.25
_LARGE_DRIFT = 0.10
_MIN_SAMPLES_FOR_DRIFT = 30
_MIN_SAMPLES_FOR_LATENESS = 3
_STEADILY = 0.9
_MIN_LATENESS_US = 1000.0  # below this, ranks merely leave the start barrier in their usual order
_TRACED_OPS = 20


@dataclass(frozen=True)
class Summary:
    metrics: Metrics
    method: dict[str, Any]
    warnings: list[str]
    rank_times_us: dict[int, float]
    samples: Samples | None


def _time_metrics(samples: Sequence[float]) -> Metrics:
    ordered = sorted(samples)
    metrics: Metrics = {
        "time_us": quantile(ordered, 0.5),
        "time_min_us": ordered[0],
        "time_mean_us": statistics.fmean(ordered),
        "time_p95_us": quantile(ordered, 0.95),
    }
    if len(ordered) > 1:
        metrics["noise_pct"] = 100 * relative_noise(ordered)
    return {**metrics, "samples": len(ordered)}


def _rates(measurement: Measurement, op: str | None, time_us: float) -> Metrics:
    work, rates = measurement.work, dict[str, int | float]()
    if op is not None and work.get("size_bytes"):
        algbw, busbw = bandwidths(op, int(work["size_bytes"]), int(work["ranks"]), time_us)
        rates = {"size_bytes": work["size_bytes"], "algbw_gb_s": algbw, **({"busbw_gb_s": busbw} if busbw else {})}
    if work.get("bytes"):
        rates["bandwidth_gb_s"] = work["bytes"] / time_us / 1e3
        if measurement.peak_bytes_per_s:
            rates["bandwidth_pct"] = 100 * rates["bandwidth_gb_s"] * 1e9 / measurement.peak_bytes_per_s
    if work.get("flops"):
        rates["tflops"] = work["flops"] / time_us / 1e6
    if work.get("items"):
        rates["items_per_s"] = work["items"] / time_us * 1e6
    return rates


def _late_rank(times: Mapping[int, Sequence[float]], op: str | None) -> str | None:
    """In a collective the others wait for a late rank, so its own time is the shortest. Elsewhere it is the longest."""
    count = len(next(iter(times.values())))
    if len(times) < 2 or count < _MIN_SAMPLES_FOR_LATENESS:
        return None
    rank = (min if op else max)(times, key=lambda rank: statistics.median(times[rank]))
    rooted = op is not None and OPS[op].rooted
    compared = min if op and not rooted else max  # in a rooted op some ranks need not wait for the late one at all
    others = [compared(row) for row in zip(*(times[r] for r in times if r != rank), strict=True)]
    gaps = [(other - own) * (1 if op else -1) for own, other in zip(times[rank], others, strict=True)]
    # A rooted op lets some ranks finish early by design, so there the gap must be nearly all of the time.
    share = 0.9 if rooted else 0.5
    longest = map(max, times[rank], others)
    late = sum(gap > max(_MIN_LATENESS_US, share * time) for gap, time in zip(gaps, longest, strict=True))
    if late < _STEADILY * count:
        return None
    if rooted:  # and it must be the only one that did not wait
        quick = [r for r in times if statistics.median(times[r]) < 0.5 * statistics.median(others)]
        if len(quick) > 1:
            return f"ranks {quick} do not wait while the others do, so one of them may be steadily late. Try op=barrier"
    return (
        f"rank {rank} is steadily late, by {format_time(statistics.median(gaps))} a call. "
        "Look at its host's load, its device's clocks and its link"
    )


def _warnings(slowest: Sequence[float], metrics: Metrics, method: Mapping[str, Any]) -> list[str]:
    found = []
    if metrics.get("noise_pct", 0) > 100 * _HIGH_NOISE and len(slowest) >= 10:
        found.append(
            f"high noise: the middle half of the samples spans over {_HIGH_NOISE:.0%} of the median. "
            "Stop other work, or use rounds=5 and compare with `kernrig ab`"
        )
    if len(slowest) >= _MIN_SAMPLES_FOR_DRIFT and abs(change := drift(slowest)) > _LARGE_DRIFT:
        advice = "Look for heat, other work, or inputs that change (`reset`)" if change > 0 else "Raise measure.warmup"
        found.append(f"drift: the calls got {'slower' if change > 0 else 'faster'} while they were sampled. {advice}")
    if metrics.get("bandwidth_pct", 0) > 100:
        found.append(
            "the bandwidth is above the device's peak. Check `work.bytes`, and use measure.cache=cold if the data "
            "may have stayed in the cache"
        )
    if method.get("interpreter"):
        found.append("this is the time of Triton's interpreter, which says nothing of a GPU. Unset TRITON_INTERPRET")
    return found


def summarise(measurements: Sequence[Measurement], op: str | None) -> Summary:
    """`measurements` has one per rank, and `op` is the collective, if it is one."""
    times = {rank: found.times_us for rank, found in enumerate(measurements) if found.times_us}
    first = measurements[min(times, default=0)]
    warnings = list(dict.fromkeys(warning for found in measurements for warning in found.warnings))
    if not times:
        profiled = [found.profiled_time_us for found in measurements if found.profiled_time_us]
        return Summary({"profiled_time_us": max(profiled)} if profiled else {}, first.method, warnings, {}, None)
    rows = list(zip(*times.values(), strict=True))
    slowest = [max(row) for row in rows]
    metrics = _time_metrics(slowest)
    metrics |= _rates(first, op, metrics["time_us"]) | first.metrics
    if len(times) > 1:
        metrics["skew_us"] = statistics.median(max(row) - min(row) for row in rows)
    warnings += filter(None, [_late_rank(times, op), *_warnings(slowest, metrics, first.method)])
    throttled = sorted({index for found in measurements for index in found.throttled})
    samples = Samples(ranks=list(times), times_us=list(times.values()), throttled=throttled)
    return Summary(
        metrics, first.method, warnings, {rank: statistics.median(row) for rank, row in times.items()}, samples
    )


def summarise_ops(counts: Sequence[TraceCount]) -> dict[str, Metrics]:
    """The traced ops that took longest in all, over every rank."""
    durations: dict[str, list[float]] = {}
    for count in counts:
        for name, found in count.durations_us.items():
            durations.setdefault(name, []).extend(found)
    return {
        name: {"count": len(found), "total_us": sum(found), "median_us": statistics.median(found), "max_us": max(found)}
        for name, found in sorted(durations.items(), key=lambda item: -sum(item[1]))[:_TRACED_OPS]
    }
