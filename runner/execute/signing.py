"""Signing the letters of one launch, so that none can be forged, changed, repeated or left out unnoticed.

A line is `<HMAC> <sender> <sender's nonce> <receiver's nonce> <number> <+ or .> <piece of a letter>`. Each process
draws a nonce, so a line from another launch is of no use in this one. Without a key the HMAC has the empty one, which
tells kernrig's lines from others but proves nothing.
"""

import hmac
import secrets
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from runner.errors import ClusterError, ConfigError

KEY_VARIABLE = "KERNRIG_KEY"
KEY_CURE = f"Give all hosts the same {KEY_VARIABLE}, for example with: export {KEY_VARIABLE}=$(openssl rand -hex 32)"
_MIN_KEY_LENGTH = 16  # anybody who has seen one line can try keys at leisure
_PIECE_BYTES = 4 << 20  # the store takes values of 8 MiB at most
_UNKNOWN = b"-"


def read_key(environ: Mapping[str, str]) -> bytes:
    """Empty where there is none."""
    key = environ.get(KEY_VARIABLE, "").strip()
    if 0 < len(key) < _MIN_KEY_LENGTH:
        raise ConfigError(f"{KEY_VARIABLE} has fewer than {_MIN_KEY_LENGTH} characters. {KEY_CURE}")
    return key.encode(errors="surrogateescape")


class Opened(NamedTuple):
    sender: int
    payload: bytes
    is_fresh: bool  # it names our nonce. One from a sender that had not heard from us may be of an earlier launch.


class Signer:
    def __init__(self, key: bytes, index: int) -> None:
        self.rejected = 0  # lines that were not signed with our key for this launch
        self._key, self._index = key, index
        self._nonce = secrets.token_hex(16).encode()
        self._nonces: dict[int, bytes] = {}
        self._sent: Counter[int] = Counter()
        self._received: Counter[tuple[bytes, bytes]] = Counter()
        self._pieces: defaultdict[tuple[bytes, bytes], list[bytes]] = defaultdict(list)
        self.lock = threading.Lock()  # held from `seal` until its lines are queued, to keep them in order

    def _signature(self, target: int, body: bytes) -> bytes:
        return hmac.digest(self._key, b"%d %s" % (target, body), "sha256").hex().encode()

    def seal(self, target: int, payload: bytes) -> list[bytes]:
        lines = []
        for start in range(0, len(payload), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            head = (self._index, self._nonce, self._nonces.get(target, _UNKNOWN), self._sent[target])
            body = b"%d %s %s %d %s %s" % (*head, b"+" if end < len(payload) else b".", payload[start:end])
            self._sent[target] += 1
            lines.append(b"%s %s" % (self._signature(target, body), body))
        return lines

    def open(self, line: bytes) -> Opened | None:
        """None for a line that is rejected, repeated, or not its letter's last. Raises if one before it is missing."""
        signature, _, body = line.partition(b" ")
        fields = body.split(b" ", 5)
        is_ours = len(fields) == 6 and hmac.compare_digest(signature, self._signature(self._index, body))
        if not (is_ours and fields[2] in (self._nonce, _UNKNOWN) and fields[0].isdigit() and fields[3].isdigit()):
            self.rejected += 1
            return None
        sender, nonce, addressed, number, more, piece = fields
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
        return Opened(int(sender), b"".join(self._pieces.pop(source)), addressed == self._nonce)
