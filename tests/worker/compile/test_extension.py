"""C++ files as torch extensions, built by torch's own builder and run on the CPU."""

import shutil

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")]

BENCHMARK = """
kind: python
call: op.cpp:forward
tensors: {x: {shape: [100]}}
args: [x]
check: {expect: {result: 2 * x}}
"""


def test_a_bound_function_is_checked_and_timed_and_a_changed_header_is_seen(measure, kernrig):
    kernrig.write("factor.h", "constexpr float kFactor = 2;")
    kernrig.write("factor.cpp", '#include "factor.h"\nfloat factor() { return kFactor; }')
    kernrig.write(
        "op.cpp",
        """
        #include <ATen/core/Tensor.h>
        #include <torch/library.h>
        float factor();
        at::Tensor forward(const at::Tensor& x) { return x.mul(factor()); }
        TORCH_LIBRARY(mine, library) { library.def("forward", &forward); }
        """,
    )
    file = kernrig.write("op.yaml", BENCHMARK + "source: factor.cpp")
    (result,) = measure(file).results
    assert (result.status, result.checked) == ("ok", True)
    kernrig.write("factor.h", "constexpr float kFactor = 3;")
    assert measure(file, code=1).results[0].status == "wrong"


def test_a_python_module_with_a_name_of_its_own_is_loaded(measure, kernrig):
    kernrig.write(
        "op.cpp",
        """
        #include <torch/csrc/utils/pybind.h>
        PYBIND11_MODULE(my_op, module) { module.def("forward", [](const at::Tensor& x) { return x.add(x); }); }
        """,
    )
    (result,) = measure(kernrig.write("op.yaml", BENCHMARK)).results
    assert (result.status, result.checked) == ("ok", True)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("", "op.cpp:2:14: error:"),
        ("arrays: numpy", "takes torch's tensors"),
        ("source: absent.cpp", "there is no file"),
    ],
)
def test_what_cannot_be_built_is_refused_by_plan(kernrig, keys, words):
    kernrig.write("op.cpp", "#define TORCH_LIBRARY(name, m) int name\nint broken = ;\nTORCH_LIBRARY(mine, m);")
    assert words in kernrig("plan", kernrig.write("op.yaml", BENCHMARK + keys), code=2).stderr
