"""`bisect`: the first commit that is slower than a good one."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict

from runner.ab.driver import Comparison, PairedCommand, Rules, one_job
from runner.ab.git import Repository
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from runner.report.verdicts import describe
from runner.results.verdicts import Verdict, worst_first
from runner.results.writer import write_atomically
from runner.runs.finished import Bisection
from runner.runs.session import Session

BISECTION_FILE = "bisection.json"


class BisectCommand(PairedCommand):
    sends_jobs = "revisions"

    def __init__(
        self, source: Jobs, ends: Sequence[str], words: Sequence[str], rules: Rules, build: str | None
    ) -> None:
        super().__init__(source, [one_job(source)], words, rules, build)
        repository = self._repository = Repository.holding(self._jobs[0].home)
        self._good, self._bad = map(repository.commit, ends)
        if self._good == self._bad or not repository.is_ancestor(self._good, self._bad):
            cure = " It is a shallow clone; mend that with: git fetch --unshallow" if repository.is_shallow() else ""
            raise ConfigError(f"{ends[0]} does not come before {ends[1]} in its history.{cure}")
        self._steps = 0

    def plan(self, session: Session) -> None:
        """Both ends stay checked out, and must build."""
        sides = [self._at(session, self._jobs[0], self._repository, commit) for commit in (self._good, self._bad)]
        Comparison(session, [session.exits.enter_context(side)[0] for side in sides], self._rules)

    def _compare(self, session: Session, old: str, new: str, only: Verdict | None) -> list[Verdict]:
        with contextlib.ExitStack() as stack:
            sides = [
                stack.enter_context(self._at(session, self._jobs[0], self._repository, each)) for each in (old, new)
            ]
            duel = Comparison(session, [job for job, _ in sides], self._rules, only)
            duel.create_runs(2 * self._steps, [log for _, log in sides], step=self._steps)
            self._steps += 1
            verdicts = duel.fight()
        for writer in duel.writers:
            session.publisher.complete(writer.snapshot())
        return verdicts

    def _judge(self, session: Session, old: str, new: str, case: Verdict) -> Verdict:
        try:
            found = next(iter(self._compare(session, old, new, case)), None)
        except ConfigError as error:  # it does not build, or does not compile
            found = Verdict(case.case, case.device, "failed", reason=str(error).partition("\n")[0])
        found = found or Verdict(case.case, case.device, "missing", reason="it was skipped")
        session.listener.notice(
            f"{self._repository.subject(new)}: {found.verdict}, against {old[:7]}: {describe(found)}"
        )
        return found

    def _search(self, session: Session, case: Verdict) -> Bisection:
        repository, good, bad, passed_over = self._repository, [self._good], self._bad, set[str]()
        while untried := [each for each in repository.between(good, bad) if each not in (bad, *passed_over)]:
            commit = untried[0]
            found = self._judge(session, self._good, commit, case)
            if found.verdict == "slower":
                bad = commit
            elif found.verdict in ("same", "faster"):
                good.append(commit)
            else:
                passed_over.add(commit)

        def among(good: Sequence[str], reason: str) -> Bisection:
            commits = repository.between(good, bad)
            commits.sort(key=(repository.order_of([bad]) or {}).__getitem__)
            return Bisection(None, case.case, case.ratio, case.low, case.high, commits, reason)

        if len(repository.between(good, bad)) > 1:
            return among(good, "the others in this range do not build, fail, or gave no verdict")
        # A new comparison, since the search has chosen this commit for having looked slow.
        found = self._judge(session, repository.parents(bad)[0], bad, case)
        if found.verdict != "slower":
            return among(
                [self._good],
                f"the search led to {bad[:12]}, but against its parent that is `{found.verdict}`. "
                "The slowdown may have come in several small steps",
            )
        return Bisection(
            bad,
            case.case,
            found.ratio,
            found.low,
            found.high,
            [bad],
            f"{repository.subject(bad)} is slower than its parent",
        )

    def measure(self, session: Session) -> None:
        verdicts = worst_first(self._compare(session, self._good, self._bad, None))
        if slower := [each for each in verdicts if each.verdict == "slower"]:
            case = max(slower, key=lambda each: each.low or 0)
            others = f" ({len(slower) - 1} more cases are slower, and are not followed)" if len(slower) > 1 else ""
            session.listener.notice(f"{case.case} is slower: {describe(case)}{others}")
            self.bisection = self._search(session, case)
        else:
            first = verdicts[0] if verdicts else Verdict("", "", "missing", reason="every case was skipped")
            reason = f"BAD is not shown to be slower than GOOD. The worst case is `{first.verdict}`: {describe(first)}"
            self.bisection = Bisection(None, first.case or None, first.ratio, first.low, first.high, [], reason)
        write_atomically(session.folder / BISECTION_FILE, json.dumps(asdict(self.bisection), indent=2) + "\n")
