"""Arguments that are worked out from tensors, such as x.T.contiguous(), and keeping them in step with those.

Tensors as CuPy or NumPy arrays over the same memory, and back.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from runner.errors import BadValue, shorten
from runner.expressions import Scope, names_in


def opened(value: Any) -> Any:
    """An object that holds tensors, such as a dataclass, as a dict of its fields. Anything else stays as it is."""
    if isinstance(value, torch.Tensor | torch.nn.Module | type | dict | list | tuple) or hasattr(value, "shape"):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    fields = dict(value) if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return fields if any(isinstance(field, torch.Tensor) for field in fields.values()) else value


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Those of a dict come in the order of their keys, however it was filled."""
    value = opened(value)
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in [value[key] for key in sorted(value, key=str)] if isinstance(value, dict) else value:
            yield from tensors_in(item)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def memory_of(tensor: torch.Tensor) -> int | None:
    """The same for tensors that share their memory. None where that cannot be told."""
    try:
        return tensor.untyped_storage().data_ptr() or None
    except RuntimeError:  # a sparse tensor has no storage, and a subclass may hide its own
        return None


def shares_memory(some: Iterable[torch.Tensor], others: Iterable[torch.Tensor]) -> bool:
    return bool((set(map(memory_of, some)) & set(map(memory_of, others))) - {None})


def _follow(old: Any, new: Any) -> bool:
    """Give `old` the values of `new`, where it is. False if that cannot be done."""
    if isinstance(old, list | tuple):
        return isinstance(new, list | tuple) and len(old) == len(new) and all(map(_follow, old, new))
    if not isinstance(old, torch.Tensor):
        return isinstance(same := old == new, bool) and same
    if not (isinstance(new, torch.Tensor) and is_dense(old) and old.shape == new.shape):
        return False
    if memory_of(old) == memory_of(new):
        return (old.data_ptr(), old.stride()) == (new.data_ptr(), new.stride())
    try:
        old.data.copy_(new.detach())
    except RuntimeError:  # its elements overlap, as after expand()
        return False
    return True


class Derived(NamedTuple):
    expression: str
    value: Any
    reads: set[str]  # the names of tensors
    evaluate: Callable[[], Any]

    def refresh(self) -> bool:
        return _follow(self.value, self.evaluate())


class RecordingScope(Scope):
    """Remembers each value that it works out from a tensor."""

    def __init__(
        self, names: Mapping[str, Any], native: Callable[[Any], Any], derived: list[Derived] | None = None
    ) -> None:
        super().__init__(names, native)
        self._tensors = {name: value for name, value in names.items() if isinstance(value, torch.Tensor)}
        self._plain = Scope(names, native)
        self.derived = [] if derived is None else derived

    def evaluate(self, expression: Any) -> Any:
        value = super().evaluate(expression)
        if isinstance(expression, str) and (reads := names_in(expression) & self._tensors.keys()):
            self.derived.append(Derived(expression, value, reads, partial(self._plain.evaluate, expression)))
        return value

    def with_defaults(self, names: Mapping[str, Any]) -> Scope:
        return RecordingScope({**names, **self.names}, self._native, self.derived)

    def copies(self) -> Iterator[tuple[str, torch.Tensor, set[str]]]:
        """Each derived tensor that has memory of its own, with a name for it and the tensors that it is made from."""
        named = {memory_of(tensor) for tensor in self._tensors.values()}
        taken: set[str] = set()
        for each in self.derived:
            for tensor in tensors_in(each.value):
                if is_dense(tensor) and tensor.numel() and memory_of(tensor) not in named and 0 not in tensor.stride():
                    name = each.expression if each.expression not in taken else f"{each.expression} ({len(taken)})"
                    taken.add(name)
                    yield name, tensor, each.reads


def _view(tensor: torch.Tensor, arrays: str) -> Any:
    # A copy would hide the function's writes from the check, and time it on another device.
    if tensor.is_cuda != (arrays == "cupy"):
        cure = "set device: cpu" if arrays == "numpy" else "it needs a GPU"
        raise BadValue(f"arrays: {arrays} cannot share a tensor on {tensor.device}; {cure}")
    try:
        if arrays == "numpy":
            return tensor.detach().numpy()
        import cupy

        return cupy.from_dlpack(tensor.detach())
    except (TypeError, NotImplementedError) as error:
        raise BadValue(f"{arrays} has no {tensor.dtype} ({error}). Use another dtype, or arrays: torch") from None


def hand_over(value: Any, arrays: str) -> Any:
    """`value` with each tensor and dtype in it as the library named by `arrays` takes them."""
    if arrays == "torch":
        return value
    if isinstance(value, torch.Tensor):
        return _view(value, arrays)
    if value is torch.bfloat16 and arrays == "cupy":  # CuPy has it from ml_dtypes, and NumPy alone does not
        return _view(torch.empty(1, dtype=value, device="cuda"), arrays).dtype
    if isinstance(value, torch.dtype):
        return _view(torch.empty(0, dtype=value, device="cpu"), "numpy").dtype
    if type(value) in (list, tuple):
        return type(value)(hand_over(item, arrays) for item in value)
    if isinstance(value, dict):
        return {key: hand_over(item, arrays) for key, item in value.items()}
    return value


def to_tensor(value: Any) -> torch.Tensor:
    """What a function returned, for checking. A Python float keeps its 64 bits."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic | bool | int | float | complex):
        return torch.from_numpy(np.array(value, order="C"))  # a copy: torch takes no negative strides
    if hasattr(value, "__dlpack__"):
        backwards = any(stride < 0 for stride in getattr(value, "strides", ()))
        return from_dlpack(value.copy() if backwards else value)
    raise BadValue(f"the function returned {shorten(value)}, which is no tensor, array or number")
