"""The expected values that a reference gives: a function, a module, or another variant.

"Ours" is always the code under test. The reference has tensors of its own, which get our values before each call.
Its weights keep their own values, unless `check.weights` is `shared`.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from runner.config.axes import axis_values, read_value
from runner.config.benchmark import Benchmark
from runner.config.settings import Settings
from runner.dtypes import is_dtype_axis, parse_dtype
from runner.errors import BadValue, shorten
from runner.units import as_lists
from runner.worker.caller import is_code_to_run
from runner.worker.check.answers import Question, SharedAnswers
from runner.worker.check.isolation import Isolation, Stepper, perturb
from runner.worker.check.outputs import (
    RESULT,
    Change,
    Pair,
    Trial,
    arrays_in,
    copy_of,
    flatten_pair,
    gradient_pairs,
    views_in,
)
from runner.worker.check.weights import ReferenceWeights, is_weights
from runner.worker.context import Context
from runner.worker.handles import finish
from runner.worker.importer import user_code
from runner.worker.inputs.bits import Tensors, same_bits
from runner.worker.inputs.memory import NoRoom, has_room, is_out_of_memory
from runner.worker.inputs.modules import Bound, bind, declared, is_module_class, offered_names, weights_of
from runner.worker.inputs.tensors import Inputs
from runner.worker.inputs.views import (
    RecordingScope,
    hand_over,
    memory_of,
    tensors_in,
)
from runner.worker.snapshot import Snapshot
from runner.worker.workload import Workload, build_workload, case_names

_MOST_COPIED_BYTES = 2**28  # a larger parameter is not copied, since no forward pass writes to one


class Answer(NamedTuple):
    """What one call of the reference gave. Its tensors go by our names for them."""

    returned: Any
    changed: Tensors
    gradients: Tensors


def variant_names(variant: Benchmark, context: Context[Any]) -> dict[str, Any]:
    """Give each axis of a variant the case's value where the variant has that too, and else the variant's first."""
    names, keys = context.names, variant.active_keys
    derived = {*context.benchmark.let, *context.benchmark.constant_names()}
    values = {name: names[name] for name in names if name not in derived}
    for name, spec in variant.axes.items():
        choices = [as_lists(cell.value) for cell in axis_values(name, spec, names["device_type"], keys)]
        if name not in values or (values[name] not in choices and len(choices) == 1 and name != "world_size"):
            values[name] = choices[0]
    rows = [
        {name: as_lists(read_value(name, written, keys).value) for name, written in point.items()}
        for point in variant.points
    ]
    if rows:
        matching = (row for row in rows if all(values.get(name, value) == value for name, value in row.items()))
        values = next(matching, rows[0]) | values
    values = {name: parse_dtype(value) if is_dtype_axis(name) else value for name, value in values.items()}

    # It runs eagerly, and its backward pass is made by the check.
    if "compile" in keys:
        values["compile"] = "eager"
    if "autograd" in keys and values.get("autograd") != "none":
        values["autograd"] = "forward"
    return case_names(variant, {**values, "variant": context.benchmark.check.variant}, context.device)


def _takes_arguments(function: Any, inputs: Inputs) -> bool:
    """Whether a function can be called with the case's arguments."""
    args, kwargs = inputs.arguments(inputs.plain_scope())
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


def _asked_tensors(function: Any, inputs: Inputs) -> list[str]:
    """Name the parameters after the arguments that ask for a tensor which the code gets otherwise, as by `globals`."""
    if not (offered := inputs.reads(inputs.context.benchmark.given_apart())):
        return []
    try:
        signature = inspect.signature(getattr(function, "forward", function))
        taken = signature.bind_partial(*inputs.context.benchmark.args).arguments
    except (TypeError, ValueError):  # it has no signature, or the call will say what does not fit
        return []
    return [name for name in signature.parameters if name in offered and name not in taken]


def _has_made_inputs(inputs: Inputs) -> bool:
    """Whether the user's own function made the tensors, so that their names say nothing."""
    return bool(inputs.groups.keys() - {"module"})


def _in_layout_of(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Give values the strides of `like`. A plain copy keeps the order of dimensions, but not the gaps between rows."""
    if values.stride() == like.stride():
        return values
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device).copy_(values)


def _set_up(context: Context[Any], bind_setup: Callable[[Tensors], Bound], tensors: Tensors) -> Bound:
    """Bind a reference that returns the function to call, from the seed that `setup` has."""
    setup, scope = bind_setup(tensors)
    context.reseed()
    return Bound(setup(), scope)


class Reference:
    """The code that gives the right answer. It is made before the first call of the code under test."""

    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        self._inputs = inputs
        benchmark = inputs.context.benchmark
        self.can_widen = True  # it may take tensors in float64
        self.spare_bytes = 0  # that it holds on the device
        self.may_return_outputs = _has_made_inputs(inputs) or bool(benchmark.check.variant)
        self.views: set[str] = set()  # the parts of its last answer that lay in its arguments
        self.trains_alone: list[str] = []  # weights that got a gradient in its last call, and that we do not share
        self.ever_written: set[str] = set()  # compared ever after, since a call may write the values that were there

        self.keeps_state: bool | None = None  # its calls change more than their tensors; the first answer shows that
        self._may_be_setup = workload.has_setup and not benchmark.against  # and return its step, as ours does
        folder = None if self._may_be_setup else inputs.context.answers
        self._shared_answers = SharedAnswers(folder, inputs.context.stands_in) if folder else None
        self._our_state = workload.state
        self._isolation = Isolation(workload.state, inputs.context)

        self._tensors: Tensors = {name: tensor for name, tensor in inputs.tensors.items() if not is_weights(name)}
        self._our_names = {name: name for name in self._tensors}  # for each of its tensors that we have too
        self._outputs: list[str] = []  # they stand for what it returns, if that is nothing
        self._no_module = ""  # what came of calling it as a function that makes a module
        self._within: AbstractContextManager[Any] = nullcontext()
        self._repacked: set[str] = set()  # parameters that it rewrites, and that stay so from step to step
        self._weights_for: Callable[[Context[Any]], Tensors] = lambda _: {}  # as they would be with another seed
        with user_code().temporary_scope():
            if benchmark.against:
                self._bind = self._load_variant(benchmark.against)
            else:
                self._bind = self._load_function(workload)
            self._import_scope = user_code().scope
        self.weights = ReferenceWeights(self._tensors, inputs, self._redrawn_weights)
        self._our_names |= self.weights.our_names

    @property
    def names_dtype(self) -> bool:
        """Whether its result's dtype is the one to have. A variant may have narrower inputs than ours."""
        ours = self._inputs.tensors
        return all(self._tensors[name].itemsize >= ours[our].itemsize for name, our in self._our_names.items())

    def answer(self, before: Tensors, draw: int, change: Change | None) -> Answer:
        """Call the reference on copies of our tensors as they were before a call, with `change` made to each."""
        tensors = self._copy_inputs(before, change)
        with self._isolation.guard(), user_code().temporary_scope(self._import_scope):
            call, scope = self._bind(tensors)
            shared = self._by_our_names(tensors, scope)
            if self._isolation.is_needed:
                self._isolation.watch(call, self._declared(tensors, shared))
            initial = {}
            for name, tensor in shared.items():
                is_as_before = not change and name in before and before[name].dtype == tensor.dtype
                initial[name] = before[name] if is_as_before else tensor.detach().clone()
            reached = tensors | {name: tensor for name, tensor, _ in scope.copies()}
            question = self._question(reached, draw)
            if known := self._shared_answers and question and self._shared_answers.recall(question, reached):
                (returned,) = known
                tensors = {name: reached[name] for name in tensors}
                shared = self._by_our_names(tensors, scope)
                shared |= {name: reached[name] for name in shared.keys() & (reached.keys() - tensors.keys())}
            else:
                returned = self._isolation.kept(self._step(call, draw))
            if self.keeps_state is None:
                self._note_repacked(tensors, before)
        if self.keeps_state is None:
            if self._may_be_setup and is_code_to_run(returned):
                self._bind = partial(_set_up, self._inputs.context, self._bind)
                self._may_be_setup = self.can_widen = False
                return self.answer(before, draw, change)
            self._isolation.must_begin_anew = bool(
                self._repacked or (self.weights.tensors and self._isolation.has_changed)
            )
            self.keeps_state = self._isolation.finds_state(partial(self.stepping, before), before, draw)
        if self._shared_answers and question and not (known or self.keeps_state or self._isolation.must_begin_anew):
            self._shared_answers.store(question, returned, reached)

        if returned is None and self._outputs:
            outputs = [tensors[name] for name in self._outputs]
            returned = outputs if len(outputs) > 1 else outputs[0]
        changed = {
            name: tensor
            for name, tensor in shared.items()
            if name in self.ever_written or not same_bits(tensor, initial[name])
        }
        if not change:
            self.ever_written |= changed.keys()
            self.views = views_in(RESULT, returned, [*tensors.values(), *shared.values()])
            unshared = (name for name in self.weights.tensors if not self._is_compared(name))
            self.trains_alone = [name for name in unshared if tensors[name].grad is not None]
        gradients = {name: tensor.grad for name, tensor in shared.items() if tensor.is_leaf and tensor.grad is not None}
        return Answer(returned, changed, gradients)

    def _question(self, tensors: Tensors, draw: int) -> Question | None:
        """Name a call among the answers that candidates share. One that is watched has to be made."""
        if not self._shared_answers or not isinstance(self._within, nullcontext):
            return None
        inputs = self._inputs
        outputs = [name for name in tensors if name in self._outputs or self._our_names.get(name) in inputs.outputs]
        upstream = {
            f"upstream {index}": values
            for index, values in enumerate(inputs.upstream.values if inputs.upstream else ())
        }
        return self._shared_answers.question(tensors | upstream, outputs, (draw, inputs.context.seed))

    def _note_repacked(self, tensors: Tensors, before: Tensors) -> None:
        """Note the parameters that its first call has reshaped, or has rewritten without being compared with ours."""
        ignored = self._inputs.expanded(self._inputs.context.benchmark.check.ignore)
        for name, like in self.weights.tensors.items():
            is_apart = not self._is_compared(name) or self._our_names[name] in ignored
            if isinstance(like, torch.nn.Parameter) and (is_apart or tensors[name].shape != like.shape):
                start = before[self._our_names[name]] if self._takes_ours(name) else like
                if not same_bits(tensors[name], start.to(like.dtype)):
                    self._repacked.add(name)

    def _step(self, call: Callable[[], Any], draw: int) -> Any:
        """Make one call, and its backward pass if ours has one."""
        context = self._inputs.context
        context.reseed(1 + draw)
        context.device.synchronize()
        context.groups.meet()
        returned = self._call(call)
        if self._inputs.upstream:
            self._inputs.upstream.send_back(returned)
        context.device.synchronize()
        return returned

    def _declared(self, tensors: Tensors, shared: Tensors) -> list[torch.Tensor]:
        """List all that it reaches of the tensors of the config, and of a module's weights."""
        return [*tensors.values(), *shared.values(), *self._tensors.values(), *self._inputs.tensors.values()]

    @contextmanager
    def stepping(self, before: Tensors, change: Change | None = None) -> Iterator[Stepper]:
        """Set it up on copies of our tensors for several calls, with `change` made to those and to its state."""
        tensors = self._copy_inputs(before, change)
        with self._isolation.guard():
            with user_code().temporary_scope(self._import_scope):
                call, scope = self._bind(tensors)
            shared = self._by_our_names(tensors, scope)
            start = self._isolation.watch(call, self._declared(tensors, shared))
            if change:
                perturb(start, change)
                start = Snapshot({"": call}, self._declared(tensors, shared))
            followed = [name for name in tensors if self._takes_ours(name)]
            followed = [name for name in followed if self._our_names[name] not in self._inputs.adopted]
            initial = {name: tensor.detach().clone() for name, tensor in tensors.items() if name not in followed}

            def load(ours: Tensors) -> None:
                for name, tensor in tensors.items():
                    tensor.grad = None
                    if name in self._repacked:
                        continue
                    tensor.data.copy_(initial[name] if name in initial else ours[self._our_names[name]].detach())
                    if change and name in followed:
                        tensor.data.copy_(change(tensor.detach()))
                for argument in scope.derived:
                    argument.refresh()
                for part in start.values if self._inputs.upstream else ():
                    if isinstance(part.buffer, torch.Tensor) and part.buffer.is_leaf:
                        part.buffer.grad = None  # as before each of our backward passes

            def step(draw: int) -> Any:
                with user_code().temporary_scope(self._import_scope):
                    return self._step(call, draw)

            yield Stepper(start, shared, load, step)

    @contextmanager
    def called_within(self, manager: AbstractContextManager[Any]) -> Iterator[None]:
        """Make its calls within a context manager for a while."""
        self._within = manager
        try:
            yield
        finally:
            self._within = nullcontext()

    @contextmanager
    def with_other_weights(self) -> Iterator[None]:
        """Give it for a while the weights that it would have with the other value of `check.weights`."""
        before = set(self.ever_written), self.trains_alone
        try:
            with self.weights.otherwise():
                yield
        finally:
            self.ever_written, self.trains_alone = before

    def _redrawn_weights(self) -> Tensors:
        context = self._inputs.context
        with user_code().temporary_scope(self._import_scope):
            return self._weights_for(replace(context, seed=context.seed + 1))

    def _call(self, call: Callable[[], Any]) -> Any:
        """Call it for an answer. If that fails, it may have been meant to make a module, so say how that went."""
        try:
            with self._within:
                returned = finish(call())
        except Exception as error:
            if self._no_module and not is_out_of_memory(error):
                raise BadValue(f"check.reference raised {shorten(error)}. {self._no_module}") from error
            raise
        if isinstance(returned, torch.nn.Module):
            raise BadValue(
                "check.reference returns a module when it gets the call's arguments. To be the reference, the module "
                f"must come from those under `init`. {self._no_module}".strip()
            )
        self._no_module = ""
        return returned

    def _as_module(self, workload: Workload, function: Any) -> torch.nn.Module | None:
        """Make the module that `check.reference` stands for. A function is called to see whether it returns one."""
        context = self._inputs.context
        is_instance = isinstance(function, torch.nn.Module)
        takes_arguments = _takes_arguments(function, self._inputs)
        must_be_module = is_module_class(function) or ("module" in self._inputs.groups and not takes_arguments)
        if is_instance and not must_be_module and context.benchmark.check.weights == "own":
            return None  # it is called as it is
        try:
            return workload.make_module(context, function)
        except Exception as error:
            if must_be_module or is_instance:
                raise
            if "module" in self._inputs.groups and not isinstance(error, BadValue):
                self._no_module = (
                    f"Called to make a module, with the arguments under `init`, it raised {shorten(error)}"
                )
            return None

    def _load_function(self, workload: Workload) -> Callable[[Tensors], Bound]:
        """Load `check.reference`, and return what binds it to tensors."""
        inputs, context = self._inputs, self._inputs.context
        function = maker = user_code().load(context.benchmark.check.reference, context.benchmark.folder, is_first=False)
        if (module := self._as_module(workload, maker)) is not None:
            function = module
            self._weights_for = lambda other: weights_of(workload.make_module(other, maker))
            self._tensors |= weights_of(module)
        if not workload.has_setup or any(inputs.arguments(inputs.plain_scope())):
            asked = _asked_tensors(function, inputs)
            return lambda tensors: bind(function, inputs, tensors, {name: tensors[name] for name in asked})

        def bind_by_name(tensors: Tensors) -> Bound:
            """Give it the names that it declares, as `setup` gets them where there are no `args`."""
            target = getattr(function, "forward", function)
            given = declared(target, {**offered_names(context), **tensors}, "check.reference")
            return bind(function, inputs, tensors, hand_over(given, inputs.arrays))

        return bind_by_name

    def _load_variant(self, variant: Benchmark) -> Callable[[Tensors], Bound]:
        """Build the workload of `check.variant`, and return what binds it to tensors."""
        ours, context = self._inputs, self._inputs.context
        variant_name = context.benchmark.check.variant
        settings = {name: getattr(context.benchmark, name) for name in Settings.model_fields}
        spec = variant.model_copy(update={**settings, "reset": []})
        own_context = replace(context, benchmark=spec, names=variant_names(variant, context), is_reference=True)
        workload = build_workload(own_context)

        def weights_for(other: Context[Any]) -> Tensors:
            inputs = build_workload(replace(own_context, seed=other.seed)).inputs
            assert inputs is not None
            return inputs.tensors

        self._weights_for = weights_for
        theirs = workload.inputs
        if theirs is None:
            raise BadValue(f"the variant {variant_name} gives no answer to compare")

        their_names = [name for name in theirs.tensors if not is_weights(name)]
        if _has_made_inputs(ours) and _has_made_inputs(theirs):
            self._our_names = dict(zip(their_names, self._tensors, strict=False))
        else:
            self._our_names = {name: name for name in their_names if name in self._tensors}
        for name, our_name in self._our_names.items():
            shape = theirs.tensors[name].shape
            if shape != ours.tensors[our_name].shape:
                raise BadValue(
                    f"{our_name} has the shape {list(shape)} in the variant {variant_name}, "
                    "so they cannot be given the same values"
                )
        self._tensors = dict(theirs.tensors)
        self._outputs = theirs.outputs
        self.can_widen = workload.takes_any_dtype
        self.spare_bytes = theirs.bytes_on_device()
        if (device := context.device.name) != "cpu":
            self.spare_bytes += self._our_state.bytes_beside(workload.timed.call, theirs.reachable(), device)
        if workload.autotunes:
            workload.timed.call()
        return workload.bind

    def _takes_ours(self, name: str) -> bool:
        """Whether one of its tensors gets our values."""
        return name in self._our_names and name not in self.weights.kept

    def _is_compared(self, name: str) -> bool:
        """Whether one of its tensors begins as ours does, so that their changes and gradients must agree."""
        return self._takes_ours(name) or (name in self._our_names and name not in self.weights.unlike)

    def _copy_inputs(self, before: Tensors, change: Change | None) -> Tensors:
        """Make its tensors for one call, in its own dtypes and layouts, and with our values where it takes them."""
        inputs = self._inputs
        tensors = {}
        for name, like in self._tensors.items():
            source = before[self._our_names[name]] if self._takes_ours(name) else like
            device = inputs.context.device.name if is_weights(name) else like.device
            is_too_large = isinstance(like, torch.nn.Parameter) and like.nbytes > _MOST_COPIED_BYTES
            tensor = source.detach().to(device, like.dtype, copy=not is_too_large)
            if not is_weights(name):
                tensor = _in_layout_of(like, tensor)
            if change:
                tensor = change(tensor)
            counterpart = inputs.tensors[self._our_names[name]] if name in self._our_names else like
            is_trained = bool(inputs.upstream) and is_weights(name) and like.requires_grad
            tensors[name] = tensor.requires_grad_(counterpart.requires_grad or is_trained)
        return tensors

    def _by_our_names(self, tensors: Tensors, scope: RecordingScope) -> Tensors:
        """Pick the tensors and copied arguments of one call that we have too, under our names."""
        shared = {self._our_names[name]: tensor for name, tensor in tensors.items() if self._is_compared(name)}
        return shared | {name: tensor for name, tensor, _ in scope.copies() if name in self._inputs.reachable()}


class ReferenceOracle:
    """The outputs of one trial, paired with what the reference gives."""

    def __init__(self, reference: Reference, inputs: Inputs, trial: Trial) -> None:
        self._reference = reference
        self._inputs = inputs
        self._trial = trial
        self.can_widen = reference.can_widen
        context = inputs.context
        size_bytes = sum(tensor.nbytes for tensor in trial.before.values())
        if context.groups.size == 1 and not has_room(context.device.name, size_bytes, 1):
            raise NoRoom("the reference needs copies of the tensors")
        # Taken now, since the reference may write to a buffer that it shares with the code.
        self._result = copy_of(trial.result)
        self._returned: Any = None

    def whole_result(self) -> tuple[Any, Any]:
        """Return what the code and the reference returned, once `pairs` has called that."""
        is_intact = all(map(same_bits, arrays_in(self._trial.result), arrays_in(self._result)))
        return self._trial.result if is_intact else self._result, self._returned

    def pairs(self, change: Change | None = None) -> Iterator[Pair]:
        inputs, result = self._inputs, self._result
        returned, changed, gradients = self._reference.answer(self._trial.before, self._trial.draw, change)
        if not change:
            self._returned = returned
        reachable = inputs.reachable()
        has_result = inputs.context.benchmark.has_result
        if has_result and result is not None and self._reference.may_return_outputs:
            # An output that it returns is only a place for the answer, which the code need not use.
            addresses = {memory_of(tensor) for tensor in tensors_in(returned)}
            changed = {
                name: tensor
                for name, tensor in changed.items()
                if name not in inputs.outputs or memory_of(tensor) not in addresses
            }

        names_dtype = self._reference.names_dtype and not change
        pairs = [Pair(name, reachable[name], tensor) for name, tensor in changed.items()]
        if returned is not None and result is not None and has_result:
            pairs.insert(0, Pair(RESULT, result, returned, is_returned=True, names_dtype=names_dtype))
        elif returned is not None and not changed.keys() & set(inputs.outputs):
            # A kernel returns nothing, so what the reference returns stands for its outputs.
            items = returned if isinstance(returned, list | tuple) else [returned]
            if len(items) == len(inputs.outputs):
                pairs += [Pair(name, reachable[name], item) for name, item in zip(inputs.outputs, items, strict=True)]
            elif has_result and not changed:
                pairs.append(Pair(RESULT, result, returned, is_returned=True, names_dtype=names_dtype))
        # The gradient of a weight that only the code has rewritten is that of other values. It must still be there.
        gradients = {
            name: values
            for name, values in gradients.items()
            if name in changed or not (inputs.is_rewritten(name) and inputs.tensors[name].grad is not None)
        }
        pairs += gradient_pairs(inputs, gradients)
        if not pairs and change is None and not self._reference.keeps_state:
            raise BadValue(
                "the reference returned nothing to compare and wrote to no tensor, so the check could not fail"
            )
        for pair in pairs:
            yield from flatten_pair(pair, inputs.context.benchmark.check.ignore)

    def is_constant(self, name: str) -> bool:
        return [name] == list(self._inputs.tensors)
