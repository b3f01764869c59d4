"""What `make run` would install, by the driver's version of CUDA, and the order of `make test`."""

import shutil
import subprocess
import sys

import pytest

from tests.conftest import LONGEST
from tests.support.shipped import ROOT


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    return lambda *words: subprocess.run(["make", *words], cwd=tmp_path, capture_output=True, text=True)


@pytest.mark.parametrize(("cuda", "target"), [("13", '".[cu13,nvcc]"'), ("12", '".[cu12]"'), ("", '"."')])
def test_the_extras_follow_the_driver(make, cuda, target):
    assert f"--editable {target}" in make("--dry-run", "run", f"CUDA={cuda}").stdout


def test_with_a_cuda_12_driver_it_stops_before_the_download_and_gives_the_command(make):
    done = make("run", "CUDA=12", f"PYTHON={sys.executable}")
    assert done.returncode != 0 and "make run TORCH_INDEX=" in done.stderr
    assert "pip install" not in done.stdout


def test_the_files_that_run_first_exist():
    assert [name for name in LONGEST if not (ROOT / "tests" / name).is_file()] == []
