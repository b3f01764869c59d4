"""From what a case's ranks said, or how they failed, to its Result.

One case's logs, traces and profiler reports, put in the run's folder.
"""

import contextlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from runner.config.benchmark import Requirement, TensorBenchmark
from runner.config.conditions import needing_no_baseline
from runner.config.schema import Profile
from runner.launch.blame import Fault
from runner.launch.profilers import ELSEWHERE_SUFFIX, REPORT_STEM
from runner.metrics import METRICS
from runner.peaks import headroom, peak_tflops
from runner.plan.case import Case
from runner.plan.kind import kind_of
from runner.plan.shapes import describe_tensors
from runner.protocol import LoadedCode
from runner.results.folder import Samples
from runner.results.measurement import Measurement, Observation, TraceCount
from runner.results.records import Method, Metrics, RankResult, Result, Trace
from runner.results.requirements import missed, own_metrics
from runner.results.traces import merge_traces
from runner.results.warnings import CaseWarning
from runner.results.writer import append_log, write_atomically, writing
from runner.stats.summary import DevicePeaks, Waiting, summarise, summarise_groups, summarise_ops


class CaseFiles:
    def __init__(self, folder: Path, stem: str) -> None:
        self.folder = folder
        self.stem = stem
        self.logs: dict[int, str] = {}
        self.kept: list[tuple[int, str]] = []

    def log(self, rank: int, text: str) -> None:
        append_log(self.folder / self.logs.setdefault(rank, f"logs/{self.stem}.rank{rank}.log"), text)

    def keep(self, rank: int, path: Path) -> None:
        name = f"traces/{self.stem}.rank{rank}.{path.name}"
        with writing(self.folder / name):
            (self.folder / name).parent.mkdir(exist_ok=True)
            shutil.move(path, self.folder / name)
        with contextlib.suppress(OSError):
            path.parent.rmdir()
        self.kept.append((rank, name))

    def has_report(self, rank: int) -> bool:
        reports = (name for owner, name in self.kept if owner == rank and f".rank{rank}.{REPORT_STEM}" in name)
        return any(
            (self.folder / name).stat().st_size for name in reports if name.endswith(("rep", f"rep{ELSEWHERE_SUFFIX}"))
        )

    def keep_windows(self, windows: list[Metrics]) -> None:
        name = f"logs/{self.stem}.windows.json"
        write_atomically(self.folder / name, json.dumps(windows))
        if (0, name) not in self.kept:
            self.kept.append((0, name))

    @property
    def traces(self) -> list[str]:
        return [name for _, name in sorted(self.kept) if name.endswith(".trace.json")]

    @property
    def others(self) -> list[str]:
        logs = [self.logs[rank] for rank in sorted(self.logs)]
        return [*logs, *(name for _, name in sorted(self.kept) if not name.endswith(".trace.json"))]


@dataclass
class Outcome:
    measurements: list[Measurement] = field(default_factory=list)  # one per rank, or none
    observations: list[Observation] = field(default_factory=list)
    fault: Fault | None = None
    warnings: list[CaseWarning] = field(default_factory=list)
    cupti: bool = False
    loaded: list[LoadedCode] = field(default_factory=list)
    left_state: bool = False

    @property
    def wrong(self) -> list[int]:
        return [rank for rank, measurement in enumerate(self.measurements) if measurement.wrong]


def new_result(case: Case, round_number: int, profile: Profile, **fields: Any) -> Result:
    method: Method = fields.pop("method", Method()) | {"profile": profile.mode}
    method.setdefault("cupti", False)
    if case.pair and (pairing := case.benchmark.pairing):
        method["pairs"] = pairing.units
        if case.pair.is_retest:
            method["retest"] = True
    return Result(
        case=case.name,
        bench=case.bench,
        kind=str(case.benchmark.kind),
        axes=case.axes,
        labels=case.labels,
        x=case.x,
        baseline=case.baseline,
        baseline_case=case.baseline_case,
        host=case.host,
        device=case.device,
        round=round_number,
        method=method,
        **fields,
    )


def _trace(case: Case, counts: Sequence[TraceCount], files: CaseFiles) -> tuple[Trace, Fault | None]:
    merged = f"traces/{files.stem}.merged.json"
    merge_traces([files.folder / name for name in files.traces], case.backend, files.folder / merged)
    expected, counted = [count.expected for count in counts], [count.counted for count in counts]
    trace = Trace(
        calls=counts[0].calls,
        expected=expected,
        counted=counted,
        files=files.traces,
        merged=merged,
        ops=summarise_ops(counts),
        collectives=counts[0].collectives,
    )
    off = [rank for rank, count in enumerate(counts) if count.expected not in (None, count.counted)]
    if not off:
        return trace, None
    reason = (
        f"the trace of rank {off[0]} has {counted[off[0]]} collective events, but its calls made {expected[off[0]]}"
    )
    return trace, Fault("error", reason, off)


def _peaks(case: Case, measurement: Measurement) -> DevicePeaks:
    dtype, measure = measurement.arithmetic, case.benchmark.measure
    if dtype == "float32" and measurement.method.get("tf32"):
        dtype = "tf32"
    published = peak_tflops(case.device_name, dtype) if case.on_gpu else None
    if measure.peak_tflops:
        return DevicePeaks(measure.peak_tflops, measure.peak_gb_s)
    return DevicePeaks(published, measure.peak_gb_s, headroom(case.device_name))


def _completed(
    case: Case, names: dict[str, Any], metrics: Metrics, baseline_us: float | None
) -> tuple[Metrics, list[CaseWarning]]:
    """With the speed-up and the user's own."""
    benchmark = case.benchmark
    if "time_us" not in metrics:
        return metrics, []
    if over_us := metrics["time_us"] if case.baseline_case == case.name else baseline_us:
        metrics = {**metrics, "speedup": over_us / metrics["time_us"]}
    giving_way = {name for name in names if name in METRICS and METRICS[name].can_be_shadowed}
    metrics = {name: value for name, value in metrics.items() if name not in giving_way}
    tensors = describe_tensors(benchmark, names) if benchmark.metrics and isinstance(benchmark, TensorBenchmark) else {}
    own, warnings = own_metrics(benchmark.metrics, {**names, **tensors}, metrics)
    return metrics | own, warnings


def _required_of(case: Case) -> list[Requirement]:
    """The first variant need not be faster than itself."""
    is_baseline = case.baseline is not None and case.axes["variant"] == case.baseline
    return needing_no_baseline(case.benchmark) if is_baseline else case.benchmark.require


def conclude(
    case: Case,
    round_number: int,
    profile: Profile,
    outcome: Outcome,
    files: CaseFiles,
    elapsed_s: float,
    baseline_us: float | None = None,
) -> tuple[Result, Samples | None]:
    fields: dict[str, Any] = {"status": "ok", "elapsed_s": round(elapsed_s, 4)}
    fault, warnings, samples, rank_times = outcome.fault, outcome.warnings, None, {}
    kind, names = kind_of(case.benchmark), case.names()
    waiting = kind.waiting(names)
    if wrong := outcome.wrong:
        reason = outcome.measurements[wrong[0]].wrong
        if len(case.slots) > 1:
            reason = f"rank {wrong[0]}: {reason}"
        # A wrong answer shows where it arrives, which for a collective says nothing of who spoiled it.
        culprits = wrong if waiting is Waiting.NOBODY else []
        fields |= {"status": "wrong", "reason": reason, "culprits": culprits, "checked": True}
        fields["method"] = outcome.measurements[wrong[0]].method
        warnings = [*outcome.measurements[wrong[0]].warnings, *warnings]
    elif outcome.measurements:
        peaks = _peaks(case, outcome.measurements[0])
        summary_of = partial(summarise, waiting=waiting, own_rates=partial(kind.rates, names), peaks=peaks)
        summary, fields["groups"] = summarise_groups(outcome.measurements, summary_of)
        metrics, samples, rank_times = dict(summary.metrics), summary.samples, summary.rank_times_us
        warnings = [*summary.warnings, *warnings]
        for observation in outcome.observations:
            metrics |= {f"counters.{name}": value for name, value in observation.counters.items()}
            warnings += observation.warnings
        metrics, lacking = _completed(case, names, metrics, baseline_us)
        warnings += lacking
        if counts := [observation.trace for observation in outcome.observations if observation.trace]:
            fields["trace"], fault = _trace(case, counts, files)
        method = {**summary.method, "cupti": outcome.cupti or bool(summary.method.get("cupti"))}
        fields |= {"metrics": metrics, "method": method, "checked": all(each.checked for each in outcome.measurements)}
        required = [] if profile.active else _required_of(case)
        if required and (unmet := missed(required, names, metrics)):
            fields |= {"status": "missed", "reason": unmet}
    if fault:
        fields |= {"status": fault.status, "reason": fault.reason, "culprits": fault.culprits}
        fields["error_type"] = fault.error_type
    methods = (measurement.method for measurement in outcome.measurements)
    nodes = {rank: method.get("numa_node") for rank, method in enumerate(methods) if method.get("numa_local")}
    ranks = [
        RankResult(
            rank=rank, host=slot.host, device=slot.device, time_us=rank_times.get(rank), numa_node=nodes.get(rank)
        )
        for rank, slot in enumerate(case.slots)
    ]
    distinct = list(dict.fromkeys(warnings))
    fields |= {"warnings": [each.text for each in distinct], "warning_codes": [each.code for each in distinct]}
    result = new_result(case, round_number, profile, ranks=ranks, files=files.others, **fields)
    return result, samples
