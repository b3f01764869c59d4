"""Results that are arrays of other libraries."""

import numpy as np
import pytest
import torch

from runner.errors import BadValue
from tests.support.checking import check_of, inputs_of


class ByDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ByInterface:
    def __init__(self, array):
        self._array = array

    @property
    def __array_interface__(self):
        return self._array.__array_interface__


class Refusing(ByInterface):
    def __dlpack__(self, **options):
        raise BufferError("not this one")

    __dlpack_device__ = __dlpack__


def backwards(array):
    return ByInterface(array[::-1].copy()[::-1])


def backwards_by_dlpack(array):
    return ByDlpack(array[::-1].copy()[::-1])


class Lazy:
    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array


class Shaped(Lazy):
    shape = (8, 3)


class Broken(Lazy):
    __dlpack__ = __dlpack_device__ = Refusing.__dlpack__


CHECKS = [{"expect": {"result": "x.neg()"}}, {"reference": "torch.neg"}]


def check(code, keys):
    inputs = inputs_of({"x": {"shape": [8, 3]}}, keys)
    return check_of(inputs, lambda: code(inputs.tensors["x"].numpy()))


@pytest.mark.parametrize("keys", [*CHECKS, {"expect": {"result.sum(0)": "-x.sum(0)"}}])
@pytest.mark.parametrize("wrap", [ByDlpack, ByInterface, Refusing, backwards, backwards_by_dlpack])
def test_an_array_is_compared_as_what_it_holds(wrap, keys):
    kept = {}
    assert check(lambda x: wrap(-x), keys).holds
    assert check(lambda x: wrap(-1.01 * x), keys).wrong
    assert check(lambda x: wrap(-x[1:]), keys).wrong
    assert check(lambda x: kept.setdefault(0, wrap(-x)), keys).wrong


@pytest.mark.parametrize("wrap", [ByDlpack, ByInterface])
def test_an_array_is_held_to_the_dtype_and_must_be_compared(wrap):
    assert "is float64, not float32" in check(lambda x: wrap(-x.astype(np.float64)), CHECKS[1]).wrong
    assert not check(lambda x: (torch.from_numpy(-x), wrap(x + 1)), {"expect": {"result[0]": "-x"}}).holds


@pytest.mark.parametrize("keys", CHECKS)
@pytest.mark.parametrize("wrap", [Lazy, Shaped, Broken])
def test_what_cannot_be_read_is_an_error_that_names_its_type(wrap, keys):
    with pytest.raises(BadValue, match=rf"test_foreign_arrays\.{wrap.__name__} cannot be read"):
        check(lambda x: wrap(-x), keys)


@pytest.mark.parametrize("keys", CHECKS)
@pytest.mark.parametrize("code", [lambda x: None, lambda x: "x", lambda x: {"x": -x}, lambda x: [-x]])
def test_plain_data_in_place_of_an_array_is_wrong(code, keys):
    assert check(code, keys).wrong


@pytest.mark.slow
def test_a_warp_array_is_compared(kernrig):
    code = """
        import warp as wp

        def twice(x, variant="plain"):
            wp.init()
            array = wp.from_torch(x * (3 if "wrong" in variant else 2), dtype=wp.vec3 if "vec" in variant else None)
            return wp.indexedarray(array, [None, None]) if variant == "indexed" else array

        def reference(x, variant):
            return twice(x)

        def close(actual, expected):
            return bool((actual == expected).all())
    """
    kernrig.write("w.py", code)
    kernrig.write(
        "w.yaml",
        """
        kind: python
        call: w.py:twice
        tensors: {x: {shape: [64, 3]}}
        args: [x, variant]
        check: {reference: "w.py:reference"}
        variants:
          vec: {}
          vec_wrong: {}
          compared: {check: {reference: "w.py:reference", compare: "w.py:close"}}
          compared_wrong: {check: {reference: "w.py:reference", compare: "w.py:close"}}
          indexed: {}
        """,
    )
    results = kernrig.quick("w.yaml", code=1)
    assert [result["status"] for result in results] == ["ok", "wrong", "ok", "wrong", "error"]
    assert results[0]["checked"] and results[2]["checked"] and "indexedarray cannot be read" in results[4]["reason"]
