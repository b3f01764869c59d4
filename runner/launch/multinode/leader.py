"""The first host's side of a launch: it drives every launched process as a Host, and notices when one is lost.

Every rank's heartbeats, samples and logs come here, so this host's work grows with the number of ranks.
"""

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
from runner.launch.multinode.transport import HEARTBEAT_S, Link
from runner.launch.profilers import ELSEWHERE_SUFFIX, reports_folder
from runner.trees import Tree
from runner.units import abridged, format_duration

_EXIT_WAIT_S = 5.0  # for the followers to leave
_MAX_NAMED = 16  # of the ranks and nodes that are missing


class _OwnHost:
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


class _RemoteHost:
    """A follower as a Host: each call becomes a message to it, and its messages become the workers' events."""

    def __init__(self, leader: "Leader", index: int) -> None:
        self.name = f"process {index}"
        self.heard_at = time.monotonic()
        self.gone = threading.Event()  # it has left, is lost, or has yet to join
        self.gone.set()
        self.workers: dict[int, Deliver] = {}
        self._leader = leader
        self._index = index
        self._numbers = itertools.count()
        self._partial_files: dict[int, Path] = {}

    def start(self, startup: Startup, deliver: Deliver) -> int:
        assert startup.name is not None
        number = next(self._numbers)
        self.workers[number] = deliver
        order = messages.StartWorker(worker=number, name=startup.name, spans_hosts=startup.spans_hosts)
        self._leader.link.send(self._index, order)
        if self._leader.lost:
            deliver(Lost(self._leader.lost))
        return number

    def send(self, worker: int, message: protocol.Message) -> None:
        """Send what the host cannot know of a worker's message. It makes the rest anew from its own config."""
        order: messages.HostMessage
        match message:
            case protocol.Join():
                order = messages.JoinGroup(worker=worker, place=protocol.Place(**dict(message)))
            case protocol.Task(name=protocol.CaseName() as name):
                order = messages.RunCase(worker=worker, name=name, work=protocol.Pass(**dict(message)))
            case _:
                order = messages.TellWorker.model_validate({"worker": worker, "message": message})
        self._leader.link.send(self._index, order)

    def dump_stack(self, worker: int) -> None:
        self._leader.link.send(self._index, messages.DumpStack(worker=worker))

    def kill(self, worker: int) -> None:
        self._leader.link.send(self._index, messages.KillWorker(worker=worker))

    def _file_piece(self, piece: messages.FilePiece) -> File | None:
        """Append a piece to the file that is arriving, and return the file once it is whole."""
        worker = piece.worker
        if worker not in self._partial_files:
            self._partial_files[worker] = Path(tempfile.mkdtemp(dir=self._leader.local.scratch)) / Path(piece.name).name
        with self._partial_files[worker].open("ab") as file:
            file.write(base64.b64decode(piece.data))
        return File(self._partial_files.pop(worker)) if piece.is_last else None

    def _kept_file(self, message: messages.FileKept) -> File:
        """Return the file itself where the hosts share their output_dir, and otherwise a note of its place."""
        if (shared := self._leader.reports / message.folder / message.name).is_file():
            return File(shared)
        note = Path(tempfile.mkdtemp(dir=self._leader.local.scratch)) / f"{message.name}{ELSEWHERE_SUFFIX}"
        note.write_text(f"The report has stayed on {self.name}, as {message.path}\n", encoding="utf-8")
        return File(note)

    def receive(self, message: messages.AboutWorker) -> None:
        """Deliver what the host says of one of its workers."""
        event: WorkerEvent | None = None
        match message:
            case messages.WorkerMessage():
                event = message.message
            case messages.WorkerOutput():
                event = Output(message.text, is_stack=message.is_stack)
            case messages.FilePiece():
                event = self._file_piece(message)
            case messages.FileKept():
                event = self._kept_file(message)
            case messages.WorkerExited():
                event = Exited(message.code)
        if event is not None and (deliver := self.workers.get(message.worker)):
            deliver(event)
        if isinstance(event, Exited):
            self.workers.pop(message.worker, None)


class Leader:
    """The first process of a launch. Call `gather` before using its hosts, and `close` at the end."""

    def __init__(self, launched: Launched, key: bytes, local: LocalHost, init_s: float, lost_after_s: float) -> None:
        self.local = local
        self._own = _OwnHost(self)
        self._followers = [_RemoteHost(self, index) for index in range(1, launched.size)]
        self.hosts: list[Host] = [self._own, *self._followers]
        self.nodes = [0] * launched.size  # the number of each one's machine
        self.store = launched.store
        self.lost: str | None = None  # why the run cannot go on
        self._launched = launched
        self._init_s = init_s
        self._lost_after_s = lost_after_s
        self._join_events: queue.SimpleQueue[messages.HostMessage] = queue.SimpleQueue()
        self._closed = threading.Event()
        self.reports = Path()  # where followers leave profilers' reports, if output_dir is shared
        self._has_key = bool(key)
        self._secrets: list[tuple[str, object]] = []  # of this host's command
        self._jobs: list[tuple[Config, Tree | None] | None] = []  # that the others know, by number
        self.link = Link(launched, key, init_s, self._receive)

    def job_number(self, config: Config, tree: Tree | None) -> int:
        """The number by which the followers know a job. One that their own commands do not give is sent to them."""
        for number, known in enumerate(self._jobs):
            if known and known[0] is config and known[1] == tree:
                return number
        assert self._has_key, "a command that makes jobs as it goes has to say so beforehand"
        if any(secret not in self._secrets for secret in secrets_in_use(config)):
            raise ConfigError("each host reads the secrets in `env` from its own command, so a job cannot change them")
        number = len(self._jobs)
        self._broadcast(
            messages.AddJob(
                number=number, config=dump_config(config), tree=tree, files=fingerprint([config]), anchors=anchors()
            )
        )
        self._jobs.append((config, tree))
        return number

    def _broadcast(self, message: messages.HostMessage) -> None:
        for index in range(1, self._launched.size):
            self.link.send(index, message)

    def _receive(self, message: messages.HostMessage) -> None:
        """Act on a message, on the link's thread."""
        index = message.sender or 0
        host = self._followers[index - 1] if 0 < index <= len(self._followers) else None
        if host:
            host.heard_at = time.monotonic()
        if isinstance(message, messages.RelayFailed):
            self._end_run(f"the store at {self._launched.address}:{self._launched.port} failed: {message.reason}")
            for other in self._followers:
                other.gone.set()
        elif isinstance(message, messages.Leaving) and host:
            self._end_run(f"{host.name} has left the run: {message.reason}")
            host.gone.set()
        elif isinstance(message, messages.Hello) and host:
            host.gone.clear()
        if isinstance(message, messages.RelayStarted | messages.Hello | messages.Leaving | messages.RelayFailed):
            self._join_events.put(message)
        elif host and isinstance(message, messages.AboutWorker):
            try:
                host.receive(message)
            except (OSError, ValueError) as error:
                self._end_run(f"cannot keep a file from {host.name}: {error}")

    def _end_run(self, reason: str) -> None:
        """Tell every case that is running, and all later ones, that a host is lost. The first reason stands."""
        self.lost = self.lost or reason
        waiting = list(self._own.workers.values())
        for host in self._followers:
            waiting += list(host.workers.values())
        for deliver in waiting:
            deliver(Lost(self.lost))

    def _watch(self) -> None:
        """Send heartbeats, and end the run if a follower falls silent."""
        while not self._closed.wait(HEARTBEAT_S):
            self._broadcast(messages.Heartbeat())
            now = time.monotonic()
            if any(now - host.heard_at > self._lost_after_s for host in self._followers):
                # Hosts that went together were not last heard in the same instant.
                silent = [
                    host for host in self._followers if now - host.heard_at > self._lost_after_s - 3 * HEARTBEAT_S
                ]
                for host in silent:
                    host.gone.set()
                names = abridged([host.name for host in silent], 8)
                self._end_run(f"lost {names}: nothing was heard for {format_duration(self._lost_after_s)}")

    def _describe_missing(self, hellos: dict[int, messages.Hello]) -> str:
        launched = self._launched
        missing = [str(index) for index in range(1, launched.size) if index not in hellos]
        present = {launched.node, *(hello.node for hello in hellos.values())}
        nodes = [name for node, name in enumerate(launched.nodes) if node not in present]
        names = ", ".join(dict.fromkeys([socket.gethostname(), *(hello.host for hello in hellos.values())]))
        place = f" (on {', '.join(nodes[:_MAX_NAMED])})" if nodes else ""
        listening = f". The store listens on {self.link.listens_on}" if self.link.listens_on else ""
        return (
            f"launched rank {', '.join(missing[:_MAX_NAMED])} of {launched.size}{place} did not join "
            f"within timeout.init={format_duration(self._init_s)}; those on {names} did"
            f"{listening}{self.link.rejected_note}"
        )

    def gather(self, configs: Sequence[Config]) -> None:
        """Wait for every process, and make sure that all were given the same work."""
        ours = fingerprint(configs)
        self.reports = reports_folder(configs[0])
        self._secrets = [secret for config in configs for secret in secrets_in_use(config)]
        hellos = self._await_hellos()
        for index, hello in sorted(hellos.items()):
            if problem := disagreement(ours, hello.fingerprint):
                raise ConfigError(f"{self._followers[index - 1].name} disagrees with the first host: {problem}")

        all_have_configs = all(hello.fingerprint.keys is not None for hello in hellos.values())
        if not (all_have_configs or self._has_key):
            raise ConfigError("another host was started with `resume`, and the first was not")
        self._jobs = [(config, None) if all_have_configs else None for config in configs]

        # Our own address may resolve to loopback, so the way to a peer tells better which interface they all reach.
        other_nodes = (str(hello.address) for index, hello in hellos.items() if self.nodes[index] and hello.address)
        self.local.interface = interface_towards(next(other_nodes, self._launched.address))
        for host in self._followers:
            host.heard_at = time.monotonic()
        self._broadcast(
            messages.Welcome(interface=self.local.interface, paths=ours.paths, lost_after_s=self._lost_after_s)
        )
        threading.Thread(target=self._watch, daemon=True).start()

    def _await_hellos(self) -> dict[int, messages.Hello]:
        """Wait for each follower's Hello, and note its name and its node. Returns them by launched rank."""
        hellos: dict[int, messages.Hello] = {}
        node_numbers = {machine_id(self._launched.address): 0}
        deadline = None  # counted from when our own relay is up
        while len(hellos) < len(self._followers):
            timeout_s = None if deadline is None else max(0.0, deadline - time.monotonic())
            try:
                message = self._join_events.get(timeout=timeout_s)
            except queue.Empty:
                raise ClusterError(self._describe_missing(hellos)) from None
            if self.lost:
                raise ClusterError(self.lost)
            if isinstance(message, messages.RelayStarted):
                deadline = time.monotonic() + self._init_s
            elif isinstance(message, messages.Hello):
                index = message.sender or 0
                if index in hellos or message.size != self._launched.size:
                    raise ConfigError(f"{message.host} says that it is rank {index} of {message.size}, which cannot be")
                hellos[index] = message
                self.nodes[index] = node_numbers.setdefault(message.machine, len(node_numbers))
                self._followers[index - 1].name = f"{message.host} (launched rank {index})"
        return hellos

    def close(self, exit_code: int, reason: str | None) -> None:
        """Tell the followers to exit with this code, and wait for them.

        They leave only now, since a launcher ends every process once one of them has failed.
        """
        self._closed.set()
        try:
            # This node's own go last: their launcher may hold the store, which the others still have to read.
            for on_this_node in (False, True):
                indexes = [index for index in range(1, len(self.nodes)) if (self.nodes[index] == 0) == on_this_node]
                for index in indexes:
                    self.link.send(index, messages.Finish(code=exit_code, reason=reason))
                deadline = time.monotonic() + _EXIT_WAIT_S
                for index in indexes:
                    self._followers[index - 1].gone.wait(max(0.0, deadline - time.monotonic()))
        except Terminated:  # by the launcher, for that failure; ours is still to be told
            pass
        with contextlib.suppress(OSError, Terminated):
            self.link.close()
