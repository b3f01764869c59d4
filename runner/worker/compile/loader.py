"""Putting a compiled kernel on the current device."""

import tempfile
from pathlib import Path
from typing import Any

from runner.worker.compile.toolkit import Build


def load_kernel(build: Build) -> tuple[Any, Any]:
    """CuPy's module, which is a new one each time, and the kernel in it."""
    import cupy

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(build.binary)
        module = cupy.RawModule(path=str(path))
        return module, module.get_function(build.symbol)
