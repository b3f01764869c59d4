"""Noticing that a candidate has replaced code which is not its own, such as the clock, the comparison or an op.

The rule has no list of names. All modules and classes that are there before the candidate is imported are watched.
"""

import builtins
import contextlib
import dis
import gc
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from runner.errors import Tampering
from runner.installed import file_of, is_installed, is_kernrigs
from runner.units import abridged
from runner.worker import torch_internals
from runner.worker.cpython_internals import DictVersions, members_of_class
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

    def sets_itself(self, key: str) -> bool:
        """Whether a module's own functions assign a variable, as one does that registers a callback."""
        functions = (value for value in self.accepted.values() if type(value) is FunctionType)
        return any(
            instruction.opname == "STORE_GLOBAL" and instruction.argval == key
            for function in functions
            if function.__globals__ is self.members and key in function.__code__.co_names
            for instruction in dis.get_instructions(function)
        )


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
        below = [inner for inner in type.__subclasses__(unread.pop()) if id(inner) not in classes]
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
        self.is_armed = False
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

    def _is_its_own_doing(self, space: _Space, value: Any) -> bool:
        """Whether new code was written for this place by a library, as torch.compile does, or by the place's file."""
        files = list(_files_behind(value))
        if not files or is_kernrigs(space.file):
            return False
        if files[0] != space.file and not is_installed(files[0]):
            return False
        if any(is_users(file) and file != space.file and file != "<string>" for file in files):
            return False
        if self._known is None:
            self._known = {id(member) for other in self._spaces for member in other.accepted.values()}
        return id(value) not in self._known

    def _replaced_in(self, space: _Space) -> Iterator[str]:
        members, accepted = space.members.copy(), space.accepted
        changed = [key for key, value in members.items() if accepted.get(key, _ABSENT) is not value]
        for key in [*changed, *(accepted.keys() - members.keys())]:
            old, new = space.before(key), members.get(key, _ABSENT)
            matters = _is_code(old) or (old is not _ABSENT and str(key).isupper() and is_kernrigs(space.file))
            if matters and new is not old and not space.sets_itself(key) and not self._is_its_own_doing(space, new):
                yield space.name(key)

    def verify(self) -> None:
        """Raise Tampering if anything has been replaced by now, or was at an earlier look."""
        if not self.is_armed:
            return
        if not self._replaced:
            self._replaced = [name for at in self._versions.changed() for name in self._replaced_in(self._spaces[at])]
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
