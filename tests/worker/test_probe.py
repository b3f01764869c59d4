import os
import subprocess
import sys

import pytest
import torch

from runner.worker import probe
from runner.worker.probe import Driver, explain_unused, has_code_for
from runner.worker.timing.nvml import count_others

DRIVER = Driver("570.86", 12080, ("NVIDIA H100",) * 2)


def test_this_machine_is_described():
    machine = probe.probe()
    assert 1 <= machine.cores <= os.cpu_count() and machine.memory_bytes > 2**28
    assert machine.versions["torch"] == torch.__version__
    assert len(machine.gpus) == torch.cuda.device_count()


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "visible", "words"),
    [
        (DRIVER, None, None, "built without CUDA. Install a build of torch for CUDA 12.8"),
        (DRIVER, "13.0", None, "driver 570.86 runs CUDA 12.8 at most"),
        (DRIVER, "12.9", "7", "CUDA_VISIBLE_DEVICES=7"),
        (DRIVER, "12.8", None, "torch.cuda.init()"),
        (Driver(fault="version mismatch"), "13.0", None, "Reboot"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(driver, torch_cuda, visible, words):
    assert words in explain_unused(driver, torch_cuda, visible)


@pytest.mark.parametrize(("driver", "visible"), [(Driver(), None), (DRIVER, ""), (DRIVER, "-1")])
def test_no_gpu_or_one_hidden_on_purpose_is_no_problem(driver, visible):
    assert explain_unused(driver, None, visible) is None


def test_the_problem_reaches_the_machine_record(monkeypatch):
    monkeypatch.setattr(probe, "read_driver", lambda: DRIVER)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    machine = probe.probe()
    assert "2 × NVIDIA H100" in machine.gpu_problem and machine.versions["driver"] == "570.86"


@pytest.mark.parametrize(("capability", "runs"), [(70, False), (75, True), (89, True), (100, False), (121, True)])
def test_which_gpus_a_build_of_torch_has_code_for(capability, runs):
    assert has_code_for(capability, ["sm_75", "sm_80", "sm_90a", "compute_120"]) == runs


def test_other_processes_are_counted_inside_and_outside_a_container():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        assert count_others({os.getpid(), other.pid}) == 1
        other.communicate(b"\n")
    assert count_others({os.getpid()}) == count_others(set()) == 0
    assert (count_others({2**23}), count_others({2**23, 2**23 + 1})) == (0, 1)
