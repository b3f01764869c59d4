"""The key `part_of`."""

import pytest

from runner.errors import ConfigError
from tests.planning import plan

CONFIG = """
bench:
  model: {{kind: python, call: time.time}}
  op: {{kind: python, call: time.time, variants: {{a: {{}}, b: {{}}}}, {}}}
"""
PART = "part_of: model, points: [{calls: 3}]"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("part_of: modle, axes: {calls: 1}", r"ops.yaml:3.*no benchmark 'modle'. Did you mean 'model'"),
        ("part_of: op, axes: {calls: 1}", "a part of itself"),
        ("part_of: model", "a part needs `calls`"),
        ("part_of: model, points: [{calls: 1.5}]", "a whole number from 0 up, not 1.5"),
        ("part_of: model, axes: {calls: -1}", "a whole number from 0 up, not -1"),
    ],
)
@pytest.mark.parametrize("selection", [[], ["bench=op"]])
def test_a_part_names_another_benchmark_and_counts_its_calls(kernrig, keys, message, selection):
    with pytest.raises(ConfigError, match=message.partition(". Did")[0] if selection else message):
        plan(kernrig.write("ops.yaml", CONFIG.format(keys)), *selection)


def test_a_part_runs_without_its_whole_and_so_does_its_stored_config(kernrig):
    path = kernrig.write("ops.yaml", CONFIG.format(PART))
    (result,) = kernrig.quick(path, "bench=op", "variant=b")
    assert (result["case"], result["part_of"]) == ("op[calls=3,variant=b]", "model")
    assert [case.name for case in plan(kernrig.latest / ".hydra/config.yaml")] == [result["case"]]
    assert [case.name for case in plan(path, "variant=b")] == ["model", result["case"]]
