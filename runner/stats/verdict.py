"""Turn an interval for the ratio of new to old time into a verdict, with the warnings that bear on it."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from runner.results.credit import WITHOUT_CREDIT, has_credit, how_to_accept, warnings_with
from runner.results.records import Result
from runner.results.verdicts import Verdict, VerdictName
from runner.warning_codes import Consequence

FALSE_ALARM_BUDGET = 0.01
DEFAULT_THRESHOLD = 0.03
SAME_MARGIN = 0.05
_ROUNDING = 1.01  # so that a step of exactly one tick is within the slack
_STALLED = "waiting may hide a change. Stop other work, or lower `threads`"


@dataclass(frozen=True)
class Estimate:
    """An estimate of the log ratio, with its interval, which is infinite if there are too few rounds for one."""

    centre: float
    low: float = -math.inf
    high: float = math.inf


def allow_for_ticks(estimate: Estimate, old: Sequence[Result], new: Sequence[Result]) -> Estimate:
    """Widen an interval by a tick of a coarse clock.

    Where a side's samples all read the same tick, any change of less than a tick could hide.
    """
    tick_us = max(statistics.median(result.metrics.get("resolution_us", 0) for result in side) for side in (old, new))
    shortest_us = min(statistics.median(result.metrics["time_us"] for result in side) for side in (old, new))
    slack = _ROUNDING * math.log1p(tick_us / shortest_us)
    return Estimate(estimate.centre, estimate.low - slack, estimate.high + slack)


def margin_for(threshold: float) -> float:
    """How far from no change the interval of a `same` may reach. It shrinks with the threshold below the default."""
    return max(threshold, SAME_MARGIN * min(1.0, threshold / DEFAULT_THRESHOLD))


def judge(estimate: Estimate, threshold: float) -> VerdictName:
    """Choose the word for an estimate.

    A change must be both significant and large enough to matter. Such a change is told even if `same` would fit too.
    """
    floor, margin = math.log1p(threshold), math.log1p(margin_for(threshold))
    if estimate.low > 0 and estimate.centre > floor:
        return "slower"
    if estimate.high < 0 and estimate.centre < -floor:
        return "faster"
    return "same" if -margin <= estimate.low and estimate.high <= margin else "inconclusive"


def verdict_of(
    case: str, device: str, estimate: Estimate, threshold: float, times_us: tuple[float, float], rounds: int
) -> Verdict:
    """Make the verdict on a case from its estimate. `times_us` are the old time and the new."""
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
    """Whether these verdicts fail the gate. `strict` is fail_on=inconclusive.

    Having compared nothing fails too: no gate passes for want of evidence.
    """
    if any(verdict.fails or (strict and verdict.verdict == "inconclusive") for verdict in verdicts):
        return True
    return all(verdict.ratio is None for verdict in verdicts)


def _caveats(rounds: Sequence[Result]) -> dict[str, str]:
    """The text by code of the warnings that bear on a side's time.

    A caveat counts if at least half of the rounds have it, since fewer decide no verdict.
    """
    counts = Counter(code for result in rounds for code in set(result.warning_codes))
    caveats = warnings_with(rounds, [Consequence.CAVEAT])
    # A verdict is of the case's own time, whatever that of its first variant was.
    frequent = {code for code in caveats if 2 * counts[code] >= len(rounds)} - {"doubtful_baseline"}
    return warnings_with(rounds, WITHOUT_CREDIT) | {code: text for code, text in caveats.items() if code in frequent}


def with_remarks(verdict: Verdict, remarks: Sequence[str]) -> Verdict:
    """Add remarks to a verdict's reason."""
    return replace(verdict, reason="; ".join(filter(None, [verdict.reason, *remarks])) or None)


def allow_for_warnings(verdict: Verdict, old: Sequence[Result], new: Sequence[Result]) -> Verdict:
    """Add the sides' warnings to a verdict, without their advice, and withhold one that they do not allow.

    Threads that wait for a core can take a thousand times as long, so slower code may read `same` or `faster`. A
    `slower` always stands, since a gate must not let a slowdown through for a warning.
    """
    of_old, of_new = _caveats(old), _caveats(new)
    sides = {"A": of_old, "B": of_new}
    remarks = [f"side {side}: {text.partition('. ')[0]}" for side, texts in sides.items() for text in texts.values()]
    stalled = {"faster": of_old, "same": of_old | of_new}.get(verdict.verdict, {})
    if verdict.verdict == "faster" and not has_credit([*old, *new]):
        why = f"so it is not called faster. {how_to_accept(warnings_with([*old, *new], WITHOUT_CREDIT))}"
    elif "crowded_threads" in stalled:
        why = _STALLED
    else:
        return with_remarks(verdict, remarks)
    return with_remarks(replace(verdict, verdict="inconclusive", detectable=None), [*remarks, why])
