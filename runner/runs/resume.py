"""The `resume` command: measure the cases that a stored run lacks, from the config that was frozen with it."""

import contextlib
import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.config.fields import PICKLE_SUFFIX
from runner.config.job import Job
from runner.config.profile_mode import apply_profile_mode
from runner.config.schema import Mlflow
from runner.config.stored import load_config
from runner.errors import ConfigError
from runner.launch.multinode.handshake import move_paths
from runner.launch.profilers import require_tool
from runner.mlflow.address import settings_of
from runner.plan.case import Case
from runner.plan.sources import changed_sources
from runner.redaction import REDACTED
from runner.results.folder import Run, open_runs, open_sweep, output_dir_of
from runner.results.records import Environment
from runner.results.writer import RunWriter, in_use, note_failure
from runner.runs.finished import Finished, Listener, shown
from runner.runs.functions import FUNCTIONS_FOLDER, functions_of, using_functions
from runner.runs.hosts import serve_unless_first
from runner.runs.leaders import measure_leaders
from runner.runs.preflight import describe_environment, plan_jobs
from runner.runs.scheduler import Attempt, Scheduler, attempts_for
from runner.runs.session import Session


def resume(folder: Path, retry: bool, given: Mlflow, secrets: Mapping[str, Any], listener: Listener) -> Finished:
    """Measure what a stored run or sweep lacks; with `retry`, its failures too.

    The keys that `given` has set replace the run's own MLflow settings.
    """
    sweep = open_sweep(folder) or open_sweep(folder.parent)
    if sweep and sweep.paired:
        raise ConfigError("the sides of `ab` must be measured in one sitting. Run it again")
    if not (runs := open_runs(folder)):
        raise ConfigError(f"{folder} holds no jobs")
    if any("git_checkout_of" in run.info.environment for run in runs):
        raise ConfigError("a run of git:REV cannot be resumed, since its checkout is gone. Measure that revision again")
    _refuse_several_values(runs)
    jobs = [stored_job(run, secrets) for run in runs]
    enabled = given.enabled if "enabled" in given.model_fields_set else jobs[0].config.mlflow.enabled
    mlflow = settings_of(runs[0], given) if enabled else Mlflow(enabled=False)
    is_job_of_sweep = sweep is not None and not open_sweep(folder)
    with using_functions(output_dir_of(folder)) if any(map(functions_of, runs)) else contextlib.nullcontext():
        return finish_runs(folder, jobs, mlflow, listener, retry, sweep=folder.parent if is_job_of_sweep else None)


def finish_runs(
    folder: Path,
    jobs: Sequence[Job],
    mlflow: Mlflow,
    listener: Listener,
    retry: bool = False,
    sweep: Path | None = None,
) -> Finished:
    """Plan, measure and publish the runs of a folder. A job that a launcher starts is one, with nothing in it yet."""
    configs = [job.config for job in jobs]
    if served := serve_unless_first(configs):
        return served
    with Session(listener, mlflow, output_dir_of(folder), configs) as session:
        session.reopen_folder(folder, sweep)
        work = _plan_remaining(session, jobs, retry)
        note_failure(folder, None)  # from here on, the jobs alone decide
        with session.measuring():
            for scheduler, attempts in work:
                scheduler.run(attempts, then=measure_leaders)
                if scheduler.stopped:
                    break
        return session.publish()


def _moved_functions(run: Run) -> dict[str, str]:
    """Map the stored path of each function of `runner.bench` to its place in the outputs folder as that lies now."""
    folder = output_dir_of(run.path) / FUNCTIONS_FOLDER
    places = {str(path): folder / path.parent.name / path.name for path in functions_of(run)}
    return {path: str(now) for path, now in places.items() if now.exists()}


def _refuse_several_values(runs: Sequence[Run]) -> None:
    """Refuse runs in which a secret had several values. It is given again by its name, so only one could be."""
    for name in {name for run in runs for name in (*run.info.secrets, *run.info.swept)}:
        if any(len(run.info.secrets.get(name, ())) > 1 for run in runs):
            raise ConfigError(f"env.{name} is a secret with several values in one job, so start the run anew")
        numbers = {number for run in runs for number in run.info.secrets.get(name, ())}
        if len(numbers) > 1 or sum(REDACTED in str(run.info.swept.get(name)) for run in runs) > 1:
            cure = f"kernrig resume {shown(runs[0].path)} env.{name}=..."
            raise ConfigError(f"{name} is a secret that differs between the jobs, so resume each by itself: {cure}")


def stored_job(run: Run, secrets: Mapping[str, Any]) -> Job:
    """Load the job of a stored run, with its secrets put back. Its code must be as it was."""
    moved = _moved_functions(run)
    sources = {moved.get(path, path): digest for path, digest in run.info.sources.items()}
    # A module may have been loaded on another host, or from a folder that has been cleared since.
    loaded = {path: digest for path, digest in run.info.loaded.items() if Path(path).exists()}
    if changed := changed_sources({**loaded, **sources}):
        if any(path.endswith(PICKLE_SUFFIX) and not Path(path).exists() for path in changed):
            raise ConfigError(f"{run.id} has ended, so its functions were not kept. Call runner.bench again")
        raise ConfigError(
            f"{', '.join(changed)} changed since {run.id} began, so its results would not belong together"
        )
    data = copy.deepcopy(run.info.config)
    if moved:
        move_paths(data, moved)
    stored = load_config(data, secrets)
    config, _ = apply_profile_mode(stored)
    if config.profile != stored.profile:
        raise ConfigError(f"{run.id} was not begun under this profiler, so it cannot be finished under it")
    require_tool(config.profile)
    return Job(config, run.info.swept)


def _remaining(run: Run, cases: Sequence[Case], rounds: int, retry: bool) -> list[Attempt]:
    """List the attempts that a run still lacks.

    A new allocation has other hosts, so the host counts only for a case that runs on several.
    """
    hosts = Counter((case.name, case.device) for case in cases)

    def key(name: str, host: str, device: str) -> tuple[str, str, str]:
        return (name, device, host if hosts[name, device] > 1 else "")

    done = {(*key(*result.case_key), result.round): result for result in run.results}
    planned = {key(case.name, case.host, case.device) for case in cases}
    for place, result in done.items():
        if place[:3] not in planned and result.status != "skipped" and "retest" not in result.method:
            raise ConfigError(f"{result.case} ran on {result.host} {result.device}, where it would not run now")
    attempts = []
    for attempt in attempts_for(cases, rounds):
        earlier = done.get((*key(attempt.case.name, attempt.case.host, attempt.case.device), attempt.round))
        if earlier is None or earlier in run.provisional or (retry and (earlier.failed or earlier.given_up)):
            attempts.append(attempt._replace(earlier=earlier))
    # Retries last, or three that fail again would once more keep the cases that were given up from their turn.
    return sorted(attempts, key=lambda attempt: bool(attempt.earlier and attempt.earlier.failed))


def _hardware(environment: Environment) -> tuple[object, ...]:
    gpus = {device.get("name") for device in environment.get("devices", ()) if device.get("device") != "cpu"}
    return (f"torch {environment.get('versions', {}).get('torch')}", *sorted(map(str, gpus)))


def _compare_machines(run: Run, now: Environment, listener: Listener) -> None:
    """Refuse other GPUs or another torch than the run began with, and warn of changed variables."""
    before = run.info.environment
    if _hardware(before) != _hardware(now):
        raise ConfigError(f"{run.id} began with {_hardware(before)}, but here there is {_hardware(now)}")
    differing = before.get("variables", {}).items() ^ now["variables"].items()
    if changed := {name for name, _ in differing if not name.startswith("SLURM_")}:
        listener.notice(f"warning: {', '.join(sorted(changed))} had another value when {run.id} began")


def _plan_remaining(session: Session, jobs: Sequence[Job], retry: bool) -> list[tuple[Scheduler, list[Attempt]]]:
    """Plan what each run of the folder lacks. Nothing is written until all are known to fit this machine."""
    runs = open_runs(session.folder)  # again, now that the folder is held
    for run in runs:
        if run.path != session.folder and in_use(run.path):  # a job that a launcher left running
            raise ConfigError(f"{run.path} is in use by a job that is still going")
    if len(runs) != len(jobs):
        raise ConfigError(f"{session.folder} has changed meanwhile. Try again")
    plans = plan_jobs(session.fleet, jobs, session.listener)
    checked = []
    for run, job, cases in zip(runs, jobs, plans, strict=True):
        now = describe_environment(session.fleet, job)
        attempts = _remaining(run, cases, job.config.rounds, retry)
        if attempts and run.results:
            _compare_machines(run, now, session.listener)
        checked.append((run, job, cases, now, attempts))

    work = []
    for run, job, cases, now, attempts in checked:
        writer = RunWriter.reopen(run)
        if not run.results:
            commit = {key: value for key, value in run.info.environment.items() if key.startswith("git_")}
            writer.update(environment={**now, **commit})
        changing = {attempt.case.bench for attempt in attempts}  # whose leaders may be others then
        writer.update(leaders=[leader for leader in run.info.leaders if leader.bench not in changing])
        session.listener.expect(len(attempts))
        work.append((Scheduler(session, job, writer, cases), attempts))
    return work
