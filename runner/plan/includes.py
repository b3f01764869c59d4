"""Which files C++ code includes, found by reading it. Conditions are ignored, so this finds too many, never too few."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from runner.protocol import KernelSource, Source

_NAMED = re.compile(rb'(?:#[ \t]*include(?:_next)?|__has_include(?:_next)?[ \t]*\()[ \t]*(["<])([^">\n]+)[">]')
_COMPUTED = re.compile(rb'#[ \t]*include\b[ \t]*[^"< \t\r\n]')


class Scanned(NamedTuple):
    digest: str
    quoted: frozenset[str]  # these are looked for beside the file first
    names: frozenset[str]
    computed: bool  # a macro names a file, which only a compiler can follow


def scan_text(text: bytes) -> Scanned:
    found = [(mark, os.fsdecode(name)) for mark, name in _NAMED.findall(text)]
    return Scanned(
        digest=hashlib.sha256(text).hexdigest(),
        quoted=frozenset(name for mark, name in found if mark == b'"'),
        names=frozenset(name for _, name in found),
        computed=bool(_COMPUTED.search(text)),
    )


@lru_cache(maxsize=20_000)
def _scan_version(path: str, _version: tuple[int, ...]) -> Scanned:
    with open(path, "rb") as file:
        return scan_text(file.read())


def scan(path: str) -> Scanned:
    """Raises OSError. The ctime shows every change to a file, also one that keeps its size and its mtime."""
    status = os.stat(path)
    return _scan_version(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def locate(name: str, folders: Iterable[str]) -> str | None:
    return next((path for folder in folders if os.path.isfile(path := os.path.join(folder, name))), None)


def included_files(files: Sequence[str], code: str, folders: Sequence[str]) -> list[str]:
    """`files`, and all under `folders` or beside a file that they or `code` include, however indirectly."""
    known = {os.path.realpath(path): path for path in files}
    unread = [(os.path.dirname(path), scan(path)) for path in files] + [("", scan_text(code.encode()))]
    searched: set[str] = set()
    while unread:
        beside, scanned = unread.pop()
        found = [locate(name, [beside]) for name in sorted(scanned.quoted) if beside]
        found += [locate(name, folders) for name in sorted(scanned.names - searched)]
        searched |= scanned.names
        for path in filter(None, found):
            if (real := os.path.realpath(path)) not in known:
                known[real] = path
                unread.append((os.path.dirname(path), scan(path)))
    return list(known.values())


def include_folders(source: Source) -> list[str]:
    """The user's own, in the order in which they are searched."""
    homes = [os.path.dirname(path) for path in source.files] or [source.folder or ""]
    named = [option[2:] for option in source.options if option.startswith("-I")]
    return list(dict.fromkeys(filter(None, [*homes, *named])))


def own_files(source: Source) -> list[str]:
    """The user's files: those that are named, and the headers beside them or under an -I folder. Raises OSError."""
    return included_files(
        source.files, source.code if isinstance(source, KernelSource) else "", include_folders(source)
    )
