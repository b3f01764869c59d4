"""The keys of a `python` benchmark, and what can be checked of them before it runs."""

import ast
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from runner.config.axes import AxisKey
from runner.config.benchmark import Problems, Uses
from runner.config.check import Check, covers
from runner.config.fields import (
    EXTENSION_SUFFIXES,
    AutoFlag,
    AxisValues,
    Expression,
    Flag,
    Function,
    PathTo,
    choice,
    pick,
    shorthand,
)
from runner.config.settings import Model
from runner.errors import BadValue, shorten, suggest
from runner.expressions import CONSTANTS, Scope, calls_in, names_in
from runner.kinds.compiled import CompiledBenchmark, check_built, compiler_options, with_headers
from runner.plan.kind import Needs, TensorKind
from runner.plan.shapes import derive_names
from runner.protocol import ExtensionSource, Signature, asks_for_rdc
from runner.results.records import CompiledKernel
from runner.units import Scalar

_BUILD_KEYS = {"source", "options", "libraries"}  # only for a torch extension
_CALLEES = ("call", "setup", "module")
ALL_INPUTS = "inputs"  # in expressions and under `reset`: every tensor that the function `inputs` makes
WEIGHTS = "module"  # in the same places: a module's parameters and buffers
_AUTOGRAD_MODES = ("none", "forward", "backward", "full")
_COMPILE_MODES = ("eager", "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_MACHINE_NAMES = ("device_type", "sm_count")
_BINDS_UNSEEN = ("globals", "exec", "setattr", "vars", "__getattr__", "*")  # with these, a file may define any name


@lru_cache(maxsize=256)
def _parsed(text: bytes) -> ast.Module | None:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the worker will say what is wrong with it
        return None


def _names_bound(tree: ast.Module) -> list[str]:
    """List the names bound anywhere in the file, once for each time, and any use of a name that can bind others."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Store) or node.id in _BINDS_UNSEEN):
            names.append(node.id)
        elif isinstance(node, ast.alias):
            names.append((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.append(node.name)
    return names


def _required_parameters(function: ast.FunctionDef) -> list[str]:
    """Name the parameters that can be given by keyword and have no default."""
    parameters = function.args
    required = parameters.args[: len(parameters.args) - len(parameters.defaults)]
    for parameter, default in zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True):
        if default is None:
            required.append(parameter)
    return [parameter.arg for parameter in required]


def _mistake_in(reference: str, offered: Collection[str] | None = None) -> str | None:
    """Say what is plainly wrong with `file.py:name`, from the file's text alone, so that `plan` can refuse it.

    `offered` has the names that the function may declare, if it takes its arguments by name.
    """
    path, _, name = reference.rpartition(":")
    try:
        tree = _parsed(Path(path).read_bytes()) if path.endswith(".py") else None
    except OSError:
        return None
    if tree is None:
        return None
    bound = _names_bound(tree)
    if set(bound).intersection(_BINDS_UNSEEN):
        return None
    defined = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    first = name.partition(".")[0]
    if first not in bound:
        return f"{Path(path).name} has no '{first}'. {suggest(first, defined)}"
    function = defined.get(name)
    if offered is None or not isinstance(function, ast.FunctionDef) or function.decorator_list or bound.count(name) > 1:
        return None
    for asked in _required_parameters(function):
        if asked not in offered:
            return f"{name} asks for '{asked}', which is no axis and no name under `let`. {suggest(asked, offered)}"
    return None


def _compile_mode(value: Scalar) -> str:
    if isinstance(value, bool):
        return "default" if value else "eager"
    return pick(value, _COMPILE_MODES)


def _parse_init(value: Any) -> Any:
    if not isinstance(value, str | list | dict):
        raise BadValue(f"expected a function, or a list or mapping of arguments, not {shorten(value)}")
    names_in(None if isinstance(value, str) else value)  # parses every part
    return value


class InputsKey(Model):
    call: Function = Field(description="That function. `inputs: F` is short for `inputs: {call: F}`.")
    unpack: Flag = Field(
        default=True,
        description="Whether a returned list or mapping is spread over the parameters, or passed as one argument.",
    )


def _extension_in(call: object) -> str | None:
    """The C++ or CUDA file that a function's reference names, if it names one."""
    path = str(call).rpartition(":")[0]
    return path if path.endswith(EXTENSION_SUFFIXES) else None


class PythonBenchmark(CompiledBenchmark):
    axis_keys = {
        "autograd": AxisKey(lambda value: pick(value, _AUTOGRAD_MODES), words=_AUTOGRAD_MODES, on_request=True),
        "compile": AxisKey(_compile_mode, words=_COMPILE_MODES, on_request=True, tells_variants_apart=True),
    }
    alternatives = {"call": ("setup", "module"), "setup": ("call", "module"), "module": ("call", "setup")}
    extension_keys = {("call",)}
    has_result = True

    call: Function | None = Field(
        default=None,
        description="The function to time: `file.py:name`, `package.module:name` or a dotted name such as "
        "`torch.matmul`. `op.cu:name` builds a torch extension.",
    )
    setup: Function | None = Field(
        default=None,
        description="A function that returns the function to time, in place of `call`. It gets the axes and tensors "
        "that it names as parameters.",
    )
    module: Function | None = Field(
        default=None, description="An `nn.Module` class, or a function that returns a module, in place of `call`."
    )
    init: Annotated[Any, PlainValidator(_parse_init), PathTo.FUNCTION] = Field(
        default=None,
        description="The constructor's arguments: a list or mapping of expressions, or a function that returns them.",
    )
    inputs: Annotated[InputsKey | None, shorthand("call", InputsKey | str | None)] = Field(
        default=None, description="A function that returns the call's arguments, in place of `tensors` and `args`."
    )
    kwargs: dict[str, Expression] = Field(default={}, description="The call's keyword arguments, as expressions.")
    arrays: Annotated[str, choice("torch", "cupy", "numpy")] = Field(
        default="torch", description="The library whose arrays the code gets: `torch`, `cupy` or `numpy`."
    )
    autograd: AxisValues = Field(
        default=None,
        description="Which pass is timed: `none` (gradients off), `forward`, `backward` or `full` (both). It makes "
        "an axis.",
    )
    compile: AxisValues = Field(
        default=None,
        description="`eager`, or a mode of torch.compile: `default`, `reduce-overhead`, `max-autotune` or "
        "`max-autotune-no-cudagraphs`. It makes an axis.",
    )
    train: AutoFlag = Field(
        default=None,
        description="Whether a module is in training mode. With `auto` it is when `autograd` has gradients on.",
    )

    def init_in(self, names: Mapping[str, Any]) -> str:
        """Spell the dtype and the values that the expressions under `init` read. A function there is not asked."""
        read = () if isinstance(self.init, str) else names_in(self.init or [])
        return repr([names.get(name) for name in ("dtype", *sorted(read))])

    def autograd_in(self, names: Mapping[str, Any]) -> str | None:
        """The case's autograd mode. It is None without the key, since an axis of that name is then the user's own."""
        return None if self.autograd is None else names["autograd"]

    def compile_in(self, names: Mapping[str, Any]) -> str | None:
        """The case's mode of torch.compile. It is None without the key, and for eager."""
        return None if self.compile is None or names["compile"] == "eager" else names["compile"]

    def is_checked(self, names: Mapping[str, Any]) -> bool:
        """Whether a case is checked. Once compiled, even the reference variant is: against itself in eager mode."""
        return super().is_checked(names) or bool(self.check and self.check.enabled and self.compile_in(names))

    def open_names(self) -> set[str]:
        """The names that only a worker can resolve: the weights, and the arguments that `inputs` makes.

        Those arguments are named after the parameters of what is called.
        """
        if not self.inputs:
            return {WEIGHTS} if self.module and WEIGHTS not in self.tensors else set()
        check = self.check or Check()
        tolerances = list(check.written_tolerances().values())
        used = names_in([list(dict(self.work).values()), self.kwargs, check.expect, list(check.expect), tolerances])
        ignored = (name for name in check.ignore if not name.startswith("result") and not covers("state", name))
        named = {*self.reset, *ignored}
        own = {*self.axis_names, *self.let, *CONSTANTS, "result", "variant", *_MACHINE_NAMES}
        return (used | named) - own

    def why_no_reset(self, name: str) -> str | None:
        """Why `reset` cannot take a name. Only a worker can tell whether the call reaches a variable of that name."""
        path = (self.setup or self.call or "").rpartition(":")[0]
        is_variable = path.endswith(".py") and _mistake_in(f"{path}:{name}") is None
        return None if self.setup or is_variable or self.candidate else super().why_no_reset(name)

    def takes_gradients(self) -> bool:
        return self.autograd is not None

    @property
    def compiles_cuda(self) -> bool:
        return any(path.endswith(".cu") for path in _extension_files(self))

    @property
    def extension(self) -> str | None:
        """The C++ or CUDA file that `call` names."""
        return _extension_in(self.call)

    @classmethod
    def not_inherited(cls, variant: Mapping[str, Any], changes_kind: bool) -> set[str]:
        """The keys that a variant does not take from its benchmark.

        Another kind's `source` is no part of an extension, and a plain function has none.
        """
        is_plain = any(variant.get(key) for key in _CALLEES) and not _extension_in(variant.get("call"))
        dropped = super().not_inherited(variant, changes_kind)
        if changes_kind or is_plain:
            dropped = dropped | _BUILD_KEYS
        if variant.get("inputs"):
            return dropped | {"tensors", "args"}
        if variant.get("tensors"):
            return dropped | {"inputs"}
        return dropped

    def expressions(self, scalars: list[str]) -> Uses:
        yield from super().expressions(scalars)
        everything = [*scalars, *self.tensors, *self.open_names()]
        yield from ((("kwargs", name), value, everything) for name, value in self.kwargs.items())
        if not isinstance(self.init, str):
            yield ("init",), self.init, scalars

    def problems(self) -> Problems:
        yield from self.lacks_one_of(*_CALLEES)
        yield from self._misnamed()
        yield from self._conflicts()
        yield from self._extension_problems()
        for key in ("args", "kwargs"):
            if calls_in(getattr(self, key), "tensor_map"):
                cure = "Pass the tensor, and make the map in the function"
                yield (key,), f"tensor_map is for the kinds cuda and triton. {cure}"
        yield from super().problems()

    def _misnamed(self) -> Problems:
        """The functions that their files lack, or that ask for a name which the case lacks."""
        offered = [*self.axis_names, *self.let, "variant", *_MACHINE_NAMES, "device", "rank", "seed"]
        if self.module and not self.candidate and (mistake := _mistake_in(self.module)):
            yield ("module",), mistake
        if isinstance(self.init, str) and (mistake := _mistake_in(self.init, offered)):
            yield ("init",), mistake
        if self.inputs and (mistake := _mistake_in(self.inputs.call, offered)):
            yield ("inputs",), mistake

    def _conflicts(self) -> Problems:
        """The keys that make no sense beside the others."""
        for key in ("tensors", "args", "setup"):
            if self.inputs and getattr(self, key):
                reason = "`inputs` makes the arguments of `call` or `module`"
                yield (key,), f"{reason}, so there can be no `{key}` beside it"
        may_have_module = self.module or (self.check and (self.check.reference or self.check.variant))
        for key in ("init", "train"):
            if getattr(self, key) is not None and not may_have_module:
                yield (key,), f"`{key}` is for a `module`, or for a reference that is one"
        if self.arrays != "torch" and self.autograd is not None:
            yield ("autograd",), "autograd needs torch's tensors, so `arrays` must be torch"
        if self.setup and (self.args or self.kwargs) and not (self.check and self.check.reference):
            yield ("args",), "`setup` takes what it declares as parameters, so `args` and `kwargs` would be ignored"

    def _extension_problems(self) -> Problems:
        if not self.extension:
            for key in sorted(self.model_fields_set & _BUILD_KEYS):
                yield (key,), f"a python benchmark has no `{key}`, unless `call` names a C++ or CUDA file"
        elif self.arrays != "torch":
            yield ("arrays",), "a torch extension takes torch's tensors"
        elif asks_for_rdc(self.options):
            yield ("options",), "torch's builder links no relocatable code. Leave out -rdc=true, or use kind: cuda"


def _extension_files(benchmark: PythonBenchmark) -> tuple[str, ...]:
    return tuple(dict.fromkeys((benchmark.extension, *benchmark.source_paths))) if benchmark.extension else ()


def extension_source(benchmark: PythonBenchmark, capability: int | None) -> ExtensionSource:
    """Describe what is compiled for a benchmark whose `call` is in a C++ or CUDA file."""
    return ExtensionSource(
        files=_extension_files(benchmark),
        folder=benchmark.folder,
        entry=str(benchmark.call).rpartition(":")[2],
        options=compiler_options(benchmark),
        libraries=tuple(benchmark.libraries),
        capability=capability if benchmark.compiles_cuda else None,
    )


class PythonKind(TensorKind[PythonBenchmark]):
    spec = PythonBenchmark
    builder = "runner.kinds.python.worker:PythonWorkload"

    def needs(self, benchmark: PythonBenchmark, environ: Mapping[str, object]) -> Needs:
        if benchmark.arrays == "cupy":
            return Needs(gpu=True, packages=("cupy",))
        if benchmark.arrays == "numpy":
            return Needs(prefers_cpu=True, why_no_gpu="NumPy arrays live on the CPU, but the device is a GPU")
        return Needs(gpu=benchmark.compiles_cuda or super().needs(benchmark, environ).gpu)

    def is_compiled(self, benchmark: PythonBenchmark) -> bool:
        return benchmark.extension is not None

    def source(self, benchmark: PythonBenchmark, names: Mapping[str, Any], capability: int) -> ExtensionSource:
        return extension_source(benchmark, capability)

    def files(self, benchmark: PythonBenchmark) -> list[Path]:
        return with_headers(benchmark, _extension_files(benchmark)) if benchmark.extension else []

    def kept_for(self, benchmark: PythonBenchmark, values: Mapping[str, Any]) -> str | None:
        return benchmark.init_in(derive_names(benchmark, values)) if benchmark.module else None

    def examine_call(
        self, benchmark: PythonBenchmark, scope: Scope, signature: Signature | None
    ) -> tuple[tuple[CompiledKernel, ...], tuple[()]]:
        if signature:
            check_built(signature, "call")
        batch = benchmark.measure.batch or 1
        if benchmark.autograd_in(scope.names) == "backward" and batch > 1:
            raise BadValue(
                f"a forward pass comes between samples, so the batch must be 1, not {batch}", ("measure", "batch")
            )
        return signature.kernels if signature else (), ()
