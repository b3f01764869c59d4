"""One case of a duel, and the verdict that its rounds give."""

import statistics
from dataclasses import dataclass, field, replace

from runner.ab.compare import unmeasured
from runner.ab.loaded_sources import LoadedSources
from runner.plan.case import Case
from runner.results.records import Result
from runner.results.verdicts import Verdict
from runner.stats.sequential import Sequential
from runner.stats.verdict import SAME_MARGIN, allow_for_the_machine, allow_for_ticks, judge, verdict_of, with_remarks


@dataclass
class CasePair:
    cases: tuple[Case | None, Case | None]
    device: str
    batches: list[int] = field(default_factory=list)
    takes_turns: bool = False
    results: tuple[list[Result], list[Result]] = field(default_factory=lambda: ([], []))
    verdict: Verdict | None = None
    open: bool = True
    ran: list[LoadedSources] = field(default_factory=list)  # by each side in its try-out
    remarks: list[str] = field(default_factory=list)
    novelty: str | None = None  # why side A may have run nothing of its own

    def fail(self, reason: str) -> None:
        self.verdict, self.open = Verdict(self.ran[1].case.name, self.device, "failed", reason=reason), False

    def settle(self, old: Result | None, new: Result | None) -> None:
        """One side has no time."""
        self.open = False
        if old is not None and old.failed and not (new and new.failed):  # no baseline, so there can be no answer
            self.verdict = Verdict(old.case, self.device, "failed", reason=f"side A {old.status}: {old.reason}")
        else:
            self.verdict = unmeasured(old, new, self.device)


def judge_rounds(contest: CasePair, test: Sequential, threshold: float) -> None:
    old, new = ([result.metrics["time_us"] for result in side] for side in contest.results)
    case, medians = contest.cases[1], (statistics.median(old), statistics.median(new))
    assert case is not None
    read = test.estimate(old, new)
    estimate = allow_for_ticks(read, *contest.results)
    contest.verdict = verdict_of(case.name, contest.device, estimate, threshold, medians, len(old))
    contest.open = contest.verdict.verdict == "inconclusive"
    if contest.open and judge(read, threshold) != "inconclusive" and estimate.high - read.high > SAME_MARGIN:
        contest.open = False  # more rounds would read the same ticks
        contest.verdict = replace(contest.verdict, reason="the clock is too coarse for it. Set measure.batch=100")
    if contest.novelty and contest.verdict.verdict == "same":  # nothing of side A's was measured
        contest.verdict = Verdict(case.name, contest.device, "new", reason=contest.novelty)
    contest.verdict = with_remarks(allow_for_the_machine(contest.verdict, *contest.results), contest.remarks)
