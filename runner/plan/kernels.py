"""What a case compiles, and whether its arguments and launch fit the kernel. CuPy checks none of this."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.schema import Benchmark
from runner.dtypes import DTYPES, Dtype, parse_dtype
from runner.errors import BadValue, shorten
from runner.expressions import NeedsData, Scope, names_in, whole_number
from runner.protocol import KernelSource, Parameter, Signature

Dims = tuple[int, int, int]

MAX_THREADS = 1024
_MAX_DIMS = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64)}
_LARGEST = {
    "float16": 65504.0,
    "bfloat16": 3.3895313892515355e38,
    "float32": 3.4028234663852886e38,
    "float8_e4m3fn": 448.0,
    "float8_e5m2": 57344.0,
}
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
_INCLUDE_OPTION = re.compile(r"(?:-I\s*|--include-path[= ])(.+)")


class Geometry(NamedTuple):
    grid: Dims
    block: Dims
    shared_bytes: int


@lru_cache(maxsize=64)
def _read_version(path: str, _changed_ns: int, _size: int) -> str:
    return Path(path).read_text(encoding="utf-8-sig", errors="replace")


def _code(benchmark: Benchmark) -> str:
    if benchmark.source is None:
        return benchmark.code or ""
    try:
        status = Path(benchmark.source).stat()
        return _read_version(benchmark.source, status.st_mtime_ns, status.st_size)
    except OSError as error:
        raise BadValue(f"cannot read {benchmark.source}: {error.strerror}", key=("source",)) from None


def _home(benchmark: Benchmark) -> str | None:
    return benchmark.source.rpartition("/")[0] if benchmark.source else benchmark.folder


def _options(benchmark: Benchmark) -> list[str]:
    """The user's flags. Include folders are relative to the YAML, like every other path in it."""
    return [
        f"-I{Path(benchmark.folder or '', match[1])}" if (match := _INCLUDE_OPTION.fullmatch(option)) else option
        for option in benchmark.options
    ]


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


def kernel_source(benchmark: Benchmark, names: Mapping[str, Any], capability: int) -> KernelSource:
    scope = Scope(names)
    template = [_spell(scope, item, ("template", index)) for index, item in enumerate(benchmark.template)]
    defines = [
        f"-D{name}" if value is None else f"-D{name}={_spell(scope, value, ('defines', name))}"
        for name, value in benchmark.defines.items()
    ]
    return KernelSource(
        code=_code(benchmark),
        path=benchmark.source,
        include_dir=_home(benchmark),
        entry=f"{benchmark.entry}<{', '.join(template)}>" if template else benchmark.entry or "",
        options=(*_options(benchmark), *defines),
        capability=capability,
    )


@lru_cache(maxsize=256)
def _names_in(expressions: tuple[str, ...]) -> set[str]:
    return names_in(expressions)


def source_files(benchmark: Benchmark) -> list[Path]:
    """The .cu file, and the headers beside it or under an -I folder that it includes, however indirectly."""
    home = Path(_home(benchmark) or "")
    folders = [home, *(Path(option[2:]) for option in _options(benchmark) if option.startswith("-I"))]
    files = [Path(benchmark.source)] if benchmark.source else []
    unread = [(home, _code(benchmark))]
    while unread:
        beside, code = unread.pop()
        for name in _INCLUDE.findall(code):
            found = next((path.resolve() for folder in (beside, *folders) if (path := folder / name).is_file()), None)
            if found is not None and found not in files:
                files.append(found)
                unread.append((found.parent, found.read_text(errors="replace")))
    return files


def dimensions(scope: Scope, expression: Any, name: str) -> Dims:
    """A grid or a block. Zero is refused, since CuPy would launch one block and Triton none."""
    try:
        sizes = scope.evaluate(expression)
        sizes = sizes if isinstance(sizes, list | tuple) else [sizes]
        if not 1 <= len(sizes) <= 3:
            raise BadValue(f"a {name} has one to three dimensions, not {len(sizes)}")
        written = expression if isinstance(expression, list) else [expression] * len(sizes)
        dims = [1, 1, 1]
        for axis, (size, text) in enumerate(zip(sizes, written, strict=True)):
            dims[axis] = whole_number(size, text, 1)
            if dims[axis] > (limit := _MAX_DIMS[name][axis]):
                raise BadValue(f"{name}.{'xyz'[axis]} is {dims[axis]:,}, but CUDA allows {limit:,} at most")
        if name == "block" and math.prod(dims) > MAX_THREADS:
            raise BadValue(f"the block has {math.prod(dims):,} threads, but CUDA allows {MAX_THREADS:,} at most")
    except BadValue as error:
        raise BadValue(str(error), key=("launch", name)) from None
    return dims[0], dims[1], dims[2]


def geometry(benchmark: Benchmark, scope: Scope) -> Geometry:
    launch = benchmark.launch
    if launch is None or launch.block is None:
        raise BadValue("a CUDA kernel needs launch: {grid: ..., block: ...}", key=("launch",))
    block, grid = dimensions(scope, launch.block, "block"), dimensions(scope, launch.grid, "grid")
    try:
        return Geometry(grid, block, scope.whole(launch.shared))
    except BadValue as error:
        raise BadValue(str(error), key=("launch", "shared")) from None


def _check_pointer(parameter: Parameter, value: Any) -> None:
    if value is None:
        return
    if not hasattr(value, "shape"):
        raise BadValue(f"needs a tensor or null, not {shorten(value)}")
    dtype = parse_dtype(value.dtype)
    is_pair = dtype.family == "complex" and parameter.ctype.removeprefix("const ") == f"{dtype.ctype}*"
    if parameter.dtype is not None and dtype != parameter.dtype and not is_pair:
        raise BadValue(
            f"needs a {parameter.dtype} tensor, not {dtype}. Change the dtype, make the kernel a template, or "
            f"write .view({parameter.dtype}) to pass the same bytes"
        )


def scalar_for(parameter: Parameter, value: Any) -> bool | int | float:
    """`value` as the parameter holds it. Whatever the conversion would change, beyond rounding, is refused."""
    if parameter.dtype is None:
        raise BadValue("cannot be given in YAML: only numbers and pointers can. Pass its fields one by one")
    if hasattr(value, "shape"):
        if tuple(value.shape):
            raise BadValue("needs a number, not a tensor")
        value = value.item()
    if not isinstance(value, int | float):
        raise BadValue(f"needs a number, not {shorten(value)}")
    dtype = DTYPES[parameter.dtype]
    if dtype.family == "float":
        if _LARGEST.get(dtype, 1.7976931348623157e308) < abs(value) != math.inf:
            raise BadValue(f"cannot hold {shorten(value)}")
        return float(value)
    if isinstance(value, float) and not value.is_integer():
        raise BadValue(f"needs a whole number, not {value}. Round it with //, ceil() or floor()")
    bits = 1 if dtype.family == "bool" else 8 * dtype.size_bytes
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype.startswith("int") else (0, 2**bits - 1)
    if not low <= value <= high:
        raise BadValue(f"holds {low:,} to {high:,}, so {shorten(value)} would overflow")
    return bool(value) if dtype.family == "bool" else int(value)


def _declaration(benchmark: Benchmark, signature: Signature) -> str:
    return f"{benchmark.entry}({', '.join(parameter.ctype for parameter in signature.parameters)})"


def _check_arguments(benchmark: Benchmark, scope: Scope, signature: Signature) -> None:
    given, wanted = len(benchmark.args), len(signature.parameters)
    if given != wanted:
        raise BadValue(f"args has {given}, but {_declaration(benchmark, signature)} takes {wanted}", key=("args",))
    for index, (expression, parameter) in enumerate(zip(benchmark.args, signature.parameters, strict=True)):
        try:
            value = scope.evaluate(expression)
        except BadValue as error:
            raise BadValue(str(error), key=("args", index)) from None
        except NeedsData:
            continue
        try:
            (_check_pointer if parameter.pointer else scalar_for)(parameter, value)
        except BadValue as error:
            place = f"{shorten(expression)} is parameter {index + 1} of {_declaration(benchmark, signature)}"
            raise BadValue(f"{place}, and {parameter.ctype} {error}", key=("args", index)) from None
        except NeedsData:
            continue


def _check_triton_grid(benchmark: Benchmark, scope: Scope) -> None:
    if benchmark.launch is None:
        raise BadValue("a Triton kernel needs launch: {grid: ...}", key=("launch",))
    grid = benchmark.launch.grid
    names = _names_in(tuple(map(str, grid if isinstance(grid, list) else [grid])))
    constants = {name: scope.evaluate(benchmark.kwargs[name]) for name in names & benchmark.kwargs.keys()}
    known = {**scope.names, **constants}
    if names <= known.keys():  # any other name is one that the autotuner chooses
        dimensions(Scope(known), grid, "grid")


def check_launch(benchmark: Benchmark, scope: Scope, signature: Signature | None) -> None:
    """Raise BadValue for a launch that cannot be right. What needs the tensors' values is left to the worker."""
    if signature is not None:
        if signature.error is not None:
            raise BadValue(signature.error, key=("source" if benchmark.source else "code",))
        _check_arguments(benchmark, scope, signature)
    with suppress(NeedsData):
        if benchmark.kind == "triton":
            _check_triton_grid(benchmark, scope)
        else:
            geometry(benchmark, scope)
