"""A host as its supervisor sees it: workers to start, message and kill, and the events that come from them.

`Host` is the interface, and `LocalHost` is this machine. multinode/leader.py makes a Host of each other machine.
"""

import asyncio
import contextlib
import itertools
import os
import secrets
import shutil
import signal
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from runner import protocol
from runner.config.profile_mode import RECORDS_ENVIRONMENTS
from runner.config.schema import Profile
from runner.framing import CappedText
from runner.launch import sanitizer
from runner.launch.forkserver import Child, ForkServer, Reader, Writer, by_frame
from runner.launch.preloads import Lesson, Steps, worth_a_server
from runner.launch.profilers import REPORT_STEM, tool_command
from runner.launch.runtime import LOOPBACK, Runtime, scratch_folder, worker_command, worker_environment
from runner.plan.notes import read_notes
from runner.protocol import CaseName, Message
from runner.redaction import redact_json_file, redact_text_file, secret_names
from runner.results.records import Record

_MAX_IDLE_SERVERS = 3  # each holds an import of torch
_MAX_PRELOADED_SERVERS = 3
_EXIT_S = 60.0  # a killed process can take long to free a GPU's memory
_LAST_WORDS_S = 10.0  # for compute-sanitizer to finish the report of a worker that was killed
_NEEDED_TO_START = ("PATH", "_PRELOAD", protocol.SCRATCH_VARIABLE)  # these hold a secret's text only by chance

T = TypeVar("T")


class Startup(Record):
    """How to start one worker."""

    name: CaseName | None = None  # what another host is sent in its place
    env: dict[str, str | None] = {}
    python: str | None = None  # None is the host's own
    profile: dict[str, Any] | None = None  # in profile mode the worker is started by exec, under the tool if any
    on_gpu: bool = False
    spans_hosts: bool = False
    functions: frozenset[str] = frozenset()  # of its code, if the packages that those import may be preloaded


@dataclass(frozen=True)
class Output:
    """What a worker has printed, or a dump of its stack."""

    text: str
    is_stack: bool = False


@dataclass(frozen=True)
class File:
    """A file that a worker has left, which is now the receiver's to move."""

    path: Path
    is_private: bool = False  # it can hold secrets that cannot be redacted


@dataclass(frozen=True)
class Exited:
    """A worker's last event. A negative code is a signal."""

    code: int


@dataclass(frozen=True)
class Lost:
    """A host cannot run workers any more, so the run has to end."""

    reason: str


class Cancelled(KeyboardInterrupt):
    """The run is no longer wanted. The event is raised by whoever waits for the worker, and unwinds as Ctrl-C does."""


WorkerEvent = Message | Output | File | Exited | Lost | Cancelled
Deliver = Callable[[WorkerEvent], None]


class Host(Protocol):
    """A machine that runs workers. No method blocks, and events arrive on another thread."""

    def start(self, startup: Startup, deliver: Deliver) -> int:
        """Start a worker, and return the number by which the other methods know it."""

    def send(self, worker: int, message: Message) -> None: ...

    def dump_stack(self, worker: int) -> None: ...

    def kill(self, worker: int) -> None: ...


@dataclass
class _Worker:
    """What the local host keeps of one worker."""

    startup: Startup
    deliver: Deliver
    scratch: Path
    writer: Writer  # of messages to it
    output: CappedText
    stacks: CappedText
    readers: list[Reader] = field(default_factory=list)  # output, stacks, messages
    pid: int | None = None  # known once it has connected
    parent: Child | ForkServer | None = None
    is_private: bool = False  # of the files that it leaves
    is_sanitized: bool = False
    is_preloaded: bool = False


def _signal(pid: int | None, number: signal.Signals, group: bool = False) -> None:
    """Signal a process or its group, if it is still there."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if pid:
            (os.killpg if group else os.kill)(pid, number)


def _code_key(startup: Startup) -> object:
    """What workers must have in common to learn each other's imports: the variables, and the files of their code."""
    files = frozenset(function.rpartition(":")[0] or function for function in startup.functions)
    return frozenset(startup.env.items()), startup.python, files


class LocalHost:
    """This machine's workers. One thread starts them, carries their messages and output, and sees them end."""

    def __init__(self) -> None:
        self.interface: str | None = None  # towards the other hosts
        self.loaded_files: frozenset[str] = frozenset()  # the user's, that workers which have ended had loaded
        self._is_cancelled = False
        self._cleanup = contextlib.ExitStack()
        self.scratch = self._cleanup.enter_context(scratch_folder("kernrig-"))
        self._numbers = itertools.count()
        self._workers: dict[int, _Worker] = {}
        self._servers: dict[Runtime, ForkServer] = {}  # the least recently used first
        self._lessons: dict[object, Lesson] = {}  # by `_code_key`
        self._preloaded: dict[object, ForkServer] = {}  # by their variables and steps, the least recently used first
        self._chosen: dict[object, ForkServer | None] = {}  # of those, for each `_code_key` and functions
        self._forked_servers: dict[int, ForkServer] = {}  # by the number that each has as a worker of another
        self._address = f"kernrig-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self._address}")
        self._listener.listen(4096)
        self._loop = asyncio.new_event_loop()
        self._loop.add_reader(self._listener, self._accept)
        self._loop.set_exception_handler(self._on_loop_error)
        # Children die with the thread that started them, so all are started on this one.
        self._thread = threading.Thread(target=self._loop.run_forever, name="kernrig-host", daemon=True)
        self._thread.start()

    def _on_loop_error(self, _loop: object, context: dict[str, Any]) -> None:
        for worker in self._workers.values():
            worker.deliver(Lost(f"cannot run workers on {socket.gethostname()}: {context.get('exception')!r}"))

    def _call_soon(self, action: Callable[..., object], *arguments: object) -> None:
        """Run an action on the host's thread."""
        with contextlib.suppress(RuntimeError):  # closed, and so all workers have ended
            self._loop.call_soon_threadsafe(action, *arguments)

    def _call(self, action: Callable[[], T]) -> T:
        """Run an action on the host's thread, and wait for its value."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

        self._loop.call_soon_threadsafe(run)
        return future.result()

    def preload(self, startup: Startup, timeout_s: float) -> bool:
        """Have a server import what an earlier worker of this code has, as far as is safe. Says whether one has."""
        choice, deadline = (_code_key(startup), startup.functions), time.monotonic() + timeout_s
        lesson, chosen = self._lessons.get(choice[0]), self._chosen.get(choice)
        if not lesson or (choice in self._chosen and (chosen is None or chosen.alive)):
            return chosen is not None
        steps = lesson.steps_for(startup.functions)
        self._chosen[choice] = None
        while steps and not self._is_cancelled:
            server = self._call(partial(self._preloaded_server, startup, steps))
            if not server.settled.wait(deadline - time.monotonic()):
                self._call(server.end)
            if server.is_ready:
                self._chosen[choice] = server
                return True
            steps = worth_a_server(steps[: server.harmless])
        return False

    def cancel(self) -> None:
        """End all waits for workers with `Cancelled`, until `refresh`. Any thread may call this."""
        self._call_soon(self._cancel)

    def reset(self) -> None:
        """End the workers that a command has left, and wait until they have let go of their devices."""
        self._call(self._end_workers)
        deadline = time.monotonic() + _EXIT_S
        while self._workers and time.monotonic() < deadline:
            time.sleep(0.002)

    def refresh(self) -> bool:
        """End the servers that have imported code which has changed since, and return whether all are still there."""
        return self._call(self._refresh)

    def warm(self, runtime: Runtime) -> None:
        """Start the fork server for a runtime, so that it imports torch before a worker is needed."""
        self._call_soon(self._server, runtime)

    def start(self, startup: Startup, deliver: Deliver) -> int:
        number = next(self._numbers)
        self._call_soon(self._start, number, startup, deliver)
        return number

    def send(self, worker: int, message: Message) -> None:
        self._call_soon(self._send, worker, message)

    def dump_stack(self, worker: int) -> None:
        self._call_soon(self._dump_stack, worker)

    def kill(self, worker: int) -> None:
        self._call_soon(self._kill, worker)

    def close(self) -> None:
        self._call_soon(self._shut_down)
        self._thread.join(5)
        if not self._thread.is_alive():
            self._loop.close()
        self._cleanup.close()

    def _server(self, runtime: Runtime) -> ForkServer:
        """Return the runtime's fork server, started if need be, and end those that have long been idle."""
        server = self._servers.pop(runtime, None)
        busy = {Runtime.with_env(worker.startup.env, worker.startup.python) for worker in self._workers.values()}
        idle = [key for key in self._servers if key not in busy]
        for key in idle[:-_MAX_IDLE_SERVERS]:
            self._servers.pop(key).end()
        if server is None or not server.alive:
            server = ForkServer(self._loop, self._on_exit)
            server.start(self._address, worker_environment(runtime.env, python=runtime.python), runtime.python)
        self._servers[runtime] = server
        return server

    def _preloaded_server(self, startup: Startup, steps: Steps) -> ForkServer:
        """Return the server that makes these imports, forked if need be. One that they left unfit is not made again."""
        key = frozenset(startup.env.items()), startup.python, steps
        server = self._preloaded.pop(key, None)
        idle = [key for key, other in self._preloaded.items() if other.is_ready and not other.workers]
        for old in idle[:-_MAX_PRELOADED_SERVERS]:
            self._preloaded.pop(old).end()
        if server is None or (server.is_ready and not server.alive):
            number = next(self._numbers)
            server = self._forked_servers[number] = ForkServer(self._loop, self._on_exit)
            env = worker_environment(startup.env, python=startup.python)
            self._server(Runtime.with_env(startup.env, startup.python)).fork(number, env, steps=steps)
        self._preloaded[key] = server
        return server

    def _cancel(self) -> None:
        self._is_cancelled = True
        for worker in self._workers.values():
            worker.deliver(Cancelled())
        self._end_preloading()

    def _end_preloading(self) -> None:
        for key in [key for key, server in self._preloaded.items() if not server.settled.is_set()]:
            self._preloaded.pop(key).end()

    def _end_workers(self) -> None:
        self._end_preloading()
        for number in list(self._workers):
            self._kill(number)

    def _refresh(self) -> bool:
        self._is_cancelled = False
        self._end_preloaded()
        self.loaded_files = frozenset()
        self._lessons = {key: lesson for key, lesson in self._lessons.items() if lesson.holds()}
        if all(server.is_current() for server in self._servers.values() if server.alive):
            return True
        self._end_servers()
        return False

    def _end_preloaded(self) -> None:
        """End the servers that have imported a benchmark's packages, since those may have read any file meanwhile."""
        for server in self._preloaded.values():
            server.end()
        self._preloaded, self._chosen = {}, {}

    def _end_servers(self) -> None:
        self._end_preloaded()
        for server in self._servers.values():
            server.end()
        self._servers, self._lessons = {}, {}

    def _start(self, number: int, startup: Startup, deliver: Deliver) -> None:
        if self._is_cancelled:
            deliver(Cancelled())
            deliver(Exited(-signal.SIGKILL))
            return
        output = CappedText(lambda text: deliver(Output(text)))
        stacks = CappedText(lambda text: deliver(Output(text, is_stack=True)))
        worker = _Worker(startup, deliver, self.scratch / str(number), Writer(self._loop), output, stacks)
        self._workers[number] = worker
        worker.scratch.mkdir()
        env = worker_environment(startup.env, self.interface if startup.spans_hosts else LOOPBACK, startup.python)
        env[protocol.SCRATCH_VARIABLE] = str(worker.scratch)
        if startup.profile is None:
            server = self._server(Runtime.with_env(startup.env, startup.python))
            if (preloaded := self._chosen.get((_code_key(startup), startup.functions))) and preloaded.alive:
                server, worker.is_preloaded = preloaded, True
            worker.parent = server
            worker.parent.fork(number, env)
        else:
            self._start_profiled(number, startup, env)

    def _start_profiled(self, number: int, startup: Startup, env: dict[str, str]) -> None:
        """Start a worker by exec, since a profiler does not see what a forked process does."""
        worker = self._workers[number]
        profile = Profile.model_validate(startup.profile)
        worker.is_private = profile.mode in RECORDS_ENVIRONMENTS
        if profile.sanitizer:
            worker.is_sanitized = True
            env = sanitizer.ENVIRONMENT | env
        tool = tool_command(profile, worker.scratch / REPORT_STEM, startup.on_gpu)
        rank = worker_command("rank", self._address, number, direct=False, python=startup.python)
        # The report holds the environment that the worker starts with.
        withheld = {name: env.pop(name) for name in secret_names(env) if not name.endswith(_NEEDED_TO_START)}
        worker.writer.write(protocol.encode(protocol.Secrets(env=withheld)))
        command = worker_command("keeper", *tool, *rank, python=startup.python)
        worker.parent = Child(
            self._loop, command, worker.output.feed, lambda code: self._on_exit(number, code), env=env
        )

    def _accept(self) -> None:
        channel = self._listener.accept()[0]
        pid, user, _ = struct.unpack("3i", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.geteuid():  # an abstract socket has no permissions of its own
            channel.close()
            return
        self._loop.add_reader(channel, self._read_hello, channel, pid)

    def _read_hello(self, channel: socket.socket, pid: int) -> None:
        """Read a new connection's first bytes: the worker's number, with the pipes of its output and stacks."""
        self._loop.remove_reader(channel)
        with channel:
            hello, descriptors, _, _ = socket.recv_fds(channel, 16, 2, socket.MSG_CMSG_CLOEXEC)
            number = int(hello) if len(descriptors) == 2 else -1
            if server := self._forked_servers.get(number):  # whose pipes are those of its requests and its replies
                server.attach(descriptors[0], descriptors[1], pid)
                if not server.alive:
                    server.end()
                return
            worker = self._workers.get(number)
            if worker is None:  # it died in the meantime, or it will as this socket closes
                for descriptor in descriptors:
                    os.close(descriptor)
                return
            worker.pid = pid
            worker.readers = [
                Reader(self._loop, descriptors[0], worker.output.feed),
                Reader(self._loop, descriptors[1], worker.stacks.feed),
                Reader(self._loop, os.dup(channel.fileno()), by_frame(lambda line: self._on_message(worker, line))),
            ]
            worker.writer.attach(os.dup(channel.fileno()))

    def _on_message(self, worker: _Worker, line: bytes) -> None:
        message = protocol.decode(line)
        if isinstance(message, protocol.Done | protocol.Failed):
            worker.readers[0].drain()
            worker.output.flush()
        if isinstance(message, protocol.Done) and message.has_files:
            self._hand_over_files(worker)
        if isinstance(message, protocol.Measured) and message.measurement.wrong_values:
            self._hand_over_files(worker)
        worker.deliver(message)

    def _hand_over_files(self, worker: _Worker) -> None:
        """Deliver the files in a worker's scratch folder, each redacted or made private."""
        for path in sorted(worker.scratch.glob("*")):
            if not path.is_file():
                continue
            if worker.is_private:
                path.chmod(0o600)
            elif path.suffix == ".json":
                redact_json_file(path)
            elif path.name == sanitizer.REPORT_FILE:
                redact_text_file(path)
            folder = Path(tempfile.mkdtemp(dir=self.scratch))  # the worker's own is removed when it ends
            worker.deliver(File(path.rename(folder / path.name), worker.is_private))

    def _send(self, number: int, message: Message) -> None:
        if worker := self._workers.get(number):
            if isinstance(message, protocol.Task):
                worker.output.reset_limit()
                worker.stacks.reset_limit()
            worker.writer.write(protocol.encode(message))

    def _dump_stack(self, number: int) -> None:
        if worker := self._workers.get(number):
            _signal(worker.pid, signal.SIGUSR1)
            _signal(worker.pid, signal.SIGCONT)  # a stopped rank has a stack too

    def _kill(self, number: int) -> None:
        if not (worker := self._workers.get(number)):
            return
        _signal(worker.pid, signal.SIGKILL)
        if isinstance(worker.parent, Child) and worker.is_sanitized and worker.pid:
            self._loop.call_later(_LAST_WORDS_S, worker.parent.process.terminate)
        elif isinstance(worker.parent, Child):
            worker.parent.process.terminate()
        elif worker.pid is None:
            if worker.parent and not worker.parent.is_ready and not self._is_cancelled:
                worker.parent.end()  # it may be stuck in an import
            self._on_exit(number, -signal.SIGKILL)

    def _on_exit(self, number: int, code: int, server_output: str = "") -> None:
        """Deliver all that is left of a worker that has ended, and then its exit code."""
        if server := self._forked_servers.pop(number, None):
            server.died(code)
        if not (worker := self._workers.pop(number, None)):
            return
        _signal(worker.pid, signal.SIGKILL, group=True)  # what it left running, should its server have been killed
        for reader in reversed(worker.readers):  # messages first, since each of them drains the output
            reader.drain()
            reader.close()
        worker.writer.close()
        worker.stacks.flush()
        worker.output.flush()
        if server_output:
            worker.deliver(Output(server_output))
        if isinstance(worker.parent, Child):
            self._hand_over_files(worker)
        self._learn_from(worker)
        shutil.rmtree(worker.scratch, ignore_errors=True)
        worker.deliver(Exited(code))

    def _learn_from(self, worker: _Worker) -> None:
        """Read the notes of a worker that has ended. Of two lessons on the same code, the longer is kept."""
        files = read_notes(worker.scratch, "files")
        self.loaded_files |= set(files)
        if worker.is_preloaded or not worker.startup.functions:
            return
        key = _code_key(worker.startup)
        for steps in read_notes(worker.scratch, "imports"):
            if worth_a_server(steps) and (key not in self._lessons or len(steps) > len(self._lessons[key].steps)):
                self._lessons[key] = Lesson(tuple(map(tuple, steps)), files, worker.startup.functions)

    def _shut_down(self) -> None:
        for number in list(self._workers):
            self._kill(number)
            self._on_exit(number, -signal.SIGKILL)
        self._end_servers()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        self._loop.stop()
