"""The `bisect` command: find the first commit that is slower than a good one."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from runner.ab.checkout import Checkouts
from runner.ab.comparison import Comparison, Rules, check_comparable
from runner.ab.driver import compose_side
from runner.ab.git import Repository
from runner.config.job import Job
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from runner.report.verdicts import describe
from runner.results.verdicts import Verdict, worst_first
from runner.results.writer import write_atomically
from runner.runs.finished import Bisection, Finished, Listener
from runner.runs.hosts import serve_unless_first
from runner.runs.preflight import check_jobs
from runner.runs.session import Session

BISECTION_FILE = "bisection.json"


def bisect(
    sweep: Jobs, ends: Sequence[str], rules: Rules, build: str | None, command_line: Sequence[str], listener: Listener
) -> Finished:
    """Compare the two `ends`, search between them for the first slow commit, and publish what was found."""
    job = compose_side(sweep)
    check_comparable([job], rules)
    check_jobs([job])
    repository = Repository.holding(job.home)
    good, bad = map(repository.commit, ends)
    if good == bad or not repository.is_ancestor(good, bad):
        cure = " It is a shallow clone; mend that with: git fetch --unshallow" if repository.is_shallow() else ""
        raise ConfigError(f"{ends[0]} does not come before {ends[1]} in its history.{cure}")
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
            write_atomically(session.folder / BISECTION_FILE, json.dumps(asdict(bisection), indent=2) + "\n")
        return session.publish(bisection=bisection)


class _Search:
    """The comparisons of one bisection. Each is a step, and is stored as two jobs of the sweep."""

    def __init__(self, session: Session, job: Job, checkouts: Checkouts, rules: Rules) -> None:
        self._session = session
        self._job = job
        self._checkouts = checkouts
        self._repository = checkouts.repository
        self._rules = rules
        self._steps = 0

    def run(self, good: str, bad: str) -> Bisection:
        """Compare the ends on all cases, and follow the case that is most surely slower."""
        verdicts = worst_first(self._compare(good, bad))
        slower = [verdict for verdict in verdicts if verdict.verdict == "slower"]
        if not slower:
            worst = verdicts[0] if verdicts else Verdict("", "", "missing", reason="every case was skipped")
            reason = f"BAD is not shown to be slower than GOOD. The worst case is `{worst.verdict}`: {describe(worst)}"
            return Bisection(None, worst.case or None, worst.ratio, worst.low, worst.high, [], reason)
        followed = max(slower, key=lambda verdict: verdict.low or 0)
        others = f" ({len(slower) - 1} more cases are slower, and are not followed)" if len(slower) > 1 else ""
        self._session.listener.notice(f"{followed.case} is slower: {describe(followed)}{others}")
        return self._follow(followed, good, bad)

    def _follow(self, case: Verdict, first_good: str, bad: str) -> Bisection:
        """Halve the range until one commit is left, and confirm that one against its parent."""
        repository = self._repository
        good = [first_good]
        passed_over = set[str]()
        while untried := [commit for commit in repository.between(good, bad) if commit not in (bad, *passed_over)]:
            commit = untried[0]
            verdict = self._judge(first_good, commit, case)
            if verdict.verdict == "slower":
                bad = commit
            elif verdict.verdict in ("same", "faster"):
                good.append(commit)
            else:
                passed_over.add(commit)
        if len(repository.between(good, bad)) > 1:
            return self._among(good, bad, case, "the others in this range do not build, fail, or gave no verdict")

        # A new comparison, since the search has chosen this commit for having looked slow.
        verdict = self._judge(repository.parents(bad)[0], bad, case)
        if verdict.verdict != "slower":
            reason = (
                f"the search led to {bad[:12]}, but against its parent that is `{verdict.verdict}`. "
                "The slowdown may have come in several small steps"
            )
            return self._among([first_good], bad, case, reason)
        reason = f"{repository.subject(bad)} is slower than its parent"
        return Bisection(bad, case.case, verdict.ratio, verdict.low, verdict.high, [bad], reason)

    def _among(self, good: Sequence[str], bad: str, case: Verdict, reason: str) -> Bisection:
        """The answer that names a range of commits, and no single one."""
        order = self._repository.order_of([bad]) or {}
        commits = sorted(self._repository.between(good, bad), key=order.__getitem__)
        return Bisection(None, case.case, case.ratio, case.low, case.high, commits, reason)

    def _judge(self, old: str, new: str, case: Verdict) -> Verdict:
        """Compare two commits on one case, and tell the user the verdict."""
        try:
            verdicts = self._compare(old, new, only=case)
        except ConfigError as error:  # it does not build, or does not compile
            verdicts = [Verdict(case.case, case.device, "failed", reason=str(error).partition("\n")[0])]
        verdict = verdicts[0] if verdicts else Verdict(case.case, case.device, "missing", reason="it was skipped")
        subject = self._repository.subject(new)
        self._session.listener.notice(f"{subject}: {verdict.verdict}, against {old[:7]}: {describe(verdict)}")
        return verdict

    def _compare(self, old: str, new: str, only: Verdict | None = None) -> list[Verdict]:
        session = self._session
        with self._checkouts.side(self._job, old) as old_side, self._checkouts.side(self._job, new) as new_side:
            comparison = Comparison(session, [old_side, new_side], self._rules, only)
            jobs = comparison.jobs_to_store(step=self._steps)
            writers = [session.create_run(number, job) for number, job in enumerate(jobs, len(jobs) * self._steps)]
            self._steps += 1
            verdicts = comparison.run(writers)
        for writer in writers:
            session.publisher.complete(writer.snapshot())
        return verdicts
