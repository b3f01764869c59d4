"""The keys of a `cuda` benchmark, and the source that they give for a case."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from runner.config.benchmark import PLACE_NAMES, Problems, Uses
from runner.config.fields import Expression, Listed, Text, choice, shorthand
from runner.config.settings import Model
from runner.config.validate import MACHINE_NAMES
from runner.dtypes import Dtype
from runner.errors import BadValue, shorten, suggest
from runner.expressions import CONSTANTS, Scope, names_in
from runner.kinds.compiled import CompiledBenchmark, compiler_options, with_headers
from runner.kinds.launch import Launch
from runner.metrics import FAMILIES, METRICS
from runner.plan.definitions import SETUP_ARITY
from runner.plan.sources import split_entry
from runner.protocol import KernelSource, asks_for_rdc

HANDLE_NAMES = ("stream", "cublas_handle")  # for a host function's arguments, unless the user has such a name


class Setup(Model):
    entry: Text = Field(description="Its C++ name. `setup: NAME` is short for `entry: NAME`.")
    args: Annotated[list[Expression], Listed] = Field(
        default=[], description="Its arguments, written like the benchmark's."
    )


class CudaBenchmark(CompiledBenchmark):
    alternatives = {"source": ("code",), "code": ("source",)}
    argument_names = HANDLE_NAMES

    code: Text | None = Field(default=None, description="CUDA C++ as text, in place of `source`.")
    entry: Text | None = Field(
        default=None,
        description="The C++ name of what is timed. With `launch` it is a kernel, and without it a host function.",
    )
    setup: Annotated[Setup | None, shorthand("entry", Setup | str | None)] = Field(
        default=None, description="A host function that is called once before `entry`, outside the timing."
    )
    compiler: Annotated[str, choice("auto", "nvrtc", "nvcc")] = Field(
        default="auto", description="`nvrtc` or `nvcc`. `auto` takes the quicker NVRTC where it can compile the code."
    )
    globals: dict[str, Expression] = Field(
        default={}, description="Maps the name of a `__constant__` or `__device__` variable to its value."
    )
    template: Annotated[list[Expression], Listed] = Field(
        default=[], description="The template arguments of `entry`, as expressions. A dtype becomes its C++ type."
    )
    defines: dict[str, Expression] = Field(
        default={}, description="Maps a macro's name to an expression. `null` defines the name without a value."
    )
    launch: Launch | None = Field(
        default=None, description="How the kernel is launched. Leave it out for a host function."
    )

    @classmethod
    def not_inherited(cls, variant: Mapping[str, Any], changes_kind: bool) -> set[str]:
        """The keys that a variant does not take from its benchmark. Another kind's `setup` is no host function."""
        return super().not_inherited(variant, changes_kind) | ({"setup"} if changes_kind else set())

    @property
    def as_setup(self) -> "CudaBenchmark":
        """The benchmark that would time its `setup`, whose signature and arguments are then found like any other's."""
        assert self.setup is not None
        keys = {"entry": self.setup.entry, "args": self.setup.args, "template": [], "globals": {}}
        return self.model_copy(update={**keys, "setup": None, "launch": None})

    def given_apart(self) -> list[Any]:
        return [*self.globals.values(), *(self.setup.args if self.setup else ())]

    def constant_names(self) -> list[str]:
        of_results = [*self.metrics.values(), *([rule.that, rule.where] for rule in self.require)]
        used: set[str] = set()
        for _, expression, known in [*self.expressions([]), ((), of_results, [*METRICS, *FAMILIES, *self.metrics])]:
            with suppress(BadValue):  # which validation tells of
                used |= names_in(expression) - {*known}
        own = {name for _, name in self.declarations()}
        return sorted(used - own - {*CONSTANTS, *MACHINE_NAMES, *PLACE_NAMES, *HANDLE_NAMES, "variant"})

    def names_in_code(self, names: list[str]) -> list[str]:
        if self.candidate:  # whose build will tell
            return names
        texts = [self.code or "", *self.defines, *(option.removeprefix("-D") for option in self.options)]
        with suppress(BadValue, OSError):  # which validation tells of
            files = with_headers(self, self.source_paths, self.code or "") if names else []
            texts += [path.read_text(errors="replace") for path in files]
        words = set(re.findall(r"\w+", " ".join(texts)))
        return [name for name in names if name in words]

    def _defines_from_constants(self) -> Problems:
        """A problem for each macro whose value would come from a build that needs it."""
        from_source = set(self.names_in_code(self.constant_names())) if self.defines else set()
        for _ in self.let if from_source else ():
            from_source |= {name for name, value in self.let.items() if names_in(value) & from_source}
        for macro, value in self.defines.items():
            for name in sorted(from_source and names_in(value) & from_source):
                cure = f"To hand it to the compiler as text, write \"'{name}'\""
                yield ("defines", macro), f"'{name}' is known only once the source is built with its `defines`. {cure}"

    def expressions(self, scalars: list[str]) -> Uses:
        everything = [*scalars, *self.tensors]
        yield from super().expressions(scalars)
        yield ("template",), self.template, scalars
        yield ("defines",), self.defines, scalars
        yield from ((("globals", name), value, everything) for name, value in self.globals.items())
        yield from ((("launch", name), value, everything) for name, value in self.launch or ())
        for index, value in enumerate(self.setup.args if self.setup else ()):
            yield ("setup", "args", index), value, [*everything, *HANDLE_NAMES]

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
        if self.compiler == "nvrtc" and self.setup:
            yield ("setup",), "NVRTC compiles no host function. Set compiler: nvcc"
        yield from self._defines_from_constants()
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
    name, parameters = split_entry(benchmark.entry or "")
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
        setup=benchmark.setup.entry if benchmark.setup else None,
        capability=capability,
    )


def setup_source(benchmark: CudaBenchmark, names: Mapping[str, Any], capability: int) -> KernelSource:
    """Describe the build that gives the signature of `setup`. No overload is guessed, since the entry's could not."""
    return kernel_source(benchmark.as_setup, names, capability).model_copy(update={"arity": SETUP_ARITY})


def constants_source(benchmark: CudaBenchmark, names: Mapping[str, Any], capability: int) -> KernelSource:
    """Describe the build that gives the constants. It has the case's compiler, macros and flags."""
    compiler = "nvcc" if benchmark.setup else benchmark.compiler
    keys: dict[str, Any] = {"template": [], "globals": {}, "args": [], "setup": None, "compiler": compiler}
    source = kernel_source(benchmark.model_copy(update=keys), names, capability)
    # A worker's benchmark comes without its axes, whose names would pass for constants.
    wanted = tuple(name for name in benchmark.constant_names() if name not in names)
    return source.model_copy(update={"constants": wanted})
