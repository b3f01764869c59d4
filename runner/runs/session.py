"""The session: the workers, the folder and the MLflow experiment that the jobs of one command share."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.config.hydra_compat import Hooks
from runner.config.job import Job
from runner.config.schema import Config, Mlflow
from runner.config.stored import as_yaml, dump_config, literally, repeatable, secrets_in_use, why_incomplete
from runner.errors import ClusterError, ConfigError, StorageError
from runner.launch.fleet import Fleet
from runner.launch.host import Cancelled
from runner.mlflow.publisher import Publisher
from runner.plan.sources import hash_sources
from runner.redaction import redact
from runner.report.formats import write_report
from runner.report.outcome import failures_of
from runner.results.environment import git_state
from runner.results.folder import open_runs
from runner.results.verdicts import Bisection, Verdict
from runner.results.writer import RunWriter, discard, lock_folder, mark_latest, new_folder, write_sweep
from runner.runs.finished import Finished, Listener, shown, write_stopped_report
from runner.runs.hosts import Hosts, open_hosts
from runner.runs.preflight import describe_environment
from runner.runs.warm import warm_in_use


class Session:
    """What the jobs of one command share. It is a context manager, and holds all of that until it exits.

    Workers are started for `configs`, and none if there are none. `command_line` is recorded with each run, so its
    secrets must have been redacted.
    """

    folder: Path  # once it has been created or reopened

    def __init__(
        self,
        listener: Listener,
        mlflow: Mlflow,
        output_dir: Path,
        configs: Sequence[Config] = (),
        command_line: Sequence[str] = (),
    ) -> None:
        self.listener = listener
        self.file_hashes: dict[str, str] = {}  # of each file of code, as the command first saw it
        self._mlflow = mlflow
        self._output_dir = output_dir
        self._configs = configs
        self._command_line = list(command_line)
        self._exits = contextlib.ExitStack()
        self._hosts: Hosts | None = None
        self._hooks: Hooks | None = None
        self._is_sweep = False
        self._secret_numbers: dict[str, dict[str, int]] = {}

    @classmethod
    def for_jobs(
        cls, jobs: Sequence[Job], command_line: Sequence[str], listener: Listener, is_remote: bool = False
    ) -> "Session":
        """Make the session of jobs from a config. Jobs that run elsewhere need no workers here."""
        first = jobs[0].config
        configs = [] if is_remote else [job.config for job in jobs]
        return cls(listener, first.mlflow, Path(first.output_dir), configs, command_line)

    def __enter__(self) -> "Session":
        with contextlib.ExitStack() as stack:
            if self._configs:
                self._hosts = stack.enter_context(open_hosts(self._configs))
            stack.callback(self.listener.idle)
            spare = warm.spare if (warm := warm_in_use()) else None
            publisher = Publisher(self._mlflow, self._output_dir, on_delay=self.listener.notice, spare=spare)
            self.publisher = stack.enter_context(publisher)
            self._exits = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)

    @property
    def fleet(self) -> Fleet:
        assert self._hosts is not None, "the session has no configs, and so no workers"
        return self._hosts.fleet

    @contextlib.contextmanager
    def run_callbacks(self, hooks: Hooks | None, first_job: Job) -> Iterator[None]:
        """Call Hydra's callbacks for the start and the end of the whole command."""
        self._hooks = hooks
        with hooks.around_run(literally(dump_config(first_job.config))) if hooks else contextlib.nullcontext():
            yield

    def job_callbacks(self, job: Job, writer: RunWriter) -> contextlib.AbstractContextManager[None]:
        """Call Hydra's callbacks for the start and the end of one job."""
        if self._hooks is None:
            return contextlib.nullcontext()
        number = int(writer.info.id.partition("/")[2] or 0)
        return self._hooks.around_job(literally(dump_config(job.config)), number, writer.path, writer.snapshot)

    def create_folder(self, jobs: Sequence[Job], is_sweep: bool = False, is_paired: bool = False) -> list[RunWriter]:
        """Create the command's folder, with a pending run for each of `jobs`. A sweep can get more runs later."""
        self._is_sweep = is_sweep
        with self._new_folder():
            writers = [self.create_run(number, job) for number, job in enumerate(jobs)]
            if is_sweep:  # only now, so that a kill cannot leave a sweep that lacks some of its jobs
                write_sweep(self.folder, self._command_line, is_paired)
        return writers

    def create_imported_run(self, **fields: Any) -> RunWriter:
        """Create the command's folder as a run that has no job. `fields` are those of its RunInfo."""
        with self._new_folder():
            return RunWriter.create(self.folder, self.folder.name, command=self._command_line, **fields)

    def reopen_folder(self, folder: Path, sweep: Path | None = None) -> None:
        """Go on in a stored folder, and keep other commands out of it and of the `sweep` that it is a job of."""
        self.folder = folder
        self._exits.enter_context(lock_folder(folder))
        if sweep:
            self._exits.enter_context(lock_folder(sweep))

    def create_run(self, number: int, job: Job) -> RunWriter:
        """Create the pending run of a job. One that will run elsewhere describes its machine once it is there."""
        environment = describe_environment(self.fleet, job) if self._hosts else git_state(job.home)
        if number == 0 and (problem := environment.get("git_problem")):
            self.listener.notice(f"note: no commit is recorded, since git says: {problem}")
        path, run_id = self.folder, self.folder.name
        if self._is_sweep:
            path, run_id = path / str(number), f"{run_id}/{number}"
        writer = RunWriter.create(
            path,
            run_id,
            command=self._command_line,
            environment=environment,
            swept=job.swept,
            config=dump_config(job.config),
            sources=hash_sources(job.config),
            secrets=self._number_secrets(job.config),
        )
        if number == 0 and (problem := why_incomplete(writer.info.config)):
            self.listener.notice(f"note: this run cannot be resumed or repeated: {problem}")
        writer.keep_text(".hydra/config.yaml", as_yaml(repeatable(writer.info.config)))
        writer.keep_text(".hydra/overrides.yaml", as_yaml(redact(list(job.overrides))))
        return writer

    @contextlib.contextmanager
    def measuring(self, is_resumable: bool = True) -> Iterator[None]:
        """Tell the listener when the measuring ends, or what cut it short. MLflow then gets the series that ended."""
        try:
            yield
        except (KeyboardInterrupt, ClusterError, StorageError) as cause:
            self.listener.idle()
            self.listener.stopped(self.folder, cause, is_resumable)
            write_stopped_report(self.folder)
            if not isinstance(cause, StorageError | Cancelled):  # `--watch` has the next pass to get on with
                self.publisher.complete_stopped(open_runs(self.folder))
                if self.publisher.is_shared:
                    self.listener.notice(f"For the unfinished series, run: kernrig sync {shown(self.folder)}")
            raise
        self.listener.idle()

    def publish(self, verdicts: list[Verdict] | None = None, bisection: Bisection | None = None) -> Finished:
        """Write the report, complete the copy in MLflow, and settle the exit code from what is stored."""
        runs = open_runs(self.folder)
        try:
            write_report(self.folder, runs)
        except StorageError as error:
            self.listener.notice(f"warning: {error}")
        for run in runs:
            self.publisher.complete(run)
        curves = self.publisher.finish(runs)
        exit_code = 0
        if failures_of(runs):
            exit_code = 1
        elif self.publisher.problem:
            exit_code = 3
        if self._hosts:
            self._hosts.exit_code = exit_code
        finished = Finished(self.folder, exit_code, verdicts, curves, self.publisher.problem, bisection, runs)
        self.listener.finished(finished)
        return finished

    @contextlib.contextmanager
    def _new_folder(self) -> Iterator[None]:
        """Create and lock the command's folder, and make it `latest` once the block has filled it."""
        self.folder = new_folder(self._output_dir)
        self._exits.enter_context(lock_folder(self.folder))
        yield
        self._exits.enter_context(_discarded_if_refused(self.folder))
        mark_latest(self.folder)

    def _number_secrets(self, config: Config) -> dict[str, list[int]]:
        """Number the values that each secret has in this command, so that `resume` knows where one is not enough."""
        numbers: dict[str, set[int]] = {}
        for name, value in secrets_in_use(config):
            seen = self._secret_numbers.setdefault(name, {})
            numbers.setdefault(name, set()).add(seen.setdefault(repr(value), len(seen)))
        return {name: sorted(own) for name, own in numbers.items()}


@contextlib.contextmanager
def _discarded_if_refused(folder: Path) -> Iterator[None]:
    """Remove a folder whose command is refused before any run begins.

    A launcher's or a sweeper's settings can be tried only once there is a folder.
    """
    try:
        yield
    except ConfigError:
        if all(run.info.status == "pending" for run in open_runs(folder)):
            discard(folder)
        raise
