"""JSON messages between the supervisors of one launch, through a relay child that holds torch's store."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import psutil

from runner.execute.launchers import Launched
from runner.execute.letters import Broken, Letter, read_letter
from runner.execute.variables import worker_command, worker_environment

BEAT_S = 1.0
_FLUSH_S = 2.0


def lost_after_s(op_s: float) -> float:
    """How long a host may be silent. It follows timeout.op, but a loaded host needs some seconds, and the loss must
    be known before a group stops waiting for its workers to end, or the case would be stored as their failure."""
    return min(max(op_s, 8.0), 30.0)


def interface_towards(address: str) -> str | None:
    """The interface that leads to `address`. gloo would go by the host's name, which often means loopback."""
    with contextlib.suppress(OSError):
        family, _, _, _, target = socket.getaddrinfo(address, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # only looks up the route; nothing is sent
            own = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(found.address.partition("%")[0] == own for found in addresses):
                return name
    return None


def own_address(interface: str | None) -> str | None:
    addresses = psutil.net_if_addrs().get(interface or "", [])
    return next((found.address for found in addresses if found.family == socket.AF_INET), None)


def machine_id(first_host: str) -> str:
    """The same for processes that share a kernel and a network, in whatever containers they run.

    Launchers often do not tell who shares a node, and host names can be alike or differ for no such reason.
    """
    try:
        kernel = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        kernel = socket.gethostname()
    return f"{kernel} {own_address(interface_towards(first_host))}"  # clones of a running machine share the rest


class Link:
    """`receive` is called on another thread."""

    def __init__(self, launched: Launched, timeout_s: float, receive: Callable[[Letter], None]) -> None:
        self._index = launched.index
        self._receive = receive
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._relay = subprocess.Popen(
                worker_command(
                    "relay", json.dumps({**asdict(launched), "nodes": [], "timeout_s": timeout_s}), theirs.fileno()
                ),
                env=worker_environment({}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    def _read(self) -> None:
        with contextlib.suppress(OSError), self._channel.makefile("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):
                    self._receive(read_letter(line))
        self._receive(Broken(reason="its relay has ended"))

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (line := self._outbox.get()) is not None:
                self._channel.sendall(line)
            self._channel.shutdown(socket.SHUT_WR)

    def send(self, target: int, letter: Letter) -> None:
        signed = letter.model_copy(update={"sender": self._index})
        self._outbox.put(b"%d %s\n" % (target, signed.model_dump_json().encode()))

    def close(self) -> None:
        """Give what is still to be sent a moment."""
        self._outbox.put(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._relay.wait(_FLUSH_S)
        self._relay.kill()
        self._relay.wait()
        self._channel.close()
