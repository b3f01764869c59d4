"""The `triton` kind: a JIT kernel, which may be autotuned."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from runner.errors import BadValue
from runner.expressions import Scope, names_in
from runner.plan.kernels import Dims, dimensions
from runner.results.records import Metrics
from runner.worker.devices.base import Timed
from runner.worker.workloads.base import Context, Workload
from runner.worker.workloads.checks import make_check
from runner.worker.workloads.loading import load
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


def _in_triton(value: Any) -> Any:
    import triton.language as tl

    if not isinstance(value, torch.dtype):
        return value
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


def build(context: Context) -> Workload:
    from triton.runtime import KernelInterface

    benchmark = context.benchmark
    assert benchmark.call is not None and benchmark.launch is not None
    kernel = load(benchmark.call, benchmark.folder)
    if not isinstance(kernel, KernelInterface):
        raise BadValue(f"{benchmark.call} is no @triton.jit kernel. For a function that launches one, use kind: python")
    layers = _layers(kernel)
    tuner = next((layer for layer in layers if hasattr(layer, "configs")), None)
    interpreted = type(layers[-1]).__name__ == "InterpretedFunction"

    inputs = Inputs(context)
    values, keywords = inputs.arguments()
    values = [_in_triton(value) for value in values]
    keywords = {name: _in_triton(value) for name, value in keywords.items()}
    launch = kernel[_grid(benchmark.launch.grid, inputs.scope)]
    compiled = None

    def call() -> None:
        nonlocal compiled
        compiled = launch(*values, **keywords)

    check = make_check(inputs, call)

    def tune_then_check() -> str | None:
        # Tuning runs the kernel many times over, which would spoil the answer of one that works in place.
        assert check is not None
        call()
        for name, tensor in inputs.tensors.items():
            tensor.data.copy_(inputs.fresh(name))
        return check()

    return Workload(
        timed=Timed(call, reset=inputs.restorer(benchmark.reset)),
        check=tune_then_check if check and tuner else check,
        work=inputs.work(),
        metrics=lambda: _resources(compiled, tuner),
        method={"interpreter": True} if interpreted else {},
    )
