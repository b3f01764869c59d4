"""Finishing stored runs: the cases that have no result yet, from the config that was frozen with them."""

import contextlib
import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.config.profiling import apply_profile_mode
from runner.config.resolve import Job
from runner.config.schema import Mlflow
from runner.config.stored import load_config
from runner.errors import ConfigError
from runner.execute.fleet import Fleet
from runner.execute.profilers import require_tool
from runner.pipeline.ending import Finished, end, interruptible
from runner.pipeline.measuring import Attempt, Measuring, Session, attempts_for
from runner.pipeline.publish import Publisher
from runner.pipeline.survey import describe_environment, plan_jobs, with_fleet
from runner.plan.case import Case
from runner.plan.sources import changed_sources
from runner.report.progress import Progress, notice
from runner.results.folder import Run, open_runs, open_sweep, output_dir_of
from runner.results.writer import RunWriter, hold, in_use
from runner.tracking.address import settings_of


def stored_job(run: Run, secrets: Mapping[str, Any]) -> Job:
    if changed := changed_sources(run.info.sources):
        raise ConfigError(
            f"{', '.join(changed)} changed since {run.id} began, so its results would not belong together"
        )
    stored = load_config(copy.deepcopy(run.info.config), secrets)
    config, _ = apply_profile_mode(stored)
    if config.profile != stored.profile:
        raise ConfigError(f"{run.id} was not begun under this profiler, so it cannot be finished under it")
    require_tool(config.profile)
    return Job(config, run.info.swept)


def remaining(run: Run, cases: Sequence[Case], rounds: int, retry: bool) -> list[Attempt]:
    """A new allocation has other hosts, so the host counts only for a case that runs on several."""
    hosts = Counter((case.name, case.device) for case in cases)

    def key(name: str, host: str, device: str) -> tuple[str, str, str]:
        return (name, device, host if hosts[name, device] > 1 else "")

    done = {(*key(*result.key[:3]), result.round): result for result in run.results}
    planned = {key(case.name, case.host, case.device) for case in cases}
    for place, result in done.items():
        if place[:3] not in planned and result.status != "skipped":
            raise ConfigError(f"{result.case} ran on {result.host} {result.device}, where it would not run now")
    attempts = []
    for attempt in attempts_for(cases, rounds):
        earlier = done.get((*key(attempt.case.name, attempt.case.host, attempt.case.device), attempt.round))
        if earlier is None or (retry and (earlier.failed or earlier.given_up)):
            attempts.append(attempt._replace(earlier=earlier))
    # Retries last, or three that fail again would once more keep the cases that were given up from their turn.
    return sorted(attempts, key=lambda attempt: bool(attempt.earlier and attempt.earlier.failed))


def _hardware(environment: Mapping[str, Any]) -> tuple[object, ...]:
    gpus = {device.get("name") for device in environment.get("devices", ()) if device.get("device") != "cpu"}
    return (f"torch {environment.get('versions', {}).get('torch')}", *sorted(map(str, gpus)))


def prepare_runs(
    session: Session, runs: Sequence[Run], jobs: Sequence[Job], retry: bool
) -> list[tuple[Measuring, list[Attempt]]]:
    """What each run has left to do. Nothing is written until all of them are known to fit this machine."""
    plans = plan_jobs(session.fleet, jobs)
    environments = [describe_environment(session.fleet.machines, job) for job in jobs]
    left = [remaining(run, cases, job.config.rounds, retry) for run, job, cases in zip(runs, jobs, plans, strict=True)]
    for run, now, attempts in zip(runs, environments, left, strict=True):
        before = run.info.environment
        if attempts and run.results and _hardware(before) != _hardware(now):
            raise ConfigError(f"{run.id} began with {_hardware(before)}, but here there is {_hardware(now)}")
        if attempts and run.results and before.get("variables") != now["variables"]:
            changed = {name for name, _ in before.get("variables", {}).items() ^ now["variables"].items()}
            if changed := {name for name in changed if not name.startswith("SLURM_")}:
                notice(f"warning: {', '.join(sorted(changed))} had another value when {run.id} began")
    work = []
    for run, job, cases, now, attempts in zip(runs, jobs, plans, environments, left, strict=True):
        writer = RunWriter.reopen(run)
        if not run.results:
            writer.update(
                environment={**now, **{key: value for key, value in run.info.environment.items() if "git" in key}}
            )
        session.progress.expect(len(attempts))
        work.append((Measuring(session, job.config, writer, cases), attempts))
    return work


def resume(folder: Path, retry: bool, given: Mlflow, secrets: Mapping[str, Any]) -> Finished:
    sweep = open_sweep(folder) or open_sweep(folder.parent)
    if sweep and sweep.paired:
        raise ConfigError("the sides of `ab` must be measured in one sitting. Run it again")
    with contextlib.ExitStack() as held:
        held.enter_context(hold(folder))
        if sweep and not open_sweep(folder):  # one job of a sweep
            held.enter_context(hold(folder.parent))
        runs = open_runs(folder)
        for run in runs:
            if run.path != folder and in_use(run.path):  # a job that a launcher left running
                raise ConfigError(f"{run.path} is in use by a job that is still going")
        if not runs:
            raise ConfigError(f"{folder} holds no jobs")
        jobs = [stored_job(run, secrets) for run in runs]
        enabled = given.enabled if "enabled" in given.model_fields_set else jobs[0].config.mlflow.enabled
        settings = settings_of(runs[0], given) if enabled else Mlflow(enabled=False)

        def work(fleet: Fleet) -> Finished:
            with contextlib.closing(Publisher(settings, output_dir_of(folder))) as publisher:
                publisher.start()
                session = Session(fleet, publisher, Progress())
                left = prepare_runs(session, runs, jobs, retry)
                with interruptible(folder, session.progress):
                    for measuring, attempts in left:
                        measuring.run(attempts)
                        if measuring.stopped:
                            break
                    for run in open_runs(folder):
                        publisher.complete(run)
                return end(folder, publisher)

        return with_fleet([job.config for job in jobs], work)
