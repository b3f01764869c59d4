"""The GPU self-check: a few short runs, and what their results must show."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from runner.config.request import Request
from runner.results.records import Result
from runner.units import format_time

_FILE = Path(__file__).with_suffix(".yaml")
LEAST_BANDWIDTH_PCT = 60  # GDDR cards, and those with ECC in the same memory, stay well below HBM's share
_SPIN_SLACK_US = (-3, 12)  # the GPU's nanosecond timer may tick once a µs, and starting a kernel takes a few


class Diagnosis(NamedTuple):
    state: Literal["ok", "note", "FAILED"]  # a note is a limit of this machine, and no fault in the numbers
    subject: str
    detail: str


def _unmeasured(subject: str, result: Result) -> Diagnosis:
    reason = (result.reason or result.status).partition("\n")[0]
    return Diagnosis("note" if result.status == "skipped" else "FAILED", subject, reason)


def judge_kernels(results: list[Result]) -> Iterator[Diagnosis]:
    for bench in dict.fromkeys(result.bench for result in results):
        bad = [each for each in results if each.bench == bench and not (each.status == "ok" and each.checked)]
        yield _unmeasured(bench, bad[0]) if bad else Diagnosis("ok", bench, "gives the right answer")


def _judge_spin(result: Result) -> Diagnosis:
    timer, true_us = str(result.axes["variant"]), float(str(result.axes["duration_us"] or 0))
    subject = f"{timer} timer"
    if result.status != "ok":
        diagnosis = _unmeasured(subject, result)
        return diagnosis._replace(state="note") if "CUPTI recorded no work" in diagnosis.detail else diagnosis
    time_us, fallback = result.metrics["time_us"], result.method.get("fallback")
    right = _SPIN_SLACK_US[0] <= time_us - true_us <= _SPIN_SLACK_US[1] and not fallback
    detail = f"{format_time(time_us)} for a kernel of {format_time(true_us)}{f' ({fallback})' if fallback else ''}"
    return Diagnosis("ok" if right else "FAILED", subject, detail)


def _judge_copy(result: Result) -> Diagnosis:
    rate, share = f"{result.metrics['bandwidth_gb_s']:.0f} GB/s", result.metrics.get("bandwidth_pct")
    if share is None:
        return Diagnosis("note", "large copy", f"{rate}; the GPU does not tell its peak")
    detail = f"{rate}, {share:.0f}% of peak"
    if share < LEAST_BANDWIDTH_PCT:
        return Diagnosis("note", "large copy", f"{detail}. That is low: see whether the GPU is shared or throttled")
    return Diagnosis("ok" if share <= 100 else "FAILED", "large copy", detail)


def judge_timing(results: list[Result]) -> Iterator[Diagnosis]:
    for result, following in zip(results, [*results[1:], None], strict=True):
        if result.bench == "spin":
            yield _judge_spin(result)
        elif result.bench == "illegal_address" and result.status != "skipped":
            if result.failed and following and following.status == "ok":
                yield Diagnosis("ok", "illegal address", "fails its own case, and the next is measured")
            else:
                yield Diagnosis("FAILED", "illegal address", "it went unseen, or the next case failed too")
        elif result.status != "ok":
            yield _unmeasured(result.bench.replace("_", " "), result)
        elif result.bench == "large_copy":
            yield _judge_copy(result)
        elif result.bench == "one_rank":
            backend = result.method.get("backend")
            yield Diagnosis("ok" if backend == "nccl" else "note", "collectives", f"{backend} runs on one rank")
        elif result.method.get("gate") is False:
            yield Diagnosis("ok", "synchronising", "such code is timed without the gate")
        else:
            yield Diagnosis("FAILED", "synchronising", "the gate did not notice such code")


def judge_counters(results: list[Result]) -> Iterator[Diagnosis]:
    for result in results:
        stride = int(str(result.axes["stride"] or 1))
        subject, found = f"counters, stride {stride}", result.metrics.get("counters.load_efficiency")
        if result.status != "ok":
            yield _unmeasured(subject, result)
        elif found is None:
            told = (text for code, text in zip(result.warning_codes, result.warnings, strict=True) if "counter" in code)
            yield Diagnosis("note", subject, next(told, "not read"))
        else:
            state: Literal["ok", "FAILED"] = "ok" if abs(found - 100 / stride) < 3 else "FAILED"
            yield Diagnosis(state, subject, f"load efficiency is {found:.0f}%, and should be {100 / stride:.0f}%")


RUNS: list[tuple[Request, Callable[[list[Result]], Iterator[Diagnosis]]]] = [
    (Request(None, ["bench=[saxpy,reduce_sum,transpose,strided_copy]", "n=1000", "stride=3"]), judge_kernels),
    (Request(_FILE), judge_timing),
    (Request(None, ["bench=strided_copy", "stride=[1,4]", "counters=true"]), judge_counters),
]
