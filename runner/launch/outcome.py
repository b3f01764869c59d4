"""A case's outcome, which is what its ranks measured, left behind or failed with, and the Result that is made of it."""

import contextlib
import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from runner.config.benchmark import Requirement, TensorBenchmark
from runner.config.conditions import needing_no_baseline
from runner.config.schema import Profile
from runner.errors import ConfigError
from runner.importers.ncu import report as ncu
from runner.launch.blame import Fault
from runner.launch.profilers import ELSEWHERE_SUFFIX, REPORT_STEM
from runner.metrics import METRICS
from runner.peaks import headroom, peak_tflops
from runner.plan.case import Case
from runner.plan.kind import kind_of
from runner.plan.shapes import describe_tensors
from runner.protocol import LoadedCode
from runner.results import wrong_tensors
from runner.results.breakdown import breakdown_of
from runner.results.checks import is_checked, merge_checks
from runner.results.credit import (
    accepted_among,
    codes_with,
    has_credit,
    how_to_accept,
    in_words,
    warnings_with,
    why_baseline_is_unfit,
)
from runner.results.folder import Samples
from runner.results.measurement import Measurement, Observation, ProfilePart, TraceCount
from runner.results.records import Input, InputDescription, Method, Metrics, RankResult, Result, Trace, short_digest
from runner.results.requirements import own_metrics, why_missed, with_figures
from runner.results.series import Point, speedup_over
from runner.results.traces import merge_traces
from runner.results.warnings import CaseWarning, warning, warnings_of
from runner.results.writer import append_log, write_atomically, writing
from runner.stats.summary import DevicePeaks, Waiting, summarise, summarise_groups, summarise_ops
from runner.units import abridged
from runner.warning_codes import Consequence, consequence_of


class CaseFiles:
    """Puts one case's logs, traces and profiler reports in the run's folder, and lists them by their paths there."""

    def __init__(self, folder: Path, stem: str) -> None:
        self.folder = folder
        self.stem = stem
        self.logs: dict[int, str] = {}
        self.kept: list[tuple[int, str]] = []
        self.why_no_tensors: str | None = None  # of a wrong answer

    def log(self, rank: int, text: str) -> None:
        append_log(self.folder / self.logs.setdefault(rank, f"logs/{self.stem}.rank{rank}.log"), text)

    def left_by(self, rank: int) -> dict[str, str]:
        """The paths of the files that a rank has left, by the names that it gave them."""
        return {name.rpartition(f".rank{rank}.")[2]: name for owner, name in self.kept if owner == rank}

    def keep(self, rank: int, path: Path) -> None:
        """Move a file that a rank has left into the run's folder."""
        if path.name == wrong_tensors.SCRATCH_NAME:
            try:
                self.kept.append((rank, wrong_tensors.keep_tensors(path, self.folder, self.stem)))
            except wrong_tensors.NotKept as error:
                self.why_no_tensors = str(error)
            return
        name = f"traces/{self.stem}.rank{rank}.{path.name}"
        with writing(self.folder / name):
            (self.folder / name).parent.mkdir(exist_ok=True)
            shutil.move(path, self.folder / name)
        with contextlib.suppress(OSError):
            path.parent.rmdir()
        self.kept.append((rank, name))

    def has_report(self, rank: int) -> bool:
        """Whether a profiler has left a report for this rank that is not empty, or a note of where it is."""
        for owner, name in self.kept:
            has_suffix = name.removesuffix(ELSEWHERE_SUFFIX).endswith(("rep", "repz"))
            is_report = f".rank{rank}.{REPORT_STEM}" in name and has_suffix
            if owner == rank and is_report and (self.folder / name).stat().st_size:
                return True
        return False

    def keep_windows(self, windows: list[Metrics]) -> None:
        """Write a soak's windows so far."""
        name = f"logs/{self.stem}.windows.json"
        write_atomically(self.folder / name, json.dumps(windows))
        if (0, name) not in self.kept:
            self.kept.append((0, name))

    @property
    def traces(self) -> list[str]:
        return [name for _, name in sorted(self.kept) if name.endswith(".trace.json")]

    @property
    def others(self) -> list[str]:
        """All files but the traces, the logs first."""
        logs = [self.logs[rank] for rank in sorted(self.logs)]
        return [*logs, *(name for _, name in sorted(self.kept) if not name.endswith(".trace.json"))]


@dataclass
class Outcome:
    """What came of a case's passes, before any statistics."""

    measurements: list[Measurement] = field(default_factory=list)  # one per rank, or none
    observations: list[Observation] = field(default_factory=list)
    fault: Fault | None = None
    warnings: list[CaseWarning] = field(default_factory=list)
    cupti: bool = False  # it was attached, for counters or a trace
    loaded: list[LoadedCode] = field(default_factory=list)
    left_state: bool = False
    is_brief: bool = False  # an earlier measurement has taken the slower figures, and held them to their requirements

    @property
    def wrong(self) -> list[int]:
        """The ranks whose answer was wrong."""
        return [rank for rank, measurement in enumerate(self.measurements) if measurement.wrong]

    @property
    def profile(self) -> list[ProfilePart]:
        """The parts of one call's time, as the mean over the ranks. One that is late is seen, and so is the wait."""
        profiles = [observation.profile for observation in self.observations if observation.profile]
        return [
            part.model_copy(update={"calls": part.calls / len(profiles), "self_us": part.self_us / len(profiles)})
            for profile in profiles
            for part in profile
        ]


def new_result(case: Case, round_number: int, profile: Profile, **fields: Any) -> Result:
    """Make a Result with the fields that the case itself decides, and the given ones."""
    method: Method = fields.pop("method", Method()) | {"profile": profile.mode}
    method.setdefault("cupti", False)
    if flags := profile.sanitizer:
        method |= {"sanitizer": flags.tool, "sanitizer_args": flags.others}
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
        candidate=case.benchmark.candidate,
        part_of=case.benchmark.part_of,
        host=case.host,
        device=case.device,
        round=round_number,
        method=method,
        **fields,
    )


def _trace(case: Case, counts: Sequence[TraceCount], files: CaseFiles) -> tuple[Trace, Fault | None]:
    """Merge the ranks' traces. One that has more or fewer collectives than were called is a fault."""
    merged = f"traces/{files.stem}.merged.json"
    merge_traces([files.folder / name for name in files.traces], case.backend, files.folder / merged)
    expected = [count.expected for count in counts]
    counted = [count.counted for count in counts]
    trace = Trace(
        calls=counts[0].calls,
        expected=expected,
        counted=counted,
        files=files.traces,
        merged=merged,
        ops=summarise_ops(counts),
        collectives=counts[0].collectives,
    )
    mismatched = [rank for rank, count in enumerate(counts) if count.expected not in (None, count.counted)]
    if not mismatched:
        return trace, None
    rank = mismatched[0]
    reason = f"the trace of rank {rank} has {counted[rank]} collective events, but its calls made {expected[rank]}"
    return trace, Fault("error", reason, mismatched)


def _device_peaks(case: Case, measurement: Measurement) -> DevicePeaks:
    """The peaks that rates are held against: those of the config, or else the published one."""
    dtype, measure = measurement.arithmetic, case.benchmark.measure
    if dtype == "float32" and measurement.method.get("tf32"):
        dtype = "tf32"
    published = peak_tflops(case.device_name, dtype) if case.on_gpu else None
    if measure.peak_tflops:
        return DevicePeaks(measure.peak_tflops, measure.peak_gb_s)
    return DevicePeaks(published, measure.peak_gb_s, headroom(case.device_name))


def _with_warnings(case: Case, result: Result, warnings: Iterable[CaseWarning]) -> Result:
    """Add warnings to a result, and note which of all its warnings the benchmark accepts."""
    unique = list(dict.fromkeys([*warnings_of(result), *warnings]))
    codes = [raised.code for raised in unique]
    fields = {"warnings": [raised.text for raised in unique], "warning_codes": codes}
    return result.model_copy(update={**fields, "accepted": accepted_among(codes, case.benchmark.accept)})


def _speedup(result: Result, baseline: Result | None) -> tuple[Metrics, list[CaseWarning]]:
    """A result's speed-up, with the warnings that its baseline calls for."""
    if baseline is None:
        return {}, []
    speedup = speedup_over(Point((result,)), Point((baseline,)))
    if speedup is None:  # a missing time, or a warning of its own, speaks for itself
        why = "time_us" in baseline.metrics and has_credit([result]) and why_baseline_is_unfit([result], [baseline])
        return {}, [warning("no_speedup", why=why)] if why else []
    caveats = [] if baseline is result else codes_with([baseline])
    warnings = [warning("doubtful_baseline", codes=in_words(caveats))] if caveats else []
    return {"speedup": speedup}, warnings


def _without_shadowed(case: Case, metrics: Metrics) -> Metrics:
    """The metrics but for those that give way to a name of the case's own."""
    shadowed = {name for name in case.names() if name in METRICS and METRICS[name].can_be_shadowed}
    return {name: value for name, value in metrics.items() if name not in shadowed}


def _with_derived_metrics(case: Case, result: Result, baseline: Result | None) -> Result:
    """Add the speed-up and the user's own metrics, with a warning for each that could not be computed."""
    if "time_us" not in result.metrics:
        return result
    benchmark, names = case.benchmark, case.names()
    speedup, warnings = _speedup(result, result if case.baseline_case == case.name else baseline)
    metrics = _without_shadowed(case, result.metrics | speedup)
    tensors = describe_tensors(benchmark, names) if benchmark.metrics and isinstance(benchmark, TensorBenchmark) else {}
    own, own_warnings = own_metrics(benchmark.metrics, {**names, **tensors}, metrics)
    return _with_warnings(case, result.model_copy(update={"metrics": metrics | own}), [*warnings, *own_warnings])


def _with_ncu_report(case: Case, result: Result, files: CaseFiles) -> Result:
    """Add the metrics and findings in the report of the first rank that has one, or warn that it cannot be read."""
    reports = [name for _, name in sorted(files.kept) if name.endswith(ncu.SUFFIXES)]
    try:
        if not reports:
            raise ConfigError(f"it is no {' or '.join(ncu.SUFFIXES)} file on this host")
        kernels = ncu.read_report(files.folder / reports[0])
    except ConfigError as error:
        why = str(error).replace(str(files.folder / reports[0]), "it") if reports else error
        return _with_warnings(case, result, [warning("unread_report", why=why)])
    fields = ncu.result_fields(kernels, "kernel_time_us")
    fields["metrics"] = _without_shadowed(case, result.metrics | fields["metrics"])
    return _with_warnings(case, result.model_copy(update=fields), ncu.launch_warnings(kernels[0]))


def _without_time(case: Case, result: Result, false_time: Mapping[str, str]) -> Result:
    """Make an error of a result whose time is not that of the work. `false_time` has the warnings that say so."""
    reason = "\n".join([*false_time.values(), f"So the case has no time. {how_to_accept(false_time)}"])
    ranks = [rank.model_copy(update={"time_us": None}) for rank in result.ranks]
    fields = {"status": "error", "reason": reason, "checked": False, "metrics": {}, "groups": [], "ranks": ranks}
    fields["breakdown"] = []
    kept = [raised for raised in warnings_of(result) if consequence_of(raised.code) is not Consequence.CAVEAT]
    return _with_warnings(case, result.model_copy(update={**fields, "warnings": [], "warning_codes": []}), kept)


def _requirements(case: Case) -> list[Requirement]:
    """The requirements that apply to a case. The first variant need not be faster than itself."""
    is_baseline = case.baseline is not None and case.axes["variant"] == case.baseline
    return needing_no_baseline(case.benchmark) if is_baseline else case.benchmark.require


def _wrong_fields(case: Case, outcome: Outcome, files: CaseFiles) -> dict[str, Any]:
    """The fields of the result of a case that gave a wrong answer."""
    rank = outcome.wrong[0]
    measurement = outcome.measurements[rank]
    # A wrong answer shows where it arrives, which for a collective says nothing of who spoiled it.
    is_independent = kind_of(case.benchmark).waiting(case.names()) is Waiting.NOBODY
    reason = f"rank {rank}: {measurement.wrong}" if len(case.slots) > 1 else measurement.wrong
    values = measurement.wrong_values
    return {
        "status": "wrong",
        "reason": f"{reason}\n{' '.join(values.patterns)}" if values and values.patterns else reason,
        "wrong_values": values.without_tensors(files.why_no_tensors) if values and files.why_no_tensors else values,
        "culprits": outcome.wrong if is_independent else [],
        "checked": True,
        "checks": merge_checks(measured.checks for measured in outcome.measurements),
        "method": measurement.method,
    }


def _rank_results(case: Case, measurements: Sequence[Measurement], times_us: Mapping[int, float]) -> list[RankResult]:
    ranks = []
    for rank, slot in enumerate(case.slots):
        method = measurements[rank].method if measurements else Method()
        numa_node = method.get("numa_node") if method.get("numa_local") else None
        ranks.append(
            RankResult(rank=rank, host=slot.host, device=slot.device, time_us=times_us.get(rank), numa_node=numa_node)
        )
    return ranks


def _inputs_of_ranks(measurements: Sequence[Measurement]) -> InputDescription | None:
    """Put the ranks' descriptions of their inputs together, with one entry for each name."""
    described = [measurement.inputs for measurement in measurements if measurement.inputs]
    if len(described) < 2:
        return next(iter(described), None)
    values = {}
    for name in dict.fromkeys(name for description in described for name in description.values):
        entries = [description.values[name] for description in described if name in description.values]
        forms, digests = [entry.form for entry in entries], [entry.digest for entry in entries]
        values[name] = Input(
            form=forms[0] if len(set(forms)) == 1 else f"by rank {abridged(forms, 4)} (#{short_digest(repr(forms))})",
            digest=short_digest(repr(digests)) if any(digests) else None,
            size_bytes=sum(entry.size_bytes for entry in entries),
            is_given=entries[0].is_given,
            is_written=any(entry.is_written for entry in entries),
        )
    return InputDescription(values=values, is_whole=all(description.is_whole for description in described))


def _as_measured(
    case: Case, round_number: int, profile: Profile, outcome: Outcome, files: CaseFiles
) -> tuple[Result, Samples | None, Fault | None]:
    """Make the result of what the ranks measured, before anything follows from its warnings, and find its fault."""
    fields: dict[str, Any] = {"status": "ok"}
    fault, warnings = outcome.fault, outcome.warnings
    samples = None
    rank_times_us = {}
    if outcome.wrong:
        fields |= _wrong_fields(case, outcome, files)
        warnings = [*outcome.measurements[outcome.wrong[0]].warnings, *warnings]
    elif outcome.measurements:
        kind, names = kind_of(case.benchmark), case.names()
        peaks = _device_peaks(case, outcome.measurements[0])
        summary_of = partial(summarise, waiting=kind.waiting(names), own_rates=partial(kind.rates, names), peaks=peaks)
        summary, fields["groups"] = summarise_groups(outcome.measurements, summary_of)
        samples, rank_times_us = summary.samples, summary.rank_times_us
        fields["method"] = {**summary.method, "cupti": outcome.cupti or bool(summary.method.get("cupti"))}
        fields["checks"] = merge_checks(measurement.checks for measurement in outcome.measurements)
        fields["checked"] = is_checked(fields["checks"])
        fields["inputs"] = _inputs_of_ranks(outcome.measurements)
        fields["breakdown"] = breakdown_of(outcome.profile, None if case.on_gpu else summary.metrics.get("time_us"))

        counted = next((observation.kernels for observation in outcome.observations if observation.kernels), None)
        fields["kernels"] = counted or outcome.measurements[0].kernels

        fields["metrics"] = dict(summary.metrics)
        warnings = [*summary.warnings, *warnings]
        for observation in outcome.observations:
            fields["metrics"] |= {f"counters.{name}": value for name, value in observation.counters.items()}
            warnings += observation.warnings
        if counts := [observation.trace for observation in outcome.observations if observation.trace]:
            fields["trace"], fault = _trace(case, counts, files)
    fields["ranks"] = _rank_results(case, outcome.measurements, rank_times_us)
    result = new_result(case, round_number, profile, files=files.others, **fields)
    return _with_warnings(case, result, warnings), samples, fault


def build_result(
    case: Case,
    round_number: int,
    profile: Profile,
    outcome: Outcome,
    files: CaseFiles,
    elapsed_s: float,
    baseline: Result | None = None,
) -> tuple[Result, Samples | None]:
    """Turn a case's outcome into its result, with the samples if it has a time."""
    result, samples, fault = _as_measured(case, round_number, profile, outcome, files)
    fields: dict[str, Any] = {"elapsed_s": round(elapsed_s, 4)}
    if outcome.measurements and not outcome.wrong:
        if false_time := warnings_with([result], [Consequence.NO_TIME]):
            result, samples = _without_time(case, result, false_time), None
        else:
            result = _with_derived_metrics(case, result, baseline)
            if profile.mode == "ncu" and not fault:
                result = _with_ncu_report(case, result, files)
            required = [] if profile.active else _requirements(case)
            if outcome.is_brief:
                required = with_figures(required, case.names(), result.metrics)
            if required and (unmet := why_missed(required, case.names(), result)):
                fields |= {"status": "missed", "reason": unmet}
    if fault:
        fields |= {"status": fault.status, "reason": fault.reason, "culprits": fault.culprits}
        fields["error_type"] = fault.error_type
    return result.model_copy(update=fields), samples
