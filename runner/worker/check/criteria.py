"""What a user may ask for in place of elementwise tolerances: a cosine similarity, or a function of their own."""

import copy
import inspect
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from runner.errors import BadValue, shorten, suggest
from runner.worker.check.compare import Closeness, compare
from runner.worker.check.outputs import Slices, abs_errors, as_floats, chunks, is_inexact, with_shape
from runner.worker.check.tolerances import Tolerance
from runner.worker.context import Context
from runner.worker.importer import user_code
from runner.worker.inputs.modules import offered_names
from runner.worker.inputs.views import holds_array
from runner.worker.state import is_array, walk

_LEAST_HINTED_COSINE = 0.95
_MASK_FACTOR = 1000.0  # equal values of so many times the usual size would outweigh all errors


class _Similarity(NamedTuple):
    """An answer and its expected values as two vectors, without masks and values that are not finite."""

    cosine: float
    norm_ratio: float
    cosine_of_constant: float  # that an answer with the same value everywhere would have
    unlike: int  # places at which only one of them is NaN, or an infinity


def _similarity(actual: torch.Tensor, expected: Slices, closeness: Closeness) -> _Similarity:
    dot = wanted_squares = got_squares = 0.0
    total = 0j
    count = unlike = 0
    for chunk in chunks(expected, actual):
        unlike += int(abs_errors(*chunk.values).isinf().sum())
        wanted, got = (as_floats(side) / (closeness.usual or 1.0) for side in chunk.values)  # lest a square overflow
        is_mask = (wanted == got) & (wanted.abs() > _MASK_FACTOR)
        counts = wanted.isfinite() & got.isfinite() & ~is_mask
        wanted, got = torch.where(counts, wanted, 0), torch.where(counts, got, 0)
        dot += float((wanted.conj() * got).real.sum())
        wanted_squares += float(wanted.abs().square().sum())
        got_squares += float(got.abs().square().sum())
        total += complex(wanted.sum())
        count += int(counts.sum())
    if not (wanted_squares and got_squares):  # zeros have no direction, and are like nothing but zeros
        return _Similarity(float(wanted_squares == got_squares), 1.0, float(not wanted_squares), unlike)
    wanted_norm, got_norm = math.sqrt(wanted_squares), math.sqrt(got_squares)
    of_constant = abs(total) / math.sqrt(count) / wanted_norm
    return _Similarity(dot / wanted_norm / got_norm, got_norm / wanted_norm, of_constant, unlike)


def norm_limit(cosine: float) -> float:
    """Return the share by which the norms may differ: the distance of two unit vectors that have this cosine."""
    return math.sqrt(2 * (1 - cosine))


def measure(name: str, actual: torch.Tensor, expected: Slices) -> Closeness:
    """Measure the errors of an output that has no elementwise tolerance. Only its shape can be a problem."""
    closeness = compare(name, actual, expected, Tolerance(actual.dtype, 0.0, 0.0, is_default=False))
    return replace(closeness, problem=None) if closeness.count else closeness


def takes_cosine(dtype: torch.dtype) -> bool:
    """Whether values of a dtype are amounts. Bytes are a quantiser's codes, and wider integers are indices."""
    return is_inexact(dtype) or dtype in (torch.int8, torch.uint8)


def compare_by_cosine(name: str, actual: torch.Tensor, expected: Slices, least: float) -> tuple[Closeness, bool]:
    """Compare an output by its direction and its norm, and also say whether a constant answer would have passed."""
    closeness = measure(name, actual, expected)
    if not closeness.count:
        return closeness, False
    cosine, ratio, of_constant, unlike = _similarity(actual, expected, closeness)
    problem = None
    if unlike:
        problem = f"{unlike:,} values of {name} differ from the expected ones in being NaN or infinite"
    elif not cosine >= least:
        problem = f"{name} has a cosine similarity of {cosine:.6g} with the expected values, below {least:g}"
    elif max(ratio, 1 / ratio) > 1 + norm_limit(least):
        problem = f"{name} has the right direction, but {ratio:.3g} times the norm of the expected values"
    return replace(closeness, problem=problem), closeness.count > 1 and of_constant >= least


def passing_cosine(actual: torch.Tensor, expected: Slices, closeness: Closeness) -> str | None:
    """Suggest a `check.cosine` for an answer whose errors look like a quantiser's: small, scattered and everywhere."""
    if 2 * closeness.differing < closeness.count or not takes_cosine(actual.dtype):
        return None
    cosine, ratio, of_constant, unlike = _similarity(actual, expected, closeness)
    if unlike or not _LEAST_HINTED_COSINE <= cosine < 1 or abs(ratio - 1) > norm_limit(cosine):
        return None
    passing = [least for least in (0.9999, 0.999, 0.99, 0.9) if 1 - least >= 2 * (1 - cosine)]
    return f"{passing[0]:g}" if passing and of_constant < passing[0] else None


def whole(expected: Slices) -> torch.Tensor:
    """Put the slices of expected values together."""
    pieces = [values for _, values in expected.pieces()]
    return torch.cat(pieces, expected.dim) if len(pieces) > 1 else pieces[0]


def nested_like(result: Any, name: str, parts: dict[str, Any]) -> Any:
    """Arrange values that go by the names of a result's parts as that result is arranged."""
    if name in parts:
        return parts[name]
    if isinstance(result, list | tuple):
        return [nested_like(item, f"{name} {index}", parts) for index, item in enumerate(result)]
    if isinstance(result, dict):
        return {key: nested_like(item, f"{name} {key}", parts) for key, item in result.items()}
    return parts.get(f"{name} 0")  # `expect` has a list of one


def _copied(value: Any, zeros: bool = False) -> Any:
    """Copy a value with its tensors, so that a user's function cannot change the case's. With `zeros` they hold 0."""
    copies = {}
    for _, leaf in walk(value, is_leaf=holds_array):
        if isinstance(tensor := with_shape(leaf), torch.Tensor):
            copies[id(leaf)] = (torch.zeros_like if zeros else torch.clone)(tensor.detach())
        elif zeros and is_array(leaf):
            copies[id(leaf)] = leaf * 0
    if zeros and not copies:
        return type(value)(0)  # a number. Anything else raises, and is not tried
    return copy.deepcopy(value, copies)


def _asked_names(function: Any, context: Context[Any]) -> dict[str, Any]:
    """Give the case's value for each parameter after the first two that has no default."""
    try:
        further = list(inspect.signature(function).parameters.values())[2:]
    except ValueError:  # it has no signature
        return {}
    offered, asked = offered_names(context), {}
    for part in further:
        if part.default is part.empty and part.kind not in (part.VAR_POSITIONAL, part.VAR_KEYWORD):
            if part.name not in offered:
                problem = f"check.compare asks for '{part.name}', which is no axis and no name under `let`"
                raise BadValue(f"{problem}. {suggest(part.name, offered)}")
            asked[part.name] = offered[part.name]
    return asked


class CompareFunction:
    """The user's `check.compare`."""

    def __init__(self, context: Context[Any]) -> None:
        reference = context.benchmark.check.compare
        self._name = reference.rpartition(":")[2]
        with user_code().load_temporarily(reference, context.benchmark.folder) as function:
            self._function, self._scope = function, user_code().scope
        if not callable(function):
            raise BadValue(f"check.compare gives {shorten(function)}, which is no function")
        self._asked = _asked_names(function, context)

    def problem(self, name: str, actual: Any, expected: Any) -> str | None:
        """Say what the function finds wrong with an output, if anything."""
        refusal = f"{self._name} refuses {name}"
        try:
            with user_code().temporary_scope(self._scope), torch.no_grad():
                verdict = self._function(_copied(actual), _copied(expected), **self._asked)
        except AssertionError as error:
            return f"{refusal}: {' '.join(str(error).split())}" if str(error) else refusal
        if getattr(verdict, "shape", None) in ((), (1,)):
            verdict = verdict.item()
        if verdict is not None and not isinstance(verdict, bool):
            raise BadValue(f"check.compare returned {shorten(verdict)}. It must return True, False or None")
        return refusal if verdict is False else None

    def passes_zeros(self, name: str, actual: Any, expected: Any) -> bool:
        """Whether the function would take zeros for this output, as one does that forgets to return its verdict."""
        try:
            return not self.problem(name, _copied(actual, zeros=True), expected)
        except Exception:
            return False
