"""The workload of the `cuda` kind: a kernel or a host function, given each argument in its parameter's own type."""

import ctypes
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from runner.errors import BadValue, Unfit
from runner.expressions import Scope
from runner.kinds.cuda.arguments import GpuArray, Handle, Part, argument_parts, every_part, handles_in, variable_parts
from runner.kinds.cuda.kind import check_kernel, geometry, setup_parts
from runner.kinds.cuda.launchers import Kernel, Library
from runner.kinds.cuda.spec import CudaBenchmark, kernel_source, setup_source
from runner.protocol import Signature
from runner.results.warnings import CaseWarning, warning
from runner.tensor_maps import L2_PROMOTIONS, MAP_BYTES, PADDINGS, SWIZZLES, TensorMap
from runner.worker.compile import builder
from runner.worker.context import Context
from runner.worker.description import Call
from runner.worker.device import Timed
from runner.worker.device_code import DeviceCode
from runner.worker.importer import user_code
from runner.worker.inputs.tensors import Inputs
from runner.worker.inputs.views import tensors_in
from runner.worker.workload import Workload, in_sequence

_ALIGNMENT_BYTES = 128  # a CUtensorMap's, and the largest that a parameter is likely to have
# A tensor map only serves copies, so any other type goes as whole numbers of its width.
_MAP_DTYPES = {
    torch.int32: "INT32", torch.int64: "INT64", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16",
    torch.float32: "FLOAT32", torch.float64: "FLOAT64",
}  # fmt: skip


def _raw(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def _encode(tensor_map: TensorMap, address: int) -> bytes:
    """Encode a CUtensorMap. The driver counts dimensions from the innermost, and takes the others' strides in bytes."""
    from cuda.bindings import driver

    tensor = tensor_map.tensor
    dtype = _MAP_DTYPES.get(tensor.dtype, f"UINT{8 * tensor.itemsize}")
    status, encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype}"),
        tensor.dim(),
        address,
        [driver.cuuint64_t(size) for size in reversed(tensor.shape)],
        # The driver wants a list even where it reads nothing from it.
        [driver.cuuint64_t(stride * tensor.itemsize) for stride in (*reversed(tensor.stride()[:-1]), 0)],
        [driver.cuuint32_t(size) for size in reversed(tensor_map.box)],
        [driver.cuuint32_t(1) for _ in tensor_map.box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle(SWIZZLES.index(tensor_map.swizzle)),
        driver.CUtensorMapL2promotion(L2_PROMOTIONS.index(tensor_map.l2_promotion)),
        driver.CUtensorMapFloatOOBfill(PADDINGS.index(tensor_map.padding)),
    )
    if status:
        shape, box = list(tensor.shape), list(tensor_map.box)
        raise Unfit(f"the driver refuses the tensor map of {shape} with the box {box}: {status.name}")
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)


class _Packer:
    """Turns parts into the bytes of C++ values, since CuPy would send any Python number as 64 bits.

    It owns the memory of their tables, so it must outlive the calls.
    """

    def __init__(self, device: Any, handles: Mapping[str, int], on_host: bool = False) -> None:
        """Pack for a kernel, or with `on_host` for a host function, which can reach the host's memory too."""
        self._device, self._handles, self._on_host = device, handles, on_host
        self._tables: list[Any] = []

    def _address(self, tensor: torch.Tensor, is_read_by_gpu: bool) -> int:
        if is_read_by_gpu and tensor.device != torch.device(self._device.name) and not tensor.is_pinned():
            raise BadValue(
                f"a tensor in `args` or `globals` is on {tensor.device}, where {self._device.name} cannot reach it"
            )
        return tensor.data_ptr()

    def _upload(self, table: GpuArray) -> int:
        """Put a table into the GPU's memory, and give its address.

        A host function may read a table itself or hand it to a kernel, and managed memory serves both.
        """
        import cupy

        memory = (cupy.cuda.ManagedMemory if self._on_host else cupy.cuda.Memory)(table.size_bytes)
        self._tables.append(memory)
        self._device.write(memory.ptr, self.pack(table.size_bytes, table.parts))
        return int(memory.ptr)

    def _pointer(self, value: Any) -> int:
        if isinstance(value, Handle):
            return self._handles[value.name]
        if isinstance(value, GpuArray):
            return self._upload(value)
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
        """Pack parts into an array of one element, which CuPy passes by value.

        Of a tensor only the address goes in, so keep `parts` alive.
        """
        buffer = np.zeros(size_bytes + _ALIGNMENT_BYTES, np.uint8)
        start = -buffer.ctypes.data % _ALIGNMENT_BYTES
        packed = buffer[start : start + size_bytes]
        for part in parts:
            raw = self._bytes_of(part)
            packed[part.offset : part.offset + len(raw)] = np.frombuffer(raw, np.uint8)
        return packed.view(f"V{size_bytes}")


def _why_no_graph(benchmark: CudaBenchmark, arguments: list[list[Part]]) -> str | None:
    """Say why no graph can stand in for the calls, if so. A graph holds only what is launched on the timed stream."""
    if benchmark.launch is not None:
        return None
    if not handles_in(arguments):
        return "the host function is not given `stream`, and the default stream cannot be captured"
    if any("per-thread" in text or "PER_THREAD" in text for text in (*benchmark.options, *benchmark.defines)):
        return "a graph would miss what is launched on a thread's own default stream"
    return None


class _Variables:
    """The variables under `globals`, with the values that they are to have."""

    def __init__(self, code: Kernel | Library, signature: Signature, inputs: Inputs) -> None:
        self._device: Any = inputs.context.device
        self.parts = variable_parts(inputs.context.benchmark, inputs.scope, signature)
        self._packer = _Packer(self._device, {})
        self._values = {
            name: (code.address_of(name), self._packer.pack(signature.variables[name][1].size_bytes, parts))
            for name, parts in self.parts.items()
        }

    def fill(self, names: Iterable[str] | None = None) -> None:
        """Write the values of these variables, or of all."""
        for name in self._values if names is None else names:
            self._device.write(*self._values[name])

    def changed(self) -> list[str]:
        """Name the variables that no longer hold their values."""
        return [
            name
            for name, (address, value) in self._values.items()
            if self._device.read(address, value.nbytes) != value.tobytes()
        ]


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
        kernels, self._notes = check_kernel(benchmark, inputs.plain_scope(), signature)
        arguments = argument_parts(benchmark, inputs.scope, signature)

        self._packers: list[_Packer] = []  # which own the tables that the arguments point to
        code = Library(str(benchmark.entry), build) if benchmark.setup or not benchmark.launch else Kernel(build)
        if benchmark.launch:
            call = self._kernel_call(code, arguments, inputs.scope)
        else:
            assert isinstance(code, Library)
            call = self._host_call(code, "kernrig_call", benchmark, signature, arguments)
        self._variables = _Variables(code, signature, inputs)
        self._variables.fill()
        self._restored: list[str] = []  # before each call, though `reset` does not name them
        self._setup_arguments: list[list[Part]] = []
        self.has_setup = False
        if benchmark.setup:
            assert isinstance(code, Library)
            self._set_up(code, inputs)

        # The scope keeps alive what the code reaches only by its address, such as the value of the argument 2 * x.
        parts = list(every_part(chain(*arguments, *self._variables.parts.values(), *self._setup_arguments)))
        addressed = [part.value for part in parts if part.ctype.pointer or isinstance(part.value, TensorMap)]
        inputs.hold_all_but(tensors_in(addressed))

        timed = Timed(call, reset=_resetter(inputs, self._variables), uncapturable=_why_no_graph(benchmark, arguments))
        super().__init__(timed, inputs)
        self.described_call = Call(args=[part.value for part in parts])
        self.method["compiler"] = signature.compiler
        self.device_code = DeviceCode(kernels, build.ptx, build.cubins)

    def _set_up(self, library: Library, inputs: Inputs) -> None:
        """Call `setup`. Every call then begins with what it has written to the tensors."""
        context, benchmark = inputs.context, self._benchmark
        signature = builder.signature_of(setup_source(benchmark, context.names, self._device.capability))
        self._setup_arguments = setup_parts(benchmark, inputs.scope, signature)
        self._setup = self._host_call(library, "kernrig_setup", benchmark.as_setup, signature, self._setup_arguments)
        read = inputs.reads(benchmark.as_setup.args)
        self.has_setup = bool(read)  # so the check allows for copies that it has kept
        # It may have sized its buffers by indices, and other ones could then write beyond those.
        indices = {name for name in read if inputs.infos[name].fill in ("randint", "randperm")}
        inputs.held |= indices if set(inputs.renewable()) - indices else set()
        user_code().state.note_changed(Library)  # nothing frees what it allocates, so the next case gets a new process
        marks = inputs.marks()
        self._call_setup()
        inputs.adopt(inputs.sources_of(inputs.changed_since(marks)))
        if changed := self._variables.changed():
            raise BadValue(f"`setup` changes {changed[0]}, which `globals` fills too. Leave it to one of them")

    def _call_setup(self) -> None:
        self._device.synchronize()  # it may work on any stream
        self._setup()
        self._device.synchronize()

    def set_up_again(self) -> Callable[[], object]:
        if self.has_setup:
            self._call_setup()
        return self.timed.call

    def _kernel_call(self, kernel: Kernel | Library, arguments: list[list[Part]], scope: Scope) -> Callable[[], None]:
        assert self._benchmark.launch is not None
        stream = self._device.stream_handle
        values = self._pack(self._signature, arguments, _Packer(self._device, {"stream": stream}))
        launch = geometry(self._benchmark.launch, scope)
        kernel.configure(launch, self._device.properties)
        return kernel.launcher(launch, values, stream)

    def _host_call(
        self, library: Library, export: str, benchmark: CudaBenchmark, signature: Signature, arguments: list[list[Part]]
    ) -> Callable[[], None]:
        handles = {"stream": self._device.stream_handle}
        if "cublas_handle" in handles_in(arguments):
            handles["cublas_handle"] = library.cublas_handle(self._device.stream_handle)
        values = self._pack(signature, arguments, _Packer(self._device, handles, on_host=True))
        return library.caller(export, str(benchmark.entry), signature.returns, values)

    def _pack(self, signature: Signature, arguments: list[list[Part]], packer: _Packer) -> list[np.ndarray]:
        """Give the bytes of each argument."""
        self._packers.append(packer)
        typed = zip(signature.parameters, arguments, strict=True)
        return [packer.pack(ctype.size_bytes, parts) for ctype, parts in typed]

    def restore(self) -> None:
        self._variables.fill()

    def _drifting_variables(self) -> list[str]:
        return [name for name in self._variables.changed() if name not in (*self._benchmark.reset, *self._restored)]

    def time_again(self, timed: Timed) -> Timed | None:
        """Fill the variables that the calls change before each, since later calls may do other work than the first."""
        if (self._benchmark.measure.batch or 1) > 1 or not (names := self._drifting_variables()):
            return None
        self._restored = names
        return replace(timed, reset=in_sequence(partial(self._variables.fill, names), timed.reset))

    def warnings(self) -> list[CaseWarning]:
        restored = [warning("variable_restored", name=name) for name in self._restored]
        changed = [warning("variable_changed", name=name) for name in self._drifting_variables()]
        return [*self._notes, *restored, *changed]
