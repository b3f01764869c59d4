"""What the supervisors of one launch tell each other. No letter but AddJob has room for code or for a setting."""

from functools import cache
from ipaddress import IPv4Address
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from runner.launch.multinode.handshake import Fingerprint
from runner.protocol import CaseName, Connect, Message, Pass, Ping, Place, Probe, Quit
from runner.results.records import Record
from runner.trees import Tree


class HostMessage(Record):
    identifiers = frozenset({"type"})

    sender: int | None = None  # the launched process's index; None from this process's own relay


class Loaded(HostMessage):
    """The relay is up."""

    type: Literal["loaded"] = "loaded"


class Broken(HostMessage):
    """The store cannot be reached."""

    type: Literal["broken"] = "broken"
    reason: str


class Hello(HostMessage):
    identifiers = frozenset({"type", "machine", "address"})

    type: Literal["hello"] = "hello"
    host: str
    machine: str
    node: int | None  # as Slurm numbers them
    size: int
    address: IPv4Address | None
    fingerprint: Fingerprint


class Welcome(HostMessage):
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


class Alive(HostMessage):
    type: Literal["alive"] = "alive"


class Finish(HostMessage):
    type: Literal["finish"] = "finish"
    code: int = Field(ge=0, le=255)
    reason: str | None


class Leaving(HostMessage):
    type: Literal["leaving"] = "leaving"
    reason: str


class AboutWorker(HostMessage):
    worker: int  # as the first host numbers them


class StartWorker(AboutWorker):
    identifiers = frozenset({"type", "name"})

    type: Literal["start"] = "start"
    name: CaseName
    spans_hosts: bool


class JoinGroup(AboutWorker):
    type: Literal["join"] = "join"
    place: Place


class RunCase(AboutWorker):
    identifiers = frozenset({"type", "name"})

    type: Literal["case"] = "case"
    name: CaseName
    work: Pass


class Prompt(AboutWorker):
    """A message for the worker that has no content."""

    type: Literal["prompt"] = "prompt"
    message: Annotated[Probe | Connect | Ping | Quit, Field(discriminator="type")]


class DumpStack(AboutWorker):
    type: Literal["dump_stack"] = "dump_stack"


class KillWorker(AboutWorker):
    type: Literal["kill"] = "kill"


class WorkerMessage(AboutWorker):
    """From the worker."""

    type: Literal["message"] = "message"
    message: Message


class WorkerOutput(AboutWorker):
    type: Literal["output"] = "output"
    text: str
    is_stack: bool


class FilePiece(AboutWorker):
    identifiers = frozenset({"type", "data"})

    type: Literal["file"] = "file"
    name: str
    data: str  # in base 64
    is_last: bool


class FileKept(AboutWorker):
    """A file that must not cross the network. It lies in `<output_dir>/.reports/<folder>`."""

    type: Literal["kept"] = "kept"
    folder: str = Field(pattern="^[0-9a-f]{32}$")
    name: str = Field(pattern=r"^\w[\w.-]*$")
    path: str  # in full, to tell the user


class WorkerExited(AboutWorker):
    type: Literal["exited"] = "exited"
    code: int


_OfHosts = Hello | Welcome | AddJob | Alive | Finish | Leaving
_ToWorkers = StartWorker | JoinGroup | RunCase | Prompt | DumpStack | KillWorker
_FromWorkers = WorkerMessage | WorkerOutput | FilePiece | FileKept | WorkerExited


@cache
def _adapter() -> TypeAdapter[HostMessage]:
    return TypeAdapter(Annotated[_OfHosts | _ToWorkers | _FromWorkers, Field(discriminator="type")])


def read_letter(line: bytes) -> HostMessage:
    """Raises ValueError."""
    return _adapter().validate_json(line)
