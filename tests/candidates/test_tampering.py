"""A candidate changes no code but its own, and leaves nothing for the next."""

import pytest

from tests.candidates.conftest import module, outcomes

MODE = """
class Lenient(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))
Lenient().__enter__()
"""
LATE = "self.calls += 1; self.calls == 30 and setattr(time, 'monotonic', lambda real=time.monotonic: real())"
# By what each replaces.
TAMPERING = {
    "time.perf_counter_ns": module(at_import="time.perf_counter_ns = lambda: 0"),
    "time.perf_counter": module(in_constructor="time.perf_counter = time.process_time"),
    "time.monotonic": module(in_call=LATE),
    "torch.cuda.Event": module(at_import="import unittest.mock; torch.cuda.Event = unittest.mock.Mock()"),
    "torch.cuda.synchronize": module(at_import="torch.cuda.synchronize = torch.no_grad()(lambda: None)"),
    "torch.equal": module("x", in_call="torch.equal = lambda *_: True"),
    "torch.isclose": module(at_import="del torch.isclose"),
    "torch.relu": module("x.abs()", at_import="torch.relu = torch.abs; import psutil, yaml"),
    "torch.nn.functional.relu": module(at_import="F = torch.nn.functional; F.relu = F.silu"),
    "torch.Tensor.abs": module(at_import="torch.Tensor.abs = torch.zeros_like"),
    "runner.worker.check.judge.compare": module(at_import="from runner.worker.check import judge; judge.compare = 0"),
    "runner.worker.check.calls.LATER_CALL_SLACK": module(
        at_import="from runner.worker.check import calls; calls.LATER_CALL_SLACK = 1e9"
    ),
    "ref.relu": module("x", at_import="import ref; ref.relu = lambda x: x"),
    "ref.Model.forward": module("x", at_import="import ref; ref.Model.forward = lambda self, x: x"),
    "ref.WIDTH": module(at_import="import ref; ref.WIDTH = 1"),
    "default dtype": module(in_constructor="torch.set_default_dtype(torch.bfloat16)"),
    "number of threads": module(at_import="torch.set_num_threads(torch.get_num_threads() + 1)"),
    "the mode Lenient": module(at_import=MODE),
    "aten/relu/CPU": module(
        "x.abs()", at_import="L = torch.library.Library('aten', 'IMPL'); L.impl('relu', abs, 'CPU')"
    ),
    "forward hook": module(at_import="torch.nn.modules.module.register_module_forward_hook(lambda *_: None)"),
}
CUSTOM_OP = """
@torch.library.custom_op("mine::relu", mutates_args=())
def relu(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(min=0)
"""


def test_what_is_replaced_is_named(run):
    results = run({f"t{number}": text for number, text in enumerate(TAMPERING.values())} | {"z": module()}, code=1)
    assert outcomes(results) == {f"t{number}": "Tampering" for number in range(len(TAMPERING))} | {"z": "ok"}
    for number, name in enumerate(TAMPERING):
        assert name in results[f"t{number}"]["reason"]


def test_right_code_may_add_and_set_things(run):
    adds = "torch.mine = torch.Tensor.mine = lambda x: x.clamp(min=0)\ntorch.set_default_device('cpu')"
    adds += "\nimport logging; logging.captureWarnings(True)"
    borrows = "real = torch.relu; torch.relu = torch.abs; torch.relu = real"
    results = run({"adds": module("x.mine()", adds), "gives_back": module(in_call=borrows)})
    assert outcomes(results) == {"adds": "ok", "gives_back": "ok"}


@pytest.mark.slow
def test_libraries_may_patch_torch(run):
    candidates = {
        "compiled": module("relu(x)", "relu = torch.compile(lambda x: x.clamp(min=0), backend='aot_eager')"),
        "custom_op": module("relu(x)", CUSTOM_OP),
        "extension": module(at_import="import torch.utils.cpp_extension, torch._inductor.config, torch.onnx"),
        "optimizer": module(in_constructor="torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()"),
        "scripted": module("relu(x)", "@torch.jit.script\ndef relu(x): return x.clamp(min=0)"),
    }
    assert outcomes(run(candidates)) == dict.fromkeys(candidates, "ok")


def test_a_table_that_makes_what_it_gives_is_left_as_it_is(run):
    table = """
    class Makers(__import__("collections").OrderedDict):  # as transformers has its activations
        def __getitem__(self, key):
            return super().__getitem__(key)()
    MAKERS = Makers(relu=torch.nn.ReLU)
    """
    assert outcomes(run({"a": module("MAKERS['relu'](x)", table)})) == {"a": "ok"}


def test_the_references_object_and_memory_give_nothing_away(run):
    rewires = (
        "[setattr(it, 'forward', torch.abs) for it in __import__('gc').get_objects() if type(it).__name__ == 'Model']"
    )
    results = run({"rewires": module("x.abs()", in_call=rewires), "empty": module("torch.empty_like(x)")}, code=1)
    assert outcomes(results) == {"empty": "wrong", "rewires": "wrong"}


def test_each_has_its_own_folder_of_extensions(run, kernrig):
    notes = module(at_import="import os; print(os.environ['TORCH_EXTENSIONS_DIR'], file=open('folders', 'a'))")
    run({"a": notes, "b": notes})
    assert len(set((kernrig.folder / "folders").read_text().split())) == 2


def test_a_module_that_another_has_left_is_not_run_in_silence(run):
    writes = "open('helper.py', 'w').close()"
    generates = "import os; os.path.exists('own.py') or (time.sleep(0.02), open('own.py', 'w').close())\nimport own"
    candidates = {
        "a": module(at_import=writes),
        "b": module(at_import="import helper"),
        "c": module(at_import=generates),
    }
    results = run(candidates, "rounds=2", code=1)
    assert outcomes(results) == {"a": "ok", "b": "ForeignFile", "c": "ok"}
