"""Drafts for CUDA kernels and host functions. The names come from the text, and the types from the compiler."""

import math
import os
import re
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.benchmark import Benchmark
from runner.draft.cuda_file import USUAL_THREADS, CudaFile, Function, as_python, name_in, without_casts
from runner.draft.draft import GUESS, Draft, Line, usual_number
from runner.draft.launch_site import AS_LAUNCHED, whole_numbers
from runner.draft.python import Parameter, add_call
from runner.dtypes import DTYPES
from runner.errors import ConfigError
from runner.expressions import names_in
from runner.launch.runtime import Runtime
from runner.occupancy import WARP_THREADS, warps_by_registers
from runner.plan.planner import DEFAULT_CAPABILITY
from runner.plan.sources import own_files, scan
from runner.protocol import CType, KernelSource, Signature
from runner.runs import hosts
from runner.runs.finished import Listener
from runner.tensor_maps import MAP_TYPES

_HANDLES = {"CUstream_st*": "stream", "cublasContext*": "cublas_handle", "cublasLtContext*": "cublas_handle"}
_LIBRARIES = {"cublas_v2.h": "cublas", "cublasLt.h": "cublasLt", "cusparse.h": "cusparse", "curand.h": "curand",
              "cufft.h": "cufft", "cuda.h": "cuda"}  # fmt: skip
_INTEGER = re.compile(r"\b(u?int\w*|unsigned|size_t|long|short|auto)\b")
_THREADS = re.compile(r"block_?(size|dim)|threads", re.IGNORECASE)
_TILE = re.compile(r"tile|block|^B[MN]$", re.IGNORECASE)
# The usual values of a template's integers, each by a pattern for its name.
_TEMPLATE_VALUES = {r"^B[MN]$|(block|tile)_?[MN]$|dim$": 64, r"^BK$|(block|tile)_?K$": 16, r"tile": 32, r"": 4}
_TRIES = (("float32", None), ("float16", None), ("float32", 32), ("float32", 1), ("int32", None))
_LEVELS_SEARCHED = 4  # above the file, for a header
_STRUCT_BYTES = 64
_MAX_THREADS = 1024
_MAX_GRID_HEIGHT = 65535


class _Argument(NamedTuple):
    """A template argument."""

    name: str
    sort: str  # dtype, value or text
    value: Any
    comment: str = GUESS

    def in_cpp(self) -> str:
        if self.sort == "dtype":
            return DTYPES[self.value].ctype
        return str(self.value).lower() if isinstance(self.value, bool) else str(self.value)


def _folder_with(header: str, file: Path) -> Path | None:
    """Find the folder of a header that is not beside the file, as near as possible and inside the file's project."""
    for parent in file.parents[: _LEVELS_SEARCHED + 1]:
        for folder in (
            parent,
            *(parent / name for name in ("include", "inc", "Common", "common", "common/inc", "src", "utils")),
        ):
            if os.path.isfile(folder / header):
                return folder
        if (parent / ".git").exists():
            break
    return None


class _Drafter:
    """Makes the draft of one kernel or host function."""

    def __init__(self, file: CudaFile, function: Function, folder: Path) -> None:
        self._file, self._function = file, function
        self._launch = file.launch_of(function)
        self._threads_used = 1 + max(map("xyz".index, re.findall(r"threadIdx\.([xyz])", function.body)), default=0)
        self._template: list[_Argument] = []
        self._constants: dict[str, str] = {}  # the draft's name for each integer of the template
        self.draft = Draft("cuda", folder)

    def _template_arguments(self, dtype: str, integer: int | None) -> Iterator[_Argument]:
        site = self._launch.site
        for parameter, launched in zip_longest(self._function.template, self._launch.template):
            if parameter is None or "..." in parameter:
                return
            declaration, _, default = map(str.strip, parameter.partition("="))
            name = name_in(declaration) or "unnamed"
            known = [(site.expression(launched), AS_LAUNCHED), (site.expression(as_python(default)), "its default")]
            known = [(value, why) for value, why in known if isinstance(value, int)]
            is_type = re.match(r"(typename|class)\s*\w*$", declaration)
            if is_type and default in ("", "float", "double", "half", "__half"):
                yield _Argument(name, "dtype", dtype)
            elif known and not integer and not is_type:
                yield _Argument(name, "value", *known[0])
            elif default and (is_type or not known):
                return  # all that follow have defaults too
            elif re.search(r"\bbool\b", declaration):
                yield _Argument(name, "value", False)
            elif not _INTEGER.search(declaration):
                yield _Argument(name, "text", f"({declaration.removesuffix(name).strip()})0")
            elif _THREADS.search(name) and self._threads_used == 1 and "blockIdx.y" not in self._function.body:
                yield _Argument(name, "value", integer or USUAL_THREADS)
            else:
                usual = next(value for names, value in _TEMPLATE_VALUES.items() if re.search(names, name, re.I))
                yield _Argument(name, "value", integer or (16 if _THREADS.search(name) else usual))

    def _sources(self, source: KernelSource) -> Iterator[KernelSource]:
        """Yield what to compile: the likeliest template arguments first, and libraries only if they are needed."""
        for dtype, integer in _TRIES:
            self._template = list(self._template_arguments(dtype, integer))
            spelled = ", ".join(argument.in_cpp() for argument in self._template)
            yield source.model_copy(update={"entry": f"{source.entry}<{spelled}>"} if spelled else {})
            if source.host:
                included = {name for path in own_files(source) for name in scan(path).names}
                libraries = tuple(library for header, library in _LIBRARIES.items() if header in included)
                source = source.model_copy(update={"libraries": libraries})
                yield source.model_copy(update={"entry": f"{source.entry}<{spelled}>"} if spelled else {})

    def compile(self, build: Callable[[KernelSource], Signature], capability: int) -> Signature:
        """Find settings with which the entry compiles, and put them into the draft."""
        file, function, draft = self._file, self._function, self.draft
        parameters = function.definition.parameters
        rivals = {
            other.spelled
            for other in file.functions
            if other.name == function.name and len(other.definition.parameters) == len(parameters)
        }
        is_spelled = len(rivals) > 1 and not function.template
        plain = KernelSource(
            files=(str(file.path),),
            entry=function.name,
            parameters=", ".join(parameters) if is_spelled else None,
            arity=len(parameters),
            host=not function.definition.is_kernel,
            capability=capability,
        )
        folders: list[Path] = []
        errors: dict[KernelSource, str] = {}
        for source in self._sources(plain):
            while (
                source := source.model_copy(update={"options": tuple(f"-I{path}" for path in folders)})
            ) not in errors:
                signature = build(source)
                if signature.missing:
                    raise ConfigError(f"the types of {function.name} come from a compiler, but {signature.missing}")
                if not signature.error:
                    draft.keys["source"] = Line(draft.path(file.path))
                    draft.keys["entry"] = Line(function.spelled if is_spelled else function.name)
                    if folders:
                        options = [f"-I{draft.path(path)}" for path in folders]
                        draft.keys["options"] = Line(
                            options, f"{GUESS}: the nearest folder with a header that it needs"
                        )
                    if source.libraries:
                        draft.keys["libraries"] = Line(list(source.libraries), f"{GUESS}: it includes their headers")
                    return signature
                errors[source] = signature.error
                absent = re.search(r"fatal error: (\S+): No such file|open source file \"(.+?)\"", signature.error)
                if absent and (folder := _folder_with(absent[1] or absent[2], file.path)) and folder not in folders:
                    folders.append(folder)
                    errors.clear()
        source, error = next(iter(errors.items()))
        raise ConfigError(f"cannot read the signature of {source.entry}: {error}")

    def _add_template(self) -> None:
        written = []
        for name, sort, value, comment in self._template:
            if sort == "dtype":
                written.append(f"ctype({self.draft.dtype_axis(value)})")
            elif sort == "text":
                written.append(self.draft.add("let", name, repr(value)))
            else:
                self._constants[name] = self.draft.add("axes", name, value, comment)
                written.append(self._constants[name])
        if written:
            self.draft.keys["template"] = Line(written)
        for argument, launched in zip(self._template, self._launch.template, strict=False):
            if argument.name in self._constants:
                self._launch.site.passes(launched, self._constants[argument.name])

    def _tensor(self, name: str, ctype: CType, declaration: str) -> str:
        """Add the tensor for a pointer. It is an input if what it points to is const, and otherwise an output."""
        # The debug information, which describes a struct's fields, has lost their const.
        is_const = any(re.match(r"[^*]*\bconst\b[^*]*\*", text) for text in (ctype.spelling, declaration))
        types = [argument.name for argument in self._template if argument.sort == "dtype"]
        is_templated = bool({*types} & {*re.findall(r"\w+", declaration)})
        element = re.sub(r"\bconst\b|\*", "", ctype.spelling).strip()
        guesses, dtype, tail, fill = [], ctype.dtype, [], None
        if is_templated and dtype == self.draft.values()["dtype"]:
            dtype = "dtype"
        elif element == "void":
            dtype = "float32"
            guesses.append("the dtype")
        elif dtype is None:
            dtype, tail, fill = "uint8", [_STRUCT_BYTES], "zeros"
            guesses.append(f"the bytes of a {element}")
        elif vector := re.fullmatch(r"(?:[a-z]+|__half|__nv_bfloat16)([234])(?:_\d\da)?", element):
            tail = [int(vector[1])]
        if not is_const and self._function.only_reads(name):
            guesses.append("an input, as it is only read")
        elif not is_const:
            fill = "output"
            guesses.append("that it is only written")
        return self.draft.tensor(name, ", and ".join(guesses), tail, dtype=dtype, fill=fill)

    def _fields(self, ctype: CType) -> dict[str, Any]:
        fields, end = {}, 0
        for name, offset, member in ctype.members or ():
            if offset >= end:  # of a union's fields, the first
                declared = re.search(rf"[^;{{}}()]*\b{re.escape(name)}\s*(?=[;\[])", self._file.code)
                fields[name] = self._value(name, member, declared[0] if declared else "")
                end = offset + member.size_bytes
        return fields

    def _value(self, name: str, ctype: CType, declaration: str, launched: Any = None) -> Any:
        """Add what a parameter or a field needs, and return the expression for it."""
        draft = self.draft
        if handle := _HANDLES.get(ctype.spelling):
            return handle
        if (ctype.target or ctype).spelling in MAP_TYPES:
            tensor = draft.tensor(name, "the dtype and the box", shape=[1024, 1024], dtype="float16")
            return f"tensor_map({tensor}, [64, 64])"
        if ctype.target:
            return [self._value(name, ctype.target, declaration)]
        if "*)(" in ctype.spelling:
            return draft.add("let", name, None, "a pointer to a function can only be null")
        if ctype.pointer:
            return self._tensor(name, ctype, declaration)
        if ctype.enumerators:
            first = next(iter(ctype.enumerators))
            return draft.add("let", name, repr(first), f"{GUESS}: one of {', '.join(ctype.enumerators)}")
        if ctype.element:
            return draft.add("let", name, [], f"{GUESS}: this {ctype.spelling} is all zeros")
        if ctype.spelling == "dim3":
            return draft.add("let", name, 1)
        if ctype.dtype is None:
            if ctype.members is None or re.match(r"(std|thrust)::(?!array|pair)", ctype.spelling):
                cure = "Add a function that takes numbers and pointers, and draft that"
                raise ConfigError(f"{name} is a {ctype.spelling}, which cannot be given in YAML. {cure}")
            return self._fields(ctype)
        dtype = DTYPES[ctype.dtype]
        if dtype.family == "int":
            is_size = dtype.size_bytes > 2 and (dtype.min < 0 or (usual_number(name) or 0) >= 0)
            return draft.integer(name) if is_size else draft.add("let", name, 1)
        if dtype.family == "bool":
            return draft.add("let", name, *((launched, AS_LAUNCHED) if isinstance(launched, bool) else (False, GUESS)))
        if isinstance(launched, int | float):
            return draft.add("let", name, launched, AS_LAUNCHED)
        return draft.add("let", name, float(usual_number(name) or 1))

    def _step(self, axis: str, threads: str | int) -> str | int | None:
        """How many elements a block takes along an axis, by what its index is multiplied by. None is a whole row."""
        body = re.sub(r"\((blockIdx\.\w)\)", r" \1", without_casts(self._function.body))
        aliases = re.findall(rf"(\w+)\s*=\s*blockIdx\.{axis}\s*[;,]", body)
        index = "|".join([rf"blockIdx\.{axis}", *(rf"\b{alias}\b" for alias in aliases)])
        pairs = re.findall(rf"(?:{index})\s*\*\s*\(?([\w.]+)|([\w.]+)\s*\*\s*(?:{index})", body)
        factors = ["".join(pair) for pair in pairs]
        for factor in factors:
            if factor.startswith("blockDim"):
                return threads
            value = self._launch.site.expression(as_python(factor) if factor.isdigit() else self._file.constant(factor))
            if factor in self._constants or isinstance(value, int):
                return self._constants.get(factor, value)
        sizes = {size.rstrip("_") for size in self.draft.sizes}
        return None if f"blockIdx.{axis}" in body and {*factors} <= sizes else threads

    def _guess_block(self, most_threads: int, is_bounded: bool) -> list[str | int]:
        values = self.draft.values()
        pattern = _THREADS if self._threads_used == 1 else _TILE
        for name in self._constants.values():
            if pattern.search(name) and WARP_THREADS <= values[name] ** self._threads_used <= most_threads:
                return [name] * self._threads_used
        if self._threads_used == 1:
            return [most_threads if is_bounded else min(USUAL_THREADS, most_threads)]
        return [int(min(USUAL_THREADS, most_threads) ** (1 / self._threads_used))] * self._threads_used

    def _add_launch(self, signature: Signature) -> None:
        draft, limits, launch = self.draft, signature.limits, self.draft.section("launch")
        assert limits is not None
        registers = max((kernel.registers for kernel in signature.kernels), default=0)
        most_threads = min(limits.max_threads or _MAX_THREADS, WARP_THREADS * warps_by_registers(registers))
        grid, block, shared = map(self._launch.site.expression, [*self._launch.configuration, None, None, None][:3])
        threads, blocks = whole_numbers(block, draft.values()), whole_numbers(grid, draft.values())
        if threads and math.prod(threads) <= most_threads:
            sides, block_line = block if isinstance(block, list) else [block], Line(block, AS_LAUNCHED)
        else:
            sides, blocks = self._guess_block(most_threads, bool(limits.max_threads)), None
            block_line = Line(sides[0] if len(sides) == 1 else sides, GUESS)
        follows_sizes = not draft.sizes or names_in(grid) & {*draft.sizes}
        if limits.syncs_grid:
            launch["grid"] = Line("sm_count", f"{GUESS}: all blocks must fit on the GPU at once")
        elif blocks and follows_sizes and max(blocks[1:], default=0) <= _MAX_GRID_HEIGHT:
            launch["grid"] = Line(grid, AS_LAUNCHED)
        else:
            used = re.findall(r"blockIdx\.([xyz])", self._function.body)
            is_alone = (
                not used and "threadIdx" in self._function.body and not limits.cluster and not limits.needs_cluster
            )
            axes = "" if is_alone else "xyz"[: 1 + max(map("xyz".index, used), default=0)]
            steps = [self._step(axis, [*sides, 1, 1][index]) for index, axis in enumerate(axes)]
            launch["grid"] = draft.grid([f"({step})" if " " in str(step) else step for step in steps])
        launch["block"] = block_line
        if limits.uses_dynamic_shared:
            fits = (size := whole_numbers(shared, draft.values())) and size[0] <= 48 * 1024
            launch["shared"] = (
                Line(shared, AS_LAUNCHED) if fits else Line("16KiB", f"{GUESS}: for its extern __shared__")
            )
        if limits.needs_cluster and not limits.cluster:
            launch["cluster"] = Line(2, GUESS)
        if limits.syncs_grid:
            launch["cooperative"] = Line(True)

    def fill(self, signature: Signature) -> Draft:
        draft, site = self.draft, self._launch.site
        self._add_template()
        args = []
        declared = self._function.definition.parameters
        if len(declared) != len(signature.parameters):  # a macro or a pack stands for several
            declared = [""] * len(signature.parameters)
        for index, (ctype, declaration) in enumerate(zip(signature.parameters, declared, strict=True)):
            passed = next(iter(self._launch.arguments[index:]), None)
            args.append(self._value(name_in(declaration) or f"arg{index}", ctype, declaration, site.expression(passed)))
            if args[-1] in draft.sizes:
                site.passes(passed, args[-1])
        draft.keys["args"] = Line(args)
        if "cublas_handle" in args and "libraries" not in draft.keys:
            draft.keys["libraries"] = Line(["cublas"])
        if signature.limits:
            self._add_launch(signature)
        return draft


def _draft_extension(file: CudaFile, function: Function, folder: Path) -> Draft:
    """Draft the benchmark of a function that takes torch's tensors, which is built as an extension."""
    draft = Draft("python", folder)
    draft.keys["call"] = Line(f"{draft.path(file.path)}:{function.name.replace('::', '.')}")
    parameters = []
    for index, declaration in enumerate(function.definition.parameters):
        annotation = _INTEGER.sub("int", declaration).replace("double", "float").replace("string", "str")
        parameters.append(Parameter(name_in(declaration) or f"arg{index}", annotation))
    add_call(draft, parameters)
    return draft


def draft_cuda(file: CudaFile, name: str, folder: Path, listener: Listener) -> Draft:
    """Draft the benchmark of a kernel or a host function, which a worker compiles for its signature."""
    from runner.launch.fleet import Fleet

    function = next(function for function in file.functions if file.target_of(function) == name)
    if not function.definition.is_kernel and re.search(r"\b(torch|at)::Tensor\b", function.spelled):
        return _draft_extension(file, function, folder)
    drafter = _Drafter(file, function, folder)
    with hosts.local_host() as local:
        fleet = Fleet(local)
        gpus = fleet.survey(Benchmark())[0].gpus

        def build(source: KernelSource) -> Signature:
            signatures: list[Signature] = []
            listener.built(0, 1, None)
            fleet.build([source], Runtime.of(Benchmark()), lambda _, signature: signatures.append(signature))
            return signatures[0]

        try:
            return drafter.fill(drafter.compile(build, gpus[0].capability if gpus else DEFAULT_CAPABILITY))
        finally:
            listener.idle()
