"""The `cuda` kind: a kernel or a host function in CUDA C++, given each argument in its parameter's own type."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from runner.kinds.cuda.arguments import Part, argument_parts, every_part, handles_in, variable_parts
from runner.kinds.cuda.host_function import HostFunction
from runner.kinds.cuda.kernel import Kernel
from runner.kinds.cuda.launches import check_kernel, geometry
from runner.kinds.cuda.packing import Packer
from runner.kinds.cuda.source import kernel_source
from runner.kinds.cuda.spec import CudaBenchmark
from runner.protocol import Signature
from runner.results.warnings import CaseWarning, warning
from runner.tensor_maps import TensorMap
from runner.worker.building import builder
from runner.worker.devices.base import Timed
from runner.worker.workloads.base import Workload
from runner.worker.workloads.context import Context
from runner.worker.workloads.derived import tensors_in
from runner.worker.workloads.tensors import Inputs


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
    benchmark = inputs.context.benchmark
    restore = inputs.restorer(name for name in benchmark.reset if name in inputs.tensors)
    if not (refilled := [name for name in benchmark.reset if name in benchmark.globals]):
        return restore

    def reset() -> None:
        variables.fill(refilled)
        if restore:
            restore()

    return reset


def build(context: Context[CudaBenchmark]) -> Workload:
    benchmark = context.benchmark
    device: Any = context.device
    built = builder.build(kernel_source(benchmark, context.names, device.capability))
    signature, inputs = built.signature, Inputs(context)
    resources, notes = check_kernel(benchmark, inputs.plain_scope(), signature)
    arguments = argument_parts(benchmark, inputs.scope, signature)
    code = Kernel(built) if benchmark.launch else HostFunction(str(benchmark.entry), built)
    handles = {"stream": device.stream_handle}
    if isinstance(code, HostFunction) and "cublas_handle" in handles_in(arguments):
        handles["cublas_handle"] = code.cublas_handle(device.stream_handle)
    packer = Packer(device, handles, on_host=benchmark.launch is None)
    context.exits.callback(lambda: packer)  # keeps it alive until the case is over
    values = [
        packer.pack(ctype.size_bytes, parts) for ctype, parts in zip(signature.parameters, arguments, strict=True)
    ]
    if isinstance(code, HostFunction):
        call = code.caller(values)
    else:
        assert benchmark.launch is not None
        launch = geometry(benchmark.launch, inputs.scope)
        code.fit(launch, device.properties)
        call = code.launcher(launch, values, device.stream_handle)
    variables = _Variables(code, signature, inputs)
    variables.fill()
    # The scope keeps alive what the code reaches only by its address, such as the value of the argument 2 * x.
    parts = every_part(chain(*arguments, *variables.parts.values()))
    addressed = [part.value for part in parts if part.ctype.pointer or isinstance(part.value, TensorMap)]
    inputs.hold_all_but(tensors_in(addressed))

    def warnings() -> list[CaseWarning]:
        changed = (name for name in variables.changed() if name not in benchmark.reset)
        return [*notes, *(warning("variable_changed", name=name) for name in changed)]

    return Workload(
        timed=Timed(call, reset=_resetter(inputs, variables), uncapturable=_why_no_graph(benchmark, arguments)),
        inputs=inputs,
        restore=variables.fill,
        work=inputs.work(),
        metrics=lambda: dict(resources or {}),
        method={"compiler": signature.compiler},
        warnings=warnings,
    )
