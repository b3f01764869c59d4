"""The `triton` kind: a JIT kernel, which may be autotuned."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from runner.errors import BadValue
from runner.expressions import Scope, names_in
from runner.kinds.launch import Dims, dimensions
from runner.kinds.triton.kind import check_descriptor
from runner.kinds.triton.spec import TritonBenchmark
from runner.results.records import Metrics
from runner.tensor_maps import TensorMap, replace_maps
from runner.worker.devices.base import Timed
from runner.worker.workloads.base import Workload
from runner.worker.workloads.bits import native
from runner.worker.workloads.context import Context
from runner.worker.workloads.tensors import Inputs


def _layers(kernel: Any) -> list[Any]:
    """The autotuner and heuristics round a kernel, then the kernel."""
    return [kernel, *_layers(kernel.fn)] if hasattr(kernel, "fn") else []


def _grid(expression: Any, scope: Scope) -> Dims | Callable[[Mapping[str, Any]], Dims]:
    """Names that the benchmark lacks are the kernel's own parameters, which an autotuner may choose."""
    open_names = sorted(names_in(expression) - scope.names.keys())
    if not open_names:
        return dimensions(scope, expression, "grid")
    known: dict[tuple[Any, ...], Dims] = {}  # or the expression would be evaluated in every timed call

    def grid(parameters: Mapping[str, Any]) -> Dims:
        key = tuple(map(parameters.get, open_names))
        if key not in known:
            known[key] = dimensions(Scope({**parameters, **scope.names}), expression, "grid")
        return known[key]

    return grid


def _descriptor(made: TensorMap) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    check_descriptor(made)
    return TensorDescriptor.from_tensor(made.tensor, list(made.box), made.padding)


def _in_triton(value: Any) -> Any:
    import triton.language as tl

    if not isinstance(value := native(value), torch.dtype):
        return replace_maps(value, _descriptor)
    name = str(value).removeprefix("torch.")
    return getattr(tl, {"float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5", "bool": "int1"}.get(name, name))


def _resources(compiled: Any, tuner: Any) -> Metrics:
    metrics = {
        "registers": getattr(compiled, "n_regs", None),
        "shared_bytes": getattr(getattr(compiled, "metadata", None), "shared", None),
    }
    if chosen := getattr(tuner, "best_config", None):
        metrics |= {f"tuned.{name}": value for name, value in chosen.all_kwargs().items()}
    return {name: value + 0 for name, value in metrics.items() if isinstance(value, int | float)}  # + 0: no bools


def build(context: Context[TritonBenchmark]) -> Workload:
    from triton.runtime import KernelInterface

    benchmark = context.benchmark
    assert benchmark.call is not None and benchmark.launch is not None
    kernel = context.load(benchmark.call)
    if not isinstance(kernel, KernelInterface):
        raise BadValue(f"{benchmark.call} is no @triton.jit kernel. For a function that launches one, use kind: python")
    layers = _layers(kernel)
    tuner = next((layer for layer in layers if hasattr(layer, "configs")), None)
    interpreted = type(layers[-1]).__name__ == "InterpretedFunction"

    inputs = Inputs(context)
    values = [_in_triton(value) for value in inputs.scope.evaluate(benchmark.args)]
    # Not among the inputs, since they are launch settings that a reference does not take.
    keywords = {name: _in_triton(value) for name, value in inputs.scope.evaluate(benchmark.kwargs).items()}
    launch = kernel[_grid(benchmark.launch.grid, inputs.scope)]
    compiled = None

    def call() -> None:
        nonlocal compiled
        compiled = launch(*values, **keywords)

    return Workload(
        timed=Timed(call, reset=inputs.restorer(benchmark.reset)),
        inputs=inputs,
        tunes=tuner is not None,
        work=inputs.work(),
        metrics=lambda: _resources(compiled, tuner),
        method={"interpreter": True} if interpreted else {},
    )
