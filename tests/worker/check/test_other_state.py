"""State that is no tensor of torch's: generators, and arrays like JAX's, which may be donated or have other dtypes."""

import json

import numpy as np
import pytest

from runner.errors import BadValue
from runner.worker.inputs.views import to_tensor

CODE = """
    import random
    import sys
    from collections import namedtuple
    from types import SimpleNamespace

    import numpy as np
    import torch

    def draws(x, variant):
        own = torch.Generator().manual_seed(0)
        new, old, python = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        sources = {
            "torch": lambda: float(torch.rand((), generator=own)),
            "numpy": new.random,
            "legacy": lambda: old.rand(),
            "python": python.random,
        }
        draw = sources[variant.partition("_")[0]]
        if variant.endswith("_once"):
            number = draw()
            return lambda: x + number
        return lambda: x + draw()

    SHARED = np.random.default_rng(0)

    def shared_draws(x):
        return x + SHARED.random()

    class Array:
        shape = ()

        def __init__(self, values):
            self._values, self.shape, self.dtype, self.nbytes = values, values.shape, values.dtype, values.nbytes

        def get(self, donate=False):
            values = self._values
            if values is None:
                raise RuntimeError("it has been donated")
            self._values = None if donate else values
            return values

        def is_deleted(self):
            return self._values is None

        def block_until_ready(self):
            return self

        def copy(self):
            return type(self)(self.get().copy())

        def __array__(self, dtype=None, copy=None):
            return self.get()

        def __dlpack__(self, **options):
            return self.get().__dlpack__(**options)

        def __dlpack_device__(self):
            return self.get().__dlpack_device__()

    class Large(Array):
        def copy(self):
            raise RuntimeError("out of memory")

    Params = namedtuple("Params", "w")
    GLOBAL = {"w": Array(np.ones((8, 16), np.float32))}

    def train(x, variant):
        params = {"layer": Params((Large if variant == "donate_large" else Array)(np.ones((8, 16), np.float32)))}
        rate = 1.1e-4 if variant == "donate_rate" else 1e-4

        def step():
            nonlocal params
            w = params["layer"].w.get(donate=variant.startswith("donate"))
            params = {"layer": Params(Array(w - rate * x.numpy()))}
            return torch.from_numpy(w) * x

        return step

    def global_train(x):
        w = GLOBAL["w"].get(donate=True)
        GLOBAL["w"] = Array(w - 0.1 * x.numpy())
        return torch.from_numpy(w) * x

    class Key(Array):
        def __init__(self, values):
            super().__init__(values)
            self.shape, self.dtype = (), "key<test>"

        def __array__(self, *args, **options):
            raise TypeError("a key is no number")

        __dlpack__ = __array__

        def item(self):
            raise NotImplementedError

    def keyed(x, variant):
        sys.modules["jax"] = SimpleNamespace(random=SimpleNamespace(key_data=lambda key: key.get()))
        key = Key(np.zeros(2, np.int32))

        def step():
            nonlocal key
            key = Key(key.get() + (2 if variant == "other" else 1))
            return x * 2, key

        return step
"""


@pytest.fixture
def run(measure, kernrig):
    kernrig.write("t.py", CODE)

    def run(variants, code=0, **keys):
        keys = {"kind": "python", "tensors": {"x": {"shape": [8, 16]}}, "threads": 1, "variants": variants, **keys}
        results = measure(kernrig.write("b.yaml", json.dumps(keys)), code=code).results
        return {result.axes["variant"]: result for result in results}

    return run


def outcomes(results):
    return {
        name: "checked" if result.checked and result.status == "ok" else result.status
        for name, result in results.items()
    }


def test_both_sides_draw_the_same_numbers_from_generators_of_their_own(run):
    names = ["torch", "numpy", "legacy", "python"]
    variants = {name: {"setup": "t.py:draws", "check": {"reference": "t.py:draws"}} for name in names}
    variants["numpy_once"] = {"setup": "t.py:draws", "check": {"variant": "numpy"}}
    variants["shared"] = {"call": "t.py:shared_draws", "args": ["x"], "check": {"reference": "t.py:shared_draws"}}
    assert outcomes(run(variants, code=1)) == dict.fromkeys(variants, "checked") | {"numpy_once": "wrong"}


def test_a_step_that_donates_its_state_is_checked_if_there_is_room_for_a_copy(run):
    variants = {"plain": {}, "donate": {}, "donate_rate": {}, "donate_large": {}}
    variants["shared"] = {"setup": None, "call": "t.py:global_train", "args": ["x"]}
    variants["shared"]["check"] = {"variant": None, "reference": "t.py:global_train"}
    results = run(variants, code=1, setup="t.py:train", check={"variant": "plain"})
    expected = {"plain": "ok", "donate": "checked", "donate_rate": "wrong", "donate_large": "ok", "shared": "checked"}
    assert outcomes(results) == expected
    assert any("donates arrays that there was no room" in text for text in results["donate_large"].warnings)


def test_a_random_key_may_be_in_the_state_and_in_the_result(run):
    results = run({"plain": {}, "same": {}, "other": {}}, code=1, setup="t.py:keyed", check={"variant": "plain"})
    assert outcomes(results) == {"plain": "ok", "same": "checked", "other": "wrong"}


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble, ">f4", ">i2", "timedelta64[s]"])
def test_numbers_of_a_dtype_that_torch_lacks_keep_their_values(dtype):
    assert to_tensor(np.array([1, -2]).astype(dtype)).tolist() == [1, -2]


@pytest.mark.parametrize("dtype", [str, object, "i4,i4"])
def test_an_array_of_no_numbers_is_refused_by_its_dtype(dtype):
    with pytest.raises(BadValue, match="holds no numbers"):
        to_tensor(np.zeros(2, dtype))
