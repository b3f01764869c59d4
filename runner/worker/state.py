"""The one walk through all that a value can reach: a case's state, its arguments, or a nested result.

The walk enters containers and objects. With `callables` it also enters closures, defaults, partials, bound objects,
and the globals and classes that the user's own code names. It does not see what is kept outside Python's objects, in
iterators, in the globals of an installed package, in a compiler's caches, or in an object of the standard library that
is no container.
"""

import contextlib
import dataclasses
import enum
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.errors import BadValue
from runner.installed import is_installed, is_kernrigs, is_standard_library

MAX_VALUES = 500_000  # that one walk visits
PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})

# Objects from these modules are compilers and dispatchers. Of such a one, only the function that it wraps is state.
_MACHINERY = ("runner.", "torch._", "torch.fx.", "torch.distributed.", "triton.", "numba.", "jax.", "jaxlib.", "cupy.")
_ARRAY_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array__")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_SEEN_WHOLE = (
    dict, list, tuple, deque, SimpleNamespace, Namespace, type, partial, property, staticmethod, classmethod,
    FunctionType, MethodType, BuiltinMethodType,
)  # fmt: skip


class TooLarge(BadValue):
    """A value reaches more than MAX_VALUES others."""


class Slot(NamedTuple):
    """One slot of an object."""

    descriptor: MemberDescriptorType
    owner: Any


class Member(NamedTuple):
    """One value that another holds."""

    step: str  # what it adds to a path: `[0]`, `['key']` or `.name`
    key: Any  # the index, key or name
    value: Any
    store: Any = None  # the dict, sequence, cell, class or Slot that holds it; None if that is fixed


class Node(NamedTuple):
    """A value that the walk has come to."""

    path: str
    value: Any
    members: list[Member] | None  # None for a leaf
    parent: "Node | None" = None
    member: Member | None = None  # what it is to its parent

    def lineage(self) -> list["Node"]:
        """List the nodes on the way here, with this one last and without the root."""
        line, node = [], self
        while node.parent is not None:
            line.append(node)
            node = node.parent
        return line[::-1]

    def keys(self) -> list[Any]:
        """List the indices, keys and names on the way here."""
        return [node.member.key for node in self.lineage() if node.member]


def is_array(value: Any) -> bool:
    """Whether a value is a tensor, or an array of NumPy, CuPy, JAX or the like."""
    kind = type(value)
    if issubclass(kind, torch.Tensor | np.ndarray):
        return True
    return hasattr(kind, "shape") and any(hasattr(kind, protocol) for protocol in _ARRAY_PROTOCOLS)


def _is_users_file(path: str | None) -> bool:
    if not path or is_kernrigs(path) or path.startswith("<frozen"):
        return False
    return not (is_installed(path) or is_standard_library(path))


def _is_users_class(kind: type) -> bool:
    """Whether the user wrote a class. A module that is gone, or has no file, is a notebook's or a reference's."""
    name = str(kind.__module__)
    if name == "__main__":
        return True
    if name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return _is_users_file(getattr(sys.modules.get(name), "__file__", "<unknown>"))


def _variables(names: Any, store: Any) -> list[Member]:
    return [Member(f".{name}", name, value, store) for name, value in list(names.items())]


def _items(mapping: Any, store: Any) -> list[Member]:
    """List a mapping's items. A key that is an object, as an optimizer's are, is spelled by its position."""
    return [
        Member(f"[{key!r}]" if _is_spelled(key) else f"[#{index}]", key, value, store)
        for index, (key, value) in enumerate(list(mapping.items()))
    ]


def _is_spelled(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_spelled, key))
    return type(key) in PLAIN or isinstance(key, enum.Enum | torch.dtype | torch.device | np.generic)


def _attributes(value: Any) -> list[Member] | None:
    """List what is in an object's `__dict__` and slots, or give None if it has neither. No `__getattr__` is run."""
    members = None
    with contextlib.suppress(AttributeError, TypeError):
        own = object.__getattribute__(value, "__dict__")
        members = _variables(own, own)
    for kind in type(value).__mro__:
        if vars(kind).get("__slots__"):
            members = members or []
            for name, slot in vars(kind).items():
                if isinstance(slot, MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        members.append(Member(f".{name}", name, slot.__get__(value), Slot(slot, value)))
    return members


def _module_members(module: torch.nn.Module) -> list[Member]:
    """List a module's attributes, with its parameters, buffers and children under the names that torch gives them."""
    members = []
    for member in _attributes(module) or []:
        if member.key in _MODULE_TABLES:
            members += _variables(member.value, member.value)
        else:
            members.append(member)
    return members


def _names_in(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return list(dict.fromkeys([*code.co_names, *inner]))


def _named_globals(scope: dict[str, Any], names: list[str], outer: tuple[int, ...] = ()) -> Iterator[Member]:
    """Yield the globals that have one of these names, and those of the user's modules among them."""
    for name in names:
        if name not in scope or name.startswith("__"):
            continue
        value = scope[name]
        if not issubclass(type(value), ModuleType):
            yield Member(f".{name}", name, value, scope)
        elif id(value) not in outer and _is_users_file(vars(value).get("__file__")):
            for member in _named_globals(vars(value), names, (*outer, id(value))):
                yield member._replace(step=f".{name}{member.step}")


def _function_members(function: FunctionType) -> list[Member]:
    code = function.__code__
    members = []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            members.append(Member(f".{name}", name, cell.cell_contents, cell))
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    members += _variables(dict(defaults) | (function.__kwdefaults__ or {}), None)
    members += _variables(vars(function), vars(function))
    if _is_users_file(code.co_filename):
        members += _named_globals(function.__globals__, _names_in(code))
    return members


def _class_members(kind: type) -> list[Member]:
    """List the methods and variables of a class and of its bases, as far as the user wrote them."""
    return [
        member
        for base in kind.__mro__
        if _is_users_class(base)
        for member in _variables(vars(base), base)
        if not member.key.startswith("__") or isinstance(member.value, FunctionType)
    ]


def _callable_members(value: Any) -> list[Member] | None:
    """List what a function, method, partial or class holds, or give None for any other value."""
    kind = type(value)
    if kind is FunctionType:
        return _function_members(value)
    if kind is MethodType:
        return [Member(".self", "self", value.__self__), Member("", "__func__", value.__func__)]
    if kind is BuiltinMethodType:
        return [Member(".self", "self", value.__self__)]
    if kind in (staticmethod, classmethod, property):
        return [Member("", "__func__", value.fget if kind is property else value.__func__)]
    if issubclass(kind, partial):
        return [Member("", "func", value.func), Member(".args", "args", value.args), *_variables(value.keywords, None)]
    return _class_members(value) if issubclass(kind, type) else None


def _is_machinery(kind: type) -> bool:
    """Whether a class belongs to Python's library or to a compiler, so that its attributes are nobody's data."""
    is_made_at_run_time = kind.__module__ == "types" and dataclasses.is_dataclass(kind)  # by make_dataclass
    if issubclass(kind, SimpleNamespace | Namespace) or is_made_at_run_time:
        return False
    name = f"{kind.__module__}."
    return name.startswith(_MACHINERY) or name.partition(".")[0] in sys.stdlib_module_names


def is_transparent(value: Any) -> bool:
    """Whether the walk sees all the state of a value that it enters. It does not in a cache, or in a class from C."""
    kind: Any = type(value)
    return issubclass(kind, _SEEN_WHOLE) or (kind.__new__ is object.__new__ and not _is_machinery(kind))


def members_of(value: Any, callables: bool = False) -> list[Member] | None:
    """List what a value holds directly, or give None for a leaf."""
    kind = type(value)
    if kind in PLAIN or is_array(value) or issubclass(kind, ModuleType | enum.Enum):
        return None
    if callables and (held := _callable_members(value)) is not None:
        return held
    members: list[Member] | None
    if issubclass(kind, list | tuple | deque):
        store = None if issubclass(kind, tuple) else value
        members = [Member(f"[{index}]", index, item, store) for index, item in enumerate(list(value))]
    elif issubclass(kind, dict):
        members = _items(value, value)
    elif issubclass(kind, Mapping) and not callables:
        members = _items(value, None)
    elif issubclass(kind, torch.nn.Module):
        members = _module_members(value)
    elif issubclass(kind, type) or (_is_machinery(kind) and not issubclass(kind, Mapping)):
        wrapped = [member for member in _attributes(value) or [] if member.key == "__wrapped__"] if callables else []
        return [member._replace(step="") for member in wrapped] or None
    else:
        members = _attributes(value)
    if callables and members is not None and kind.__module__ != "builtins":
        if issubclass(kind, list | tuple | deque | dict):
            members += _attributes(value) or []
        if _is_users_class(kind):
            members.append(Member("", "__class__", kind))
    return members


def nodes(
    value: Any, path: str = "", *, callables: bool = False, is_leaf: Callable[[Any], bool] | None = None
) -> Iterator[Node]:
    """Yield a value and all that it reaches, each before its members. Raise TooLarge after MAX_VALUES.

    A leaf comes once for each place that holds it. Data that lies in two places is walked in both, unless it is part
    of a cycle. With `callables`, everything is entered only once. `is_leaf` picks further values not to enter.
    """
    entered: dict[int, Any] = {}  # the values are kept, so that no id is used again
    n_values = n_cycles = 0
    stack: list[tuple[Node | None, Iterator[Member], int]] = [(None, iter([Member(path, None, value)]), 0)]
    while stack:
        parent, rest, n_cycles_before = stack[-1]
        member = next(rest, None)
        if member is None:
            stack.pop()
            if parent is not None and not callables and n_cycles == n_cycles_before:
                del entered[id(parent.value)]
            continue
        n_values += 1
        if n_values > MAX_VALUES:
            raise TooLarge(f"{path or 'the value'} holds more than {MAX_VALUES:,} values, which is too many to follow")
        item = member.value
        if id(item) in entered:
            n_cycles += 1
            continue
        members = None if is_leaf and is_leaf(item) else members_of(item, callables)
        if parent is None:
            node = Node(path, item, members)
        else:
            node = Node(parent.path + member.step, item, members, parent, member)
        yield node
        if members is not None:
            entered[id(item)] = item
            stack.append((node, iter(members), n_cycles))


def walk(
    value: Any, path: str = "", *, callables: bool = False, is_leaf: Callable[[Any], bool] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a value with its path, such as `result.layers[0].keys`. The arguments are those of `nodes`."""
    for node in nodes(value, path, callables=callables, is_leaf=is_leaf):
        if node.members is None:
            yield node.path, node.value
