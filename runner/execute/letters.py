"""What the supervisors of one launch tell each other."""

from functools import cache
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from runner.execute.agreement import Fingerprint
from runner.execute.host import Startup
from runner.protocol import Message
from runner.results.records import Record


class Letter(Record):
    sender: int | None = None  # the launched process's index; None from this process's own relay


class Loaded(Letter):
    """The relay is up."""

    type: Literal["loaded"] = "loaded"


class Broken(Letter):
    """The store cannot be reached."""

    type: Literal["broken"] = "broken"
    reason: str


class Hello(Letter):
    type: Literal["hello"] = "hello"
    host: str
    machine: str
    node: int | None  # as Slurm numbers them
    size: int
    address: str | None
    fingerprint: Fingerprint


class Welcome(Letter):
    type: Literal["welcome"] = "welcome"
    interface: str | None
    anchors: list[str]
    paths: list[str]
    sources: dict[str, str]
    lost_after_s: float


class Alive(Letter):
    type: Literal["alive"] = "alive"


class Finish(Letter):
    type: Literal["finish"] = "finish"
    code: int
    reason: str | None


class Leaving(Letter):
    type: Literal["leaving"] = "leaving"
    reason: str


class AboutWorker(Letter):
    worker: int  # as the first host numbers them


class StartWorker(AboutWorker):
    type: Literal["start"] = "start"
    startup: Startup


class DumpStack(AboutWorker):
    type: Literal["dump_stack"] = "dump_stack"


class KillWorker(AboutWorker):
    type: Literal["kill"] = "kill"


class WorkerMessage(AboutWorker):
    """To the worker if the first host sends it, and else from it."""

    type: Literal["message"] = "message"
    message: Message


class WorkerOutput(AboutWorker):
    type: Literal["output"] = "output"
    text: str
    is_stack: bool


class FilePiece(AboutWorker):
    type: Literal["file"] = "file"
    name: str
    data: str  # in base 64
    is_last: bool


class WorkerExited(AboutWorker):
    type: Literal["exited"] = "exited"
    code: int


_OfHosts = Loaded | Broken | Hello | Welcome | Alive | Finish | Leaving
_OfWorkers = StartWorker | DumpStack | KillWorker | WorkerMessage | WorkerOutput | FilePiece | WorkerExited


@cache
def _adapter() -> TypeAdapter[Letter]:
    return TypeAdapter(Annotated[_OfHosts | _OfWorkers, Field(discriminator="type")])


def read_letter(line: bytes) -> Letter:
    """Raises ValueError."""
    return _adapter().validate_json(line)
