"""The calls that a capture makes once its case is checked and warm, and the archive that it leaves."""

import contextlib
import os
import time
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from statistics import median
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
from runner.worker.profiling.self_times import LEAST_KEPT
from runner.worker.workload import Workload, build_workload

_ROUNDS = (3, 15)  # at least and at most
_ROUNDS_S = 3.0
_NAMED = 0.1  # of the time in functions, from which one is named
_EXPLAINED = 0.05  # of the call: a smaller rest beside the ops is not looked into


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


def _medians(first: Sequence[Any], rounds: Sequence[Sequence[Any]], subject: str) -> list[float]:
    """The usual time of each call in `first`, over the rounds that call the same ops or modules in the same order."""
    order = attrgetter(subject)
    alike = [calls for calls in rounds if list(map(order, calls)) == list(map(order, first))] or [first]
    return [median(call.reading() for call in calls) for calls in zip(*alike, strict=True)]


class _Times:
    """The usual time of the whole call, and of each op and module in it, from rounds of further calls."""

    def __init__(self, timed: Timed, first: Recording, whole_ops: bool) -> None:
        context, wholes_us, of_ops, of_modules, idle = first.context, [], [], [], []
        began_s = time.monotonic()
        for count in range(1, _ROUNDS[1] + 1):
            prepare(timed, context)
            stop = first.clock.start_on_host()
            call_once(timed, context)
            wholes_us.append(stop()())
            recording = Recording(context, first.clock, first.modules)
            recording.make(timed, whole_ops=whole_ops)
            of_ops.append(recording.ops)
            idle += recording.idle
            if first.modules:  # watching their ops would slow them
                recording = Recording(context, first.clock, first.modules)
                recording.make(timed, sees_ops=False)
                of_modules.append(recording.module_calls)
            if count >= _ROUNDS[0] and context.any_rank(time.monotonic() - began_s > _ROUNDS_S):
                break
        self.whole_us = median(wholes_us)
        watching_us = median(reading() for reading in idle) if idle else 0.0  # what even a view seems to take
        times_us = _medians(first.ops, of_ops, "op")
        self.ops_us = [max(LEAST_KEPT * time_us, time_us - watching_us) for time_us in times_us]
        self.modules_us = _medians(first.module_calls, of_modules, "module")
        ours, *others = (Counter(name_of(call.op) for call in calls) for calls in (first.ops, *of_ops))
        # The ops that some calls make more often than others.
        self.varying = {name for theirs in others for name in (ours - theirs) + (theirs - ours)}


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


def _outside(timed: Timed, context: Context[Any], measurement: Measurement, rest_us: float) -> list[tuple[str, float]]:
    """Name the largest functions, or on a GPU the kernels, that are a part of no op. `rest_us` is beside the ops."""
    times_us: dict[str, float] = defaultdict(float)
    with contextlib.suppress(BadValue):  # the code has a profiler of its own
        for part in break_down(timed, context, measurement, None)[0]:
            if part.kind == "kernel" and "::" not in (part.detail or ""):
                times_us[f"the kernel {part.name}"] += part.self_us
            elif context.device.name == "cpu" and "::" not in f"{part.name} {part.detail}":
                times_us[f"{part.name} ({part.file}:{part.line})" if part.file else part.name] += part.self_us
    names = sorted(times_us, key=times_us.__getitem__, reverse=True)
    if context.device.name != "cpu":
        return [(name, times_us[name]) for name in names]
    kept = min(1.0, rest_us / (sum(times_us.values()) or 1))  # a profiler slows Python
    return [(name, kept * times_us[name]) for name in names if times_us[name] >= _NAMED * sum(times_us.values())]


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
    rest_us = max(0.0, times.whole_us - sum(call.time_us for call in calls))
    is_explained = context.device.name == "cpu" and rest_us < _EXPLAINED * times.whole_us
    outside = _outside(timed, context, measurement, rest_us) if context.any_rank(not is_explained) else []
    if has_compiled():
        notices.append("torch.compile's own kernels are no ops. For the ops that they replace, capture it uncompiled")

    if context.groups.rank == 0:
        capture = Capture(time_us=times.whole_us, calls=calls, outside=outside, notices=notices)
        with zipfile.ZipFile(os.path.join(os.environ[SCRATCH_VARIABLE], ARCHIVE), "w") as archive:
            for name, data in {INDEX: capture.model_dump_json().encode(), **recording.saved}.items():
                archive.writestr(name, data)
    return measurement
