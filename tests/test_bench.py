"""`runner.bench`, from pytest, a script and a notebook."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from jupyter_client.manager import KernelManager

import runner
from runner.errors import ConfigError

QUICK = {"measure": {"warmup": 1, "samples": 3}, "mlflow": {"enabled": False}}
X = {"tensors": {"x": {"shape": ["n"]}}, "args": ["x"]}


def helper(x):
    return x.clamp(min=0)


def test_functions_closures_and_lambdas_are_measured_in_other_processes(measure):
    ours, floor = os.getpid(), torch.zeros(1, dtype=torch.float16)

    def closure(x):
        assert os.getpid() != ours
        return torch.maximum(x, floor)

    functions = {
        "torch": torch.relu,
        "own": helper,
        "closure": closure,
        "module": torch.nn.ReLU(),
        "wrong": lambda x: +x,
    }
    axes = {"n": range(8, 9), "dtype": torch.float16}
    frame = runner.bench(functions, name="relu", axes=axes, **X, check={"reference": helper}, tags={"a": "b"}, **QUICK)
    assert frame["status"].tolist() == ["ok"] * 4 + ["wrong"] and frame["checked"].all()
    assert frame["case"][0] == "relu[n=8,dtype=float16,variant=torch]" and frame.equals(runner.load())
    assert runner.run("resume", "--failed").exit_code == 1


def test_what_cannot_be_sent_or_is_mistaken_is_refused(measure):
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="call: it cannot be sent to a worker"):
        runner.bench(lambda: lock.locked())
    with pytest.raises(ConfigError, match=r"^runner.bench: bench.helper.tensor: unknown key 'tensor'. Did you mean"):
        runner.bench(helper, tensor={})
    with pytest.raises(ConfigError, match=r"args: .* cannot stand in a config"):
        runner.bench(helper, args=[torch.ones(1)])


def test_a_script_needs_no_main_guard(kernrig):
    text = f"import runner\nSIZE = 3\nprint(runner.bench(lambda: [0] * SIZE, **{QUICK})['status'][0])"
    printed = subprocess.check_output([sys.executable, kernrig.write("script.py", text)], cwd=kernrig.folder, text=True)
    assert printed.splitlines()[-1] == "ok" and printed.count("function:") == 1


CELLS = [
    """
import torch, triton, triton.language as tl, runner

@triton.jit
def scaled(x):
    return 2 * x

@triton.autotune([triton.Config({"BLOCK": 32})], key=["n"])
@triton.jit
def double(out, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, scaled(tl.load(x + at, mask=at < n)), mask=at < n)

def launched(out, x, n):
    double[(triton.cdiv(n, 32),)](out, x, n)
""",
    f"""
frame = runner.bench(
    {{"kernel": {{"kind": "triton", "call": double, "launch": {{"grid": "cdiv(n, BLOCK)"}}}}, "launched": launched}},
    axes={{"n": 50}}, tensors={{"x": {{"shape": ["n"]}}, "out": {{"shape": ["n"], "fill": "output"}}}},
    args=["out", "x", "n"], check={{"expect": {{"out": "2 * x"}}}}, env={{"TRITON_INTERPRET": "1"}}, **{QUICK},
)
assert frame["status"].tolist() == ["ok", "ok"] and frame["checked"].all(), frame["reason"].tolist()
""",
]


@pytest.mark.slow
def test_a_triton_kernel_from_a_notebooks_cell(tmp_path):
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        for cell in CELLS:
            reply = client.execute_interactive(cell, timeout=200)["content"]
            assert reply["status"] == "ok", reply.get("evalue")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_functions_are_their_owners_and_are_kept_only_while_a_run_needs_them(measure, kernrig):
    def kept():
        return sorted(path.stem for path in kernrig.folder.glob("outputs/.functions/*/*"))

    mended = kernrig.folder / "mended"

    def fails():
        raise ValueError

    def stopped(n):
        assert mended.exists()

    runner.bench(fails, **QUICK)
    failed = kernrig.latest
    assert kept() == ["fails"]
    assert not any(path.stat().st_mode & 0o077 for path in kernrig.folder.glob("outputs/.functions/**/*"))
    runner.bench(stopped, axes={"n": [1, 2]}, args=["n"], fail_fast=True, **QUICK)
    unfinished = kernrig.latest
    runner.bench(helper, axes={"n": 4}, **X, **QUICK)
    assert kept() == ["stopped"]
    with pytest.raises(ConfigError, match="its functions were not kept"):
        runner.run("resume", failed, "--failed")
    mended.touch()
    moved = (kernrig.folder / "outputs").rename(kernrig.folder / "moved")
    assert runner.run("resume", moved / unfinished.name, "--failed").exit_code == 0
    assert list(moved.glob(".functions/*/*")) == []


def test_an_object_that_only_claims_to_be_a_module_is_passed_over(measure, monkeypatch):
    class Library:  # as those of cffi are
        __slots__ = ()
        __class__ = type(sys)

    monkeypatch.setitem(sys.modules, "torch.a_library", Library())
    assert list(runner.bench(lambda: torch.ones(2), **QUICK).status) == ["ok"]
