"""A candidate's fault is its own result, and a fault of the YAML or of the reference is told once."""

import json
import shutil

import pytest

from runner.errors import ConfigError
from runner.plan.planner import plan_job
from runner.protocol import Signature
from tests.candidates.conftest import REFERENCE, module, outcomes
from tests.planning import jobs, machine

KERNELS = """
kind: cuda
entry: fill
tensors: {y: {shape: [256], fill: output}}
args: [y, 256]
launch: {grid: 1, block: BLOCK}
variants:
  tries: {source: "c/*.cu"}
"""
KERNEL = "#define BLOCK 256\n__global__ void fill(float* y, int n) { y[threadIdx.x] = 1; }\n"


def test_each_fault_is_a_result_with_its_cause(run):
    results = run(
        {
            "abort": module("__import__('os').abort()"),
            "arguments": module().replace("(self, x)", "(self, x, y)"),
            "constructor": module().replace("__init__(self)", "__init__(self, size)"),
            "exits": module(at_import="raise SystemExit(0)"),
            "imports": module(at_import="import no_such_package"),
            "indent": "if True:\npass\n",
            "lacks": "import torch\n",
            "nested": f"x = {'-' * 20_000}1",
            "raises": module("x + 'text'"),
            "right": module(),
            "syntax": "def broken(:\n",
            "wrong": module("x.abs()"),
        },
        code=1,
    )
    assert outcomes(results) == {
        "abort": "crashed",
        "arguments": "WrongSignature",
        "constructor": "WrongSignature",
        "exits": "SystemExit",
        "imports": "ModuleNotFoundError",
        "indent": "SyntaxError",
        "lacks": "MissingName",
        "nested": "MemoryError",
        "raises": "TypeError",
        "right": "ok",
        "syntax": "SyntaxError",
        "wrong": "wrong",
    }
    assert results["lacks"]["reason"] == "lacks.py has no 'ModelNew'"


def test_one_that_hangs_costs_one_deadline(run, kernrig):
    hangs = module(at_import="time.sleep(600)")
    run({"hangs": hangs, "right": module()}, "n=[8,16,32]", "timeout.case=3s", code=1)
    statuses = [result["status"] for result in kernrig.results()]
    assert statuses == [*["ok"] * 3, "timeout", "skipped", "skipped", *["ok"] * 3]


def test_a_reference_that_does_not_parse_refuses_the_run(run, kernrig):
    run({"a": module(), "b": module()}, reference="import torch\ndef broken(:\n", code=2)
    assert kernrig.last.stderr.count("ref.py:2: ") == 1


def test_no_candidate_is_blamed_or_run_for_a_reference_that_raises(run, kernrig):
    candidate = module(at_import="open('ran', 'w')")
    results = run({"a": candidate, "b": candidate}, reference=REFERENCE.replace("torch.relu(x)", "1 / 0"), code=1)
    assert outcomes(results) == {"a": "BadReference", "b": "BadReference"}
    assert "ZeroDivisionError" in results["b"]["reason"]
    assert not (kernrig.folder / "ran").exists()


def test_kernels_that_do_not_compile_or_fit_their_arguments(kernrig):
    pytest.importorskip("cuda.bindings.nvrtc")
    kernrig.write("b.yaml", KERNELS)
    kernrig.write("c/right.cu", KERNEL)
    kernrig.write("c/broken.cu", KERNEL.replace(";", ""))
    kernrig.write("c/no_macro.cu", KERNEL.partition("\n")[2])
    kernrig.write("c/other_name.cu", KERNEL.replace("fill", "other"))
    kernrig.write("c/signature.cu", KERNEL.replace(", int n", ""))
    rows = json.loads(kernrig("plan", "b.yaml", "--json").stdout)
    assert {row["axes"]["variant"]: row.get("error_type") for row in rows} == {
        "broken": "CompileError",
        "no_macro": "CompileError",
        "other_name": "CompileError",
        "right": None,
        "signature": "WrongSignature",
    }
    assert [result["status"] for result in kernrig.quick("b.yaml", code=1)] == [*["error"] * 3, "skipped", "error"]
    assert kernrig("plan", "b.yaml", "bench.b.launch.grid=gird", code=2).stderr.count("unknown name") == 1


def test_a_launch_that_no_code_could_have_is_the_yamls_mistake(kernrig):
    file = kernrig.write("b.yaml", KERNELS.replace("BLOCK", "4096"))
    kernrig.write("c/a.cu", KERNEL)
    with pytest.raises(ConfigError, match=r"b.yaml:5: .*4,?096"):
        plan_job(jobs(file)[0], lambda _: [machine(1)], lambda _: Signature(error="broken"), {})


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_an_extension_that_does_not_compile(run):
    benchmark = "kind: python\ntensors: {x: {shape: [4]}}\nargs: [x]\nvariants:\n"
    benchmark += "  ref: {call: torch.relu}\n  tries: {call: 'c/*.cpp:f'}\n"
    results = run({"broken": "#error no\n"}, benchmark=benchmark, suffix=".cpp", code=1)
    assert (results["ref"]["status"], outcomes(results)) == ("ok", {"broken": "CompileError"})
