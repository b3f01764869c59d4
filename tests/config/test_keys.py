"""Every key is described, in the JSON Schema and in docs/keys.md alike."""

import re

import pytest

from runner.config.schema import Config, json_schema
from tests.generated_pages import DOCS, flattened


@pytest.fixture(scope="module")
def definitions():
    return json_schema()["$defs"]


def test_every_key_has_a_description(definitions):
    keys = {f"{model}.{name}": key for model in definitions for name, key in definitions[model]["properties"].items()}
    assert {"Launch.grid", "Requirement.that"} <= keys.keys()
    assert [name for name, key in keys.items() if not key.get("description")] == []


def test_the_page_has_every_key_once_as_the_schema_describes_it(definitions):
    rows = re.findall(r"^\| `(.+?)` \|.*?\| (.+) \|$", (DOCS / "keys.md").read_text(), re.MULTILINE)
    keys = [pair for model in ("Config", "Benchmark") for pair in flattened(definitions[model], definitions).items()]
    # A key that several kinds have has a paragraph for each.
    described = {
        (name, re.sub(r"^[a-z]+: ", "", part)) for name, key in keys for part in key["description"].split("\n\n")
    }
    assert sorted(rows) == sorted(described)


@pytest.mark.parametrize("group", ["measure", "timeout", "profile", "mlflow"])
def test_the_defaults_that_an_editor_offers_can_be_written(definitions, group):
    written = {name: key["default"] for name, key in definitions[group.title()]["properties"].items()}
    assert Config.model_validate({group: written}).model_dump() == Config().model_dump()
