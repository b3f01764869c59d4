"""Recording which of the user's files and which installed packages a worker has loaded."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

from runner import protocol
from runner.installed import file_of, is_installed, is_kernrigs, is_standard_library, is_system_file, package_folder
from runner.plan.notes import leave_note
from runner.plan.sources import hash_file, is_cached_by_content
from runner.worker import audit_hook

# Python's audit events, each with the place of its command line among the arguments.
_STARTING_EVENTS = {"subprocess.Popen": 1, "os.exec": 1, "os.posix_spawn": 1, "os.system": 0}
_MAPPED = re.compile(r" r.x. [^/\n]*(/.*)$", re.M)
_MAPPED_SIZE = re.compile(rb"VmLib:\s*([1-9]\d*)")
PRELOADED: set[str] = set()  # the modules that this worker's server has imported for its code
LOADED_VERSIONS: dict[str, str] = {}  # that the server has read, of packages that it has imported


def is_users(path: str) -> bool:
    """Whether a file is the user's own: not kernrig's, not installed, and not of the standard library."""
    return not (is_kernrigs(path) or is_installed(path) or is_standard_library(path))


def mapped_libraries() -> set[str]:
    """The files that this process has mapped as code, whether an import, ctypes or torch has loaded them."""
    size = _MAPPED_SIZE.search(Path("/proc/self/status").read_bytes())
    return _libraries_at(size[1] if size else object())  # with no size, a key that is never in the cache


@lru_cache(maxsize=1)
def _libraries_at(mapped_size: object) -> set[str]:
    """List the mapped files. That takes a millisecond, so it is cached until the amount of mapped code changes."""
    return set(filter(os.path.isfile, _MAPPED.findall(os.fsdecode(Path("/proc/self/maps").read_bytes()))))


def is_users_library(path: str) -> bool:
    """Whether a library is part of what a run measures, and not of the environment or of a cache."""
    elsewhere = (sys.prefix + "/", sys.base_prefix + "/lib/", os.path.expanduser("~/.cache/"))
    return is_users(path) and not (is_system_file(path) or is_cached_by_content(path) or path.startswith(elsewhere))


def _tail(name: str, path: str) -> str:
    """The end of a module's path that its name accounts for, such as lib/core.py for lib.core."""
    depth = name.count(".") + 1 + os.path.basename(path).startswith("__init__.")
    return "/".join(path.split("/")[-depth:])


def _programs_in(command: Any) -> Iterator[str]:
    """Yield the programs that a command line names. Any of its words may be a line for a shell."""
    for word in map(os.fsdecode, command if isinstance(command, list | tuple) else [command]):
        parts = [word]
        with suppress(ValueError):
            parts += shlex.split(word)
        yield from filter(None, map(shutil.which, parts))


def _names_in(code: CodeType) -> Iterator[str]:
    """Every global, attribute and top-level module that some code names."""
    yield from (name.partition(".")[0] for name in code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _versions(files: dict[str, str]) -> dict[str, str]:
    """The versions of the distributions that installed these modules, given the file of each by its name."""
    versions: dict[str, str] = {}
    unclaimed: dict[str, dict[str, str]] = {}  # in each folder, the names of modules by their line in a RECORD
    for name, path in files.items():
        try:
            versions[name] = LOADED_VERSIONS.get(name) or importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            if folder := package_folder(path):
                unclaimed.setdefault(folder, {})[f"\n{os.path.relpath(path, folder)},"] = name
    for folder, names in unclaimed.items():  # packages_distributions() would take a second
        for distribution in importlib.metadata.distributions(path=[folder]):
            record = "\n" + (distribution.read_text("RECORD") or "")
            for line in [line for line in names if line in record]:
                versions[distribution.name] = distribution.version
                del names[line]
        versions |= dict.fromkeys(names.values(), "unknown")  # copied there by hand
    return {name: version for name, version in versions.items() if version}


class CodeOrigins:
    """Collects where the code in this process came from. Each report has only what is new since the last."""

    def __init__(self) -> None:
        self._seen = sys.modules.keys() - PRELOADED
        self._libraries = mapped_libraries()
        self._began_ns = time.time_ns()
        self._files: dict[str, str] = {}
        self._opened: set[str] = set()
        self._commands: list[Any] = []
        self._named: set[str] = set()  # perhaps of packages that were imported before the user's code asked
        self.names: set[str] = set()  # those, and the ones of earlier reports

    def follow_files(self) -> None:
        """Note from now on which files are opened and which programs are started. That cannot be turned off."""

        def note(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and isinstance(arguments[0], str | bytes | Path):
                self._opened.add(os.fsdecode(arguments[0]))
            elif event in _STARTING_EVENTS:
                self._commands.append(arguments[_STARTING_EVENTS[event]])

        audit_hook.listen(note)

    def note_file(self, path: str, source: bytes, code: CodeType) -> None:
        self._files[path] = hashlib.sha256(source).hexdigest()
        self.note_names(_names_in(code))
        if not self._is_new(path):
            leave_note("files", path)

    def note_names(self, names: Iterable[str]) -> None:
        self._named.update(names)
        self.names |= self._named

    def borrowed(self) -> set[str]:
        """The packages that the user's code names, though its environment has them only as a loan from kernrig's."""
        lent: set[str] = set()
        for finder in sys.meta_path:
            if type(finder).__name__ == "Lender":  # by name, since guest.py runs as a script
                lent |= vars(finder)["lent"]
        return lent & self._named

    def _is_new(self, path: str) -> bool:
        """Whether a file was written or deleted since this worker began to record."""
        try:
            return os.stat(path).st_mtime_ns >= self._began_ns
        except OSError:
            return True

    def report(self, is_full: bool) -> protocol.LoadedCode:
        packages, modules = {}, {}
        imported = set(sys.modules) - self._seen
        for name in imported | (self._named & sys.modules.keys()):
            parent = name.rpartition(".")[0]
            path = file_of(sys.modules.get(name))
            if path is None or name in sys.stdlib_module_names or is_kernrigs(path):
                continue
            modules[path] = _tail(name, path)
            if not is_users(path) and not file_of(sys.modules.get(parent)):  # a package's top, or a namespace's part
                packages[name] = path
        libraries = sorted(mapped_libraries() - self._libraries)
        self._libraries = mapped_libraries()
        self._files |= {path: hash_file(path) for path in filter(is_users_library, libraries)}
        files, self._files = self._files, {}
        self._seen |= imported
        self._named.clear()
        new = [path for path in files if self._is_new(path)]
        if not is_full:
            return protocol.LoadedCode(files=files, new=new)
        libraries += filter(os.path.isfile, map(os.path.realpath, re.split("[: ]", os.environ.get("LD_PRELOAD", ""))))
        return protocol.LoadedCode(
            files=files,
            new=new,
            packages=_versions(packages),
            modules=modules,
            opened=[os.path.realpath(path) for path in list(self._opened) if not path.endswith(".pyc")],
            programs=[os.path.realpath(program) for command in self._commands for program in _programs_in(command)],
            libraries=libraries,
        )
