"""Every launched process but the first: it starts and watches its own workers as the first host asks."""

import base64
import queue
import socket
import time
from functools import partial

from runner import protocol
from runner.errors import ClusterError, KernrigError
from runner.execute import letters
from runner.execute.agreement import Fingerprint, find_copies, with_paths
from runner.execute.host import Exited, File, Lost, Output, WorkerEvent
from runner.execute.launchers import Launched
from runner.execute.link import BEAT_S, Link, interface_towards, machine_id, own_address
from runner.execute.local import LocalHost
from runner.units import format_duration

_PIECE_BYTES = 1 << 20  # the store takes values of 8 MiB at most
_LEADER = 0
_GRACE_S = 10.0  # the first host knows best who is missing, so it gets the time to say so


class _Follower:
    def __init__(self, launched: Launched, local: LocalHost, ours: Fingerprint, init_s: float) -> None:
        self._launched = launched
        self._local = local
        self._ours = ours
        self._init_s = init_s
        self._patience_s = float("inf")  # until our own relay is up
        self._welcomed = False
        self._paths: dict[str, str] = {}
        self._workers: dict[int, int] = {}  # the leader's numbers to ours
        self._inbox: queue.SimpleQueue[letters.Letter] = queue.SimpleQueue()
        self.link = Link(launched, init_s, self._inbox.put)

    def _forward(self, worker: int, event: WorkerEvent) -> None:
        send = partial(self.link.send, _LEADER)
        match event:
            case Output():
                send(letters.WorkerOutput(worker=worker, text=event.text, is_stack=event.is_stack))
            case Exited():
                send(letters.WorkerExited(worker=worker, code=event.code))
            case Lost():
                send(letters.Leaving(reason=event.reason))
            case File():
                piece_of_file = partial(letters.FilePiece, worker=worker, name=event.path.name)
                with event.path.open("rb") as file:
                    while piece := file.read(_PIECE_BYTES):
                        send(piece_of_file(data=base64.b64encode(piece).decode(), is_last=False))
                send(piece_of_file(data="", is_last=True))
                event.path.unlink()
            case _:
                send(letters.WorkerMessage(worker=worker, message=event))

    def _welcome(self, letter: letters.Welcome) -> None:
        self._welcomed, self._patience_s = True, letter.lost_after_s
        if self._local.interface == "lo":  # we share the first host's node
            self._local.interface = letter.interface
        if self._ours.keys is not None:
            self._paths = dict(zip(letter.paths, self._ours.paths, strict=True))
        else:
            self._paths = find_copies(Fingerprint(paths=letter.paths, sources=letter.sources), letter.anchors)

    def _obey(self, letter: letters.Letter) -> None:
        match letter:
            case letters.Loaded():
                self._patience_s = self._init_s + _GRACE_S
            case letters.Welcome():
                self._welcome(letter)
            case letters.StartWorker():
                self._workers[letter.worker] = self._local.start(letter.startup, partial(self._forward, letter.worker))
            case letters.WorkerMessage(message=message):
                if isinstance(message, protocol.Task):
                    message.benchmark.update(with_paths(message.benchmark, lambda _, path: self._paths.get(path, path)))
                self._local.send(self._workers[letter.worker], message)
            case letters.DumpStack():
                self._local.dump_stack(self._workers[letter.worker])
            case letters.KillWorker():
                self._local.kill(self._workers[letter.worker])
            case letters.Broken():
                raise self._alone(letter.reason)

    def _alone(self, cause: str) -> ClusterError:
        place = f"the first host at {self._launched.address}:{self._launched.port}"
        if self._welcomed:
            return ClusterError(f"lost {place}: {cause}")
        return ClusterError(f"could not join {place} within timeout.init={format_duration(self._init_s)}: {cause}")

    def serve(self) -> tuple[int, str | None]:
        launched, interface = self._launched, interface_towards(self._launched.address)
        self._local.interface = interface
        hello = letters.Hello(
            host=socket.gethostname(),
            machine=machine_id(launched.address),
            node=launched.node,
            size=launched.size,
            address=own_address(interface),
            fingerprint=self._ours,
        )
        self.link.send(_LEADER, hello)
        heard_at = beat_at = time.monotonic()
        while True:
            try:
                letter = self._inbox.get(timeout=BEAT_S / 2)
            except queue.Empty:
                if time.monotonic() - heard_at > self._patience_s:
                    raise self._alone(f"nothing was heard for {format_duration(self._patience_s)}") from None
            else:
                heard_at = time.monotonic()
                if isinstance(letter, letters.Finish):
                    return letter.code, letter.reason
                self._obey(letter)
            if self._welcomed and time.monotonic() - beat_at >= BEAT_S:
                beat_at = time.monotonic()
                self.link.send(_LEADER, letters.Alive())


def follow(launched: Launched, local: LocalHost, ours: Fingerprint, init_s: float) -> int:
    """Serve until the first host has finished, and give its exit code."""
    follower = _Follower(launched, local, ours, init_s)
    try:
        code, reason = follower.serve()
        follower.link.send(_LEADER, letters.Leaving(reason="it has finished"))
    except BaseException as error:
        follower.link.send(_LEADER, letters.Leaving(reason=str(error) or "it was interrupted"))
        raise
    finally:
        follower.link.close()
    if reason:
        failure = KernrigError(reason)
        failure.exit_code = code
        raise failure
    return code
