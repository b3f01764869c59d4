"""A run or a sweep whose jobs are all known beforehand, and measuring jobs on this launch's own workers."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from runner.config.job import Job
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from runner.launch.profilers import require_tool
from runner.plan.case import Case
from runner.plan.planner import plan_first_cases
from runner.results.writer import RunWriter
from runner.runs.preflight import plan_jobs
from runner.runs.scheduler import Measuring, attempts_for
from runner.runs.session import Command, Session


class PendingRun(NamedTuple):
    number: int
    job: Job
    cases: list[Case]
    writer: RunWriter


class Venue(Protocol):
    """Where jobs are measured: on this launch's workers, or by a Hydra launcher."""

    is_here: bool

    def plan(self, session: Session, jobs: Sequence[Job]) -> list[list[Case]]:
        """Each job's cases, as far as they can be known from here."""

    def measure(self, session: Session, runs: Sequence[PendingRun]) -> None: ...


def vet(jobs: Sequence[Job], here: bool = True) -> None:
    """What can be refused before any process starts. `here` is false where the jobs will run on other machines."""
    if len({(job.config.output_dir, job.config.mlflow) for job in jobs}) > 1:
        raise ConfigError("jobs that run together share one output_dir and one MLflow store, so those cannot differ")
    for job in jobs:
        plan_first_cases(job)
        if here:
            require_tool(job.config.profile)


def describe_job(number: int, job: Job) -> str:
    return f"job {number}: {shlex.join(f'{name}={value}' for name, value in job.swept.items())}"


class Here:
    is_here = True

    def plan(self, session: Session, jobs: Sequence[Job]) -> list[list[Case]]:
        return plan_jobs(session.fleet, jobs, session.listener)

    def measure(self, session: Session, runs: Sequence[PendingRun]) -> None:
        listener = session.listener
        listener.expect(sum(len(run.cases) * run.job.config.rounds for run in runs))
        for number, job, cases, writer in runs:
            if len(runs) > 1:
                listener.notice(describe_job(number, job))
            measuring = Measuring(session, job.config, writer, cases)
            with session.calling_back(job, writer):
                measuring.run(attempts_for(cases, job.config.rounds))
            if measuring.stopped:
                break


class JobsCommand(Command):
    """A command whose jobs come from a config. `jobs` are those that are known beforehand."""

    def __init__(self, source: Jobs, jobs: Sequence[Job], words: Sequence[str], here: bool = True) -> None:
        vet(jobs, here)
        self.first_job = jobs[0]
        self.mlflow, self.output_dir = jobs[0].config.mlflow, Path(jobs[0].config.output_dir)
        self.words = words
        self.configs = [job.config for job in jobs] if here else []
        self.hooks = source.hooks
        self.is_sweep = source.multirun


class RunCommand(JobsCommand):
    def __init__(self, source: Jobs, jobs: Sequence[Job], words: Sequence[str], venue: Venue) -> None:
        super().__init__(source, jobs, words, venue.is_here)
        self._jobs, self._venue = jobs, venue

    def plan(self, session: Session) -> None:
        self._plans = self._venue.plan(session, self._jobs)

    def create_runs(self, session: Session) -> None:
        self._runs = [
            PendingRun(number, job, cases, session.create_run_of(number, job))
            for number, (job, cases) in enumerate(zip(self._jobs, self._plans, strict=True))
        ]

    def measure(self, session: Session) -> None:
        self._venue.measure(session, self._runs)
