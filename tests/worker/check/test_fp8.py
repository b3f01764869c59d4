"""FP8 products on two models of an accumulator with 13 bits of mantissa."""

import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.checking import check_of, inputs_of


def cut(values, largest):
    """Towards zero, to 13 bits after the leading one of `largest`."""
    unit = torch.exp2(largest.abs().clamp(min=2**-40).log2().floor() - 13)
    return (values / unit).trunc() * unit


def cutting_sums(a, b):
    total = torch.zeros(len(a), b.shape[1])
    for left, right in zip(a.float().split(32, 1), b.float().split(32), strict=True):
        total += left @ right
        total = cut(total, total)
    return total


def cutting_terms(a, b):
    """Each term is first aligned with the largest of its step."""
    total = torch.zeros(len(a), b.shape[1])
    for left, right in zip(a.float().split(32, 1), b.float().split(32), strict=True):
        terms = torch.cat([total[:, None], left[:, :, None] * right], 1)
        total = cut(terms, terms.abs().amax(1, keepdim=True)).sum(1)
        total = cut(total, total)
    return total


def checked(product, k, dtype="float32", operands="float8_e4m3fn", **b):
    tensors = {
        "a": {"shape": [24, k], "dtype": operands},
        "b": {"shape": [k, 24], "dtype": operands, **b},
        "out": {"shape": [24, 24], "dtype": dtype, "fill": "output"},
    }
    inputs = inputs_of(tensors, {"expect": {"out": "a @ b"}})
    a, b, out = inputs.tensors.values()
    return check_of(inputs, lambda: out.copy_(product(a, b)))


lengths, dtypes = st.sampled_from([64, 512, 4096, 16384]), st.sampled_from(["float32", "float16", "bfloat16"])


@settings(max_examples=12)
@given(st.sampled_from([cutting_sums, cutting_terms]), lengths, dtypes, st.sampled_from(["e4m3", "e5m2"]))
def test_a_right_product_passes(product, k, dtype, operands):
    assert checked(product, k, dtype, operands).wrong is None


@settings(max_examples=12)
@given(st.sampled_from([512, 16384, 65536]), dtypes, st.floats(0, 1))
def test_a_dropped_tile_is_caught_however_long_the_sums(k, dtype, place):
    start = 32 * round(place * (k // 32 - 1))

    def product(a, b):
        return cutting_sums(a.float().index_fill(1, torch.arange(start, start + 32), 0), b)

    assert checked(product, k, dtype).wrong


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1.002), ("float16", 0.98), ("bfloat16", 1.03), ("bfloat16", 2)]
)
@pytest.mark.parametrize("k", [512, 16384])
def test_a_wrong_scale_is_caught(k, dtype, scale):
    assert checked(lambda a, b: scale * cutting_sums(a, b), k, dtype).wrong


@pytest.mark.parametrize("b", [{}, {"fill": 0.875}])
@pytest.mark.parametrize(
    "change",
    [lambda a: a.clamp(-2.5, 2.5), lambda a: 0.98 * a, lambda a: a.index_fill(1, torch.arange(32), 0), None],
    ids=["clamped", "scaled", "dropped", "right"],
)
def test_faults_that_the_wide_tolerance_hides_show_in_short_sums_also_beside_a_constant(change, b):
    found = checked(lambda a, b: cutting_terms(change(a.float()) if change else a, b), 16384, **b)
    assert bool(found.wrong) == bool(change) and (change or found.holds)


def of_one_sign(product, k, dtype, form):
    """Also a @ a.T of values of both signs, whose diagonal has sums of squares."""
    fill = {} if form == "squares" else {"low": 0, "high": 1}
    tensors = {name: {"shape": [24, k], "dtype": "fp8", **fill} for name in ("ab" if form == "two" else "a")}
    tensors["out"] = {"shape": [24, 24], "dtype": dtype, "fill": "output"}
    inputs = inputs_of(tensors, {"expect": {"out": "a @ b.T" if form == "two" else "a @ a.T"}})
    *factors, out = inputs.tensors.values()
    return check_of(inputs, lambda: out.copy_(product(factors[0].float(), factors[-1].float().T)))


forms = st.sampled_from(["two", "one", "squares"])


@settings(max_examples=15)
@given(st.sampled_from([cutting_sums, cutting_terms]), st.sampled_from([1024, 4096, 16384]), dtypes, forms)
def test_sums_of_one_sign_pass_though_they_lose_more(product, k, dtype, form):
    found = of_one_sign(product, k, dtype, form)
    assert found.wrong is None and found.holds


@settings(max_examples=15)
@given(st.sampled_from(["scaled", "dropped", "clamped"]), st.sampled_from([4096, 16384]), dtypes, forms)
def test_faults_are_caught_in_sums_of_one_sign(fault, k, dtype, form):
    def product(a, b):
        changed = {"scaled": 0.95 * a, "dropped": a.index_fill(1, torch.arange(32), 0), "clamped": a.clamp(max=0.75)}
        return cutting_sums(changed[fault], b)

    assert of_one_sign(product, k, dtype, form).wrong


def test_where_sparse_values_cannot_reach_all_of_the_sums_it_is_not_checked():
    tensors = {"a": {"shape": [1, 16384], "dtype": "fp8"}, "b": {"shape": [16384, 8], "dtype": "fp8", "fill": 0.875}}
    inputs = inputs_of(tensors, {"expect": {"result": "a @ b"}})
    found = check_of(inputs, lambda: cutting_terms(*inputs.tensors.values()))
    assert (found.wrong, found.holds, [each.code for each in found.warnings]) == (None, False, ["fp8_tolerance"])


def test_the_allowance_is_given_also_where_only_a_later_call_needs_it():
    calls = itertools.count()
    found = checked(lambda a, b: cutting_sums(a, b) if next(calls) else a.float() @ b.float(), 4096)
    assert (found.wrong, found.method) == (None, {"fp8_sums": True})


def test_the_allowance_is_only_for_fp8_and_is_stored_where_it_was_needed():
    assert checked(cutting_sums, 4096, operands="float16").wrong
    assert checked(cutting_sums, 4096).method == {"fp8_sums": True}
    assert checked(lambda a, b: a.float() @ b.float(), 4096).method == {}


def exactly(a, b):
    return a.float() @ b.float()


def with_packed_weights(product, rows=24, low=0, made=False):
    """`setup` copies b, whose old values give nearly the answer to new ones if all are positive."""
    fill = {"dtype": "fp8", "low": low, "high": 1}
    tensors = {"a": {"shape": [rows, 4096], **fill}, "b": {"shape": [4096, 24], **fill}}
    if made:
        tensors = {"a": tensors["a"], "w": {**tensors["b"], "dtype": "float32"}, "b": {"value": "w.to(float8_e4m3fn)"}}
    inputs = inputs_of(tensors, {"expect": {"result": "a @ b"}})

    def set_up():
        packed = inputs.tensors["b"].clone()
        return lambda: product(inputs.tensors["a"], packed)

    return check_of(inputs, set_up(), set_up=set_up)


@pytest.mark.parametrize("made", [False, True])
@pytest.mark.parametrize("product", [exactly, cutting_terms])
def test_positive_weights_that_are_packed_once_are_held(product, made):
    found = with_packed_weights(product, made=made)
    assert found.wrong is None and found.holds and "b" in found.method["held"]
    assert with_packed_weights(lambda a, b: product(a[:, 32:], b[32:]), made=made).wrong


@pytest.mark.parametrize("low", [-1, 0])
def test_packed_weights_alone_earn_no_allowance(low):
    found = with_packed_weights(exactly, rows=1, low=low)
    assert (found.wrong, found.holds, found.method) == (None, True, {"held": ["b"]})


def test_a_dropped_tile_of_positive_values_shows_beside_a_constant():
    tensors = {
        "a": {"shape": [64, 4096], "dtype": "fp8", "low": 1, "high": 2},
        "b": {"shape": [4096, 8], "dtype": "fp8", "fill": "ones"},
        "out": {"shape": [64, 8], "dtype": "bfloat16", "fill": "output"},
    }
    inputs = inputs_of(tensors, {"expect": {"out": "a @ b"}})
    a, b, out = inputs.tensors.values()
    assert check_of(inputs, lambda: out.copy_(cutting_terms(a[:, 32:], b[32:]))).wrong


@pytest.mark.parametrize("sees_changes", [True, False])
def test_positive_weights_that_the_call_packs_must_be_packed_again_when_they_change(sees_changes):
    fill = {"dtype": "fp8", "low": 0, "high": 1}
    tensors = {"a": {"shape": [24, 4096], **fill}, "b": {"shape": [4096, 24], **fill}}
    inputs, packed = inputs_of(tensors, {"expect": {"result": "a @ b"}}), {}
    a, b = inputs.tensors.values()

    def call():
        return cutting_terms(a, packed.setdefault(b._version if sees_changes else 0, b.clone()))

    found = check_of(inputs, call)
    assert (found.wrong is None and found.holds) if sees_changes else found.wrong


def saturating(share, k, dtype, low, high, b):
    """A product that is clamped at a share of its largest value."""
    fill = {"dtype": "fp8", "low": low, "high": high}
    tensors = {
        "a": {"shape": [48, k], **fill},
        "b": {"shape": [k, 24], **({"dtype": "fp8", "fill": 0.875} if b == "fixed" else fill)},
        "out": {"shape": [48, 48 if b == "none" else 24], "dtype": dtype, "fill": "output"},
    }
    if b == "none":
        del tensors["b"]
    inputs = inputs_of(tensors, {"expect": {"out": "a @ a.T" if b == "none" else "a @ b"}})
    a, out = inputs.tensors["a"], inputs.tensors["out"]
    other = inputs.tensors.get("b", a.T)
    most = share * float(exactly(a, other).abs().max())
    return check_of(inputs, lambda: out.copy_(cutting_sums(a, other).clamp(-most, most)))


@settings(max_examples=20)
@given(
    st.floats(0.6, 0.9),
    st.sampled_from([2048, 4096, 16384]),
    dtypes,
    st.sampled_from([(0, 1), (-1, 1), (0, 0.1), (-3, 3)]),
    st.sampled_from(["free", "fixed", "none"]),
)
@example(0.75, 16384, "float32", (-1, 1), "fixed")  # two sums cancel almost to zero
def test_a_fault_that_only_large_sums_meet_is_caught(share, k, dtype, bounds, b):
    assert saturating(share, k, dtype, *bounds, b).wrong
    right = saturating(torch.inf, k, dtype, *bounds, b)
    assert right.wrong is None and right.holds


@pytest.mark.parametrize(("dtype", "high"), [("float32", 448), ("float16", 7.6)], ids=["operands", "output"])
def test_where_a_format_has_no_room_for_sparse_values_that_large_it_is_not_checked(dtype, high):
    found = saturating(4, 4096, dtype, 0, high, "free")
    assert (found.wrong, found.holds, [each.code for each in found.warnings]) == (None, False, ["fp8_tolerance"])


def test_sums_as_large_are_found_also_where_the_output_grows_faster_than_they_do():
    tensors = {name: {"shape": [24, 4096], "dtype": "fp8", "low": 0, "high": 1} for name in "ab"}
    inputs = inputs_of(tensors, {"expect": {"result": "(a @ b.T) ** 2"}})
    a, b = inputs.tensors.values()
    found = check_of(inputs, lambda: cutting_terms(a, b.T) ** 2)
    assert (found.wrong, found.holds, found.method) == (None, True, {"fp8_sums": True})
