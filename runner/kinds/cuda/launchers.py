"""Compiled CUDA code on the current device, and the call that runs it: a kernel's launch, or a host function."""

import ctypes
import math
import re
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.errors import KernrigError, Unfit
from runner.kinds.cuda.kind import Geometry
from runner.worker.compile import builder
from runner.worker.compile.toolkit import Build

_CUDA_STATUS = ("cudaError", "cudaError_enum")
_LIBRARY_STATUS = re.compile(r"(cu|nv)\w+(Status|Result)(_t)?")
_SHARED_WITHOUT_ASKING = 48 * 1024  # bytes; a kernel must opt in to more
_PORTABLE_CLUSTER_BLOCKS = 8


class Library:
    """Compiled host code: a host function or a kernel, with any `setup`.

    Each is a copy of its own, so a static workspace is never one that was sized for another case.
    """

    def __init__(self, name: str, build: Build) -> None:
        self._signature = build.signature
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "host.so")
            path.write_bytes(build.binary)
            try:
                self._library = ctypes.CDLL(str(path))
            except OSError as error:
                raise KernrigError(f"{name} does not load: {str(error).removeprefix(f'{path}: ')}") from None
        self._library.kernrig_error_text.restype = ctypes.c_char_p

    def _error_text(self, status: int) -> str:
        return str(self._library.kernrig_error_text(status).decode())

    def address_of(self, variable: str) -> int:
        address, number = ctypes.c_void_p(), list(self._signature.variables).index(variable)
        if status := self._library[f"kernrig_address_{number}"](ctypes.byref(address)):
            raise KernrigError(f"{variable} cannot be found on the GPU: {self._error_text(status)}")
        return address.value or 0

    def cublas_handle(self, stream: int) -> int:
        """Make a cuBLAS handle on a stream."""
        handle = ctypes.c_void_p()
        if status := self._library.kernrig_cublas_handle(ctypes.byref(handle), ctypes.c_void_p(stream)):
            raise KernrigError(f"cuBLAS gives no handle: its status is {status}")
        return handle.value or 0

    def caller(self, export: str, name: str, returns: str, values: Sequence[np.ndarray]) -> Callable[[], None]:
        """Make the function that calls a host function with these packed arguments, and raises for its errors."""
        run = self._library[export]
        run.restype = ctypes.c_char_p
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        returned = ctypes.c_longlong()
        reference = ctypes.byref(returned)
        gives_status = returns in _CUDA_STATUS or bool(_LIBRARY_STATUS.fullmatch(returns))

        def call(_owners: object = values) -> None:  # the default keeps alive what `addresses` points to
            if problem := run(addresses, reference):
                raise KernrigError(f"in {name}, {problem.decode(errors='replace')}")
            if returned.value and gives_status:
                status = self._error_text(returned.value) if returns in _CUDA_STATUS else f"{returns} {returned.value}"
                raise KernrigError(f"{name} returned an error: {status}")

        return call

    def configure(self, launch: Geometry, properties: Any) -> None:
        """Opt in to the shared memory and the cluster that a launch of the kernel needs."""
        has_large_cluster = math.prod(launch.cluster or ()) > _PORTABLE_CLUSTER_BLOCKS
        if status := self._library.kernrig_configure(self._kernel(), launch.shared_bytes, has_large_cluster):
            raise Unfit(f"{properties.name} refuses launch.shared or launch.cluster: {self._error_text(status)}")

    def _kernel(self) -> ctypes.c_void_p:
        self._library.kernrig_kernel.restype = ctypes.c_void_p
        return ctypes.c_void_p(self._library.kernrig_kernel())

    def launcher(self, launch: Geometry, values: Sequence[np.ndarray], stream: int) -> Callable[[], None]:
        """Make the function that launches the kernel with these packed arguments."""
        sizes = (ctypes.c_uint * 9)(*launch.grid, *launch.block, *launch.cluster or ())
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        shared, on = ctypes.c_size_t(launch.shared_bytes), ctypes.c_void_p(stream)
        run = partial(self._library.kernrig_launch, self._kernel(), sizes, shared, launch.cooperative, on, addresses)

        def call(_owners: object = values) -> None:
            if status := run():
                raise KernrigError(f"the launch failed: {self._error_text(status)}")

        return call


class Kernel:
    """A compiled kernel. Each is a module of its own, so no variable holds what an earlier case left in it."""

    def __init__(self, build: Build) -> None:
        import cupy

        if build.signature.has_state:
            cupy.clear_memo()  # or CuPy would keep every earlier case's variables on the device
        self._variables = build.signature.variables
        self._module, self._kernel = builder.load_kernel(build)

    def address_of(self, variable: str) -> int:
        return int(self._module.get_global(self._variables[variable][0]).ptr)

    def configure(self, launch: Geometry, properties: Any) -> None:
        """Check a launch against the limits that only the device knows, and opt in to the shared memory it needs."""
        kernel, threads = self._kernel, math.prod(launch.block)
        if threads > kernel.max_threads_per_block:
            raise Unfit(
                f"the block has {threads} threads, but this kernel's {kernel.num_regs} registers a thread or its "
                f"__launch_bounds__ allow {kernel.max_threads_per_block}. Use a smaller launch.block"
            )
        shared_bytes = launch.shared_bytes + kernel.shared_size_bytes
        if shared_bytes > _SHARED_WITHOUT_ASKING:
            if shared_bytes > properties.shared_memory_per_block_optin:
                raise Unfit(
                    f"the block needs {shared_bytes:,} bytes of shared memory, but {properties.name} allows "
                    f"{properties.shared_memory_per_block_optin:,}. Lower launch.shared"
                )
            kernel.max_dynamic_shared_size_bytes = launch.shared_bytes

    def launcher(self, launch: Geometry, values: Sequence[np.ndarray], stream: int) -> Callable[[], None]:
        """Make the function that launches it with these packed arguments."""
        if launch.cluster or launch.cooperative:
            return _driver_launcher(self._kernel, launch, values, stream)
        kernel, arguments = self._kernel, tuple(values)
        return lambda: kernel(launch.grid, launch.block, arguments, shared_mem=launch.shared_bytes)


def _driver_launcher(kernel: Any, launch: Geometry, values: Sequence[np.ndarray], stream: int) -> Callable[[], None]:
    """Make a launch through the driver.

    CuPy has no clusters, and it shrinks a cooperative grid that is too large, which would time less work.
    """
    from cuda.bindings import driver

    function, attributes = driver.CUfunction(kernel.kernel.ptr), []
    if launch.cooperative:
        cooperative = driver.CUlaunchAttribute()
        cooperative.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        cooperative.value.cooperative = 1
        attributes.append(cooperative)
    if launch.cluster:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dims = cluster.value.clusterDim
        dims.x, dims.y, dims.z = launch.cluster
        attributes.append(cluster)
        if math.prod(launch.cluster) > _PORTABLE_CLUSTER_BLOCKS:
            allowed = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            driver.cuFuncSetAttribute(function, allowed, 1)
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes, config.hStream = launch.shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))

    def call(_owners: object = (kernel, values)) -> None:
        (status,) = driver.cuLaunchKernelEx(config, function, ctypes.addressof(addresses), 0)
        if status == driver.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
            raise Unfit(
                f"all {math.prod(launch.grid):,} blocks of a cooperative launch must run at once, and they do not "
                "fit. Size the grid by sm_count"
            )
        if status:
            raise KernrigError(f"the launch failed: {status.name}")

    return call
