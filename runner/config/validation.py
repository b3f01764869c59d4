"""Strict validation, with every problem reported at once and in the user's terms."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ValidationError

from runner.config.benchmark import Benchmark, Problems
from runner.config.hints import key_hint, keys_of
from runner.config.kinds import BUILT_IN_KINDS
from runner.config.origins import Origins
from runner.config.reader import KeyPath
from runner.config.schema import Config
from runner.config.specs import built_in_specs, spec_of, specs_for
from runner.errors import ConfigError, shorten

_MAX_SHOWN = 20
_REQUIRED = "this key is required"


def refuse(problems: Iterable[str]) -> None:
    """Raise one error for all the problems, if there are any."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        raise ConfigError(distinct[0])
    if distinct:
        lines = distinct if len(distinct) <= _MAX_SHOWN else [*distinct[:_MAX_SHOWN], "..."]
        raise ConfigError(f"{len(distinct)} problems:\n" + "\n".join(f"  {line}" for line in lines))


def _unknown_key(key: KeyPath, models: Iterable[type[BaseModel]]) -> str:
    name = str(key[-1])
    if name.count(")") > name.count("("):
        return "YAML split a call at its comma. Inside {...} put the whole call in quotes"
    return f"unknown key '{name}'. {key_hint(key, models)}"


def _problem(model: type[BaseModel], error: Any) -> str:
    key, value = error["loc"], error["input"]
    match error["type"]:
        case "extra_forbidden":
            name = str(key[-1])
            is_benchmarks = any(name in keys_of(spec) for spec in built_in_specs())
            if model is Config and len(key) == 1 and (is_benchmarks or (isinstance(value, dict) and "kind" in value)):
                return f"unknown key '{name}' at the top. Put benchmarks under `bench:`, or give a bare one its `kind`"
            if key[:-1] == ("inputs",) and isinstance(value, dict) and "shape" in value:
                return f"unknown key '{name}'. To declare a tensor, use `tensors` in place of `inputs`."
            return _unknown_key(key, [model])
        case "value_error":
            return str(error["ctx"]["error"])
        case "missing":
            return _REQUIRED
        case "model_type" | "dict_type":
            return _no_mapping(value)
    return f"{error['msg']}, not {shorten(value)}"


def _no_mapping(value: object) -> str:
    hint = ". A colon needs a space after it" if re.search(r"\w:\S", str(value)) else ""
    return f"expected keys and values, not {shorten(value)}{hint}"


def problems_in(model: type[BaseModel], error: ValidationError) -> Problems:
    for item in error.errors():
        yield tuple(part for part in item["loc"] if part != "[key]"), _problem(model, item)


def _written_problems(layer: Any, specs: list[type[Benchmark]]) -> Problems:
    """Of a benchmark or a variant. The first spec that has a key checks it, and a required key may come later."""
    if not isinstance(layer, dict):
        yield (), _no_mapping(layer)
        return
    left = {key: value for key, value in layer.items() if value is not None}  # a null removes a key
    if not isinstance(variants := left.pop("variants", {}), dict):
        yield ("variants",), _no_mapping(variants)
        variants = {}
    # A key of another built-in kind is told of once the benchmark is whole, since a variant may drop it.
    for spec in itertools.chain(specs, (spec_of(name) for name in BUILT_IN_KINDS if left)):
        try:
            spec.model_validate({key: left.pop(key) for key in keys_of(spec) if key in left})
        except ValidationError as error:
            yield from (each for each in problems_in(spec, error) if len(each[0]) > 1 or each[1] != _REQUIRED)
    for key in left:
        yield (key,), _unknown_key((key,), specs if set(specs) != {Benchmark} else built_in_specs())
    for name, variant in variants.items():
        own = [spec for spec in specs_for(variant) if spec is not Benchmark]
        for key, problem in _written_problems(variant or {}, [*own, *specs]):
            yield ("variants", name, *key), problem


def validate(data: dict[str, Any], origins: Origins) -> Config:
    """Check the type of every key as it is written. Gives the root's keys, without the benchmarks."""
    benches = data.get("bench") or {}
    problems = [
        (("bench", name, *key), problem)
        for name, bench in (benches.items() if isinstance(benches, dict) else ())
        if bench is not None
        for key, problem in _written_problems(bench, specs_for(bench))
    ]
    try:
        root = Config.model_validate({**data, "bench": {} if isinstance(benches, dict) else benches})
    except ValidationError as error:
        problems += problems_in(Config, error)
    refuse(origins.explain(key, problem) for key, problem in problems)
    return root
