"""The paths in a config, which are found by the types of their keys and are relative to the file that holds them."""

import os
import shutil
import typing
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from runner.config.fields import CODE_SUFFIXES, DATA_SUFFIXES, PathTo, as_list
from runner.config.origins import Origins
from runner.config.scalars import KeyPath
from runner.errors import ConfigError

Data = dict[str, Any]
_ANY_NAME = "*"  # in a key: every name of a mapping, such as `tensors`


def _parts_of(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts_of(argument)


@cache
def path_keys(model: type[BaseModel]) -> dict[KeyPath, PathTo]:
    """The keys of a model that hold paths, also those of a model under one of its keys, such as check.reference."""
    keys: dict[KeyPath, PathTo] = {}
    for name, field in model.model_fields.items():
        if name == "variants":  # each is a benchmark by itself
            continue
        start: KeyPath = (field.alias or name,)
        if typing.get_origin(field.annotation) is dict:
            start += (_ANY_NAME,)
        for part in (*field.metadata, *_parts_of(field.annotation)):
            if isinstance(part, PathTo):
                keys[start] = part
            elif isinstance(part, type) and issubclass(part, BaseModel):
                keys |= {(*start, *key): target for key, target in path_keys(part).items()}
    return keys


def path_in(text: str, target: PathTo) -> str | None:
    """The path in a value such as file.py:name, or None for a function that is named by its module."""
    place = text.rpartition(":")[0]
    if target is not PathTo.FUNCTION:
        return place if target is PathTo.DATA and place.lower().endswith(DATA_SUFFIXES) else text
    return place if place.endswith(CODE_SUFFIXES) else None


def _values_at(node: Any, pattern: KeyPath, key: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if len(key) == len(pattern):
        yield key, node
    elif (part := pattern[len(key)]) == _ANY_NAME:
        for name, inner in (node or {}).items():
            yield from _values_at(inner, pattern, (*key, name))
    else:
        yield from _values_at(getattr(node, str(part), None), pattern, (*key, part))


def texts_of(model: BaseModel) -> Iterator[tuple[KeyPath, PathTo, str]]:
    """The text under each key of a model that may hold a path. A key for a function may hold arguments instead."""
    for pattern, target in path_keys(type(model)).items():
        for key, value in _values_at(model, pattern):
            if target is not PathTo.FUNCTION or isinstance(value, str):
                yield from ((key, target, text) for text in as_list(value))


def change_paths(data: Data, keys: Mapping[KeyPath, PathTo], change: Callable[[KeyPath, str], str]) -> Data:
    """A copy of a written or dumped benchmark, with `change(key, path)` in place of each path."""

    def changed(node: Any, pattern: KeyPath, key: KeyPath) -> Any:
        target, left = keys[pattern], pattern[len(key) :]
        if left and isinstance(node, dict):
            names = (name for name in node if left[0] in (name, _ANY_NAME) and node[name] is not None)
            return {**node, **{name: changed(node[name], pattern, (*key, name)) for name in names}}
        if target is PathTo.FUNCTION:
            if not isinstance(node, str) or len(left) > 1:  # text may be short for a mapping of one key
                return node
        elif left:
            return node
        elif isinstance(node, list | tuple):
            return [changed(item, pattern, key) for item in node]
        path = path_in(str(node), target)
        return node if path is None else change(key, path) + str(node).removeprefix(path)

    for pattern in keys:
        data = changed(data, pattern, ())
    return data


def anchor_paths(data: Data, keys: Mapping[KeyPath, PathTo], folder_of: Callable[[KeyPath], Path]) -> Data:
    """Make paths absolute, each against the file that holds it. `folder` is by default that of the code's key."""
    data = change_paths(data, keys, lambda key, path: os.path.normpath(folder_of(key) / os.path.expanduser(path)))
    code_keys = [key for target in (PathTo.FUNCTION, PathTo.FILE) for key in keys if keys[key] is target]
    for key in (*code_keys, ("source",), ("code",)):
        if len(key) == 1 and data.get(str(key[0])):
            return {"folder": str(folder_of(key)), **data}
    return data


def with_interpreter(layer: dict[str, Any], key: KeyPath, origins: Origins) -> dict[str, Any]:
    """The root's keys or a benchmark's, with `runtime.python` as the whole path of a Python.

    Links are not followed, since that would leave the environment.
    """
    layer = dict(layer)
    if named := (layer.get("runtime") or {}).get("python"):
        place = (*key, "runtime", "python")
        path = os.path.normpath(origins.folder(place) / os.path.expanduser(str(named)))
        python = shutil.which(os.path.join(path, "bin", "python")) or shutil.which(path) or shutil.which(str(named))
        if not python:
            raise ConfigError(
                origins.explain(place, f"{path} is no Python that can be run, and no environment with one")
            )
        layer["runtime"] = {"python": os.path.abspath(python)}
    if variants := layer.get("variants"):
        layer["variants"] = {
            label: variant and with_interpreter(variant, (*key, "variants", label), origins)
            for label, variant in variants.items()
        }
    return layer
