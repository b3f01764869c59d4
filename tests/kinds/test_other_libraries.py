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


@pytest.mark.slow
def test_the_work_of_an_array_that_jax_drops_is_waited_for(kernrig):
    code = """
        import ctypes
        import jax

        def setup():
            array, product = jax.numpy.ones((512, 512)), jax.jit(lambda a: a @ a @ a)
            last = ctypes.py_object(array)  # where kernrig cannot see it

            def call():
                assert last.value.is_ready(), "the call before has not ended"
                last.value = product(array)

            return call
    """
    kernrig.write("j.py", code)
    (result,) = kernrig.quick(kernrig.write("j.yaml", "{kind: python, setup: 'j.py:setup'}"))
    assert result["status"] == "ok"


@pytest.mark.slow
def test_float64_is_refused_where_jax_would_narrow_it(kernrig):
    kernrig.write("j.py", "import jax\ndef twice(x): return jax.numpy.asarray(x.numpy()) * 2")
    keys = "kind: python, call: 'j.py:twice', args: [x], tensors: {x: {shape: [8]}}, axes: {dtype: [float32, float64]}"
    config = kernrig.write("j.yaml", f"{{{keys}}}")
    narrow, wide = kernrig.quick(config, code=1)
    assert (narrow["status"], wide["status"]) == ("ok", "error") and "JAX_ENABLE_X64" in wide["reason"]
    assert [result["status"] for result in kernrig.quick(config, "env.JAX_ENABLE_X64=1")] == ["ok", "ok"]
