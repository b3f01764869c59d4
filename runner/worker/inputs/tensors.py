"""A case's tensors: seeded, able to take new values in place, and able to go back to how they began.

Where a backward pass is timed, the gradients that it starts from are inputs too.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from runner.config.benchmark import Tensor
from runner.dtypes import parse_dtype
from runner.errors import BadValue
from runner.expressions import NeedsData, Scope, names_in
from runner.plan.shapes import TensorInfo, describe_tensor, evaluate_work, peak_dtype, tensor_error
from runner.results.records import Metrics
from runner.tensor_maps import replace_maps
from runner.worker.context import Context
from runner.worker.inputs.bits import PACKED_FP4, Tensors, fingerprint, native, same_bits, write
from runner.worker.inputs.fills import RANDOM_FILLS, fill, read_tensor
from runner.worker.inputs.redzones import ZONE_BYTES, RedzonedTensor, allocate, allocate_exactly_pinned
from runner.worker.inputs.views import RecordingScope, hand_over, tensors_in

WEIGHTS_PREFIX = "module."  # begins the name of each parameter and buffer of a module

Start = tuple[list[torch.Tensor], list[torch.Tensor]]  # outputs, and the gradient of each


def _differentiable(result: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(result) if tensor.is_floating_point() or tensor.is_complex()]


class Upstream:
    """The gradients that a backward pass starts from, one for each floating tensor that the code returns.

    They are made when the first call has shown their shapes.
    """

    def __init__(self, seed_of: Callable[[str, int], int]) -> None:
        self._seed_of, self._draw = seed_of, 0
        self.values: list[torch.Tensor] = []
        self._given: list[torch.Tensor] = []  # a backward pass may overwrite these

    def _random_like(self, index: int, like: torch.Tensor) -> torch.Tensor:
        if like.numel() == 1:  # a loss, whose gradient is 1 in training
            return torch.full_like(like, 1 + self._draw % 4 / 4)
        generator = torch.Generator(like.device).manual_seed(self._seed_of(f"upstream {index}", self._draw))
        return torch.randn(like.shape, device=like.device, generator=generator).to(like.dtype)

    def renew(self, draw: int) -> None:
        """Give the gradients the values of another draw."""
        self._draw = draw
        self.values = [self._random_like(index, like) for index, like in enumerate(self.values)]
        self.restore()

    def restore(self) -> None:
        """Undo whatever a backward pass wrote to the gradients."""
        for given, values in zip(self._given, self.values, strict=True):
            given.detach().copy_(values)

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.values)

    def _matches(self, outputs: Sequence[torch.Tensor]) -> bool:
        return [output.shape for output in outputs] == [values.shape for values in self.values]

    def start(self, result: Any) -> Start:
        """Return the arguments of `torch.autograd.backward` for a result of the code under test."""
        outputs = _differentiable(result)
        if not self._matches(outputs):
            self.values = [self._random_like(index, output.detach()) for index, output in enumerate(outputs)]
            self._given = [values.clone() for values in self.values]
        pairs = [pair for pair in zip(outputs, self._given, strict=True) if pair[0].requires_grad]
        if not pairs:
            raise BadValue(
                "there is no backward pass, since nothing that the call returns has a gradient. "
                "Return the output, and wrap a kernel of your own in a torch.autograd.Function"
            )
        return [output for output, _ in pairs], [gradient for _, gradient in pairs]

    def send_back(self, result: Any) -> None:
        """Run a reference's backward pass from the same gradients. Other shapes are for the check to tell of."""
        outputs = _differentiable(result)
        if self._matches(outputs):
            pairs = [pair for pair in zip(outputs, self.values, strict=True) if pair[0].requires_grad]
            gradients = [values.to(output.device, output.dtype, copy=True) for output, values in pairs]
            torch.autograd.backward([output for output, _ in pairs], gradients)


def can_scale(tensor: torch.Tensor) -> bool:
    """Whether a tensor is floating or complex, and wide enough for torch to compute with."""
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1


class Inputs:
    """The tensors of a case, and the scope in which its arguments are evaluated.

    A draw is one set of random values. Draw 0 is the one that is timed.
    """

    def __init__(self, context: Context[Any], keywords: Mapping[str, Any] | None = None, arrays: str = "torch") -> None:
        """Make the tensors of the config, with draw 0.

        `keywords` has the expression of each keyword argument, and `arrays` names the library that the code takes.
        """
        self.context = context
        self.arrays = arrays
        self.infos: dict[str, TensorInfo] = {}
        self.tensors: Tensors = {}
        self.groups: dict[str, list[str]] = {}  # other names, each for one or more tensors
        self.held: set[str] = set()  # they keep draw 0, since something was made from it that cannot follow
        self.adopted: Tensors = {}  # how these begin every call, whatever the draw
        self.repacked: Tensors = {}  # how the code has these instead, since its first call rewrote them for good
        self.put_back: set[str] = set()  # the adopted ones that a refill has ever found changed
        self.packed: set[str] = set()  # weights that a module has, but not as tensors
        self.scaled: set[str] = set()  # they have one set of values, so another draw is only a multiple of it
        self.upstream: Upstream | None = None  # where a backward pass is timed
        self._keywords = dict(keywords or {})
        self._redzoned: dict[str, RedzonedTensor] = {}
        self._given: Tensors = {}  # draw 0 of those that kernrig does not draw itself, on the host
        self._declare()
        self.outputs = [name for name, info in self.infos.items() if info.fill == "output"]
        self.scope = self.scope_over(self.tensors)

    def _declare(self) -> None:
        for name, spec in self.context.benchmark.tensors.items():
            try:
                self._declare_one(name, spec)
            except (BadValue, NeedsData) as error:
                raise tensor_error(name, error) from None

    def _declare_one(self, name: str, spec: Tensor) -> None:
        """Allocate a tensor of the config, and give it draw 0."""
        scope = Scope({**self.context.names, **self.infos})
        if not spec.file and spec.value is None:
            self._make(name, describe_tensor(spec, scope))
            self._fill(name, 0)
            return
        values = read_tensor(spec.file) if spec.file else self._value(name, 0)
        self._make(name, describe_tensor(spec, scope, (tuple(values.shape), parse_dtype(values.dtype))))
        write(self.tensors[name].data, values)
        if spec.file:
            self._given[name] = values
            if can_scale(self.tensors[name]):
                self.scaled.add(name)

    def _make(self, name: str, info: TensorInfo) -> None:
        """Allocate a tensor, with redzones if it will be checked."""
        context = self.context
        if context.is_checked and not context.profiling and info.numel():
            self._redzoned[name] = RedzonedTensor(info, context.device.name, len(self._redzoned))
            tensor = self._redzoned[name].tensor
        elif context.sanitizer and info.place == "pinned" and info.numel():
            tensor = allocate_exactly_pinned(info)
        else:
            tensor = allocate(info, context.device.name)
        self.infos[name], self.tensors[name] = info, tensor.requires_grad_(info.requires_grad)

    def _value(self, name: str, draw: int) -> torch.Tensor:
        """Evaluate a tensor's `value` on the tensors as they are now."""
        self.context.reseed(draw)  # it may draw, as x.bernoulli() does
        scope = self.plain_scope({name: tensor.detach() for name, tensor in self.tensors.items()})
        value = scope.evaluate(self.context.benchmark.tensors[name].value)
        if isinstance(value, torch.Tensor):
            return value
        try:
            values = torch.tensor(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadValue(f"`value` gives no tensor, number or list of numbers: {error}") from None
        if not values.is_floating_point():
            return values
        return torch.tensor(value, dtype=native(self.context.names.get("dtype", torch.float32)))

    def _stays_unwritten(self, name: str) -> bool:
        """Whether kernrig must neither write nor read a tensor, so that initcheck sees the code read it too early."""
        return self.context.sanitizer == "initcheck" and name in self.infos and self.infos[name].fill == "output"

    def _fill(self, name: str, draw: int) -> None:
        """Give a tensor the values of a draw. One that has a `value` is left to `refresh`."""
        tensor = self.tensors[name].data  # since autograd must not take this for a change
        if name in self._given:
            write(tensor, self._given[name])
            if draw and name in self.scaled:
                tensor.mul_(1 - 0.4 * (draw * 0.618 % 1))
        elif self.infos[name].fill != "value" and not self._stays_unwritten(name):
            fill(tensor, self.infos[name], self.seed_of(name, draw))

    def seed_of(self, name: str, draw: int) -> int:
        """Return the seed of one draw of a tensor. It depends on nothing that differs between variants."""
        identity = f"{self.context.seed}/{self.context.groups.rank}/{name}" + (f"/{draw}" if draw else "")
        return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7])

    def add_weights(self, weights: Tensors, copies: Mapping[int, torch.Tensor]) -> None:
        """Add a module's weights, which stay where they are and keep their values.

        `copies` has those that are on the host already, by their ids.
        """
        for name, tensor in weights.items():
            self.tensors[name] = tensor
            self.infos[name] = TensorInfo(tuple(tensor.shape), parse_dtype(tensor.dtype), "weights")
            self.adopted[name] = copies[id(tensor)] if id(tensor) in copies else tensor.detach().to("cpu", copy=True)
        self.held |= weights.keys()

    def require_gradients(self, names: Iterable[str]) -> None:
        for name in names:
            if can_scale(self.tensors[name]) and name not in self.outputs:
                self.tensors[name].requires_grad_()

    def named(self, tensors: Tensors) -> dict[str, Any]:
        """Return all the names that an expression has, with these tensors."""
        return {**self.context.names, **tensors}

    def reads(self, expression: Any) -> set[str]:
        """Name the tensors that an expression uses."""
        return self.expanded(names_in(expression)) & self.tensors.keys()

    def expanded(self, names: Iterable[str]) -> set[str]:
        """Replace the name of each group by those of its tensors."""
        return {member for name in names for member in self.groups.get(name, [name])}

    def scope_over(self, tensors: Tensors) -> RecordingScope:
        """Make a scope for arguments, which records those that it derives from these tensors."""
        return RecordingScope(self.named(tensors), native)

    def plain_scope(self, tensors: Tensors | None = None) -> Scope:
        """Make a scope for values that the code is not given, and that need not follow the tensors."""
        return Scope(self.named(self.tensors if tensors is None else tensors), native)

    def arguments(self, scope: Scope | None = None) -> tuple[list[Any], dict[str, Any]]:
        """Evaluate a Python function's positional and keyword arguments. It gets the tensor of each tensor map."""
        scope = scope or self.scope
        keywords = {name: native(value) for name, value in scope.evaluate(self._keywords).items()}
        handles = self.context.benchmark.argument_names  # such as a stream, for which it gets None
        given = (scope.with_defaults(dict.fromkeys(handles)) if handles else scope).evaluate(
            self.context.benchmark.args
        )
        values = replace_maps(native(given), lambda made: made.tensor)
        return hand_over(values, self.arrays), hand_over(keywords, self.arrays)

    def work(self) -> Metrics:
        return evaluate_work(self.context.benchmark, self.plain_scope())

    def arithmetic(self) -> str | None:
        """Name the dtype whose peak the flops are held against."""
        if named := peak_dtype(self.context.benchmark, self.plain_scope()) or self.context.names.get("dtype"):
            return str(named)
        # Scales and indices are small beside the operands.
        given = [info for name, info in self.infos.items() if name not in self.outputs]
        return str(max(given, key=TensorInfo.numel).dtype) if given else None

    def reachable(self) -> Tensors:
        """Return all that the code can change: the tensors, and the arguments that are copies."""
        return {**self.tensors, **{name: tensor for name, tensor, _ in self.scope.copies()}}

    def _varies(self, name: str) -> bool:
        return self.infos[name].fill in RANDOM_FILLS or name in self.scaled

    def renewable(self) -> list[str]:
        """Name the tensors that have other values in another draw."""
        return [
            name for name, info in self.infos.items() if self._varies(name) and info.numel() and name not in self.held
        ]

    def _with_sources(self, names: Iterable[str]) -> set[str]:
        """Add to these names the tensors that a `value` among them is made from."""
        specs = self.context.benchmark.tensors
        sources = set(names)
        for name in reversed(specs):
            if name in sources:
                sources |= self.reads(specs[name].value)
        return sources

    def refresh(self, draw: int = 0, keep: Collection[str] = ()) -> set[str]:
        """Update all that is made from tensors, but for `keep`. Return the tensors that something could not follow."""
        stuck = set()
        for name, info in self.infos.items():
            if info.fill == "value" and name not in self.adopted and name not in keep:
                values, tensor = self._value(name, draw), self.tensors[name].data
                broadcasts = self.context.benchmark.tensors[name].shape is not None or tensor.dtype == PACKED_FP4
                if values.shape == tensor.shape or broadcasts:
                    write(tensor, values)
                else:
                    stuck.add(name)
        for derived in self.scope.derived:
            if not derived.refresh():
                stuck |= derived.reads
        return self._with_sources(stuck)

    def refill(self, draw: int = 0, only: Collection[str] | None = None, keep_outputs: bool = False) -> None:
        """Give the tensors the values of a draw, in the same memory. With `only`, the others get draw 0.

        A tensor that something cannot follow is held at draw 0 from then on.
        """
        renewed = {name for name in self.renewable() if draw and (only is None or name in only)}
        for name, tensor in self.tensors.items():
            tensor.grad = None
            if name in self.adopted:
                start = self.repacked.get(name, self.adopted[name])
                if tensor.shape != start.shape:
                    raise BadValue(
                        f"the code has changed the shape of {name} in place, so it cannot be put back between calls. "
                        "Make the first call in the constructor, or use `setup`"
                    )
                if not same_bits(tensor.detach(), start):
                    self.put_back.add(name)
                    tensor.data.copy_(start)
            elif not (keep_outputs and name in self.outputs):
                self._fill(name, draw if name in renewed else 0)
        if self.upstream:
            self.upstream.renew(draw if only is None else 0)
        stuck = self.refresh(draw if renewed and only is None else 0) & renewed
        if stuck:
            self.held |= stuck
            self.refill(draw, only, keep_outputs)

    def marks(self) -> dict[str, bytes]:
        """Take a fingerprint of each input, for `changed_since`. Outputs are meant to change, and are left out."""
        return {name: fingerprint(tensor) for name, tensor in self.reachable().items() if name not in self.outputs}

    def changed_since(self, marks: Mapping[str, bytes]) -> list[str]:
        marks = {**marks, **{name: fingerprint(values) for name, values in self.repacked.items()}}
        return [name for name, mark in self.marks().items() if mark != marks.get(name, mark)]

    def is_rewritten(self, name: str) -> bool:
        """Whether a tensor is a module's weight that has other values than those that it was built with."""
        return name.startswith(WEIGHTS_PREFIX) and not same_bits(self.tensors[name], self.adopted[name])

    def keep_repacked(self, names: Iterable[str]) -> None:
        """Let these weights begin each call of the code as they are now. The right answer keeps their first values."""
        self.repacked = {name: self.tensors[name].detach().to("cpu", copy=True) for name in names}

    def adopt(self, names: Collection[str]) -> None:
        """Let these begin every call as they are now, because a `setup` or a module has prepared them."""
        self.adopted |= {name: self.tensors[name].detach().to("cpu", copy=True) for name in names}
        self.held |= self._with_sources(names)

    def hold_all_but(self, followed: Iterable[torch.Tensor]) -> None:
        """Hold at draw 0 each tensor that the code gets by value. It gets only `followed` by address."""
        addressed = set(map(id, followed))
        for derived in self.scope.derived:
            if any(id(tensor) not in addressed for tensor in tensors_in(derived.value)):
                self.held |= self._with_sources(derived.reads)

    def with_copies(self, names: Iterable[str]) -> set[str]:
        """Add to these names the arguments that are copies of those tensors."""
        names = self.expanded(names)
        return names | {name for name, _, reads in self.scope.copies() if reads & names}

    def sources_of(self, names: Collection[str]) -> set[str]:
        """Return the tensors to name under `reset`, so that it reaches these."""
        copied = {source for name, _, reads in self.scope.copies() if name in names for source in reads}
        return copied | (self.tensors.keys() & names)

    def restorer(self, names: Iterable[str]) -> Callable[[], None] | None:
        """Make a function that puts these tensors and their copies back as they are now, or None if there are none."""
        reachable = self.reachable()
        names = [name for name in sorted(self.with_copies(names)) if not self._stays_unwritten(name)]
        saved = [(reachable[name], reachable[name].detach().clone()) for name in names]

        def restore() -> None:
            for tensor, original in saved:
                tensor.data.copy_(original)
                if tensor.is_leaf:
                    tensor.grad = None

        return restore if saved else None

    def bytes_on_device(self) -> int:
        device = torch.device(self.context.device.name)
        own = sum(tensor.nbytes for tensor in self.reachable().values() if tensor.device == device)
        return own + (self.upstream.nbytes if self.upstream else 0)

    def spare_bytes(self) -> int:
        """Count what kernrig holds on the device beside the code's own tensors."""
        zones = sum(self.infos[name].place == "auto" for name in self._redzoned)
        return 2 * ZONE_BYTES * zones + (self.upstream.nbytes if self.upstream else 0)

    def breach(self) -> str | None:
        """Describe a write into the redzone of any tensor, if there was one."""
        for name, tensor in self._redzoned.items():
            if overrun := tensor.overrun():
                return f"the code wrote {overrun} of {name}"
        return None
