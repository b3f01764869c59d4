"""Planning a `triton` benchmark."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from runner.errors import BadValue
from runner.expressions import NeedsData, Scope, calls_in, names_in
from runner.kinds.launch import dimensions
from runner.kinds.triton.spec import TritonBenchmark
from runner.plan.kind import Needs, TensorKind
from runner.protocol import Signature
from runner.tensor_maps import TensorMap, refuse_misfits, replace_maps, triton_misfits


@lru_cache(maxsize=256)
def _names_in(expressions: tuple[str, ...]) -> set[str]:
    return names_in(expressions)


def check_triton_grid(benchmark: TritonBenchmark, scope: Scope) -> None:
    if benchmark.launch is None:
        raise BadValue("a Triton kernel needs launch: {grid: ...}", key=("launch",))
    grid = benchmark.launch.grid
    names = _names_in(tuple(map(str, grid if isinstance(grid, list) else [grid])))
    with suppress(NeedsData):
        constants = {name: scope.evaluate(benchmark.kwargs[name]) for name in names & benchmark.kwargs.keys()}
        known = {**scope.names, **constants}
        if names <= known.keys():  # any other name is one that the autotuner chooses
            dimensions(Scope(known), grid, "grid")


def check_descriptor(made: TensorMap, may_be_tuned: bool = True) -> None:
    refuse_misfits(triton_misfits(made, may_be_tuned))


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
    builder = "runner.kinds.triton.worker:build"

    def needs(self, benchmark: TritonBenchmark, environ: Mapping[str, object]) -> Needs:
        interpreted = environ.get("TRITON_INTERPRET") == "1"  # which runs kernels on the CPU
        return Needs(
            gpu=not interpreted or super().needs(benchmark, environ).gpu, packages=("triton",), prefers_cpu=interpreted
        )

    def examine_call(
        self, benchmark: TritonBenchmark, scope: Scope, signature: Signature | None
    ) -> tuple[None, tuple[()]]:
        check_triton_grid(benchmark, scope)
        _check_descriptors(benchmark, scope)
        return None, ()
