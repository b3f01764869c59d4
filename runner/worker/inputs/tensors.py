"""A case's tensors: seeded, able to take new values in place, and able to go back to how they began.

The gradients that a backward pass starts from.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from runner.dtypes import parse_dtype
from runner.errors import BadValue
from runner.expressions import NeedsData, Scope, names_in
from runner.plan.shapes import TensorInfo, describe_tensor, evaluate_work, peak_dtype, tensor_error
from runner.results.records import Metrics
from runner.tensor_maps import replace_maps
from runner.worker.context import Context
from runner.worker.inputs.bits import PACKED_FP4, Tensors, mark_of, native, write
from runner.worker.inputs.fills import RANDOM_FILLS, fill, read_tensor
from runner.worker.inputs.redzones import ZONE_BYTES, Guarded, allocate
from runner.worker.inputs.views import RecordingScope, hand_over, tensors_in

Start = tuple[list[torch.Tensor], list[torch.Tensor]]  # outputs, and the gradient of each


def differentiable(result: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(result) if tensor.is_floating_point() or tensor.is_complex()]


class Upstream:
    """One for each floating tensor that the code returns. They are made when the first call has shown their shapes."""

    def __init__(self, seed_of: Callable[[str, int], int]) -> None:
        self._seed_of, self._draw = seed_of, 0
        self._values: list[torch.Tensor] = []
        self._given: list[torch.Tensor] = []  # a backward pass may overwrite these

    def _drawn(self, index: int, like: torch.Tensor) -> torch.Tensor:
        if like.numel() == 1:  # a loss, whose gradient is 1 in training
            return torch.full_like(like, 1 + self._draw % 4 / 4)
        generator = torch.Generator(like.device).manual_seed(self._seed_of(f"upstream {index}", self._draw))
        return torch.randn(like.shape, device=like.device, generator=generator).to(like.dtype)

    def renew(self, draw: int) -> None:
        self._draw = draw
        self._values = [self._drawn(index, like) for index, like in enumerate(self._values)]
        self.restore()

    def restore(self) -> None:
        for given, values in zip(self._given, self._values, strict=True):
            given.detach().copy_(values)

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self._values)

    def _fit(self, outputs: Sequence[torch.Tensor]) -> bool:
        return [each.shape for each in outputs] == [each.shape for each in self._values]

    def start(self, result: Any) -> Start:
        """For the code under test."""
        if not self._fit(outputs := differentiable(result)):
            self._values = [self._drawn(index, output.detach()) for index, output in enumerate(outputs)]
            self._given = [values.clone() for values in self._values]
        pairs = [pair for pair in zip(outputs, self._given, strict=True) if pair[0].requires_grad]
        if not pairs:
            raise BadValue(
                "there is no backward pass, since nothing that the call returns has a gradient. "
                "Return the output, and wrap a kernel of your own in a torch.autograd.Function"
            )
        return [output for output, _ in pairs], [gradient for _, gradient in pairs]

    def send_back(self, result: Any) -> None:
        """The backward pass of a reference, from the same gradients. Other shapes are for the check to tell of."""
        if self._fit(outputs := differentiable(result)):
            pairs = [pair for pair in zip(outputs, self._values, strict=True) if pair[0].requires_grad]
            gradients = [values.to(output.device, output.dtype, copy=True) for output, values in pairs]
            torch.autograd.backward([output for output, _ in pairs], gradients)


WEIGHTS_PREFIX = "module."  # begins the name of each parameter and buffer of a module


def can_scale(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1


class Inputs:
    """The tensors of a case, and the scope in which its arguments are evaluated.

    A draw is one set of random values. Draw 0 is the one that is timed.
    """

    def __init__(self, context: Context[Any], keywords: Mapping[str, Any] | None = None, arrays: str = "torch") -> None:
        """`keywords` has the expression of each keyword argument, and `arrays` the library that the code takes."""
        self.context = context
        self.arrays = arrays
        self.infos: dict[str, TensorInfo] = {}
        self.tensors: Tensors = {}
        self.groups: dict[str, list[str]] = {}  # other names, each for one or more tensors
        self.held: set[str] = set()  # they keep draw 0, since something was made from it that cannot follow
        self.adopted: Tensors = {}  # how these begin every call, whatever the draw
        self.scaled: set[str] = set()  # they have one set of values, so another draw is only a multiple of it
        self.upstream: Upstream | None = None  # where a backward pass is timed
        self._keywords = dict(keywords or {})
        self._guarded: dict[str, Guarded] = {}
        self._given: Tensors = {}  # draw 0 of those that kernrig does not draw itself, on the host
        self._declare()
        self.outputs = [name for name, info in self.infos.items() if info.fill == "output"]
        self.scope = self.scope_over(self.tensors)

    def _declare(self) -> None:
        for name, spec in self.context.benchmark.tensors.items():
            try:
                values = read_tensor(spec.file) if spec.file else None if spec.value is None else self._value(name, 0)
                found = None if values is None else (tuple(values.shape), parse_dtype(values.dtype))
                self._make(name, describe_tensor(spec, Scope({**self.context.names, **self.infos}), found))
                if spec.file and values is not None:
                    self._given[name] = values
                    self.scaled |= {name} if can_scale(self.tensors[name]) else set()
                if values is None:
                    self._fill(name, 0)
                else:
                    write(self.tensors[name].data, values)
            except (BadValue, NeedsData) as error:
                raise tensor_error(name, error) from None

    def _make(self, name: str, info: TensorInfo) -> None:
        context = self.context
        if context.is_checked and not context.profiling and info.numel():
            self._guarded[name] = Guarded(info, context.device.name, len(self._guarded))
            tensor = self._guarded[name].tensor
        else:
            tensor = allocate(info, context.device.name)
        self.infos[name], self.tensors[name] = info, tensor.requires_grad_(info.requires_grad)

    def _value(self, name: str, draw: int) -> torch.Tensor:
        """What a tensor's `value` gives for the tensors as they are now."""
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

    def _fill(self, name: str, draw: int) -> None:
        tensor = self.tensors[name].data  # since autograd must not take this for a change
        if name in self._given:
            write(tensor, self._given[name])
            if draw and name in self.scaled:
                tensor.mul_(1 - 0.4 * (draw * 0.618 % 1))
        elif self.infos[name].fill != "value":
            fill(tensor, self.infos[name], self.seed_of(name, draw))

    def seed_of(self, name: str, draw: int) -> int:
        """It depends on nothing that differs between variants."""
        identity = f"{self.context.seed}/{self.context.groups.rank}/{name}" + (f"/{draw}" if draw else "")
        return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7])

    def add_weights(self, weights: Tensors) -> None:
        """A module's, which stay where they are and keep their values."""
        for name, tensor in weights.items():
            self.tensors[name] = tensor
            self.infos[name] = TensorInfo(tuple(tensor.shape), parse_dtype(tensor.dtype), "weights")
        self.adopt(weights)

    def require_gradients(self, names: Iterable[str]) -> None:
        for name in names:
            if can_scale(self.tensors[name]) and name not in self.outputs:
                self.tensors[name].requires_grad_()

    def named(self, tensors: Tensors) -> dict[str, Any]:
        """All the names that an expression has, with these tensors."""
        return {**self.context.names, **tensors}

    def reads(self, expression: Any) -> set[str]:
        """The tensors that an expression uses."""
        return self.expanded(names_in(expression)) & self.tensors.keys()

    def expanded(self, names: Iterable[str]) -> set[str]:
        return {member for name in names for member in self.groups.get(name, [name])}

    def scope_over(self, tensors: Tensors) -> RecordingScope:
        return RecordingScope(self.named(tensors), native)

    def plain_scope(self, tensors: Tensors | None = None) -> Scope:
        """For values that the code is not given, and that need not follow the tensors."""
        return Scope(self.named(self.tensors if tensors is None else tensors), native)

    def arguments(self, scope: Scope | None = None) -> tuple[list[Any], dict[str, Any]]:
        """For a Python function, which gets the tensor of each tensor map."""
        scope = scope or self.scope
        keywords = {name: native(value) for name, value in scope.evaluate(self._keywords).items()}
        values = replace_maps(native(scope.evaluate(self.context.benchmark.args)), lambda made: made.tensor)
        return hand_over(values, self.arrays), hand_over(keywords, self.arrays)

    def work(self) -> Metrics:
        return evaluate_work(self.context.benchmark, self.plain_scope())

    def arithmetic(self) -> str | None:
        """The dtype whose peak the flops are held against."""
        if named := peak_dtype(self.context.benchmark, self.plain_scope()) or self.context.names.get("dtype"):
            return str(named)
        # Scales and indices are small beside the operands.
        given = [info for name, info in self.infos.items() if name not in self.outputs]
        return str(max(given, key=TensorInfo.numel).dtype) if given else None

    def reachable(self) -> Tensors:
        """All that the code can change: the tensors, and the arguments that are copies."""
        return {**self.tensors, **{name: tensor for name, tensor, _ in self.scope.copies()}}

    def _varies(self, name: str) -> bool:
        return self.infos[name].fill in RANDOM_FILLS or name in self.scaled

    def renewable(self) -> list[str]:
        """The tensors that have other values in another draw."""
        return [
            name for name, info in self.infos.items() if self._varies(name) and info.numel() and name not in self.held
        ]

    def _drawn_for(self, names: Iterable[str]) -> set[str]:
        """These tensors, with those that a `value` among them is made from."""
        specs, found = self.context.benchmark.tensors, set(names)
        for name in reversed(specs):
            found |= self.reads(specs[name].value) if name in found else set()
        return found

    def refresh(self, draw: int = 0, keep: Collection[str] = ()) -> set[str]:
        """Update what is made from tensors, but for `keep`. Gives the tensors that something could not follow."""
        stuck = set()
        for name, info in self.infos.items():
            if info.fill == "value" and name not in self.adopted and name not in keep:
                values, tensor = self._value(name, draw), self.tensors[name].data
                is_spread = self.context.benchmark.tensors[name].shape is not None or tensor.dtype == PACKED_FP4
                if values.shape == tensor.shape or is_spread:
                    write(tensor, values)
                else:
                    stuck.add(name)
        return self._drawn_for(
            {*stuck, *(name for each in self.scope.derived if not each.refresh() for name in each.reads)}
        )

    def refill(self, draw: int = 0, only: Collection[str] | None = None, keep_outputs: bool = False) -> None:
        """The values of a draw, in the same memory. With `only`, the other tensors get draw 0."""
        renewed = {name for name in self.renewable() if draw and (only is None or name in only)}
        for name, tensor in self.tensors.items():
            tensor.grad = None
            if name in self.adopted:
                tensor.data.copy_(self.adopted[name])
            elif not (keep_outputs and name in self.outputs):
                self._fill(name, draw if name in renewed else 0)
        if self.upstream:
            self.upstream.renew(draw if only is None else 0)
        if unfollowed := self.refresh(draw if renewed and only is None else 0) & renewed:
            self.held |= unfollowed
            self.refill(draw, only, keep_outputs)

    def marks(self) -> dict[str, bytes]:
        """What `changed_since` needs. Outputs are left out, since they are meant to change."""
        return {name: mark_of(tensor) for name, tensor in self.reachable().items() if name not in self.outputs}

    def changed_since(self, marks: Mapping[str, bytes]) -> list[str]:
        return [name for name, mark in self.marks().items() if mark != marks.get(name, mark)]

    def adopt(self, names: Collection[str]) -> None:
        """Let these begin every call as they are now, because a `setup` or a module has prepared them."""
        self.adopted |= {name: self.tensors[name].detach().to("cpu", copy=True) for name in names}
        self.held |= self._drawn_for(names)

    def hold_all_but(self, followed: Iterable[torch.Tensor]) -> None:
        """For code that is given the addresses of `followed`, and the mere values of its other arguments."""
        addressed = set(map(id, followed))

        def is_by_value(value: Any) -> bool:
            return any(id(tensor) not in addressed for tensor in tensors_in(value))

        self.held |= self._drawn_for(
            name for each in self.scope.derived for name in each.reads if is_by_value(each.value)
        )

    def with_copies(self, names: Iterable[str]) -> set[str]:
        names = self.expanded(names)
        return names | {name for name, _, reads in self.scope.copies() if reads & names}

    def sources_of(self, names: Collection[str]) -> set[str]:
        """The tensors to name under `reset`, so that it reaches these."""
        copied = {source for name, _, reads in self.scope.copies() if name in names for source in reads}
        return copied | (self.tensors.keys() & names)

    def restorer(self, names: Iterable[str]) -> Callable[[], None] | None:
        """A function that puts these back as they are now, with the copies made of them; None if there are none."""
        reachable = self.reachable()
        saved = [(reachable[name], reachable[name].detach().clone()) for name in sorted(self.with_copies(names))]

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
        """What kernrig holds on the device beside the code's own tensors."""
        zones = sum(self.infos[name].place == "auto" for name in self._guarded)
        return 2 * ZONE_BYTES * zones + (self.upstream.nbytes if self.upstream else 0)

    def breach(self) -> str | None:
        for name, guarded in self._guarded.items():
            if found := guarded.breach():
                return f"the code wrote {found} of {name}"
        return None
