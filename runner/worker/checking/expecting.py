"""The value of an `expect` expression, in float64 or int64: at once, in slices, or on the host, as memory allows."""

import ast
from collections.abc import Callable, Iterator
from typing import Any

import torch

from runner.errors import BadValue
from runner.expressions import names_in
from runner.worker.checking.pieces import Analysis, Cut
from runner.worker.checking.slices import Slices, widen
from runner.worker.workloads.bits import PACKED_FP4, Tensors
from runner.worker.workloads.room import SMALL_BYTES, NoRoom, free_bytes, is_out_of_memory
from runner.worker.workloads.tensors import Inputs

Change = Callable[[torch.Tensor], torch.Tensor]
SLICE_BYTES = 2**30
_GUESSED_COPIES = 3  # of the inputs, for an expression whose steps are not known


def _matmul(left: Any, right: Any) -> Any:
    """A GPU has no integer product, and the host's is slow. float64 is exact while the sums stay below 2**53."""
    if all(isinstance(side, torch.Tensor) and side.dtype == torch.int64 and side.numel() for side in (left, right)):
        wide_left, wide_right = left.double(), right.double()
        if left.shape[-1] * float(wide_left.abs().max()) * float(wide_right.abs().max()) < 2**53:
            return (wide_left @ wide_right).long()
    return left @ right


class Expectation:
    def __init__(self, expression: Any, inputs: Inputs, before: Tensors) -> None:
        self._expression, self._inputs = expression, inputs
        self._used = {name: before[name] for name in sorted(inputs.reads(expression))}
        self._slice_bytes: int | None = None

    def _evaluate_on(self, place: str, tensors: Tensors, change: Change) -> Any:
        scope = self._inputs.plain_scope({name: change(tensor.to(place)) for name, tensor in tensors.items()})
        scope.operators = {**scope.operators, ast.MatMult: _matmul}
        return scope.evaluate(self._expression)

    def _evaluate(self, tensors: Tensors, needed_bytes: int, change: Change) -> Any:
        """On the case's device, and on the host if that lacks the memory or the operation."""
        context, failure = self._inputs.context, None
        for place in dict.fromkeys([context.device.name, "cpu"]):
            if place == "cpu" and needed_bytes > SMALL_BYTES and needed_bytes > free_bytes(place, context.team.size):
                break
            try:
                return self._evaluate_on(place, tensors, change)
            except (BadValue, RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    failure = str(error)  # and not the error, which holds on to the tensors
                    if "not implemented for" not in failure:
                        raise
        if failure:
            raise BadValue(failure)
        raise NoRoom(f"working out `expect` takes about {needed_bytes / 2**30:,.1f} GiB")

    def _analyse(self) -> tuple[int, Cut | None]:
        # The analysis knows a tensor only by its own name and its own shape.
        names, groups = names_in(self._expression), self._inputs.groups
        is_plain = all(groups.get(name, [name]) == [name] for name in names)
        is_packed = any(each.dtype == PACKED_FP4 for each in self._used.values())
        if isinstance(self._expression, str) and is_plain and not is_packed:
            analysis = Analysis(self._expression, {name: tuple(tensor.shape) for name, tensor in self._used.items()})
            if analysis.known:
                return analysis.whole_bytes, analysis.best_cut()
        return _GUESSED_COPIES * 8 * sum(tensor.numel() for tensor in self._used.values()), None

    def _fitting_bytes(self, whole_bytes: int) -> int:
        """Asked once, so that every value of this expression is cut in the same places."""
        if self._slice_bytes is None:
            context, self._slice_bytes = self._inputs.context, SLICE_BYTES
            if whole_bytes > SMALL_BYTES:
                room_bytes = free_bytes(context.device.name, context.team.size) // 4
                self._slice_bytes = min(SLICE_BYTES, max(SMALL_BYTES, room_bytes))
        return self._slice_bytes

    def value(self, change: Change = widen) -> Any:
        """What the expression gives once `change` is made to each tensor; for a large result, its Slices."""
        whole_bytes, cut = self._analyse()
        slice_bytes = self._fitting_bytes(whole_bytes)
        if cut is None or whole_bytes <= slice_bytes:
            return self._evaluate(self._used, whole_bytes, change)
        size = cut.shape[cut.dim]
        step = max(1, size * slice_bytes // cut.cut_bytes)

        def one(start: int, length: int) -> Any:
            parts = {name: self._used[name].narrow(dim, start, length) for name, dim in cut.dims.items()}
            return self._evaluate({**self._used, **parts}, cut.kept_bytes + cut.cut_bytes * length // size, change)

        def slices() -> Iterator[tuple[int, torch.Tensor]]:
            return ((start, one(start, min(step, size - start))) for start in range(0, size, step))

        return Slices(cut.shape, cut.dim, slices, one(0, 1).dtype)
