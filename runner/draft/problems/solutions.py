"""A problem's solution as a variant, with its files."""

import ast
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, get_args

from runner.config.fields import EXTENSION_SUFFIXES
from runner.errors import ConfigError, shorten, suggest
from runner.importers.problems.documents import Document
from runner.importers.problems.folder import file_in
from runner.importers.problems.schema import CompiledLanguage, CompileOptions, Solution

Files = dict[str, str | Path]  # by the path in the output: its text, or the file to copy

_FOR_CUDA = "kernrig_needs_cuda.cu"
_CUTLASS_VARIABLE, _CUTLASS_HOME = "CUTLASS_DIR", "/usr/local/cutlass"  # as SOL-ExecBench has them
_INCLUDES_CUTLASS = re.compile(rb'#\s*include\s*[<"](cutlass|cute)/')
_LIBRARIES = {"cublas": ["cublas", "cublasLt"], "cudnn": ["cudnn"]}


class Variant(NamedTuple):
    keys: dict[str, Any]
    files: Files
    answer: str  # the function of problem.py that gives the right answer in the form that this one returns


def _sources(document: Document, solution: Solution, root: Path) -> Files:
    """Gather a solution's files. One without content lies beside the JSON."""
    files: Files = {}
    spellings: dict[str, str] = {}  # of each file and folder, by its lower case. A folder's ends in a slash
    for index, source in enumerate(solution.sources):
        key = ("sources", index, "path")
        for part in (source.path, *(f"{folder}/" for folder in PurePosixPath(source.path).parents)):
            other = spellings.setdefault(part.lower().rstrip("/"), part)
            if other != part or part in files:
                raise document.error(key, f"{shorten(part)} would take the place of {shorten(other)}")
        try:
            content = source.content or file_in(root, document.path.parent / source.path) or source.content
        except ConfigError as error:
            raise document.error(key, str(error)) from None
        if content is None:
            raise document.error(key, f"there is no `content`, and no file {document.path.parent / source.path}")
        files[source.path] = content
    return files


def _bytes_of(content: str | Path) -> bytes:
    try:
        return content.read_bytes() if isinstance(content, Path) else content.encode()
    except OSError as error:
        raise ConfigError(f"cannot read {content}: {error.strerror}") from None


def _answer_for(code: bytes, entry: str) -> str:
    """Tell from a function's `return` whether it gives its outputs by name, or a single one in a sequence."""
    try:
        body = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # it will fail alone, as any candidate does
        return "answer"
    function = next((node for node in reversed(body) if isinstance(node, ast.FunctionDef) and node.name == entry), None)
    returned = function.body[-1].value if function and isinstance(function.body[-1], ast.Return) else None
    for statement in reversed(function.body if function else ()):  # a variable stands for what it was last given
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if isinstance(returned, ast.Name) and returned.id == name:
                    returned = value
    if isinstance(returned, ast.Dict | ast.DictComp) or (
        isinstance(returned, ast.Call) and ast.unparse(returned.func) == "dict"
    ):
        return "answer_by_name"
    return "answer_in_list" if isinstance(returned, ast.Tuple | ast.List) and len(returned.elts) == 1 else "answer"


def _options(document: Document, solution: Solution, files: Files, units: list[str], notes: list[str]) -> list[str]:
    """Put a solution's flags for the compilers and the linker into one list."""
    spec, key = solution.spec, ("spec", "compile_options")
    given = spec.compile_options or CompileOptions(cuda_cflags=[], ld_flags=[] if spec.language else ["-lcuda"])
    options = list(given.cflags)
    if any(unit.endswith(".cu") for unit in units):
        options = [flag for flag in given.cflags if flag.startswith(("-I", "-D", "-U"))]
        lost = [flag for flag in given.cflags if flag not in (*options, "-O3")]
        if lost and not all(unit.endswith(".cu") for unit in units):
            problem = f"left out {' '.join(lost)}, since C++ beside CUDA is built with torch's flags and -O3"
            notes.append(document.explain((*key, "cflags"), problem))
        options += given.cuda_cflags
    for index, flag in enumerate(given.ld_flags):
        if not re.fullmatch(r"-l\w+|-L.+", flag):
            raise document.unsupported((*key, "ld_flags", index), f"the linker's flag {shorten(flag)}")
    options += given.ld_flags
    needed = [name for dependency in spec.dependencies or () for name in _LIBRARIES.get(dependency.lower(), ())]
    options += [f"-l{name}" for name in needed if f"-l{name}" not in options]
    if any(_INCLUDES_CUTLASS.search(_bytes_of(content)) for content in files.values()):
        home = Path(os.environ.get(_CUTLASS_VARIABLE) or _CUTLASS_HOME).absolute()
        options += [f"-I{home}/include", f"-I{home}/tools/util/include"]
        if not os.path.isdir(home):
            notes.append(f"{solution.name} needs CUTLASS in {home}. To name another folder, set {_CUTLASS_VARIABLE}")
    return options


def read_variant(document: Document, solution: Solution, root: Path, folder: str, notes: list[str]) -> Variant:
    """Make a variant of a solution, whose files will lie in `folder`."""
    spec = solution.spec
    files = _sources(document, solution, root)
    written, _, function = spec.entry_point.partition("::")
    entry, key = str(PurePosixPath(written)), ("spec", "entry_point")
    if not function.isidentifier():
        raise document.error(key, f"expected FILE::FUNCTION, not {shorten(spec.entry_point)}")
    if entry not in files:
        raise document.error(key, f"{shorten(written)} is not among the sources. {suggest(entry, files)}")
    languages = {*spec.languages, *filter(None, [spec.language])}
    compiled = languages & set(get_args(CompiledLanguage))
    if not languages or (compiled and compiled != languages):
        raise document.error(("spec", "languages"), "name at least one language, and do not mix C++ with Python")
    if entry.endswith(".py") == bool(compiled):
        raise document.error(key, f"{shorten(entry)} is no file of the language {min(languages)}")

    keys: dict[str, Any] = {"call": f"{folder}/{entry}:{function}"}
    answer = "answer"
    if compiled:
        # FlashInfer Trace has `language`, and SOL-ExecBench has `languages`.
        if (binding := spec.binding or ("tvm-ffi" if spec.language else "torch")) != "torch":
            what = f"the binding {shorten(binding)}{'' if spec.binding else ', which is the default,'}"
            raise document.unsupported(("spec", "binding"), what, "It takes 'torch'")
        units = [path for path in files if path.endswith((*EXTENSION_SUFFIXES, ".c"))]
        units = [path for path in units if spec.language or "/" not in path or path == entry]
        callable_units = [path for path in (entry, *units) if path in units and not path.endswith(".c")]
        if not callable_units:
            raise document.error(("sources",), f"no source ends in one of {', '.join(EXTENSION_SUFFIXES)}")
        if compiled != {"cpp"} and not any(path.endswith(".cu") for path in units):
            files[_FOR_CUDA] = "// With a CUDA file beside them, the others get CUDA's headers and libraries.\n"
            units.append(_FOR_CUDA)
        keys["call"] = f"{folder}/{callable_units[0]}:{function}"
        keys["source"] = [f"{folder}/{path}" for path in units if path != callable_units[0]]
        keys["options"] = _options(document, solution, files, units, notes)
        if any("/" in path for path in files):
            keys["options"] = [*keys["options"], "-I."]
    elif not spec.destination_passing_style:
        answer = _answer_for(_bytes_of(files[entry]), function)
    if any("/" in path for path in files) or any(flag.startswith(("-I", "-L")) for flag in keys.get("options", ())):
        keys["folder"] = folder  # where its imports and its flags' folders begin
    files = {f"{folder}/{path}": content for path, content in files.items()}
    return Variant({name: value for name, value in keys.items() if value}, files, answer)
