"""The examples of JAX, Numba and Warp, on the CPU."""

import re

import pytest

from tests.support.shipped import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("example", ["jax_softmax", "numba_axpy", "warp_axpy"])
def test_an_example_is_checked_on_new_values_of_every_input(kernrig, example):
    result = kernrig.quick(ROOT / f"examples/{example}.yaml", "n=1024")[0]
    assert (result["status"], result["checked"]) == ("ok", True), (result["reason"], result["warnings"])
    assert result["checks"]["new_values"] == "passed" and "held" not in result["method"]


def test_the_manual_quotes_the_examples():
    quoted = re.findall(r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/languages.md").read_text(), re.DOTALL)
    assert len(quoted) == 3 and all((ROOT / name).read_text().endswith(text) for name, text in quoted)
