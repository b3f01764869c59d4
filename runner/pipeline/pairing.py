"""`ab`: both sides measured in turn, each time in fresh processes, until every case is decided."""

import random
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from runner.analysis.matching import lone_differences, match
from runner.analysis.paired import level, looks, paired_estimate
from runner.analysis.stored import device_label, unmeasured
from runner.analysis.verdict import Verdict, fails, verdict_of
from runner.config.resolve import Job
from runner.errors import ConfigError
from runner.execute.fleet import Fleet
from runner.execute.lane import Lane
from runner.execute.outcome import new_result
from runner.pipeline.ending import Finished, end, has_failed, interruptible
from runner.pipeline.measuring import Measured, Session, running
from runner.pipeline.running import claim_folder, create_run, publishing, vet
from runner.pipeline.survey import plan_jobs, with_fleet
from runner.pipeline.verdicts import count_verdicts, print_verdicts
from runner.plan.case import Case
from runner.report.progress import Progress, notice
from runner.results.records import Result
from runner.results.writer import RunWriter, mark_latest

# Processes differ more than samples do, so the time goes into many short rounds.
_SHORT_ROUND = {"warmup": 0.01, "budget_s": 0.02}


@dataclass(frozen=True)
class Rules:
    threshold: float
    max_rounds: int
    ignored: Collection[str]
    as_json: bool


@dataclass
class _Contest:
    cases: tuple[Case | None, Case | None]
    device: str
    batch: int | None = None
    times_us: tuple[list[float], list[float]] = field(default_factory=lambda: ([], []))
    verdict: Verdict | None = None
    open: bool = True


def _shortened(case: Case) -> Case:
    measure = case.benchmark.measure
    defaults = type(measure)()
    unset = {key: value for key, value in _SHORT_ROUND.items() if getattr(measure, key) == getattr(defaults, key)}
    return replace(case, benchmark=case.benchmark.model_copy(update={"measure": measure.model_copy(update=unset)}))


class _Sides:
    def __init__(
        self, session: Session, jobs: Sequence[Job], writers: Sequence[RunWriter], plans: Sequence[list[Case]]
    ) -> None:
        self._session = session
        self._jobs = jobs
        self._writers = writers
        self._lengths = [Counter(case.series for case in cases) for cases in plans]
        self._random = random.Random(jobs[0].config.seed)

    def _measure(self, side: int, case: Case, number: int, batch: int | None) -> Measured:
        config = self._jobs[side].config
        if case.skip:
            return new_result(case, number, config.profile, status="skipped", reason=case.skip), None
        self._session.progress.begin(case.name)
        lane = Lane(self._session.fleet, config, self._writers[side].path)
        try:
            measured = lane.measure(case, number, batch)
            lane.close()
        finally:
            lane.abandon()
        return measured

    def _record(self, side: int, case: Case, measured: Measured) -> Result:
        length = {"series_length": self._lengths[side][case.series]}
        result = self._writers[side].append(measured[0].model_copy(update=length), measured[1])
        self._session.progress.end(result, quiet=True)
        return result

    def _settle(self, contest: _Contest, results: Sequence[Result | None]) -> None:
        old, new = results
        contest.open = False
        if old is not None and old.failed and not (new and new.failed):  # no baseline, so there can be no answer
            contest.verdict = Verdict(old.case, contest.device, "failed", reason=f"side A {old.status}: {old.reason}")
        else:
            contest.verdict = unmeasured(old, new, contest.device)

    def try_out(self, contest: _Contest) -> None:
        """A first run of each side, which finds the batch. It is kept only if it leaves nothing to compare."""
        tried = [self._measure(side, case, 0, None) if case else None for side, case in enumerate(contest.cases)]
        if all(measured and measured[0].status == "ok" for measured in tried):
            contest.batch = max(measured[0].method["batch"] for measured in tried if measured)
            return
        self._session.progress.expect(sum(map(bool, tried)))
        kept = zip(range(2), contest.cases, tried, strict=True)
        self._settle(
            contest, [self._record(side, case, found) if case and found else None for side, case, found in kept]
        )

    def play_round(self, contest: _Contest, number: int) -> None:
        results: list[Result | None] = [None, None]
        for side in self._random.sample(range(2), 2):
            case = contest.cases[side]
            assert case is not None
            results[side] = self._record(side, case, self._measure(side, case, number, contest.batch))
        if any(result and result.failed for result in results):
            self._settle(contest, results)
            return
        for times, result in zip(contest.times_us, results, strict=True):
            times.append(result.metrics["time_us"] if result else 0.0)


def _decide(sides: _Sides, contests: list[_Contest], rules: Rules, progress: Progress, fail_fast: bool) -> None:
    for contest in contests:
        sides.try_out(contest)
    alpha, played = level(sum(contest.open for contest in contests), rules.max_rounds), 0
    for look in looks(rules.max_rounds):
        if fail_fast and played and fails([contest.verdict for contest in contests if contest.verdict], strict=False):
            return
        progress.expect(2 * (look - played) * sum(contest.open for contest in contests))
        for number in range(played, look):
            for contest in contests:
                if contest.open:
                    sides.play_round(contest, number)
        played = look
        for contest in (contest for contest in contests if contest.open):
            (old, new), case = contest.times_us, contest.cases[1]
            assert case is not None
            medians = (statistics.median(old), statistics.median(new))
            contest.verdict = verdict_of(
                case.name, contest.device, paired_estimate(old, new, alpha), rules.threshold, medians, look
            )
            contest.open = contest.verdict.verdict == "inconclusive"
        if not (undecided := sum(contest.open for contest in contests)):
            return
        notice(f"after {look} rounds, {undecided} of {len(contests)} undecided")


def run_ab(given: Sequence[Job], rules: Rules, command: list[str]) -> Finished:
    vet(given)
    if any(job.config.profile.active for job in given):
        raise ConfigError("times from profile mode are no measurements, so `ab` cannot compare them")

    def work(fleet: Fleet) -> Finished:
        with publishing(given[0]) as publisher:
            plans = [[_shortened(case) for case in cases] for cases in plan_jobs(fleet, given)]
            # Two files of one benchmark each are two versions of it, whatever they are called.
            by_name = any(len(job.config.bench) > 1 for job in given)
            differing = lone_differences(plans[0], plans[1])
            pairs = match(plans[0], plans[1], lambda case: case, {*rules.ignored, *differing}, by_name)
            if differing:
                notice(f"note: the sides differ in {', '.join(differing)}, so cases are matched without that")
            if not any(old and new for old, new in pairs):
                firsts = " and ".join(cases[0].name if cases else "nothing" for cases in plans)
                raise ConfigError(f"the sides have no case in common: they begin with {firsts}. See --ignore")
            several = any(len({case.host for case in cases}) > 1 for cases in plans)
            contests = [_Contest((old, new), device_label(new or old, several)) for old, new in pairs]
            session = Session(fleet, publisher, Progress())
            with claim_folder(given[0], command, sweep=True, paired=True) as folder:
                jobs = [replace(job, swept={"side": name}) for job, name in zip(given, "AB", strict=True)]
                writers = [create_run(folder, side, job, command, fleet) for side, job in enumerate(jobs)]
                mark_latest(folder)
                publisher.wait()
                with interruptible(folder, session.progress, resumable=False), running(writers[0]), running(writers[1]):
                    _decide(
                        _Sides(session, jobs, writers, plans),
                        contests,
                        rules,
                        session.progress,
                        jobs[1].config.fail_fast,
                    )
                for writer in writers:
                    writer.update(status="failed" if has_failed([writer.snapshot()]) else "finished")
                    publisher.complete(writer.snapshot())
                verdicts = [contest.verdict for contest in contests if contest.verdict]
                failed = fails(verdicts, strict=any("inconclusive" in job.config.fail_on for job in jobs))
                return end(
                    folder,
                    publisher,
                    failed,
                    lambda _: print_verdicts(verdicts, rules.as_json),
                    count_verdicts(verdicts),
                )

    return with_fleet([job.config for job in given], work)
