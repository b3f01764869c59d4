"""A run or a sweep on this launch's own workers."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.config.resolve import Job
from runner.config.stored import dump_config
from runner.errors import ConfigError
from runner.execute.fleet import Fleet
from runner.execute.profilers import require_tool
from runner.pipeline.ending import Finished, end, interruptible
from runner.pipeline.measuring import Measuring, Session, attempts_for
from runner.pipeline.publish import Publisher
from runner.pipeline.survey import describe_environment, plan_jobs, with_fleet
from runner.plan.case import Case
from runner.plan.planner import rehearse
from runner.plan.sources import changed_sources, hash_sources
from runner.redaction import redact
from runner.report.progress import Progress, notice
from runner.results.writer import RunWriter, hold, mark_latest, new_folder, write_sweep


def vet(jobs: Sequence[Job], here: bool = True) -> None:
    """What can be refused before any process starts. `here` is false where the jobs will run on other machines."""
    if len({(job.config.output_dir, job.config.mlflow) for job in jobs}) > 1:
        raise ConfigError("jobs that run together share one output_dir and one MLflow store, so those cannot differ")
    for job in jobs:
        rehearse(job)
        if here:
            require_tool(job.config.profile)


@contextlib.contextmanager
def publishing(job: Job) -> Iterator[Publisher]:
    with contextlib.closing(Publisher(job.config.mlflow, Path(job.config.output_dir))) as publisher:
        publisher.start()
        yield publisher


@contextlib.contextmanager
def claim_folder(job: Job, command: list[str], sweep: bool, paired: bool = False) -> Iterator[Path]:
    folder = new_folder(Path(job.config.output_dir))
    with hold(folder):
        if sweep:
            write_sweep(folder, command, paired)
        yield folder


def create_run(folder: Path, number: int | None, job: Job, command: list[str], fleet: Fleet | None) -> RunWriter:
    """`number` is the job's in a sweep. A job that will run elsewhere has no environment yet."""
    return RunWriter.create(
        folder if number is None else folder / str(number),
        folder.name if number is None else f"{folder.name}/{number}",
        command=command,
        config=redact(dump_config(job.config)),
        environment=describe_environment(fleet.machines, job) if fleet else {},
        swept=job.swept,
        sources=hash_sources(job.config),
    )


def announce(number: int, job: Job) -> None:
    notice(f"job {number}: {shlex.join(f'{name}={value}' for name, value in job.swept.items())}")


def measure_job(session: Session, job: Job, writer: RunWriter, cases: list[Case]) -> bool:
    """Gives whether to go on with the next job."""
    if changed := changed_sources(writer.info.sources):
        notice(f"warning: {changed[0]} has changed since this run began, and is measured as it is now")
        writer.update(sources=hash_sources(job.config))
    measuring = Measuring(session, job.config, writer, cases)
    measuring.run(attempts_for(cases, job.config.rounds))
    return not measuring.stopped


def run_here(jobs: list[Job], sweep: bool, command: list[str]) -> Finished:
    def work(fleet: Fleet) -> Finished:
        with publishing(jobs[0]) as publisher:
            plans = plan_jobs(fleet, jobs)
            session = Session(fleet, publisher, Progress())
            session.progress.expect(sum(len(cases) * job.config.rounds for job, cases in zip(jobs, plans, strict=True)))
            with claim_folder(jobs[0], command, sweep=False) as folder:
                writers = [
                    create_run(folder, number if sweep else None, job, command, fleet)
                    for number, job in enumerate(jobs)
                ]
                if sweep:  # only now, so that a kill cannot leave a sweep that lacks some of its jobs
                    write_sweep(folder, command)
                mark_latest(folder)
                with interruptible(folder, session.progress):
                    for number, (job, writer, cases) in enumerate(zip(jobs, writers, plans, strict=True)):
                        if len(jobs) > 1:
                            announce(number, job)
                        if not measure_job(session, job, writer, cases):
                            break
                return end(folder, publisher)

    return with_fleet([job.config for job in jobs], work)
