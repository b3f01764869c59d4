"""Wrong values that luck or sampling could hide: in new memory, under a mask, and in a large or a tiny state."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.worker.check.updates import Limits, Match, Sample, Track, fault_in
from runner.worker.inputs.views import to_tensor
from tests.support.checking import check_of, inputs_of

QUICK = settings(max_examples=25, deadline=None, derandomize=True)


@pytest.mark.parametrize("new", [torch.zeros, torch.empty])
def test_new_memory_does_not_pass_for_zeros(new):
    inputs = inputs_of({"x": {"shape": [64]}}, {"expect": {"result": "x.sum()"}})

    def total():
        sums = new(2**23 + 1)  # so large that malloc takes it from the system, which clears it
        return sums[2**22] + inputs.tensors["x"].sum()

    assert bool(check_of(inputs, total).wrong) == (new is torch.empty)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int32, np.uint8, bool])
def test_a_mask_counts_and_what_it_hides_does_not(dtype):
    def seen(values, mask):
        return str(to_tensor(np.ma.array(values, dtype, mask=mask)).tolist())

    assert seen([1, 0], [True, False]) == seen([0, 0], [True, False])
    assert len({seen([1, 0], mask) for mask in ([True, False], [False, True], [False, False])}) == 3


def track(start, end):
    return Track("state w", start=Sample.of(start), steps={0: Sample.of(end)})


@QUICK
@given(st.integers(2**17 + 1, 2**19), st.floats(0, 1, exclude_max=True), st.sampled_from([torch.float32, torch.double]))
def test_a_large_state_is_wrong_in_any_one_place_and_right_with_rounding(size, place, dtype):
    start, step = torch.randn(2, size, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    theirs = track(start.to(dtype), (start - 0.01 * step).to(dtype))
    ours = start.to(dtype) - 0.01 * step.to(dtype)
    assert fault_in(Match(track(start.to(dtype), ours), theirs), Limits(2e-4)) is None
    ours[int(place * size)] += 5
    assert "is off by" in fault_in(Match(track(start.to(dtype), ours), theirs), Limits(2e-4))


def test_a_state_of_one_number_is_compared(kernrig):
    code = """
        import torch

        def step(x, variant):
            w, mean = torch.ones(8), torch.zeros(())

            def call():
                w.sub_(0.1 * x)
                mean.add_(x.mean() * (-50 if variant == "other" else 1))

            return call
    """
    kernrig.write("t.py", code)
    config = "{kind: python, setup: 't.py:step', tensors: {x: {shape: [8]}}, check: {variant: plain}, "
    results = kernrig.quick(kernrig.write("t.yaml", config + "variants: {plain: {}, same: {}, other: {}}}"))
    assert [(result["checked"], "unchecked_state" in str(result["warning_codes"])) for result in results[1:]] == [
        (True, False),
        (False, True),
    ]


def test_a_step_whose_updates_are_a_roundings_size_is_not_checked(kernrig):
    code = """
        import torch

        def step(x, variant):
            layer = torch.nn.Linear(512, 512, bias=False).to(x.dtype)
            optimizer = torch.optim.SGD(layer.parameters(), lr=0.1 if variant == "twice" else 0.05)

            def call():
                optimizer.zero_grad()
                layer(x).float().square().mean().backward()
                optimizer.step()

            return call
    """
    kernrig.write("t.py", code)
    config = "{kind: python, setup: 't.py:step', tensors: {x: {shape: [16, 512]}}, check: {variant: plain}, threads: 1,"
    config += " axes: {dtype: [bfloat16, float32]}, variants: {plain: {}, twice: {}}}"
    coarse, fine = kernrig.quick(kernrig.write("t.yaml", config), "variant=twice", code=1)
    assert not coarse["checked"] and "lost in rounding" in str(coarse["warnings"])
    assert fine["status"] == "wrong"


def test_a_part_of_a_result_may_be_wholly_masked(kernrig):
    kernrig.write("m.py", "import numpy as np\ndef both(x): return np.ma.array(x.numpy() + 1, mask=True), x * 2")
    config = "{kind: python, call: 'm.py:both', args: [x], tensors: {x: {shape: [8]}}, check: {reference: 'm.py:both'}}"
    assert kernrig.quick(kernrig.write("m.yaml", config))[0]["checked"]
