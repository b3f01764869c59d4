"""The answers of a reference that a process without any candidate has worked out, for all candidates of a case.

Each is a file that is named by all that went into it, so a candidate that asks for another finds none.
It then calls the reference itself, as it does to explain a wrong answer, and where the reference keeps a state.
"""

import contextlib
import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from runner.worker.check.outputs import arrays_in
from runner.worker.inputs.bits import Tensors, bits_of, same_bits
from runner.worker.inputs.views import is_dense, shares_memory

_MOST_BYTES = 2**29  # of tensors that are hashed or read for one case. Beyond, a call of the reference is quicker
_FREE_TIMES = 8  # the size of an answer, that the disk must have


class _Entry(NamedTuple):
    """What one call of the reference returned, and did to its tensors."""

    returned: Any
    touched: Tensors  # that it wrote to, or that its result lies in
    gradients: Tensors
    ignores_outputs: bool


class Question(NamedTuple):
    """A call of the reference that is about to be made."""

    file: Path
    before: Tensors  # copies, in the process that stores the answers


class SharedAnswers:
    """The folder of one case's answers. Only the process that `stores` adds to it."""

    def __init__(self, folder: str, stores: bool) -> None:
        self._folder, self._stores = Path(folder), stores
        self._spent_bytes = 0
        # Known from the first answer, in which they held NaN. Later they hold what the candidate has left.
        self._ignores_outputs: bool | None = None

    def question(self, tensors: Tensors, outputs: Iterable[str], others: object) -> Question | None:
        """Name a call by its tensors and by whatever else it depends on. None if its answer is not to be shared."""
        if self._spent_bytes > _MOST_BYTES or not all(map(is_dense, tensors.values())):
            return None
        unread = {name for name in outputs if self._ignores_outputs and tensors[name].is_floating_point()}
        digest = hashlib.sha256(repr(others).encode())
        for name, tensor in tensors.items():
            digest.update(repr((tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad)).encode())
            if name not in unread:
                # Of a copy, since memory that NumPy has once viewed can never be resized.
                digest.update(bits_of(tensor).to("cpu", copy=True).contiguous().numpy().data)
                self._spent_bytes += tensor.nbytes
        before = {name: tensor.detach().clone() for name, tensor in tensors.items()} if self._stores else {}
        return Question(self._folder / digest.hexdigest(), before)

    def recall(self, question: Question, tensors: Tensors) -> tuple[Any] | None:
        """Give what the call returned, and leave `tensors` as it did. None if it is not known."""
        try:
            entry = _Entry(*torch.load(question.file, weights_only=False))
        except FileNotFoundError:
            return None
        self._spent_bytes += question.file.stat().st_size
        self._ignores_outputs = entry.ignores_outputs
        names = list(tensors)  # a candidate may have other names for them
        for index, tensor in entry.touched.items():
            tensors[names[int(index)]] = tensor
        for index, gradient in entry.gradients.items():
            tensors[names[int(index)]].grad = gradient
        return (entry.returned,)

    def store(self, question: Question, returned: Any, tensors: Tensors) -> None:
        """Keep an answer, if there is room for it and it can be pickled."""
        if not self._stores:
            return
        arrays, touched, gradients = arrays_in(returned), {}, {}
        written = []
        for index, (name, tensor) in enumerate(tensors.items()):
            if is_written := not same_bits(tensor, question.before[name]):
                written.append(tensor)
            if is_written or shares_memory(arrays, [tensor]):
                touched[str(index)] = tensor
            if tensor.is_leaf and tensor.grad is not None:
                gradients[str(index)] = tensor.grad
        if self._ignores_outputs is None:
            values = [array for array in (*arrays, *written) if is_dense(array)]
            self._ignores_outputs = not any(bool((array != array).any()) for array in values)
        size_bytes = sum(array.nbytes for array in (*arrays, *touched.values(), *gradients.values()) if is_dense(array))
        self._spent_bytes += size_bytes
        draft = question.file.with_suffix(".part")
        with contextlib.suppress(Exception):  # a candidate then asks the reference itself
            if shutil.disk_usage(self._folder).free > _FREE_TIMES * size_bytes:
                torch.save(tuple(_Entry(returned, touched, gradients, self._ignores_outputs)), draft)
                torch.load(draft, weights_only=False)
                draft.rename(question.file)
        draft.unlink(missing_ok=True)
