"""Which of the user's files a worker reports."""

import ctypes
import shutil
import subprocess

import pytest

from runner.worker.loaded_code import CodeOrigins


@pytest.mark.skipif(not shutil.which("g++"), reason="no g++ on PATH")
def test_each_library_is_reported_once_it_is_loaded(tmp_path):
    origins = CodeOrigins()
    for name in ("first.so", "second.so"):
        path = str(tmp_path / name)
        subprocess.run(["g++", "-shared", "-fPIC", "-xc++", "-", "-o", path], input=b"void f() {}", check=True)
        assert origins.report(is_full=False).files == {}
        ctypes.CDLL(path)
        assert list(origins.report(is_full=False).files) == [path]
