"""Reading and writing that never holds up the event loop, whatever the process at the other end does."""

import asyncio
import os
import re
from collections.abc import Callable

from runner.redaction import redact_text

MAX_OUTPUT_BYTES = 1 << 20  # of one rank in one case
_TAIL_BYTES = 16 << 10
_READ_BYTES = 1 << 16


class Reader:
    """Owns its descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop, descriptor: int, consume: Callable[[bytes], None]) -> None:
        self._loop = loop
        self._descriptor: int | None = descriptor
        self._consume = consume
        os.set_blocking(descriptor, False)
        loop.add_reader(descriptor, self._read)

    def _read(self) -> bool:
        if self._descriptor is None:
            return False
        try:
            data = os.read(self._descriptor, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if data:
            self._consume(data)
        else:
            self.close()
        return bool(data)

    def drain(self) -> None:
        """Take what is there now. The bound is for a writer that never stops."""
        for _ in range(32):
            if not self._read():
                break

    def close(self) -> None:
        if self._descriptor is not None:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None


class Writer:
    """Keeps what cannot be written yet, also before there is anywhere to write it. Owns its descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._descriptor: int | None = None
        self._unsent = bytearray()

    def attach(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self.write(b"")

    def write(self, data: bytes) -> None:
        self._unsent += data
        if self._descriptor is None:
            return
        try:
            del self._unsent[: os.write(self._descriptor, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the reader has died, which is reported as its exit
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._descriptor, self.write, b"")
        else:
            self._loop.remove_writer(self._descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            self._loop.remove_writer(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None


def by_line(consume: Callable[[bytes], None]) -> Callable[[bytes], None]:
    unread = bytearray()

    def feed(data: bytes) -> None:
        unread.extend(data)
        if b"\n" in data:
            *lines, rest = bytes(unread).split(b"\n")
            unread[:] = rest
            for line in lines:
                consume(line)

    return feed


class CappedText:
    """Passes on the beginning of a stream and, when flushed, its end. The middle of a flood is dropped.

    The text is redacted, so it is passed on in whole lines and cut between words: half a secret is not recognised.
    """

    def __init__(self, consume: Callable[[str], None]) -> None:
        self._consume = consume
        self._seen = 0
        self._dropped = 0
        self._held = bytearray()

    def _pass_on(self, end: int) -> None:
        if end:
            self._consume(redact_text(self._held[:end].decode(errors="replace")))
            del self._held[:end]

    def feed(self, data: bytes) -> None:
        self._held += data
        if self._seen < MAX_OUTPUT_BYTES:
            self._seen += len(data)
            is_last = self._seen >= MAX_OUTPUT_BYTES
            ends = (b"\n", b"\r", *([b" "] if is_last else []))
            self._pass_on(1 + max(self._held.rfind(end, -len(data)) for end in ends))
        elif (excess := len(self._held) - _TAIL_BYTES) > 0:
            self._dropped += excess
            del self._held[:excess]

    def flush(self) -> None:
        if self._dropped:
            cut = word.end() if (word := re.match(rb"\S*\s", self._held)) else 0
            del self._held[:cut]
            self._consume(f"\n[{self._dropped + cut:,} bytes of output are left out]\n")
        self._dropped = 0
        self._pass_on(len(self._held))

    def begin_case(self) -> None:
        self._seen = 0
