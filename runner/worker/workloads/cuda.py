"""The `cuda` kind: CUDA C++, launched by CuPy with each argument in its parameter's own type."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from runner.errors import BadValue
from runner.plan.kernels import Geometry, check_launch, geometry, kernel_source, scalar_for
from runner.protocol import Parameter
from runner.results.records import Metrics
from runner.worker.devices.base import Timed
from runner.worker.nvrtc import compile_signature, load_kernel
from runner.worker.workloads.base import Context, Workload
from runner.worker.workloads.checks import make_check
from runner.worker.workloads.tensors import Inputs

_SHARED_WITHOUT_ASKING = 48 * 1024


def pack(parameter: Parameter, value: Any) -> np.generic:
    """A NumPy scalar with the bytes of the parameter. CuPy would send a Python number as 64 bits, whatever it is."""
    if parameter.pointer:
        return np.uint64(0 if value is None else value.data_ptr())
    number, dtype = scalar_for(parameter, value), str(parameter.dtype)
    if dtype.startswith(("bfloat", "float8")):  # NumPy lacks these
        narrow = torch.tensor([number], dtype=torch.float64, device="cpu").to(getattr(torch, dtype))
        packed: np.generic = narrow.view(torch.int16 if dtype == "bfloat16" else torch.int8).numpy()[0]
    else:
        packed = np.dtype(dtype).type(number)
    return packed


def _check_places(values: list[Any], parameters: tuple[Parameter, ...], device: str) -> None:
    for index, (value, parameter) in enumerate(zip(values, parameters, strict=True)):
        if parameter.pointer and value is not None and value.device != torch.device(device):
            raise BadValue(f"argument {index + 1} is on {value.device}, where a kernel on {device} cannot reach it")


def _fit(kernel: Any, launch: Geometry, properties: Any) -> None:
    """The limits that only the device and the compiled kernel know."""
    threads = launch.block[0] * launch.block[1] * launch.block[2]
    if threads > kernel.max_threads_per_block:
        raise BadValue(
            f"the block has {threads} threads, but this kernel's {kernel.num_regs} registers a thread or its "
            f"__launch_bounds__ allow {kernel.max_threads_per_block}. Use a smaller launch.block"
        )
    shared_bytes = launch.shared_bytes + kernel.shared_size_bytes
    if shared_bytes > _SHARED_WITHOUT_ASKING:
        if shared_bytes > properties.shared_memory_per_block_optin:
            raise BadValue(
                f"the block needs {shared_bytes:,} bytes of shared memory, but {properties.name} allows "
                f"{properties.shared_memory_per_block_optin:,}. Lower launch.shared"
            )
        # Never lowered, since cases share the kernel.
        kernel.max_dynamic_shared_size_bytes = max(launch.shared_bytes, kernel.max_dynamic_shared_size_bytes)


def _launcher(
    kernel: Any, launch: Geometry, parameters: tuple[Parameter, ...], values: list[Any]
) -> Callable[[], None]:
    grid, block, shared_bytes = launch
    packed = tuple(map(pack, parameters, values))

    # Only addresses are passed, so `values` is held here: an argument such as 2 * x has no other owner.
    def call(_owners: list[Any] = values) -> None:
        kernel(grid, block, packed, shared_mem=shared_bytes)

    return call


def build(context: Context) -> Workload:
    benchmark = context.benchmark
    device: Any = context.device
    source = kernel_source(benchmark, context.names, device.capability)
    signature = compile_signature(source)
    inputs = Inputs(context)
    check_launch(benchmark, inputs.scope, signature)
    launch = geometry(benchmark, inputs.scope)
    values, _ = inputs.arguments()
    _check_places(values, signature.parameters, device.name)
    kernel = load_kernel(source)
    _fit(kernel, launch, device.properties)
    call = _launcher(kernel, launch, signature.parameters, values)

    def resources() -> Metrics:
        return {
            "registers": kernel.num_regs,
            "shared_bytes": kernel.shared_size_bytes + launch.shared_bytes,
            "local_bytes": kernel.local_size_bytes,
        }

    return Workload(
        timed=Timed(call, reset=inputs.restorer(benchmark.reset)),
        check=make_check(inputs, call),
        work=inputs.work(),
        metrics=resources,
    )
