"""The first host's side of a launch: every launched process as a Host, and the watch on the others."""

import base64
import contextlib
import itertools
import queue
import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from runner import protocol
from runner.config.schema import Config
from runner.config.stored import dump_config, secrets_in_use
from runner.errors import ClusterError, ConfigError, Terminated
from runner.launch.host import Deliver, Exited, File, Host, LocalHost, Lost, Output, Startup, WorkerEvent
from runner.launch.multinode import messages
from runner.launch.multinode.detect import Launched, interface_towards, machine_id
from runner.launch.multinode.handshake import anchors, disagreement, fingerprint
from runner.launch.multinode.transport import BEAT_S, Link
from runner.launch.profilers import ELSEWHERE_SUFFIX, reports_folder
from runner.trees import Tree
from runner.units import abridged, format_duration

_FAREWELL_S = 5.0


class OwnHost:
    """The first host's workers, whose case also ends when another host is lost."""

    def __init__(self, leader: "Leader") -> None:
        self.workers: dict[object, Deliver] = {}
        self._leader = leader

    def start(self, startup: Startup, deliver: Deliver) -> int:
        key = object()

        def pass_on(event: WorkerEvent) -> None:
            if isinstance(event, Exited):
                self.workers.pop(key, None)
            deliver(event)

        self.workers[key] = deliver
        if self._leader.lost:
            deliver(Lost(self._leader.lost))
        return self._leader.local.start(startup, pass_on)

    def send(self, worker: int, message: protocol.Message) -> None:
        self._leader.local.send(worker, message)

    def dump_stack(self, worker: int) -> None:
        self._leader.local.dump_stack(worker)

    def kill(self, worker: int) -> None:
        self._leader.local.kill(worker)


class RemoteHost:
    def __init__(self, leader: "Leader", index: int) -> None:
        self.name = f"process {index}"
        self.heard_at = time.monotonic()
        self.gone = threading.Event()  # it has left, is lost, or has yet to join
        self.gone.set()
        self.workers: dict[int, Deliver] = {}
        self._leader = leader
        self._index = index
        self._numbers = itertools.count()
        self._arriving: dict[int, Path] = {}

    def start(self, startup: Startup, deliver: Deliver) -> int:
        assert startup.name is not None
        number = next(self._numbers)
        self.workers[number] = deliver
        letter = messages.StartWorker(worker=number, name=startup.name, spans_hosts=startup.spans_hosts)
        self._leader.link.send(self._index, letter)
        if self._leader.lost:
            deliver(Lost(self._leader.lost))
        return number

    def send(self, worker: int, message: protocol.Message) -> None:
        """Only what the host cannot know is sent. It makes the message anew from its own config."""
        letter: messages.HostMessage
        match message:
            case protocol.Join():
                letter = messages.JoinGroup(worker=worker, place=protocol.Place(**dict(message)))
            case protocol.Task(name=protocol.CaseName() as name):
                letter = messages.RunCase(worker=worker, name=name, work=protocol.Pass(**dict(message)))
            case _:
                letter = messages.Prompt.model_validate({"worker": worker, "message": message})
        self._leader.link.send(self._index, letter)

    def dump_stack(self, worker: int) -> None:
        self._leader.link.send(self._index, messages.DumpStack(worker=worker))

    def kill(self, worker: int) -> None:
        self._leader.link.send(self._index, messages.KillWorker(worker=worker))

    def _file_piece(self, piece: messages.FilePiece) -> File | None:
        worker = piece.worker
        if worker not in self._arriving:
            self._arriving[worker] = Path(tempfile.mkdtemp(dir=self._leader.local.scratch)) / Path(piece.name).name
        with self._arriving[worker].open("ab") as file:
            file.write(base64.b64decode(piece.data))
        return File(self._arriving.pop(worker)) if piece.is_last else None

    def _kept_file(self, letter: messages.FileKept) -> File:
        """The file itself where the hosts share their output_dir, and otherwise a note of its place."""
        if (shared := self._leader.reports / letter.folder / letter.name).is_file():
            return File(shared)
        note = Path(tempfile.mkdtemp(dir=self._leader.local.scratch)) / f"{letter.name}{ELSEWHERE_SUFFIX}"
        note.write_text(f"The report has stayed on {self.name}, as {letter.path}\n", encoding="utf-8")
        return File(note)

    def receive(self, letter: messages.AboutWorker) -> None:
        event: WorkerEvent | None = None
        match letter:
            case messages.WorkerMessage():
                event = letter.message
            case messages.WorkerOutput():
                event = Output(letter.text, letter.is_stack)
            case messages.FilePiece():
                event = self._file_piece(letter)
            case messages.FileKept():
                event = self._kept_file(letter)
            case messages.WorkerExited():
                event = Exited(letter.code)
        if event is not None and (deliver := self.workers.get(letter.worker)):
            deliver(event)
        if isinstance(event, Exited):
            self.workers.pop(letter.worker, None)


class Leader:
    def __init__(self, launched: Launched, key: bytes, local: LocalHost, init_s: float, lost_after_s: float) -> None:
        self.local = local
        self._own = OwnHost(self)
        self._others = [RemoteHost(self, index) for index in range(1, launched.size)]
        self.hosts: list[Host] = [self._own, *self._others]
        self.nodes = [0] * launched.size  # the number of each one's machine
        self.store = launched.store
        self.lost: str | None = None
        self._launched = launched
        self._init_s = init_s
        self._lost_after_s = lost_after_s
        self._greetings: queue.SimpleQueue[messages.HostMessage] = queue.SimpleQueue()
        self._closed = threading.Event()
        self.reports = Path()
        self._has_key = bool(key)
        self._secrets: list[tuple[str, object]] = []  # of this host's command
        self._jobs: list[tuple[Config, Tree | None] | None] = []  # that the others know, by number
        self.link = Link(launched, key, init_s, self._receive)

    def job_number(self, config: Config, tree: Tree | None) -> int:
        for number, known in enumerate(self._jobs):
            if known and known[0] is config and known[1] == tree:
                return number
        assert self._has_key, "a command that makes jobs as it goes has to say so beforehand"
        if any(secret not in self._secrets for secret in secrets_in_use(config)):
            raise ConfigError("each host reads the secrets in `env` from its own command, so a job cannot change them")
        data, files = dump_config(config), fingerprint([config])
        letter = messages.AddJob(number=len(self._jobs), config=data, tree=tree, files=files, anchors=anchors())
        for index in range(1, self._launched.size):
            self.link.send(index, letter)
        self._jobs.append((config, tree))
        return letter.number

    def _receive(self, letter: messages.HostMessage) -> None:
        index = letter.sender or 0
        host = self._others[index - 1] if 0 < index <= len(self._others) else None
        if host:
            host.heard_at = time.monotonic()
        if isinstance(letter, messages.Broken):
            self._lose(f"the store at {self._launched.address}:{self._launched.port} failed: {letter.reason}")
            for other in self._others:
                other.gone.set()
        elif isinstance(letter, messages.Leaving) and host:
            self._lose(f"{host.name} has left the run: {letter.reason}")
            host.gone.set()
        elif isinstance(letter, messages.Hello) and host:
            host.gone.clear()
        if isinstance(letter, messages.Loaded | messages.Hello | messages.Leaving | messages.Broken):
            self._greetings.put(letter)
        elif host and isinstance(letter, messages.AboutWorker):
            try:
                host.receive(letter)
            except (OSError, ValueError) as error:
                self._lose(f"cannot keep a file from {host.name}: {error}")

    def _lose(self, reason: str) -> None:
        self.lost = self.lost or reason
        waiting = list(self._own.workers.values())
        for host in self._others:
            waiting += list(host.workers.values())
        for deliver in waiting:
            deliver(Lost(self.lost))

    def _watch(self) -> None:
        while not self._closed.wait(BEAT_S):
            for index in range(1, self._launched.size):
                self.link.send(index, messages.Alive())
            now = time.monotonic()
            if any(now - host.heard_at > self._lost_after_s for host in self._others):
                # Hosts that went together were not last heard in the same instant.
                silent = [host for host in self._others if now - host.heard_at > self._lost_after_s - 3 * BEAT_S]
                for host in silent:
                    host.gone.set()
                names = abridged([host.name for host in silent], 8)
                self._lose(f"lost {names}: nothing was heard for {format_duration(self._lost_after_s)}")

    def _absent(self, hellos: dict[int, messages.Hello]) -> str:
        launched = self._launched
        missing = [str(index) for index in range(1, launched.size) if index not in hellos]
        present = {launched.node, *(hello.node for hello in hellos.values())}
        nodes = [name for node, name in enumerate(launched.nodes) if node not in present]
        names = ", ".join(dict.fromkeys([socket.gethostname(), *(hello.host for hello in hellos.values())]))
        place = f" (on {', '.join(nodes[:16])})" if nodes else ""
        listening = f". The store listens on {self.link.listens_on}" if self.link.listens_on else ""
        return (
            f"launched rank {', '.join(missing[:16])} of {launched.size}{place} did not join "
            f"within timeout.init={format_duration(self._init_s)}; those on {names} did{listening}{self.link.remark}"
        )

    def gather(self, configs: Sequence[Config]) -> None:
        """Wait for every process, and make sure that all were given the same work."""
        ours, self.reports = fingerprint(configs), reports_folder(configs[0])
        self._secrets = [secret for config in configs for secret in secrets_in_use(config)]
        hellos: dict[int, messages.Hello] = {}
        numbers = {machine_id(self._launched.address): 0}
        deadline = None  # counted from when our own relay is up
        while len(hellos) < len(self._others):
            try:
                letter = self._greetings.get(timeout=deadline and max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                raise ClusterError(self._absent(hellos)) from None
            if self.lost:
                raise ClusterError(self.lost)
            if isinstance(letter, messages.Loaded):
                deadline = time.monotonic() + self._init_s
            elif isinstance(letter, messages.Hello):
                index = letter.sender or 0
                if index in hellos or letter.size != self._launched.size:
                    raise ConfigError(f"{letter.host} says that it is rank {index} of {letter.size}, which cannot be")
                hellos[index] = letter
                self.nodes[index] = numbers.setdefault(letter.machine, len(numbers))
                self._others[index - 1].name = f"{letter.host} (launched rank {index})"
        for index, hello in sorted(hellos.items()):
            if problem := disagreement(ours, hello.fingerprint):
                raise ConfigError(f"{self._others[index - 1].name} disagrees with the first host: {problem}")
        is_known = all(hello.fingerprint.keys is not None for hello in hellos.values())
        if not (is_known or self._has_key):
            raise ConfigError("another host was started with `resume`, and the first was not")
        self._jobs = [(config, None) if is_known else None for config in configs]
        # Our own address may resolve to loopback, so the way to a peer tells better which interface they all reach.
        distant = (str(hello.address) for index, hello in hellos.items() if self.nodes[index] and hello.address)
        self.local.interface = interface_towards(next(distant, self._launched.address))
        welcome = messages.Welcome(interface=self.local.interface, paths=ours.paths, lost_after_s=self._lost_after_s)
        for index, host in enumerate(self._others, 1):
            host.heard_at = time.monotonic()
            self.link.send(index, welcome)
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self, exit_code: int, reason: str | None) -> None:
        """The others leave only now, since a launcher ends every process once one of them has failed."""
        self._closed.set()
        try:
            # This node's own go last: their launcher may hold the store, which the others still have to read.
            for on_this_node in (False, True):
                told = [i for i, node in enumerate(self.nodes) if i and (node == 0) == on_this_node]
                for index in told:
                    self.link.send(index, messages.Finish(code=exit_code, reason=reason))
                deadline = time.monotonic() + _FAREWELL_S
                for index in told:
                    self._others[index - 1].gone.wait(max(0.0, deadline - time.monotonic()))
        except Terminated:  # by the launcher, for that failure; ours is still to be told
            pass
        with contextlib.suppress(OSError, Terminated):
            self.link.close()
