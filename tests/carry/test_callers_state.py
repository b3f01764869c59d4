"""`runner.bench` carries over what its caller has set, or refuses."""

import contextlib
import functools
import importlib
import inspect
import statistics
import sys
import threading

import pytest
import torch
import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import runner
from runner import api
from runner.carry.switches_internals import read_switches, write_switches
from runner.errors import ConfigError

LIBRARY = """
import os, threading, torch

BLOCK, FROM_ENV, LOCK, MISSING, HANDLE = 16, os.environ.get("FROM_ENV"), threading.Lock(), object(), None
CONFIG = {"tile": {"rows": 1}}

class Kernel:
    stages = 1

def helper():
    return 1

def report(missing):
    import lazy_library
    return BLOCK, FROM_ENV, CONFIG["tile"]["rows"], Kernel.stages, helper(), lazy_library.WARPS, missing is MISSING
"""


@pytest.fixture
def bench(measure):
    """`runner.bench`, briefly. Gives each case's reason, in which `tell` puts what the worker has seen."""

    def run(subject=None, **keys):
        finished = api.bench(subject, measure={"warmup": 1, "samples": 3}, mlflow={"enabled": False}, **keys)
        return [result.reason or result.status for result in finished.results]

    return run


def tell(*values):
    raise runner.Skip(" ".join(map(str, values)))


@pytest.fixture
def library(kernrig, monkeypatch):
    kernrig.write("own_library.py", LIBRARY)
    kernrig.write("lazy_library.py", "WARPS = 4")
    monkeypatch.syspath_prepend(kernrig.folder)
    importlib.import_module("lazy_library")
    yield importlib.import_module("own_library")
    del sys.modules["own_library"], sys.modules["lazy_library"]


@pytest.fixture
def switches():
    before = read_switches()
    yield
    write_switches(before)


def test_what_is_set_in_the_callers_modules_is_there_in_each_case(bench, library):
    plain, missing = library.helper, library.MISSING
    library.BLOCK, library.CONFIG["tile"]["rows"], library.Kernel.stages = 1024, 8, 3
    library.helper = functools.wraps(plain)(lambda: plain() + 1)
    sys.modules["lazy_library"].WARPS = 2

    def check(n):
        assert library.report(missing) == (1024, "key", 8, 3, 2, 2, True)

    assert bench(check, axes={"n": [1, 2]}, args=["n"], env={"FROM_ENV": "key"}) == ["ok", "ok"]

    library.HANDLE = threading.Lock()
    with pytest.raises(ConfigError, match=r"own_library\.HANDLE has changed since its import.*lock"):
        bench(check)


def test_code_that_is_named_by_a_text_gets_the_settings_or_is_refused(bench, library):
    library.BLOCK = 1024
    library.helper = lambda: tell(library.BLOCK)
    assert bench(call="own_library:helper") == ["1024"]
    with pytest.raises(ConfigError, match=r"would not get the caller's own_library\.BLOCK"):
        bench(call="own_library.py:helper")


def test_a_patch_of_the_standard_library_is_refused_if_the_code_names_it(bench, monkeypatch):
    monkeypatch.setattr(statistics, "fmean", lambda values: 0)
    with pytest.raises(ConfigError, match=r"has replaced statistics\.fmean"):
        bench(lambda: tell(statistics.fmean([1, 3])))
    assert bench(lambda: tell(statistics.median([1, 3]))) == ["2.0"]


def test_a_patch_of_an_installed_package_is_carried(bench, monkeypatch):
    functional, plain = torch.nn.functional, torch.nn.functional.relu
    monkeypatch.setattr(functional, "relu", functools.wraps(plain)(lambda x, inplace: plain(x) + 1))
    monkeypatch.setattr(functional, "silu", functional.selu)
    monkeypatch.setattr(torch.nn.Tanh, "forward", lambda self, x: 2 * x)

    def check(n):
        assert torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())(torch.ones(1)) == 4
        assert torch.nn.functional.silu.__name__ == "selu"

    assert bench(check, axes={"n": [1, 2]}, args=["n"]) == ["ok", "ok"]


def test_a_setting_of_an_installed_package_is_carried_or_named(measure, monkeypatch):
    monkeypatch.setattr(yaml.nodes.ScalarNode, "id", "ours")

    def check():
        assert yaml.nodes.ScalarNode.id == "ours"

    def told():
        return yaml

    keys = {"measure": {"warmup": 1, "samples": 3}, "mlflow": {"enabled": False}}
    variants = {"plain": check, "env": {"call": told, "env": {"NCCL_DEBUG": "WARN"}}}
    plain, with_env = api.bench(variants, **keys).results
    assert plain.status == "ok" and "not_carried:yaml.nodes.ScalarNode.id" in with_env.warning_codes


def test_every_flag_of_torch_that_is_flipped_arrives(bench, switches):
    flags = {name: not value for name, value in read_switches().items() if isinstance(value, bool)}
    for name, value in flags.items():
        with contextlib.suppress(RuntimeError, runner.errors.BadValue):  # this build cannot change it
            write_switches({name: value} if "autocast" not in name else {})
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(3)
    ours = read_switches()
    assert sum(ours[name] == value for name, value in flags.items() if name in ours) > 20

    def check():
        assert read_switches().items() >= ours.items()

    assert bench(check) == ["ok"]


def test_a_checked_case_runs_in_the_callers_modes_and_keys_win(bench, switches):
    def product(x):
        assert torch.is_inference_mode_enabled() and not torch.backends.cuda.flash_sdp_enabled()
        assert (x @ x).dtype == torch.bfloat16 and torch.get_num_threads() == 1
        return torch.ops.aten.relu(x)

    keys = {"tensors": {"x": {"shape": ["n", "n"]}}, "args": ["x"], "axes": {"n": [8, 9]}, "threads": 1}
    torch.set_num_threads(3)
    with torch.inference_mode(), torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH):
        assert bench(product, check={"reference": torch.relu}, **keys) == ["ok", "ok"]
        assert bench(torch.relu, autograd="full", **keys) == ["ok", "ok"]
    with (
        FlopCounterMode(display=False),
        pytest.raises(ConfigError, match=r"cannot enter the caller's _?FlopCounterMode"),
    ):
        bench(product)


def test_a_function_keeps_its_source_which_triton_compiles_from(bench):
    assert bench(lambda: tell(inspect.getsource(tell).split("(")[0])) == ["def tell"]


def test_a_config_of_torch_is_carried(bench):
    with torch.compiler.config.patch(dynamic_sources="x"):
        assert bench(lambda: tell(torch.compiler.config.dynamic_sources)) == ["x"]


def test_a_module_keeps_what_was_set_on_it(bench):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
    first, second = net
    first.eval()
    first.weight.grad = torch.ones(2, 2)
    first.register_buffer("row", first.weight.data[1])
    first.register_buffer("packed", torch.ones(2).to(torch.float8_e4m3fn))
    first.forward = lambda: "patched"

    def report(module, given):
        is_tied = first.row.data_ptr() == first.weight[1].data_ptr()
        tell(*given, first.training, second.training, first.weight.grad is not None, is_tied)

    second.register_forward_pre_hook(report)
    net.forward = lambda: second(first())
    assert bench(net) == ["patched False True True True"]
    assert bench(net, train=False)[0].startswith("patched False False")


def test_the_callers_ops_are_carried_or_refused(bench):
    @torch.library.custom_op("carried::shift", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    shift.register_autograd(lambda context, upstream: shift(upstream))

    def check(n):
        x = torch.zeros(1, requires_grad=True)
        torch.ops.carried.shift(x).backward()
        assert x.grad == 2

    assert bench(check, axes={"n": [1, 2]}, args=["n"]) == ["ok", "ok"]
    keys = {"tensors": {"x": {"shape": [4]}}, "args": ["x"]}
    assert bench(lambda x: shift(x), check={"reference": lambda x: torch.ops.carried.shift(x)}, **keys) == ["ok"]

    def fails():
        return torch.ops.carried.bare()

    # Through exec, as in a notebook's cell, which no worker can import.
    cell = {"torch": torch}
    exec("library = torch.library.Library('carried', 'FRAGMENT'); library.define('bare() -> ()')", cell)
    with pytest.raises(ConfigError, match="has registered the op carried::bare"):
        bench(fails)
