"""The GPU self-check: a few short runs, and what their results must show."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from runner.results.records import Result
from runner.units import format_time

_FILE = Path(__file__).with_suffix(".yaml")
_LEAST_BANDWIDTH_PCT = 80
_SPIN_SLACK_US = (-3, 12)  # the GPU's nanosecond timer may tick once a µs, and starting a kernel takes a few


class Verdict(NamedTuple):
    state: Literal["ok", "note", "FAILED"]  # a note is a limit of this machine, and no fault in the numbers
    subject: str
    detail: str


def _unmeasured(subject: str, result: Result) -> Verdict:
    reason = (result.reason or result.status).partition("\n")[0]
    return Verdict("note" if result.status == "skipped" else "FAILED", subject, reason)


def judge_kernels(results: list[Result]) -> Iterator[Verdict]:
    for bench in dict.fromkeys(result.bench for result in results):
        bad = [each for each in results if each.bench == bench and not (each.status == "ok" and each.checked)]
        yield _unmeasured(bench, bad[0]) if bad else Verdict("ok", bench, "gives the right answer")


def _judge_spin(result: Result) -> Verdict:
    timer, true_us = str(result.axes["variant"]), float(result.axes["duration_us"] or 0)
    subject = f"{timer} timer"
    if result.status != "ok":
        verdict = _unmeasured(subject, result)
        return verdict._replace(state="note") if "CUPTI recorded no work" in verdict.detail else verdict
    time_us, fallback = result.metrics["time_us"], result.method.get("fallback")
    right = _SPIN_SLACK_US[0] <= time_us - true_us <= _SPIN_SLACK_US[1] and not fallback
    detail = f"{format_time(time_us)} for a kernel of {format_time(true_us)}{f' ({fallback})' if fallback else ''}"
    return Verdict("ok" if right else "FAILED", subject, detail)


def _judge_copy(result: Result) -> Verdict:
    rate, share = f"{result.metrics['bandwidth_gb_s']:.0f} GB/s", result.metrics.get("bandwidth_pct")
    if share is None:
        return Verdict("note", "large copy", f"{rate}; the GPU does not tell its peak")
    detail = f"{rate}, {share:.0f}% of peak"
    if share < _LEAST_BANDWIDTH_PCT:
        return Verdict("note", "large copy", f"{detail}. Low for HBM: see whether the GPU is shared or throttled")
    return Verdict("ok" if share <= 100 else "FAILED", "large copy", detail)


def judge_timing(results: list[Result]) -> Iterator[Verdict]:
    for result, following in zip(results, [*results[1:], None], strict=True):
        if result.bench == "spin":
            yield _judge_spin(result)
        elif result.bench == "illegal_address" and result.status != "skipped":
            if result.failed and following and following.status == "ok":
                yield Verdict("ok", "illegal address", "fails its own case, and the next is measured")
            else:
                yield Verdict("FAILED", "illegal address", "it went unseen, or the next case failed too")
        elif result.status != "ok":
            yield _unmeasured(result.bench.replace("_", " "), result)
        elif result.bench == "large_copy":
            yield _judge_copy(result)
        elif result.bench == "one_rank":
            backend = result.method.get("backend")
            yield Verdict("ok" if backend == "nccl" else "note", "collectives", f"{backend} runs on one rank")
        elif result.method.get("gate") is False:
            yield Verdict("ok", "synchronising", "such code is timed without the gate")
        else:
            yield Verdict("FAILED", "synchronising", "the gate did not notice such code")


def judge_counters(results: list[Result]) -> Iterator[Verdict]:
    for result in results:
        stride = int(result.axes["stride"] or 1)
        subject, found = f"counters, stride {stride}", result.metrics.get("counters.load_efficiency")
        if result.status != "ok":
            yield _unmeasured(subject, result)
        elif found is None:
            yield Verdict("note", subject, next((each for each in result.warnings if "counter" in each), "not read"))
        else:
            state: Literal["ok", "FAILED"] = "ok" if abs(found - 100 / stride) < 3 else "FAILED"
            yield Verdict(state, subject, f"load efficiency is {found:.0f}%, and should be {100 / stride:.0f}%")


RUNS: list[tuple[list[str], Callable[[list[Result]], Iterator[Verdict]]]] = [
    (["bench=[saxpy,reduce_sum,transpose,strided_copy]", "n=1000", "stride=3"], judge_kernels),
    ([str(_FILE)], judge_timing),
    (["bench=strided_copy", "stride=[1,4]", "counters=true"], judge_counters),
]
