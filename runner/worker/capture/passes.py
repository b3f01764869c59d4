"""The calls that a capture makes once its case is checked and warm, and the archive that it leaves."""

import contextlib
import math
import os
import time
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from runner.errors import BadValue, suggest
from runner.protocol import SCRATCH_VARIABLE, Task
from runner.results.captured import ARCHIVE, INDEX, Capture, CapturedCall
from runner.results.measurement import Measurement
from runner.units import abridged
from runner.worker.caller import call_once
from runner.worker.capture.describing import Describing, name_of
from runner.worker.capture.dispatch_internals import has_compiled
from runner.worker.capture.origins import Origins
from runner.worker.capture.recording import Clock, ModuleCall, Recording, prepare
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.profiling.breakdown import break_down
from runner.worker.workload import Workload, build_workload

_ROUNDS = (2, 15)  # at least and at most
_ROUNDS_S = 3.0
_NAMED = 5  # functions or kernels outside the ops


def _called_modules(timed: Timed, context: Context[Any], classes: Collection[str]) -> list[torch.nn.Module]:
    """Find the modules of these classes that a call uses."""
    called: dict[int, torch.nn.Module] = {}

    def note(module: torch.nn.Module, _: object) -> None:
        called[id(module)] = module

    if has_compiled():
        raise BadValue("--modules cannot see the modules of compiled code. Capture it with compile=eager")
    with register_module_forward_pre_hook(note):
        prepare(timed, context)
        call_once(timed, context)
    names = {type(module).__name__ for module in called.values()}
    for name in classes:
        if name not in names:
            hint = suggest(name, names) or "It calls no module at all."
            raise BadValue(f"--modules: the call uses no module of a class '{name}'. {hint}")
    return [module for module in called.values() if type(module).__name__ in classes]


def _sequence(recording: Recording) -> list[Any]:
    return [call.op for call in recording.ops]


class _Times:
    """The least time of the whole call, and of each op and module in it, over some rounds of calls."""

    def __init__(self, timed: Timed, first: Recording, whole_ops: bool) -> None:
        context = first.context
        self.whole_us = math.inf
        self.ops_us = [call.reading() for call in first.ops]
        self.modules_us = [call.reading() for call in first.module_calls]
        self.varying: set[str] = set()  # the ops that some calls make more often than others
        began_s = time.monotonic()
        for count in range(1, _ROUNDS[1] + 1):
            prepare(timed, context)
            stop = first.clock.start_on_host()
            call_once(timed, context)
            self.whole_us = min(self.whole_us, stop()())
            self._time_ops(timed, first, whole_ops)
            if first.modules:
                self._time_modules(timed, first)
            if count >= _ROUNDS[0] and context.any_rank(time.monotonic() - began_s > _ROUNDS_S):
                break

    def _time_ops(self, timed: Timed, first: Recording, whole_ops: bool) -> None:
        again = Recording(first.context, first.clock, first.modules)
        again.make(timed, whole_ops=whole_ops)
        if _sequence(again) == _sequence(first):
            self.ops_us = [min(best, call.reading()) for best, call in zip(self.ops_us, again.ops, strict=True)]
        else:
            ours, theirs = Counter(_sequence(first)), Counter(_sequence(again))
            self.varying |= set(map(name_of, (ours - theirs) + (theirs - ours)))

    def _time_modules(self, timed: Timed, first: Recording) -> None:
        again = Recording(first.context, first.clock, first.modules)
        again.make(timed, sees_ops=False)
        if [call.module for call in again.module_calls] == [call.module for call in first.module_calls]:
            calls = zip(self.modules_us, again.module_calls, strict=True)
            self.modules_us = [min(best, call.reading()) for best, call in calls]


def _taken(calls: Sequence[ModuleCall]) -> ModuleCall | None:
    """The outermost of some nested calls that can be written."""
    return next((call for call in calls if call.note.why_not is None), None)


def _with_passes(call: ModuleCall) -> CapturedCall:
    """A module's description, with those of its passes that the timed call makes."""
    described: CapturedCall = call.note
    assert described.module is not None
    autograd = "forward" if call.end_node > call.first_node else "none"
    if call.has_backward:
        autograd = "full" if call.is_timed else "backward"
    return described.model_copy(update={"module": described.module.model_copy(update={"autograd": autograd})})


def _add_up(recording: Recording, times: _Times) -> tuple[list[CapturedCall], list[str]]:
    """Count and time each distinct call. What a module that is taken does counts for that module alone."""
    counts: Counter[CapturedCall] = Counter()
    times_us: dict[CapturedCall, float] = defaultdict(float)
    notices = []
    for made, time_us in zip(recording.module_calls, times.modules_us, strict=True):
        if outer := _taken(made.within):
            notices.append(f"calls of {made.note.name} within {outer.note.name} count as a part of that")
        elif made.note.why_not:
            notices.append(f"{made.note.name} is not taken whole, since {made.note.why_not}. Its ops stand for it")
        elif made.is_timed or made.has_backward:
            counts[_with_passes(made)] += 1
            times_us[_with_passes(made)] += time_us * made.is_timed
    for call, time_us in zip(recording.ops, times.ops_us, strict=True):
        if not (outer := _taken(call.within)):
            counts[call.note] += 1
            times_us[call.note] += time_us
        elif call.is_backward:
            times_us[_with_passes(outer)] += time_us
    if times.varying:
        names = abridged(sorted(times.varying), 5)
        notices.append(f"not every call makes the same ops ({names}). The config has those of one call")
    calls = [call.model_copy(update={"calls": counts[call], "time_us": times_us[call]}) for call in counts]
    return calls, list(dict.fromkeys(notices))


def _outside(timed: Timed, context: Context[Any], measurement: Measurement) -> list[tuple[str, float]]:
    """Name the largest functions, or on a GPU the kernels, that are a part of no op."""
    times_us: dict[str, float] = defaultdict(float)
    with contextlib.suppress(BadValue):  # the code has a profiler of its own
        for part in break_down(timed, context, measurement, None)[0]:
            if part.kind == "kernel" and "::" not in (part.detail or ""):
                times_us[f"the kernel {part.name}"] += part.self_us
            elif context.device.name == "cpu" and "::" not in f"{part.name} {part.detail}":
                times_us[f"{part.name} ({part.file}:{part.line})" if part.file else part.name] += part.self_us
    return Counter(times_us).most_common(_NAMED)  # type: ignore[return-value]


def capture_case(task: Task, context: Context[Any], measure: Callable[[Workload], Measurement]) -> Measurement:
    """Build and measure a case, and then capture its call, unless that is wrong. Every rank makes the same calls."""
    origins = Origins(task.classes)
    with origins.watch(context):
        workload = build_workload(context)
    measurement = measure(workload)
    if context.any_rank(measurement.wrong):
        return measurement
    if workload.inputs and measurement.checks:
        workload.inputs.refill()  # the probes have left other values than those that were timed
    timed = workload.timed
    chosen = _called_modules(timed, context, task.classes) if task.classes else []

    survey = Recording(context, Clock(context))
    survey.make(timed)
    whole_ops = not context.any_rank(survey.needs_autograd or has_compiled())  # compiled code would be compiled anew
    recording = Describing(context, survey.clock, chosen, origins)
    recording.make(timed, whole_ops=whole_ops)
    if whole_ops and context.any_rank(recording.heeds_weights()):
        whole_ops, recording = False, Describing(context, survey.clock, chosen, origins)
        recording.make(timed)
    times = _Times(timed, recording, whole_ops)
    calls, notices = _add_up(recording, times)
    is_explained = context.device.name == "cpu" and sum(call.time_us for call in calls) > 0.9 * times.whole_us
    outside = _outside(timed, context, measurement) if context.any_rank(not is_explained) else []

    if context.groups.rank == 0:
        capture = Capture(time_us=times.whole_us, calls=calls, outside=outside, notices=notices)
        with zipfile.ZipFile(os.path.join(os.environ[SCRATCH_VARIABLE], ARCHIVE), "w") as archive:
            for name, data in {INDEX: capture.model_dump_json().encode(), **recording.saved}.items():
                archive.writestr(name, data)
    return measurement
