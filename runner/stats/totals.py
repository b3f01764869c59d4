"""The total cost of a case's calls, which a verdict on their median must agree with.

A median leaves out the calls that cost most. The mean has them, but it also has the machine's stalls. So the mean can
hold a pass back on slight evidence, and gives a verdict of its own only on strong evidence.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from runner.results.records import Result
from runner.results.verdicts import Verdict
from runner.stats.verdict import Estimate, margin_for, verdict_of, with_remarks

TOTALS_SHARE = 0.02  # of the budget for false alarms
_STANDARD_ERRORS = 1.5  # by which the mean must clear the limit of a pass
_ROUNDS_FOR_A_STALL = 16  # one round in so many may be put down to the machine


def mean_metric(rounds: Sequence[Result]) -> str:
    """Name the best measure of a call's mean cost that all of these rounds have."""
    names = ("time_own_us", "time_mean_us")
    return next((name for name in names if all(result.metrics.get(name, 0) > 0 for result in rounds)), "time_us")


def judged_metric(rounds: Sequence[Result]) -> str:
    """Name the time that a verdict is on: the median, unless a side's calls are known to be uneven.

    That side's samples hold its dear calls, and the other's median may not. Long samples hold more waits too.
    """
    if not any("period" in result.method for result in rounds):
        return "time_us"
    # Threads may wait for each other's core, and that is a cost of the code.
    return "time_mean_us" if any("threaded" in result.method for result in rounds) else mean_metric(rounds)


def _relative_spread(values: Sequence[float]) -> float:
    return statistics.stdev(values) / statistics.fmean(values) if len(values) > 1 else 0.0


def _pooled(rounds: Sequence[Result], metric: str) -> tuple[float, float]:
    """The mean over all rounds, and the standard error of its logarithm as far as that is due to uneven calls."""
    ordered = sorted(rounds, key=lambda result: result.metrics[metric])
    kept = ordered[: len(ordered) - len(ordered) // _ROUNDS_FOR_A_STALL]
    means_us = [result.metrics[metric] for result in kept]
    unevenness = [result.metrics[metric] / result.metrics["time_us"] for result in kept]
    spread = min(map(_relative_spread, (means_us, unevenness)))  # the median of long samples is the noisier figure
    return statistics.fmean(means_us), spread / math.sqrt(len(kept))


def allow_for_totals(
    verdict: Verdict, estimate: Estimate, old: Sequence[Result], new: Sequence[Result], threshold: float
) -> Verdict:
    """Hold a verdict on the medians against the rounds' means. `estimate` is that of the means' log ratio."""
    if verdict.verdict == "slower":
        return verdict
    metric = mean_metric([*old, *new])
    (old_us, old_error), (new_us, new_error) = _pooled(old, metric), _pooled(new, metric)
    highest = new_us / old_us * math.exp(_STANDARD_ERRORS * math.hypot(old_error, new_error))
    limits = {"same": 1 + margin_for(threshold), "faster": 1.0}
    by_means = verdict_of(verdict.case, verdict.device, estimate, threshold, (old_us, new_us), verdict.rounds)
    if by_means.verdict != "slower" and highest <= limits.get(verdict.verdict, math.inf):
        return verdict
    seen = (
        f"the median call takes {verdict.ratio:.2f} times as long, and all calls together {new_us / old_us:.2f} times"
    )
    if by_means.verdict == "slower" or (by_means.verdict == "same" and highest <= limits["same"]):
        return with_remarks(by_means, [f"{seen}, so the figures are of the mean"])
    doubt = f"{seen}, or up to {highest:.2f}"
    return with_remarks(replace(verdict, verdict="inconclusive", detectable=None), [doubt])
