"""The tables of docs/keys.md, made from the JSON Schema. Run this module to write them; the text between them stays."""

import json
import re
from pathlib import Path

from runner.config.benchmark import Benchmark, TensorBenchmark, spec_of
from runner.config.kinds import BUILT_IN_KINDS
from runner.config.schema import json_schema
from runner.config.settings import Settings

PAGE = Path(__file__).parents[2] / "docs/keys.md"


def _nested(key):
    """The definition of the keys under a key, and what stands between the two in a dotted name."""
    if "$ref" in key:
        return key["$ref"].rpartition("/")[2], ""
    if isinstance(key.get("additionalProperties"), dict):
        return _nested(key["additionalProperties"])[0], "NAME."
    inner = [*key.get("anyOf", ()), *([key["items"]] if "items" in key else ())]
    return next((nested for nested in map(_nested, inner) if nested[0]), (None, ""))


def flattened(model, definitions, prefix=""):
    """Each key by its dotted name, with the keys under it."""
    keys = {}
    for name, key in model["properties"].items():
        keys[prefix + name] = {**key, "is_required": name in model.get("required", ())}
        inner, between = _nested(key)
        if inner in definitions and "kind" not in definitions[inner].get("properties", {"kind"}):  # not a benchmark
            keys |= flattened(definitions[inner], definitions, f"{prefix}{name}.{between}")
    return keys


def _keys_of(model):
    schema = model.model_json_schema()
    definitions = schema["$defs"]
    return flattened(schema if "properties" in schema else definitions[model.__name__], definitions)


def sections():
    """The keys under each heading."""

    def without(keys, *others):
        return {name: key for name, key in keys.items() if not any(name in other for other in others)}

    definitions = json_schema()["$defs"]
    settings, common, tensors = map(_keys_of, (Settings, Benchmark, TensorBenchmark))
    kinds = {kind: _keys_of(spec_of(kind)) for kind in BUILT_IN_KINDS}
    checks = {name: key for name, key in common.items() if name.partition(".")[0] == "check"}
    launches = {name: key for name, key in kinds["cuda"].items() if name.startswith("launch.")}
    return {
        "The run": without(flattened(definitions["Config"], definitions), settings),
        "Settings": settings,
        "Every benchmark": without(common, settings, checks),
        "Checks": checks,
        "Tensors, arguments and work": without(tensors, common),
        "Launches": launches,
        **{f"The `{kind}` kind": without(keys, tensors, launches) for kind, keys in kinds.items()},
    }


def _default(key):
    if key["is_required"]:
        return "required"
    default = key.get("default")
    if default in (None, "", [], {}):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def _table(keys):
    rows = [f"| `{name}` | {_default(key)} | {key.get('description', '')} |\n" for name, key in keys.items()]
    return "".join(["| Key | Default | Meaning |\n", "|---|---|---|\n", *rows])


def with_tables(page):
    for heading, keys in sections().items():
        table = re.search(rf"^## {re.escape(heading)}\n(?:(?!## |\|).*\n)*((?:\|.*\n)+)", page, re.MULTILINE)
        assert table, f"docs/keys.md has no table under the heading '{heading}'"
        page = page[: table.start(1)] + _table(keys) + page[table.end(1) :]
    return page


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
