"""`runner.bench`'s functions and keywords as a request like any other.

The functions are pickled into the outputs folder. A pickle can hold anything that the caller's process held, so only
its owner can read it, and it is removed once no run needs it.
"""

import contextlib
import fcntl
import hashlib
import os
import pkgutil
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from runner import triton_internals
from runner.carry.baseline import FreshProcess
from runner.carry.snapshot import is_users
from runner.carry.switches_internals import THREADS
from runner.config.benchmark import Benchmark
from runner.config.fields import EXTENSION_SUFFIXES, PICKLE_SUFFIX
from runner.config.request import Request
from runner.config.schema import Config
from runner.errors import BadValue, ConfigError, shorten
from runner.launch.runtime import worker_environment
from runner.pickling import Packed, pack
from runner.results.folder import LOCK_FILE, Run, list_folders, open_runs
from runner.results.writer import writing
from runner.runs.warm import warm_in_use
from runner.textfiles import expand_home

FUNCTIONS_FOLDER = ".functions"  # under output_dir, where `resume` finds them too
_CALLEE = re.compile(r"(variants\.[^.]+\.)?(call|setup|module)")  # the keys that name what is timed
_ROOT_KEYS = Config.model_fields.keys() - Benchmark.model_fields.keys() - {"bench"}
_Pack = Callable[[Any], Packed]


def store_function(output_dir: Path, name: str, content: bytes) -> Path:
    """Write a pickled function to a file that is named by its contents, so that the same one is kept once."""
    path = output_dir / FUNCTIONS_FOLDER / hashlib.sha256(content).hexdigest()[:16] / f"{name}{PICKLE_SUFFIX}"
    if not path.exists():
        with writing(path):
            path.parent.mkdir(0o700, exist_ok=True)
            (unfinished := path.with_suffix(f".{os.getpid()}")).touch(0o600)
            unfinished.write_bytes(content)
            unfinished.replace(path)
    return path


def functions_of(run: Run) -> list[Path]:
    """List the pickled functions that a run measures."""
    return [Path(path) for path in run.info.sources if path.endswith(PICKLE_SUFFIX)]


def _has_cases_left(run: Run) -> bool:
    was_stopped = run.info.status == "failed" and run.info.config.get("fail_fast")
    return not run.is_over or was_stopped or any(result.given_up for result in run.results)


def _forget_unneeded(output_dir: Path) -> None:
    """Remove the pickled functions that no run could resume with."""
    unneeded = {path.name: path for path in (output_dir / FUNCTIONS_FOLDER).iterdir() if path.is_dir()}
    if not unneeded:
        return
    is_last = True  # the last run's failures can still be retried
    for folder in reversed(list_folders(output_dir)):
        with contextlib.suppress(ConfigError):  # a damaged run cannot be resumed
            for run in open_runs(folder):
                used = {path.parent.name for path in functions_of(run)}
                if used & unneeded.keys() and (_has_cases_left(run) or (is_last and run.info.status == "failed")):
                    unneeded = {name: path for name, path in unneeded.items() if name not in used}
                is_last &= not used
    for path in unneeded.values():
        shutil.rmtree(path, ignore_errors=True)  # the next command tries again


@contextlib.contextmanager
def using_functions(output_dir: Path) -> Iterator[None]:
    """Keep the pickled functions while this lasts. The last command to leave removes those that no run needs."""
    with writing(folder := output_dir / FUNCTIONS_FOLDER):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield
    finally:
        with contextlib.suppress(BlockingIOError):  # another command is at work
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _forget_unneeded(output_dir)
        os.close(lock)


def _name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    if triton_internals.is_kernel(function):
        function = triton_internals.python_function(function)
    name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    return name if name.isidentifier() and name != "lambda" else "function"


def _is_module(value: Any) -> bool:
    """Whether a value is an nn.Module or a class of one. This goes by name, since the supervisor imports no torch."""
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    return any(kind.__module__ == "torch.nn.modules.module" and kind.__name__ == "Module" for kind in kinds)


def _keys_for(subject: Any) -> dict[str, Any]:
    if isinstance(subject, Mapping):
        return dict(subject)
    if triton_internals.is_kernel(subject):
        return {"kind": "triton", "call": subject}
    return {"kind": "python", "module" if _is_module(subject) else "call": subject}


def _with_callers_state(reference: str, key: str, packer: _Pack) -> Any:
    """Replace the name of a function by the function, if the caller has set something that only a pickle carries."""
    path = reference.rpartition(":")[0]
    is_file = path.endswith(".py")
    function = None
    if is_file:
        file = os.path.abspath(expand_home(path))
        modules = [module for name, module in list(sys.modules.items()) if is_users(name) and name != "__main__"]
        modules = [module for module in modules if module.__file__ == file]
    else:
        modules = [sys.modules[top]] if (top := re.split("[.:]", reference)[0]) in sys.modules else []
        with contextlib.suppress(ImportError, AttributeError, ValueError):  # the worker says what is wrong with it
            function = pkgutil.resolve_name(reference) if modules else None
    try:
        carried = packer((modules, function)).carried
    except BadValue as error:
        raise ConfigError(f"{key}: {error}") from None
    if function is not None and carried:
        return function
    if carried := [name for name in carried if name != THREADS]:
        cure = "Import the function and pass it, or use runner.run for a fresh process"
        raise ConfigError(f"{key}: code that is named by a text would not get the caller's {carried[0]}. {cure}")
    return reference


def _as_written(value: Any, key: str, folder: Path, packer: _Pack) -> Any:
    """Turn the value of a keyword into what a YAML file would have. A function becomes the name of its pickle."""
    if isinstance(value, Mapping):
        return {
            str(name): _as_written(item, f"{key}.{name}".lstrip("."), folder, packer) for name, item in value.items()
        }
    if isinstance(value, list | tuple | range):
        return [_as_written(item, key, folder, packer) for item in value]
    library = type(value).__module__.partition(".")[0]
    if library == "pandas" and hasattr(value, "columns"):
        return _as_written(value.to_dict("records"), key, folder, packer)
    is_array = library in ("numpy", "pandas") and hasattr(value, "tolist")
    if is_array and key.partition(".")[0] in ("axes", "points", "let"):
        return _as_written(value.tolist(), key, folder, packer)
    if isinstance(value, str) and _CALLEE.fullmatch(key) and not value.rpartition(":")[0].endswith(EXTENSION_SUFFIXES):
        value = _with_callers_state(value, key, packer)
    if value is None or type(value) in (bool, int, float, str):
        return value
    is_dtype_or_device = library in ("torch", "numpy") and re.search("dtype|device", str(type(value)), re.I)
    if is_dtype_or_device or isinstance(value, os.PathLike | str):
        return str(value)
    if not (callable(value) or triton_internals.is_kernel(value)):
        cure = "Declare it under `tensors`, return it from `inputs`, or use it in a closure"
        raise ConfigError(f"{key}: {shorten(value)} cannot stand in a config. {cure}")
    try:
        name = _name_of(value)
        return f"{store_function(folder, name, packer(value).content)}:{name}"
    except BadValue as error:
        raise ConfigError(f"{key}: {error}") from None


def _env_names(keys: Mapping[Any, Any]) -> list[str]:
    """Name the variables that `env` sets, for the benchmark or for a variant."""
    variants = keys.get("variants")
    owners = [keys, *(variants.values() if isinstance(variants, Mapping) else ())]
    envs = [owner.get("env") for owner in owners if isinstance(owner, Mapping)]
    return [str(name) for env in envs if isinstance(env, Mapping) for name in env]


def output_dir_in(keys: Mapping[str, Any]) -> Path:
    return expand_home(keys.get("output_dir", Config().output_dir)).absolute()


def request_for(subject: Any, name: str | None, keys: Mapping[str, Any]) -> Request:
    """Make the request for a call of `runner.bench`.

    `subject` is a function, a module or a kernel, or a mapping of variant names to those or to their keys.
    """
    if isinstance(subject, Mapping):
        if not subject or "variants" in keys:
            raise ConfigError("give the variants once, as a mapping with at least one function")
        own: dict[str, Any] = {"variants": {label: _keys_for(variant) for label, variant in subject.items()}}
    else:
        own = {} if subject is None else _keys_for(subject)
        if twice := own.keys() & keys.keys() - {"kind"}:
            raise ConfigError(f"`{twice.pop()}` is given twice")
    if name is None:
        name = "bench" if subject is None or isinstance(subject, Mapping) else _name_of(subject)
    warm = warm_in_use()
    with warm.fresh() if warm else FreshProcess(worker_environment({})) as fresh:
        given = {"kind": "python", **own, **keys}
        packer = partial(pack, fresh=fresh, env_names=_env_names(given))
        written = _as_written(given, "", output_dir_in(keys), packer)
    root = {key: written.pop(key) for key in list(written) if key in _ROOT_KEYS}
    return Request(data={**root, "bench": {name: written}}, command_line=["bench", name])
