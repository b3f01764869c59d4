"""A second look at a wrong first call, with torch.compile switched off and each op watched.

Two things that right code does show only there: autocast lowers the precision of some ops, and compiled code draws
other random numbers than the same code does eagerly. Such compiled code is held only to drawing at all, to its
shapes, to finite values, and to the parts of the result that depend on no random number.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from runner.worker.check.judge import CheckResult
from runner.worker.check.outputs import RESULT, Mismatch, Trial, parts_of
from runner.worker.check.tolerances import SIXTEEN_BITS, default_rtol
from runner.worker.check.trials import Trials
from runner.worker.inputs.memory import NoRoom

_RANDOM_HINT = (
    ". The reference draws random numbers, and the code must draw the same. If it cannot, set train: false for a "
    "module, or judge the answer with check.compare"
)


def _random_state(device: str) -> bytes:
    states = [torch.get_rng_state(), *([] if device == "cpu" else [torch.cuda.get_rng_state(device)])]
    return b"".join(state.numpy().tobytes() for state in states)


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _storage(value: Any) -> torch.UntypedStorage | None:
    with contextlib.suppress(AttributeError, RuntimeError):  # a number, or a sparse tensor
        return value.untyped_storage()  # type: ignore[no-any-return]
    return None


class _Influence:
    """The tensors that one sort of op is known to have had no part in. Any other may depend on one."""

    def __init__(self) -> None:
        self.has_begun = False
        self._free: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def is_free(self, value: Any) -> bool:
        return not self.has_begun or _storage(value) in self._free

    def note(self, given: list[torch.Tensor], written: list[torch.Tensor], is_source: bool, is_known: bool) -> None:
        """Follow one op. What it writes is not `is_known` if a kernel that torch does not see may yet fill it."""
        if not self.has_begun:
            self._free.update(storage for storage in map(_storage, given) if storage is not None)
        self.has_begun |= is_source
        is_free = is_known and not is_source and all(map(self.is_free, given))
        for storage in map(_storage, written):
            if storage is not None:
                (self._free.add if is_free else self._free.discard)(storage)


class _Watch(TorchFunctionMode):
    """The ops of one call: which of them autocast lowers, which draw random numbers, and what each sort reaches."""

    def __init__(self, device: str, inputs: Iterable[torch.Tensor] = ()) -> None:
        self._device = device
        self.dtypes: set[torch.dtype] = set()  # that autocast has computed in
        self.autocast, self.random = _Influence(), _Influence()
        for influence in (self.autocast, self.random):
            influence.note(list(inputs), [], is_source=False, is_known=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = _random_state(self._device)
        returned = func(*args, **(kwargs or {}))
        given = list(_tensors([*args, *(kwargs or {}).values()]))
        name = getattr(func, "__name__", "")
        written = given[:1] if name == "__setitem__" else list(_tensors([returned]))
        lowered = {tensor.dtype for tensor in written if _is_lowered(tensor, given)}
        self.dtypes |= lowered
        self.autocast.note(given, written, bool(lowered), "empty" not in name)
        self.random.note(given, written, _random_state(self._device) != before, "empty" not in name)
        return returned


def _is_lowered(result: torch.Tensor, given: list[torch.Tensor]) -> bool:
    """Whether an op under autocast gave that dtype for an input that has another."""
    kind = result.device.type
    if result.dtype not in SIXTEEN_BITS or kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return False
    has_other = any(tensor.is_floating_point() and tensor.dtype != result.dtype for tensor in given)
    return has_other and result.dtype == torch.get_autocast_dtype(kind)


def _may_be_compiled() -> bool:
    return "torch._dynamo" in sys.modules


def _watch(trials: Trials, trial: Trial) -> tuple[Trial, list[tuple[_Watch, dict[str, Any]]]]:
    """Call the code and the reference again. Return the trial, and each one's watch with the parts of its result."""
    device, watched = trials.context.device.name, []
    if trials.workload.uses_torch:
        trials.inputs.refill()
        watch = _Watch(device, list(trials.inputs.reachable().values()))

        def call() -> object:
            with watch:
                return trials.workload.timed.call()

        trial = trials.run(0, call=call)
        watched.append((watch, parts_of(RESULT, trial.result)))
    if trials.judge.reference:
        expected = {}
        with trials.judge.reference.called_within(watch := _Watch(device)), contextlib.suppress(Mismatch):
            expected = {pair.name: pair.expected for pair in trials.judge.oracle(trial).pairs()}
        watched.append((watch, {name: value for name, value in expected.items() if name.startswith(RESULT)}))
    return trial, watched


def _free_of(influences: list[tuple[_Influence, dict[str, Any]]]) -> set[str]:
    """Name the parts of the result that are free of one sort of op, in the code and in the reference."""
    free = ({name for name, part in parts.items() if influence.is_free(part)} for influence, parts in influences)
    return set.intersection(*free)


def _eagerly() -> contextlib.AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if _may_be_compiled() else contextlib.nullcontext()


def _note_autocast(trials: Trials, watched: list[tuple[_Watch, dict[str, Any]]]) -> None:
    if dtypes := set().union(*(watch.dtypes for watch, _ in watched)):
        policy = trials.judge.tolerances
        policy.autocast = max(dtypes, key=default_rtol)
        policy.outside_autocast = _free_of([(watch.autocast, parts) for watch, parts in watched])


def allow_for_autocast(trials: Trials) -> None:
    """Look for autocast in code whose first answer was right without it. Every rank calls this."""
    if trials.workload.uses_torch and not trials.context.any_rank(trials.judge.tolerances.autocast):
        with _eagerly():
            _note_autocast(trials, _watch(trials, Trial({}, None, 0))[1])


def look_again(
    trials: Trials, trial: Trial, result: CheckResult, check: Callable[[Trial], CheckResult]
) -> tuple[Trial, CheckResult]:
    """Allow for autocast and for a compiler's random numbers, and return the last call with the judgement that stands.

    Every rank calls this, once the first call was wrong on any.
    """
    context, policy = trials.context, trials.judge.tolerances
    with _eagerly():
        try:
            trial, watched = _watch(trials, trial)
        except Exception as error:  # the answer is wrong already, and code need not bear watching
            if context.groups.size > 1 or isinstance(error, NoRoom):
                raise
            return trial, result
        _note_autocast(trials, watched)
        draws = context.any_rank(any(watch.random.has_begun for watch, _ in watched))
        is_right_eagerly = False
        if draws:
            eagerly = check(trial)
            is_right_eagerly = not context.any_rank(eagerly.wrong)
            result = result if is_right_eagerly or not eagerly.wrong else eagerly
    may_draw_otherwise = is_right_eagerly and _may_be_compiled()
    if not context.any_rank(policy.autocast or may_draw_otherwise):
        reference_draws = trials.judge.reference and watched[-1][0].random.has_begun
        if result.wrong and reference_draws and not is_right_eagerly:
            result.wrong += _RANDOM_HINT
        return trial, result

    trials.inputs.refill()
    context.reseed(1)  # as the trial begins
    before = _random_state(context.device.name)
    trial = trials.run(0)
    has_drawn = _random_state(context.device.name) != before
    result = check(trial)
    if context.any_rank(result.wrong) and context.any_rank(may_draw_otherwise and has_drawn):
        trials.judge.not_random = _free_of([(watch.random, parts) for watch, parts in watched])
        result = check(trial)
    return trial, result
