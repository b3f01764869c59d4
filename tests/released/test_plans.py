"""Configs and command lines that a release planned still plan to the same jobs and cases."""

import json
import lzma
from pathlib import Path

import pytest

from tests.planning import names
from tests.released.plans import lay_out, planned

RELEASE = Path(__file__).parent / "71929f0"
FROZEN = [json.loads(line) for line in lzma.decompress((RELEASE / "plans.jsonl.xz").read_bytes()).splitlines()]
# The keys of these mappings are the user's names, so one more is a difference and never a new field.
NAMED = {"bench", "variants", "axes", "swept", "env", "tags", "tensors", "kwargs", "let", "metrics", "expect"}


def place_of(place, key):
    return (*place, "*" if place and place[-1] in NAMED else key)


def places_in(data, place=()):
    if isinstance(data, dict):
        for key, value in data.items():
            yield place_of(place, key)
            yield from places_in(value, place_of(place, key))
    elif isinstance(data, list):
        for item in data:
            yield from places_in(item, place)


# A field that is at its default is not stored, so one that a plan lacks is new only if no plan has it.
KNOWN = set(places_in([each["jobs"] for each in FROZEN]))


def without_new_fields(data, place=()):
    if isinstance(data, list):
        return [without_new_fields(item, place) for item in data]
    if not isinstance(data, dict):
        return data
    known = [key for key in data if place_of(place, key) in KNOWN or NAMED & set(place[-1:])]
    return {key: without_new_fields(data[key], place_of(place, key)) for key in known}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return lay_out(RELEASE / "inputs", tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("frozen", FROZEN, ids=lambda each: f"{each['folder']}: {each['line']}".removeprefix(".: "))
def test_it_plans_as_released(frozen, inputs):
    now = without_new_fields(planned(frozen["line"], frozen["folder"], inputs))
    assert now == frozen["jobs"]
    assert json.dumps(now, sort_keys=True) == json.dumps(frozen["jobs"], sort_keys=True)  # 1, 1.0 and true differ


@pytest.mark.parametrize(
    "name", ["compiler", "libraries", "globals", "stream", "cublas_handle", "cluster", "experiment"]
)
def test_an_axis_may_be_named_like_a_newer_key(kernrig, name):
    file = kernrig.write("b.yaml", f"{{kind: python, call: time.sleep, axes: {{{name}: 1}}, args: [{name}]}}")
    folders = (RELEASE / "inputs/examples/conf",)
    assert names(file, f"{name}=[2,3]", config_dirs=folders) == [f"b[{name}=2]", f"b[{name}=3]"]
