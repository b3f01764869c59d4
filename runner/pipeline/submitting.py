"""Jobs that a Hydra launcher runs elsewhere. They write only their own folders; MLflow is written from here."""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from runner.config.jobs import Jobs
from runner.config.plugins import make_launcher
from runner.config.resolve import Job, variants_of
from runner.config.schema import Mlflow
from runner.errors import ConfigError, KernrigError, Terminated
from runner.execute.fleet import Fleet
from runner.execute.launchers import detect_launch
from runner.pipeline.ending import Finished, end, interruptible, shown
from runner.pipeline.measuring import Session
from runner.pipeline.publish import Publisher
from runner.pipeline.resuming import prepare_runs, stored_job
from runner.pipeline.running import claim_folder, create_run, publishing
from runner.pipeline.survey import with_fleet
from runner.redaction import REDACTED, redact_text, redact_variables
from runner.report.progress import Progress, notice
from runner.results.environment import git_state
from runner.results.folder import open_run, open_runs
from runner.results.writer import hold, mark_latest, write_atomically

# A launcher pickles its task into a file, but hands the environment on without storing it.
_SECRETS_VARIABLE = "KERNRIG_JOB_SECRETS"
_ERROR_FILE = "logs/job.log"
_POLL_S = 1.0
_EXIT_S = 5.0
_QUEUE_POLL_S = 30.0


@dataclass(frozen=True)
class _Task:
    """What runs in the launched job."""

    folder: Path
    variables: dict[str, str | None]

    def __call__(self, config: Any) -> int:
        for name, value in self.variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        secrets = json.loads(os.environ.pop(_SECRETS_VARIABLE, "{}")).get(str(config.job), {})
        path = self.folder / str(config.job)
        # submitit ignores SIGTERM. The workers get it too, so a cancelled job would store its cases as crashed.
        before = signal.signal(signal.SIGTERM, _terminate)
        try:
            return _run_stored(path, {**os.environ, **secrets}).exit_code
        except Terminated:
            raise SystemExit(143) from None  # with no result, since Slurm may yet requeue the job
        except Exception as error:
            text = " ".join(str(error).split()) if isinstance(error, KernrigError) else traceback.format_exc()
            write_atomically(path / _ERROR_FILE, redact_text(text))
            return 1
        finally:
            signal.signal(signal.SIGTERM, before)


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise Terminated


def _run_stored(path: Path, secrets: dict[str, Any]) -> Finished:
    job = stored_job(open_run(path), secrets)

    def work(fleet: Fleet) -> Finished:
        session = Session(fleet, Publisher(Mlflow(enabled=False), path), Progress())
        with hold(path):  # a job that Slurm requeues goes on where it was
            for measuring, attempts in prepare_runs(session, [open_run(path)], [job], retry=False):
                measuring.run(attempts)
        return Finished(path, 0)

    return with_fleet([job.config], work)


def _secrets_of(job: Job) -> dict[str, Any]:
    envs = [
        job.config.env,
        *(variant.env for bench in job.config.bench.values() for variant in variants_of(bench).values()),
    ]
    return {name: env[name] for env in envs for name, shown in redact_variables(env).items() if REDACTED in str(shown)}


class _Submitted(Exception):
    """Stops submitit's launcher before it waits: it would give up on all jobs at the first that Slurm kills."""


class Submitter:
    def __init__(self, source: Jobs, folder: Path, publisher: Publisher, progress: Progress) -> None:
        settings = source.hydra.hydra.launcher
        self._queued = "slurm" in settings._target_.lower()
        self._submitit = "submitit" in settings._target_
        # submitit's local executor hides every GPU unless it was asked for some.
        restore = not self._queued and not settings.get("gpus_per_node")
        variables = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS") if restore}
        self._launcher = make_launcher(source, folder, _Task(folder, variables))
        self._folder = folder
        self._publisher = publisher
        self._progress = progress
        self._shown: dict[int, int] = {}

    def _launch(self, numbers: Sequence[int]) -> list[Any]:
        """submitit's handles of the jobs; none from another launcher, which returns when they are over."""
        handles: list[Any] = []
        with contextlib.ExitStack() as patches:
            if self._submitit:
                import submitit

                submit = submitit.AutoExecutor.map_array

                def submit_only(*arguments: Any) -> None:
                    handles.extend(submit(*arguments))
                    raise _Submitted

                patches.enter_context(mock.patch.object(submitit.AutoExecutor, "map_array", submit_only))
                # Out of Ctrl-C's reach, which submitit's local controller answers with a traceback.
                apart = functools.partial(subprocess.Popen, start_new_session=True)
                patches.enter_context(mock.patch.object(subprocess, "Popen", apart))
            try:
                self._launcher.launch([[f"job={number}"] for number in numbers], initial_job_idx=numbers[0])
            except _Submitted:
                pass
            except Exception as error:
                raise ConfigError(f"the launcher failed: {_brief(error)}") from None
        return handles

    def _show(self, number: int) -> None:
        results = open_run(self._folder / str(number)).results
        fresh = results[self._shown.get(number, 0) :]
        self._shown[number] = len(results)
        self._progress.expect(len(fresh))
        for result in fresh:
            self._progress.end(result)

    def _conclude(self, number: int) -> bool:
        """Gives whether the job passed."""
        self._show(number)
        run = open_run(self._folder / str(number))
        if run.info.status not in ("finished", "failed"):
            error = run.file(_ERROR_FILE)
            cause = "it never began" if run.info.status == "pending" else "it was cancelled or killed"
            cause = error.read_text().strip().rpartition("\n")[2] if error else cause
            notice(f"job {number} did not finish: {cause}. See {shown(error or self._folder / '.submitit')}")
        self._publisher.complete(run)
        return run.info.status == "finished"

    def _wait(self, handles: dict[int, Any], fail_fast: bool) -> bool:
        """Gives whether all jobs passed. Those that are not waited for are cancelled."""
        began = asked_at = time.monotonic()
        passed = True
        try:
            while handles and (passed or not fail_fast):
                time.sleep(_POLL_S if self._queued else _POLL_S / 5)
                now, queue = time.monotonic(), None
                # Less often as the sweep goes on, to spare the cluster's controller.
                if self._queued and now - asked_at > min(max(2.0, (now - began) / 10), _QUEUE_POLL_S):
                    asked_at, queue = now, _still_queued([handle.job_id for handle in handles.values()])
                for number, handle in list(handles.items()):
                    self._show(number)
                    over = handle.paths.result_pickle.exists() if self._queued else handle.done()
                    if over or (queue is not None and handle.job_id not in queue):
                        del handles[number]
                        passed &= self._conclude(number)
        finally:
            for handle in handles.values():
                (_cancel if self._queued else _end_locally)(handle)
        return passed

    def run(self, jobs: dict[int, Job]) -> None:
        """Slurm gets all jobs at once. On one machine they take turns, or they would measure each other."""
        self._publisher.wait()
        fail_fast = any(job.config.fail_fast for job in jobs.values())
        for numbers in [list(jobs)] if self._queued else [[number] for number in jobs]:
            secrets = json.dumps({number: _secrets_of(jobs[number]) for number in numbers})
            with mock.patch.dict(os.environ, {_SECRETS_VARIABLE: secrets}):
                handles = self._launch(numbers)
            mark_latest(self._folder)
            if self._queued:
                notice(f"submitted to Slurm: {', '.join(handle.job_id for handle in handles)}")
            if handles:
                passed = self._wait(dict(zip(numbers, handles, strict=True)), fail_fast)
            else:
                passed = self._conclude(numbers[0])
            if fail_fast and not passed:
                break


def _brief(error: Exception) -> str:
    if "srun" in str(error) and "Could not detect" in str(error):
        return "there is no Slurm here. Submit from a login node, or use hydra/launcher=submitit_local"
    return str(error).strip()


def _still_queued(job_ids: Sequence[str]) -> set[str] | None:
    """Asked of the queue itself, since a cluster need not keep the accounts that submitit reads. None: no answer."""
    arrays = ",".join(dict.fromkeys(job_id.partition("_")[0] for job_id in job_ids))
    command = ["squeue", "--noheader", "--all", "--array", "--format=%i", f"--jobs={arrays}"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # filters
    try:
        answer = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return set(answer.stdout.split()) if answer.returncode == 0 or "Invalid job id" in answer.stderr else None


def _cancel(handle: Any) -> None:
    with contextlib.suppress(Exception):  # it may be over already
        handle.cancel(check=False)


def _end_locally(handle: Any) -> None:
    """A local job's id is that of its controller, which leads its process group."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(handle.job_id), number)
        deadline = time.monotonic() + _EXIT_S
        while not handle.done() and time.monotonic() < deadline:
            time.sleep(0.05)


def create_pending(folder: Path, number: int, job: Job, command: list[str]) -> None:
    create_run(folder, number, job, command, None).update(environment=git_state(job.home))


@contextlib.contextmanager
def kept_if_begun(folder: Path) -> Iterator[None]:
    """A launcher's or sweeper's settings are tried only once there is a folder. If they are refused, it goes again."""
    try:
        yield
    except ConfigError:
        if all(run.info.status == "pending" for run in open_runs(folder)):
            shutil.rmtree(folder, ignore_errors=True)
        raise


@contextlib.contextmanager
def submitting(source: Jobs, job: Job, command: list[str]) -> Iterator[tuple[Path, Publisher, Progress, Submitter]]:
    launcher = source.hydra.hydra.launcher
    if detect_launch(os.environ):
        raise ConfigError(
            "each launched process would submit the whole sweep. Drop hydra/launcher, or torchrun or srun"
        )
    if launcher._target_.endswith(".LocalLauncher") and (launcher.get("tasks_per_node") or 1) > 1:
        raise ConfigError("hydra.launcher.tasks_per_node must be 1 for submitit_local. Set world_size for more ranks")
    with publishing(job) as publisher, claim_folder(job, command, sweep=True) as folder, kept_if_begun(folder):
        progress = Progress()
        yield folder, publisher, progress, Submitter(source, folder, publisher, progress)


def run_elsewhere(source: Jobs, jobs: list[Job], command: list[str]) -> Finished:
    with submitting(source, jobs[0], command) as (folder, publisher, progress, submitter):
        for number, job in enumerate(jobs):
            create_pending(folder, number, job, command)
        for text in dict.fromkeys(text for job in jobs for text in job.notices):
            notice(f"note: {text}")
        with interruptible(folder, progress):
            submitter.run(dict(enumerate(jobs)))
        return end(folder, publisher)
