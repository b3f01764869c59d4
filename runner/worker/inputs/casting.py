"""What a `dtype` axis does to tensors that the user's code has made."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from runner.results.warnings import CaseWarning, warning
from runner.units import abridged
from runner.worker.inputs.views import is_dense, memory_of

_HALVES = (torch.float16, torch.bfloat16)


def is_castable(dtype: torch.dtype) -> bool:
    """Whether a dtype holds plain real numbers. A float of one byte is quantised or packed, and needs its scales."""
    return dtype.is_floating_point and dtype.itemsize > 1


def replaced_dtypes(tensors: Collection[torch.Tensor], dtype: torch.dtype) -> set[torch.dtype]:
    """The dtypes among `tensors` whose place the axis takes. The others are their author's choice.

    16 bits are never a default. So where the operands have them, a wider tensor beside them is wider on purpose.
    """
    floats = [tensor for tensor in tensors if is_castable(tensor.dtype)]
    matrices = [tensor for tensor in floats if isinstance(tensor, torch.nn.Parameter) and tensor.dim() > 1]
    sizes = Counter[torch.dtype]()
    for tensor in matrices or floats:
        sizes[tensor.dtype] += tensor.numel()
    present = {tensor.dtype for tensor in floats} - {dtype}
    if sizes.keys().isdisjoint(_HALVES):
        return present
    if dtype in sizes and (dtype in _HALVES or sizes[dtype] == max(sizes.values())):
        return set()
    return {other for other in present if other.itemsize <= max(dtype.itemsize, 2)}


def _saturated(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast values so that each finite one stays finite."""
    limits = torch.finfo(dtype)
    if limits.max >= torch.finfo(values.dtype).max or values.is_meta or not values.numel():
        return values.to(dtype)
    low, high = values.aminmax()
    if limits.min <= float(low) and float(high) <= limits.max:
        return values.to(dtype)
    values = values.to(torch.promote_types(values.dtype, torch.float32))  # bfloat16 rounds float16's limit up
    has_infinity = torch.tensor(torch.inf).to(dtype).float().isinf().item()
    return torch.where(values.isinf() & has_infinity, values, values.clamp(limits.min, limits.max)).to(dtype)


def cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast values so that they lose only precision: a mask stays finite, and an epsilon stays above zero."""
    result = _saturated(values.detach(), dtype)
    if _vanishes(values, dtype):
        limits = torch.finfo(dtype)
        result.copy_(values.detach().sign() * limits.smallest_normal * limits.eps)
    return result


def _vanishes(values: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a tensor that is not all zeros would become so."""
    if values.is_meta or not values.numel():
        return False
    limits = torch.finfo(dtype)
    low, high = map(float, values.detach().aminmax())
    return 0 < max(-low, high) <= limits.smallest_normal * limits.eps / 2


def range_warnings(name: str, values: torch.Tensor, dtype: torch.dtype) -> list[CaseWarning]:
    """Warn of values that `cast` moves into the dtype's range. One very low value is a mask's, and means the same."""
    if values.is_meta or not values.numel():
        return []
    values, limit = values.detach(), torch.finfo(dtype).max
    low, high = map(float, values.aminmax())
    is_mask = True
    if not -limit <= low <= high <= limit:
        beyond = values[values.isfinite() & (values.double().abs() > limit)].unique().tolist()
        is_mask = len(beyond) <= 1 and all(value < 0 or value == torch.finfo(values.dtype).max for value in beyond)
    if is_mask and not _vanishes(values, dtype):
        return []
    return [warning("cast_clamped", name=name, dtype=str(dtype).removeprefix("torch."))]


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and type(tensor.data) is torch.Tensor and memory_of(tensor) is not None


class _CarefulCast(TorchFunctionMode):
    """A mode in which `Tensor.to(dtype)` casts only some dtypes, and tensors that shared memory go on doing so.

    The module's own `to` runs under it, since its author may have overridden that.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], replaced: set[torch.dtype], dtype: torch.dtype) -> None:
        self._replaced, self._dtype = replaced, dtype
        self._users = Counter(memory_of(tensor) for tensor in tensors if _is_plain(tensor))
        self._shared: dict[int | None, tuple[torch.Tensor, torch.Tensor]] = {}  # the old one keeps its address taken

    def is_tied(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor shares its memory with one that was cast."""
        return memory_of(tensor) in self._shared

    def convert(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_plain(tensor):
            return tensor.to(self._dtype)
        if self._users[memory := memory_of(tensor)] < 2:
            return cast(tensor, self._dtype)
        if memory not in self._shared:
            whole = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
            self._shared[memory] = whole, cast(whole, self._dtype)
        return self._shared[memory][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.Tensor.to or not any(value is self._dtype for value in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        return self.convert(args[0]) if args[0].dtype in self._replaced else args[0]


def _attributes(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str, torch.Tensor]]:
    """Yield each tensor that is a plain attribute, which `Module.to` passes by: its path, owner, name and itself."""
    for prefix, owner in module.named_modules():
        for name, value in list(vars(owner).items()):
            if isinstance(value, torch.Tensor):
                yield f"{prefix}.{name}".lstrip("."), owner, name, value


def cast_module(module: torch.nn.Module, dtype: torch.dtype) -> list[CaseWarning] | None:
    """Convert a module to a dtype in place, and give the warnings. None says that it was left as it is."""
    weights: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    weights |= module.named_buffers(remove_duplicate=False)
    attributes = {path: tensor for path, _, _, tensor in _attributes(module)}
    has_weights = any(is_castable(tensor.dtype) for tensor in weights.values())
    deciding = weights if has_weights else attributes
    replaced = replaced_dtypes(deciding.values(), dtype)
    if dtype == torch.float32 and replaced == {torch.float64} and any(t.dtype == dtype for t in deciding.values()):
        return None  # a float32 module with a float64 table
    if not replaced:
        return None

    warnings = []
    for name, tensor in deciding.items():
        if tensor.dtype in replaced and _is_plain(tensor):
            warnings += range_warnings(name, tensor, dtype)
    mode = _CarefulCast([*weights.values(), *attributes.values()], replaced, dtype)
    del weights, deciding  # so that each old buffer is freed as it is replaced
    with mode:
        module.to(dtype)
    left = []
    for path, owner, name, tensor in _attributes(module):
        if tensor.dtype not in replaced:
            continue
        if has_weights and not mode.is_tied(tensor):
            left.append(path)
        else:
            vars(owner)[name] = mode.convert(tensor).requires_grad_(tensor.requires_grad)
    if left:
        warnings.append(warning("not_cast", names=abridged(left, 3), dtype=str(dtype).removeprefix("torch.")))
    return warnings
