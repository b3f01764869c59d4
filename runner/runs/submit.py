"""Jobs that a Hydra launcher runs elsewhere. They write only their own folders; MLflow is written from here."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import psutil

from runner.config.job import Job
from runner.config.plugins import make_launcher
from runner.config.schema import Mlflow
from runner.config.stored import secrets_of
from runner.config.sweep import Jobs
from runner.errors import ConfigError, KernrigError, Terminated
from runner.launch.multinode.detect import detect_launch
from runner.results.folder import open_run
from runner.results.writer import append_log
from runner.runs.finished import Finished, Listener, shown
from runner.runs.preflight import check_jobs, check_memory_gate
from runner.runs.resume import finish_runs, stored_job
from runner.runs.session import Session
from runner.runs.submitit_internals import submit

# A launcher pickles its task into a file, but hands the environment on without storing it.
_SECRETS_VARIABLE = "KERNRIG_JOB_SECRETS"
_ERROR_FILE = "logs/job.log"
_POLL_S = 1.0
_EXIT_S = 5.0
_QUEUE_POLL_S = 30.0


def submit_sweep(sweep: Jobs, command_line: Sequence[str], listener: Listener) -> Finished:
    """Run a sweep through a Hydra launcher. The cases depend on the machine, so each job plans its own there."""
    jobs = sweep.expand()
    check_launcher(sweep)
    check_jobs(jobs, needs_tools=False)
    check_memory_gate(jobs, listener)
    with (
        Session.for_jobs(jobs, command_line, listener, is_remote=True) as session,
        session.run_callbacks(sweep.hooks, jobs[0]),
    ):
        show_notices(jobs, listener)
        session.create_folder(jobs, is_sweep=sweep.multirun)
        with session.measuring():
            Submission(sweep, session).run(dict(enumerate(jobs)))
        return session.publish()


def check_launcher(sweep: Jobs) -> None:
    """Refuse a launcher's settings under which each job would be submitted or run several times."""
    settings = sweep.hydra.hydra.launcher
    if detect_launch(os.environ):
        raise ConfigError(
            "each launched process would submit the whole sweep. Drop hydra/launcher, or torchrun or srun"
        )
    if settings._target_.endswith(".LocalLauncher") and (settings.get("tasks_per_node") or 1) > 1:
        raise ConfigError("hydra.launcher.tasks_per_node must be 1 for submitit_local. Set world_size for more ranks")


def show_notices(jobs: Sequence[Job], listener: Listener) -> None:
    """Show what composing the jobs has noticed. For jobs that run here, planning does that."""
    for text in dict.fromkeys(text for job in jobs for text in job.notices):
        listener.notice(f"note: {text}")


@dataclass(frozen=True)
class _Task:
    """The function that a launcher calls in each job. It is pickled."""

    folder: Path
    variables: dict[str, str | None]
    listener: Listener
    submitter: int | None  # the process that a job on its machine ends with

    def __call__(self, config: Any) -> int:
        for name, value in self.variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        secrets = json.loads(os.environ.pop(_SECRETS_VARIABLE, "{}")).get(str(config.job), {})
        path = self.folder / str(config.job)
        # submitit ignores SIGTERM. The workers get it too, so a cancelled job would store its cases as crashed.
        before = signal.signal(signal.SIGTERM, _terminate)
        try:
            if self.submitter:
                threading.Thread(target=_end_with, args=(self.submitter,), daemon=True).start()
            job = stored_job(open_run(path), {**os.environ, **secrets})
            # As a run to be finished, so that a job that Slurm requeues goes on where it was.
            return finish_runs(path, [job], Mlflow(enabled=False), self.listener).exit_code
        except Terminated:
            raise SystemExit(143) from None  # with no result, since Slurm may yet requeue the job
        except Exception as error:
            text = " ".join(str(error).split()) if isinstance(error, KernrigError) else traceback.format_exc()
            append_log(path / _ERROR_FILE, f"{text}\n")
            return 1
        finally:
            signal.signal(signal.SIGTERM, before)


def _end_with(pid: int) -> None:
    """Wait for a process to end, and then terminate this one."""
    with contextlib.suppress(psutil.NoSuchProcess):
        submitter = psutil.Process(pid)
        while submitter.is_running() and submitter.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_S)
    os.kill(os.getpid(), signal.SIGTERM)


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise Terminated


@contextlib.contextmanager
def _starting_jobs(secrets: str, deaf: bool) -> Iterator[None]:
    """Let the processes that start in this block inherit the secrets.

    `deaf` hides Ctrl-C from them, which submitit answers with a traceback.
    """
    os.environ[_SECRETS_VARIABLE] = secrets
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT} if deaf else ())
    try:
        yield
    finally:
        os.environ.pop(_SECRETS_VARIABLE, None)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Submission:
    """Jobs of a session's folder that are handed to a Hydra launcher, and followed until they end."""

    def __init__(self, sweep: Jobs, session: Session) -> None:
        settings = sweep.hydra.hydra.launcher
        self._queued = "slurm" in settings._target_.lower()
        self._submitit = settings._target_.startswith("hydra_plugins.hydra_submitit_launcher.")
        # submitit's local executor hides every GPU unless it was asked for some.
        variables = {}
        if not self._queued and not settings.get("gpus_per_node"):
            variables = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
        self._folder = session.folder
        self._publisher = session.publisher
        self._listener = session.listener
        submitter = os.getpid() if self._submitit and not self._queued else None
        task = _Task(self._folder, variables, self._listener.elsewhere(), submitter)
        self._launcher = make_launcher(sweep, self._folder, task)
        self._shown: dict[int, int] = {}

    def _launch(self, jobs: dict[int, Job]) -> list[Any]:
        """Launch jobs, and return submitit's handles. Another launcher has none, and returns when its jobs are over."""
        secrets = json.dumps({number: secrets_of(job.config) for number, job in jobs.items()})
        try:
            with _starting_jobs(secrets, deaf=self._submitit):
                if self._submitit:
                    return submit(self._launcher, list(jobs))
                self._launcher.launch([[f"job={number}"] for number in jobs], initial_job_idx=min(jobs))
        except Exception as error:
            cause = str(error).strip()
            if self._queued and shutil.which("srun") is None:
                cause = "there is no Slurm here. Submit from a login node, or use hydra/launcher=submitit_local"
            raise ConfigError(f"the launcher failed: {cause}") from None
        return []

    def _show(self, number: int) -> None:
        """Show the results that a job has stored since the last look."""
        results = open_run(self._folder / str(number)).results
        fresh = results[self._shown.get(number, 0) :]
        self._shown[number] = len(results)
        self._listener.expect(len(fresh))
        for result in fresh:
            self._listener.measured(result)

    def _conclude(self, number: int) -> bool:
        """Show and publish a job that has ended, and return whether it passed."""
        self._show(number)
        run = open_run(self._folder / str(number))
        if not run.is_over:
            error = run.file(_ERROR_FILE)
            if error:
                cause = error.read_text().strip().rpartition("\n")[2]
            elif run.info.status == "pending":
                cause = "it never began"
            else:
                cause = "it was cancelled or killed"
            log = shown(error or self._folder / ".submitit")
            self._listener.notice(f"job {number} did not finish: {cause}. See {log}")
        self._publisher.copy_job(run)
        return run.info.status == "finished"

    def _wait(self, handles: dict[int, Any], fail_fast: bool) -> bool:
        """Follow jobs until they end, and return whether all passed. Any that are not waited for are cancelled."""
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
                if not self._queued:
                    _end_locally(handle)
                elif not _cancel(handle):
                    self._listener.notice(f"warning: Slurm did not cancel a job. Try: scancel {handle.job_id}")
        return passed

    def run(self, jobs: dict[int, Job]) -> None:
        """Run jobs, given by their numbers.

        Slurm gets all at once. On one machine they take turns, or they would measure each other.
        """
        self._publisher.wait()
        fail_fast = any(job.config.fail_fast for job in jobs.values())
        batches = [list(jobs)] if self._queued else [[number] for number in jobs]
        for numbers in batches:
            handles = self._launch({number: jobs[number] for number in numbers})
            if self._queued:
                self._listener.notice(f"submitted to Slurm: {', '.join(handle.job_id for handle in handles)}")
            if handles:
                passed = self._wait(dict(zip(numbers, handles, strict=True)), fail_fast)
            else:
                passed = self._conclude(numbers[0])
            if fail_fast and not passed:
                break


def _still_queued(job_ids: Sequence[str]) -> set[str] | None:
    """Ask Slurm's queue which of these jobs it still has. None means no answer.

    A cluster need not keep the accounts that submitit would read.
    """
    arrays = ",".join(dict.fromkeys(job_id.partition("_")[0] for job_id in job_ids))
    command = ["squeue", "--noheader", "--all", "--array", "--format=%i", f"--jobs={arrays}"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # filters
    try:
        answer = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return set(answer.stdout.split()) if answer.returncode == 0 or "Invalid job id" in answer.stderr else None


def _cancel(handle: Any) -> bool:
    """Cancel a job of Slurm's, and return whether it is gone."""
    try:
        handle.cancel(check=True)
    except (OSError, subprocess.CalledProcessError):
        return _still_queued([handle.job_id]) == set()  # it may be over already
    return True


def _end_locally(handle: Any) -> None:
    """End a job of submitit's local executor, whose id is that of its controller.

    Its workers have process groups of their own, and it ends those itself.
    """
    processes = []
    with contextlib.suppress(psutil.Error):
        controller = psutil.Process(int(handle.job_id))
        for process in (controller, *controller.children(recursive=True)):
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(process.pid) == os.getpgrp():
                    processes.append(process)
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + _EXIT_S
        while not handle.done() and time.monotonic() < deadline:
            time.sleep(0.05)
