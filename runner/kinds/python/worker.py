"""The workload of the `python` kind: a torch op, a module or any function, with torch.compile and autograd."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from runner.config.fields import PICKLE_SUFFIX
from runner.config.paths import texts_of
from runner.errors import BadValue, shorten, suggest
from runner.expressions import Scope, names_in
from runner.kinds.python.inputs import MadeInputs
from runner.kinds.python.kind import ALL_INPUTS, WEIGHTS, PythonBenchmark, extension_source
from runner.results.records import Method
from runner.results.warnings import CaseWarning, warning
from runner.worker import torch_internals
from runner.worker.caller import NEVER_RUNS
from runner.worker.case_state import CaseState
from runner.worker.context import Context
from runner.worker.description import Call
from runner.worker.device import Timed
from runner.worker.device_code import DeviceCode
from runner.worker.importer import user_code
from runner.worker.inputs.bits import Tensors, native
from runner.worker.inputs.modules import (
    Arguments,
    Bound,
    as_arguments,
    bind,
    declared,
    make_module,
    offered_names,
    packed_weights_of,
    weights_of,
)
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs, Start, Upstream
from runner.worker.inputs.views import hand_over
from runner.worker.kept_modules import kept_modules
from runner.worker.preloading import import_log
from runner.worker.timing.cpu import limit_blas_threads
from runner.worker.workload import Workload, in_sequence

_NO_GRAPH = "a graph would replay a backward pass whose forward pass is gone"


class _Compilation:
    """torch.compile for one case, and whether what was timed is the compiled code."""

    def __init__(self, mode: str) -> None:
        self._mode = mode
        torch.compiler.reset()
        torch_internals.clear_compile_counts()
        self._compiles_before_timing = 0

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Hand a function to torch.compile, which compiles nothing before the first call."""
        compiled: Callable[..., Any] = torch.compile(function, mode=self._mode)
        return compiled

    def begin_timing(self) -> None:
        self._compiles_before_timing = torch_internals.compile_counts().compiles

    @property
    def recompiles(self) -> int:
        """How often torch has compiled since the timing began."""
        return torch_internals.compile_counts().compiles - self._compiles_before_timing

    def method(self) -> Method:
        counts = torch_internals.compile_counts()
        return {"compile": self._mode, "graphs": counts.graphs, "graph_breaks": counts.breaks}

    def warnings(self) -> list[CaseWarning]:
        counts, warnings = torch_internals.compile_counts(), []
        if self.recompiles:
            warnings.append(warning("recompiled", count=self.recompiles))
        if counts.hit_limit:
            warnings.append(warning("ran_eagerly", why="it was recompiled until torch gave up"))
        elif not counts.graphs:
            warnings.append(warning("ran_eagerly", why="torch.compile found no graph in it"))
        elif counts.given_up:
            warnings.append(warning("ran_eagerly", why="torch.compile gave up on a function in it"))
        return warnings


def _require_gradients(inputs: Inputs, benchmark: PythonBenchmark) -> None:
    """Make each floating tensor that the code is given require a gradient, unless some were asked for by name."""
    names = [name for name in inputs.tensors if not name.startswith(WEIGHTS_PREFIX)]
    if any(inputs.tensors[name].requires_grad for name in names):
        return
    if benchmark.args or (benchmark.kwargs and not benchmark.inputs):
        names = list(inputs.reads([benchmark.args, benchmark.kwargs]))
    refused = {name for name, tensor in benchmark.tensors.items() if tensor.requires_grad is False}
    inputs.require_gradients(name for name in names if name not in refused)


def _refuse_derived(inputs: Inputs) -> None:
    """Refuse an argument that is computed from a tensor with a gradient."""
    for name, tensor, _ in inputs.scope.copies():
        if tensor.requires_grad:
            raise BadValue(
                f"the backward pass of the argument {name} would be timed with the code's. "
                f"Make it a tensor of its own, with `value: {name}`"
            )


class _Passes:
    """The forward and the backward pass of a call.

    Each backward pass has a forward pass of its own, since it may free or overwrite what that has saved.
    """

    def __init__(self, forward: Callable[[], Any], upstream: Upstream) -> None:
        self._forward, self._upstream = forward, upstream
        self._leaves: list[torch.Tensor] | None = None
        self._ready: tuple[Any, Start] | None = None

    def clear(self) -> None:
        """Drop the last forward pass and the gradients, so that those do not pile up."""
        self._ready = None
        for leaf in self._leaves or ():
            leaf.grad = None

    def forward(self) -> None:
        """Make the forward pass, and keep what the backward one starts from."""
        self.clear()
        try:
            result = self._forward()
        except RuntimeError as error:
            if "leaf Variable" not in str(error):
                raise
            cure = "Work on a clone of it, or give `requires_grad: false` to a declared tensor"
            raise BadValue(f"the code writes to an input that is to have a gradient. {cure}") from error
        outputs, gradients = self._upstream.start(result)
        self._ready = (result, (outputs, gradients))
        if self._leaves is None:
            self._leaves = torch_internals.autograd_leaves(outputs)

    def finish(self) -> Any:
        """Make the backward pass, and first the forward one unless that has been made. Give the forward result."""
        if self._ready is None:
            self.forward()
        assert self._ready is not None
        result, (outputs, gradients) = self._ready
        self._ready = None
        torch.autograd.backward(outputs, gradients)
        return result


def _run_setup(setup: Callable[..., Any], inputs: Inputs) -> Callable[..., object]:
    """Call the user's `setup`, and give the function that it returns."""
    inputs.context.reseed()
    given = declared(setup, {**offered_names(inputs.context), **inputs.tensors}, "setup")
    return _require_callable(setup(**hand_over(given, inputs.arrays)), "setup")


def _keep_prepared(inputs: Inputs, marks: dict[str, bytes]) -> None:
    """Keep the check from giving new values to tensors that `setup` has prepared.

    It may rewrite a tensor, or work out sizes and plans from indices, and new values would not suit those.
    """
    inputs.adopt(inputs.changed_since(marks))
    indices = {name for name in inputs.renewable() if inputs.infos[name].fill in ("randint", "randperm")}
    if len(indices) < len(inputs.renewable()):
        inputs.held |= indices


def _require_callable(function: Any, key: str) -> Callable[..., object]:
    if not callable(function):
        raise BadValue(f"`{key}` gives {shorten(function)}, not a function to time")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise BadValue(NEVER_RUNS)
    return function  # type: ignore[no-any-return]


def _from_extension(context: Context[PythonBenchmark]) -> tuple[Any, DeviceCode]:
    """Build the torch extension, and give its function and its kernels."""
    from runner.worker.compile import builder, extension

    source = extension_source(context.benchmark, getattr(context.device, "capability", None))
    build = builder.build(source)
    return extension.load_function(source, build), DeviceCode(build.signature.kernels, build.ptx, build.cubins)


def _has_pickles(benchmark: PythonBenchmark) -> bool:
    """Whether a function of the benchmark comes from the caller of `runner.bench`."""
    return any(text.rpartition(":")[0].endswith(PICKLE_SUFFIX) for _, _, text in texts_of(benchmark))


def _init_recipe(context: Context[PythonBenchmark]) -> str:
    """Spell `init`, with the values that it asks for if it is a function."""
    init = context.benchmark.init
    if not isinstance(init, str):
        return repr(init)
    with user_code().load_temporarily(init, context.benchmark.folder) as function:
        return repr((init, declared(function, {"seed": context.seed, **offered_names(context)}, "init")))


def _init_arguments(context: Context[PythonBenchmark]) -> Arguments:
    """Evaluate `init`, which has the arguments of a module's constructor or names a function that gives them."""
    init = context.benchmark.init
    if not isinstance(init, str):
        args, kwargs = as_arguments(Scope(context.names, native).evaluate(init or []))
        return native(args), {name: native(value) for name, value in kwargs.items()}
    with user_code().load_temporarily(init, context.benchmark.folder) as function:
        context.reseed()
        arguments = function(**declared(function, {"seed": context.seed, **offered_names(context)}, "init"))
    return as_arguments([] if arguments is None else arguments)


def _make_inputs(context: Context[PythonBenchmark], function: Any, is_module: bool) -> Inputs:
    """Make the case's tensors, with a module's weights among them."""
    benchmark = context.benchmark
    inputs = MadeInputs(context, function) if benchmark.inputs else Inputs(context, benchmark.kwargs, benchmark.arrays)
    if is_module:
        weights = weights_of(function)
        inputs.add_weights(weights, kept_modules().copies(is_ours=not context.is_reference))
        inputs.packed = packed_weights_of(function)
        inputs.groups.setdefault(WEIGHTS, list(weights))
    _check_names(inputs, benchmark)
    return inputs


def _is_dtype_unused(inputs: Inputs, code: Any) -> bool:
    """Whether the case has a dtype that no tensor has, and that the code is not told of."""
    benchmark, dtype = inputs.context.benchmark, native(inputs.context.names.get("dtype"))
    if dtype is None or any(tensor.dtype == dtype for tensor in inputs.tensors.values()):
        return False
    if isinstance(benchmark.init, str) or (isinstance(inputs, MadeInputs) and inputs.is_told_dtype):
        return False
    if benchmark.setup and "dtype" in declared(code, {**offered_names(inputs.context), **inputs.tensors}, "setup"):
        return False
    return "dtype" not in names_in([benchmark.args, benchmark.kwargs, benchmark.init, benchmark.let])


def _check_names(inputs: Inputs, benchmark: PythonBenchmark) -> None:
    """Raise BadValue for a name that planning had to leave open, and that turns out not to exist."""
    known = {*inputs.named(inputs.tensors), *inputs.groups, *(f"{name}.grad" for name in inputs.tensors), WEIGHTS}
    if unknown := sorted(benchmark.open_names() - known - {*benchmark.reset}):
        hint = suggest(unknown[0], [*inputs.groups, *inputs.tensors])
        raise BadValue(f"'{unknown[0]}' is no name of the case, and no argument. {hint}")
    expected = benchmark.check.expect if benchmark.check else ()
    for name in expected:
        if name.isidentifier() and name != "result" and name not in inputs.tensors:
            raise BadValue(f"'{name}' is not a tensor. {suggest(name, inputs.tensors)}")


def _take_state(inputs: Inputs, function: Any, arguments: Arguments) -> CaseState:
    """Take the snapshot of what a call reaches beside the declared tensors, and find what `reset` names in it."""
    context, benchmark = inputs.context, inputs.context.benchmark
    if context.is_reference or (context.profiling and not benchmark.reset):
        return CaseState()
    named = inputs.by_name(arguments) if isinstance(inputs, MadeInputs) else {}
    # The variables of a function go by their own names.
    own_name = WEIGHTS if benchmark.module else str(benchmark.call or "self").rpartition(":")[2].partition(".")[0]
    code = {"" if inspect.isroutine(function) else own_name: function}
    state = CaseState(code, named, list(inputs.reachable().values()), context.groups.size)
    aliases = {f"arg{index}": name for index, name in enumerate(list(named)[: len(arguments[0])])}
    names = [*named] if ALL_INPUTS in benchmark.reset else []
    names += [aliases.get(name, name) for name in benchmark.reset]
    state.name_for_reset(names, [*inputs.tensors, *inputs.groups, *([ALL_INPUTS] if named else [])])
    return state


def _load_code(context: Context[PythonBenchmark]) -> tuple[Any, DeviceCode]:
    """Load what `setup`, `module` or `call` names, and give the kernels that were built for it."""
    benchmark = context.benchmark
    if benchmark.extension:
        return _from_extension(context)
    return context.load(benchmark.setup or benchmark.module or benchmark.call or ""), DeviceCode()


class PythonWorkload(Workload):
    """A call of a function or a module, which may be compiled, and may be followed by its backward pass."""

    inputs: Inputs
    uses_torch = True

    def __init__(self, context: Context[PythonBenchmark]) -> None:
        benchmark = context.benchmark
        autograd = benchmark.autograd_in(context.names)
        needs_gradients = autograd not in (None, "none")
        self.has_setup = bool(benchmark.setup)
        self.takes_any_dtype = not self.has_setup
        if benchmark.arrays == "numpy":
            limit_blas_threads(torch.get_num_threads())

        if not context.is_reference:
            context.exits.callback(import_log().close)
        self._code, device_code = _load_code(context)
        if _has_pickles(benchmark):  # whose code cannot be read for what it sets before it imports
            import_log().close()
        is_callers = (benchmark.module or benchmark.call or "").rpartition(":")[0].endswith(PICKLE_SUFFIX)
        self._callers_mode = self._code.training if is_callers and isinstance(self._code, torch.nn.Module) else None
        # An instance under `call` is left as it is, unless its gradients have to be known.
        is_module = bool(benchmark.module) or (autograd is not None and isinstance(self._code, torch.nn.Module))
        if is_module:
            self._code = self.make_module(context, self._code, is_ours=not context.is_reference).to(context.device.name)
        inputs = _make_inputs(context, self._code, is_module)
        if not context.is_reference and _is_dtype_unused(inputs, self._code):
            context.warnings.append(warning("unused_dtype", dtype=context.names["dtype"]))
        if needs_gradients:
            _require_gradients(inputs, benchmark)

        if self.has_setup:
            marks = inputs.marks()
            function = _run_setup(self._code, inputs)
            _keep_prepared(inputs, marks)
        else:
            function = _require_callable(self._code, "call")
        args, kwargs = ([], {}) if self.has_setup else inputs.arguments()

        state = _take_state(inputs, function, (args, kwargs))
        described = Call(function, args, kwargs, is_set_up=self.has_setup or is_module)

        if (is_module or autograd) and not context.is_reference:
            # For the whole case, or each timed call would pay for it.
            context.exits.enter_context(torch.set_grad_enabled(needs_gradients))
        self._compilation: _Compilation | None = None
        if compile_mode := benchmark.compile_in(context.names):
            self._compilation = _Compilation(compile_mode)
            function = self._compilation.wrap(function)

        call = partial(function, *args, **kwargs) if args or kwargs else function
        tensors = [name for name in benchmark.reset if name in inputs.tensors or name in inputs.groups]
        resets = [reset for reset in (state.resetter(), inputs.restorer(tensors)) if reset]
        timed = Timed(call, reset=in_sequence(*resets) if resets else None, several_ranks=context.groups.size > 1)
        super().__init__(timed, inputs)
        self.state, self.described_call, self.device_code = state, described, device_code
        self._passes: _Passes | None = None
        if autograd in ("backward", "full"):
            self._add_backward(times_forward=autograd == "full")

    def _add_backward(self, times_forward: bool) -> None:
        """Make the timed call a backward pass. Its forward pass is timed with it, or else is part of the reset."""
        inputs, timed = self.inputs, self.timed
        _refuse_derived(inputs)
        inputs.upstream = upstream = Upstream(inputs.seed_of)
        self._passes = passes = _Passes(timed.call, upstream)
        if not times_forward:
            reset = in_sequence(timed.reset, upstream.restore, passes.forward)
            timed = replace(timed, reset=reset, uncapturable=_NO_GRAPH)
        elif (inputs.context.benchmark.measure.batch or 1) == 1:
            timed = replace(timed, reset=in_sequence(timed.reset, upstream.restore, passes.clear))
        self.timed = replace(timed, call=passes.finish)

    def restore(self) -> None:
        self.state.restore_for_check()
        if self._passes:
            self._passes.clear()

    def set_up_again(self) -> Callable[[], object]:
        if not self.has_setup:
            return super().set_up_again()
        call = _run_setup(self._code, self.inputs)
        upstream = self.inputs.upstream
        return _Passes(call, upstream).finish if upstream else call

    def bind(self, tensors: Tensors) -> Bound:
        if self.has_setup:
            return super().bind(tensors)
        return bind(self._code, self.inputs, tensors)

    def make_module(self, context: Context[PythonBenchmark], maker: Any, is_ours: bool = False) -> torch.nn.Module:
        """Make a module with the arguments under `init`, in the mode that `train`, the caller or `autograd` implies."""
        benchmark = context.benchmark
        needs_gradients = benchmark.autograd_in(context.names) not in (None, "none")
        training: bool | None = needs_gradients if benchmark.train is None else benchmark.train
        if benchmark.train is None and self._callers_mode is not None:
            training = None if isinstance(maker, torch.nn.Module) else self._callers_mode
        build = partial(make_module, maker, partial(_init_arguments, context), context, training)
        is_alone = context.groups.size == 1 and not context.profiling and benchmark.measure.isolate is None
        if isinstance(maker, torch.nn.Module) or _has_pickles(benchmark) or not is_alone:
            return build()
        recipe = maker, benchmark.init_in(context.names), _init_recipe(context), context.seed, training
        return kept_modules().module(recipe, build, context, is_ours)

    def before_timing(self) -> None:
        if self._compilation:
            self._compilation.begin_timing()

    def time_again(self, timed: Timed) -> Timed | None:
        if not (self._compilation and self._compilation.recompiles):
            return None
        self._compilation.begin_timing()
        return timed

    def method_after_timing(self) -> Method:
        return self._compilation.method() if self._compilation else {}

    def warnings(self) -> list[CaseWarning]:
        of_making = {made.code: made for made in reversed(self.inputs.context.warnings)}  # a reference repeats them
        return [*of_making.values(), *(self._compilation.warnings() if self._compilation else [])]
