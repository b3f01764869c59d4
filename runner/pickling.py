"""Pickling a function of the caller's process with all that the caller has set, so that a worker can make it anew."""

import contextlib
import functools
import hashlib
import importlib
import io
import linecache
import marshal
import os
import pickle
import pkgutil
import sys
import warnings
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from runner import triton_internals
from runner.carry import objects_internals, patches, switches_internals
from runner.carry.baseline import (
    ALWAYS_SEARCHED,
    Baseline,
    FreshProcess,
    import_one,
    imported_by,
    names_in,
)
from runner.carry.snapshot import Difference, Place, home_of, is_library, is_users
from runner.carry.switches_internals import describe_switch
from runner.errors import BadValue

_CURE = "Make such things inside it, or in a `setup`. In place of torch.compile(f), pass f and compile='default'"


class Parcel(NamedTuple):
    """A value of the caller's, with what the caller has set since its imports."""

    ops: list[Any]  # the custom ops that no import defines, which are registered as they are loaded
    value: Any
    changes: dict[Place, Any]  # in the user's modules
    patches: dict[Place, Any]  # in installed ones
    borrowed: dict[str, dict[str, str]]  # as in Patches
    settings: patches.Settings  # of installed packages, whether the caller has changed them or not
    switches: dict[str, Any]
    env: dict[str, bytes]  # a digest of what the caller has in each variable that the `env` key names

    def changed_by_env(self) -> set[str]:
        """Name the variables that `env` has given another value in this process."""
        return {name for name, digest in self.env.items() if digest != _digest_of(name)}


class Packed(NamedTuple):
    """A pickled parcel, and the names of what it carries beside its value."""

    content: bytes
    carried: list[str]


def _digest_of(variable: str) -> bytes:
    return hashlib.sha256(repr(os.environ.get(variable)).encode()).digest()


def _decorated(name: str, options: dict[str, Any], function: Any) -> Any:
    """Apply the decorator of this name to a function. Stored pickles call this as they are loaded."""
    return pkgutil.resolve_name(name)(**options)(function)


def _itself(value: Any) -> Any:
    return value


def _nameless(function: FunctionType) -> FunctionType:
    """Copy a function, so that cloudpickle does not find it under its name, and takes it by value."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    return copy


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle that refers to what a worker's imports make, and notes which modules and code it has met."""

    def __init__(self, file: io.BytesIO, places: dict[int, Place], patched: Collection[Place], known: Collection[str]):
        """`places` has the objects that a worker has too, and `known` the modules in which those were looked for."""
        super().__init__(file)
        self._places, self._patched, self._known = places, patched, known
        self._copies: dict[int, FunctionType] = {}
        self.sources: dict[str, list[str]] = {}  # Triton compiles from these, and tracebacks show them
        self.modules: set[str | None] = set()
        self.codes: list[CodeType] = []
        self.op_names: set[str] = set()

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        place = self._places.get(id(value))
        return place and (place.module, *map(list, place.steps))  # as new objects, which have no place themselves

    def _reduce_function(self, function: FunctionType) -> Any:
        """Reduce a function whose name would give a worker something else. None for any other."""
        home = home_of(function)
        if not is_users(home):
            place = patches.place_of(function.__module__, function.__qualname__.split("."))
            is_original = place in self._patched and not patches.is_users_code(function)
            return (patches.original, (place,)) if is_original else None
        is_copy = any(function is copy for copy in self._copies.values())
        if is_copy or (home == function.__module__ and home not in self._known):
            return None
        return _itself, (self._copies.setdefault(id(function), _nameless(function)),)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            self.codes.append(value)
            if not is_library(value.co_filename):
                self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value, 2),)  # cloudpickle would drop the name of its file
        if kind is FunctionType or issubclass(kind, type):
            self.modules |= {home_of(value), value.__module__}
        if kind is FunctionType and (reduced := self._reduce_function(value)):
            return reduced
        self.op_names.update((objects_internals.op_path(value) or "").split("."))
        if reducer := objects_internals.reducer_for(value):
            return reducer(self.proto)
        if issubclass(kind, ModuleType):
            self.modules.add(name := value.__name__)
            if kind is not ModuleType and sys.modules.get(name) is value:  # as torch.ops and torch.backends
                return importlib.import_module, (name,)
        if hasattr(kind, "cache_info"):  # which would be pickled by its name
            self.modules.add(value.__module__)
            if is_users(value.__module__):
                return _decorated, ("functools.lru_cache", value.cache_parameters(), value.__wrapped__)
        if triton_internals.is_kernel(value):
            # A kernel holds locks and compiled code. It is decorated again, as the worker's TRITON_INTERPRET says.
            return _decorated, tuple(triton_internals.outermost_decoration(value))
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """An unpickler that also reads the functions of unfinished runs from when this module had another name."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(__name__ if module == "runner.parcels" else module, name)

    def persistent_load(self, way: Any) -> Any:
        place = Place(way[0], tuple(map(tuple, way[1:])))
        try:
            return place.get()
        except (LookupError, AttributeError):
            raise BadValue(f"the caller has {place}, but a worker's import does not make it") from None


def _users_modules() -> dict[str, bool]:
    """Name the user's modules, and say of each whether a worker could find it by that name."""
    is_on_path = functools.cache(lambda package: bool(PathFinder.find_spec(package)))
    return {
        name: is_on_path(patches.package_of(name))
        for name, module in list(sys.modules.items())
        if name != "__main__" and is_users(name) and module.__name__ == name
    }


@contextlib.contextmanager
def _by_value(names: Collection[str]) -> Iterator[None]:
    """Have cloudpickle take these modules by value within the block."""
    added = [sys.modules[name] for name in names if name not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def _changed_switches(baseline: Baseline) -> dict[str, Any]:
    if "torch" not in sys.modules:
        return {}
    if modes := [mode for mode in switches_internals.active_modes() if mode not in baseline.modes]:
        raise BadValue(f"a worker cannot enter the caller's {modes[0]}. Enter it inside the function")
    ours = switches_internals.read_all()
    for name in filter(switches_internals.is_config, baseline.switches.keys() - ours.keys()):
        with contextlib.suppress(KeyError):  # an import has set it, and the caller has set it back
            ours[name] = switches_internals.default_of(name)
    return {name: value for name, value in ours.items() if describe_switch(value) != baseline.switches.get(name)}


class _Packer:
    """The pickling of one value. That shows which modules it needs, so it is repeated until none is new."""

    def __init__(self, value: Any, by_name: list[str], fresh: FreshProcess, env_names: Collection[str]) -> None:
        """`by_name` has the user's modules that a worker may import."""
        self._value, self._by_name, self._fresh, self._env_names = value, by_name, fresh, env_names
        self._imports: dict[str, None] = {}
        self._packages = set(ALWAYS_SEARCHED)
        self._ops: dict[str, Any] = {}

    def pack(self) -> Packed:
        """Make three pickles in a row: the search path with the source lines, the imports, and the parcel."""
        while True:
            needs = len(self._imports), len(self._packages), len(self._ops)
            baseline = self._fresh.baseline(self._imports, self._by_name)
            difference = Difference(baseline.snapshot)
            parcel = self._parcel(baseline, difference)
            body = io.BytesIO()
            pickler = _Pickler(body, difference.places, parcel.patches, baseline.snapshot.modules)
            failure = _try_to_dump(pickler, parcel)
            self._follow(pickler, baseline)
            if needs == (len(self._imports), len(self._packages), len(self._ops)):
                break
        if failure:
            for place, value in [*parcel.changes.items(), *parcel.patches.items(), *parcel.switches.items()]:
                pickler = _Pickler(io.BytesIO(), difference.places, parcel.patches, baseline.snapshot.modules)
                if cause := _try_to_dump(pickler, value):
                    cure = "Undo that or reload the module, and let the function or a `setup` make the change"
                    raise BadValue(f"{place} has changed since its import, and cannot be sent: {cause}. {cure}")
            raise BadValue(f"it cannot be sent to a worker: {failure}. {_CURE}")
        if missing := self._missing_ops(pickler, baseline):
            cure = "Register it in a module that the function imports, or with torch.library.custom_op"
            raise BadValue(f"the caller has registered the op {missing[0]}, which a worker would not have. {cure}")
        _refuse_patched_standard_library(pickler, baseline)
        search_path = [os.path.abspath(entry) for entry in sys.path]
        files = {name: sys.modules[name].__file__ for name in baseline.snapshot.modules if name in sys.modules}
        start = pickle.dumps((search_path, pickler.sources)) + pickle.dumps(_Imports(baseline.imports, files))
        return Packed(start + body.getvalue(), list(map(str, [*parcel.changes, *parcel.patches, *parcel.switches])))

    def _parcel(self, baseline: Baseline, difference: Difference) -> Parcel:
        users, borrowed = patches.find_patches(self._packages)
        users = {
            place: value for place, value in users.items() if baseline.patches.get(place, "") != patches.name_of(value)
        }
        settings = patches.find_settings(self._packages - set(ALWAYS_SEARCHED))
        switches = _changed_switches(baseline)
        ops, env = list(self._ops.values()), {name: _digest_of(name) for name in self._env_names}
        return Parcel(ops, self._value, difference.changes, users, borrowed, settings, switches, env)

    def _follow(self, pickler: _Pickler, baseline: Baseline) -> None:
        """Add the modules, packages and ops that a pickle has turned out to need."""
        packages = set(map(patches.package_of, list(sys.modules)))
        met = {*filter(None, pickler.modules), *imported_by(pickler.codes, [*self._by_name, *packages])}
        met |= baseline.packages & set(map(patches.package_of, baseline.names))
        is_new = (name for name in self._by_name if name in met and name not in baseline.snapshot.modules)
        self._imports |= dict.fromkeys(is_new)
        self._packages |= {patches.package_of(name) for name in met if not is_users(name)} - sys.stdlib_module_names
        self._packages -= {"runner", "cloudpickle"}
        for op in self._missing_ops(pickler, baseline):
            if "::" not in op:
                continue
            origins = objects_internals.origins_of_op(op)
            modules = [
                name
                for name, module in list(sys.modules.items())
                if type(module) is ModuleType and (vars(module).get("__file__") in origins or name == op.split(":")[0])
            ]
            importable = [name for name in modules if name in self._by_name or not is_users(name)]
            if not importable and (definition := objects_internals.custom_op(op)):
                self._ops[op] = definition
            else:
                self._imports |= dict.fromkeys(importable or [path for path in origins if path.endswith(".so")])

    def _missing_ops(self, pickler: _Pickler, baseline: Baseline) -> list[str]:
        """Name the ops that a worker would lack and that the code mentions, and the caller's kernels for aten's."""
        if "torch" not in sys.modules:
            return []
        names = names_in(pickler.codes) | baseline.names | pickler.op_names
        missing = sorted(objects_internals.op_names() - baseline.ops - self._ops.keys())
        return [op for op in missing if "::" not in op or names.issuperset(op.split("::"))]


def _refuse_patched_standard_library(pickler: _Pickler, baseline: Baseline) -> None:
    """Refuse code that names a patched part of the standard library. A worker's own clock and pipes are there too."""
    names = names_in(pickler.codes) | baseline.names
    met = {patches.package_of(name) for name in (*pickler.modules, *names, "builtins")}
    for place, value in patches.find_patches(met & sys.stdlib_module_names).users.items():
        name = str(place).rpartition(".")[2]
        if name in names and not name.startswith("_") and baseline.patches.get(place, "") != patches.name_of(value):
            raise BadValue(f"the caller has replaced {place}, which a worker would not. Do that in a `setup`")


def _try_to_dump(pickler: _Pickler, value: Any) -> str | None:
    """Pickle a value, and give the cause if that fails."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "backward hook .* will not be serialized")
            pickler.dump(value)
    except Exception as error:
        return str(error) or type(error).__name__
    return None


def pack(value: Any, fresh: FreshProcess, env_names: Collection[str]) -> Packed:
    """Pickle a function by value, with the globals that it uses. If those cannot be pickled, it goes by its name."""
    modules = _users_modules()
    defining = getattr(value.func if isinstance(value, functools.partial) else value, "__module__", None)

    def packed(by_name: list[str]) -> Packed:
        try:
            with _by_value(modules.keys() - by_name):
                return _Packer(value, by_name, fresh, env_names).pack()
        except RecursionError:
            raise BadValue("it cannot be sent to a worker: a variable of its modules is nested too deeply") from None

    on_path = [name for name, is_on_path in modules.items() if is_on_path]
    try:
        return packed([name for name in on_path if name != defining])
    except BadValue:
        if defining not in on_path:
            raise
        with contextlib.suppress(BadValue):
            return packed(on_path)
        raise


class _Imports(NamedTuple):
    """What a worker imports before it loads a parcel."""

    names: list[str]
    files: dict[str, str | None]  # from which the caller has its own modules

    def run(self) -> None:
        for name in self.names:
            import_one(name)
        for name, file in self.files.items():
            ours = getattr(sys.modules.get(name), "__file__", None)
            if file and ours and os.path.exists(file) and not os.path.samefile(file, ours):
                raise BadValue(f"the caller has {name} from {file}, but a worker finds {ours}. Rename one of them")


def unpack(path: Path) -> Parcel:
    """Load what `pack` has made, after restoring the caller's search path, source lines and imports."""
    with path.open("rb") as file:
        search_path, sources = pickle.load(file)
        sys.path += [entry for entry in search_path if entry not in sys.path]
        for name, lines in sources.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        first = _Unpickler(file).load()
        if not isinstance(first, _Imports):  # an earlier version has stored the value alone
            return Parcel([], first, {}, {}, {}, {}, {}, {})
        first.run()
        parcel: Parcel = _Unpickler(file).load()
        return parcel
