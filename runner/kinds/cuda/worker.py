"""The `cuda` kind: a kernel or a host function in CUDA C++, given each argument in its parameter's own type.

The bytes of C++ values. CuPy would send a Python number as 64 bits, whatever the parameter is.

A compiled host function, and its call.

A compiled kernel on the current device, and its launch.
"""

import ctypes
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.errors import BadValue, KernrigError, Unfit
from runner.expressions import Scope
from runner.kinds.cuda.arguments import GpuArray, Handle, Part, argument_parts, every_part, handles_in, variable_parts
from runner.kinds.cuda.kind import Geometry, check_kernel, geometry
from runner.kinds.cuda.spec import CudaBenchmark, kernel_source
from runner.protocol import Signature
from runner.results.records import Metrics
from runner.results.warnings import CaseWarning, warning
from runner.tensor_maps import L2_PROMOTIONS, MAP_BYTES, PADDINGS, SWIZZLES, TensorMap
from runner.worker.compile import builder
from runner.worker.compile.toolkit import Build
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.inputs.tensors import Inputs
from runner.worker.inputs.views import tensors_in
from runner.worker.workload import Workload, in_sequence

_ALIGNMENT_BYTES = 128  # a CUtensorMap's, and the largest that a parameter is likely to have
# The engine only copies, so any other type goes as whole numbers of its width.
_MAP_DTYPES = {
    torch.int32: "INT32", torch.int64: "INT64", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16",
    torch.float32: "FLOAT32", torch.float64: "FLOAT64",
}  # fmt: skip


def _raw(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def _encode(made: TensorMap, address: int) -> bytes:
    """The driver counts dimensions from the innermost, and takes the strides of the others in bytes."""
    from cuda.bindings import driver

    tensor = made.tensor
    dtype = _MAP_DTYPES.get(tensor.dtype, f"UINT{8 * tensor.itemsize}")
    status, encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType[f"CU_TENSOR_MAP_DATA_TYPE_{dtype}"],
        tensor.dim(),
        address,
        [driver.cuuint64_t(size) for size in reversed(tensor.shape)],
        # The driver wants a list even where it reads nothing from it.
        [driver.cuuint64_t(stride * tensor.itemsize) for stride in (*reversed(tensor.stride()[:-1]), 0)],
        [driver.cuuint32_t(size) for size in reversed(made.box)],
        [driver.cuuint32_t(1) for _ in made.box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle(SWIZZLES.index(made.swizzle)),
        driver.CUtensorMapL2promotion(L2_PROMOTIONS.index(made.l2_promotion)),
        driver.CUtensorMapFloatOOBfill(PADDINGS.index(made.padding)),
    )
    if status:
        raise Unfit(
            f"the driver refuses the tensor map of {list(tensor.shape)} with the box {list(made.box)}: {status.name}"
        )
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)


class Packer:
    """Turns parts into bytes. It owns the memory of their tables, so it must outlive the calls."""

    def __init__(self, device: Any, handles: Mapping[str, int], on_host: bool = False) -> None:
        """`on_host` says that the values are for a host function, which can reach the host's memory too."""
        self._device, self._handles, self._on_host = device, handles, on_host
        self._tables: list[Any] = []

    def _address(self, tensor: torch.Tensor, is_read_by_gpu: bool) -> int:
        if is_read_by_gpu and tensor.device != torch.device(self._device.name) and not tensor.is_pinned():
            raise BadValue(
                f"a tensor in `args` or `globals` is on {tensor.device}, where {self._device.name} cannot reach it"
            )
        return tensor.data_ptr()

    def _place(self, table: GpuArray) -> int:
        """A host function may read a table itself or hand it to a kernel, and managed memory serves both."""
        import cupy

        memory = (cupy.cuda.ManagedMemory if self._on_host else cupy.cuda.Memory)(table.size_bytes)
        self._tables.append(memory)
        self._device.write(memory.ptr, self.pack(table.size_bytes, table.parts))
        return int(memory.ptr)

    def _pointer(self, value: Any) -> int:
        if isinstance(value, Handle):
            return self._handles[value.name]
        if isinstance(value, GpuArray):
            return self._place(value)
        return 0 if value is None else self._address(value, not self._on_host)

    def _bytes_of(self, part: Part) -> bytes:
        value, dtype = part.value, str(part.ctype.dtype)
        if isinstance(value, TensorMap):
            return _encode(value, self._address(value.tensor, is_read_by_gpu=True))
        if part.ctype.element is not None:
            return _raw(value)
        if part.ctype.pointer:
            return np.uint64(self._pointer(value)).tobytes()
        if dtype.startswith(("bfloat", "float8")):  # NumPy lacks these
            return _raw(torch.tensor([value], dtype=torch.float64, device="cpu").to(getattr(torch, dtype)))
        return bytes(np.dtype(dtype).type(value).tobytes())

    def pack(self, size_bytes: int, parts: list[Part]) -> np.ndarray:
        """An array of one element, which CuPy passes by value. Only addresses go in, so keep `parts` alive."""
        room = np.zeros(size_bytes + _ALIGNMENT_BYTES, np.uint8)
        packed = room[-room.ctypes.data % _ALIGNMENT_BYTES :][:size_bytes]
        for part in parts:
            raw = self._bytes_of(part)
            packed[part.offset : part.offset + len(raw)] = np.frombuffer(raw, np.uint8)
        return packed.view(f"V{size_bytes}")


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


_SHARED_WITHOUT_ASKING = 48 * 1024
_PORTABLE_CLUSTER_BLOCKS = 8


class Kernel:
    """Each is a module of its own, so no variable holds what an earlier case left in it."""

    def __init__(self, build: Build) -> None:
        import cupy

        if build.signature.has_state:
            cupy.clear_memo()  # or CuPy would keep every earlier case's variables on the device
        self._variables = build.signature.variables
        self._module, self.raw = builder.load_kernel(build)

    def address_of(self, variable: str) -> int:
        return int(self._module.get_global(self._variables[variable][0]).ptr)

    def fit(self, launch: Geometry, properties: Any) -> None:
        """The limits that only the device knows."""
        kernel, threads = self.raw, math.prod(launch.block)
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
        if launch.cluster or launch.cooperative:
            return _driver_launcher(self.raw, launch, values, stream)
        kernel, arguments = self.raw, tuple(values)
        return lambda: kernel(launch.grid, launch.block, arguments, shared_mem=launch.shared_bytes)


def _driver_launcher(kernel: Any, launch: Geometry, values: Sequence[np.ndarray], stream: int) -> Callable[[], None]:
    """CuPy has no clusters, and it shrinks a cooperative grid that is too large, which would time less work."""
    from cuda.bindings import driver

    function, attributes = driver.CUfunction(kernel.kernel.ptr), []
    if launch.cooperative:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attributes[-1].value.cooperative = 1
    if launch.cluster:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dims = attributes[-1].value.clusterDim
        dims.x, dims.y, dims.z = launch.cluster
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


def _why_no_graph(benchmark: CudaBenchmark, arguments: list[list[Part]]) -> str | None:
    """A graph holds only what is launched on the timed stream."""
    if benchmark.launch is not None:
        return None
    if not handles_in(arguments):
        return "the host function is not given `stream`, and the default stream cannot be captured"
    if any("per-thread" in text or "PER_THREAD" in text for text in (*benchmark.options, *benchmark.defines)):
        return "a graph would miss what is launched on a thread's own default stream"
    return None


class _Variables:
    """Those under `globals`, with the values that they are to have."""

    def __init__(self, code: Kernel | HostFunction, signature: Signature, inputs: Inputs) -> None:
        self._device: Any = inputs.context.device
        self.parts = variable_parts(inputs.context.benchmark, inputs.scope, signature)
        self._packer = Packer(self._device, {})
        self._values = {
            name: (code.address_of(name), self._packer.pack(signature.variables[name][1].size_bytes, parts))
            for name, parts in self.parts.items()
        }

    def fill(self, names: Iterable[str] | None = None) -> None:
        for name in self._values if names is None else names:
            self._device.write(*self._values[name])

    def changed(self) -> list[str]:
        values = self._values.items()
        return [name for name, (at, value) in values if self._device.read(at, value.nbytes) != value.tobytes()]


def _resetter(inputs: Inputs, variables: _Variables) -> Callable[[], None] | None:
    """The function that puts back the tensors and the variables under `reset`, if there are any."""
    benchmark = inputs.context.benchmark
    restore_tensors = inputs.restorer(name for name in benchmark.reset if name in inputs.tensors)
    variable_names = [name for name in benchmark.reset if name in benchmark.globals]
    if not variable_names:
        return restore_tensors
    return in_sequence(partial(variables.fill, variable_names), restore_tensors)


class CudaWorkload(Workload):
    """A launch of a CUDA kernel, or a call of a host function."""

    def __init__(self, context: Context[CudaBenchmark]) -> None:
        self._benchmark = benchmark = context.benchmark
        device: Any = context.device
        self._device = device
        build = builder.build(kernel_source(benchmark, context.names, device.capability))
        self._signature = signature = build.signature

        inputs = Inputs(context)
        self._resources, self._notes = check_kernel(benchmark, inputs.plain_scope(), signature)
        arguments = argument_parts(benchmark, inputs.scope, signature)

        code: Kernel | HostFunction
        if benchmark.launch:
            code = Kernel(build)
            call = self._kernel_call(code, arguments, inputs.scope)
        else:
            code = HostFunction(str(benchmark.entry), build)
            call = self._host_call(code, arguments)
        self._variables = _Variables(code, signature, inputs)
        self._variables.fill()

        # The scope keeps alive what the code reaches only by its address, such as the value of the argument 2 * x.
        parts = every_part(chain(*arguments, *self._variables.parts.values()))
        addressed = [part.value for part in parts if part.ctype.pointer or isinstance(part.value, TensorMap)]
        inputs.hold_all_but(tensors_in(addressed))

        timed = Timed(call, reset=_resetter(inputs, self._variables), uncapturable=_why_no_graph(benchmark, arguments))
        super().__init__(timed, inputs)
        self.method["compiler"] = signature.compiler

    def _kernel_call(self, kernel: Kernel, arguments: list[list[Part]], scope: Scope) -> Callable[[], None]:
        assert self._benchmark.launch is not None
        stream = self._device.stream_handle
        values = self._pack(arguments, {"stream": stream})
        launch = geometry(self._benchmark.launch, scope)
        kernel.fit(launch, self._device.properties)
        return kernel.launcher(launch, values, stream)

    def _host_call(self, function: HostFunction, arguments: list[list[Part]]) -> Callable[[], None]:
        handles = {"stream": self._device.stream_handle}
        if "cublas_handle" in handles_in(arguments):
            handles["cublas_handle"] = function.cublas_handle(self._device.stream_handle)
        return function.caller(self._pack(arguments, handles))

    def _pack(self, arguments: list[list[Part]], handles: Mapping[str, int]) -> list[np.ndarray]:
        """Give the bytes of each argument. The packer is kept, since it owns the tables that they point to."""
        self._packer = Packer(self._device, handles, on_host=self._benchmark.launch is None)
        typed = zip(self._signature.parameters, arguments, strict=True)
        return [self._packer.pack(ctype.size_bytes, parts) for ctype, parts in typed]

    def restore(self) -> None:
        self._variables.fill()

    def metrics(self) -> Metrics:
        return dict(self._resources or {})

    def warnings(self) -> list[CaseWarning]:
        changed = [name for name in self._variables.changed() if name not in self._benchmark.reset]
        return [*self._notes, *(warning("variable_changed", name=name) for name in changed)]
