"""Reading and writing that never holds up the event loop, whatever the process at the other end does."""

import asyncio
import codecs
import os
from collections.abc import Callable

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
    """Passes on the beginning of a stream and, when flushed, its end. The middle of a flood is dropped."""

    def __init__(self, consume: Callable[[str], None]) -> None:
        self._consume = consume
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._seen = 0
        self._held = 0
        self._tail = b""

    def feed(self, data: bytes) -> None:
        if self._seen < MAX_OUTPUT_BYTES:
            self._consume(self._decoder.decode(data))
        else:
            self._held += len(data)
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
        self._seen += len(data)

    def flush(self) -> None:
        if self._held:
            gap = f"\n[{self._held - len(self._tail):,} bytes of output are left out]\n"
            self._consume(gap + self._tail.decode(errors="replace"))
        self._held, self._tail = 0, b""

    def begin_case(self) -> None:
        self._seen = 0
