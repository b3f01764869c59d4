"""The `triton` kind: a JIT kernel, which may be autotuned."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from runner.errors import BadValue, Unfit
from runner.expressions import Scope, names_in
from runner.kinds.launch import Dims, dimensions
from runner.kinds.triton.kind import TritonBenchmark, check_descriptor
from runner.results.records import Metrics
from runner.tensor_maps import TensorMap, replace_maps
from runner.worker.case import why_unfit
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.inputs.bits import native
from runner.worker.inputs.tensors import Inputs
from runner.worker.workload import Workload

_AS_DESCRIPTOR = re.compile(r"\b(\w+)\.(?:load\(|store\(\s*\[)")  # a pointer has no load, and stores no list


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


def _descriptor(made: TensorMap, has_hooks: bool) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    check_descriptor(made, has_hooks)
    return TensorDescriptor.from_tensor(made.tensor, list(made.box), made.padding)


def _in_triton(value: Any, has_hooks: bool) -> Any:
    import triton.language as tl

    if not isinstance(value := native(value), torch.dtype):
        return replace_maps(value, lambda made: _descriptor(made, has_hooks))
    name = str(value).removeprefix("torch.")
    return getattr(tl, {"float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5", "bool": "int1"}.get(name, name))


def _plain_descriptors(function: Any, values: Sequence[Any], keywords: Mapping[str, Any]) -> list[str]:
    """Only a hint after a failure, since a kernel may make descriptors of its pointers."""
    given = dict(zip(inspect.signature(function).parameters, values, strict=False)) | dict(keywords)
    used = _AS_DESCRIPTOR.findall(inspect.getsource(function))
    return [name for name, value in given.items() if name in used and isinstance(value, torch.Tensor)]


def _resources(compiled: Any, tuner: Any) -> Metrics:
    metrics = {
        "registers": getattr(compiled, "n_regs", None),
        "shared_bytes": getattr(getattr(compiled, "metadata", None), "shared", None),
    }
    if chosen := getattr(tuner, "best_config", None):
        metrics |= {f"tuned.{name}": value for name, value in chosen.all_kwargs().items()}
    return {name: value + 0 for name, value in metrics.items() if isinstance(value, int | float)}  # + 0: no bools


class _Launcher:
    """A kernel with its grid and its arguments."""

    def __init__(self, kernel: Any, grid: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._function = _layers(kernel)[-1].fn
        self._launch, self._args, self._kwargs = kernel[grid], args, kwargs
        self.compiled = None  # what the last launch ran

    def launch(self) -> None:
        try:
            self.compiled = self._launch(*self._args, **self._kwargs)
        except Exception as error:
            self._hint_at_descriptors(error)
            raise

    def _hint_at_descriptors(self, error: Exception) -> None:
        """Raise Unfit in place of a compiler's error, if a plain tensor was given for a descriptor."""
        from triton import CompilationError, InterpreterError

        if not isinstance(error, CompilationError | InterpreterError):
            return
        if names := _plain_descriptors(self._function, self._args, self._kwargs):
            hint = f"the kernel uses {', '.join(names)} as a descriptor, but got a plain tensor"
            raise Unfit(f"{why_unfit(error)}. Also, {hint}. Unless it makes one, pass tensor_map(...)") from error


class TritonWorkload(Workload):
    """A launch of a @triton.jit kernel."""

    def __init__(self, context: Context[TritonBenchmark]) -> None:
        from triton.runtime import KernelInterface

        benchmark = context.benchmark
        assert benchmark.call is not None and benchmark.launch is not None
        kernel = context.load(benchmark.call)
        if not isinstance(kernel, KernelInterface):
            cure = "For a function that launches one, use kind: python"
            raise BadValue(f"{benchmark.call} is no @triton.jit kernel. {cure}")
        layers = _layers(kernel)
        self._tuner = next((layer for layer in layers if hasattr(layer, "configs")), None)
        self.autotunes = self._tuner is not None
        has_hooks = self._tuner is not None and all(config.pre_hook for config in self._tuner.configs)

        inputs = Inputs(context)
        args = [_in_triton(value, has_hooks) for value in inputs.scope.evaluate(benchmark.args)]
        # Not among the inputs, since they are launch settings that a reference does not take.
        kwargs = {name: _in_triton(value, has_hooks) for name, value in inputs.scope.evaluate(benchmark.kwargs).items()}
        self._launcher = _Launcher(kernel, _grid(benchmark.launch.grid, inputs.scope), args, kwargs)

        super().__init__(Timed(self._launcher.launch, reset=inputs.restorer(benchmark.reset)), inputs)
        if type(layers[-1]).__name__ == "InterpretedFunction":
            self.method["interpreter"] = True

    def metrics(self) -> Metrics:
        return _resources(self._launcher.compiled, self._tuner)
