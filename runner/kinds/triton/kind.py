"""The keys of a `triton` benchmark, and what can be checked of its launch before it runs."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from pydantic import Field

from runner.config.benchmark import Problems, TensorBenchmark, Uses
from runner.config.fields import Expression, Function
from runner.errors import BadValue
from runner.expressions import NeedsData, Scope, calls_in, names_in
from runner.kinds.launch import Launch, dimensions
from runner.plan.kind import Needs, TensorKind
from runner.protocol import Signature
from runner.tensor_maps import TensorMap, refuse_violations, replace_maps, triton_violations


class TritonBenchmark(TensorBenchmark):
    call: Function | None = Field(
        default=None, description="The kernel to time: `file.py:name` or `package.module:name`. It is required."
    )
    kwargs: dict[str, Expression] = Field(
        default={}, description="The kernel's constants and options such as `num_warps`, as expressions."
    )
    launch: Launch | None = Field(default=None, description="The kernel's grid. It is required.")

    def expressions(self, scalars: list[str]) -> Uses:
        everything = [*scalars, *self.tensors]
        yield from super().expressions(scalars)
        yield from ((("kwargs", name), value, everything) for name, value in self.kwargs.items())
        # A grid also sees constants that only the autotuner knows.
        yield from ((("launch", name), value, [*everything, *names_in(value)]) for name, value in self.launch or ())

    def losses(self) -> Problems:
        if self.launch and self.launch.shared:
            yield ("launch", "shared"), "`shared` has no effect, since Triton works out its own shared memory"
        for key in ("args", "kwargs"):
            for call in calls_in(getattr(self, key), "tensor_map"):
                keywords = {keyword.arg for keyword in call.keywords}
                if len(call.args) > 2 or keywords & {"swizzle", "l2_promotion"}:
                    yield (key,), "a tensor map's swizzle and l2_promotion have no effect, since Triton chooses them"

    def problems(self) -> Problems:
        yield from self.lacks_one_of("call")
        yield from self.lacks_one_of("launch")
        if self.launch and self.launch.block is not None:
            yield ("launch",), "Triton has no `block`; use kwargs.num_warps"
        if self.launch and (self.launch.cluster is not None or self.launch.cooperative):
            instead = "use kwargs.num_ctas or launch_cooperative_grid"
            yield ("launch",), f"Triton has no `cluster` or `cooperative`; {instead}"
        yield from super().problems()


@lru_cache(maxsize=256)
def _names_in(expressions: tuple[str, ...]) -> set[str]:
    return names_in(expressions)


def check_triton_grid(benchmark: TritonBenchmark, scope: Scope) -> None:
    """Raise BadValue for a grid that CUDA does not allow, if it is known before the run."""
    if benchmark.launch is None:
        raise BadValue("a Triton kernel needs launch: {grid: ...}", key=("launch",))
    grid = benchmark.launch.grid
    names = _names_in(tuple(map(str, grid if isinstance(grid, list) else [grid])))
    with suppress(NeedsData):
        constants = {name: scope.evaluate(benchmark.kwargs[name]) for name in names & benchmark.kwargs.keys()}
        known = {**scope.names, **constants}
        if names <= known.keys():  # any other name is one that the autotuner chooses
            dimensions(Scope(known), grid, "grid")


def check_descriptor(tensor_map: TensorMap, may_be_tuned: bool = True) -> None:
    """Raise if Triton can make no descriptor of this tensor map. `may_be_tuned` says that a hook may set its box."""
    refuse_violations(triton_violations(tensor_map, may_be_tuned))


def _check_descriptors(benchmark: TritonBenchmark, scope: Scope) -> None:
    for key, expressions in (("args", enumerate(benchmark.args)), ("kwargs", benchmark.kwargs.items())):
        for place, expression in expressions:
            if not calls_in(expression, "tensor_map"):
                continue
            try:
                with suppress(NeedsData):
                    replace_maps(scope.evaluate(expression), check_descriptor)
            except BadValue as error:
                raise type(error)(str(error), (key, place)) from None


class TritonKind(TensorKind[TritonBenchmark]):
    spec = TritonBenchmark
    builder = "runner.kinds.triton.worker:TritonWorkload"
    precompiler = "runner.kinds.triton.worker:precompile"

    def needs(self, benchmark: TritonBenchmark, environ: Mapping[str, object]) -> Needs:
        interpreted = environ.get("TRITON_INTERPRET") == "1"  # which runs kernels on the CPU
        needs_gpu = not interpreted or super().needs(benchmark, environ).gpu
        return Needs(gpu=needs_gpu, packages=("triton",), prefers_cpu=interpreted)

    def examine_call(
        self, benchmark: TritonBenchmark, scope: Scope, signature: Signature | None
    ) -> tuple[tuple[()], tuple[()]]:
        check_triton_grid(benchmark, scope)
        _check_descriptors(benchmark, scope)
        return (), ()
