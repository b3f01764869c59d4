"""Keeping a reference's state apart from that of the code, with which it may share globals."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from runner.worker.case_state import CaseState, shapes_in
from runner.worker.check.outputs import Change, arrays_in, copy_of
from runner.worker.context import Context
from runner.worker.inputs.bits import Tensors
from runner.worker.inputs.views import shares_memory, to_tensor
from runner.worker.snapshot import Part, Snapshot, Values, is_donatable, is_donated, mark_of, reach, rewind, saved
from runner.worker.state import TooLarge


class Stepper(NamedTuple):
    """A reference that is set up once and called several times, so that its state moves on."""

    start: Snapshot
    tensors: Tensors  # by our names
    load: Callable[[Tensors], None]  # gives it the values that our tensors have
    step: Callable[[int], Any]  # makes a call, with the global generators as in our call on that draw


class Isolation:
    """The guard that lets each call of a reference begin from the start, and leave no trace in the code's state.

    The first call shows whether later ones need it.
    """

    def __init__(self, ours: CaseState, context: Context[Any]) -> None:
        self._ours, self._context = ours, context
        ours.start.keep_spares()
        self.is_needed = True
        self.must_begin_anew = False  # its weights are made anew for each call, and so must be any flag about them
        self.has_changed = False  # arrays or numbers of its own, in the last call that was guarded
        self._left_gradients = False
        self._own: Snapshot | None = None
        self._marks: dict[str, object] = {}
        self._shares_changes = False  # it reaches an array that the code changes

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Have our state be as it began for a while, and afterwards as it is now. Its own is put back too."""
        if not self.is_needed:
            yield
            return
        start = self._ours.start
        changed = [part for part in start.changed() if not (isinstance(part, Values) and part.start is None)]
        put_back = saved([*changed, *start.donated()], "cpu")
        rewind(changed)
        start.renew()
        try:
            yield
        finally:
            if own := self._own:
                reached = {id(node.value) for node in own.nodes}
                holders = (part.holder.value for part in changed if shapes_in(part.start) or isinstance(part, Values))
                self._shares_changes = any(id(holder) in reached for holder in holders)
                self.has_changed = _array_marks(own) != self._marks or any(map(_is_number, own.changed()))
                self._left_gradients = _has_gradients(own)
                if self.has_changed or self._left_gradients or self.must_begin_anew:
                    rewind(own.changed())
                    own.renew()
            self._own = None
            rewind(start.changed())
            start.renew()
            put_back()

    def watch(self, call: Callable[[], object], declared: Iterable[torch.Tensor]) -> Snapshot:
        """Take a snapshot of what the reference's call reaches, within `guard`."""
        self._own = _snapshot_of(call, declared, self._context.groups.size)
        self._own.keep_spares()
        self._marks = _array_marks(self._own)
        return self._own

    def finds_state(
        self, stepping: Callable[[], contextlib.AbstractContextManager[Stepper]], before: Tensors, draw: int
    ) -> bool:
        """Tell, after the first call, whether the reference leaves gradients or changes its state anew in each call.

        Scratch space ends up the same after two calls on the same values, and a counter is state if the answer
        follows it.
        """
        any_rank = self._context.any_rank
        keeps_state = any_rank(self._left_gradients)
        if not keeps_state and any_rank(self.has_changed):
            marks = []
            with stepping() as stepper:
                for _ in range(2):
                    stepper.load(before)
                    answer = _answer_marks(stepper.step(draw), stepper.tensors)
                    marks.append((answer, _array_marks(stepper.start)))
            keeps_state = any_rank(marks[0] != marks[1])
        self.is_needed = keeps_state or self._shares_changes or self.must_begin_anew
        if not self.is_needed:
            self._ours.start.spares.clear()
        return keeps_state

    def kept(self, returned: Any) -> Any:
        """Give a result in a form that the end of `guard` leaves alone."""
        parts = self._own.changed() if self._own else []
        return copy_of(returned) if parts and _would_undo(returned, parts) else returned


def _snapshot_of(call: Callable[[], object], declared: Iterable[torch.Tensor], n_ranks: int) -> Snapshot:
    """Take a snapshot of what a reference's call reaches, or an empty one if that is too much."""
    try:
        return Snapshot({"": call}, declared, n_ranks)
    except TooLarge:  # the code's own then shows whether later calls are right
        return Snapshot({})


def _array_marks(snapshot: Snapshot) -> dict[str, object]:
    """Sum up each array and generator of a state, by its path. Single numbers, such as counters, are left out."""
    nodes = snapshot.walk()
    marks = {f"{part.path} {index}": part.mark() for index, part in enumerate(snapshot.draws)}
    for node in nodes:
        if is_donatable(node.value) and not is_donated(node.value):
            marks[node.path] = mark_of(to_tensor(node.value))
    for node, buffer in snapshot.private_buffers(nodes):
        if math.prod(buffer.shape) > 1 or getattr(buffer, "requires_grad", False):
            marks[node.path] = mark_of(buffer)
    return marks


def _is_number(part: Part) -> bool:
    """Whether a part of a state began as a single number, such as a position."""
    return type(part.start) in (int, float) or getattr(part.start, "shape", None) in ((), (1,))


def _answer_marks(returned: object, tensors: Tensors) -> list[object]:
    numbers = [repr(node.value) for node in reach(returned) if type(node.value) in (int, float)]
    return [*numbers, *map(mark_of, [*arrays_in(returned), *tensors.values()])]


def _has_gradients(snapshot: Snapshot) -> bool:
    """Whether calls have left a gradient in any weights of a state."""
    tensors = (part.buffer for part in snapshot.values if isinstance(part.buffer, torch.Tensor))
    return any(tensor.is_leaf and tensor.grad is not None for tensor in tensors)


def _would_undo(returned: object, parts: list[Part]) -> bool:
    """Whether putting these parts back would change a result."""
    holders = {id(part.holder.value) for part in parts}
    buffers = [part.buffer for part in parts if isinstance(part, Values)]
    is_held = any(id(node.value) in holders for node in reach(returned))
    return is_held or shares_memory(arrays_in(returned), arrays_in(buffers))


def perturb(snapshot: Snapshot, change: Change) -> None:
    """Make a change to each array of a state."""
    for part in snapshot.values:
        if isinstance(part.buffer, torch.Tensor):
            part.write(change(part.read()))
        elif part.buffer.dtype.kind == "f":
            part.write(change(torch.from_numpy(part.read())).numpy())
