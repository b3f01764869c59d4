"""Resolving `${...}` with OmegaConf, within limits."""

import re
from collections.abc import Collection
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.loader import MAX_FILE_BYTES, MAX_NODES
from runner.config.origins import Node
from runner.config.scalars import KeyPath, Verbatim
from runner.errors import ConfigError

_MAX_DEPTH = 50
_TOO_MUCH = "the interpolations expand to too much"


class _Sealed:
    """Text that OmegaConf is not to read. It looks for `${` in every str, so this is none."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def interpolate(config: Node, helpers: Collection[str], cache: dict[str, Any]) -> Node:
    """Resolve a config, and leave out the keys in `helpers`, which are there only to be referred to.

    `cache` holds what resolvers such as `now` have given, so that every job of a sweep gets the same.
    """
    data = _sealed(config.value)
    if "${" not in repr(data):
        return config.without(*helpers)
    root = _to_omegaconf(data, config)
    OmegaConf.get_cache(root).update(cache)
    resolved = _Expander(config).expand(root, (), skipped=helpers)
    cache.update(OmegaConf.get_cache(root))
    return config.holding(resolved)


def opened(config: Node, key: KeyPath, text: str) -> dict[str, Any] | list[Any] | None:
    """The mapping or list that the interpolation `text` at a key stands for, or None if it stands for neither.

    Each part is a reference where it can be, so that it still follows a later change to what it refers to.
    """
    target: Any = _to_omegaconf(_sealed(config.value), config)
    try:
        for name in key:
            target = target[int(name) if OmegaConf.is_list(target) else name]
    except (OmegaConfBaseException, RecursionError):
        return None
    if not OmegaConf.is_config(target):
        return None
    reference = re.fullmatch(r"\$\{\s*(\.*)([^:]*?)\s*\}", text)

    def part(name: str | int) -> Any:
        if not reference or name == "code" or not re.fullmatch(r"[\w-]+", str(name)):
            return _Expander(config).part(target, (*key, name))
        dots = reference[1] and f"{reference[1]}."  # the new reference stands one level further down
        return f"${{{dots}{reference[2]}.{name}}}"

    if OmegaConf.is_list(target):
        return [part(index) for index in range(len(target))]
    return {name: part(name) for name in target}


def _sealed(data: Any, name: str = "") -> Any:
    """A copy of data in which `code` and Verbatim text are safe from OmegaConf."""
    if isinstance(data, dict):
        return {inner: _sealed(value, inner) for inner, value in data.items()}
    if isinstance(data, list):
        return [_sealed(item) for item in data]
    is_verbatim = isinstance(data, Verbatim) or (name == "code" and isinstance(data, str))
    return _Sealed(data) if is_verbatim and "${" in data else data


def _to_omegaconf(data: dict[str, Any], config: Node) -> DictConfig:
    _refuse_bomb(data, config)
    try:
        return OmegaConf.create(data, flags={"allow_objects": True})  # for _Sealed and the types of scalars.py
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: bad interpolation ({str(error).splitlines()[0]})") from None


class _Expander:
    """Turns OmegaConf's nodes into resolved data, and stops when that grows too large."""

    def __init__(self, config: Node) -> None:
        self._config = config
        self._budget = MAX_NODES * 10

    def expand(self, node: Any, key: KeyPath, skipped: Collection[str] = ()) -> Any:
        if isinstance(node, DictConfig):
            names: list[Any] = [name for name in node if name not in skipped]
            return {name: self.part(node, (*key, name)) for name in names}
        return [self.part(node, (*key, index)) for index in range(len(node))]

    def part(self, node: Any, key: KeyPath) -> Any:
        """The resolved value of the part of `node` that the end of `key` names."""
        try:
            value = "???" if OmegaConf.is_missing(node, key[-1]) else node[key[-1]]
        except (OmegaConfBaseException, RecursionError) as error:
            raise _error_at(self._config, key, str(error).splitlines()[0]) from None
        if isinstance(value, _Sealed):
            value = Verbatim(value.text)
        self._budget -= 1
        if isinstance(value, str):
            self._budget -= len(value) * MAX_NODES // MAX_FILE_BYTES
        if self._budget < 0 or len(key) > _MAX_DEPTH + 1:
            raise _error_at(self._config, key[:4], _TOO_MUCH)
        return self.expand(value, key) if OmegaConf.is_config(value) else value


def _error_at(config: Node, key: KeyPath, problem: str) -> ConfigError:
    return ConfigError(config.origin_at(key).explain(problem, key))


def _value_at(data: Any, key: KeyPath) -> Any:
    for part in key:
        if isinstance(data, list) and str(part).isdecimal() and int(part) < len(data):
            data = data[int(part)]
        else:
            data = data.get(part) if isinstance(data, dict) else None
    return data


def _refuse_bomb(data: dict[str, Any], config: Node) -> None:
    """Estimate what references expand to. OmegaConf would spend minutes on nine that each name the last nine times."""
    sizes: dict[KeyPath, int] = {}

    def size(key: KeyPath) -> int:
        if key in sizes:
            return sizes[key]
        sizes[key] = 1  # a cycle is OmegaConf's to report
        value = _value_at(data, key)
        if isinstance(value, dict | list):
            names = value if isinstance(value, dict) else range(len(value))
            sizes[key] += sum(size((*key, name)) for name in names)
        elif isinstance(value, str):
            for dots, path in re.findall(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}", value):
                start = key[: -len(dots)] if dots else ()
                sizes[key] += size((*start, *re.findall(r"[\w-]+", path)))
            if sizes[key] > MAX_NODES // 5:
                raise _error_at(config, key, _TOO_MUCH)
        return sizes[key]

    try:
        size(())
    except RecursionError:
        raise ConfigError("the interpolations refer to each other too deeply") from None
