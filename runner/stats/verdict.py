"""What an interval for the ratio of new to old time says.

The warnings that a verdict must not keep quiet about.
"""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from runner.results.records import Result
from runner.results.verdicts import FAILING, Verdict, Word

FALSE_ALARM_BUDGET = 0.01
DEFAULT_THRESHOLD = 0.03
SAME_MARGIN = 0.05
_ROUNDING = 1.01  # so that a step of exactly one tick is within the slack


@dataclass(frozen=True)
class Estimate:
    """Of the logarithm of the ratio. The bounds are infinite where there are too few observations for any."""

    centre: float
    low: float = -math.inf
    high: float = math.inf


def allow_for_ticks(estimate: Estimate, old: Sequence[Result], new: Sequence[Result]) -> Estimate:
    """Where a side's samples all read the same tick of the clock, any change of less than a tick could hide."""
    tick_us = max(statistics.median(each.metrics.get("resolution_us", 0) for each in side) for side in (old, new))
    shortest_us = min(statistics.median(each.metrics["time_us"] for each in side) for side in (old, new))
    slack = _ROUNDING * math.log1p(tick_us / shortest_us)
    return Estimate(estimate.centre, estimate.low - slack, estimate.high + slack)


def margin_for(threshold: float) -> float:
    """How far from no change the interval of a `same` may reach. It shrinks with the threshold below the default."""
    return max(threshold, SAME_MARGIN * min(1.0, threshold / DEFAULT_THRESHOLD))


def judge(estimate: Estimate, threshold: float) -> Word:
    """A change must be both significant and large enough to matter. That beats `same`."""
    floor, margin = math.log1p(threshold), math.log1p(margin_for(threshold))
    if estimate.low > 0 and estimate.centre > floor:
        return "slower"
    if estimate.high < 0 and estimate.centre < -floor:
        return "faster"
    return "same" if -margin <= estimate.low and estimate.high <= margin else "inconclusive"


def verdict_of(
    case: str, device: str, estimate: Estimate, threshold: float, times_us: tuple[float, float], rounds: int
) -> Verdict:
    bounded = estimate.high - estimate.low < 100
    return Verdict(
        case,
        device,
        judge(estimate, threshold),
        ratio=math.exp(estimate.centre),
        low=math.exp(estimate.low) if bounded else None,
        high=math.exp(estimate.high) if bounded else None,
        detectable=max(threshold, math.expm1((estimate.high - estimate.low) / 2)) if bounded else None,
        old_us=times_us[0],
        new_us=times_us[1],
        rounds=rounds,
    )


def fails(verdicts: list[Verdict], strict: bool) -> bool:
    """Having compared nothing fails too: no gate passes for want of evidence. `strict` is fail_on=inconclusive."""
    bad = (*FAILING, *(("inconclusive",) if strict else ()))
    return any(found.verdict in bad for found in verdicts) or all(found.ratio is None for found in verdicts)


# A time may not be that of the work.
OF_THE_CODE = (
    "returns_work",
    "busy_thread",
    "remembers",
    "follows_no_input",
    "inputs_drift",
    "ran_eagerly",
    "recompiled",
    "timed_by_host",
    "other_stream",
    "empty_events",
    "lost_records",
    "interpreter",
    "shadowed",
)
_OF_THE_MACHINE = ("crowded_threads", "shared_gpu", "throttled")
_STALLED = "waiting may hide a change. Stop other work, or lower `threads`"


def caveats(side: str, rounds: Sequence[Result], codes: Collection[str]) -> list[str]:
    """What was seen in at least half of the rounds. Fewer do not decide a verdict."""
    # Results of the first release have warnings without codes.
    texts = {code: text for each in rounds for code, text in zip(each.warning_codes, each.warnings, strict=False)}
    counts = Counter(code for each in rounds for code in set(each.warning_codes))
    return [
        f"side {side}: {text.partition('. ')[0]}"
        for code, text in texts.items()
        if code.partition(":")[0] in codes and 2 * counts[code] >= len(rounds)
    ]


def with_remarks(verdict: Verdict, remarks: Sequence[str]) -> Verdict:
    return replace(verdict, reason="; ".join(filter(None, [verdict.reason, *remarks])) or None)


def allow_for_the_machine(verdict: Verdict, old: Sequence[Result], new: Sequence[Result]) -> Verdict:
    """Threads that wait for a core can take a thousand times as long, so slower code may read `same` or `faster`.

    A `slower` stands, since a gate must not let a slowdown through because the machine was busy.
    """
    verdict = with_remarks(verdict, [*caveats("A", old, _OF_THE_MACHINE), *caveats("B", new, _OF_THE_MACHINE)])
    suspects = {"faster": [old], "same": [old, new]}.get(verdict.verdict, [])
    if any(caveats("", rounds, ["crowded_threads"]) for rounds in suspects):
        return with_remarks(replace(verdict, verdict="inconclusive", detectable=None), [_STALLED])
    return verdict
