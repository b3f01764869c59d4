"""The keys of a `cuda` benchmark."""

from typing import Annotated

from pydantic import Field

from runner.config.benchmark import Problems, Uses
from runner.config.fields import Expression, Listed, Text, choice
from runner.errors import suggest
from runner.kinds.compiled import CompiledBenchmark
from runner.kinds.launch import Launch
from runner.protocol import asks_for_rdc

HANDLE_NAMES = ("stream", "cublas_handle")  # for a host function's arguments, unless the user has such a name


class CudaBenchmark(CompiledBenchmark):
    alternatives = {"source": ("code",), "code": ("source",)}
    argument_names = HANDLE_NAMES

    code: Text | None = Field(default=None, description="CUDA C++ as text, in place of `source`.")
    entry: Text | None = Field(
        default=None,
        description="The C++ name of what is timed. With `launch` it is a kernel, and without it a host function.",
    )
    compiler: Annotated[str, choice("auto", "nvrtc", "nvcc")] = Field(
        default="auto",
        description="`nvrtc` or `nvcc`. `auto` takes NVRTC where it can compile the code, because it is quicker.",
    )
    globals: dict[str, Expression] = Field(
        default={}, description="Maps the name of a `__constant__` or `__device__` variable to its value."
    )
    template: Annotated[list[Expression], Listed] = Field(
        default=[],
        description="The template arguments of `entry`. Each is an expression, and a dtype becomes its C++ type.",
    )
    defines: dict[str, Expression] = Field(
        default={}, description="Maps a macro's name to an expression. `null` defines the name without a value."
    )
    launch: Launch | None = Field(
        default=None, description="How the kernel is launched. Leave it out for a host function."
    )

    def expressions(self, scalars: list[str]) -> Uses:
        everything = [*scalars, *self.tensors]
        yield from super().expressions(scalars)
        yield ("template",), self.template, scalars
        yield ("defines",), self.defines, scalars
        yield from ((("globals", name), value, everything) for name, value in self.globals.items())
        yield from ((("launch", name), value, everything) for name, value in self.launch or ())

    def why_no_reset(self, name: str) -> str | None:
        if not self.globals:
            return super().why_no_reset(name)
        known = [*self.tensors, *self.globals]
        return None if name in known else f"'{name}' is not a tensor or under `globals`. {suggest(name, known)}"

    def problems(self) -> Problems:
        yield from self.lacks_one_of("source", "code")
        yield from self.lacks_one_of("entry")
        if self.launch and self.launch.block is None:
            yield ("launch",), "`block` is required"
        if self.compiler == "nvrtc" and self.launch is None:
            yield ("compiler",), "NVRTC compiles no host function. Add `launch` for a kernel, or set compiler: nvcc"
        if self.compiler == "nvrtc" and self.libraries:
            yield ("libraries",), "NVRTC links no libraries. Set compiler: nvcc"
        if self.compiler == "nvrtc" and asks_for_rdc(self.options):
            yield ("options",), "NVRTC links no relocatable code. Set compiler: nvcc"
        for name in self.globals:
            if not all(part.isidentifier() for part in name.split("::")):
                yield ("globals", name), f"'{name}' is not the name of a variable"
        yield from super().problems()
