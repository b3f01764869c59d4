"""The search for settings with which a CUDA entry compiles: its template's arguments, include folders and libraries."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.benchmark import Benchmark
from runner.draft.cuda_file import INTEGER, THREADS, USUAL_THREADS, CudaFile, Function, as_python, name_in
from runner.draft.draft import GUESS, ITS_DEFAULT
from runner.draft.launch_site import AS_LAUNCHED
from runner.dtypes import DTYPES
from runner.errors import ConfigError
from runner.launch.fleet import Fleet
from runner.launch.runtime import Runtime
from runner.plan.planner import DEFAULT_CAPABILITY
from runner.plan.sources import own_files, scan
from runner.protocol import KernelSource, Signature
from runner.runs import hosts
from runner.runs.finished import Listener

_LIBRARIES = {"cublas_v2.h": "cublas", "cublasLt.h": "cublasLt", "cusparse.h": "cusparse", "curand.h": "curand",
              "cufft.h": "cufft", "cuda.h": "cuda"}  # fmt: skip
# The usual values of a template's integers, each by a pattern for its name.
_USUAL = {r"^B[MN]$|(block|tile)_?[MN]$|dim$": 64, r"^BK$|(block|tile)_?K$|block_?size": 16, r"tile|^W[MN]$": 32,
          r"iter": 1, r"": 4}  # fmt: skip
# What is tried in turn for a template: the dtype of its types, and one value for all its integers.
_TRIES = (("float32", None), ("float16", None), ("float32", 32), ("float32", 1), ("int32", None))
_ABSENT_HEADER = re.compile(r'(?<=fatal error: )\S+(?=: No such file)|(?<=open source file ")[^"]+')  # g++'s, NVRTC's
_HEADER_FOLDERS = ("", "include", "inc", "Common", "common", "common/inc", "src", "utils")
_LEVELS_SEARCHED = 5


class TemplateArgument(NamedTuple):
    name: str
    sort: str  # dtype, number or text
    value: Any
    comment: str = GUESS

    def in_cpp(self) -> str:
        if self.sort == "dtype":
            return DTYPES[self.value].ctype
        return str(self.value).lower() if self.sort == "number" else str(self.value)


class Built(NamedTuple):
    """An entry that has compiled, with what that took."""

    source: KernelSource
    template: list[TemplateArgument]
    signature: Signature


def _template_arguments(file: CudaFile, entry: Function, dtype: str, integer: int | None) -> Iterator[TemplateArgument]:
    launch, shared_dtype = file.launch_of(entry), None  # one axis serves all the types
    for parameter, launched, given in zip_longest(entry.template, launch.template[: len(entry.template)], entry.given):
        declaration, _, default = map(str.strip, parameter.partition("="))
        name = name_in(declaration) or "unnamed"
        is_type = re.match(r"(typename|class)\s*\w*$", declaration)
        sources = ((launched, AS_LAUNCHED), (as_python(default), ITS_DEFAULT))
        known = [(value, why) for node, why in sources if isinstance(value := launch.site.expression(node), int)]
        if given:
            number = launch.site.expression(as_python(given))
            named = next((str(one) for one in DTYPES.values() if given in (one.ctype, one.ctype.lstrip("_"))), None)
            if named and (not shared_dtype or named == shared_dtype):
                dtype = shared_dtype = named
                yield TemplateArgument(name, "dtype", named, "")
            elif isinstance(number, int):
                yield TemplateArgument(name, "number", number, "")
            else:
                yield TemplateArgument(name, "text", given, "")
        elif is_type and default in ("", "float", "double", "half", "__half"):
            yield TemplateArgument(name, "dtype", dtype)
        elif known and not integer:
            yield TemplateArgument(name, "number", *known[0])
        elif "..." in parameter or (default and not known):
            return  # all that follow have defaults too
        elif re.search(r"\bbool\b", declaration):
            yield TemplateArgument(name, "number", False)
        elif not INTEGER.search(declaration):  # an enum
            yield TemplateArgument(name, "text", f"({declaration.removesuffix(name).strip()})0")
        elif THREADS.search(name) and ("threads" in name.lower() or not re.search(r"Idx\.y", entry.body)):
            yield TemplateArgument(name, "number", integer or USUAL_THREADS)
        else:
            usual = next(value for names, value in _USUAL.items() if re.search(names, name, re.IGNORECASE))
            yield TemplateArgument(name, "number", integer or usual)


def _folder_with(header: str, file: Path) -> Path | None:
    """Find the folder of a header that is not beside the file: the nearest one inside the file's repository."""
    for parent in file.parents[:_LEVELS_SEARCHED]:
        for folder in (parent / name for name in _HEADER_FOLDERS):
            if os.path.isfile(folder / header):
                return folder
        if (parent / ".git").exists():
            break
    return None


def _mended(source: KernelSource, error: str) -> KernelSource:
    """Add what a failed build may have lacked: a header's folder, or else the libraries of the headers."""
    if absent := _ABSENT_HEADER.search(error):
        folder = _folder_with(absent[0], Path(source.files[0]))
        options = (*source.options, f"-I{folder}") if folder else source.options
        return source.model_copy(update={"options": tuple(dict.fromkeys(options))})
    included = {name for path in own_files(source) for name in scan(path).names} if source.host else set()
    return source.model_copy(update={"libraries": tuple(_LIBRARIES[name] for name in _LIBRARIES if name in included)})


def _search(file: CudaFile, entry: Function, source: KernelSource, build: Callable[[KernelSource], Signature]) -> Built:
    errors: dict[KernelSource, str] = {}
    first_error = ""
    for dtype, integer in _TRIES:
        template = list(_template_arguments(file, entry, dtype, integer))
        spelled = ", ".join(argument.in_cpp() for argument in template)
        source = source.model_copy(update={"entry": f"{entry.name}<{spelled}>" if template else entry.name})
        while source not in errors:
            signature = build(source)
            if signature.missing:
                raise ConfigError(f"the types of {entry.name} come from a compiler, but {signature.missing}")
            if not signature.error:
                return Built(source, template, signature)
            errors[source] = signature.error
            source = _mended(source, signature.error)
        first_error = first_error or f"cannot read the signature of {source.entry}: {errors[source]}"
    cure = f"\nIf the template's arguments are at fault, name others: '{file.path.name}:{entry.name}<...>'"
    raise ConfigError(first_error + cure * bool(entry.template))


def build_entry(file: CudaFile, entry: Function, listener: Listener) -> Built:
    """Have a worker compile an entry, as `plan` would."""
    parameters = entry.definition.parameters
    rivals = {other.spelled for other in file.overloads(entry) if len(other.definition.parameters) == len(parameters)}
    with hosts.local_host() as local:
        fleet, benchmark = Fleet(local), Benchmark()
        gpus = fleet.survey(benchmark)[0].gpus
        source = KernelSource(
            files=(str(file.path),),
            entry=entry.name,
            parameters=", ".join(parameters) if len(rivals) > 1 and not entry.template else None,
            arity=len(parameters),
            host=not entry.definition.is_kernel,
            capability=gpus[0].capability if gpus else DEFAULT_CAPABILITY,
        )

        def build(source: KernelSource) -> Signature:
            signatures: list[Signature] = []
            listener.built(0, 1, None)
            fleet.build([source], Runtime.of(benchmark), lambda _, signature: signatures.append(signature))
            return signatures[0]

        try:
            return _search(file, entry, source, build)
        finally:
            listener.idle()
