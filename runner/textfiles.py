"""Text from files: the one way to read it, limits that keep a reader's memory in bounds, and how to show it safely."""

import io
import json
import os
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from runner.errors import ConfigError, shorten
from runner.units import format_size

MAX_DEPTH = 24
UNDECODED = "\ufffd"  # stands for bytes of another encoding, which do no harm in a comment or a debug line
_PIECE_LENGTH = 2**20
_NOT_TEXT = re.compile(f"[{UNDECODED}\0\ud800-\udfff]")
# What a terminal acts on, what reorders or breaks a line, and what XML or UTF-8 cannot hold.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_MAX_DIGITS = 1000
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_MAX_KEY_LENGTH = 1000  # above a list or an object: a streaming parser copies it for each value below
_LONG_KEY = re.compile(rb'"(?=\s*+:\s*+[\[{])(?<=[^"]{%d}")' % _MAX_KEY_LENGTH)
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand the `~` or `~user` at the start of a path. A file that is really called so is left as it is."""
    path = Path(path)
    try:
        return path.expanduser()
    except (RuntimeError, ValueError):
        if os.path.lexists(path.parts[0]):
            return path
        raise ConfigError(f"{shorten(str(path))}: there is no home folder {path.parts[0][:60]}") from None


def read_pieces(path: Path, max_length: int, cure: str = "") -> Iterator[str]:
    """Yield a file's text, unpacked and with plain line ends.

    A piece ends with a line, unless that is very long. `cure` is the advice for a file that is longer than
    `max_length`.
    """
    from xopen import xopen

    length = 0
    try:
        with path.open("rb") as packed, xopen(packed, "rb", threads=0) as unpacked:
            data: Any = unpacked
            text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors="replace")
            while piece := text.read(_PIECE_LENGTH) + text.readline(_PIECE_LENGTH):
                length += len(piece)
                if length > max_length:
                    break
                yield piece
    except Exception as error:  # each packed format has errors of its own
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise ConfigError(f"cannot read {path}: {cause}") from None
    if length > max_length:
        problem = f"{path} is larger than the limit of {format_size(max_length)} of text"
        raise ConfigError(f"{problem}. {cure}" if cure else problem)


def read_text(path: Path, max_length: int, cure: str = "") -> str:
    """Read a whole file as `read_pieces` does."""
    return "".join(read_pieces(path, max_length, cure)).removesuffix("\x1a")  # which ends a file of DOS's


def undecoded(value: str) -> str | None:
    """Say why a value that was read from a file is not text, or return None if it is."""
    if not (mark := _NOT_TEXT.search(value)):
        return None
    around = shorten(value[max(0, mark.start() - 20) : mark.end() + 20])
    return f"{around} is not valid text in UTF-8 or UTF-16. Save the file as UTF-8"


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, so that no terminal acts on them. Line breaks are too, unless `keep` has them."""
    if text.isprintable():
        return text
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


class JsonLimits:
    """Counts the values and the nesting of JSON, a piece at a time, before a parser spends memory on them."""

    def __init__(self, name: object, max_values: int | None = None) -> None:
        self._name = name
        self._max_values = max_values
        self._values = 0
        self._depth = 0
        self._end = b""  # of the last piece
        self._carried = b""  # the quote of a string that is still open, and a backslash that ended the last piece

    def add(self, data: bytes) -> None:
        """Count the next piece. Raises ConfigError once a limit is passed."""
        if b"0" * _MAX_DIGITS in data.translate(_DIGITS_TO_ZERO):  # ijson crashes on one that Python refuses to read
            raise ConfigError(f"{self._name} has a number of {_MAX_DIGITS:,} digits or more")
        data = (self._carried + data).replace(b"\\\\", b"").replace(b'\\"', b"")  # now each quote bounds a string
        joined = self._end + data[self._carried.count(b'"') :]
        if _LONG_KEY.search(joined):
            raise ConfigError(f"{self._name} has a key of {_MAX_KEY_LENGTH:,} characters or more")
        self._end = joined[-2 * _MAX_KEY_LENGTH :]
        parts = data.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        ends_in_string = len(parts) % 2 == 0
        self._carried = b'"' if ends_in_string else b""
        if data.endswith(b"\\"):
            self._carried += b"\\"
        structure = b"".join(parts[::2])  # the brackets and commas outside strings
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, structure.replace(b",", b"")), initial=self._depth))
        self._depth = depths[-1]
        self._values += sum(map(structure.count, b"[{,"))
        if max(depths) > MAX_DEPTH:
            raise ConfigError(f"{self._name} nests more than {MAX_DEPTH} levels deep")
        if self._max_values and self._values > self._max_values:
            raise ConfigError(f"{self._name} has more than {self._max_values:,} values")


def check_json(text: str, name: object, max_values: int) -> None:
    """Refuse JSON that is beyond the limits, before it is parsed."""
    limits = JsonLimits(name, max_values)
    for start in range(0, len(text), _PIECE_LENGTH):
        limits.add(text[start : start + _PIECE_LENGTH].encode())
