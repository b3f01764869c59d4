"""Values for a captured call's tensors: drawn where the call takes drawn ones, and saved where it needs its own."""

import hashlib
import io
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.dtypes import parse_dtype
from runner.plan.shapes import TensorInfo
from runner.results.captured import PLAIN_REACH, CapturedTensor
from runner.worker.capture.arguments import Arguments, Unwritable, tensors_among
from runner.worker.heap import filling_new_memory
from runner.worker.inputs.bits import native, same_bits
from runner.worker.inputs.fills import fill
from runner.worker.inputs.tensors import can_scale
from runner.worker.inputs.views import is_dense, tensors_in

MOST_SAVED_BYTES = 2**26  # of one tensor or pickle, before it is packed
_MOST_SAVED_BYTE_VALUES = 2**16  # more are quantised data, and no indices
_LEAST_SORTED = 8  # values in a row, so that chance does not explain their order
_MASKED = 1e4  # the least magnitude that hides a position
_POSITIVE = {"fill": "uniform", "low": 0.1, "high": 1}

Forms = dict[str, CapturedTensor]


class Saved(dict[str, bytes]):
    """The members of the archive, each named by its contents."""

    def add(self, data: bytes, suffix: str) -> str:
        self[name := hashlib.sha256(data).hexdigest()[:16] + suffix] = data
        return name


def stored_part(form: CapturedTensor, tensor: torch.Tensor) -> torch.Tensor:
    """View what a config declares of a tensor: itself, or its memory if its elements overlap."""
    return tensor.detach().as_strided([form.span], [1]) if form.overlaps else tensor.detach()


def _as_npy(form: CapturedTensor, values: torch.Tensor) -> bytes:
    if values.nbytes > MOST_SAVED_BYTES:
        raise Unwritable(f"it needs the very values of its {form.name}, which has over {MOST_SAVED_BYTES >> 20} MiB")
    is_narrow = values.is_floating_point() and values.itemsize < 4  # NumPy lacks most of those
    array, file = (values.float() if is_narrow else values).cpu().contiguous().numpy(), io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def _is_sorted(values: torch.Tensor) -> bool:
    """Whether each row rises, as the edges of bins do. An op may count on that without a word."""
    if not values.ndim or values.shape[-1] < _LEAST_SORTED or values.numel() > _MOST_SAVED_BYTE_VALUES:
        return False
    return bool((values.diff() >= 0).all() and values.diff().any())


def _wide_range(values: torch.Tensor, low: float, high: float) -> dict[str, Any] | None:
    """A fill for the range of most of a tensor's values, if plain draws would miss it, and so a clamp's limit."""
    std, mean = map(float, torch.std_mean(values.double(), correction=0))
    ends = [float(f"{end:.2g}") for end in (max(low, mean - PLAIN_REACH * std), min(high, mean + PLAIN_REACH * std))]
    is_wide = max(map(abs, ends)) > 2 * (1 if low >= 0 else PLAIN_REACH)
    if not is_wide or ends[1] - ends[0] > torch.finfo(values.dtype).max:
        return None
    if ends[0] == ends[1]:
        ends = sorted((ends[0] / 2, ends[0]))
    return {"fill": "uniform", "low": ends[0], "high": ends[1]}


def _choices(values: torch.Tensor) -> list[dict[str, Any]]:
    """List the fills to try for a tensor, from the plainest to its own values."""
    saved = {"fill": "saved"}
    if not values.numel() or values.is_complex() or (values.is_floating_point() and values.itemsize == 1):
        return [{}]
    if not values.is_floating_point():
        if values.dtype in (torch.int8, torch.uint8) and values.numel() > _MOST_SAVED_BYTE_VALUES:
            return [{"fill": "randint", "low": int(values.min()), "high": int(values.max()) + 1}]
        return [saved]
    low, high = map(float, values.aminmax())
    hides = low <= -_MASKED and high <= 1
    if (hides or (low, high) == (0, 1)) and bool(((values == low) | (values == high)).all()):
        return [saved]  # a mask
    if not -math.inf < low <= high < math.inf:
        return [{}, {}, {}, saved]
    # A GPU's assertion on a probability cannot be caught.
    is_positive = low > 0 or (low == 0 and high <= 1 and not values.is_cpu)
    inner = float(f"{low + (high - low) / 10:.3g}"), float(f"{high - (high - low) / 10:.3g}")
    own_range = {"fill": "uniform", "low": inner[0], "high": inner[1]} if inner[0] < inner[1] else saved
    if _is_sorted(values):
        return [saved]
    if wide := _wide_range(values, low, high):
        return [wide, wide, own_range, saved]
    return [_POSITIVE if is_positive else {}, _POSITIVE if low >= 0 else {}, own_range, saved]


def _made(form: CapturedTensor, values: torch.Tensor, seed: int) -> torch.Tensor:
    """Make a tensor as the config will."""
    dtype = parse_dtype(form.dtype)
    memory = torch.empty(form.span, dtype=native(dtype), device=values.device)
    tensor = memory.as_strided(form.shape, form.strides)
    if form.fill == "saved":
        stored_part(form, tensor).copy_(values)
    else:
        fill(memory, TensorInfo((form.span,), dtype, form.fill, form.high, low=form.low), seed)
    return tensor


def _outline(tensors: list[torch.Tensor]) -> list[tuple[torch.Size, int]]:
    """Give each tensor's shape, and 2 if it has a NaN, 1 if it has an infinity, and else 0."""
    return [
        (tensor.shape, 2 if tensor.isnan().any() else int(tensor.isinf().any()))
        if can_scale(tensor)
        else (tensor.shape, 0)
        for tensor in tensors
        if is_dense(tensor)
    ]


def _attempts(arguments: Arguments, values: Mapping[str, torch.Tensor | None]) -> Iterator[Forms]:
    choices: dict[str, list[dict[str, Any]]] = {
        name: [{}] if form.fill == "output" or (own := values[name]) is None else _choices(own)
        for name, form in arguments.forms.items()
    }
    last = None
    for step in range(max(map(len, choices.values()), default=1)):
        fills = {name: listed[min(step, len(listed) - 1)] for name, listed in choices.items()}
        if fills != last:
            yield {name: form.model_copy(update=fills[name]) for name, form in arguments.forms.items()}
        last = fills


def _scratch_results(call: Callable[[], Any], restore: Callable[[], None]) -> tuple[int, ...]:
    """Find the results that a call leaves unwritten in part, such as a workspace. They follow what the memory held."""
    answers: list[Any] = []
    for byte in (0, 0, 0x7F):
        if answers:  # an allocator hands out next what it has just got back
            sizes = [(result.nbytes, result.device) for result in tensors_among(answers[0])]
            freed = [torch.full([size], byte, dtype=torch.uint8, device=device) for size, device in sizes]
            del freed
        restore()
        with filling_new_memory(byte):
            answers.append(call())
    return tuple(
        index
        for index, (first, *others) in enumerate(zip(*answers, strict=True))
        if isinstance(first, torch.Tensor) and not all(_is_close(first, other) for other in others)
    )


def _is_close(first: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two results differ by no more than the order of a sum explains."""
    if not is_dense(first) or same_bits(first, other):
        return True
    return can_scale(first) and bool((first - other).abs().max() <= 0.1 * first.abs().max())


class Values(NamedTuple):
    """The tensors of a call as a config is to make them, and the places in its result that mean nothing."""

    tensors: tuple[CapturedTensor, ...]
    scratch: tuple[int, ...]


def choose_values(
    function: Callable[..., Any],
    arguments: Arguments,
    before: Mapping[int, torch.Tensor | None],
    result: Any,
    saved: Saved,
) -> Values:
    """Find the plainest values on which a call gives a result of the same shapes as its real one, and as finite.

    `before` has what the call found in the tensors that it has written, by their ids, or None if that was nothing.
    """
    values = {
        name: None if (own := before.get(id(tensor), tensor)) is None else stored_part(arguments.forms[name], own)
        for name, tensor in arguments.tensors.items()
    }
    written = [name for name, form in arguments.forms.items() if form.is_written]
    real = _outline([*tensors_in(result), *(arguments.tensors[name] for name in written)])
    problem = "it gives another result when it is called alone"
    for forms in _attempts(arguments, values):
        tensors = {
            name: _made(form, arguments.tensors[name] if (own := values[name]) is None else own, seed)
            for seed, (name, form) in enumerate(forms.items())
        }
        start = {name: tensor.clone() for name, tensor in tensors.items()}
        args, kwargs = arguments.over(tensors)
        try:
            drawn = _outline([*tensors_in(function(*args, **kwargs)), *(tensors[name] for name in written)])
        except Exception as error:  # an op refuses values in any way
            problem = f"it fails when it is called alone: {str(error).strip().partition(chr(10))[0][:120]}"
            continue
        if len(drawn) == len(real) and all(a[0] == b[0] and a[1] <= b[1] for a, b in zip(drawn, real, strict=True)):
            break
    else:
        raise Unwritable(problem)

    def settled(form: CapturedTensor) -> CapturedTensor:
        own = values[form.name]
        member = saved.add(_as_npy(form, own), ".npy") if form.fill == "saved" and own is not None else None
        # A schema may keep quiet about a write, as that of a batch norm does about its statistics.
        is_written = form.is_written or not same_bits(tensors[form.name], start[form.name])
        return form.model_copy(update={"saved": member, "is_written": is_written})

    def restore() -> None:
        torch.manual_seed(0)
        for form in chosen:
            if form.is_written:
                tensors[form.name].copy_(start[form.name])

    chosen = tuple(map(settled, forms.values()))
    has_several = isinstance(result, tuple) and not isinstance(function, torch.nn.Module)
    return Values(chosen, _scratch_results(partial(function, *args, **kwargs), restore) if has_several else ())
