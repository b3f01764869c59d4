"""What has to be compiled for a case of a `cuda` benchmark."""

import re
from collections.abc import Mapping
from typing import Any

from runner.dtypes import Dtype
from runner.errors import BadValue, shorten
from runner.expressions import Scope
from runner.kinds.compiled import compiler_options
from runner.kinds.cuda.spec import CudaBenchmark
from runner.protocol import KernelSource


def _split_off_macros(options: tuple[str, ...]) -> tuple[tuple[str, ...], list[tuple[str, str]]]:
    """-DNAME=VALUE is treated as `defines` is, unless a -U makes the order matter."""
    found = {option: re.fullmatch(r"-D\s*(\w+)(?:=(.*))?", option) for option in options}
    if any(option.startswith("-U") for option in options):
        return options, []
    macros = {match[1]: "1" if match[2] is None else match[2] for match in found.values() if match}
    return tuple(option for option in options if not found[option]), list(macros.items())


def _spell(scope: Scope, expression: Any, key: tuple[str | int, ...]) -> str:
    """A template argument or a macro's value, in C++."""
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
    return str(int(value) if isinstance(value, float) and value.is_integer() and key[0] == "template" else value)


def split_entry(benchmark: CudaBenchmark) -> tuple[str, str | None]:
    """The entry's name, and its parameters if it is written as `name(float*, int)`."""
    written = re.fullmatch(r"([^(<]*(?:<.*?>)?)\s*\((.*)\)", (benchmark.entry or "").strip(), re.DOTALL)
    return (written[1].strip(), written[2]) if written else (benchmark.entry or "", None)


def kernel_source(benchmark: CudaBenchmark, names: Mapping[str, Any], capability: int) -> KernelSource:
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
