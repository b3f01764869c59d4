"""The life of a run: workers, MLflow, the folder, callbacks, interrupts and the ending. `conduct` has all of it."""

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
from runner.launch.worker_pool import Ledger
from runner.mlflow.publisher import Publisher
from runner.plan.sources import hash_sources
from runner.redaction import redact
from runner.report.formats import write_report
from runner.results.environment import git_state
from runner.results.folder import open_runs
from runner.results.verdicts import Verdict
from runner.results.writer import RunWriter, discard, hold, mark_latest, new_folder, write_sweep
from runner.runs.finished import Bisection, Finished, Listener, has_failed, is_over
from runner.runs.hosts import with_fleet
from runner.runs.preflight import describe_environment


class Command:
    """Chooses what is measured next. A session calls `plan`, `create_runs` and `measure`, in that order."""

    mlflow: Mlflow
    output_dir: Path
    words: Sequence[str] = ()  # the command line that is recorded, with secrets redacted
    configs: Sequence[Config] = ()  # for this launch's own workers. With none, no worker is started.
    sends_jobs: str | None = None  # what makes further configs, which the other hosts of a launch cannot know
    stored: Sequence[Path] = ()  # the folder to go on in, and any other that must not be in use meanwhile
    first_job: Job | None = None  # what the callbacks of the whole run are given
    hooks: Hooks | None = None
    is_sweep = False
    is_paired = False
    is_resumable = True

    failed = False  # for a reason that the results do not show
    verdicts: list[Verdict] | None = None
    bisection: Bisection | None = None  # it alone then decides whether the command failed

    def plan(self, session: "Session") -> None:
        """Refuse what can be refused. There is no new folder yet."""

    def create_runs(self, session: "Session") -> None:
        """Create the runs that are known beforehand. This is not called for a stored folder."""

    def measure(self, session: "Session") -> None:
        raise NotImplementedError


class Session:
    """What the jobs of one command share."""

    folder: Path

    def __init__(self, command: Command, listener: Listener, fleet: Fleet | None, publisher: Publisher) -> None:
        self.listener = listener
        self.publisher = publisher
        self.exits = contextlib.ExitStack()  # closed when the command ends
        self._command = command
        self._fleet = fleet
        self._first_seen: dict[str, str] = {}
        self._secrets: dict[str, dict[str, int]] = {}

    @property
    def fleet(self) -> Fleet:
        assert self._fleet is not None, "the command has no configs for this launch's workers"
        return self._fleet

    def create_run(self, number: int, **fields: Any) -> RunWriter:
        """`number` is the job's, and `fields` are those of its RunInfo."""
        path, run_id = self.folder, self.folder.name
        if self._command.is_sweep:
            path, run_id = path / str(number), f"{run_id}/{number}"
        return RunWriter.create(path, run_id, command=list(self._command.words), **fields)

    def _secret_numbers(self, config: Config) -> dict[str, list[int]]:
        """So that `resume` knows where one value cannot stand for all."""
        numbers: dict[str, set[int]] = {}
        for name, value in secrets_in_use(config):
            seen = self._secrets.setdefault(name, {})
            numbers.setdefault(name, set()).add(seen.setdefault(repr(value), len(seen)))
        return {name: sorted(own) for name, own in numbers.items()}

    def create_run_of(self, number: int, job: Job) -> RunWriter:
        """A job that will run elsewhere describes its machine once it is there."""
        environment = describe_environment(self._fleet, job) if self._fleet else git_state(job.home)
        if number == 0 and (problem := environment.get("git_problem")):
            self.listener.notice(f"note: no commit is recorded, since git says: {problem}")
        config = dump_config(job.config)
        code = {"config": config, "sources": hash_sources(job.config), "secrets": self._secret_numbers(job.config)}
        writer = self.create_run(number, environment=environment, swept=job.swept, **code)
        if number == 0 and (problem := why_incomplete(writer.info.config)):
            self.listener.notice(f"note: this run cannot be resumed or repeated: {problem}")
        writer.keep_text(".hydra/config.yaml", as_yaml(repeatable(writer.info.config)))
        writer.keep_text(".hydra/overrides.yaml", as_yaml(redact(list(job.overrides))))
        return writer

    def ledger_of(self, writer: RunWriter) -> Ledger:
        return Ledger(writer, self._first_seen)

    def calling_back(self, job: Job, writer: RunWriter) -> contextlib.AbstractContextManager[None]:
        """Hydra's callbacks round one job."""
        if self._command.hooks is None:
            return contextlib.nullcontext()
        number = int(writer.info.id.partition("/")[2] or 0)
        return self._command.hooks.around_job(literally(dump_config(job.config)), number, writer.path, writer.snapshot)


@contextlib.contextmanager
def _in_new_folder(command: Command, session: Session) -> Iterator[None]:
    folder = session.folder = new_folder(command.output_dir)
    with hold(folder):
        command.create_runs(session)
        if command.is_sweep:  # only now, so that a kill cannot leave a sweep that lacks some of its jobs
            write_sweep(folder, list(command.words), command.is_paired)
        try:
            mark_latest(folder)
            yield
        except ConfigError:  # a launcher's or a sweeper's settings can be tried only once there is a folder
            if all(run.info.status == "pending" for run in open_runs(folder)):
                discard(folder)
            raise


def _end(command: Command, session: Session) -> Finished:
    folder, publisher = session.folder, session.publisher
    runs = open_runs(folder)
    try:
        write_report(folder)
    except StorageError as error:
        session.listener.notice(f"warning: {error}")
    curves = publisher.finish(runs)
    failed = command.failed or has_failed(runs) or not all(map(is_over, runs))
    if command.bisection:
        failed = command.bisection.commit is None
    exit_code = 1 if failed else 3 if publisher.problem else 0
    finished = Finished(folder, exit_code, command.verdicts, curves, publisher.problem, command.bisection)
    session.listener.finished(finished)
    return finished


def conduct(command: Command, listener: Listener) -> Finished:
    """Of several launched processes the first does this, and the others serve it."""

    def live(fleet: Fleet | None) -> Finished:
        with contextlib.ExitStack() as stack:
            stack.callback(listener.idle)
            for folder in command.stored:
                stack.enter_context(hold(folder))
            if command.hooks and command.first_job:
                stack.enter_context(command.hooks.around_run(literally(dump_config(command.first_job.config))))
            publisher = Publisher(command.mlflow, command.output_dir, on_delay=listener.notice)
            stack.callback(publisher.close)
            publisher.start()
            session = Session(command, listener, fleet, publisher)
            stack.enter_context(session.exits)
            command.plan(session)
            if command.stored:
                session.folder = command.stored[0]
            else:
                stack.enter_context(_in_new_folder(command, session))
            try:
                command.measure(session)
            except (KeyboardInterrupt, ClusterError, StorageError) as cause:  # MLflow can wait for `resume` or `sync`
                listener.idle()
                listener.stopped(session.folder, cause, command.is_resumable)
                raise
            listener.idle()
            return _end(command, session)

    return with_fleet(command.configs, live, command.sends_jobs) if command.configs else live(None)
