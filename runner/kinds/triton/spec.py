"""The keys of a `triton` benchmark."""

from pydantic import Field

from runner.config.benchmark import Problems, Uses
from runner.config.fields import Expression, Function
from runner.config.tensors import TensorBenchmark
from runner.expressions import calls_in, names_in
from runner.kinds.launch import Launch


class TritonBenchmark(TensorBenchmark):
    call: Function | None = Field(
        default=None, description="The kernel to time: `file.py:name` or `package.module:name`. It is required."
    )
    kwargs: dict[str, Expression] = Field(
        default={},
        description="The kernel's keyword arguments, such as its constants and `num_warps`. Each is an expression.",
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
                if len(call.args) > 2 or {each.arg for each in call.keywords} & {"swizzle", "l2_promotion"}:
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
