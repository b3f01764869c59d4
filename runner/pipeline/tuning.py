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
from runner.pipeline.submitting import create_pending, kept_if_begun, submitting
from runner.pipeline.survey import plan_jobs, with_fleet
from runner.report.progress import Progress, notice
from runner.results.folder import RUN_FILE, Run, open_run
from runner.results.series import gather_points
from runner.results.writer import mark_latest
from runner.units import format_figure

_RATES = ("_gb_s", "_per_s", "tflops", "bandwidth_pct")


class _Stop(Exception):
    """fail_fast, on its way through the sweeper."""


def figures_of(run: Run, metric: str) -> list[float]:
    """The metric of each of a job's cases. Empty if any failed or was skipped, so that doing less cannot win."""
    points = gather_points(run.results)
    if run.info.status != "finished" or any(point.result.status != "ok" for point in points):
        return []
    if lacking := [point.metrics for point in points if metric not in point.metrics]:
        raise ConfigError(f"objective: the cases have no metric '{metric}'. {suggest(metric, lacking[0])}")
    return [point.metrics[metric] for point in points]


def _maximises(source: Jobs) -> bool:
    direction = str(source.hydra.hydra.sweeper.get("direction"))
    if direction.startswith("["):
        raise ConfigError("`objective` is one metric, so hydra.sweeper.direction is either minimize or maximize")
    return "maximize" in direction


class _Search:
    def __init__(self, source: Jobs, base: Job, folder: Path, measure: Callable[[dict[int, Job]], None]) -> None:
        self._source = source
        self._base = base
        self._folder = folder
        self._measure = measure
        self._figures: list[tuple[float, Job]] = []
        self._cases: int | None = None  # how many each trial has
        self.failed = False

    def _objective(self, number: int) -> float | None:
        path = self._folder / str(number)
        if not (path / RUN_FILE).exists():
            return None
        if not (figures := figures_of(open_run(path), str(self._base.config.objective))):
            notice(f"job {number} counts as a failed trial, since not all its cases were measured")
            return None
        self._cases = self._cases or len(figures)
        if len(figures) != self._cases:
            notice(f"job {number} counts as a failed trial: it has {len(figures)} cases, and others have {self._cases}")
            return None
        return statistics.fmean(figures)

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
        figures = [self._objective(number) for number in range(first, first + len(batch))]
        self._figures += [(figure, jobs[number]) for number, figure in enumerate(figures, first) if figure is not None]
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
            if not self.failed and not self._figures:
                raise ConfigError(f"the sweeper failed: {error}") from None
            self.failed = True
            notice(f"the sweeper gave up: {error}" if self._figures else "no trial gave a figure")
        if self._figures:
            figure, job = (max if _maximises(self._source) else min)(self._figures, key=lambda pair: pair[0])
            values = " ".join(f"{name}={value}" for name, value in job.swept.items())
            notice(f"Best trial: {values}, with {self._base.config.objective} {format_figure(figure)}")


def refuse_trial(number: int, error: ConfigError) -> None:
    notice(f"job {number} is invalid, and counts as a failed trial: {error}")


def tune(source: Jobs, command: list[str]) -> Finished:
    base = source.trial(None)
    vet([base], here=not source.remote)
    if base.config.objective is None:
        raise ConfigError("an optimising sweeper needs a figure from each job. Name one, such as objective=time_us")
    if not _maximises(source) and base.config.objective.endswith(_RATES):
        notice(f"warning: the search is for the lowest {base.config.objective}. Try hydra.sweeper.direction=maximize")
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
            with claim_folder(base, command, sweep=True) as folder, kept_if_begun(folder):

                def measure(jobs: dict[int, Job]) -> None:
                    for number, job in jobs.items():
                        try:
                            (cases,) = plan_jobs(fleet, [job])
                        except ConfigError as error:
                            refuse_trial(number, error)
                            continue
                        mark_latest(folder)
                        session.progress.expect(len(cases) * job.config.rounds)
                        measure_job(session, job, create_run(folder, number, job, command, fleet), cases)

                search = _Search(source, base, folder, measure)
                with interruptible(folder, session.progress):
                    search.run()
                return end(folder, publisher, search.failed)

    return with_fleet([base.config], work)
