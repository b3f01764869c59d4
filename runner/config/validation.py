"""Strict validation, with every problem reported at once and in the user's terms."""

import re
import typing
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ValidationError

from runner.config.origins import Origins
from runner.config.reader import KeyPath
from runner.config.schema import Benchmark, Config
from runner.errors import ConfigError, shorten, suggest

_MAX_SHOWN = 20


def refuse(problems: Iterable[str]) -> None:
    """Raise one error for all the problems, if there are any."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        raise ConfigError(distinct[0])
    if distinct:
        lines = distinct[:_MAX_SHOWN] + ["..."] * (len(distinct) > _MAX_SHOWN)
        raise ConfigError(f"{len(distinct)} problems:\n" + "\n".join(f"  {line}" for line in lines))


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)


def keys_of(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def dotted_root_keys() -> list[str]:
    keys = []
    for name, annotation in keys_of(Config).items():
        inner = _model_in(annotation) if name != "bench" else None
        keys += [name, *(f"{name}.{key}" for key in (keys_of(inner) if inner else ()))]
    return keys


def _keys_beside(key: KeyPath) -> list[str]:
    model: type[BaseModel] = Config
    parts = iter(key[:-1])
    for part in parts:
        annotation = keys_of(model).get(str(part))
        model = Benchmark if part == "variants" else _model_in(annotation) or model
        if typing.get_origin(annotation) in (dict, list):
            next(parts, None)
    return list(keys_of(model))


def _problem(error: Any) -> str:
    key, value = error["loc"], error["input"]
    match error["type"]:
        case "extra_forbidden":
            name = str(key[-1])
            if name.count(")") > name.count("("):
                return "YAML split a call at its comma. Inside {...} put the whole call in quotes"
            if len(key) == 1 and (name in keys_of(Benchmark) or (isinstance(value, dict) and "kind" in value)):
                return f"unknown key '{name}' at the top. Put benchmarks under `bench:`, or give a bare one its `kind`"
            return f"unknown key '{name}'. {suggest(name, _keys_beside(key))}"
        case "value_error":
            return str(error["ctx"]["error"])
        case "missing":
            return "this key is required"
        case "model_type" | "dict_type":
            hint = ". A colon needs a space after it" if re.search(r"\w:\S", str(value)) else ""
            return f"expected keys and values, not {shorten(value)}{hint}"
    return f"{error['msg']}, not {shorten(value)}"


def validate(data: dict[str, Any], origins: Origins) -> Config:
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        found = error.errors()
        refuse(origins.explain([part for part in item["loc"] if part != "[key]"], _problem(item)) for item in found)
        raise
