"""Letters between the supervisors of one launch, through a relay child that holds torch's store."""

import contextlib
import json
import queue
import socket
import subprocess
import threading
from collections.abc import Callable
from dataclasses import asdict

from runner.errors import ClusterError
from runner.execute.addresses import listening_address
from runner.execute.launchers import Launched
from runner.execute.letters import Broken, Finish, Hello, Leaving, Letter, Loaded, read_letter
from runner.execute.signing import KEY_VARIABLE, Signer
from runner.execute.variables import worker_command, worker_environment
from runner.units import counted

BEAT_S = 1.0
_FLUSH_S = 2.0


def lost_after_s(op_s: float) -> float:
    """How long a host may be silent. It follows timeout.op, but a loaded host needs some seconds, and the loss must
    be known before a group stops waiting for its workers to end, or the case would be stored as their failure."""
    return min(max(op_s, 8.0), 30.0)


class Link:
    """`receive` is called on another thread."""

    def __init__(self, launched: Launched, key: bytes, timeout_s: float, receive: Callable[[Letter], None]) -> None:
        self.listens_on = listening_address(launched.address) if launched.serves else None
        self._signer = Signer(key, launched.index)
        self._receive = receive
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._channel, theirs = socket.socketpair()
        settings = {**asdict(launched), "nodes": [], "timeout_s": timeout_s, "listens_on": self.listens_on}
        with theirs:
            self._relay = subprocess.Popen(
                worker_command("relay", json.dumps(settings), theirs.fileno()),
                env=worker_environment({}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    @property
    def remark(self) -> str:
        """A sentence to add where the hosts have not found each other."""
        if not (count := self._signer.rejected):
            return ""
        return f". {counted(count, 'message')} came from a process with another {KEY_VARIABLE} or version of kernrig"

    def _opened(self, line: bytes) -> Letter | None:
        try:
            if not (opened := self._signer.open(line)):
                return None
            letter = read_letter(opened.payload).model_copy(update={"sender": opened.sender})
        except ClusterError as error:
            return Broken(reason=str(error))
        except ValueError:
            return Broken(reason="a message came that this version of kernrig does not send")
        return letter if opened.is_fresh or isinstance(letter, Hello | Leaving | Finish) else None

    def _read(self) -> None:
        with contextlib.suppress(OSError), self._channel.makefile("rb") as lines:
            for line in lines:
                word, _, rest = line.removesuffix(b"\n").partition(b" ")
                if word == b"loaded":
                    self._receive(Loaded())
                elif word == b"broken":
                    self._receive(Broken(reason=rest.decode(errors="replace")))
                elif letter := self._opened(rest):
                    self._receive(letter)
        self._receive(Broken(reason="its relay has ended"))

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (line := self._outbox.get()) is not None:
                self._channel.sendall(line)
            self._channel.shutdown(socket.SHUT_WR)

    def send(self, target: int, letter: Letter) -> None:
        payload = letter.redacted().model_dump_json().encode()
        with self._signer.lock:
            for line in self._signer.seal(target, payload):
                self._outbox.put(b"%d %s\n" % (target, line))

    def close(self) -> None:
        """Give what is still to be sent a moment."""
        self._outbox.put(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._relay.wait(_FLUSH_S)
        self._relay.kill()
        self._relay.wait()
        self._channel.close()
