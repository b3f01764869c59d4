"""The messages between the supervisors of one launch.

None but AddJob has room for code or for a setting: a host is told which of its own cases to run.
"""

from functools import cache
from ipaddress import IPv4Address
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from runner.launch.multinode.handshake import Fingerprint
from runner.protocol import CaseName, Connect, Message, Pass, Ping, Place, Probe, Quit
from runner.results.records import Record
from runner.trees import Tree


class HostMessage(Record):
    """The base of every message between hosts."""

    identifiers = frozenset({"type"})

    sender: int | None = None  # the launched process's index; None from this process's own relay


class RelayStarted(HostMessage):
    """This process's own relay has imported torch, so the time to join can be counted."""

    type: Literal["loaded"] = "loaded"


class RelayFailed(HostMessage):
    """This process's own relay cannot reach the store, or what came from there cannot be used."""

    type: Literal["broken"] = "broken"
    reason: str


class Hello(HostMessage):
    """A follower's first message: which host it is, and what its command has given it to do."""

    identifiers = frozenset({"type", "machine", "address"})

    type: Literal["hello"] = "hello"
    host: str
    machine: str
    node: int | None  # as Slurm numbers them
    size: int
    address: IPv4Address | None
    fingerprint: Fingerprint


class Welcome(HostMessage):
    """The leader's answer to Hello, once all hosts have joined and agree."""

    type: Literal["welcome"] = "welcome"
    interface: str | None
    paths: list[str]
    lost_after_s: float


class AddJob(HostMessage):
    """A job that the receiver's own command does not give. It is taken only from a holder of the key."""

    type: Literal["job"] = "job"
    number: int
    config: dict[str, Any]  # the receiver fills in its own secrets
    tree: Tree | None
    files: Fingerprint
    anchors: list[str]


class Heartbeat(HostMessage):
    """A sign of life, which the leader and each follower send each other."""

    type: Literal["alive"] = "alive"


class Finish(HostMessage):
    """The leader's last message, with the code that all hosts exit with."""

    type: Literal["finish"] = "finish"
    code: int = Field(ge=0, le=255)
    reason: str | None


class Leaving(HostMessage):
    """A follower's last message, at the end of the run or when it fails."""

    type: Literal["leaving"] = "leaving"
    reason: str


class AboutWorker(HostMessage):
    """The base of the messages for or from one of a follower's workers."""

    worker: int  # as the first host numbers them


class StartWorker(AboutWorker):
    """An order to start a worker for a case, or for a probe of the machine."""

    identifiers = frozenset({"type", "name"})

    type: Literal["start"] = "start"
    name: CaseName
    spans_hosts: bool


class JoinGroup(AboutWorker):
    """An order to make a worker a rank of its group."""

    type: Literal["join"] = "join"
    place: Place


class RunCase(AboutWorker):
    """An order to run one pass of a case."""

    identifiers = frozenset({"type", "name"})

    type: Literal["case"] = "case"
    name: CaseName
    work: Pass


class TellWorker(AboutWorker):
    """A message for the worker that has no content, and so is passed on as it is."""

    type: Literal["prompt"] = "prompt"
    message: Annotated[Probe | Connect | Ping | Quit, Field(discriminator="type")]


class DumpStack(AboutWorker):
    type: Literal["dump_stack"] = "dump_stack"


class KillWorker(AboutWorker):
    type: Literal["kill"] = "kill"


class WorkerMessage(AboutWorker):
    """A worker's own message, passed on to the leader."""

    type: Literal["message"] = "message"
    message: Message


class WorkerOutput(AboutWorker):
    """What a worker has printed, or a dump of its stack."""

    type: Literal["output"] = "output"
    text: str
    is_stack: bool


class FilePiece(AboutWorker):
    """A piece of a file that a worker has left, such as a trace."""

    identifiers = frozenset({"type", "data"})

    type: Literal["file"] = "file"
    name: str
    data: str  # in base 64
    is_last: bool


class FileKept(AboutWorker):
    """The place of a file that must not cross the network: `<output_dir>/.reports/<folder>`."""

    type: Literal["kept"] = "kept"
    folder: str = Field(pattern="^[0-9a-f]{32}$")
    name: str = Field(pattern=r"^\w[\w.-]*$")
    path: str  # in full, to tell the user


class WorkerExited(AboutWorker):
    type: Literal["exited"] = "exited"
    code: int


_OfHosts = Hello | Welcome | AddJob | Heartbeat | Finish | Leaving
_ToWorkers = StartWorker | JoinGroup | RunCase | TellWorker | DumpStack | KillWorker
_FromWorkers = WorkerMessage | WorkerOutput | FilePiece | FileKept | WorkerExited


@cache
def _adapter() -> TypeAdapter[HostMessage]:
    return TypeAdapter(Annotated[_OfHosts | _ToWorkers | _FromWorkers, Field(discriminator="type")])


def parse_message(payload: bytes) -> HostMessage:
    """Parse the JSON of a message from another host. Raises ValueError if it is none."""
    return _adapter().validate_json(payload)
