"""Carrying signed messages between the supervisors of one launch, through a relay child that holds torch's store.

No message can be forged, changed, repeated or left out unnoticed. It travels as one or more lines of `<HMAC> <sender>
<sender's nonce> <receiver's nonce> <number> <+ or .> <piece of the message>`. Each process draws a nonce, so a line
from another launch is of no use in this one. Without a key the HMAC has the empty one, which tells kernrig's lines from
others but proves nothing.
"""

import contextlib
import hmac
import json
import queue
import secrets
import socket
import subprocess
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import NamedTuple

from runner.errors import ClusterError, ConfigError
from runner.framing import decode_output, frame, read_frames
from runner.launch.multinode.detect import Launched, listening_address
from runner.launch.multinode.messages import (
    Finish,
    Hello,
    HostMessage,
    Leaving,
    RelayFailed,
    RelayStarted,
    parse_message,
)
from runner.launch.runtime import KEY_VARIABLE, worker_command, worker_environment
from runner.units import counted

KEY_CURE = f"Give all hosts the same {KEY_VARIABLE}, for example with: export {KEY_VARIABLE}=$(openssl rand -hex 32)"
_MIN_KEY_LENGTH = 16  # anybody who has seen one line can try keys at leisure
_PIECE_BYTES = 4 << 20  # the store takes values of 8 MiB at most
_UNKNOWN_NONCE = b"-"
HEARTBEAT_S = 1.0
_FLUSH_S = 2.0  # for what is still to be sent when the link closes


def read_key(environ: Mapping[str, str]) -> bytes:
    """Read the key that signs the messages. It is empty where none is set."""
    key = environ.get(KEY_VARIABLE, "").strip()
    if 0 < len(key) < _MIN_KEY_LENGTH:
        raise ConfigError(f"{KEY_VARIABLE} has fewer than {_MIN_KEY_LENGTH} characters. {KEY_CURE}")
    return key.encode(errors="surrogateescape")


class Verified(NamedTuple):
    """A whole message whose signature is right."""

    sender: int
    payload: bytes
    is_fresh: bool  # it names our nonce. One from a sender that had not heard from us may be of an earlier launch.


class Signer:
    """Signs the messages of one launched process, and verifies those that it receives."""

    def __init__(self, key: bytes, index: int) -> None:
        self.rejected = 0  # lines that were not signed with our key for this launch
        self._key = key
        self._index = index
        self._nonce = secrets.token_hex(16).encode()
        self._nonces: dict[int, bytes] = {}
        self._sent: Counter[int] = Counter()
        self._received: Counter[tuple[bytes, bytes]] = Counter()
        self._pieces: defaultdict[tuple[bytes, bytes], list[bytes]] = defaultdict(list)
        self.lock = threading.Lock()  # held from `seal` until its lines are queued, to keep them in order

    def _signature(self, target: int, body: bytes) -> bytes:
        return hmac.digest(self._key, b"%d %s" % (target, body), "sha256").hex().encode()

    def seal(self, target: int, payload: bytes) -> list[bytes]:
        """Cut a message into numbered and signed lines for the process `target`."""
        lines = []
        target_nonce = self._nonces.get(target, _UNKNOWN_NONCE)
        for start in range(0, len(payload), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            more = b"+" if end < len(payload) else b"."
            header = b"%d %s %s %d %s" % (self._index, self._nonce, target_nonce, self._sent[target], more)
            body = b"%s %s" % (header, payload[start:end])
            self._sent[target] += 1
            lines.append(b"%s %s" % (self._signature(target, body), body))
        return lines

    def open(self, line: bytes) -> Verified | None:
        """Verify a line, and return the message that it completes.

        None is for a line that is rejected, repeated, or not its message's last. Raises if a line before it is missing.
        """
        signature, _, body = line.partition(b" ")
        fields = body.split(b" ", 5)
        if len(fields) != 6 or not hmac.compare_digest(signature, self._signature(self._index, body)):
            self.rejected += 1
            return None
        sender, nonce, target_nonce, number, more, piece = fields
        if target_nonce not in (self._nonce, _UNKNOWN_NONCE) or not sender.isdigit() or not number.isdigit():
            self.rejected += 1
            return None
        source = (sender, nonce)
        if int(number) < self._received[source]:
            return None
        if int(number) > self._received[source]:
            raise ClusterError("a message was lost, or something else has taken it from the store")
        self._received[source] += 1
        self._nonces.setdefault(int(sender), nonce)
        self._pieces[source].append(piece)
        if more == b"+":
            return None
        return Verified(int(sender), b"".join(self._pieces.pop(source)), target_nonce == self._nonce)


def lost_after_s(op_s: float) -> float:
    """How long a host may be silent before it counts as lost.

    It follows timeout.op, but a loaded host needs some seconds, and the loss must be known before a group stops waiting
    for its workers to end, or the case would be stored as their failure.
    """
    return min(max(op_s, 8.0), 30.0)


class Link:
    """One supervisor's connection to the others. `receive` is called on another thread."""

    def __init__(
        self, launched: Launched, key: bytes, timeout_s: float, receive: Callable[[HostMessage], None]
    ) -> None:
        self.listens_on = listening_address(launched.address) if launched.serves else None
        self._signer = Signer(key, launched.index)
        self._receive = receive
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._channel, relay_end = socket.socketpair()
        settings = {**asdict(launched), "nodes": [], "timeout_s": timeout_s, "listens_on": self.listens_on}
        with relay_end:
            self._relay = subprocess.Popen(
                worker_command("relay", json.dumps(settings), relay_end.fileno()),
                env=worker_environment({}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[relay_end.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._write, daemon=True).start()

    @property
    def rejected_note(self) -> str:
        """A sentence on rejected messages, to add where the hosts have not found each other."""
        if not (count := self._signer.rejected):
            return ""
        return f". {counted(count, 'message')} came from a process with another {KEY_VARIABLE} or version of kernrig"

    def _accept(self, line: bytes) -> HostMessage | None:
        """Return the message that a line from the store completes, if it is one to act on."""
        try:
            verified = self._signer.open(line)
            if verified is None:
                return None
            message = parse_message(verified.payload).model_copy(update={"sender": verified.sender})
        except ClusterError as error:
            return RelayFailed(reason=str(error))
        except ValueError:
            return RelayFailed(reason="a message came that this version of kernrig does not send")
        # Only these can be sent before the sender has learnt our nonce.
        if verified.is_fresh or isinstance(message, Hello | Leaving | Finish):
            return message
        return None

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            for line in read_frames(self._channel.recv):
                word, _, rest = line.partition(b" ")
                if word == b"loaded":
                    self._receive(RelayStarted())
                elif word == b"broken":
                    self._receive(RelayFailed(reason=decode_output(rest)))
                elif message := self._accept(rest):
                    self._receive(message)
        self._receive(RelayFailed(reason="its relay has ended"))

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (line := self._outbox.get()) is not None:
                self._channel.sendall(line)
            self._channel.shutdown(socket.SHUT_WR)

    def send(self, target: int, message: HostMessage) -> None:
        payload = message.redacted().model_dump_json().encode()
        with self._signer.lock:
            for line in self._signer.seal(target, payload):
                self._outbox.put(frame(b"%d %s" % (target, line)))

    def close(self) -> None:
        """End the relay, after a moment for what is still to be sent."""
        self._outbox.put(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._relay.wait(_FLUSH_S)
        self._relay.kill()
        self._relay.wait()
        self._channel.close()
