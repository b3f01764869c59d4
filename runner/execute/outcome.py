"""From what a case's ranks said, or how they failed, to its Result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.config.schema import Profile
from runner.execute.blame import Fault
from runner.execute.files import CaseFiles
from runner.plan.case import Case
from runner.plan.shapes import derive_names
from runner.redaction import redact_text
from runner.results.folder import Samples
from runner.results.measurement import Measurement, Observation, TraceCount
from runner.results.records import RankResult, Result, Trace
from runner.results.requirements import missed
from runner.results.summary import summarise, summarise_ops
from runner.results.traces import merge_traces


@dataclass
class Outcome:
    measurements: list[Measurement] = field(default_factory=list)  # one per rank, or none
    observations: list[Observation] = field(default_factory=list)
    fault: Fault | None = None
    warnings: list[str] = field(default_factory=list)
    cupti: bool = False

    @property
    def wrong(self) -> list[int]:
        return [rank for rank, measurement in enumerate(self.measurements) if measurement.wrong]


def new_result(case: Case, round_number: int, profile: Profile, **fields: Any) -> Result:
    method = {**fields.pop("method", {}), "profile": profile.mode}
    method.setdefault("cupti", False)
    return Result(
        case=case.name,
        bench=case.bench,
        kind=str(case.benchmark.kind),
        axes=case.axes,
        labels=case.labels,
        x=case.x,
        baseline=case.baseline,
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
    )
    off = [rank for rank, count in enumerate(counts) if count.expected not in (None, count.counted)]
    if not off:
        return trace, None
    reason = (
        f"the trace of rank {off[0]} has {counted[off[0]]} collective events, but its calls made {expected[off[0]]}"
    )
    return trace, Fault("error", reason, off)


def conclude(
    case: Case, round_number: int, profile: Profile, outcome: Outcome, files: CaseFiles, elapsed_s: float
) -> tuple[Result, Samples | None]:
    fields: dict[str, Any] = {"status": "ok", "elapsed_s": round(elapsed_s, 4)}
    fault, warnings, samples, rank_times = outcome.fault, outcome.warnings, None, {}
    if wrong := outcome.wrong:
        reason = f"{f'rank {wrong[0]}: ' * (len(case.seats) > 1)}{outcome.measurements[wrong[0]].wrong}"
        # A wrong answer shows where it arrives, which for a collective says nothing of who spoiled it.
        culprits = [] if case.benchmark.kind == "collective" else wrong
        fields |= {"status": "wrong", "reason": reason, "culprits": culprits, "checked": True}
    elif outcome.measurements:
        summary = summarise(
            outcome.measurements, str(case.values["op"]) if case.benchmark.kind == "collective" else None
        )
        metrics, samples, rank_times = dict(summary.metrics), summary.samples, summary.rank_times_us
        warnings = [*summary.warnings, *warnings]
        for observation in outcome.observations:
            metrics |= {f"counters.{name}": value for name, value in observation.counters.items()}
            warnings += observation.warnings
        if counts := [observation.trace for observation in outcome.observations if observation.trace]:
            fields["trace"], fault = _trace(case, counts, files)
        method = {**summary.method, "cupti": outcome.cupti or bool(summary.method.get("cupti"))}
        fields |= {"metrics": metrics, "method": method, "checked": outcome.measurements[0].checked}
        required = [] if profile.active else case.benchmark.require
        if required and (unmet := missed(required, derive_names(case.benchmark, case.values), metrics)):
            fields |= {"status": "missed", "reason": unmet}
    if fault:
        fields |= {"status": fault.status, "reason": fault.reason, "culprits": fault.culprits}
    if "reason" in fields:
        fields["reason"] = redact_text(fields["reason"])
    ranks = [
        RankResult(rank=rank, host=seat.host, device=seat.device, time_us=rank_times.get(rank))
        for rank, seat in enumerate(case.seats)
    ]
    result = new_result(
        case, round_number, profile, ranks=ranks, warnings=list(dict.fromkeys(warnings)), files=files.others, **fields
    )
    return result, samples
