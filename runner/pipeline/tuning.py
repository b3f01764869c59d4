"""A sweep whose next jobs depend on the last ones' results, such as Optuna's."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from runner.config.jobs import Jobs
from runner.config.plugins import drive_sweeper
from runner.config.resolve import Job
from runner.errors import ConfigError, KernrigError, suggest
from runner.execute.fleet import Fleet
from runner.pipeline.ending import Finished, end, interruptible
from runner.pipeline.measuring import Session
from runner.pipeline.running import announce, claim_folder, create_run, measure_job, publishing, vet
from runner.pipeline.submitting import create_pending, submitting
from runner.pipeline.survey import plan_jobs, with_fleet
from runner.report.progress import Progress, notice
from runner.results.folder import RUN_FILE, Run, open_run
from runner.results.series import gather_points
from runner.results.writer import mark_latest
from runner.units import format_figure


class _Stop(Exception):
    """fail_fast, on its way through the sweeper."""


def objective_of(run: Run, metric: str) -> float | None:
    """The mean over the job's measured cases. A job with a failure has none, so a wrong kernel cannot win."""
    if run.info.status != "finished":
        return None
    measured = [point.metrics for point in gather_points(run.results) if point.result.status == "ok"]
    if lacking := [metrics for metrics in measured if metric not in metrics]:
        raise ConfigError(f"objective: the cases have no metric '{metric}'. {suggest(metric, lacking[0])}")
    return statistics.fmean(metrics[metric] for metrics in measured) if measured else None


class _Search:
    def __init__(self, source: Jobs, base: Job, folder: Path, measure: Callable[[dict[int, Job]], None]) -> None:
        self._source = source
        self._base = base
        self._folder = folder
        self._measure = measure
        self._figures: list[tuple[float, Job]] = []
        self.failed = False

    def _trials(self, batch: Sequence[Sequence[str]], first: int) -> list[float | None]:
        jobs = {}
        for number, words in enumerate(batch, first):
            try:
                job = self._source.trial(list(words))
                announce(number, job)
                vet([self._base, job], here=not self._source.remote)
            except ConfigError as error:
                refuse_trial(number, error)
            else:
                jobs[number] = job
        if jobs:
            self._measure(jobs)
        figures = []
        for number in range(first, first + len(batch)):
            path = self._folder / str(number)
            figure = (
                objective_of(open_run(path), str(self._base.config.objective)) if (path / RUN_FILE).exists() else None
            )
            figures.append(figure)
            if figure is not None:
                self._figures.append((figure, jobs[number]))
        self.failed |= None in figures
        if self.failed and self._base.config.fail_fast:
            raise _Stop
        return figures

    def run(self) -> None:
        try:
            drive_sweeper(self._source, self._folder, self._source.search_space(), self._trials)
        except _Stop:
            pass
        except KernrigError:
            raise
        except Exception as error:
            if not self.failed or self._figures:  # else it only complains that no trial succeeded
                raise ConfigError(f"the sweeper failed: {error}") from None
        if self._figures:
            maximise = "maximize" in str(self._source.hydra.hydra.sweeper.get("direction"))
            figure, job = (max if maximise else min)(self._figures, key=lambda pair: pair[0])
            values = " ".join(f"{name}={value}" for name, value in job.swept.items())
            notice(f"Best trial: {values}, with {self._base.config.objective} {format_figure(figure)}")


def refuse_trial(number: int, error: ConfigError) -> None:
    notice(f"job {number} is invalid, and counts as a failed trial: {error}")


def tune(source: Jobs, command: list[str]) -> Finished:
    base = source.trial(None)
    vet([base], here=not source.remote)
    if base.config.objective is None:
        raise ConfigError("an optimising sweeper needs a figure from each job. Name one, such as objective=time_us")
    if source.remote:
        with submitting(source, base, command) as (folder, publisher, progress, submitter):

            def submit(jobs: dict[int, Job]) -> None:
                for number, job in jobs.items():
                    create_pending(folder, number, job, command)
                submitter.run(jobs)

            search = _Search(source, base, folder, submit)
            with interruptible(folder, progress):
                search.run()
            return end(folder, publisher, search.failed)

    def work(fleet: Fleet) -> Finished:
        with publishing(base) as publisher:
            plan_jobs(fleet, [base])
            session = Session(fleet, publisher, Progress())
            with claim_folder(base, command, sweep=True) as folder:

                def measure(jobs: dict[int, Job]) -> None:
                    for number, job in jobs.items():
                        try:
                            (cases,) = plan_jobs(fleet, [job])
                        except ConfigError as error:
                            refuse_trial(number, error)
                            continue
                        session.progress.expect(len(cases) * job.config.rounds)
                        measure_job(session, job, create_run(folder, number, job, command, fleet), cases)

                mark_latest(folder)
                search = _Search(source, base, folder, measure)
                with interruptible(folder, session.progress):
                    search.run()
                return end(folder, publisher, search.failed)

    return with_fleet([base.config], work)
