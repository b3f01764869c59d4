"""What a supervisor needs of a host, its own or another: workers, and what happens to them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from runner.protocol import CaseName, Message
from runner.results.records import Record


class Startup(Record):
    """How to start one worker."""

    name: CaseName | None = None  # what another host is sent in its place
    env: dict[str, str | None] = {}
    python: str | None = None  # None is the host's own
    profile: dict[str, Any] | None = None  # in profile mode the worker is started by exec, under the tool if any
    on_gpu: bool = False
    spans_hosts: bool = False


@dataclass(frozen=True)
class Output:
    text: str
    is_stack: bool = False


@dataclass(frozen=True)
class File:
    """Something that a worker left behind, now the receiver's to move."""

    path: Path
    is_private: bool = False  # it can hold secrets that cannot be redacted


@dataclass(frozen=True)
class Exited:
    """A worker's last event. A negative code is a signal."""

    code: int


@dataclass(frozen=True)
class Lost:
    reason: str


WorkerEvent = Message | Output | File | Exited | Lost
Deliver = Callable[[WorkerEvent], None]


class Host(Protocol):
    """No method blocks. Events arrive on another thread."""

    def start(self, startup: Startup, deliver: Deliver) -> int:
        """Gives the number by which the other methods know the worker."""

    def send(self, worker: int, message: Message) -> None: ...

    def dump_stack(self, worker: int) -> None: ...

    def kill(self, worker: int) -> None: ...
