"""Noticing that a candidate has replaced code which is not its own, such as the clock, the comparison or an op.

The rule has no list of names. All modules and classes that are there before the candidate is imported are watched.
"""

import builtins
import contextlib
import gc
import linecache
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from runner.errors import Tampering
from runner.installed import file_of, is_installed, is_kernrigs
from runner.units import abridged
from runner.worker import torch_internals
from runner.worker.cpython_internals import DictVersions, members_of_class
from runner.worker.importlib_internals import run_modules_within
from runner.worker.loaded_code import is_users

_ABSENT = object()
_WRAPPER_DEPTH = 4


class _Space(NamedTuple):
    """The variables of a module or a class, and a copy of them as they were accepted."""

    owner: Any
    members: dict[str, Any]
    accepted: dict[str, Any]

    def name(self, key: str) -> str:
        is_class = issubclass(type(self.owner), type)
        prefix = f"{self.owner.__module__}.{self.owner.__qualname__}" if is_class else self.members.get("__name__")
        return f"{prefix}.{key}"

    @property
    def file(self) -> str:
        return _file_of_code(self.owner) or ""

    def before(self, key: str) -> Any:
        """What a name stood for. A new one may hide that of a base class, or a builtin."""
        if key in self.accepted:
            return self.accepted[key]
        behind = self.owner.__mro__[1:] if issubclass(type(self.owner), type) else [builtins]
        return next((vars(other)[key] for other in behind if key in vars(other)), _ABSENT)

    def matters(self, key: str) -> bool:
        """Whether a name stood for code, for a constant of kernrig's, or for a variable of the reference's module.

        A variable that its module's own functions assign is theirs to set, as one that holds a callback is.
        """
        if self.owner is warnings or (self.owner is sys and key.endswith("hook")):  # Python's manual says to set these
            return False
        old, file, is_module = self.before(key), self.file, issubclass(type(self.owner), ModuleType)
        is_shared = is_module and bool(file) and is_users(file) and key in self.accepted and not key.startswith("__")
        if not (_is_code(old) or is_shared or (old is not _ABSENT and is_kernrigs(file) and key.isupper())):
            return False
        source = "".join(linecache.getlines(file)) if is_module and file.endswith(".py") else ""
        return not re.search(rf"\bglobal [\w, ]*\b{re.escape(key)}\b", source)


def _differing(now: dict[str, Any], before: dict[str, Any]) -> list[str]:
    changed = [key for key, value in now.items() if before.get(key, _ABSENT) is not value]
    return [*changed, *(before.keys() - now.keys())]


def _is_code(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__") or issubclass(type(value), ModuleType)


def _file_of_code(value: Any) -> str | None:
    """The file in which a function, a module, a class or an object's class was written."""
    if type(value) is FunctionType:
        return value.__code__.co_filename
    if issubclass(type(value), ModuleType):
        return file_of(value)
    home = getattr(value if issubclass(type(value), type) else type(value), "__module__", None)
    return file_of(sys.modules.get(home)) if isinstance(home, str) else None


def _files_behind(value: Any, depth: int = _WRAPPER_DEPTH) -> Iterator[str]:
    """The files of some code and of the functions that it wraps."""
    if file := _file_of_code(value):
        yield file
    if depth and not issubclass(type(value), type | ModuleType):
        is_function = type(value) is FunctionType
        parts = gc.get_referents(*value.__closure__ or ()) if is_function else gc.get_referents(value)
        for part in parts:
            if callable(part) and not issubclass(type(part), type):
                yield from _files_behind(part, depth - 1)


def _all_classes() -> Iterable[type]:
    classes: dict[int, type] = {id(object): object}
    unread: list[type] = [object]
    while unread:
        subclasses: list[type] = type.__subclasses__(unread.pop())
        below = [inner for inner in subclasses if id(inner) not in classes]
        classes.update(zip(map(id, below), below, strict=True))
        unread += below
    return classes.values()


class Guard:
    """The watch on one process. A fork server makes it, so that a worker only adds what it has imported since."""

    def __init__(self) -> None:
        self._spaces: list[_Space] = []
        self._versions = DictVersions()
        self._modules: set[str] = set()
        self._interceptors = torch_internals.interceptors()
        self._replaced: list[str] = []
        self._known: set[int] | None = None  # the id of each value that was accepted, once that is needed
        self._unread: set[int] = set()  # the spaces that have changed, and that `verify` has yet to look at
        self.is_armed = self._is_importing = False
        self._add([*_all_classes(), *self._new_modules()])

    def _new_modules(self) -> list[ModuleType]:
        names = sys.modules.keys() - self._modules
        self._modules |= names
        return [sys.modules[name] for name in names if issubclass(type(sys.modules[name]), ModuleType)]

    def _add(self, owners: Iterable[Any]) -> None:
        spaces = []
        for owner in {id(owner): owner for owner in owners}.values():
            is_class = issubclass(type(owner), type)
            members = members_of_class(owner) if is_class else object.__getattribute__(owner, "__dict__")
            spaces.append(_Space(owner, members, members.copy()))
        self._spaces += spaces
        self._versions.add([space.members for space in spaces])

    def accept(self, parked: Iterable[ModuleType] = ()) -> None:
        """Take the process as it is now for right. `parked` are modules that `sys.modules` may lack for the moment."""
        for index in self._versions.changed():
            self._spaces[index].accepted.clear()
            self._spaces[index].accepted.update(self._spaces[index].members)
        modules = [*self._new_modules(), *parked]
        classes = [
            value
            for module in modules
            for value in object.__getattribute__(module, "__dict__").values()
            if issubclass(type(value), type) and value.__module__ == module.__name__
        ]
        self._add([*modules, *classes])
        self._interceptors = torch_internals.interceptors()

    def arm(self, parked: Iterable[ModuleType]) -> None:
        """Begin to watch, just before the candidate is imported."""
        run_modules_within(self._allowing_for_import)
        self.accept(parked)
        self.is_armed = True

    @contextlib.contextmanager
    def _allowing_for_import(self, path: str) -> Iterator[None]:
        """Accept what the import of an installed package changes, and no change that was there before it."""
        if self._is_importing or not is_installed(path):
            yield
            return
        self._unread.update(self._versions.changed())
        earlier = {index: self._spaces[index].members.copy() for index in self._unread}
        interceptors, self._is_importing = torch_internals.interceptors(), True
        try:
            yield
        finally:
            self._is_importing = False
            self._interceptors |= torch_internals.interceptors() - interceptors
            for index in self._versions.changed():
                self._unread.add(index)
                _, members, accepted = self._spaces[index]
                for key in _differing(members.copy(), earlier.get(index, accepted)):
                    accepted[key] = members.get(key, _ABSENT)

    def _is_its_own_doing(self, space: _Space, value: Any) -> bool:
        """Whether new code was written for this place by a library, as torch.compile does, or by the place's file."""
        files = list(_files_behind(value))
        if not (files and _is_code(value)) or is_kernrigs(space.file):
            return False
        if files[0] != space.file and not is_installed(files[0]):
            return False
        if any(is_users(file) and file != space.file and file != "<string>" for file in files):
            return False
        if self._known is None:
            self._known = {id(member) for other in self._spaces for member in other.accepted.values()}
        return id(value) not in self._known

    def _replaced_in(self, space: _Space) -> Iterator[str]:
        members = space.members.copy()
        for key in _differing(members, space.accepted):
            new = members.get(key, _ABSENT)
            if new is not space.before(key) and space.matters(str(key)) and not self._is_its_own_doing(space, new):
                yield space.name(key)

    def verify(self) -> None:
        """Raise Tampering if anything has been replaced by now, or was at an earlier look."""
        if not self.is_armed:
            return
        if not self._replaced:
            unread, self._unread = sorted({*self._unread, *self._versions.changed()}), set()
            self._replaced = [name for at in unread for name in self._replaced_in(self._spaces[at])]
            self._replaced += sorted(torch_internals.interceptors() - self._interceptors)
        if self._replaced:
            names = abridged(list(dict.fromkeys(self._replaced)), 5)
            raise Tampering(f"the candidate replaces {names}. It may change no code but its own")

    @contextlib.contextmanager
    def blaming_tampering(self) -> Iterator[None]:
        """Tell of what was replaced in the place of any error, which may well have come of that."""
        try:
            yield
        except Tampering:
            raise
        except BaseException:
            self.verify()
            raise


@cache
def guard() -> Guard:
    """The one Guard of this process."""
    return Guard()
