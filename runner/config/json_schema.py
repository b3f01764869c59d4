"""The JSON Schema of config files, for editors."""

from typing import Any

from runner.config.kinds import installed_kinds
from runner.config.schema import Config
from runner.config.specs import spec_of

# Hydra takes these out of a file before it is validated.
_HYDRAS_KEYS = {
    "defaults": {
        "type": "array",
        "description": "The built-ins and other files that this file builds on, such as `- bench: [copy, matmul]`.",
    },
    "hydra": {
        "type": "object",
        "description": "Hydra's own settings, such as the launcher, the sweeper and callbacks.",
    },
}


def _merged(by_kind: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A key that several kinds have. Where they describe it differently, it gets each one's description."""
    first = next(iter(by_kind.values()))
    described = {kind: key["description"] for kind, key in by_kind.items() if "description" in key}
    if len(set(described.values())) < 2:
        return first
    return {**first, "description": "\n\n".join(f"{kind}: {text}" for kind, text in described.items())}


def json_schema() -> dict[str, Any]:
    """For a file with root keys, or with one bare benchmark."""
    root = Config.model_json_schema()
    definitions = root.pop("$defs")
    of_kinds: dict[str, dict[str, Any]] = {}
    for kind in installed_kinds():
        own = spec_of(kind).model_json_schema()
        definitions = own.get("$defs", {}) | definitions
        for name, key in own.get("properties", {}).items():
            of_kinds.setdefault(name, {})[kind] = key

    definitions["Benchmark"]["description"] = "A benchmark, or one of its variants."
    keys = definitions["Benchmark"]["properties"]  # those of every kind, since variants may mix them
    keys["kind"] = {"type": "string", "enum": list(installed_kinds()), "description": keys["kind"]["description"]}
    keys |= {name: _merged(by_kind) for name, by_kind in of_kinds.items() if name not in keys}
    for key in keys.values():  # in a variant, null removes a key
        if "type" in key or "$ref" in key:
            key["anyOf"] = [{name: key.pop(name) for name in ("type", "$ref", "enum") if name in key}, {"type": "null"}]

    profile = root["properties"]["profile"]
    profile["anyOf"] = [{"$ref": profile.pop("$ref")}, {"type": ["string", "boolean"]}]
    root["properties"] |= _HYDRAS_KEYS
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "kernrig",
        "if": {"anyOf": [{"required": ["kind"]}, {"required": ["variants"]}]},
        "then": {"$ref": "#/$defs/Benchmark"},
        "else": {"$ref": "#/$defs/Config"},
        "$defs": definitions | {"Config": {**root, "patternProperties": {"^(x-|_|\\.)": {}}}},
    }
