"""The workload of the `triton` kind: a launch of a JIT kernel, which may be autotuned."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from runner import triton_internals
from runner.errors import BadValue, Unfit
from runner.expressions import UNKNOWN, NeedsData, Scope, names_in
from runner.kinds.launch import Dims, dimensions
from runner.kinds.triton.kind import TritonBenchmark, check_descriptor
from runner.plan.planner import DEFAULT_CAPABILITY
from runner.plan.shapes import describe_tensors
from runner.results.records import CompiledKernel, Metrics
from runner.tensor_maps import TensorMap, replace_maps
from runner.worker.compile import triton_compiler_internals
from runner.worker.compile.triton_kernels import device_code_of
from runner.worker.context import Context
from runner.worker.description import Call
from runner.worker.device import Timed
from runner.worker.device_code import DeviceCode
from runner.worker.inputs.bits import native
from runner.worker.inputs.redzones import allocate
from runner.worker.inputs.tensors import Inputs
from runner.worker.workload import Workload

_AS_DESCRIPTOR = re.compile(r"\b(\w+)\.(?:load\(|store\(\s*\[)")  # a pointer has no load, and stores no list
_DTYPE_NAMES = {"float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5", "bool": "int1"}  # where torch's differ


def _grid(expression: Any, scope: Scope) -> Dims | Callable[[Mapping[str, Any]], Dims]:
    """Give the grid, or a function of the kernel's parameters if it uses any, since an autotuner may choose those."""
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


def _descriptor(tensor_map: TensorMap, has_hooks: bool) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    check_descriptor(tensor_map, has_hooks)
    return TensorDescriptor.from_tensor(tensor_map.tensor, list(tensor_map.box), tensor_map.padding)


def _to_triton(value: Any, has_hooks: bool) -> Any:
    """Convert an argument's dtypes and tensor maps to Triton's own."""
    import triton.language as tl

    value = native(value)
    if not isinstance(value, torch.dtype):
        return replace_maps(value, lambda tensor_map: _descriptor(tensor_map, has_hooks))
    name = str(value).removeprefix("torch.")
    return getattr(tl, _DTYPE_NAMES.get(name, name))


def _tensors_used_as_descriptors(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Name the parameters that got a plain tensor, and that the source seems to use as descriptors.

    This is only for a hint after a failure, since a kernel may make descriptors of its pointers.
    """
    given = dict(zip(inspect.signature(function).parameters, args, strict=False)) | dict(kwargs)
    used = _AS_DESCRIPTOR.findall(inspect.getsource(function))
    return [name for name, value in given.items() if name in used and isinstance(value, torch.Tensor)]


class _Launcher:
    """A kernel with its grid and its arguments."""

    def __init__(self, kernel: Any, grid: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._function = triton_internals.python_function(kernel)
        self._launch, self._args, self._kwargs = kernel[grid], args, kwargs
        self.compiled = None  # what the last launch ran

    def launch(self) -> None:
        try:
            self.compiled = self._launch(*self._args, **self._kwargs)
        except Exception as error:
            if triton_internals.is_source_error(error) and (hint := self._descriptor_hint()):
                raise Unfit(f"{triton_internals.why_refused(error)}. Also, {hint}") from error
            raise

    def _descriptor_hint(self) -> str | None:
        names = _tensors_used_as_descriptors(self._function, self._args, self._kwargs)
        if not names:
            return None
        return (
            f"the kernel uses {', '.join(names)} as a descriptor, but got a plain tensor. "
            "Unless it makes one, pass tensor_map(...)"
        )


def _load_kernel(context: Context[TritonBenchmark]) -> Any:
    benchmark = context.benchmark
    check, file = benchmark.check, str(benchmark.call).rpartition(":")[0]
    for_check = [check.reference, check.compare, (check.against or {}).get("call")] if check else []
    places = (str(reference).rpartition(":") for reference in (benchmark.call, *for_check))
    kernel = context.load(str(benchmark.call), [name.partition(".")[0] for path, _, name in places if path == file])
    if not triton_internals.is_kernel(kernel):
        cure = "For a function that launches one, use kind: python"
        raise BadValue(f"{context.benchmark.call} is no @triton.jit kernel. {cure}")
    return kernel


def _arguments(kernel: Any, benchmark: TritonBenchmark, scope: Scope) -> tuple[list[Any], dict[str, Any]]:
    has_hooks = triton_internals.has_pre_hooks(kernel)
    args = [_to_triton(value, has_hooks) for value in scope.evaluate(benchmark.args)]
    return args, {name: _to_triton(value, has_hooks) for name, value in scope.evaluate(benchmark.kwargs).items()}


def precompile(context: Context[TritonBenchmark], capability: int | None) -> list[CompiledKernel]:
    """Compile a case's kernel in each config that it may run with. `capability` is None where there is no GPU.

    Triton specialises a kernel on its arguments' types, values and alignment, which tensors with no memory have too.
    A file that asks torch for the GPU may choose other configs where there is none.
    """
    target = capability or triton_compiler_internals.named_capability() or DEFAULT_CAPABILITY
    if capability is None:  # the file may ask for the target as it is imported
        triton_compiler_internals.compile_only_for(target)
    kernel = _load_kernel(context)
    if triton_internals.is_interpreted(kernel):
        return []
    triton_compiler_internals.compile_only_for(target)
    tensors = {
        name: info if info is UNKNOWN else allocate(replace(info, place="auto"), "meta")
        for name, info in describe_tensors(context.benchmark, context.names).items()
    }
    try:
        args, kwargs = _arguments(kernel, context.benchmark, Scope({**context.names, **tensors}, native))
    except NeedsData:
        raise BadValue("an argument's type is known only once its tensor has been made") from None
    return [
        described.model_copy(update={"config": config})
        for config, compiled in triton_compiler_internals.compile_configs(kernel, args, kwargs)
        for described in device_code_of(compiled).kernels
    ]


class TritonWorkload(Workload):
    """A launch of a @triton.jit kernel."""

    def __init__(self, context: Context[TritonBenchmark]) -> None:
        benchmark = context.benchmark
        assert benchmark.launch is not None
        self._kernel = kernel = _load_kernel(context)

        inputs = Inputs(context)
        # `kwargs` are not among the inputs, since they are launch settings that a reference does not take.
        args, kwargs = _arguments(kernel, benchmark, inputs.scope)
        self._launcher = _Launcher(kernel, _grid(benchmark.launch.grid, inputs.scope), args, kwargs)

        super().__init__(Timed(self._launcher.launch, reset=inputs.restorer(benchmark.reset)), inputs)
        self.described_call = Call(args=args)
        self.autotunes = triton_internals.is_autotuned(kernel)
        if triton_internals.is_interpreted(kernel):
            self.method["interpreter"] = True

    def launched_code(self) -> DeviceCode:
        return device_code_of(self._launcher.compiled)

    def metrics(self) -> Metrics:
        tuned = triton_internals.tuned_settings(self._kernel)
        # Adding 0 turns a bool into a number.
        return {f"tuned.{name}": value + 0 for name, value in tuned.items() if isinstance(value, int | float)}
