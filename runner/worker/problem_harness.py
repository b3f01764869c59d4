"""What an imported problem needs to make its inputs and to judge an answer.

`kernrig import` puts a copy of this file beside each problem, so it imports nothing of kernrig's.
Random inputs have the distributions of the format's own harness, but kernrig's seeds.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

Shape = Sequence[int]


def random(shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Draw normal floats, which FP8 has only from -2 to 2, or integers of either sign."""
    if not dtype.is_floating_point:
        low, high = {torch.bool: (0, 2), torch.int8: (-128, 128)}.get(dtype, (-1024, 1024))
        return torch.randint(low, high, shape, dtype=dtype, device=device)
    if dtype.itemsize == 1:
        return torch.randn(shape, device=device).clamp(-2, 2).to(dtype)
    return torch.randn(shape, dtype=dtype, device=device)


def causal_mask(shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=device).triu(1)


def angles(shape: Shape, device: torch.device) -> torch.Tensor:
    return torch.randn(shape, device=device).clamp(-math.pi, math.pi)


def uniform(shape: Shape, dtype: torch.dtype, device: torch.device, low: float, high: float) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device).uniform_(low, high)


def saved(file: str, key: str, shape: Shape, device: torch.device) -> torch.Tensor:
    """Load a tensor from a file beside this one."""
    with safe_open(Path(__file__).parent / file, framework="pt") as tensors:
        tensor: torch.Tensor = tensors.get_tensor(key)
    if list(tensor.shape) != list(shape):
        raise ValueError(f"{key!r} was saved with the shape {list(tensor.shape)}, but the axes give {list(shape)}")
    return tensor.to(device)


def in_order(returned: Any, names: Sequence[str]) -> list[Any]:
    """List the outputs in what a reference returns: one value, a sequence, or a mapping by their names."""
    if isinstance(returned, Mapping):
        return [returned[name] for name in names]
    values = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(values) != len(names):
        raise ValueError(f"the reference returns {len(values)} values, but the definition has {len(names)} outputs")
    return values


def handed_over(values: list[Any], destinations: Sequence[torch.Tensor]) -> Any:
    """Give the outputs as a solution does: in their destinations if it gets any, and a single one by itself."""
    if destinations:
        pairs = zip(destinations, values, strict=True)
        values = [destination.copy_(torch.as_tensor(value)) for destination, value in pairs]
    return values if len(values) > 1 else values[0]


def require_close(
    actual: Any,
    expected: Any,
    allowed: Callable[[torch.Tensor], torch.Tensor],
    matched_ratio: float,
    error_cap: float,
    allow_negative_inf: bool,
) -> None:
    """Raise AssertionError unless each output is near its expected values. `allowed` gives the error for a size."""
    if isinstance(expected, list | Mapping):
        for key in expected if isinstance(expected, Mapping) else range(len(expected)):
            try:
                require_close(actual[key], expected[key], allowed, matched_ratio, error_cap, allow_negative_inf)
            except AssertionError as error:
                raise AssertionError(f"in output {key}, {error}") from None
        return
    are_tensors = isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)
    if are_tensors and actual.dtype != expected.dtype:
        raise AssertionError(f"the dtype is {actual.dtype}, not {expected.dtype}")
    got, wanted = torch.as_tensor(actual), torch.as_tensor(expected)
    if got.shape != wanted.shape:
        raise AssertionError(f"the shape is {list(got.shape)}, not {list(wanted.shape)}")
    wide = torch.float64 if wanted.itemsize > 4 or not wanted.is_floating_point() else torch.float32
    got, wanted = got.to(wanted.device, wide), wanted.to(wide)
    if allow_negative_inf:
        counts = ~(got.isneginf() & wanted.isneginf())
        got, wanted = got[counts], wanted[counts]
    for whose, values in (("the reference's", wanted), ("its", got)):
        if not values.isfinite().all():
            raise AssertionError(f"{int((~values.isfinite()).sum()):,} of {whose} values are NaN or infinite")
    if not (count := got.numel()):
        return
    errors = (got - wanted).abs()
    largest, misses = float(errors.max()), int((errors > allowed(wanted.abs())).sum())
    if 1 - misses / count < matched_ratio:
        raise AssertionError(
            f"{misses:,} of {count:,} values are beyond the tolerance, and {100 * matched_ratio:g}% must be within it. "
            f"The largest error is {largest:.3g}"
        )
    if largest > error_cap:
        raise AssertionError(f"the largest error is {largest:.3g}, above the cap of {error_cap:g}")
