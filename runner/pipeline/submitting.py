"""Jobs that a Hydra launcher runs elsewhere. They write only their own folders; MLflow is written from here."""

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from runner.config.jobs import Jobs
from runner.config.plugins import make_launcher
from runner.config.resolve import Job, variants_of
from runner.config.schema import Mlflow
from runner.errors import KernrigError
from runner.execute.fleet import Fleet
from runner.pipeline.ending import Finished, end, interruptible
from runner.pipeline.measuring import Session
from runner.pipeline.publish import Publisher
from runner.pipeline.resuming import prepare_runs, stored_job
from runner.pipeline.running import claim_folder, create_run, publishing
from runner.pipeline.survey import with_fleet
from runner.redaction import REDACTED, redact_text, redact_variables
from runner.report.progress import Progress, notice
from runner.results.environment import git_state
from runner.results.folder import open_run
from runner.results.writer import hold, mark_latest, write_atomically

# A launcher pickles its task into a file, but hands the environment on without storing it.
_SECRETS_VARIABLE = "KERNRIG_JOB_SECRETS"
_ERROR_FILE = "logs/job.log"
_POLL_S = 1.0
_QUEUE_POLL_S = 20.0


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
        try:
            return _run_stored(path, {**os.environ, **secrets}).exit_code
        except KernrigError as error:
            write_atomically(path / _ERROR_FILE, redact_text(str(error)))
            return error.exit_code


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
            try:
                self._launcher.launch([[f"job={number}"] for number in numbers], initial_job_idx=numbers[0])
            except _Submitted:
                pass
            except Exception as error:
                raise KernrigError(f"the launcher failed: {error}") from None
        return handles

    def _show(self, number: int) -> None:
        results = open_run(self._folder / str(number)).results
        fresh = results[self._shown.get(number, 0) :]
        self._shown[number] = len(results)
        self._progress.expect(len(fresh))
        for result in fresh:
            self._progress.end(result)

    def _conclude(self, number: int) -> None:
        self._show(number)
        run = open_run(self._folder / str(number))
        if run.info.status not in ("finished", "failed"):
            error = run.file(_ERROR_FILE)
            notice(f"job {number} did not finish: {error.read_text() if error else f'see {self._folder}/.submitit'}")
        self._publisher.complete(run)

    def _wait(self, handles: dict[int, Any]) -> None:
        asked_at = time.monotonic()
        try:
            while handles:
                time.sleep(_POLL_S)
                ask = self._queued and time.monotonic() - asked_at > _QUEUE_POLL_S
                asked_at = time.monotonic() if ask else asked_at
                for number, handle in list(handles.items()):
                    self._show(number)
                    if (handle.paths.result_pickle.exists() if self._queued else handle.done()) or (
                        ask and _gone(handle)
                    ):
                        self._conclude(number)
                        del handles[number]
        finally:
            for handle in handles.values():
                _cancel(handle)

    def run(self, jobs: dict[int, Job]) -> None:
        """Slurm gets all jobs at once. On one machine they take turns, or they would measure each other."""
        self._publisher.wait()
        secrets = json.dumps({number: _secrets_of(job) for number, job in jobs.items()})
        for numbers in [list(jobs)] if self._queued else [[number] for number in jobs]:
            with mock.patch.dict(os.environ, {_SECRETS_VARIABLE: secrets}):
                handles = self._launch(numbers)
            if self._queued:
                notice(f"submitted to Slurm: {', '.join(handle.job_id for handle in handles)}")
            self._wait(dict(zip(numbers, handles, strict=False)))
            if not handles:
                self._conclude(numbers[0])
            if (
                jobs[numbers[0]].config.fail_fast
                and open_run(self._folder / str(numbers[-1])).info.status != "finished"
            ):
                break


def _gone(handle: Any) -> bool:
    """Asked of the queue itself, since a cluster need not keep the accounts that submitit reads."""
    answer = subprocess.run(["squeue", "--noheader", "--jobs", handle.job_id], capture_output=True, text=True)
    return not answer.stdout.strip() and (answer.returncode == 0 or "Invalid job id" in answer.stderr)


def _cancel(handle: Any) -> None:
    with contextlib.suppress(Exception):  # it may be over already
        handle.cancel(check=False)


def create_pending(folder: Path, number: int, job: Job, command: list[str]) -> None:
    create_run(folder, number, job, command, None).update(environment=git_state(job.home))


@contextlib.contextmanager
def submitting(source: Jobs, job: Job, command: list[str]) -> Iterator[tuple[Path, Publisher, Progress, Submitter]]:
    with publishing(job) as publisher, claim_folder(job, command, sweep=True) as folder:
        progress = Progress()
        mark_latest(folder)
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
