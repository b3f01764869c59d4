"""`runner.bench` from a script that works on the GPU."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]

SCRIPT = """
import torch, runner

torch.set_default_device("cuda")
torch.backends.cudnn.benchmark = True
torch.backends.cuda.matmul.allow_tf32 = True
weights = torch.full([2, 8], 2.0)
row = weights[1]

def scaled(x):
    assert torch.backends.cudnn.benchmark and torch.backends.cuda.matmul.allow_tf32 and torch.is_autocast_enabled()
    assert torch.empty(0).is_cuda and row.is_cuda and row.data_ptr() == weights[1].data_ptr()
    return x * row

with torch.autocast("cuda"):
    frame = runner.bench(
        scaled, tensors={"x": {"shape": [8]}}, args=["x"], check={"expect": {"result": "2 * x"}},
        measure={"warmup": 1, "samples": 3}, mlflow={"enabled": False},
    )
print(frame.device[0], frame.status[0], frame.checked[0])
"""


def test_the_callers_device_and_switches_reach_the_worker(kernrig):
    script = kernrig.write("script.py", SCRIPT)
    done = subprocess.run([sys.executable, script], cwd=kernrig.folder, capture_output=True, text=True)
    assert done.stdout.endswith("cuda:0 ok True\n"), done.stdout + done.stderr
