"""What an interval for the ratio of new to old time says."""

import math
from dataclasses import dataclass
from typing import Literal

FALSE_ALARM_BUDGET = 0.01
DEFAULT_THRESHOLD = 0.03
SAME_MARGIN = 0.05

Word = Literal["slower", "faster", "same", "inconclusive", "failed", "missing", "new"]


@dataclass(frozen=True)
class Estimate:
    """Of the logarithm of the ratio. The bounds are infinite where there are too few observations for any."""

    centre: float
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Verdict:
    case: str
    device: str
    verdict: Word
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    detectable: float | None = None  # the smallest change that could have been seen, as a share
    old_us: float | None = None
    new_us: float | None = None
    rounds: int = 0
    reason: str | None = None


def judge(estimate: Estimate, threshold: float) -> Word:
    """A change must be both significant and large enough to matter. That beats `same`."""
    floor, margin = math.log1p(threshold), math.log1p(max(SAME_MARGIN, threshold))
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
    bad = ("slower", "failed", "missing", *(("inconclusive",) if strict else ()))
    return any(found.verdict in bad for found in verdicts) or all(found.ratio is None for found in verdicts)
