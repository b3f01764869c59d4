"""`ab`: is one side slower than the other?"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.analysis.verdict import fails
from runner.commands.duel import Duel, Rules, rounds_of, with_short_rounds
from runner.commands.running import JobsCommand
from runner.commands.session import Session
from runner.config.jobs import Jobs
from runner.config.resolve import Job
from runner.errors import ConfigError
from runner.results.folder import VERDICTS_FILE
from runner.results.verdicts import as_json
from runner.results.writer import write_atomically
from runner.revisions.checkouts import WORKING_TREE, Checkouts
from runner.revisions.git import Repository
from runner.revisions.relocating import follow_renames, relocated


def one_job(source: Jobs) -> Job:
    if source.multirun:
        raise ConfigError("a side of a comparison cannot be a sweep. Put the values on an axis")
    return with_short_rounds(source.expand()[0])


class PairedCommand(JobsCommand):
    """What `ab` and `bisect` share."""

    is_paired = True
    is_resumable = False

    def __init__(
        self, source: Jobs, jobs: Sequence[Job], words: Sequence[str], rules: Rules, build: str | None
    ) -> None:
        rounds_of(jobs, rules)
        super().__init__(source, jobs, words)
        self.is_sweep = True
        self._jobs, self._rules, self._build = jobs, rules, build
        self._checkouts: Checkouts | None = None

    @contextlib.contextmanager
    def _at(
        self, session: Session, job: Job, repository: Repository, revision: str
    ) -> Iterator[tuple[Job, Path | None]]:
        """The job with the code of a commit, and the log of its build."""
        notice = session.listener.notice
        self._checkouts = self._checkouts or Checkouts(repository, self._build, self.output_dir, notice)
        label = "the copy of the working tree" if revision == WORKING_TREE else revision[:12]
        with self._checkouts.of(revision) as checkout:
            if revision != WORKING_TREE:
                follow_renames(checkout.folder, repository.renamed_since(revision))
            yield relocated(job, repository.root, checkout.folder, label, notice), checkout.build_log


class AbCommand(PairedCommand):
    def __init__(
        self,
        sources: Sequence[Jobs],
        revisions: Sequence[str | None],
        words: Sequence[str],
        rules: Rules,
        build: str | None,
    ) -> None:
        super().__init__(
            sources[0] if sources[0].hooks else sources[1], list(map(one_job, sources)), words, rules, build
        )
        callbacks = [source.hydra.hydra.callbacks for source in sources]
        if all(callbacks) and callbacks[0] != callbacks[1]:
            raise ConfigError("the sides of `ab` are one run, so they cannot have different hydra.callbacks")
        if build and not any(revisions):
            raise ConfigError("--build is for revisions, and neither side is one. Name one as git:REV")
        self._repository = Repository.holding(self._jobs[0].home) if any(revisions) else None
        if repository := self._repository:
            self.sends_jobs = "revisions"
            if Repository.holding(self._jobs[1].home) != repository:
                raise ConfigError("the files of the two sides lie in different repositories")
            self._commits = [repository.commit(revision) if revision else WORKING_TREE for revision in revisions]

    def plan(self, session: Session) -> None:
        sides: list[tuple[Job, Path | None]] = [(job, None) for job in self._jobs]
        if repository := self._repository:
            wanted = zip(self._jobs, self._commits, strict=True)
            sides = [session.exits.enter_context(self._at(session, job, repository, commit)) for job, commit in wanted]
        self._duel, self._logs = Duel(session, [job for job, _ in sides], self._rules), [log for _, log in sides]

    def create_runs(self, session: Session) -> None:
        self._duel.create_runs(0, self._logs)

    def measure(self, session: Session) -> None:
        self.verdicts = self._duel.fight()
        write_atomically(session.folder / VERDICTS_FILE, as_json(self.verdicts))
        for writer in self._duel.writers:
            session.publisher.complete(writer.snapshot())
        self.failed = fails(self.verdicts, strict=any("inconclusive" in job.config.fail_on for job in self._jobs))
