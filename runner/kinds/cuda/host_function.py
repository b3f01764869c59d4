"""A compiled host function, and its call."""

import ctypes
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from runner.errors import KernrigError
from runner.worker.building.products import Build

_CUDA_STATUS = ("cudaError", "cudaError_enum")
_LIBRARY_STATUS = re.compile(r"(cu|nv)\w+(Status|Result)(_t)?")


class HostFunction:
    """Each is a copy of the library of its own, so a static workspace is never one that was sized for another case."""

    def __init__(self, name: str, build: Build) -> None:
        self._name, self._signature = name, build.signature
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "host.so")
            path.write_bytes(build.binary)
            try:
                self._library = ctypes.CDLL(str(path))
            except OSError as error:
                raise KernrigError(f"{name} does not load: {str(error).removeprefix(f'{path}: ')}") from None
        self._library.kernrig_call.restype = self._library.kernrig_error_text.restype = ctypes.c_char_p

    def _error_text(self, status: int) -> str:
        return str(self._library.kernrig_error_text(status).decode())

    def address_of(self, variable: str) -> int:
        address, number = ctypes.c_void_p(), list(self._signature.variables).index(variable)
        if status := self._library[f"kernrig_address_{number}"](ctypes.byref(address)):
            raise KernrigError(f"{variable} cannot be found on the GPU: {self._error_text(status)}")
        return address.value or 0

    def cublas_handle(self, stream: int) -> int:
        handle = ctypes.c_void_p()
        if status := self._library.kernrig_cublas_handle(ctypes.byref(handle), ctypes.c_void_p(stream)):
            raise KernrigError(f"cuBLAS gives no handle: its status is {status}")
        return handle.value or 0

    def caller(self, values: Sequence[np.ndarray]) -> Callable[[], None]:
        run, returns = self._library.kernrig_call, self._signature.returns
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        returned = ctypes.c_longlong()
        reference = ctypes.byref(returned)
        gives_status = returns in _CUDA_STATUS or bool(_LIBRARY_STATUS.fullmatch(returns))

        def call(_owners: object = values) -> None:
            if problem := run(addresses, reference):
                raise KernrigError(f"in {self._name}, {problem.decode(errors='replace')}")
            if returned.value and gives_status:
                told = self._error_text(returned.value) if returns in _CUDA_STATUS else f"{returns} {returned.value}"
                raise KernrigError(f"{self._name} returned an error: {told}")

        return call
