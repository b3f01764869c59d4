import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.dtypes import parse_dtype
from runner.errors import BadValue
from runner.expressions import Scope, names_in
from runner.worker.inputs.bits import native

NAMES = {"n": 1000, "block": 256, "dtype": parse_dtype("bf16"), "x": torch.arange(6.0).reshape(2, 3)}
TOKENS = [*"()[],.+-*/%<>@'n x0129", "**", "<<", " if ", " else ", "min", "ceil", "1KiB", "float32", "sizeof", "99999"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("ceil(n / block)", 4),
        ("cdiv(n, block) * next_pow2(n)", 4096),
        ("64MiB // 1 MiB", 64),
        ("'4K' if n > 1k else 'few'", "few"),
        ("sizeof(dtype)", 2),
        ("ctype(dtype)", "__nv_bfloat16"),
        ("dtype == 'bf16' and dtype == bfloat16 and dtype != float16", True),
        ("x.dtype == float32", True),
        ("nbytes(x) + numel(x.T) + x.stride(0)", 33),
        ("(x @ x.T)[1, 1].item()", 50),
        ("max(x, 4)[:, 0].sum().item()", 8),
        ("x.to(float16).element_size()", 2),
    ],
)
def test_values(text, value):
    assert Scope(NAMES, native).evaluate(text) == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("blok * 2", "Did you mean 'block'"),
        ("ciel(n)", "Did you mean 'ceil'"),
        ("n ^ 2", r"Write \*\*"),
        ("min(n", "put it in quotes"),
        ("x.__class__", "public"),
        ("9**9**9", "too large"),
        ("1 << 10**9", "too large"),
        ("[0] * 10**9", "too long"),
        ("'%999999999d' % 1", "text"),
        ("-" * 60 + "1", "nests"),
        ("1+" * 1001 + "1", "limit"),
        ("[i for i in x]", "not part"),
        ("n / 0", "division by zero"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(BadValue, match=cause):
        Scope(NAMES).evaluate(text)


def test_a_function_is_not_a_name_to_look_up():
    assert names_in(["min(a, b)", {"key": "c.T"}, 3]) == {"a", "b", "c"}


@given(st.one_of(st.text(max_size=20), st.lists(st.sampled_from(TOKENS), max_size=12).map("".join)))
def test_any_text_gives_a_value_or_our_error(text):
    with contextlib.suppress(BadValue):
        assert repr(Scope(NAMES).evaluate(text))
