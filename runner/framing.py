"""The bytes that pass between processes: how a message is framed, and how a process's output becomes text.

A frame is one line. That needs no blocking read, so an event loop, a `select` loop and a thread can all use it.
"""

import os
import re
import weakref
from collections.abc import Callable, Iterator
from typing import IO

from runner.redaction import redact_text

READ_BYTES = 1 << 16  # what a pipe holds
MAX_OUTPUT_BYTES = 1 << 20  # of one rank in one case
TAIL_BYTES = 16 << 10
_FIRST_WORD = re.compile(rb"\S*\s")
_own_pipes: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def keep_from_forks(pipe: IO[bytes] | None) -> None:
    """Keep a forked child from holding a pipe open, by whose end a helper knows that this process has ended."""
    assert pipe is not None
    _own_pipes.add(pipe)


def _drop_own_pipes() -> None:
    for pipe in _own_pipes:
        if not pipe.closed:
            with open(os.devnull, "r+b") as nothing:
                os.dup2(nothing.fileno(), pipe.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_drop_own_pipes)


def frame(message: bytes) -> bytes:
    """Frame a message for a pipe or a socket. It must be one line, as JSON without indentation is."""
    if b"\n" in message:
        raise ValueError("a message cannot hold a line break")
    return message + b"\n"


class FrameBuffer:
    """Puts messages together from a stream that arrives in pieces of any size.

    A message that its writer did not finish, because that was killed, is never given out.
    """

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Take the next piece, and return the messages that it completes."""
        self._unfinished += data
        if b"\n" not in data:  # so that a long message is not searched again for each piece
            return []
        *messages, rest = bytes(self._unfinished).split(b"\n")
        self._unfinished[:] = rest
        return messages


def read_frames(read: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield a stream's messages until it ends. `read` blocks as a socket's `recv` or a pipe's `read1` does."""
    buffer = FrameBuffer()
    while data := read(READ_BYTES):
        yield from buffer.feed(data)


def decode_output(data: bytes | bytearray) -> str:
    """Turn what a process has printed into text without secrets. Bytes that are not UTF-8 become U+FFFD."""
    return redact_text(data.decode(errors="replace"))


class CappedText:
    """A running process's output as text: its head as it comes, and its tail when flushed.

    The middle of a flood is dropped. Text is passed on in whole lines and cut between words, since half a secret would
    not be recognised.
    """

    def __init__(self, consume: Callable[[str], None], head_bytes: int = MAX_OUTPUT_BYTES) -> None:
        self._consume = consume
        self._head_bytes = head_bytes
        self._seen_bytes = 0
        self._dropped_bytes = 0
        self._held = bytearray()

    def feed(self, data: bytes) -> None:
        self._held += data
        if self._seen_bytes < self._head_bytes:
            self._seen_bytes += len(data)
            separators = [b"\n", b"\r"]
            if self._seen_bytes >= self._head_bytes:  # the head ends here, even in the middle of a line
                separators.append(b" ")
            self._pass_on(1 + max(self._held.rfind(separator, -len(data)) for separator in separators))
        elif (excess := len(self._held) - TAIL_BYTES) > 0:
            self._dropped_bytes += excess
            del self._held[:excess]

    def flush(self) -> None:
        """Pass on all that is held, after a note of how much was dropped."""
        if self._dropped_bytes:
            broken_word = _FIRST_WORD.match(self._held)
            cut = broken_word.end() if broken_word else 0
            del self._held[:cut]
            self._consume(f"\n[{self._dropped_bytes + cut:,} bytes of output are left out]\n")
        self._dropped_bytes = 0
        self._pass_on(len(self._held))

    def reset_limit(self) -> None:
        """Begin a new head, as for the next case."""
        self._seen_bytes = 0

    def _pass_on(self, end: int) -> None:
        if end:
            self._consume(decode_output(self._held[:end]))
            del self._held[:end]
