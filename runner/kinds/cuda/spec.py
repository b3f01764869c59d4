"""The keys of a `cuda` benchmark, and the source that they give for a case."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from runner.config.benchmark import Problems, Uses
from runner.config.fields import Expression, Listed, Text, choice
from runner.dtypes import Dtype
from runner.errors import BadValue, shorten, suggest
from runner.expressions import Scope
from runner.kinds.compiled import CompiledBenchmark, compiler_options
from runner.kinds.launch import Launch
from runner.protocol import KernelSource, asks_for_rdc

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


def _split_off_macros(options: tuple[str, ...]) -> tuple[tuple[str, ...], list[tuple[str, str]]]:
    """Take each -DNAME=VALUE out of the options, to be treated as `defines` is, unless a -U makes the order matter."""
    if any(option.startswith("-U") for option in options):
        return options, []
    others, macros = [], {}
    for option in options:
        if match := re.fullmatch(r"-D\s*(\w+)(?:=(.*))?", option):
            macros[match[1]] = "1" if match[2] is None else match[2]
        else:
            others.append(option)
    return tuple(others), list(macros.items())


def _spell(scope: Scope, expression: Any, key: tuple[str | int, ...]) -> str:
    """Spell a template argument or a macro's value in C++."""
    try:
        value = scope.evaluate(expression)
    except BadValue as error:
        raise BadValue(str(error), key=key) from None
    if isinstance(value, Dtype):
        return value.ctype
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, int | float | str):
        raise BadValue(f"{shorten(expression)} gives {shorten(value)}, not a number, a type or text", key=key)
    if key[0] == "template" and isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def split_entry(benchmark: CudaBenchmark) -> tuple[str, str | None]:
    """Split `entry` into its name and, if it is written as `name(float*, int)`, its parameters."""
    written = re.fullmatch(r"([^(<]*(?:<.*?>)?)\s*\((.*)\)", (benchmark.entry or "").strip(), re.DOTALL)
    return (written[1].strip(), written[2]) if written else (benchmark.entry or "", None)


def kernel_source(benchmark: CudaBenchmark, names: Mapping[str, Any], capability: int) -> KernelSource:
    """Describe what is compiled for a case, on a GPU of this compute capability."""
    scope = Scope(names)
    template = [_spell(scope, item, ("template", index)) for index, item in enumerate(benchmark.template)]
    defines = [
        (name, "1" if value is None else _spell(scope, value, ("defines", name)))
        for name, value in benchmark.defines.items()
    ]
    options, from_options = _split_off_macros(compiler_options(benchmark))
    for twice in dict(from_options).keys() & dict(defines).keys():
        raise BadValue(f"{twice} is set both under `defines` and by -D in `options`", key=("defines", twice))
    name, parameters = split_entry(benchmark)
    return KernelSource(
        files=benchmark.source_paths,
        code=benchmark.code or "",
        folder=benchmark.folder if benchmark.options or not benchmark.source else None,  # so files share builds
        entry=f"{name}<{', '.join(template)}>" if template else name,
        parameters=parameters,
        arity=len(benchmark.args),
        host=benchmark.launch is None,
        compiler=benchmark.compiler,
        options=options,
        defines=(*from_options, *defines),
        libraries=tuple(benchmark.libraries),
        variables=tuple(benchmark.globals),
        capability=capability,
    )
