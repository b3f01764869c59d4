"""Puts the mock GPU under torch, CuPy and NVRTC as they are imported. kernrig itself is not touched."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

AFTER_IMPORT = {
    "torch": "mock_answers:mirror_on_the_host",
    "cuda.bindings.nvrtc": "mock_modules:keep_ptx_from_bindings",
    "cupy_backends.cuda.libs.nvrtc": "mock_modules:keep_ptx_from_cupy",
}


class Finder:
    def find_spec(self, name, path, target=None):
        if name == "cupy_backends.cuda.api.runtime":
            from importlib.metadata import version

            importlib.import_module("mock_modules")
            built = f"{os.environ['MOCK_GPU_BUILT']}/cupy-{version('cupy-cuda13x')}-runtime.so"
            return importlib.util.spec_from_file_location(name, built)
        if name not in AFTER_IMPORT or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_on_the_mock(module):
            importlib.import_module("mock_modules")  # first, since torch's own path to CUDA beats LD_LIBRARY_PATH
            execute(module)
            owner, _, function = AFTER_IMPORT[name].partition(":")
            getattr(importlib.import_module(owner), function)(module)

        spec.loader.exec_module = execute_on_the_mock
        return spec


sys.meta_path.insert(0, Finder())
