"""Drafts for the functions and modules of a Python file. The file is read and never run, since it may be a script."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runner.draft.draft import GUESS, Draft, Line, Offer, usual_number
from runner.errors import ConfigError

_MAKERS = {"init": "get_init_inputs", "inputs": "get_inputs"}  # KernelBench's
_MODELS = {"Model", "ModelNew"}
# The decorators of other languages' kernels, which a plain call with tensors does not run.
_NOT_CALLED = re.compile(
    r"warp\.(kernel|func)|numba\.cuda\.jit|cupyx\.jit\.rawkernel|cuda\.tile\.(kernel|function)|"
    r"cutlass\.cute\.(kernel|jit)|tilelang\.(\w+\.)*(prim_func|jit)"
)
_GIVEN_BY_KERNRIG = ("device", "rank", "seed")
SIZE = re.compile(
    r"[mn]|(n|num|d)_\w+|(\w+_)?(size|len|length|dim|features|channels|count|width|height|rows|cols|window|steps)"
)
_SEQUENCES = {"list", "List", "tuple", "Tuple", "Sequence", "vector", "Size", "IntArrayRef"}
_SIZES = re.compile(r"(shape|sizes?|dims|axes|strides?|padding)$")
_FLAG = re.compile(r"(is|has|use)_\w+|causal|training|inplace|keepdim")
INDICES = re.compile(r"(^|_)(ids?|idx|index|indices|labels?|targets?|tokens|positions?|lens|offsets|locks?)(_|$)", re.I)
# The integers that do not go with a size of hundreds, each by a pattern for its name.
_SMALL = {
    r"kernel(_size)?": 3,
    r"stride|groups|dilation|padding": 1,
    r"\w*(heads?|layers?|experts|depth)|top_?k": 4,
}
_WIDTH = 256


class Parameter(NamedTuple):
    name: str
    annotation: str = ""
    default: ast.expr | None = None
    is_keyword_only: bool = False


def parameters_of(function: ast.FunctionDef) -> list[Parameter]:
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    return [
        Parameter(one.arg, ast.unparse(one.annotation) if one.annotation else "", default, one in given.kwonlyargs)
        for one, default in zip([*positional, *given.kwonlyargs], defaults, strict=True)
    ]


def last_name(node: ast.AST) -> str:
    """The last part of a dotted name, or of the name that is called."""
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements that an import may run."""
    for statement in body:
        yield statement
        if isinstance(statement, ast.If | ast.Try) and "__name__" not in ast.dump(
            getattr(statement, "test", ast.Pass())
        ):
            yield from _statements([*statement.orelse, *statement.body])


class PythonFile:
    """A Python file, with the functions and classes at its top level."""

    def __init__(self, path: Path) -> None:
        self.path = path
        source = path.read_bytes()
        try:
            self.tree = ast.parse(source, path)
        except (SyntaxError, ValueError, RecursionError) as error:
            cure = ". Save it as UTF-8" if b"\0" in source else ""
            raise ConfigError(f"{path.name} is not valid Python: {error}{cure}") from None
        self.statements = list(_statements(self.tree.body))
        self.functions = {node.name: node for node in self.statements if isinstance(node, ast.FunctionDef)}
        self.classes = {node.name: node for node in self.statements if isinstance(node, ast.ClassDef)}
        for statement in self.statements:
            match statement:  # f = triton.jit(f) is a decorator too
                case ast.Assign([ast.Name(name)], ast.Call(decorator, [ast.Name(inner)])) if name == inner:
                    if name in self.functions:
                        self.functions[name].decorator_list.append(decorator)

    def lineage(self, name: str) -> list[ast.ClassDef]:
        """A class, and those of its bases that the file defines."""
        names = [name]
        for known in names:  # which grows
            names += [base for base in map(last_name, self.classes[known].bases) if base in self.classes.keys() - names]
        return [self.classes[known] for known in names]

    def method(self, owner: str, name: str) -> list[Parameter] | None:
        """The parameters of a method without `self`, or None if the file does not define it."""
        methods = (node for base in self.lineage(owner) for node in base.body if isinstance(node, ast.FunctionDef))
        return next((parameters_of(method)[1:] for method in methods if method.name == name), None)

    def is_module(self, name: str) -> bool:
        bases = [ast.unparse(base) for known in self.lineage(name) for base in known.bases]
        if any(base.endswith("Function") for base in bases):  # autograd's, which has a forward too
            return False
        return bool(bases) and (self.method(name, "forward") is not None or any("nn." in base for base in bases))

    def is_triton(self, name: str) -> bool:
        decorators = self.functions[name].decorator_list if name in self.functions else []
        spellings = r"(\w+\.)*(triton|gluon)\.jit\b" + (r"|jit\b" if "triton" in self.imports() else "")
        return any(re.match(spellings, ast.unparse(decorator)) for decorator in decorators)

    def _full_name(self, node: ast.expr) -> str:
        """A dotted name, or the one that is called, with its first part as the file has imported it."""
        first, dot, rest = ast.unparse(node).partition("(")[0].partition(".")
        for statement in self.statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for alias in statement.names:
                    if (alias.asname or alias.name) == first:
                        return ".".join(filter(None, [getattr(statement, "module", None), alias.name, rest]))
        return first + dot + rest

    def other_language(self, name: str) -> str | None:
        """The decorator that makes a function a kernel which cannot simply be called."""
        return next(filter(_NOT_CALLED.fullmatch, map(self._full_name, self.functions[name].decorator_list)), None)

    def imports(self) -> set[str]:
        modules = [node.module or "" for node in self.statements if isinstance(node, ast.ImportFrom)]
        modules += [alias.name for node in self.statements if isinstance(node, ast.Import) for alias in node.names]
        return {module.partition(".")[0] for module in modules}

    def offers(self) -> list[Offer]:
        offers = [
            Offer(name, "module", [parameter.name for parameter in self.method(name, "forward") or ()])
            for name in filter(self.is_module, self.classes)
        ]
        for name, function in self.functions.items():
            names = [parameter.name for parameter in parameters_of(function)]
            if not self.is_triton(name):
                what = "kernel that needs a `setup`" if self.other_language(name) else "function"
                offers += [] if name in _MAKERS.values() else [Offer(name, what, names)]
            elif not any(isinstance(node, ast.Return) and node.value for node in ast.walk(function)):  # as helpers do
                offers.append(Offer(name, "Triton kernel", names))
        return offers


def _sort_of(parameter: Parameter, unnamed: str) -> str:
    """Tell a parameter's sort by its annotation, or else by its name. `unnamed` is for one of which neither tells."""
    name, words = parameter.name.lower(), re.findall(r"\w+", parameter.annotation)
    is_sequence = bool(_SEQUENCES & {*words})
    if {"Tensor", "ndarray", "NDArray"} & {*words}:
        return "tensors" if is_sequence else "tensor"
    if name in ("dtype", "device"):
        return name
    if (is_sequence and not {"bool", "str"} & {*words}) or (name.endswith("shape") and not words):
        holds_numbers = {"int", "float", "Size", "IntArrayRef"} & {*words} or _SIZES.search(name)
        return "numbers" if holds_numbers or unnamed == "int" else "tensors"
    if annotated := next((word for word in words if word in ("int", "float", "bool", "str")), None):
        return str(annotated)
    if (usual := usual_number(name)) is not None:
        return type(usual).__name__
    if _FLAG.fullmatch(name):
        return "bool"
    return "int" if SIZE.fullmatch(name) or name == "axis" or _small(name) else unnamed


def _small(name: str) -> int | None:
    return next((value for names, value in _SMALL.items() if re.fullmatch(names, name)), None)


def _scalar(draft: Draft, name: str, sort: str) -> str:
    """Add a parameter that is no tensor, and return the expression for it."""
    usual = usual_number(name)
    match sort:
        case "dtype":
            return draft.dtype_axis()
        case "device":
            return "device_type"
        case "numbers":
            return draft.add("let", name, [0] if name in ("dims", "axes") else [_small(name.lower()) or _WIDTH] * 2)
        case "int" if usual is None:
            return draft.add("axes", name, _small(name.lower()) or _WIDTH)
        case "int" | "float":
            return draft.add("let", name, 1.0 if usual is None else usual)
    return draft.add("let", name, False if sort == "bool" else "''")


def add_call(draft: Draft, parameters: list[Parameter], shape: list[str | int] | None = None) -> None:
    """Add the arguments that have no default. Tensors are square, which suits most code, unless `shape` is given."""
    required = [parameter for parameter in parameters if parameter.default is None]
    values: dict[str, object] = {}
    for parameter in required:
        name, sort = parameter.name, _sort_of(parameter, "tensor")
        if sort == "int" and name in ("dim", "axis"):
            values[name] = draft.add("let", name, -1)
        elif not sort.startswith("tensor"):
            values[name] = _scalar(draft, name, sort)
    for parameter in required:
        if parameter.name not in values:
            shape = shape or [draft.add("axes", "size" if "n" in values else "n", _WIDTH)] * 2
            dtype = "int64" if INDICES.search(parameter.name) else None
            tensor = draft.tensor(parameter.name, "read", ["dtype"], shape=list(shape), dtype=dtype)
            values[parameter.name] = [tensor] if _sort_of(parameter, "tensor") == "tensors" else tensor
    if args := [values[parameter.name] for parameter in required if not parameter.is_keyword_only]:
        draft.keys["args"] = Line(args)
    if kwargs := {parameter.name: values[parameter.name] for parameter in required if parameter.is_keyword_only}:
        draft.keys["kwargs"] = Line(kwargs)


def _fits(file: PythonFile, key: str, name: str, parameters: list[Parameter]) -> bool:
    """Whether the file's own function for `init` or `inputs` serves this name.

    KernelBench's are for `Model` and `ModelNew`. In a file without those, they serve all that needs no more arguments.
    """
    if not (maker := file.functions.get(_MAKERS[key])):
        return False
    if models := _MODELS & file.classes.keys():
        return name in models
    match maker.body[-1]:
        case ast.Return(ast.List(items) | ast.Tuple(items)) if ast.Starred not in map(type, items):
            return sum(parameter.default is None for parameter in parameters) <= len(items)
    return True


def _take_up(draft: Draft, file: PythonFile, key: str) -> None:
    """Name the file's own function for `init` or `inputs`. What that asks for becomes axes."""
    maker = file.functions[_MAKERS[key]]
    draft.keys[key] = Line(f"{draft.path(file.path)}:{maker.name}")
    for parameter in parameters_of(maker):
        is_known = parameter.name in (*_GIVEN_BY_KERNRIG, *draft.section("axes"), *draft.section("let"))
        if parameter.default is None and not is_known:
            _scalar(draft, parameter.name, _sort_of(parameter, "int"))


def _add_constructor(draft: Draft, file: PythonFile, name: str) -> list[str | int] | None:
    """Add a module's `init`, and return the shape that its input probably has."""
    required = [parameter for parameter in file.method(name, "__init__") or () if parameter.default is None]
    init = {parameter.name: _scalar(draft, parameter.name, _sort_of(parameter, "int")) for parameter in required}
    if init:
        draft.keys["init"] = Line(init)
    widths = [axis for axis, line in draft.section("axes").items() if line.value == _WIDTH]
    if not widths or _fits(file, "inputs", name, file.method(name, "forward") or [Parameter("x")]):
        return None
    convolution = re.search(r"(?:Conv(?:Transpose)?|Norm)([123])d\b", ast.unparse(file.classes[name]))
    return [draft.add("axes", "batch", 32), widths[0], *[16] * (int(convolution[1]) if convolution else 0)]


def draft_python(file: PythonFile, name: str, folder: Path) -> Draft:
    """Draft the benchmark of a function or a module."""
    draft, shape = Draft("python", folder), None
    reference = Line(f"{draft.path(file.path)}:{name}")
    if name in file.classes:
        draft.keys["module"] = reference
        if _fits(file, "init", name, file.method(name, "__init__") or []):
            _take_up(draft, file, "init")
        else:
            shape = _add_constructor(draft, file, name)
        forward = file.method(name, "forward")
        parameters = [Parameter("x")] if forward is None else forward
    elif decorator := file.other_language(name):
        raise ConfigError(
            f"{name} has @{decorator}, so a plain call cannot time it. Write a `setup` that launches it, "
            "as docs/languages.md shows"
        )
    else:
        draft.keys["call"] = reference
        parameters = parameters_of(file.functions[name])
    if _fits(file, "inputs", name, parameters):
        _take_up(draft, file, "inputs")
    else:
        add_call(draft, parameters, shape)
        library = next((library for library in ("torch", "cupy", "numpy") if library in file.imports()), "torch")
        if library != "torch":
            draft.keys["arrays"] = Line(library, f"{GUESS}: the file imports it, and not torch")
    return draft
