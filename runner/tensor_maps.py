"""Tensor maps, which describe a tensor and a box of it to the GPU's copy engine (TMA), and the driver's rules for them.

The rules are those that cuda.h gives for cuTensorMapEncodeTiled. A tensor here may be torch's, or the planner's
stand-in for one.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from runner.dtypes import parse_dtype
from runner.errors import BadValue, Unfit, shorten

MAP_TYPES = ("CUtensorMap_st", "CUtensorMap")
MAP_BYTES = 128
FIRST_CAPABILITY = 90
_ALIGNMENT_BYTES = 16
_MAX_DIMS = 5
_MAX_SIZE = 2**32
_MAX_STRIDE_BYTES = 2**40 - 1
_MAX_BOX_SIZE = 256
_MAX_BOX_BYTES = 227 * 1024  # the most shared memory that a block has on any GPU
# In the order of the driver's enums.
SWIZZLES = (0, 32, 64, 128)
L2_PROMOTIONS = (0, 64, 128, 256)
PADDINGS = ("zero", "nan")


class TensorMap(NamedTuple):
    """A tensor, and the box of it that one copy moves.

    It is a tuple, so that whatever follows the tensors in an argument finds this one's.
    """

    tensor: Any
    box: tuple[int, ...]  # in torch's order of dimensions
    swizzle: int = 0
    l2_promotion: int = 0
    padding: str = "zero"

    def __repr__(self) -> str:
        return "a tensor map"

    @property
    def element_bytes(self) -> int:
        return parse_dtype(self.tensor.dtype).size_bytes


def offset_bytes(tensor: Any) -> int:
    """How far a view starts into its allocation, which is itself aligned for any type."""
    return int(tensor.storage_offset()) * parse_dtype(tensor.dtype).size_bytes


def _violations(descriptor: TensorMap) -> Iterator[str]:
    """Yield the broken rules that hold for every tensor map, whether the driver or Triton makes it."""
    shape, strides = list(descriptor.tensor.shape), list(descriptor.tensor.stride())
    if not all(1 <= size <= _MAX_SIZE for size in shape):
        yield f"each size of its tensor must be from 1 to 2**32, and the shape is {shape}"
    if strides[-1] != 1:
        yield f"the last dimension of its tensor must be contiguous, and the strides are {strides}"
    for stride_bytes in (stride * descriptor.element_bytes for stride in strides[:-1]):
        if stride_bytes % _ALIGNMENT_BYTES or stride_bytes > _MAX_STRIDE_BYTES:
            yield (
                f"each stride but the last must be a multiple of 16 bytes and below 2**40, and one is "
                f"{stride_bytes:,} bytes. Pad the rows with the tensor's `layout`"
            )
    if (offset := offset_bytes(descriptor.tensor)) % _ALIGNMENT_BYTES:
        yield f"its tensor must be aligned to 16 bytes, and this view starts {offset:,} bytes into its memory"


def _row_violations(descriptor: TensorMap) -> Iterator[str]:
    if (row_bytes := descriptor.box[-1] * descriptor.element_bytes) % _ALIGNMENT_BYTES:
        yield f"the last dimension of its box must be a multiple of 16 bytes, and is {row_bytes:,} bytes"


def driver_violations(descriptor: TensorMap) -> Iterator[str]:
    """Yield the broken rules that hold only for a CUtensorMap.

    Triton splits a box that is too large, and chooses the swizzle itself.
    """
    yield from _row_violations(descriptor)
    if max(descriptor.box) > _MAX_BOX_SIZE:
        yield f"each size of its box may be {_MAX_BOX_SIZE} at most, and the box is {list(descriptor.box)}"
    if descriptor.swizzle and (row_bytes := descriptor.box[-1] * descriptor.element_bytes) > descriptor.swizzle:
        yield (
            f"with swizzle={descriptor.swizzle} the last dimension of its box may have {descriptor.swizzle} bytes "
            f"at most, and has {row_bytes:,}"
        )
    if (box_bytes := math.prod(descriptor.box) * descriptor.element_bytes) > _MAX_BOX_BYTES:
        yield f"its box must fit in shared memory, and has {box_bytes:,} bytes"


def triton_violations(descriptor: TensorMap, may_be_tuned: bool) -> Iterator[str]:
    """Yield the broken rules that hold for Triton's descriptors.

    A box of ones is Triton's usual stand-in for one that the autotuner sets.
    """
    if set(descriptor.box) != {1}:
        yield from _row_violations(descriptor)
    elif not may_be_tuned:
        yield "a box of ones only stands in for one that a triton.Config's pre_hook sets, and the kernel has none"
    if any(size & (size - 1) for size in descriptor.box):
        yield f"in Triton each size of its box must be a power of two, and the box is {list(descriptor.box)}"


def refuse_violations(violations: Iterator[str], key: tuple[str, ...] = ()) -> None:
    """Raise Unfit for the first violation, if there is one."""
    if violation := next(violations, None):
        raise Unfit(f"the tensor map cannot be made: {violation}", key)


def _choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if isinstance(value, bool) or value not in choices:
        raise BadValue(f"tensor_map's {name} is one of {', '.join(map(repr, choices))}, not {shorten(value)}")
    return choices[choices.index(value)]


def tensor_map(tensor: Any, box: Any, swizzle: Any = 0, l2_promotion: Any = 0, padding: Any = "zero") -> TensorMap:
    """Make a TensorMap, as the function of this name in expressions does."""
    if not hasattr(tensor, "shape"):
        raise BadValue(f"tensor_map takes a tensor first, not {shorten(tensor)}")
    dims, dtype = len(tensor.shape), parse_dtype(tensor.dtype)
    if not 1 <= dims <= _MAX_DIMS:
        raise BadValue(f"a tensor map has 1 to {_MAX_DIMS} dimensions, and the tensor has {dims}")
    sizes = list(box) if isinstance(box, list | tuple) else [box]
    if len(sizes) != dims or not all(type(size) in (int, float) and size >= 1 and size % 1 == 0 for size in sizes):
        raise BadValue(
            f"the box of a tensor map needs a whole number from 1 for each dimension of {list(tensor.shape)}, "
            f"not {shorten(box)}"
        )
    if dtype.family == "complex":
        raise BadValue(f"there is no tensor map of {dtype}. Use .view() for the same bytes as floats")
    if padding == "nan" and (dtype.family != "float" or dtype.size_bytes == 1):
        raise BadValue(f"a tensor map pads with NaN only for floats of 16 bits or more, not for {dtype}")
    descriptor = TensorMap(
        tensor,
        tuple(map(int, sizes)),
        _choice("swizzle", swizzle, SWIZZLES),
        _choice("l2_promotion", l2_promotion, L2_PROMOTIONS),
        _choice("padding", padding, PADDINGS),
    )
    refuse_violations(_violations(descriptor))
    return descriptor


def replace_maps(value: Any, change: Callable[[TensorMap], Any]) -> Any:
    """Copy `value` with `change` applied to each tensor map in it, or in its lists and mappings."""
    if isinstance(value, TensorMap):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(replace_maps(item, change) for item in value)
    if type(value) is dict:
        return {key: replace_maps(item, change) for key, item in value.items()}
    return value
