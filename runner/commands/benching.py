"""Functions of the caller's own, and keywords, as a request like any other."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.commands.function_store import store_function
from runner.config.benchmark import Benchmark
from runner.config.request import Request
from runner.config.schema import Config
from runner.errors import BadValue, ConfigError, shorten
from runner.parcels import is_triton_kernel, pack

_ROOT_KEYS = Config.model_fields.keys() - Benchmark.model_fields.keys() - {"bench"}


def _name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    while is_triton_kernel(function):
        function = function.fn
    name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    return name if name.isidentifier() and name != "lambda" else "function"


def _is_module(value: Any) -> bool:
    """By name, since the supervisor does not import torch."""
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    return any(kind.__module__ == "torch.nn.modules.module" and kind.__name__ == "Module" for kind in kinds)


def _keys_for(subject: Any) -> dict[str, Any]:
    if isinstance(subject, Mapping):
        return dict(subject)
    if is_triton_kernel(subject):
        return {"kind": "triton", "call": subject}
    return {"kind": "python", "module" if _is_module(subject) else "call": subject}


def _as_written(value: Any, key: str, folder: Path) -> Any:
    """As a YAML file would have it."""
    if isinstance(value, Mapping):
        return {str(name): _as_written(item, f"{key}.{name}".lstrip("."), folder) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_written(item, key, folder) for item in value]
    library = type(value).__module__.partition(".")[0]
    if library == "pandas" and hasattr(value, "columns"):
        return _as_written(value.to_dict("records"), key, folder)
    if (
        library in ("numpy", "pandas")
        and hasattr(value, "tolist")
        and key.partition(".")[0] in ("axes", "points", "let")
    ):
        return _as_written(value.tolist(), key, folder)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike | str) or (
        library in ("torch", "numpy") and re.search("dtype|device", str(type(value)), re.I)
    ):
        return str(value)
    if not (callable(value) or is_triton_kernel(value)):
        cure = "Declare it under `tensors`, return it from `inputs`, or use it in a closure"
        raise ConfigError(f"{key}: {shorten(value)} cannot stand in a config. {cure}")
    try:
        name = _name_of(value)
        return f"{store_function(folder, name, pack(value))}:{name}"
    except BadValue as error:
        raise ConfigError(f"{key}: {error}") from None


def output_dir_in(keys: Mapping[str, Any]) -> Path:
    return Path(keys.get("output_dir", Config().output_dir)).expanduser().absolute()


def request_for(subject: Any, name: str | None, keys: Mapping[str, Any]) -> Request:
    """`subject` is a function, a module or a kernel, or a mapping of variant names to those or to their keys."""
    if isinstance(subject, Mapping):
        if not subject or "variants" in keys:
            raise ConfigError("give the variants once, as a mapping with at least one function")
        own: dict[str, Any] = {"variants": {label: _keys_for(each) for label, each in subject.items()}}
    else:
        own = {} if subject is None else _keys_for(subject)
        if twice := own.keys() & keys.keys() - {"kind"}:
            raise ConfigError(f"`{twice.pop()}` is given twice")
    if name is None:
        name = "bench" if subject is None or isinstance(subject, Mapping) else _name_of(subject)
    written = _as_written({"kind": "python", **own, **keys}, "", output_dir_in(keys))
    root = {key: written.pop(key) for key in list(written) if key in _ROOT_KEYS}
    return Request(data={**root, "bench": {name: written}}, command_line=["bench", name])
