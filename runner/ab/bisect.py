"""The `bisect` command: find the first commit that is slower than a good one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from runner.ab.checkout import Checkouts
from runner.ab.commit_search import CommitSearch, Finding
from runner.ab.comparison import Comparison, Rules, check_comparable
from runner.ab.driver import compose_side
from runner.ab.git import Repository
from runner.ab.requirements import without_requirements
from runner.config.benchmark import Benchmark
from runner.config.job import Job, variants_of, with_benchmarks
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from runner.report.verdicts import describe
from runner.results.folder import BISECTION_FILE
from runner.results.verdicts import Bisection, Verdict, place_of, worst_first
from runner.results.writer import RunWriter, write_atomically
from runner.runs.finished import Finished, Listener
from runner.runs.hosts import serve_unless_first
from runner.runs.preflight import check_jobs, check_memory_gate
from runner.runs.session import Session

# Where BAD times out, the search waits so many times as long as GOOD's case took, and at least so long.
_PATIENCE, _LEAST_PATIENCE_S = 10, 10.0


def bisect(
    sweep: Jobs, ends: Sequence[str], rules: Rules, build: str | None, command_line: Sequence[str], listener: Listener
) -> Finished:
    """Compare the two `ends`, search between them for the first slow commit, and publish what was found."""
    job = compose_side(sweep)
    check_comparable([job], rules)
    check_jobs([job])
    check_memory_gate([job], listener)
    if any(variant.require for benchmark in job.config.bench.values() for variant in variants_of(benchmark).values()):
        listener.notice("note: `require` is left out, since a slow commit that missed it would get no verdict")
    repository = Repository.holding(job.home)
    good, bad = repository.ends_of_range(*ends)
    if served := serve_unless_first([job.config], sends_jobs="revisions"):
        return served

    checkouts = Checkouts(repository, build, listener.notice)
    with (
        Session.for_jobs([job], command_line, listener) as session,
        session.run_callbacks(sweep.hooks, job),
        checkouts.side(job, good) as good_side,
        checkouts.side(job, bad) as bad_side,
    ):
        Comparison(session, [good_side, bad_side], rules)  # both ends must plan before there is a folder
        session.create_folder([], is_sweep=True, is_paired=True)
        with session.measuring(is_resumable=False):
            bisection = _Search(session, job, checkouts, rules).run(good, bad)
            write_atomically(session.folder / BISECTION_FILE, bisection.as_json())
        return session.publish(bisection=bisection)


class _Step(NamedTuple):
    """What one comparison has shown."""

    verdicts: list[Verdict]
    timeouts: dict[tuple[str, str], float]  # see `_timeouts`

    def has_timed_out(self, verdict: Verdict) -> bool:
        return (verdict.case, verdict.device) in self.timeouts


def _timeouts(writers: Sequence[RunWriter]) -> dict[tuple[str, str], float]:
    """Map each case and device at which only the new side timed out to the seconds that the old side's case took."""
    old, new = (writer.snapshot().results for writer in writers)
    timeouts: dict[tuple[str, str], float] = {}
    for result in new:
        if result.status == "timeout":
            rounds = [before for before in old if before.case_key == result.case_key]
            if rounds and all(before.status == "ok" for before in rounds):
                timeouts |= dict.fromkeys(place_of(result), max(before.elapsed_s for before in rounds))
    return timeouts


def _with_deadline(benchmark: Benchmark, deadline_s: float) -> Benchmark:
    timeout = benchmark.timeout.model_copy(update={"case_s": min(benchmark.timeout.case_s, deadline_s)})
    return benchmark.model_copy(update={"timeout": timeout})


class _Search:
    """The comparisons of one bisection. Each is a step, and is stored as two jobs of the sweep."""

    def __init__(self, session: Session, job: Job, checkouts: Checkouts, rules: Rules) -> None:
        self._session = session
        self._job = job
        self._checkouts = checkouts
        self._repository = checkouts.repository
        self._rules = rules
        self._steps = 0
        self._latest: dict[tuple[str, str], Verdict] = {}  # on the case that is followed, by the two commits
        self._is_cut_short = False  # a commit has been called slow for missing a shortened deadline

    def run(self, good: str, bad: str) -> Bisection:
        """Compare the ends, and follow the first case that times out, or else the one that is most surely slower."""
        step = self._compare(good, bad)
        verdicts = worst_first(step.verdicts)
        if followed := next(filter(step.has_timed_out, verdicts), None):
            self._session.listener.notice(f"{followed.case} times out at BAD, which counts as slower")
            patience_s = max(_LEAST_PATIENCE_S, _PATIENCE * step.timeouts[followed.case, followed.device])
            return self._follow(followed, good, bad, patience_s)
        slower = [verdict for verdict in verdicts if verdict.verdict == "slower"]
        if not slower:
            worst = verdicts[0] if verdicts else Verdict("", "", "missing", reason="every case was skipped")
            reason = f"BAD is not shown to be slower than GOOD. The worst case is `{worst.verdict}`: {describe(worst)}"
            return Bisection(None, worst.case or None, worst.ratio, worst.low, worst.high, [], reason)
        followed = max(slower, key=lambda verdict: verdict.low or 0)
        others = f" ({len(slower) - 1} more cases are slower, and are not followed)" if len(slower) > 1 else ""
        self._session.listener.notice(f"{followed.case} is slower: {describe(followed)}{others}")
        return self._follow(followed, good, bad)

    def _follow(self, case: Verdict, good: str, bad: str, patience_s: float | None = None) -> Bisection:
        """Search for the commit that made a case slower. Only the confirmation waits for longer than `patience_s`."""
        judge = partial(self._is_slower, case)
        confirm = partial(judge, explains=self._rules.explains)
        finding = CommitSearch(self._repository, partial(judge, deadline_s=patience_s), confirm).find(good, bad)
        if finding.doubt and self._is_cut_short:  # that commit may only have had more to compile
            self._session.listener.notice("searching again, with the whole of timeout.case for each commit")
            finding = CommitSearch(self._repository, judge, confirm).find(good, bad)
        return self._answer(case, finding)

    def _answer(self, case: Verdict, finding: Finding) -> Bisection:
        if finding.parent is None:
            return Bisection(None, case.case, case.ratio, case.low, case.high, finding.commits, str(finding.doubt))
        (commit,) = finding.commits
        verdict = self._latest[finding.parent, commit]
        how = "is slower than its parent" if verdict.ratio else "times out, and its parent does not"
        reason = f"{self._repository.subject(commit)} {how}"
        if len(self._repository.parents(commit)) > 1:
            reason += ". It is a merge, and what it merged had not got slower"
        if verdict.ratio and verdict.reason:  # such as that it also changed the inputs
            reason += f". Against that parent: {verdict.reason}"
        return Bisection(commit, case.case, verdict.ratio, verdict.low, verdict.high, [commit], reason, verdict)

    def _is_slower(
        self, case: Verdict, old: str, new: str, deadline_s: float | None = None, explains: bool = False
    ) -> bool | None:
        """Compare two commits on one case, and tell the user the verdict. None if that says neither."""
        try:
            step = self._compare(old, new, case, deadline_s, explains)
        except ConfigError as error:  # it does not build, or does not compile
            step = _Step([Verdict(case.case, case.device, "failed", reason=str(error).partition("\n")[0])], {})
        verdict = next(iter(step.verdicts), Verdict(case.case, case.device, "missing", reason="it was skipped"))
        if step.has_timed_out(verdict):
            verdict = replace(verdict, verdict="slower")
            self._is_cut_short |= deadline_s is not None and deadline_s < self._longest_deadline_s()
        self._latest[old, new] = verdict
        subject = self._repository.subject(new)
        self._session.listener.notice(f"{subject}: {verdict.verdict}, against {old[:7]}: {describe(verdict)}")
        return {"slower": True, "same": False, "faster": False}.get(verdict.verdict)

    def _longest_deadline_s(self) -> float:
        benchmarks = self._job.config.bench.values()
        return max(variant.timeout.case_s for benchmark in benchmarks for variant in variants_of(benchmark).values())

    def _compare(
        self, old: str, new: str, only: Verdict | None = None, deadline_s: float | None = None, explains: bool = False
    ) -> _Step:
        """Compare two commits, until a case times out at the new one."""
        session = self._session
        with self._checkouts.side(self._job, old) as old_side, self._checkouts.side(self._job, new) as new_side:
            sides = [replace(side, job=without_requirements(side.job)) for side in (old_side, new_side)]
            if deadline_s:
                hurried = with_benchmarks(sides[1].job, partial(_with_deadline, deadline_s=deadline_s))
                sides[1] = replace(sides[1], job=hurried)
            comparison = Comparison(session, sides, replace(self._rules, explains=explains), only)
            jobs = comparison.jobs_to_store(step=self._steps)
            writers = [session.create_run(number, job) for number, job in enumerate(jobs, len(jobs) * self._steps)]
            for writer, commit in zip(writers, (old, new), strict=True):
                writer.update(side=f"git:{commit[:7]}")
            self._steps += 1
            verdicts = comparison.run(writers, is_over=partial(_timeouts, writers))
        for writer in writers:
            session.publisher.complete(writer.snapshot())
        return _Step(verdicts, _timeouts(writers))
