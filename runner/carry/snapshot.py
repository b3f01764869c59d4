"""The variables of the user's modules as a graph that two processes can compare, and the changes between them."""

import contextlib
import copyreg
import hashlib
import importlib
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

from runner import triton_internals
from runner.carry import objects_internals
from runner.installed import file_of, is_installed, is_standard_library

Step = tuple[Literal["variable", "slot", "key", "index", "cell"], Any]

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range)
_VALUES = (*_PLAIN, tuple, frozenset, CodeType, MethodType)  # whose identity means nothing
_NEVER_USERS = ("runner", "torch", "numpy", "triton")  # even as a checkout
_LONG = 64  # items, from which on a sequence of plain values is compared as a whole


class Deleted:
    """The new value of a place that the caller has deleted."""


class Place(NamedTuple):
    """The way from a module to an object."""

    module: str
    steps: tuple[Step, ...] = ()

    def below(self, step: Step) -> "Place":
        return Place(self.module, (*self.steps, step))

    def __str__(self) -> str:
        forms = {"variable": ".{}", "slot": ".{}", "key": "[{!r}]", "index": "[{}]", "cell": ".__closure__[{}]"}
        return self.module + "".join(forms[kind].format(key) for kind, key in self.steps)

    def get(self) -> Any:
        value: Any = importlib.import_module(self.module)
        for kind, key in self.steps:
            if kind == "variable":
                value = vars(value)[key]
            elif kind == "slot":
                value = object.__getattribute__(value, key)
            elif kind == "cell":
                value = value.__closure__[key]
            elif isinstance(value, dict):
                value = dict.__getitem__(value, key if kind == "key" else list(value)[key])
            else:
                value = value[key]
        return value

    def set(self, value: Any) -> None:
        """Put a value here, past any `__setattr__` of the owner's, which has had its say in the caller."""
        owner, (kind, key) = Place(self.module, self.steps[:-1]).get(), self.steps[-1]
        if kind == "variable" and not isinstance(owner, type):
            owner, kind = vars(owner), "key"
        elif kind == "index" and isinstance(owner, dict):
            key = list(owner)[key]
        base: Any = type if isinstance(owner, type) else object
        if value is Deleted:
            with contextlib.suppress(AttributeError, KeyError):  # as in a second case
                owner.__delitem__(key) if kind == "key" else base.__delattr__(owner, key)
        elif kind in ("key", "index"):
            owner[key] = value
        else:
            base.__setattr__(owner, key, value)


@cache
def is_library(path: str | None) -> bool:
    return path is None or is_installed(path) or is_standard_library(path)


def is_users(name: object) -> bool:
    """Whether the module of this name is the caller's script, or a Python file of the user's."""
    module = sys.modules.get(name) if isinstance(name, str) else None
    if not issubclass(type(module), ModuleType) or str(name).partition(".")[0] in _NEVER_USERS:
        return False
    path = file_of(module)
    return name == "__main__" or (path is not None and path.endswith(".py") and not is_library(path))


def home_of(value: type | FunctionType) -> str | None:
    """The module in which a class or a function was written. functools.wraps changes a function's `__module__`."""
    name = value.__globals__.get("__name__") if isinstance(value, FunctionType) else vars(value).get("__module__")
    return name if isinstance(name, str) else None


class _Parts(NamedTuple):
    """What a value is, and what it holds."""

    label: object  # equal in two processes if the value is the same but for its children
    children: Mapping[Step, Any] = {}
    # A change among the children is made in place, or replaces the value. In a sealed one so does any change below.
    access: Literal["mutable", "frozen", "sealed"] = "frozen"


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()


def _name(value: Any) -> str:
    """A short label that looks at nothing which a value holds."""
    kind = type(value)
    if kind in _PLAIN:
        return hex(value) if kind is int else repr(value)
    if kind is tuple:
        return f"({','.join(map(_name, value))})"
    if kind in (frozenset, set):
        return f"{{{','.join(sorted(map(_name, value)))}}}"
    if kind is CodeType:
        return _digest(_name((value.co_code, value.co_consts, value.co_names, value.co_varnames))).hex()
    if kind is FunctionType:
        return f"{home_of(value)}:{value.__code__.co_qualname}"
    if kind is MethodType:
        return _name((value.__func__, type(value.__self__)))
    if issubclass(kind, type):
        return f"{value.__module__}:{value.__qualname__}"
    return f"<{_name(kind)}>"


def _variables(value: Any) -> dict[Step, Any]:
    """An object's attributes, as they are stored."""
    children: dict[Step, Any] = {}
    with contextlib.suppress(AttributeError):
        children = {("variable", name): item for name, item in object.__getattribute__(value, "__dict__").items()}
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    children["slot", name] = slot.__get__(value)
    return children


def _slots(value: Any, *names: str) -> dict[Step, Any]:
    return {("slot", name): getattr(value, name) for name in names}


def _indexed(items: Iterable[Any]) -> dict[Step, Any]:
    return {("index", index): item for index, item in enumerate(items)}


def _is_dunder(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _function_parts(function: FunctionType) -> _Parts:
    cells = function.__closure__ or ()
    if not is_users(home_of(function)):  # a library's, which may wrap one of the user's
        held = [_name(item) for cell in cells for item in _parts(cell).children.values()]
        wrapped = {step: item for step, item in _variables(function).items() if step[1] == "__wrapped__"}
        return _Parts((_name(function), held), wrapped)
    children = _variables(function) | _slots(function, "__code__", "__defaults__", "__kwdefaults__")
    children |= {("cell", index): cell for index, cell in enumerate(cells)}
    return _Parts((_name(function), function.__code__.co_freevars), children, "mutable")


def _class_parts(kind: type) -> _Parts:
    if not is_users(home_of(kind)):
        return _Parts(_name(kind))
    children: dict[Step, Any] = {
        ("variable", name): item
        for name, item in vars(kind).items()
        if isinstance(item, FunctionType | staticmethod | classmethod) or not (_is_dunder(name) or name == "_abc_impl")
    }
    return _Parts(_name((kind, *kind.__bases__)), children, "mutable")


def _container_parts(value: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> _Parts:
    name, own = _name(type(value)), _variables(value)
    if isinstance(value, dict):
        if all(type(key) is str for key in value):
            return _Parts(name, own | {("key", key): item for key, item in dict.items(value)}, "mutable")
        return _Parts((name, _digest(_name(tuple(value)))), own | _indexed(dict.values(value)), "mutable")
    if len(value) >= _LONG and all(type(item) in _PLAIN for item in value):
        return _Parts((name, _digest(_name(tuple(value)))), own)
    return _Parts((name, len(value)), own | _indexed(value), "mutable" if isinstance(value, list) else "frozen")


def _library_variable(value: Any) -> str | None:
    """The name of an object such as os.environ or sys.path, whose content is the process's and not the user's."""
    for home in ("sys", type(value).__module__):
        if not is_users(home) and home != "builtins":
            for name, item in getattr(sys.modules.get(home), "__dict__", {}).items():
                if item is value and not name.startswith("_"):
                    return f"{home}.{name}"
    return None


def _object_parts(value: Any) -> _Parts:
    """Take an object apart by its attributes, or else as pickle would. What allows neither is known by its class."""
    kind: Any = type(value)
    own, name = _variables(value), _name(kind)
    if any(base.__module__ in ("ctypes", "_ctypes") for base in kind.__mro__):  # whose addresses differ
        return _Parts((name, _name(tuple(own.get(("variable", key)) for key in ("_name", "__name__")))))
    is_usual = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    if is_usual and is_users(kind.__module__):
        return _Parts(name, own | _slots(value, "__class__"), "mutable")
    if is_usual and own:
        return _Parts(name, own, "sealed")
    try:
        reducer = copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return _Parts((name, getattr(value, "__module__", None), reduced))
        pieces = [list(piece) if isinstance(piece, Iterator) else piece for piece in reduced]
    except Exception:
        return _Parts(name, own, "sealed")
    return _Parts(name, _indexed(pieces), "sealed")


def _parts(value: Any) -> _Parts:
    kind = type(value)
    if kind in _PLAIN or kind is CodeType:
        text = value if kind is str else _name(value) if kind is not bytes else hashlib.sha256(value).hexdigest()
        return _Parts((kind.__name__, _digest(text) if len(text) > _LONG else text))
    if path := objects_internals.op_path(value):
        return _Parts(("op", path))
    if issubclass(kind, ModuleType):
        return _Parts(("module", object.__getattribute__(value, "__dict__").get("__name__")))
    if kind is FunctionType:
        return _function_parts(value)
    if issubclass(kind, type):
        return _class_parts(value)
    if kind is CellType:
        try:
            return _Parts("cell", _slots(value, "cell_contents"), "mutable")
        except ValueError:
            return _Parts("empty cell")
    if kind in (staticmethod, classmethod, MethodType):
        return _Parts(kind.__name__, _slots(value, "__func__", *(["__self__"] if kind is MethodType else [])))
    if kind is property:
        return _Parts("property", _slots(value, "fget", "fset"))
    if hasattr(kind, "cache_info") and kind.__module__ == "functools":
        return _Parts(repr(value.cache_parameters()), {("variable", "__wrapped__"): value.__wrapped__})
    if objects_internals.is_tensor(value) and (label := objects_internals.tensor_label(value)):
        return _Parts((_name(kind), label), _indexed([objects_internals.tensor_extras(value), vars(value)]), "sealed")
    if objects_internals.is_custom_op(value):
        return _Parts("custom op", _indexed(objects_internals.custom_op_parts(value).values()), "sealed")
    if triton_internals.is_kernel(value):
        return _Parts("kernel", _indexed(triton_internals.outermost_decoration(value)), "sealed")
    if issubclass(kind, tuple):
        return _container_parts(value)
    if issubclass(kind, set | frozenset):
        keys = sorted(value, key=lambda item: _name(item) if type(item) in _VALUES else str(item))
        return _Parts(_name(kind), _indexed([keys]), "sealed")
    if name := _library_variable(value):
        return _Parts(name)
    return _container_parts(value) if issubclass(kind, dict | list) else _object_parts(value)


def _module_variables(name: str) -> dict[Step, Any]:
    """A module's variables, but for Python's own and for its submodules, which depend on who has imported what."""
    return {
        ("variable", key): value
        for key, value in vars(sys.modules[name]).items()
        if not (_is_dunder(key) and type(value) is not FunctionType)
        and sys.modules.get(f"{name}.{key}", ()) is not value
    }


class Node(NamedTuple):
    """One object of a snapshot, with the number of each child."""

    label: object
    children: dict[Step, int]


class Snapshot:
    """All that can be reached from the variables of some modules. It holds no object of theirs, so it can be sent."""

    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}
        self.modules: dict[str, dict[Step, int]] = {}
        self.homes: set[str] = set()  # the modules among its objects, and those that its functions and classes are of


def take_snapshot(modules: Iterable[str]) -> tuple[Snapshot, list[CodeType]]:
    """Take a snapshot of modules that are loaded. Also give the code of their functions."""
    snapshot = Snapshot()
    waiting: list[Any] = []
    for name in modules:
        variables = _module_variables(name)
        snapshot.modules[name] = {step: id(value) for step, value in variables.items()}
        waiting += variables.values()
    for value in waiting:  # the list grows as it is walked, and keeps each id taken
        if id(value) not in snapshot.nodes:
            label, children, _ = _parts(value)
            snapshot.nodes[id(value)] = Node(label, {step: id(child) for step, child in children.items()})
            waiting += children.values()
            if issubclass(type(value), ModuleType):
                snapshot.homes.add(value.__name__)
            else:
                snapshot.homes.add(
                    home_of(value if issubclass(type(value), type | FunctionType) else type(value)) or ""
                )
    return snapshot, [value for value in waiting if type(value) is CodeType]


def _without(children: Mapping[Step, Any], steps: Collection[Step]) -> dict[Step, Any]:
    return {step: child for step, child in children.items() if step not in steps}


class Difference:
    """How this process's modules differ from a snapshot of them.

    Each object here is paired with at most one there. So the changes also make the same objects shared.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._nodes = snapshot.nodes
        self._numbers: dict[int, int] = {}  # of the partner of each paired object, by its id
        self._taken: set[int] = set()
        self._alive: list[Any] = []
        self.changes: dict[Place, Any] = {}
        self.places: dict[int, Place] = {}  # where the other process has its partner, by each paired object's id
        for name, children in snapshot.modules.items():
            if name in sys.modules:
                self.places[id(sys.modules[name])] = Place(name)
                ours = _module_variables(name)
                added = {step for step in ours.keys() ^ children.keys() if objects_internals.may_be_dynamos(step[1])}
                self._update(Place(name), _without(ours, added), _without(children, added))

    def _update(self, place: Place, ours: Mapping[Step, Any], theirs: Mapping[Step, int]) -> None:
        """Note the changes that give a mutable object our children."""
        for step, child in ours.items():
            if step not in theirs or not self._pair(place.below(step), child, theirs[step]):
                self.changes[place.below(step)] = child
        self.changes |= {place.below(step): Deleted for step in theirs if step not in ours}

    def _pair(self, place: Place, value: Any, number: int) -> bool:
        """Make the other process's object the same as ours by changes within it. False if it has to be replaced."""
        has_identity = type(value) not in _VALUES and not issubclass(type(value), ModuleType)
        if has_identity and (id(value) in self._numbers or number in self._taken):
            return self._numbers.get(id(value)) == number
        (label, children, access), node = _parts(value), self._nodes[number]
        self._alive.append(value)
        common = [step for step in children if step in node.children]
        if label != node.label or not (access == "mutable" or children.keys() == node.children.keys()):
            return False
        if isinstance(value, dict) and (
            common != [step for step in node.children if step in children] or common != list(children)[: len(common)]
        ):
            return False  # its order has changed
        if access == "sealed" and not self._is_same(value, number):
            return False

        earlier = len(self.changes), len(self.places)
        if has_identity:
            self._numbers[id(value)], self.places[id(value)] = number, place
            self._taken.add(number)
        if access == "sealed":
            return True
        fixed = {step for step in children if access == "frozen" or step[0] == "cell"}
        if not all(
            self._pair(place.below(step), children[step], node.children[step]) for step in children if step in fixed
        ):
            self._forget_since(*earlier)
            return False
        self._update(place, _without(children, fixed), _without(node.children, fixed))
        return True

    def _forget_since(self, changes: int, places: int) -> None:
        """Undo what was noted within an object that turns out to be replaced."""
        while len(self.changes) > changes:
            self.changes.popitem()
        while len(self.places) > places:
            self._taken.remove(self._numbers.pop(self.places.popitem()[0]))

    def _is_same(self, value: Any, number: int) -> bool:
        """Whether an object is like the other process's, however deep one looks."""
        waiting, seen = [(value, number)], set()
        for ours, theirs in waiting:
            if (id(ours), theirs) in seen or self._numbers.get(id(ours)) == theirs:
                continue
            seen.add((id(ours), theirs))
            (label, children, _), node = _parts(ours), self._nodes[theirs]
            if label != node.label or children.keys() != node.children.keys():
                return False
            waiting += [(child, node.children[step]) for step, child in children.items()]
        return True
