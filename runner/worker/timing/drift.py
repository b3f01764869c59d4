"""Calls that change their state, so that the later ones would be timed on other data than the first one met.

State that grows is found before the samples, and is always restored. Other changes are found after them, and are
restored only if they change the time or spoil the values. Every rank makes the same calls.
"""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from runner.results.warnings import CaseWarning, warning
from runner.units import abridged
from runner.worker.caller import call_once
from runner.worker.case_state import began_empty, is_flag, shapes_in
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.inputs.bits import bits_of, strided_sample
from runner.worker.inputs.memory import has_room
from runner.worker.inputs.tensors import Inputs
from runner.worker.snapshot import Binding, Contents, Part, Values, restorer, rewind, same, saved
from runner.worker.state import PLAIN, is_array
from runner.worker.workload import Workload, in_sequence

# State grows if its size moves one way in two calls running, and does not fall back within these limits.
_MAX_WATCHED_CALLS = 24
_MAX_WATCHED_IF_EMPTY = 130  # a buffer that is flushed every so often must not be kept from filling
_WATCH_BUDGET_S = 1.0

# Whether changed state changes the time is found from pairs of calls, one from each state.
_SLOWER_FACTOR = 1.1
_SLOWER_US = 1.0
_MIN_PAIRS_IF_ALIKE = 3
_MIN_PAIRS_IF_DIFFERENT = 5
_MAX_PAIRS = 25
_PAIRS_BUDGET_S = 0.5
_LONG_CALL_US = 20_000.0  # one such call is measured well enough
_CONFIRMATIONS = 3  # where a false alarm would fail the case, or would stop a counter

_SAMPLED_ELEMENTS = 4096
_SPOILED_SHARE = 0.05  # of a tensor's values
_FEW_NUMBERS = 16  # a list with no more may be a set of counters

Restore = Callable[[], None]


def _abnormal_share(array: Any) -> float:
    """The share of a floating-point array that is infinite, NaN, denormal or zero."""
    if isinstance(array, np.ndarray) and array.dtype in (np.float16, np.float32, np.float64):
        array = torch.from_numpy(array.flat[:: array.size // _SAMPLED_ELEMENTS | 1])
    if not isinstance(array, torch.Tensor) or not (array.is_floating_point() or array.is_complex()):
        return 0.0
    magnitudes = strided_sample(array.detach(), _SAMPLED_ELEMENTS).cpu().to(torch.complex128).abs()
    is_normal = magnitudes.isfinite() & (magnitudes >= torch.finfo(array.dtype).tiny)
    return 1 - float(is_normal.double().mean())


def _is_slower(slow_us: float, fast_us: float) -> bool:
    return slow_us > _SLOWER_FACTOR * fast_us + _SLOWER_US


def _as_number(value: Any) -> float | None:
    """Give the value of a number, or of an array that has only one."""
    if type(value) in (int, float):
        return float(value)
    if is_array(value) and math.prod(value.shape) == 1 and "complex" not in str(value.dtype):
        with contextlib.suppress(NotImplementedError, TypeError, ValueError):  # it is text, or a random key
            return float(value.item())
    return None


def _is_counter(part: Part) -> bool:
    """Whether a part is a number, a few numbers or a log of them. It may decide which calls do some extra work."""
    if not isinstance(part, Contents):
        return _as_number(part.start) is not None
    now = part.read()
    items = now.values() if isinstance(now, dict) else now
    has_only_numbers = all(type(item) in PLAIN for item in items) or not shapes_in(now)
    return has_only_numbers and (len(now) > len(part.start) or len(now) == len(part.start) <= _FEW_NUMBERS)


def _follows_size(counter: Part, grown: Sequence[Part]) -> bool:
    """Whether a number is the length of something that grows, as the position in a cache is."""
    number = None if isinstance(counter, Contents) else _as_number(counter.read())
    for part in grown if number is not None else ():
        held = part.read()
        shapes = shapes_in(held)
        lengths = {length for shape in shapes for length in shape}
        if isinstance(held, list | dict):
            lengths |= {len(held), *map(sum, zip(*shapes, strict=False))}
        if number in lengths - {length for shape in shapes_in(part.start) for length in shape}:
            return True
    return False


def _names_of(parts: Sequence[Part]) -> list[str]:
    """Name the arguments and variables that hold these parts."""
    return list(dict.fromkeys(part.path.partition(".")[0].partition("[")[0] for part in parts))


class Drift:
    """The restoring of one case's state. `timed` is the code as it is to be timed, with what must be restored."""

    def __init__(self, workload: Workload, inputs: Inputs, timed: Timed) -> None:
        self.timed = timed
        self.restored: list[str] = []
        self.warnings: list[CaseWarning] = []
        self.spare_bytes = 0  # that the copies take on the device
        self._inputs = inputs
        self._context: Context[Any] = inputs.context
        self._state = workload.state
        self._places: set[object] = set()  # of the parts that are restored
        self._has_fixed_batch = (self._context.benchmark.measure.batch or 1) > 1
        if self._state.unwatched:
            self.warnings.append(warning("state_unwatched", why=self._state.unwatched))

    def _call(self) -> None:
        if self.timed.reset:
            self.timed.reset()
        self._context.device.synchronize()
        self._context.groups.meet()
        call_once(self.timed, self._context)

    def _unrestored(self, parts: Sequence[Part]) -> list[Part]:
        return [part for part in parts if part.place not in self._places and not self._state.is_reset(part)]

    def _from_start(self, parts: Sequence[Part]) -> tuple[Restore, int]:
        """Make a function that puts parts back as they began. Also give the bytes that it holds on the device."""
        held, size_bytes = [], 0
        for part in parts:
            start = part.start
            is_on_gpu = isinstance(part, Values) and getattr(part.buffer, "is_cuda", False)
            if is_on_gpu and has_room(self._context.device.name, 2 * start.nbytes, 1):
                start = start.to(self._context.device.name)
                size_bytes += start.nbytes
            held.append((part, start))
        return restorer(held), size_bytes

    def _restore_from_now_on(self, names: list[str], parts: Sequence[Part], why: str | None) -> bool:
        """Restore declared tensors and parts of the state before each call, and tell whether that can be done.

        The tensors must be as they began. `why` is for the user, and None says nothing.
        """
        inputs, shown = self._inputs, [*names, *_names_of(parts)]
        if self._has_fixed_batch:
            if shown:
                reset = ", ".join([*sorted(inputs.sources_of(names)), *_names_of(parts)])
                self.warnings.append(warning("inputs_drift", names=abridged(shown, 3), reset=reset))
            return False
        if why and names:
            reset = ", ".join(sorted(inputs.sources_of(names)))
            self.warnings.append(warning("inputs_restored", names=", ".join(names), reset=reset))
        if why and parts:
            self.warnings.append(warning("state_restored", names=abridged([part.path for part in parts], 3), why=why))
        restore_parts, size_bytes = self._from_start(parts)
        restore_tensors = inputs.restorer(names) if self._has_room_for(names, ()) else inputs.refill
        self.timed = replace(self.timed, reset=in_sequence(restore_parts, restore_tensors, self.timed.reset))
        self.restored += [name for name in shown if name not in self.restored]
        self.spare_bytes += size_bytes
        self._state.restorers.append(restore_parts)
        self._places |= {part.place for part in parts}
        return True

    def _has_room_for(self, names: Sequence[str], parts: Sequence[Part], copies: int = 1) -> bool:
        reachable, context = self._inputs.reachable(), self._context
        buffers = [*(reachable[name] for name in names), *(part.buffer for part in parts if isinstance(part, Values))]
        return has_room(context.device.name, copies * sum(buffer.nbytes for buffer in buffers), context.groups.size)

    # Before the samples.

    def restore_growth(self) -> None:
        """Restore, before each call, whatever holds more arrays or fewer after every call, as a KV cache does."""
        state, any_rank = self._state, self._context.any_rank
        if any_rank(state.was_rewound):
            self._call()  # which makes again what the check has undone
        has_arrays = any(not _is_counter(part) for part in state.start.rebound()) or any(state.sizes()[0].values())
        if not any_rank(state.was_rewound or has_arrays):
            return
        grown = self._find_growth()
        if not any_rank(grown):
            return
        counters = [part for part in self._unrestored(state.start.changed()) if _is_counter(part)]
        positions = [part for part in counters if part not in grown and _follows_size(part, grown)]
        self._restore_from_now_on([], state.with_flags(grown) + positions, "it grows or shrinks with each call")

    def _find_growth(self) -> list[Part]:
        state, context, began_s = self._state, self._context, time.monotonic()
        history = [state.sizes()[0]]
        grown: list[Part] = []
        n_arrays: dict[Hashable, int] = {}
        for n_calls in range(1, _MAX_WATCHED_IF_EMPTY + 1):
            try:
                state.watch_call(self._call) if n_calls == 1 else self._call()
            except Exception:
                if not grown or context.groups.size > 1:
                    raise
                break  # the cache is full, or the queue is empty
            sizes, parts = state.sizes()
            history.append(sizes)
            grown = []
            for place, part in parts.items():
                steps = np.sign(np.diff([past[place] for past in history]))
                if steps[:2].all() and -steps[0] not in steps:
                    grown.append(part)
            grown = self._unrestored(grown)
            if not context.any_rank(grown):
                break
            # An array that gets longer is a cache, which may soon be full. A list of more arrays may yet be flushed.
            earlier, n_arrays = n_arrays, {part.place: len(shapes_in(part.read())) for part in grown}
            is_cache = any(count == earlier.get(place) for place, count in n_arrays.items())
            is_enough = n_calls >= _MAX_WATCHED_CALLS and not any(map(began_empty, grown))
            if n_calls > 1 and context.any_rank(is_cache or is_enough or time.monotonic() - began_s > _WATCH_BUDGET_S):
                break
        return grown

    # After the samples.

    def restore_what_matters(self, timed: Timed, marks: dict[str, bytes]) -> bool:
        """Restore what the calls have changed if that matters, and tell whether the samples must be taken again.

        `timed` is the code as it was sampled, and `marks` the fingerprints of the declared tensors before any call.
        """
        self.timed = timed
        inputs, any_rank = self._inputs, self._context.any_rank
        under_reset = inputs.with_copies(self._context.benchmark.reset)
        names = [name for name in inputs.changed_since(marks) if name not in under_reset]
        changed = self._unrestored(self._state.start.changed())
        if uncopied := [part for part in changed if isinstance(part, Values) and part.start is None]:
            why = f"there is no room for a copy of {abridged(_names_of(uncopied), 3)}, which the calls change"
            self.warnings.append(warning("state_unwatched", why=why))
        changed = [part for part in changed if part not in uncopied]
        counters = [part for part in changed if _is_counter(part)]
        data, moving = self._find_data([part for part in changed if part not in counters])
        restores_data = any_rank(names or data) and self._restore_data(names, data, moving)
        return (any_rank(counters) and self._restore_counters(counters)) or restores_data

    def _find_data(self, changed: list[Part]) -> tuple[list[Part], list[Values]]:
        """Pick the parts that every call works on, from those that one call has made or filled for good.

        Also give the arrays whose values move on with each call.
        """
        changed = [part for part in changed if isinstance(part, Values | Contents | Binding)]
        made = [part for part in changed if began_empty(part) or is_flag(part)]
        parts = [part for part in changed if part not in made and type(part.start) not in PLAIN]
        if not self._context.any_rank(parts):
            return [], []
        before = [part.stamp() if isinstance(part, Values) else part.read() for part in parts]
        self._call()
        data: list[Part] = []
        moving, settled = [], []
        for part, held in zip(parts, before, strict=True):
            if isinstance(part, Values):
                stamp = part.stamp()
                if stamp[0] != held[0]:
                    moving.append(part)
                if stamp != held:
                    data.append(part)
                # A table of indices that is filled once may begin with any, and a call on those could crash.
                elif not made or "float" in str(part.buffer.dtype) or _is_rearranged(part):
                    settled.append(part)
            elif isinstance(part, Contents):
                if not part.equals(held) or _is_rearranged(part):
                    data.append(part)
            elif not same(part.read(), held):
                data.append(part)
        return data + self._written_again(settled), moving

    def _written_again(self, settled: list[Values]) -> list[Values]:
        """Pick the arrays that a call changes when they are as they began, as a sort does, and no lazy table."""
        if not self._context.any_rank(settled):
            return []
        held = [part.read("cpu") for part in settled]
        rewind(settled)
        self._call()
        written = [part for part in settled if part.has_changed()]
        restorer(zip(settled, held, strict=True))()
        return written

    def _restore_data(self, names: list[str], parts: list[Part], moving: list[Values]) -> bool:
        inputs, any_rank = self._inputs, self._context.any_rank
        tensors = [inputs.reachable()[name] for name in names]
        drifted = [*tensors, *(part.buffer for part in moving)]
        drifted += [part.read() for part in parts if isinstance(part, Binding)]
        drifted_shares = list(map(_abnormal_share, drifted))
        restore_parts = self._from_start(parts)[0]
        restore_initial = in_sequence(restore_parts, inputs.refill)
        if any_rank(not self._has_room_for(names, parts, copies=2)):
            restore_drifted: Restore = self._call  # it follows a call from the start, so this is the third's state
            put_back = None
        else:
            put_back = saved(parts)
            restore_drifted = in_sequence(put_back, inputs.restorer(names))
            inputs.refill()
            restore_initial = in_sequence(restore_parts, inputs.restorer(names))
        rounds = _CONFIRMATIONS if self._has_fixed_batch else 1
        changes_time = all(self._slower_state([restore_initial, restore_drifted]) is not None for _ in range(rounds))

        restore_initial()
        initial = [*tensors, *(part.buffer for part in moving)]
        initial += [part.start for part in parts if isinstance(part, Binding)]
        shares = zip(drifted_shares, map(_abnormal_share, initial), strict=True)
        spoils = any_rank(any(last - first > _SPOILED_SHARE for last, first in shares))
        inputs.refill()
        if changes_time or spoils:
            return self._restore_from_now_on(names, parts, "that changes their time" if changes_time else None)
        if put_back:
            put_back()
        return False

    def _restore_counters(self, counters: list[Part]) -> bool:
        """Restore numbers if the calls have become slower as those went up, as with a position in a fixed cache.

        They run on between the calls of this trial, so that work which only some calls do is not taken for that.
        """
        restore_initial = self._from_start(counters)[0]
        running = [saved(counters)]

        def pause_and_rewind() -> None:
            running[0] = saved(counters)
            restore_initial()

        states = [pause_and_rewind, lambda: running[0]()]
        if all(self._slower_state(states, only=1) for _ in range(_CONFIRMATIONS)):
            return self._restore_from_now_on([], counters, "the calls get slower as it goes up")
        return False

    def _slower_state(self, states: list[Restore], only: int | None = None) -> int | None:
        """Give the index of the state from which a call takes longer than from the other, if there is one.

        Each of the two `states` restores one. Single calls from each are made in turn, to meet the same caches and
        machine. With `only`, it is asked just whether that one is the slower.
        """
        context, began_s = self._context, time.monotonic()
        timer = context.device.timer(self.timed, "auto", context.benchmark.measure.cache, 1)
        times_us: list[list[float]] = [[] for _ in states]
        try:
            for n_pairs in range(1, _MAX_PAIRS + 1):
                for restore, state_times_us in zip(states, times_us, strict=True):
                    restore()
                    context.groups.line_up()
                    state_times_us += context.groups.largest([timer.sample(1)])
                index = int(min(times_us[1]) > min(times_us[0])) if only is None else only
                slow, fast = times_us[index], times_us[1 - index]
                is_enough = n_pairs >= _MIN_PAIRS_IF_ALIKE or min(fast) > _LONG_CALL_US
                if is_enough and not _is_slower(min(slow), min(fast)):
                    return None
                if n_pairs >= _MIN_PAIRS_IF_DIFFERENT and context.any_rank(
                    time.monotonic() - began_s > _PAIRS_BUDGET_S
                ):
                    break
        finally:
            timer.close()
        return index if _is_slower(min(slow), statistics.median(fast)) else None


def _is_rearranged(part: Part) -> bool:
    """Whether a part holds the values that it began with in another order, or fewer of them."""
    if isinstance(part, Contents):
        return len(part.read()) < len(part.start) or set(map(id, part.read())) == set(map(id, part.start))
    sides = [
        side if isinstance(side, np.ndarray) else np.from_dlpack(bits_of(side.cpu()))
        for side in (part.read(), part.start)
    ]
    counts = [np.bincount(np.frombuffer(side.tobytes(), np.uint8), minlength=256) for side in sides]
    return bool((counts[0] == counts[1]).all())
