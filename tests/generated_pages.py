"""The parts of the manual that are made from the code. `python -m tests.generated_pages` writes them all.

Only the first table under each of the headings is replaced, so the text around it stays.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from unittest import mock

from runner.cli.args import COMMANDS, Parser
from runner.cli.main import find_command
from runner.config.benchmark import Benchmark, TensorBenchmark, spec_of
from runner.config.kinds import BUILT_IN_KINDS
from runner.config.schema import json_schema
from runner.config.settings import Settings
from runner.metrics import METRICS
from runner.warning_codes import WORDINGS, Consequence, consequence_of, summary_of

DOCS = Path(__file__).parents[1] / "docs"
WARNING_HEADINGS = {
    Consequence.NO_TIME: "No time",
    Consequence.NO_CREDIT: "No credit",
    Consequence.CAVEAT: "Caveats",
    Consequence.REMARK: "Remarks",
}


def _table(columns, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n" for cells in (columns, *rows)]
    lines.insert(1, "|" + "---|" * len(columns) + "\n")
    return "".join(lines)


def _sentence(words):
    return words and f"{words[0].upper()}{words[1:]}."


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


def _key_sections():
    """The keys under each heading. Those that several kinds share have a heading of their own."""

    def without(keys, *others):
        return {name: key for name, key in keys.items() if not any(name in other for other in others)}

    definitions = json_schema()["$defs"]
    settings, common, tensors = map(_keys_of, (Settings, Benchmark, TensorBenchmark))
    kinds = {kind: _keys_of(spec_of(kind)) for kind in BUILT_IN_KINDS}
    checks = {name: key for name, key in common.items() if name.partition(".")[0] == "check"}
    launches = {name: key for name, key in kinds["cuda"].items() if name.startswith("launch.")}
    compiled = {name: key for name, key in without(kinds["cuda"], tensors).items() if kinds["python"].get(name) == key}
    own = {kind: without(keys, tensors, launches) for kind, keys in kinds.items()}
    own |= {kind: without(own[kind], compiled) for kind in ("python", "cuda")}
    return {
        "The run": without(flattened(definitions["Config"], definitions), settings),
        "Settings": settings,
        "Every benchmark": without(common, settings, checks),
        "Checks": checks,
        "Tensors, arguments and work": without(tensors, common),
        "Launches": launches,
        "Compiled code": compiled,
        **{f"The `{kind}` kind": keys for kind, keys in own.items()},
    }


def _default(key):
    if key["is_required"]:
        return "required"
    default = key.get("default")
    if default in (None, "", [], {}):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def _key_tables():
    return {
        heading: _table(
            ("Key", "Default", "Meaning"),
            [(f"`{name}`", _default(key), key["description"]) for name, key in keys.items()],
        )
        for heading, keys in _key_sections().items()
    }


def _warning_tables():
    return {
        heading: _table(
            ("Code", "Means", "Cure"),
            [
                (f"`{code}`", _sentence(summary_of(code)), _sentence(wording.cure))
                for code, wording in WORDINGS.items()
                if consequence_of(code) is consequence
            ],
        )
        for consequence, heading in WARNING_HEADINGS.items()
    }


def _metric_tables():
    rows = [(f"`{name}`", metric.meaning) for name, metric in METRICS.items()]
    return {"Metrics": _table(("Metric", "Meaning"), rows)}


class _Built(Exception):
    pass


def _parser_of(command):
    """The parser that a command builds, which is stopped before it reads anything."""
    module, _ = find_command(command.split())
    with mock.patch.object(Parser, "read", autospec=True, side_effect=_Built) as read, suppress(_Built):
        module.main([])
    return read.call_args.args[0]


def _command_row(command):
    parser = _parser_of(command)
    usages = parser.format_usage().removeprefix("usage: ").splitlines()
    # The flags have a column of their own, and the text below the table has the keys that all commands take.
    operands = [re.sub(r" \[(-|COMMAND|output_dir=|mlflow\.).*?\]", "", usage.strip()) for usage in usages]
    does = COMMANDS[command][1] if command else " ".join(parser.description.partition(".\n")[0].split())
    flags = [max(flag.option_strings, key=len) for flag in parser.flags if flag.dest != "help"]
    return ", ".join(f"`{usage}`" for usage in operands), _sentence(does), ", ".join(f"`{flag}`" for flag in flags)


def _command_tables():
    return {"Commands": _table(("Command", "Does", "Flags"), map(_command_row, ["", *COMMANDS]))}


_TABLES = {
    "keys.md": _key_tables,
    "warnings.md": _warning_tables,
    "results.md": _metric_tables,
    "reference.md": _command_tables,
}
GENERATED = (*_TABLES, "kernrig.schema.json")


def up_to_date(name):
    """The text that a file under docs/ should have."""
    if name not in _TABLES:
        return json.dumps(json_schema(), indent=1) + "\n"
    page = (DOCS / name).read_text()
    for heading, table in _TABLES[name]().items():
        old = re.search(rf"^## {re.escape(heading)}\n(?:(?!#|\|).*\n)*((?:\|.*\n)+)", page, re.MULTILINE)
        assert old, f"docs/{name} has no table under the heading '{heading}'"
        page = page[: old.start(1)] + table + page[old.end(1) :]
    return page


if __name__ == "__main__":
    for generated in GENERATED:
        (DOCS / generated).write_text(up_to_date(generated))
