"""Every launched process but the first: it starts and watches its own workers as the first host asks."""

import base64
import queue
import socket
import time
from functools import partial

from runner import protocol
from runner.errors import ClusterError, KernrigError
from runner.execute.agreement import Fingerprint, find_copies, path_slots
from runner.execute.host import Event, Exited, File, Launch, Lost, Output
from runner.execute.launchers import Launched
from runner.execute.link import BEAT_S, Link, Note, interface_towards, own_address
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
        self._inbox: queue.SimpleQueue[Note] = queue.SimpleQueue()
        self.link = Link(launched, init_s, self._inbox.put)

    def _forward(self, worker: int, event: Event) -> None:
        send = partial(self.link.send, _LEADER, worker=worker)
        match event:
            case Output():
                send("output", text=event.text, is_stack=event.is_stack)
            case Exited():
                send("exited", code=event.code)
            case Lost():
                self.link.send(_LEADER, "leaving", reason=event.reason)
            case File():
                with event.path.open("rb") as file:
                    while piece := file.read(_PIECE_BYTES):
                        send("file", name=event.path.name, data=base64.b64encode(piece).decode(), last=False)
                send("file", name=event.path.name, data="", last=True)
                event.path.unlink()
            case _:
                send("message", message=event.model_dump_json())

    def _welcome(self, note: Note) -> None:
        self._welcomed, self._patience_s = True, note["lost_after_s"]
        if self._local.interface == "lo":  # we share the first host's node
            self._local.interface = note["interface"]
        if self._ours.keys is not None:
            self._paths = dict(zip(note["paths"], self._ours.paths, strict=True))
        else:
            self._paths = find_copies(Fingerprint(paths=note["paths"], sources=note["sources"]), note["anchors"])

    def _obey(self, note: Note) -> None:
        match note["kind"]:
            case "loaded":
                self._patience_s = self._init_s + _GRACE_S
            case "welcome":
                self._welcome(note)
            case "start":
                deliver = partial(self._forward, note["worker"])
                self._workers[note["worker"]] = self._local.start(Launch.model_validate(note["launch"]), deliver)
            case "send":
                message = protocol.decode(note["message"])
                for owner, key in list(path_slots(message.benchmark)) if isinstance(message, protocol.Task) else ():
                    owner[key] = self._paths.get(owner[key], owner[key])
                self._local.send(self._workers[note["worker"]], message)
            case "dump_stack":
                self._local.dump_stack(self._workers[note["worker"]])
            case "kill":
                self._local.kill(self._workers[note["worker"]])
            case "broken":
                raise self._alone(note["reason"])

    def _alone(self, cause: str) -> ClusterError:
        place = f"the first host at {self._launched.address}:{self._launched.port}"
        if self._welcomed:
            return ClusterError(f"lost {place}: {cause}")
        return ClusterError(f"could not join {place} within timeout.init={format_duration(self._init_s)}: {cause}")

    def serve(self) -> tuple[int, str | None]:
        launched, interface = self._launched, interface_towards(self._launched.address)
        self._local.interface = interface
        place = {"host": socket.gethostname(), "node": launched.node, "size": launched.size}
        self.link.send(_LEADER, "hello", address=own_address(interface), fingerprint=self._ours.model_dump(), **place)
        heard_at = beat_at = time.monotonic()
        while True:
            try:
                note = self._inbox.get(timeout=BEAT_S / 2)
            except queue.Empty:
                if time.monotonic() - heard_at > self._patience_s:
                    raise self._alone(f"nothing was heard for {format_duration(self._patience_s)}") from None
            else:
                heard_at = time.monotonic()
                if note["kind"] == "finish":
                    return note["code"], note["reason"]
                self._obey(note)
            if self._welcomed and time.monotonic() - beat_at >= BEAT_S:
                beat_at = time.monotonic()
                self.link.send(_LEADER, "beat")


def follow(launched: Launched, local: LocalHost, ours: Fingerprint, init_s: float) -> int:
    """Serve until the first host has finished, and give its exit code."""
    follower = _Follower(launched, local, ours, init_s)
    try:
        code, reason = follower.serve()
        follower.link.send(_LEADER, "leaving", reason="it has finished")
    except BaseException as error:
        follower.link.send(_LEADER, "leaving", reason=str(error) or "it was interrupted")
        raise
    finally:
        follower.link.close()
    if reason:
        failure = KernrigError(reason)
        failure.exit_code = code
        raise failure
    return code
