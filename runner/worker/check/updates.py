"""What some steps do to a state, and whether that is what they do to the reference's.

A step that does not train leaves weights that are off by only the learning rate. So it is the update that is judged:
the values after a step, less those at the start. Large arrays are sampled, and folded so that every value counts.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.errors import BadValue
from runner.worker.check.outputs import as_dense, widen
from runner.worker.check.tolerances import epsilon
from runner.worker.inputs.bits import strided_sample
from runner.worker.snapshot import Snapshot, buffers_of, is_donated
from runner.worker.state import Node, is_array

STATE = "state"  # begins the name of each array of the state

_SAMPLED_VALUES = 2**16
_LAST_VALUES = 256  # always in a sample, since a kernel may leave out its last block
_MATCHED_VALUES = 1024  # by which arrays of one shape are told apart
_NOT_FINITE = 1e30  # stands for NaN
_NOISE_FACTOR = 4.0
_NOISE_SHARE = 0.5  # of an update
_MOSTLY_NOISE = 0.75  # of the values of an array
_LOCAL_RTOL = 0.02  # of the norm of an update, which a few values may be off by, as where a gradient is near zero
_FOLDED_RTOL = 0.05  # the same for a folded array, in which values that rounding decides cannot be left out
_FOLDS_AT_ONCE = 16
_CLEAR_ULPS = 8.0  # an update of this size is not lost to rounding
_NUMBER_RTOL = 1e-3  # of how far a plain number has moved


def _as_floats(values: torch.Tensor) -> torch.Tensor:
    values = widen(values)
    values = torch.view_as_real(values).reshape(-1) if values.is_complex() else values.double()
    return values.nan_to_num(_NOT_FINITE, 2 * _NOT_FINITE, -2 * _NOT_FINITE)


def _folded(values: torch.Tensor) -> torch.Tensor:
    """Add up an array's runs of values. The sum of differences then has about the norm of the differences."""
    sums = torch.zeros(_SAMPLED_VALUES, dtype=torch.float64, device=values.device)
    for part in map(_as_floats, values.split(_FOLDS_AT_ONCE * _SAMPLED_VALUES)):
        sums += torch.nn.functional.pad(part, (0, -len(part) % _SAMPLED_VALUES)).view(-1, _SAMPLED_VALUES).sum(0)
    return sums.cpu()


class Sample(NamedTuple):
    """Some values of an array, on the host."""

    shape: tuple[int, ...]
    values: torch.Tensor
    sums: torch.Tensor | None = None  # of all values, where only some are kept

    @classmethod
    def of(cls, array: Any) -> "Sample":
        tensor = as_dense(array)
        values, sums = tensor.reshape(-1), None
        if len(values) > 2 * _SAMPLED_VALUES:
            sums = _folded(values)
            values = torch.cat([strided_sample(values, _SAMPLED_VALUES), values[-_LAST_VALUES:]])
        return cls(tuple(tensor.shape), values.to("cpu", copy=True), sums)

    def floats(self) -> torch.Tensor:
        return _as_floats(self.values)


@dataclass
class Track:
    """The values of one array at the start, and after each step in which it was there."""

    name: str
    key: Any = None  # the last name or key of its path
    is_weights: bool = False
    start: Sample | None = None
    steps: dict[int, Sample] = field(default_factory=dict)
    gradient: "Track | None" = None

    def start_for(self, step: int) -> torch.Tensor:
        """Give the values from which a step's update is reckoned. An array that was made or has grown starts at 0."""
        end = self.steps[step]
        return self.start.floats() if self.start and self.start.shape == end.shape else torch.zeros_like(end.floats())

    def update(self, step: int) -> torch.Tensor:
        return self.steps[step].floats() - self.start_for(step)

    def folded(self, step: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Give the sums of a large array at the start and after a step."""
        if (end := self.steps.get(step)) is None or end.sums is None:
            return None
        start = self.start.sums if self.start and self.start.shape == end.shape else None
        return torch.zeros_like(end.sums) if start is None else start, end.sums

    def has_changed(self) -> bool:
        folded = filter(None, map(self.folded, self.steps))
        return any(self.update(step).any() for step in self.steps) or not all(starmap(torch.equal, folded))

    @property
    def is_one_number(self) -> bool:
        return not self.is_weights and all(math.prod(shape) == 1 for shape in self.shapes().values())

    def moved_in(self, step: int) -> bool:
        """Whether the latest step left other values than those that were noted before it."""
        samples = [sample for sample in (self.start, *self.steps.values()) if sample][-2:]
        return step in self.steps and not torch.equal(samples[0].floats(), samples[-1].floats())

    def shapes(self) -> dict[int, tuple[int, ...]]:
        return {step: sample.shape for step, sample in self.steps.items()}


class Number(NamedTuple):
    """The values of a plain number, such as a counter or a learning rate, at the start and after each step."""

    name: str
    start: float
    steps: dict[int, float]

    def has_changed(self) -> bool:
        return any(value != self.start for value in self.steps.values())

    def follows(self, theirs: "Number") -> bool:
        """Whether it moves as the reference's does."""
        return all(
            math.isclose(self.steps.get(step, math.nan) - self.start, value - theirs.start, rel_tol=_NUMBER_RTOL)
            for step, value in theirs.steps.items()
        )


def _numbers(nodes: list[Node]) -> Iterator[tuple[str, Node]]:
    """Yield the plain numbers of a state with their places. An optimizer's settings go by its rank among its like."""
    optimizers: dict[str, int] = {}
    for node in nodes:
        if type(node.value) in (int, float) or isinstance(node.value, np.integer | np.floating):
            owner, is_setting, rest = node.path.partition(".param_groups[")
            yield f"{optimizers.setdefault(owner, len(optimizers))} {rest}" if is_setting else node.path, node


def _arrays(snapshot: Snapshot, nodes: list[Node]) -> Iterator[tuple[str, Node, Any]]:
    """Yield the arrays of a state with their paths. A single integer is left out, since it only counts."""
    immutable = {
        id(node.value): (node, node.value)
        for node in reversed(nodes)
        if is_array(node.value) and hasattr(node.value, "__dlpack__")
        if not isinstance(node.value, torch.Tensor | np.ndarray) and not buffers_of(node.value)
    }
    seen: dict[str, int] = {}
    for node, array in (*snapshot.private_buffers(nodes), *reversed(immutable.values())):
        count, is_float = math.prod(array.shape), "float" in str(getattr(array, "dtype", ""))
        if count > 1 or (count and is_float):
            path = node.path.lstrip(".")
            seen[path] = seen.get(path, 0) + 1
            yield path if seen[path] == 1 else f"{path} {seen[path]}", node, array


class Trail:
    """The tracks of one side: of its state, and of its `outputs`, which are its results and its declared tensors."""

    def __init__(self, snapshot: Snapshot) -> None:
        """Begin with the state as it is in a snapshot."""
        self._snapshot = snapshot
        self.state: dict[str, Track] = {}
        self.outputs: dict[str, Track] = {}
        self.numbers = {
            place: Number(f"{STATE} {node.path.lstrip('.')}", node.value, {})
            for place, node in _numbers(snapshot.nodes)
        }
        self._by_id: dict[int, Track] = {}  # a path may change, and the snapshot keeps these arrays alive
        starts = {part.place: part.start for part in snapshot.values}
        for path, node, array in _arrays(snapshot, snapshot.nodes):
            track = self._track(path, node, array)
            start = starts.get(id(array), snapshot.spares.get(id(array)))
            is_copied = start is not None and tuple(start.shape) == tuple(array.shape)
            if is_copied or not is_donated(array):
                with contextlib.suppress(BadValue, BufferError, TypeError):
                    track.start = Sample.of(start if is_copied else array)
            if id(array) in starts:
                self._by_id[id(array)] = track

    def _track(self, path: str, node: Node, array: Any) -> Track:
        is_weights = isinstance(array, torch.Tensor) and array.requires_grad and array.is_leaf
        track = Track(f"{STATE} {path}", node.member and node.member.key, is_weights)
        return self._by_id.get(id(array)) or self.state.setdefault(path, track)

    def record(self, step: int) -> None:
        """Note the state as it is after a step."""
        nodes = self._snapshot.walk()
        for place, node in _numbers(nodes):
            if place in self.numbers:
                self.numbers[place].steps[step] = node.value
        for path, node, array in _arrays(self._snapshot, nodes):
            if is_donated(array):
                continue
            track = self._track(path, node, array)
            with contextlib.suppress(BadValue, BufferError, TypeError):  # torch has no such dtype
                track.steps[step] = Sample.of(array)
            if track.is_weights and array.grad is not None:
                track.gradient = track.gradient or Track(f"{track.name}.grad")
                track.gradient.steps[step] = Sample.of(array.grad)

    def record_output(self, step: int, name: str, value: Any, start: Sample | None = None) -> None:
        self.outputs[f"{name} {step}"] = Track(name, start=start, steps={step: Sample.of(value)})

    def forget(self, step: int) -> None:
        for track in self.tracks():
            track.steps.pop(step, None)
        for number in self.numbers.values():
            number.steps.pop(step, None)
        self.outputs = {key: track for key, track in self.outputs.items() if track.steps}

    def optimizers(self) -> dict[str, list[Track]]:
        """Give the weights of each optimizer of torch's, by its name."""
        weights = {
            f"{STATE} {node.path.lstrip('.')}".strip(): [
                self._by_id[id(tensor)]
                for group in node.value.param_groups
                for tensor in group["params"]
                if id(tensor) in self._by_id
            ]
            for node in self._snapshot.nodes
            if issubclass(type(node.value), torch.optim.Optimizer)
        }
        return {name: tracks for name, tracks in weights.items() if tracks}

    def tracks(self) -> list[Track]:
        gradients = (track.gradient for track in self.state.values() if track.gradient)
        return [*self.state.values(), *gradients, *self.outputs.values()]


def _begin_alike(ours: Track, theirs: Track) -> bool:
    """Whether two arrays of the same shapes start from the same values, but for a cast."""
    step = min(theirs.steps)
    starts = [side.start_for(step)[:_MATCHED_VALUES] for side in (ours, theirs)]
    rtol = max(epsilon(side.steps[step].values.dtype) for side in (ours, theirs))
    return starts[0].shape == starts[1].shape and torch.allclose(starts[0], starts[1], rtol=rtol, atol=0)


class Match(NamedTuple):
    """An array of the reference's, and the one of ours that stands for it."""

    ours: Track
    theirs: Track
    is_certain: bool = True  # false where only the shape and the values suggest it, so that a difference proves nothing


def pair_states(ours: Trail, theirs: Trail) -> tuple[list[Match], list[Track]]:
    """Find our array for each that the reference changes or trains. Also give those of its own that have none.

    One is known by its path, or else by its first values, or else by its last key, or else by its update.
    """
    wanted = {path: track for path, track in theirs.state.items() if track.steps}
    wanted = {path: track for path, track in wanted.items() if track.is_weights or track.has_changed()}
    free = dict(ours.state)
    matches, unpaired = [], []

    def candidates(track: Track) -> dict[str, Track]:
        shapes = track.shapes()
        return {path: our for path, our in free.items() if our.shapes() == shapes and _begin_alike(our, track)}

    for path, track in list(wanted.items()):
        our = free.get(path)
        if our and our.shapes() == track.shapes() and (_begin_alike(our, track) or not candidates(track)):
            matches.append(Match(free.pop(path), wanted.pop(path), not track.is_one_number))
    for track in (track for track in wanted.values() if not track.is_one_number):  # any number would pair with those
        alike = candidates(track)
        named = {path: our for path, our in alike.items() if isinstance(track.key, str) and our.key == track.key}
        if not alike:
            unpaired += [track] if track.has_changed() or track.gradient else []
            continue
        step = max(track.steps)
        start, end = track.start_for(step), track.steps[step].values[:_MATCHED_VALUES]
        distances = {
            path: float((widen(our.steps[step].values[:_MATCHED_VALUES]) - widen(end)).abs().double().sum())
            for path, our in (named or alike).items()
        }
        nearest = free.pop(min(distances, key=distances.__getitem__))
        matches.append(Match(nearest, track, bool(named) or bool((start != start[0]).any())))

    # The gradients are the work of a step that leaves its weights alone. Any other may clear them when it likes.
    for our, track, is_certain in list(matches):
        if track.gradient and track.gradient.steps and not track.has_changed():
            steps = track.gradient.steps
            none = {step: Sample(sample.shape, torch.zeros_like(sample.values)) for step, sample in steps.items()}
            gradient = Track(f"{our.name}.grad", steps=none | (our.gradient.steps if our.gradient else {}))
            matches.append(Match(gradient, track.gradient, is_certain))
    return matches, unpaired


def numbers_astray(ours: Trail, theirs: Trail) -> list[str]:
    """List the places where both sides start with the same number, and ours does not move as the reference's does."""
    return [
        place
        for place, number in theirs.numbers.items()
        if (our := ours.numbers.get(place)) and our.start == number.start
        if number.has_changed() and not our.follows(number)
    ]


class Limits(NamedTuple):
    """How far an update may be off."""

    rtol: float  # of its typical value
    atol: float = 0.0
    is_strict: bool = True  # no value may stay as it was where the reference's clearly moves


def _updates(ours: Track, theirs: Track, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Give both updates. For arrays that began differently, such as empty ones, they are the values written."""
    actual, expected = ours.update(step), theirs.update(step)
    if _begin_alike(ours, theirs):
        return actual, expected
    is_written = (actual != 0) | (expected != 0)
    return ours.steps[step].floats() * is_written, theirs.steps[step].floats() * is_written


def _folded_error(match: Match, step: int, limits: Limits, others: Sequence[Track]) -> float:
    """Give the share by which the update of a large array is off in all its values, or 0 if that is explained."""
    ours, theirs, end = match.ours.folded(step), match.theirs.folded(step), match.theirs.steps[step]
    if not (ours and theirs):
        return 0.0
    eps = max(epsilon(end.values.dtype), epsilon(match.ours.steps[step].values.dtype))
    count = math.prod(end.shape)
    size = max(float(theirs[1].norm()), float(end.floats().norm()) * math.sqrt(count / len(end.values)))
    if float((ours[0] - theirs[0]).norm()) > eps * size:  # they began differently, as empty arrays do
        return 0.0
    expected = theirs[1] - theirs[0]
    runs = (other.folded(step) for other in others if other.shapes().get(step) == end.shape)
    noise = max((float((last - first - expected).norm()) for first, last in filter(None, runs)), default=0.0)
    error, norm = float((ours[1] - ours[0] - expected).norm()), float(expected.norm())
    rounding = (step + 1) * eps * size + limits.atol * math.sqrt(count)
    is_off = error > max(limits.rtol, _FOLDED_RTOL) * norm + _NOISE_FACTOR * noise + rounding
    return (error / norm if norm else math.inf) if is_off else 0.0


def _off_by(what: str, share: float) -> str:
    return f"{what} is off by {100 * share:.2g}%" if share < 1 else f"{what} is off by its whole size or more"


def fault_in(match: Match, limits: Limits, others: Sequence[Track] = ()) -> str | None:
    """Say how our update differs from the reference's at the first step at which it does.

    `others` are the reference's own from starts that are off by rounding. They show how much that explains.
    """
    ours, theirs, _ = match
    for step, end in theirs.steps.items():
        where = f"after step {step + 1}, {ours.name}"
        if step not in ours.steps or ours.steps[step].shape != end.shape:
            return f"{where} does not have the shape {list(end.shape)}"
        if ours.steps[step].floats().shape != end.floats().shape:
            return f"{where} is not {'complex' if end.values.is_complex() else 'real'}"
        actual, expected = _updates(ours, theirs, step)
        is_moved = (actual != 0) | (expected != 0)
        if not is_moved.any():
            continue
        noise = torch.zeros_like(expected)
        for other in others:
            if other.shapes().get(step) == end.shape:
                noise = torch.maximum(noise, (other.update(step) - theirs.update(step)).abs())
        eps = max(epsilon(end.values.dtype), epsilon(ours.steps[step].values.dtype))
        rounding = (step + 1) * eps * end.floats().abs()
        errors = ((actual - expected).abs() - rounding - limits.atol).clamp_(min=0)[is_moved]
        sizes, noise, rounding = expected.abs()[is_moved], noise[is_moved], rounding[is_moved]

        # Anything is right where the reference does not repeat itself, as for a gradient of zero but for rounding.
        is_noise = (noise > 0) & (noise >= _NOISE_SHARE * sizes)
        if float(is_noise.double().mean()) > _MOSTLY_NOISE:
            continue
        errors[is_noise] = 0

        typical, error = float(sizes.median()), float(errors.median())
        is_biased = error > limits.rtol * typical + _NOISE_FACTOR * float(noise.median())
        norm, error_norm = float(sizes.norm()), float(errors.norm())
        rtol = max(limits.rtol, _LOCAL_RTOL) if end.values.is_floating_point() else limits.rtol
        is_off = error_norm > rtol * norm + _NOISE_FACTOR * float(noise.norm())
        least = (_CLEAR_ULPS * rounding + _NOISE_FACTOR * noise).clamp_(min=typical / 2)
        n_stuck = int(((actual[is_moved] == 0) & (sizes > least)).sum())

        is_update = bool(theirs.start and theirs.start.shape == end.shape)
        if not actual.any() and (is_biased or is_off or n_stuck):
            unmoved = "as it began" if is_update else "zero"
            return f"{where} is {unmoved}, but the reference's moves by {sizes.mean():.2g}"
        if is_biased or is_off:
            share = float((actual - expected).norm()) / norm if norm else math.inf
            what = f"after step {step + 1}, the update of {ours.name}" if is_update else where
            return _off_by(what, share)
        if n_stuck and limits.is_strict and is_update:
            return f"{where} has {n_stuck} values that are as they began, where the reference's move"
    for step in theirs.steps:
        if share := _folded_error(match, step, limits, others):
            return _off_by(f"after step {step + 1}, in a few of its values, {ours.name}", share)
    return None


def would_show_no_update(theirs: Track, limits: Limits, others: Sequence[Track]) -> bool:
    """Whether code that left an array as it began would be found out."""
    steps = {
        step: theirs.start if theirs.start and theirs.start.shape == end.shape else Sample(end.shape, end.values * 0)
        for step, end in theirs.steps.items()
    }
    return bool(fault_in(Match(Track(theirs.name, start=theirs.start, steps=steps), theirs), limits, others))


def would_show_half_an_update(theirs: Track, limits: Limits, others: Sequence[Track]) -> bool:
    """Whether code with half the learning rate would be found out. In 16 bits, an update may be a rounding's size."""
    if not (start := theirs.start) or any(end.shape != start.shape for end in theirs.steps.values()):
        return True
    steps = {
        step: Sample(end.shape, ((widen(start.values) + widen(end.values)) / 2).to(end.values.dtype))
        for step, end in theirs.steps.items()
    }
    halved = Match(Track(theirs.name, start=start, steps=steps), theirs)
    return bool(fault_in(halved, limits._replace(is_strict=False), others))
