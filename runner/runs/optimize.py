"""A sweep whose next jobs depend on the last ones' results, such as Optuna's."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from runner.config.job import Job
from runner.config.plugins import drive_sweeper
from runner.config.stored import as_yaml
from runner.config.sweep import Jobs
from runner.errors import ConfigError, KernrigError, suggest
from runner.metrics import RATES
from runner.plan.case import Case
from runner.results.credit import has_credit, why_no_credit
from runner.results.folder import Run, open_run
from runner.results.series import gather_points
from runner.results.writer import RunWriter, note_failure
from runner.runs.finished import Finished, Listener
from runner.runs.hosts import serve_unless_first
from runner.runs.preflight import check_jobs, check_memory_gate, describe_job, plan_jobs
from runner.runs.scheduler import Scheduler, attempts_for
from runner.runs.session import Session
from runner.runs.submit import Submission, check_launcher, show_notices
from runner.units import format_figure


class _Stop(Exception):
    """Raised through the sweeper when fail_fast ends the search."""


class _Trial(NamedTuple):
    job: Job
    cases: list[Case]
    writer: RunWriter


def optimize(sweep: Jobs, command_line: Sequence[str], listener: Listener) -> Finished:
    """Run the trials that a sweeper chooses, here or through a launcher, and publish them as one sweep."""
    base = sweep.trial(None)  # by which the rest of the config is validated
    if sweep.remote:
        check_launcher(sweep)
    check_jobs([base], needs_tools=not sweep.remote)
    check_memory_gate([base], listener)
    if (metric := base.config.objective) is None:
        raise ConfigError("an optimising sweeper needs a figure from each job. Name one, such as objective=time_us")
    maximises = _maximises(sweep)
    if served := serve_unless_first([base.config], sends_jobs="a sweeper's trials"):
        return served

    with (
        Session.for_jobs([base], command_line, listener, sweep.remote) as session,
        session.run_callbacks(sweep.hooks, base),
    ):
        if metric in RATES and not maximises:
            listener.notice(f"warning: the search is for the lowest {metric}. Try hydra.sweeper.direction=maximize")
        _plan_trial(session, sweep, base)
        session.create_folder([], is_sweep=sweep.multirun)
        search = _Search(session, sweep, base, metric)
        with session.measuring():
            search.run()
        if search.failed:
            note_failure(session.folder, "Failed: not every trial of the sweeper gave a figure.")
        return session.publish()


def _plan_trial(session: Session, sweep: Jobs, job: Job) -> list[Case]:
    """Plan a trial's cases. One that a launcher runs plans them itself, on its own machine."""
    if sweep.remote:
        show_notices([job], session.listener)
        return []
    return plan_jobs(session.fleet, [job], session.listener)[0]


def figures_of(run: Run, metric: str) -> list[float]:
    """The metric of each of a job's cases.

    Empty if any failed, was skipped or has a time that earns nothing, so that doing less cannot win.
    """
    points = gather_points(run.results)
    if run.info.status != "finished" or any(point.result.status != "ok" for point in points):
        return []
    if not has_credit(run.results):
        return []
    if lacking := [point.metrics for point in points if metric not in point.metrics]:
        raise ConfigError(f"objective: the cases have no metric '{metric}'. {suggest(metric, lacking[0])}")
    return [point.metrics[metric] for point in points]


def _maximises(sweep: Jobs) -> bool:
    direction = str(sweep.hydra.hydra.sweeper.get("direction"))
    if direction.startswith("["):
        raise ConfigError("`objective` is one metric, so hydra.sweeper.direction is either minimize or maximize")
    return "maximize" in direction


class _Search:
    """The trials of one sweeper. `base` is a trial with the first value of everything."""

    def __init__(self, session: Session, sweep: Jobs, base: Job, metric: str) -> None:
        self.failed = False
        self._session = session
        self._listener = session.listener
        self._sweep = sweep
        self._base = base
        self._metric = metric
        self._figures: list[tuple[float, Job]] = []
        self._case_count: int | None = None  # of each trial

    def run(self) -> None:
        """Let the sweeper ask for trials until it is content, and tell the user the best."""
        try:
            drive_sweeper(self._sweep, self._session.folder, self._sweep.search_space(), self._run_trials)
        except _Stop:
            pass
        except KernrigError:
            raise
        except Exception as error:
            if not self.failed and not self._figures:
                raise ConfigError(f"the sweeper failed: {error}") from None
            self.failed = True
            self._listener.notice(f"the sweeper gave up: {error}" if self._figures else "no trial gave a figure")
        if self._figures:
            self._announce_best()

    def _run_trials(self, batch: Sequence[Sequence[str]], first: int) -> list[float | None]:
        """Measure a batch of trials, given by their overrides, and return their figures. A failed one has None."""
        trials = {}
        for number, overrides in enumerate(batch, first):
            if trial := self._create_trial(number, overrides):
                trials[number] = trial
                if not self._sweep.remote:
                    self._measure(trial)
        if self._sweep.remote and trials:  # a queue gets the whole batch at once
            Submission(self._sweep, self._session).run({number: trial.job for number, trial in trials.items()})
        figures = []
        for number in range(first, first + len(batch)):
            figures.append(self._objective(number, trials[number]) if number in trials else None)
        self.failed |= None in figures
        if self.failed and self._base.config.fail_fast:
            raise _Stop
        return figures

    def _create_trial(self, number: int, overrides: Sequence[str]) -> _Trial | None:
        try:
            job = self._sweep.trial(list(overrides))
            self._listener.notice(describe_job(number, job))
            check_jobs([self._base, job], needs_tools=not self._sweep.remote)
            cases = _plan_trial(self._session, self._sweep, job)
        except ConfigError as error:
            self._listener.notice(f"job {number} is invalid, and counts as a failed trial: {error}")
            return None
        return _Trial(job, cases, self._session.create_run(number, job))

    def _measure(self, trial: _Trial) -> None:
        attempts = attempts_for(trial.cases, trial.job.config.rounds)
        self._listener.expect(len(attempts))
        with self._session.job_callbacks(trial.job, trial.writer):
            Scheduler(self._session, trial.job, trial.writer, trial.cases).run(attempts)

    def _objective(self, number: int, trial: _Trial) -> float | None:
        """The mean of the metric over a trial's cases, or None if that could not be compared with the others'."""
        failed = f"job {number} counts as a failed trial"
        run = open_run(trial.writer.path)
        if not (figures := figures_of(run, self._metric)):
            why = why_no_credit(run.results)
            self._listener.notice(f"{failed}, since {f'it {why}' if why else 'not all its cases were measured'}")
            return None
        self._case_count = self._case_count or len(figures)
        if len(figures) != self._case_count:
            self._listener.notice(f"{failed}: it has {len(figures)} cases, and others have {self._case_count}")
            return None
        mean = statistics.fmean(figures)
        self._figures.append((mean, trial.job))
        return mean

    def _announce_best(self) -> None:
        best_of = max if _maximises(self._sweep) else min
        figure, job = best_of(self._figures, key=lambda pair: pair[0])
        path = self._session.folder / "optimization_results.yaml"
        if not path.exists():  # Optuna's sweeper raises before it writes this, if the last trial of a grid fails
            path.write_text(as_yaml({"name": "optuna", "best_params": job.swept, "best_value": figure}))
        values = " ".join(f"{name}={value}" for name, value in job.swept.items())
        self._listener.notice(f"Best trial: {values}, with {self._metric} {format_figure(figure)}")
