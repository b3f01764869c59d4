"""Finding what the caller has put into installed packages: functions and classes, as a monkeypatch does, and settings.

Such a package is not compared as a whole, since it has caches and handles that belong to its process.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Collection, Iterator
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from runner.carry.snapshot import Place, home_of, is_users
from runner.errors import BadValue

Settings = dict[str, dict[str, bool | int | float | str]]  # by module and path

_SHORT = 40  # characters
_WRAPPERS = (staticmethod, classmethod, MethodType)
_originals: dict[Place, Any] = {}  # what a worker had in each place before it was patched


class Patches(NamedTuple):
    """What some packages hold that was not written for its place."""

    users: dict[Place, Any]  # code of the user's
    borrowed: dict[str, dict[str, str]]  # by module and path, the name of other installed code, as an import puts there


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _members(packages: Collection[str]) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Yield the variables of the packages' loaded modules, and those of their classes, each with module and path."""
    for name, module in list(sys.modules.items()):
        if package_of(name) not in packages or not issubclass(type(module), ModuleType) or is_users(name):
            continue
        for key, value in list(object.__getattribute__(module, "__dict__").items()):
            yield name, (key,), value
            if issubclass(type(value), type) and home_of(value) == name and value.__name__ == key:
                for inner, member in list(vars(value).items()):
                    yield name, (key, inner), member


def is_users_code(value: Any, depth: int = 4) -> bool:
    """Whether a value is a function, a class or a callable object of the user's, or wraps one."""
    kind = type(value)
    if kind is FunctionType:
        wrapped = vars(value).get("__wrapped__")
        return is_users(home_of(value)) or bool(depth and wrapped and is_users_code(wrapped, depth - 1))
    if kind in _WRAPPERS:
        return is_users_code(value.__func__, depth)
    if kind is property:
        return is_users_code(value.fget, depth)
    if kind is partial:
        return is_users_code(value.func, depth)
    return callable(value) and is_users(home_of(value if issubclass(kind, type) else kind))


def name_of(value: Any) -> str | None:
    """Where a function or a class was written, as module:name."""
    kind = type(value)
    if kind is FunctionType:
        return f"{home_of(value)}:{value.__code__.co_qualname}"
    if issubclass(kind, type) or kind is BuiltinFunctionType:
        return f"{value.__module__}:{value.__name__ if kind is BuiltinFunctionType else value.__qualname__}"
    return None


def place_of(module: str, path: Collection[str]) -> Place:
    return Place(module, tuple(("variable", key) for key in path))


def find_patches(packages: Collection[str]) -> Patches:
    """Search the loaded modules of some installed packages."""
    patches = Patches({}, {})
    for module, path, value in _members(packages):
        if is_users_code(value):
            patches.users[place_of(module, path)] = value
        elif (name := name_of(value)) and "<" not in name:
            home, _, qualname = name.partition(":")
            is_foreign = package_of(home) not in (package_of(module), *sys.stdlib_module_names)
            # torch.compile patches torch from its private modules, and does so again in a worker that needs it.
            is_renamed = qualname.rpartition(".")[2] != path[-1] and ("._" not in home or home.startswith("torch._C"))
            if is_foreign or is_renamed:
                patches.borrowed.setdefault(module, {})[".".join(path)] = name
    return patches


def find_settings(packages: Collection[str]) -> Settings:
    """Collect the numbers, flags and short texts in the loaded modules of some installed packages."""
    settings: Settings = {}
    for module, path, value in _members(packages):
        if _is_setting(value) and not path[-1].startswith("__"):
            settings.setdefault(module, {})[".".join(path)] = value
    return settings


def _is_setting(value: Any) -> bool:
    return (type(value) in (bool, int, float) and value == value) or (type(value) is str and len(value) < _SHORT)


def differing_settings(settings: Settings) -> Iterator[tuple[Place, Any, Any]]:
    """Yield each place in this worker's loaded modules that the caller has another value in, with both values."""
    for module in sorted(settings.keys() & sys.modules.keys()):
        for path, callers in settings[module].items():
            place = place_of(module, path.split("."))
            with contextlib.suppress(KeyError):
                if _is_setting(ours := place.get()) and ours != callers:
                    yield place, callers, ours


def original(place: Place) -> Any:
    """What a worker's own import has put in a place. A patch often calls that."""
    return _originals[place] if place in _originals else place.get()


def patch(place: Place, value: Any) -> None:
    with contextlib.suppress(KeyError):  # the patch adds it
        _originals.setdefault(place, place.get())
    place.set(value)


def borrow_alike(borrowed: dict[str, dict[str, str]]) -> None:
    """Give the modules that this worker has loaded the same installed code as the caller's have."""
    replacements = {}
    for module in borrowed.keys() & sys.modules.keys():
        for path, name in borrowed[module].items():
            place = place_of(module, path.split("."))
            try:
                ours = name_of(place.get())
            except KeyError:  # a package may add names as they are asked for
                continue
            if ours in (name, None) or "<" in ours:
                continue
            try:
                replacements[place] = pkgutil.resolve_name(name)
            except (ImportError, AttributeError) as error:
                raise BadValue(f"the caller has set {place} to {name}, which a worker cannot: {error}") from None
    for place, value in replacements.items():
        patch(place, value)
