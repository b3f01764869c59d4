import pytest

from runner.config.benchmark import parse_benchmark
from runner.dtypes import parse_dtype
from runner.errors import BadValue
from runner.expressions import Scope
from runner.kinds.cuda.kind import check_kernel
from runner.kinds.cuda.spec import kernel_source
from runner.kinds.triton.kind import check_triton_grid
from runner.plan.kind import kind_of
from runner.plan.shapes import describe_tensors
from runner.protocol import CType, Signature

NAMES = {"n": 1000, "dtype": parse_dtype("half")}
FLOATS = CType(spelling="float*", dtype="float32", pointer=True)


def scalar(dtype):
    return CType(spelling=parse_dtype(dtype).ctype, dtype=dtype, pointer=False)


def benchmark(**keys):
    tensors = {"h": {"shape": ["n"]}, "x": {"shape": ["n"], "dtype": "float32"}, "z": {"shape": 1, "dtype": "cfloat"}}
    defaults = {"kind": "cuda", "code": "", "entry": "k", "tensors": tensors, "launch": {"grid": 1, "block": 1}}
    if keys.get("kind") == "triton":
        del defaults["code"], defaults["entry"]
    return parse_benchmark({**defaults, **keys})


def refusal(parameters=None, **keys):
    """The message and key with which the launch is refused, or None."""
    case = benchmark(**keys)
    signature = None if parameters is None else Signature(parameters=parameters)
    scope = Scope({**NAMES, **describe_tensors(case, NAMES)})
    try:
        check_triton_grid(case, scope) if case.kind == "triton" else check_kernel(case, scope, signature)
    except BadValue as error:
        return str(error), error.key
    return None


@pytest.mark.parametrize(
    ("parameter", "argument"),
    [
        (FLOATS, "x"),
        (FLOATS, None),
        (FLOATS, "h.view(float32)"),
        (CType(spelling="void*", dtype=None, pointer=True), "h"),
        (CType(spelling="const float2*", dtype="float32", pointer=True), "z"),
        (scalar("float32"), 2),
        (scalar("float16"), "-inf"),
        (scalar("float32"), "x.sum()"),
        (scalar("int32"), "n / 2"),
        (scalar("int32"), "-2**31"),
        (scalar("uint8"), 255),
        (scalar("int64"), "x.stride(0)"),
        (scalar("bool"), "n > 1"),
    ],
)
def test_arguments_that_fit(parameter, argument):
    assert refusal([parameter], args=[argument]) is None


@pytest.mark.parametrize(
    ("parameter", "argument", "words"),
    [
        (FLOATS, "h", "needs a float32 tensor, not float16"),
        (FLOATS, "z", "not complex64"),
        (FLOATS, "n", "needs a tensor or null"),
        (scalar("int32"), "x", "needs a number, not a tensor"),
        (scalar("int32"), "2**31", "overflow"),
        (scalar("uint32"), -1, "overflow"),
        (scalar("bool"), 2, "overflow"),
        (scalar("int32"), "n / 3", "whole number"),
        (scalar("int32"), "inf", "whole number"),
        (scalar("float16"), 1e5, "cannot hold"),
        (scalar("float64"), "10**400", "cannot hold"),
        (scalar("float32"), "'text'", "needs a number"),
        (CType(spelling="Options", dtype=None, pointer=False), 1, "cannot be given in YAML"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_with_the_signature(parameter, argument, words):
    message, key = refusal([FLOATS, parameter], args=["x", argument])
    assert words in message and f"parameter 2 of k(float*, {parameter.spelling})" in message
    assert key == ("args", 1)


def test_a_wrong_count_and_a_compile_error_are_refused():
    assert refusal([FLOATS, scalar("int32")], args=["x"]) == ("args has 1, but k(float*, int) takes 2", ("args",))
    with pytest.raises(BadValue, match="line 3"):
        check_kernel(benchmark(), Scope({}), Signature(error="line 3"))


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        ({"grid": "n // 1024"}, "at least 1"),
        ({"grid": "n / 256"}, "ceil()"),
        ({"grid": [1, 65536]}, "grid.y is 65,536"),
        ({"grid": [1, 1, 1, 1]}, "one to three"),
        ({"block": [64, 32]}, "2,048 threads"),
        ({"block": [1, 1, 128]}, "block.z"),
        ({"shared": -1}, "at least 0"),
    ],
)
def test_a_launch_that_cuda_would_refuse_or_change(launch, words):
    message, key = refusal(launch={"grid": 1, "block": 1, **launch})
    assert words in message and key == ("launch", *launch)


def test_a_triton_grid_is_checked_unless_the_autotuner_decides_it():
    keys = {"kind": "triton", "launch": {"grid": ["n // BLOCK"]}}
    assert refusal(**keys) is None
    assert refusal(**keys, kwargs={"BLOCK": 512}) is None
    assert refusal(**keys, kwargs={"BLOCK": 1024})[1] == ("launch", "grid")


def test_templates_and_defines_are_spelt_in_cpp():
    case = benchmark(
        template=["dtype", "ctype(float32)", "n / 2", "n > 1"],
        defines={"SCALE": 2.0, "FAST": None, "OP": "'max'"},
        options=["-Iinclude", "-lineinfo"],
        folder="/project",
    )
    source = kernel_source(case, NAMES, 80)
    assert source.entry == "k<__half, float, 500, true>"
    assert source.options == ("-I/project/include", "-lineinfo")
    assert source.defines == (("SCALE", "2.0"), ("FAST", "1"), ("OP", "max"))
    with pytest.raises(BadValue, match="not a number, a type or text"):
        kernel_source(benchmark(template=["(1, 2)"]), NAMES, 80)


def test_source_files_follow_includes(tmp_path):
    files = {
        "k.cu": '#include "sub/a.cuh"\n#include <cuda_fp16.h>\n # include <c.cuh>',
        "sub/a.cuh": '#include "b.cuh"',
        "sub/b.cuh": '#include "a.cuh"',
        "include/c.cuh": "",
    }
    for name, text in {**files, "unused.cuh": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    case = benchmark(code=None, source=str(tmp_path / "k.cu"), folder=str(tmp_path), options=["-Iinclude"])
    assert sorted(kind_of(case).files(case)) == sorted(tmp_path / name for name in files)
    (tmp_path / "k.cu").unlink()
    with pytest.raises(BadValue, match="cannot read"):
        kind_of(case).files(case)
