"""Where `ab` decides: the rounds of one case on both sides, and the verdict that they give."""

import statistics
from dataclasses import dataclass, field, replace

from runner.ab.compare import verdict_without_times
from runner.ab.inputs import Expected, allow_for_inputs
from runner.plan.case import Case
from runner.results.credit import why_clocks_differ
from runner.results.records import Result
from runner.results.verdicts import Verdict
from runner.results.warnings import CaseWarning
from runner.stats.sequential import Sequential
from runner.stats.totals import allow_for_totals, judged_metric, mean_metric
from runner.stats.verdict import SAME_MARGIN, allow_for_ticks, allow_for_warnings, judge, verdict_of, with_remarks


@dataclass(eq=False)
class CasePair:
    """One case as sides A and B have it. A side that lacks the case has None."""

    cases: tuple[Case | None, Case | None]
    device: str
    batches: list[int] = field(default_factory=list)  # each side's calls in a sample
    periods: list[int | None] = field(default_factory=list)
    takes_turns: bool = False  # both sides are alive at once, and take their samples in turn
    results: tuple[list[Result], list[Result]] = field(default_factory=lambda: ([], []))
    warnings: list[list[CaseWarning]] = field(default_factory=lambda: [[], []])  # of each side's full check
    remarks: list[str] = field(default_factory=list)
    expected: Expected = field(default_factory=Expected)  # how the sides' inputs may differ
    why_new: str | None = None  # why side A may have run no code of its own
    verdict: Verdict | None = None
    is_decided: bool = False

    @property
    def both(self) -> tuple[Case, Case]:
        """The two cases, of a pair that is known to have both."""
        old, new = self.cases
        assert old is not None and new is not None
        return old, new

    def fail(self, reason: str) -> None:
        """Decide that the sides cannot be compared."""
        self.verdict = Verdict(self.both[1].name, self.device, "failed", reason=reason)
        self.is_decided = True

    def decide_without_times(self, old: Result | None, new: Result | None) -> None:
        """Decide a case that one side lacks, skipped or failed."""
        self.is_decided = True
        if old is not None and old.failed and not (new and new.failed):  # no baseline, so there can be no answer
            self.verdict = Verdict(old.case, self.device, "failed", reason=f"side A {old.status}: {old.reason}")
        else:
            self.verdict = verdict_without_times(old, new, self.device)

    def _times_us(self, metric: str) -> tuple[list[float], list[float]]:
        old, new = ([result.metrics[metric] for result in side] for side in self.results)
        return old, new

    def decide_from_rounds(self, test: Sequential, threshold: float) -> None:
        """Give the verdict of the rounds so far. The case stays undecided while more rounds could settle it."""
        if why := why_clocks_differ([*self.results[0], *self.results[1]]):
            self.fail(why)
            return
        name = self.both[1].name
        rounds = [*self.results[0], *self.results[1]]
        old_us, new_us = self._times_us(judged_metric(rounds))
        medians_us = (statistics.median(old_us), statistics.median(new_us))

        as_read = test.estimate(old_us, new_us)
        estimate = allow_for_ticks(as_read, *self.results)
        verdict = verdict_of(name, self.device, estimate, threshold, medians_us, len(old_us))
        only_ticks_are_in_doubt = verdict.verdict == "inconclusive" and judge(as_read, threshold) != "inconclusive"

        of_means = allow_for_ticks(test.of_totals.estimate(*self._times_us(mean_metric(rounds))), *self.results)
        verdict = allow_for_totals(verdict, of_means, *self.results, threshold)
        self.is_decided = verdict.verdict != "inconclusive"

        if not self.is_decided and only_ticks_are_in_doubt and estimate.high - as_read.high > SAME_MARGIN:
            self.is_decided = True  # more rounds would read the same ticks
            verdict = replace(verdict, reason="the clock is too coarse for it. Set measure.batch=100")
        if self.why_new and verdict.verdict == "same":
            verdict = Verdict(name, self.device, "new", reason=self.why_new)
        verdict = allow_for_inputs(allow_for_warnings(verdict, *self.results), *self.results, self.expected)
        self.is_decided |= verdict.verdict == "failed"
        self.verdict = with_remarks(verdict, self.remarks)
