"""Drafts for CUDA kernels and host functions. The names come from the text, and the types from the compiler."""

import re
from pathlib import Path
from typing import Any

from runner.draft.cuda_build import Built, build_entry
from runner.draft.cuda_file import INTEGER, THREADS, USUAL_THREADS, CudaFile, Function, name_in
from runner.draft.cuda_launch import add_launch
from runner.draft.draft import GUESS, Draft, Line, usual_number
from runner.draft.launch_site import AS_LAUNCHED
from runner.draft.python import Parameter, add_call
from runner.dtypes import DTYPES
from runner.errors import ConfigError
from runner.protocol import CType
from runner.runs.finished import Listener
from runner.tensor_maps import MAP_TYPES
from runner.units import counted

_HANDLES = {"CUstream_st*": "stream", "cublasContext*": "cublas_handle", "cublasLtContext*": "cublas_handle"}
_POINTS_TO_CONST = re.compile(r"[^*]*\bconst\b[^*]*\*")
_VECTOR = re.compile(r"(?:[a-z]+|__half|__nv_bfloat16)([234])(?:_\d\da)?")
_STRUCT_BYTES = 64


class _Drafter:
    """Makes the draft of a kernel or a host function that has compiled."""

    def __init__(self, file: CudaFile, entry: Function, built: Built, folder: Path) -> None:
        self._file, self._entry, self._built = file, entry, built
        self._launch = file.launch_of(entry)
        self._draft = Draft("cuda", folder)

    def _add_template(self) -> None:
        draft, written = self._draft, []
        for index, (name, sort, value, comment) in enumerate(self._built.template):
            if sort == "dtype":
                written.append(f"ctype({draft.dtype_axis(value, comment)})")
            elif sort == "text":
                written.append(draft.add("let", name, repr(value), comment))
            else:
                written.append(draft.add("axes", name, value, comment))
                self._launch.site.passes(next(iter(self._launch.template[index:]), None), written[-1])
        if written:
            draft.keys["template"] = Line(written)

    def _tensor(self, name: str, ctype: CType, declaration: str) -> str:
        """Add the tensor for a pointer: an input if it points to const, and otherwise an output."""
        types = {argument.name for argument in self._built.template if argument.sort == "dtype"}
        element = re.sub(r"\bconst\b|\*", "", ctype.spelling).strip()
        guesses, dtype, tail, fill = [], ctype.dtype, [], None
        if types & {*re.findall(r"\w+", declaration)} and dtype == self._draft.values()["dtype"]:
            dtype = "dtype"
        elif element == "void":
            dtype = "float32"
            guesses.append("dtype")
        elif dtype is None:
            dtype, tail, fill = "uint8", [_STRUCT_BYTES], "zeros"
            guesses.append(f"the bytes of each {element}")
        elif vector := _VECTOR.fullmatch(element):
            tail = [int(vector[1])]
        # The debug information, which describes a struct's fields, has lost their const.
        is_const = _POINTS_TO_CONST.match(ctype.spelling) or _POINTS_TO_CONST.match(declaration)
        use = "read" if is_const else self._entry.use_of(name)
        if not is_const:
            guesses.append(f"only {use}" if use in ("read", "written") else use)
        return self._draft.tensor(name, use, guesses, tail, dtype=dtype, fill=fill)

    def _fields(self, ctype: CType) -> dict[str, Any]:
        fields, end = {}, 0
        for name, offset, member in ctype.members or ():
            if offset >= end:  # of a union's fields, the first
                declared = re.search(rf"(?<=[;{{])[^;{{}}()]*\b{re.escape(name)}\s*(?=[;\[])", self._file.code)
                fields[name] = self._value(name, member, declared[0] if declared else "")
                end = offset + member.size_bytes
        return fields

    def _number(self, name: str, ctype: CType, launched: Any) -> str:
        draft, dtype = self._draft, DTYPES[str(ctype.dtype)]
        if dtype.family == "int" and dtype.size_bytes > 2 and (usual_number(name) or 0) >= dtype.min:
            if THREADS.search(name):
                return draft.add("axes", name, USUAL_THREADS if THREADS.fullmatch(name) else 16)
            if self._entry.is_one_block:
                return draft.integer(name, launched if type(launched) is int and launched > 0 else USUAL_THREADS)
            return draft.integer(name)
        if type(launched) is {"bool": bool, "float": float}.get(dtype.family):
            return draft.add("let", name, launched, AS_LAUNCHED)
        return draft.add("let", name, {"bool": False, "int": 1}.get(dtype.family, float(usual_number(name) or 1)))

    def _value(self, name: str, ctype: CType, declaration: str, launched: Any = None) -> Any:
        """Add what a parameter or a field needs, and return the expression for it."""
        draft = self._draft
        if handle := _HANDLES.get(ctype.spelling):
            return handle
        if (ctype.target or ctype).spelling in MAP_TYPES:
            tensor = draft.tensor(name, "read", ["dtype", "box"], shape=[1024, 1024], dtype="float16")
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
        if ctype.dtype:
            return self._number(name, ctype, launched)
        if ctype.members is None or re.match(r"(std|thrust)::(?!array|pair)", ctype.spelling):
            cure = "Add a function that takes numbers and pointers, and draft that"
            raise ConfigError(f"{name} is a {ctype.spelling}, which cannot be given in YAML. {cure}")
        return self._fields(ctype)

    def _arguments(self) -> list[Any]:
        site, types, args = self._launch.site, self._built.signature.parameters, []
        declared = self._entry.definition.parameters
        if len(declared) != len(types):  # a macro stands for several
            declared = [""] * len(types)
        for index, (ctype, declaration) in enumerate(zip(types, declared, strict=True)):
            passed = next(iter(self._launch.arguments[index:]), None)
            args.append(self._value(name_in(declaration) or f"arg{index}", ctype, declaration, site.expression(passed)))
            if args[-1] in self._draft.sizes:
                site.passes(passed, args[-1])
        return args

    def fill(self) -> Draft:
        draft, (source, _, signature) = self._draft, self._built
        draft.keys["source"] = Line(draft.path(self._file.path))
        draft.keys["entry"] = Line(self._entry.name if source.parameters is None else self._entry.spelled)
        if source.options:
            options = [f"-I{draft.path(Path(option.removeprefix('-I')))}" for option in source.options]
            draft.keys["options"] = Line(options, f"{GUESS}: the nearest folder with a header that it needs")
        initialisers = {*self._file.initialisers()} - {self._entry.name}
        if len(initialisers) == 1 and (source.host or signature.unfilled):
            draft.keys["setup"] = Line(initialisers.pop(), f"{GUESS}: it has to run first")
        self._add_template()
        draft.keys["args"] = Line(args := self._arguments())
        if source.libraries:
            draft.keys["libraries"] = Line(list(source.libraries), f"{GUESS}: it includes their headers")
        elif "cublas_handle" in args:
            draft.keys["libraries"] = Line(["cublas"])
        if signature.limits:
            add_launch(draft, self._entry, self._launch, signature)
        return draft


def _draft_extension(file: CudaFile, entry: Function, folder: Path) -> Draft:
    """Draft the benchmark of a function that takes torch's tensors, which is built as an extension."""
    draft = Draft("python", folder)
    draft.keys["call"] = Line(f"{draft.path(file.path)}:{entry.name.replace('::', '.')}")
    parameters = []
    for index, declaration in enumerate(entry.definition.parameters):
        annotation = INTEGER.sub("int", declaration).replace("double", "float").replace("string", "str")
        parameters.append(Parameter(name_in(declaration) or f"arg{index}", annotation))
    add_call(draft, parameters)
    return draft


def draft_cuda(file: CudaFile, name: str, template: list[str], folder: Path, listener: Listener) -> Draft:
    """Draft the benchmark of a kernel or a host function, whose first template arguments may be given."""
    entry = file.function(name)._replace(given=template)
    if len(template) > len(entry.template):
        raise ConfigError(f"{name} has {counted(len(entry.template), 'template parameter')}, not {len(template)}")
    if not entry.definition.is_kernel and re.search(r"\b(torch|at)::Tensor\b", entry.spelled):
        return _draft_extension(file, entry, folder)
    return _Drafter(file, entry, build_entry(file, entry, listener), folder).fill()
