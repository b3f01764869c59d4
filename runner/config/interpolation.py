"""Resolving `${...}`, within limits."""

import re
from collections.abc import Collection
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.loader import MAX_FILE_BYTES, MAX_NODES, KeyPath
from runner.config.origins import Origins
from runner.config.overrides import LITERAL_INTERPOLATION
from runner.errors import ConfigError


def interpolate(data: dict[str, Any], origins: Origins, helpers: Collection[str], cache: dict[str, Any]) -> Any:
    """`data` resolved, and without the keys in `helpers`, which are there only to be referred to.

    `cache` holds what resolvers such as `now` have given, so that every job of a sweep gets the same.
    """
    resolved = _resolve(data, origins, helpers, cache)
    return _restore_text({key: value for key, value in resolved.items() if key not in helpers})


def _resolve(data: dict[str, Any], origins: Origins, helpers: Collection[str], cache: dict[str, Any]) -> Any:
    if "${" not in repr(data):
        return data
    budget = MAX_NODES * 10

    def resolve(node: Any, key: KeyPath) -> Any:
        nonlocal budget
        resolved: Any = {} if isinstance(node, DictConfig) else [None] * len(node)
        names: Any = node if isinstance(node, DictConfig) else range(len(node))
        for name in (name for name in names if key or name not in helpers):
            try:
                value = "???" if OmegaConf.is_missing(node, name) else node[name]
            except (OmegaConfBaseException, RecursionError) as error:
                raise ConfigError(origins.explain((*key, name), str(error).splitlines()[0])) from None
            budget -= 1 + (len(value) * MAX_NODES // MAX_FILE_BYTES if isinstance(value, str) else 0)
            if budget < 0 or len(key) > 50:
                raise ConfigError(origins.explain((*key, name)[:4], "the interpolations expand to too much"))
            resolved[name] = resolve(value, (*key, name)) if OmegaConf.is_config(value) else value
        return resolved

    _refuse_bomb(data, origins)
    try:
        root = OmegaConf.create(data)
        OmegaConf.get_cache(root).update(cache)
        resolved = resolve(root, ())
        cache.update(OmegaConf.get_cache(root))
        return resolved
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: bad interpolation ({str(error).splitlines()[0]})") from None


def _refuse_bomb(data: dict[str, Any], origins: Origins) -> None:
    """Estimate what references expand to. OmegaConf would spend minutes on nine that each name the last nine times."""
    sizes: dict[KeyPath, int] = {}

    def size(key: KeyPath) -> int:
        if key not in sizes:
            sizes[key] = 1  # a cycle is OmegaConf's to report
            node: Any = data
            for part in key:
                listed = isinstance(node, list) and str(part).isdigit() and int(part) < len(node)
                node = node[int(part)] if listed else node.get(part) if isinstance(node, dict) else None
            if isinstance(node, dict | list):
                sizes[key] += sum(size((*key, part)) for part in (node if isinstance(node, dict) else range(len(node))))
            elif isinstance(node, str):
                for dots, name in re.findall(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}", node):
                    sizes[key] += size((*(key[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", name)))
                if sizes[key] > MAX_NODES // 5:
                    raise ConfigError(origins.explain(key, "the interpolations expand to too much"))
        return sizes[key]

    try:
        size(())
    except RecursionError:
        raise ConfigError("the interpolations refer to each other too deeply") from None


def _restore_text(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _restore_text(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_restore_text(item) for item in data]
    return data.replace(LITERAL_INTERPOLATION, "${") if isinstance(data, str) else data
