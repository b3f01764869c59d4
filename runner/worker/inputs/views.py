"""Views of a case's tensors, and the tensors behind a value.

An argument may be derived from a tensor, as x.T.contiguous() is, and must then follow when that gets new values. It
may also be a CuPy or NumPy array over the tensor's memory.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from runner.errors import BadValue, shorten
from runner.expressions import Scope, names_in
from runner.worker.inputs.memory import is_out_of_memory
from runner.worker.state import PLAIN, is_array, nodes

_INTERFACES = ("__dlpack__", "__cuda_array_interface__", "__array_interface__")
_NO_INTERFACE = "it has neither DLPack nor an array interface"


def _in_order(key: Any) -> tuple[int, str]:
    return (key, "") if type(key) is int else (-1, str(key))


def tensors_in(value: Any) -> list[torch.Tensor]:
    """List the tensors in a nested value. Those of a dict come in the order of their keys, however it was filled."""
    tensors = [node for node in nodes(value) if isinstance(node.value, torch.Tensor)]
    tensors.sort(key=lambda node: list(map(_in_order, node.keys())))
    return [node.value for node in tensors]


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor without the repeats that expand() makes, which cannot be written to."""
    return tensor.detach()[tuple(slice(0, 1 if stride == 0 else None) for stride in tensor.stride())]


def memory_of(tensor: torch.Tensor) -> int | None:
    """Return the address of a tensor's storage, which all its views share, or None where that cannot be told."""
    try:
        return tensor.untyped_storage().data_ptr() or None
    except RuntimeError:  # a sparse tensor has no storage, and a subclass may hide its own
        return None


def shares_memory(some: Iterable[torch.Tensor], others: Iterable[torch.Tensor]) -> bool:
    return bool((set(map(memory_of, some)) & set(map(memory_of, others))) - {None})


def _update_in_place(old: Any, new: Any) -> bool:
    """Give `old` the values of `new` without moving it. Return False if that cannot be done."""
    if isinstance(old, list | tuple):
        return isinstance(new, list | tuple) and len(old) == len(new) and all(map(_update_in_place, old, new))
    if not isinstance(old, torch.Tensor):
        same = old == new
        return isinstance(same, bool) and same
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
    """A value that an expression made from tensors."""

    expression: str
    value: Any
    reads: set[str]  # the names of tensors
    evaluate: Callable[[], Any]

    def refresh(self) -> bool:
        """Evaluate the expression again, into the same memory. Return False if that cannot be done."""
        return _update_in_place(self.value, self.evaluate())


class RecordingScope(Scope):
    """A scope that remembers each value that it derives from a tensor."""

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
        """Yield each derived tensor that has memory of its own, with a name for it and the tensors that it reads."""
        named = {memory_of(tensor) for tensor in self._tensors.values()}
        taken: set[str] = set()
        for derived in self.derived:
            for tensor in tensors_in(derived.value):
                if is_dense(tensor) and tensor.numel() and memory_of(tensor) not in named and 0 not in tensor.stride():
                    name = derived.expression
                    if name in taken:
                        name = f"{name} ({len(taken)})"
                    taken.add(name)
                    yield name, tensor, derived.reads


def _as_array(tensor: torch.Tensor, arrays: str) -> Any:
    """View a tensor as a NumPy or CuPy array."""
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
    """Convert each tensor and dtype in `value` for the library that `arrays` names: torch, numpy or cupy."""
    if arrays == "torch":
        return value
    if isinstance(value, torch.Tensor):
        return _as_array(value, arrays)
    if value is torch.bfloat16 and arrays == "cupy":  # CuPy has it from ml_dtypes, and NumPy alone does not
        return _as_array(torch.empty(1, dtype=value, device="cuda"), arrays).dtype
    if isinstance(value, torch.dtype):
        return _as_array(torch.empty(0, dtype=value, device="cpu"), "numpy").dtype
    if type(value) in (list, tuple):
        return type(value)(hand_over(item, arrays) for item in value)
    if isinstance(value, dict):
        return {key: hand_over(item, arrays) for key, item in value.items()}
    return value


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    """Make a tensor of an array. A dtype that torch lacks gives way to the nearest that holds its values."""
    dtype = array.dtype
    if dtype.type.__module__ == "ml_dtypes":  # JAX's narrow ones
        nearest = torch.int8 if "int" in dtype.name else torch.bfloat16
        is_torchs = dtype.name.startswith("float8") and hasattr(torch, dtype.name)
        return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, dtype.name) if is_torchs else nearest)
    if dtype.kind not in "biufcmM":
        raise BadValue(f"an array of dtype {dtype} holds no numbers to compare. Return a list, or set check.ignore")
    others = dict.fromkeys("mM", np.int64) | {"g": np.float64, "G": np.complex128}
    return torch.from_numpy(array.astype(others.get(dtype.char, dtype.newbyteorder("=")), copy=False))


def has_interface(value: Any) -> bool:
    """Whether a value offers its memory by DLPack, or by NumPy's or CUDA's array interface."""
    kind = type(value)
    if kind in PLAIN or issubclass(kind, type):
        return False
    own: Mapping[str, Any] = {}
    with contextlib.suppress(AttributeError):
        own = object.__getattribute__(value, "__dict__")
    return any(name in own or hasattr(kind, name) for name in _INTERFACES)


def holds_array(value: Any) -> bool:
    """Whether a part of a result is an array of any library."""
    return is_array(value) or has_interface(value)


def view_of(array: Any) -> torch.Tensor:
    """View another library's array as a tensor over the same memory. Raise BadValue if no interface gives one."""
    readers: list[Callable[[Any], torch.Tensor]] = [
        from_dlpack,
        torch.as_tensor,
        lambda value: from_dlpack(np.asarray(value)),
    ]
    why = _NO_INTERFACE
    for name, read in zip(_INTERFACES, readers, strict=True):
        try:
            if hasattr(array, name) and not _runs_backwards(array):
                return read(array)
        except Exception as error:  # another library may refuse in any way
            if is_out_of_memory(error):
                raise
            why = shorten(error, 200)
    raise unreadable(type(array), "it has a negative stride" if _runs_backwards(array) else why)


def _as_numpy(array: Any) -> np.ndarray | None:
    """View an array by DLPack, if NumPy can: it reads only the host's memory, and not every dtype."""
    with contextlib.suppress(Exception):  # another library may refuse in any way
        return np.from_dlpack(array)
    return None


def _runs_backwards(array: Any) -> bool:
    """Whether an array has a negative stride, for which torch would end the process."""
    strides = getattr(array, "strides", None)
    for name in _INTERFACES[1:] if strides is None else ():
        with contextlib.suppress(Exception):  # it lies on the other sort of device
            strides = getattr(array, name)["strides"]
    if strides is None and (on_host := _as_numpy(array)) is not None:
        strides = on_host.strides
    return any(stride < 0 for stride in strides or ())


def unreadable(kind: type, why: str = _NO_INTERFACE) -> BadValue:
    return BadValue(
        f"the values of a {kind.__module__}.{kind.__qualname__} cannot be read: {why}. Return a tensor or a NumPy array"
    )


def _is_masked(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and bool(np.any(getattr(value, "mask", False)))


def to_tensor(value: Any) -> torch.Tensor:
    """Convert what a function returned to a tensor. A Python float keeps its 64 bits."""
    if isinstance(value, torch.Tensor):
        return value
    if _is_masked(value):  # what lies under a mask is no part of the answer, but the mask is
        data = value.astype(np.int8) if value.dtype == bool else value
        return to_tensor(data.filled(np.iinfo(data.dtype).max if data.dtype.kind in "iu" else -np.inf))
    if isinstance(value, np.ndarray | np.generic | bool | int | float | complex):
        return _from_numpy(np.array(value, order="C"))  # a copy: torch takes no negative strides
    if str(getattr(value, "dtype", "")).startswith("key<"):  # a random key of JAX's
        return to_tensor(sys.modules["jax"].random.key_data(value))
    if not holds_array(value):
        raise BadValue(f"the function returned {shorten(value)}, which is no tensor, array or number")
    try:
        return view_of(value.copy() if hasattr(value, "copy") and _runs_backwards(value) else value)
    except BadValue:
        if (on_host := _as_numpy(value)) is not None:
            return to_tensor(on_host)
        # Not through any `__array__`, which may drop a table's labels, or do work that the call has left undone.
        if not (hasattr(value, "__array_interface__") or hasattr(value, "block_until_ready")):
            raise
    return _from_numpy(np.array(value, order="C"))  # it has a layout or a dtype that DLPack or torch lacks
