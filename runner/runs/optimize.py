"""A sweep whose next jobs depend on the last ones' results, such as Optuna's."""

import statistics
from collections.abc import Sequence
from functools import partial

from runner.config.job import Job
from runner.config.plugins import drive_sweeper
from runner.config.stored import as_yaml
from runner.config.sweep import Jobs
from runner.errors import ConfigError, KernrigError, suggest
from runner.metrics import RATES
from runner.results.folder import Run, open_run
from runner.results.series import gather_points
from runner.runs.command import JobsCommand, PendingRun, Venue, describe_job, vet
from runner.runs.session import Session
from runner.units import format_figure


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


class TuneCommand(JobsCommand):
    """`base` is a trial with the first value of everything, by which the rest of the config is validated."""

    sends_jobs = "a sweeper's trials"

    def __init__(self, source: Jobs, base: Job, words: Sequence[str], venue: Venue) -> None:
        super().__init__(source, [base], words, venue.is_here)
        if base.config.objective is None:
            raise ConfigError("an optimising sweeper needs a figure from each job. Name one, such as objective=time_us")
        self._source, self._base, self._venue = source, base, venue
        self._metric, self._maximises = base.config.objective, _maximises(source)
        self._figures: list[tuple[float, Job]] = []
        self._cases: int | None = None  # how many each trial has

    def plan(self, session: Session) -> None:
        if not self._maximises and self._metric in RATES:
            advice = "Try hydra.sweeper.direction=maximize"
            session.listener.notice(f"warning: the search is for the lowest {self._metric}. {advice}")
        self._venue.plan(session, [self._base])

    def _create(self, session: Session, number: int, words: Sequence[str]) -> PendingRun | None:
        try:
            job = self._source.trial(list(words))
            session.listener.notice(describe_job(number, job))
            vet([self._base, job], self._venue.is_here)
            (cases,) = self._venue.plan(session, [job])
        except ConfigError as error:
            session.listener.notice(f"job {number} is invalid, and counts as a failed trial: {error}")
            return None
        return PendingRun(number, job, cases, session.create_run_of(number, job))

    def _objective(self, session: Session, run: PendingRun) -> float | None:
        failed = f"job {run.number} counts as a failed trial"
        if not (figures := figures_of(open_run(run.writer.path), self._metric)):
            session.listener.notice(f"{failed}, since not all its cases were measured")
            return None
        self._cases = self._cases or len(figures)
        if len(figures) != self._cases:
            session.listener.notice(f"{failed}: it has {len(figures)} cases, and others have {self._cases}")
            return None
        self._figures.append((statistics.fmean(figures), run.job))
        return self._figures[-1][0]

    def _trials(self, session: Session, batch: Sequence[Sequence[str]], first: int) -> list[float | None]:
        runs: list[PendingRun | None] = []
        for number, words in enumerate(batch, first):
            runs.append(run := self._create(session, number, words))
            if run and self._venue.is_here:
                self._venue.measure(session, [run])
        if not self._venue.is_here and any(runs):  # a queue gets the whole batch at once
            self._venue.measure(session, [run for run in runs if run])
        figures = [self._objective(session, run) if run else None for run in runs]
        self.failed |= None in figures
        if self.failed and self._base.config.fail_fast:
            raise _Stop
        return figures

    def measure(self, session: Session) -> None:
        try:
            drive_sweeper(self._source, session.folder, self._source.search_space(), partial(self._trials, session))
        except _Stop:
            pass
        except KernrigError:
            raise
        except Exception as error:
            if not self.failed and not self._figures:
                raise ConfigError(f"the sweeper failed: {error}") from None
            self.failed = True
            session.listener.notice(f"the sweeper gave up: {error}" if self._figures else "no trial gave a figure")
        if self._figures:
            figure, job = (max if self._maximises else min)(self._figures, key=lambda pair: pair[0])
            if not (best := session.folder / "optimization_results.yaml").exists():
                # Optuna's sweeper raises before it writes this, if the last trial of a grid fails.
                best.write_text(as_yaml({"name": "optuna", "best_params": job.swept, "best_value": figure}))
            values = " ".join(f"{name}={value}" for name, value in job.swept.items())
            session.listener.notice(f"Best trial: {values}, with {self._metric} {format_figure(figure)}")
