"""Finishing stored runs: the cases that have no result yet, from the config that was frozen with them."""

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
from runner.results.writer import RunWriter, in_use
from runner.runs.finished import Listener, shown
from runner.runs.functions import FUNCTIONS_FOLDER, functions_of
from runner.runs.preflight import describe_environment, plan_jobs
from runner.runs.scheduler import Attempt, Measuring, attempts_for
from runner.runs.session import Command, Session


def _moved_functions(run: Run) -> dict[str, str]:
    """Those of `runner.bench` lie in the outputs folder, wherever that is now."""
    folder = output_dir_of(run.path) / FUNCTIONS_FOLDER
    places = {str(path): folder / path.parent.name / path.name for path in functions_of(run)}
    return {path: str(now) for path, now in places.items() if now.exists()}


def _refuse_several_values(runs: Sequence[Run]) -> None:
    """A secret is given again by its name, which would put one value where there were several."""
    for name in {name for run in runs for name in (*run.info.secrets, *run.info.swept)}:
        if any(len(run.info.secrets.get(name, ())) > 1 for run in runs):
            raise ConfigError(f"env.{name} is a secret with several values in one job, so start the run anew")
        numbers = {number for run in runs for number in run.info.secrets.get(name, ())}
        if len(numbers) > 1 or sum(REDACTED in str(run.info.swept.get(name)) for run in runs) > 1:
            cure = f"kernrig resume {shown(runs[0].path)} env.{name}=..."
            raise ConfigError(f"{name} is a secret that differs between the jobs, so resume each by itself: {cure}")


def stored_job(run: Run, secrets: Mapping[str, Any]) -> Job:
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


def remaining(run: Run, cases: Sequence[Case], rounds: int, retry: bool) -> list[Attempt]:
    """A new allocation has other hosts, so the host counts only for a case that runs on several."""
    hosts = Counter((case.name, case.device) for case in cases)

    def key(name: str, host: str, device: str) -> tuple[str, str, str]:
        return (name, device, host if hosts[name, device] > 1 else "")

    done = {(*key(*result.key[:3]), result.round): result for result in run.results}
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
    before = run.info.environment
    if _hardware(before) != _hardware(now):
        raise ConfigError(f"{run.id} began with {_hardware(before)}, but here there is {_hardware(now)}")
    differing = before.get("variables", {}).items() ^ now["variables"].items()
    if changed := {name for name, _ in differing if not name.startswith("SLURM_")}:
        listener.notice(f"warning: {', '.join(sorted(changed))} had another value when {run.id} began")


class ResumeCommand(Command):
    """`folders` begins with the one to finish. A job that a launcher starts is such a run, with nothing in it yet."""

    def __init__(self, folders: Sequence[Path], jobs: Sequence[Job], mlflow: Mlflow, retry: bool) -> None:
        self.stored, self.mlflow, self.output_dir = folders, mlflow, output_dir_of(folders[0])
        self.configs = [job.config for job in jobs]
        self._jobs, self._retry = jobs, retry
        self._left: list[tuple[Measuring, list[Attempt]]] = []

    def plan(self, session: Session) -> None:
        """Nothing is written until all the runs are known to fit this machine."""
        runs = open_runs(self.stored[0])  # now that the folder is held
        for run in runs:
            if run.path != self.stored[0] and in_use(run.path):  # a job that a launcher left running
                raise ConfigError(f"{run.path} is in use by a job that is still going")
        if len(runs) != len(self._jobs):
            raise ConfigError(f"{self.stored[0]} has changed meanwhile. Try again")
        checked = []
        for run, job, cases in zip(
            runs, self._jobs, plan_jobs(session.fleet, self._jobs, session.listener), strict=True
        ):
            now = describe_environment(session.fleet, job)
            attempts = remaining(run, cases, job.config.rounds, self._retry)
            if attempts and run.results:
                _compare_machines(run, now, session.listener)
            checked.append((run, job, cases, now, attempts))
        for run, job, cases, now, attempts in checked:
            writer = RunWriter.reopen(run)
            if not run.results:
                commit = {key: value for key, value in run.info.environment.items() if key.startswith("git_")}
                writer.update(environment={**now, **commit})
            session.listener.expect(len(attempts))
            self._left.append((Measuring(session, job.config, writer, cases), attempts))

    def measure(self, session: Session) -> None:
        for measuring, attempts in self._left:
            measuring.run(attempts)
            if measuring.stopped:
                break
        for run in open_runs(session.folder):
            session.publisher.complete(run)


def resume_command(folder: Path, retry: bool, given: Mlflow, secrets: Mapping[str, Any]) -> ResumeCommand:
    sweep = open_sweep(folder) or open_sweep(folder.parent)
    if sweep and sweep.paired:
        raise ConfigError("the sides of `ab` must be measured in one sitting. Run it again")
    if not (runs := open_runs(folder)):
        raise ConfigError(f"{folder} holds no jobs")
    _refuse_several_values(runs)
    jobs = [stored_job(run, secrets) for run in runs]
    enabled = given.enabled if "enabled" in given.model_fields_set else jobs[0].config.mlflow.enabled
    settings = settings_of(runs[0], given) if enabled else Mlflow(enabled=False)
    is_one_job = sweep is not None and not open_sweep(folder)
    return ResumeCommand([folder, folder.parent] if is_one_job else [folder], jobs, settings, retry)
