"""A project's own benchmarks on a GPU and on the mock."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]

SUITE = """
import torch

def test_add(benchmark):
    x = torch.ones(64, device="cuda")
    assert benchmark(torch.add, x, x).sum().item() == 128

class Add:
    def setup(self):
        self.x = torch.ones(64, device="cuda")

    def time_add(self):
        self.x.add_(1)
"""


@pytest.mark.parametrize(("kind", "module"), [("pytest", "pytest_benchmark"), ("asv", "asv_runner")])
def test_a_suite_is_timed_by_the_gpus_events(kernrig, kind, module):
    pytest.importorskip(module)
    kernrig.write("test_add.py", SUITE)
    kernrig.write("pytest.ini", "[pytest]\nfilterwarnings = error")  # which kernrig's timers then run under too
    (result,) = kernrig.quick(kernrig.write("b.yaml", f"kind: {kind}\nsource: test_add.py"))
    assert (result["status"], result["device"], result["method"]["timer"]) == ("ok", "cuda:0", "event")
