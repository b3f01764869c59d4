"""`kernrig git:REV` and `git:A..B`: measure commits, each as an ordinary run."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from runner.ab.checkout import Checkouts
from runner.ab.git import Repository, git
from runner.ab.guard import Guard
from runner.ab.used_files import LoadedSources
from runner.config.job import Job
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from runner.launch.outcome import new_result
from runner.launch.worker_pool import MeasuredCase
from runner.plan.case import Case
from runner.report.outcome import failures_of
from runner.results.folder import open_runs
from runner.results.records import Environment
from runner.results.writer import RunWriter, append_log, note_failure
from runner.runs.finished import Finished, Listener, write_stopped_report
from runner.runs.hosts import serve_unless_first
from runner.runs.preflight import check_jobs, check_memory_gate, plan_jobs
from runner.runs.scheduler import Attempt, Scheduler, attempts_for
from runner.runs.session import Session
from runner.units import abridged, counted

_RANGE = ".."


def measure_revisions(
    sweep: Jobs, revision: str, steps: int | None, build: str | None, command_line: Sequence[str], listener: Listener
) -> Finished:
    """Measure a revision as a run, or `steps` commits of a range as the jobs of a sweep, oldest first."""
    if sweep.multirun:
        raise ConfigError(f"git:{revision} cannot be a sweep. Put the values on an axis, as in n=[1,2]")
    (job,) = sweep.expand()
    check_jobs([job])
    check_memory_gate([job], listener)
    repository = Repository.holding(job.home)
    commits = _commits_of(repository, revision, steps, listener)
    if served := serve_unless_first([job.config], sends_jobs="revisions"):
        return served

    checkouts = Checkouts(repository, build, listener.notice)
    with Session.for_jobs([job], command_line, listener) as session, session.run_callbacks(sweep.hooks, job):
        runs = _Runs(session, job, checkouts, is_range=_RANGE in revision)
        for number, commit in enumerate(commits):
            listener.notice(f"commit {number + 1} of {len(commits)}: {repository.subject(commit)}")
            try:
                if not runs.measure(number, commit):
                    break
            except KeyboardInterrupt:
                if number:  # it may have come during a checkout or a build
                    write_stopped_report(session.folder)
                raise
        stored = open_runs(session.folder)
        if any(run.info.status == "failed" for run in stored) and not failures_of(stored):
            note_failure(session.folder, "Failed: not every commit was measured.")
        return session.publish()


def _commits_of(repository: Repository, revision: str, steps: int | None, listener: Listener) -> list[str]:
    """The commit that a revision names, or `steps` of a range's, evenly spread and with both ends."""
    if _RANGE not in revision:
        if steps is not None:
            raise ConfigError(f"--steps is for a range, as in git:v1.0..{revision}")
        return [repository.commit(revision)]
    if "..." in revision:
        raise ConfigError(f"a range has two dots: git:{revision.replace('...', _RANGE)}")
    ends = [end or "HEAD" for end in revision.split(_RANGE, 1)]
    first, last = repository.ends_of_range(*ends)
    # If the first lies on a merged branch, the first parents from before that merge do not have it.
    descendants = set(git(repository.root, "rev-list", "--ancestry-path", last, f"^{first}").split())
    along = git(repository.root, "rev-list", "--first-parent", "--reverse", last, f"^{first}").split()
    commits = [first, *(commit for commit in along if commit in descendants)]
    if steps is None or steps < 2:
        raise ConfigError(
            f"git:{revision} has {len(commits):,} commits along first parents. "
            "Say how many to measure with --steps N, which counts both ends and so is at least 2"
        )
    if steps > len(commits):
        listener.notice(f"note: git:{revision} has only {counted(len(commits), 'commit')} along first parents")
    steps = min(steps, len(commits))
    return [commits[round(step * (len(commits) - 1) / (steps - 1))] for step in range(steps)]


def _why_not_its_own(case: Case, scheduler: Scheduler, guard: Guard) -> str | None:
    """Try a case out, and say why its time would not be that of the commit, if that is so."""

    def try_out() -> tuple[MeasuredCase, set[str]]:
        with guard.recording((case, case)) as opened, scheduler.new_pool() as pool:
            return scheduler.measure(pool, Attempt(case, 0, is_try_out=True)), opened

    measured, opened = try_out()
    sources = LoadedSources.of(case, scheduler.job.config.seed, measured.loaded, opened)
    check = guard.check([sources], lambda _: try_out()[1])
    problem = check.problem or check.why_new
    return problem and f"with this commit as side A and the working tree as side B: {problem}"


class _Runs:
    """The runs of one command. Only one commit is checked out at a time."""

    def __init__(self, session: Session, job: Job, checkouts: Checkouts, is_range: bool) -> None:
        self._session = session
        self._job = job
        self._checkouts = checkouts
        self._is_range = is_range

    def measure(self, number: int, commit: str) -> bool:
        """Measure and store one commit, and return whether to go on."""
        session = self._session
        with contextlib.ExitStack() as stack:
            try:
                side = stack.enter_context(self._checkouts.side(self._job, commit))
                (cases,) = plan_jobs(session.fleet, [side.job], session.listener)
            except ConfigError as error:  # it does not build, or does not compile
                if not self._is_range:
                    raise
                self._store_failure(number, commit, str(error))
                return not self._job.config.fail_fast
            if side.directory and side.directory.lent:
                lent = abridged(sorted(side.directory.lent), 5)
                session.listener.notice(f"note: {commit[:12]} lacks {lent}, so the working tree's is used")
            with self._run_of(number, commit, side.job) as writer:
                side.store_build_log(writer)
                scheduler = Scheduler(session, side.job, writer, cases)
                with Guard([side, self._checkouts.in_place(self._job)]) as guard:
                    problems = [None if case.skip else _why_not_its_own(case, scheduler, guard) for case in cases]
                for case, problem in zip(cases, problems, strict=True):
                    if problem:
                        result = new_result(case, 0, side.job.config.profile, status="error", reason=problem)
                        session.listener.expect(1)
                        session.listener.measured(writer.append(result), is_one_of_many=True)
                sound = [case for case, problem in zip(cases, problems, strict=True) if not problem]
                attempts = attempts_for(sound, side.job.config.rounds)
                session.listener.expect(len(attempts))
                scheduler.run(attempts)
            return not (scheduler.stopped or (any(problems) and self._job.config.fail_fast))

    def _store_failure(self, number: int, commit: str, reason: str) -> None:
        """Store a commit that cannot be planned as a run in which each of the working tree's cases is an error."""
        session, job = self._session, self._job
        session.listener.notice(f"warning: {commit[:12]} cannot be measured: {reason.splitlines()[0]}")
        cases = []
        with contextlib.suppress(ConfigError):  # the working tree may not compile either
            (cases,) = plan_jobs(session.fleet, [job], Listener())
        with self._run_of(number, commit, job) as writer:
            append_log(writer.path / "logs" / "build.log", f"{reason}\n")
            for case in cases:
                writer.append(new_result(case, 0, job.config.profile, status="error", reason=reason))
            writer.update(status="failed")
            session.publisher.complete(writer.snapshot())

    @contextlib.contextmanager
    def _run_of(self, number: int, commit: str, job: Job) -> Iterator[RunWriter]:
        """Create a commit's run. It is of that commit, whatever a build has done to the checkout."""
        session = self._session
        if self._is_range:
            job = replace(job, swept={"revision": commit[:12]})
        if number:
            writer = session.create_run(number, job)
        else:
            (writer,) = session.create_folder([job], is_sweep=self._is_range)
        facts = Environment(git_commit=commit, git_dirty=False, git_checkout_of=str(self._checkouts.repository.root))
        writer.update(environment=writer.info.environment | facts)
        with session.measuring(is_resumable=False), session.job_callbacks(job, writer):
            yield writer
