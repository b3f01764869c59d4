"""Running a command under strace, and reading from its trace which paths it used."""

import enum
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from runner.launch.runtime import under_keeper

_FORKS = ("clone", "clone3", "fork", "vfork")
_SENDS = ("connect", "sendto", "sendmsg", "sendmmsg")
_LISTS = ("getdents", "getdents64")
# After one of these, the trace no longer shows every file, or its paths are not ours.
_OPAQUE = ("io_uring_setup", "open_by_handle_at", "chroot", "pivot_root", "mount", "move_mount", "setns")
_TRACED = ("fchdir", "exit_group", "ptrace", *_FORKS, *_SENDS, *_LISTS, *_OPAQUE)
_OPTIONS = (
    "-D",  # the command stays our child, so that it ends without waiting for a daemon that it started
    *("-f", "--seccomp-bpf", "-q", "-y", "-s0"),
    f"--trace=%file,{','.join(f'?{name}' for name in _TRACED)}",
    f"--verbose={','.join(f'?{name}' for name in ('clone3', 'openat2', *_SENDS))}",
)
_USER_DATABASES = ("/var/run/nscd/", "/run/nscd/", "/var/lib/sss/pipes/nss", "/run/systemd/userdb/")
_PROBE_TIMEOUT_S = 20
_CALL = re.compile(r"(\w+)\((.*)\) += (-?\d+|\?)(?:<([^>]*)>)?(?: (E[A-Z0-9_]+))?")
_TEXT = r'"((?:[^"\\]|\\.)*)"'
_PATH = re.compile(rf"(?:<([^>]*)>(?:\(deleted\))?(?:, {_TEXT})?|{_TEXT})")  # a descriptor, a name in it, or a name
_UNFINISHED = " <unfinished ...>"


class Use(enum.Enum):
    """What a command's first use of a path shows of the time before it."""

    PRESENT = enum.auto()
    ABSENT = enum.auto()
    OVERWRITTEN = enum.auto()  # whatever was there had no bearing


@dataclass
class Trace:
    """The paths that a command used. They are absolute, and may lead through links."""

    paths: dict[str, Use | None] = field(default_factory=dict)
    listed: set[str] = field(default_factory=set)
    programs: set[str] = field(default_factory=set)
    gap: str | None = None  # what the command did that these paths do not account for
    uses_ptrace: bool = False

    def add(self, path: str, use: Use | None) -> None:
        if self.paths.get(path) is None:
            self.paths[path] = use

    def is_hindered(self) -> bool:
        """Whether the command did what a traced process cannot: trace another, or gain rights as sudo does."""
        return self.uses_ptrace or any(os.path.exists(path) and _gains_rights(path) for path in self.programs)


class _Call(NamedTuple):
    name: str
    arguments: str
    result: str
    opened: str | None
    error: str | None


def _gains_rights(program: str) -> bool:
    return os.geteuid() != 0 and bool(os.stat(program).st_mode & 0o6000)


def _unescaped(text: str) -> str:
    return os.fsdecode(text.encode("latin-1").decode("unicode_escape").encode("latin-1")) if "\\" in text else text


def _whole_lines(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each event with its process id. strace cuts a call in two if another process comes between."""
    begun: dict[str, str] = {}
    for line in lines:
        pid, _, text = line.rstrip("\n").partition(" ")
        text = text.lstrip()
        if text.startswith("<... "):
            text = begun.pop(pid, "") + text.partition(" resumed>")[2]
        if text.endswith(_UNFINISHED):
            begun[pid] = text.removesuffix(_UNFINISHED)
        elif not text.startswith("---"):  # a signal
            yield pid, text
    yield from ((pid, text) for pid, text in begun.items() if text.startswith("exit_group("))


def _use_of(call: _Call, is_last: bool) -> Use | None:
    """What a call shows of one of its paths. `is_last` tells the new name of a link or a rename from the old."""
    flags = call.arguments.rpartition('"')[2]
    if call.error == "ENOENT":
        return None if call.name.startswith(("rename", "link")) or "O_CREAT" in flags else Use.ABSENT
    if call.error:
        return Use.PRESENT if call.error in ("EEXIST", "EINVAL") and is_last else None
    if is_last and (call.name.startswith(("mkdir", "mknod", "link", "symlink")) or "O_EXCL" in flags):
        return Use.ABSENT
    if is_last and (call.name.startswith(("rename", "creat")) or "O_TRUNC" in flags):
        return Use.OVERWRITTEN
    return Use.PRESENT


class _Reader:
    """Follows the calls of all processes, each in its own working folder."""

    def __init__(self, folder: str) -> None:
        self.trace = Trace()
        self.has_ended = False
        self._start = folder
        self._sweeps: set[tuple[str, str]] = set()  # nvcc lists the temporary folder, only to remove its own files
        self._links: dict[str, str] = {}  # those that the command made, which may be gone by its end
        self._first: str | None = None
        self._folders: dict[str, list[str]] = {}  # threads share the list, as they share the folder
        self._early: defaultdict[str, list[str]] = defaultdict(list)  # events that came before their fork's result

    def is_whole(self) -> bool:
        return self.has_ended and not any(map(_CALL.match, (text for texts in self._early.values() for text in texts)))

    def read(self, pid: str, text: str) -> None:
        if self._first is None:
            self._first, self._folders[pid] = pid, [self._start]
        if pid not in self._folders:
            self._early[pid].append(text)
        elif text.startswith("exit_group("):
            self.has_ended |= pid == self._first
        elif text.startswith("+++"):
            del self._folders[pid]  # its id may be given to another
        elif not (match := _CALL.match(text)):
            if not self.has_ended:
                self.trace.gap = "left a trace that kernrig cannot read"
        elif match[3] != "?":  # else it was interrupted
            self._follow(pid, _Call(*match.groups()))

    def _follow(self, pid: str, call: _Call) -> None:
        folder = self._folders[pid]
        if call.name in _FORKS:
            if not call.error:
                self._folders[call.result] = folder if "CLONE_FS" in call.arguments else list(folder)
                for text in self._early.pop(call.result, ()):
                    self.read(call.result, text)
        elif call.name == "ptrace":
            self.trace.uses_ptrace = True
        elif call.name in _OPAQUE:
            if not call.error:
                self.trace.gap = f"called {call.name}, which hides the files that it uses"
        elif call.name in _SENDS:
            self._send(call, folder[0])
        elif call.name in (*_LISTS, "fchdir"):
            if not call.error and (descriptor := _PATH.search(call.arguments)):
                path = _unescaped(descriptor[1])
                if call.name == "fchdir":
                    folder[0] = path
                elif (pid, path) not in self._sweeps:
                    self.trace.listed.add(path)
        elif call.name != "getcwd":
            self._use_paths(call, folder)
            if call.opened and "/tmpxft_" in call.opened and "O_CREAT" in call.arguments:
                self._sweeps.add((pid, os.path.dirname(_unescaped(call.opened))))

    def _send(self, call: _Call, folder: str) -> None:
        if re.search(r"sa_family=AF_(?!UNIX|NETLINK|UNSPEC)", call.arguments):
            self.trace.gap = "used the network"
        elif address := re.search(rf"sun_path=(@?){_TEXT}", call.arguments):
            path = os.path.join(folder, _unescaped(address[2]))
            if call.error == "ENOENT":
                self.trace.add(path, Use.ABSENT)
            elif not path.startswith(_USER_DATABASES):
                self.trace.gap = f"asked the daemon at {address[1]}{address[2]}"

    def _use_paths(self, call: _Call, folder: list[str]) -> None:
        paths = [
            os.path.join(_unescaped(base) or folder[0], _unescaped(name or alone))
            for base, name, alone in _PATH.findall(call.arguments)
            if name or alone
        ]
        flags = call.arguments.rpartition('"')[2]
        if not paths or ("O_APPEND" in flags and "O_WRONLY" in flags and not call.error):  # a log is no input
            return
        if call.name.startswith("symlink"):  # the first is only the link's text
            paths = paths[-1:]
            if not call.error and (text := re.match(_TEXT, call.arguments)):
                self._links[os.path.normpath(paths[0])] = os.path.join(os.path.dirname(paths[0]), _unescaped(text[1]))
        for number, path in enumerate(paths, 1):
            self.trace.add(path, _use_of(call, number == len(paths)))
            self._add_behind_links(path)
        if call.error:
            if "O_CREAT" in flags or call.name.startswith(("mkdir", "rename", "link", "symlink")):
                self.trace.add(os.path.dirname(paths[-1]), None)
        elif call.opened and call.opened.startswith("/") and "O_TMPFILE" not in flags:
            self.trace.add(_unescaped(call.opened), _use_of(call, True))  # a link to it may be gone by the end
        elif call.name == "chdir":
            folder[0] = os.path.realpath(paths[0])
        elif call.name.startswith("execve"):
            self._run(paths[0], folder[0])

    def _add_behind_links(self, path: str) -> None:
        above = whole = os.path.normpath(path)
        while self._links and above.strip("/"):
            if above in self._links:
                self.trace.add(self._links[above] + whole.removeprefix(above), None)
            above = os.path.dirname(above)

    def _run(self, program: str, folder: str) -> None:
        """Add a program, and the interpreter of a script, which Linux opens without a call."""
        if program in self.trace.programs:
            return
        self.trace.programs.add(program)
        self.trace.add(program, Use.PRESENT)
        if os.path.isfile(program) and os.access(program, os.R_OK):
            with open(program, "rb") as file:
                if line := re.match(rb"#![ \t]*([^\s\0]+)", file.read(256)):
                    self._run(os.path.join(folder, os.fsdecode(line[1])), folder)


def traced(command: Sequence[str], output: Path) -> list[str]:
    """Wrap a command in strace, which writes the trace to `output`."""
    return [shutil.which("strace") or "strace", *_OPTIONS, "-o", str(output), *command]


def read_trace(output: Path, folder: Path) -> Trace:
    """Read the trace of a command that started in `folder`."""
    reader = _Reader(str(folder))
    with output.open(encoding="latin-1") as lines:
        for pid, text in _whole_lines(lines):
            reader.read(pid, text)
    if not reader.is_whole():
        reader.trace.gap = "left only a part of its trace"
    return reader.trace


def can_trace(output: Path) -> bool:
    """Whether strace is installed and is allowed to trace. `output` is a file to try it with."""
    command = under_keeper(traced(["/bin/sh", "-c", ":"], output))
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_PROBE_TIMEOUT_S)
        return read_trace(output, output.parent).gap is None
    except (OSError, subprocess.SubprocessError):
        return False
