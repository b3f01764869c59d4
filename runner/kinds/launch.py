"""The `launch` key, which CUDA and Triton kernels share."""

import math
from typing import Any

from pydantic import Field

from runner.config.fields import Expression
from runner.config.settings import Model
from runner.errors import BadValue, Unfit
from runner.expressions import Scope, whole_number

Dims = tuple[int, int, int]

_MAX_THREADS = 1024
_MAX_DIMS = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64), "cluster": (16, 16, 16)}


class Launch(Model):
    grid: Expression = Field(
        description="How many blocks to launch: a number, or a list of up to three. In Triton it may use the "
        "kernel's parameters."
    )
    block: Expression = Field(
        default=None,
        description="The threads of a block: a number, or a list of up to three. CUDA requires it, and Triton has "
        "none.",
    )
    shared: Expression = Field(default=0, description="The dynamic shared memory of a block, in bytes. For CUDA only.")
    cluster: Expression = Field(
        default=None,
        description="The blocks of a cluster: a number, or a list of up to three. For CUDA only, on sm_90 or later.",
    )
    cooperative: Expression = Field(
        default=False, description="Whether to launch so that `grid.sync()` works. For CUDA only."
    )


def dimensions(scope: Scope, expression: Any, name: str) -> Dims:
    """Evaluate a grid, a block or a cluster. Zero is refused, since CuPy would launch one block and Triton none."""
    try:
        sizes = scope.evaluate(expression)
        if type(sizes) is int and 1 <= sizes <= _MAX_DIMS[name][0]:  # as most are, and a plan may have a million
            return sizes, 1, 1
        sizes = sizes if isinstance(sizes, (list, tuple)) else [sizes]
        if not 1 <= len(sizes) <= 3:
            raise BadValue(f"a {name} has one to three dimensions, not {len(sizes)}")
        written = expression if isinstance(expression, list) else [expression] * len(sizes)
        dims = [1, 1, 1]
        for axis, (size, text) in enumerate(zip(sizes, written, strict=True)):
            dims[axis] = whole_number(size, text, 1)
            if dims[axis] > (limit := _MAX_DIMS[name][axis]):
                raise Unfit(f"{name}.{'xyz'[axis]} is {dims[axis]:,}, but CUDA allows {limit:,} at most")
        if name == "block" and math.prod(dims) > _MAX_THREADS:
            raise Unfit(f"the block has {math.prod(dims):,} threads, but CUDA allows {_MAX_THREADS:,} at most")
    except BadValue as error:
        raise type(error)(str(error), key=("launch", name)) from None
    return dims[0], dims[1], dims[2]
