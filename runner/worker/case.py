"""The life of one case in one rank: build it, check it, time it, check it again, and observe it."""

import contextlib
import os
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner import triton_internals
from runner.config.benchmark import Benchmark, TensorBenchmark, parse_benchmark
from runner.config.schema import Profile
from runner.dtypes import is_dtype_axis, parse_dtype
from runner.errors import BadValue, Skip, Unfit
from runner.plan.kind import kind_of, runs_user_code
from runner.plan.notes import leave_note
from runner.protocol import SCRATCH_VARIABLE, Discover, Discovery, Done, Measured, Precompile, Task
from runner.results.checks import FAILED, FIRST_CALL, PASSED
from runner.results.kernels import kernel_metrics, remarks_on
from runner.results.measurement import Measurement, Observation
from runner.results.records import CompiledKernel, Method, WrongValues
from runner.results.warnings import warning
from runner.units import abridged
from runner.worker.caller import Caller
from runner.worker.candidate import blaming_reference, guarded, load_shared
from runner.worker.check import tf32
from runner.worker.check.checker import Checked, Checker
from runner.worker.check.reference import variant_names
from runner.worker.context import Context
from runner.worker.description import Describer
from runner.worker.device import Device
from runner.worker.distributed import ProcessGroups
from runner.worker.importer import user_code
from runner.worker.inputs.memory import is_out_of_memory
from runner.worker.kept_modules import kept_modules
from runner.worker.timing.measurement import CaseTiming
from runner.worker.workload import Workload, build_workload, case_names, in_sequence, load_half


def run_case(task: Task, device: Device, groups: ProcessGroups) -> Iterator[Measured | Done]:
    """Run one case, and yield the messages for the supervisor.

    The measurement goes ahead of the counters and the trace, so that it survives a failure of theirs.
    """
    context = _make_context(task, device, groups)
    _prepare_process(task, context)
    if task.stands_in:
        yield _stand_in(task, context)
        yield Done(observation=Observation(), left_state=True)
        return
    with _skip_if_unfit(context.benchmark), _noting_syntax_error(), context.exits, guarded(context) as verify:
        context = replace(context, verify=verify)
        if kind_of(context.benchmark).calls_back:
            measurement, observation = _measure_when_called(task, context)
            if measurement is not None:
                yield _with_loaded_code(measurement, task, context)
        elif "capture" in task.passes:
            from runner.worker.capture.passes import capture_case

            measurement = capture_case(task, context, lambda workload: _check_and_time(task, workload, context))
            yield _with_loaded_code(measurement, task, context)
            yield Done(left_state=True, is_capture=True)
            return
        else:
            workload = build_workload(context)
            measurement = _measure(task, workload, context)
            if measurement is not None:
                yield _with_loaded_code(measurement, task, context)
            observation = _observe(task, workload, context, measurement)
            del workload  # what only it keeps alive is not state that the case has left behind
    yield Done(observation=observation, left_state=_has_left_state(context.benchmark))


def _stand_in(task: Task, context: Context[Any]) -> Measured:
    """Check the reference against itself, which leaves its answers to all that a candidate's check will ask."""
    with _noting_syntax_error(), context.exits:
        with blaming_reference(applies=True):
            load_shared(context.benchmark)
        is_exact = bool(context.benchmark.against)  # a function may be called otherwise here than for a candidate
        with blaming_reference(is_exact):
            if is_exact:  # it makes the same passes as the candidates
                passes = {name: value for name, value in context.names.items() if name == "autograd"}
                context = replace(context, names=variant_names(context.benchmark, context) | passes)
            workload = build_workload(context)
        assert workload.inputs
        caller = Caller(workload.timed, context)
        checker = Checker(workload, workload.inputs, caller)
        checker.ask_all(blaming_reference(is_exact))
        return _with_loaded_code(Measurement(), task, context)


def _measure_when_called(task: Task, context: Context[Any]) -> tuple[Measurement | None, Observation]:
    """Run a builder that calls back. Nothing is handed over until it ends, since it may yet fail the case."""
    outcomes: list[tuple[Measurement | None, Observation]] = []

    def measure(workload: Workload) -> list[float]:
        measurement = _measure(task, workload, context)
        outcomes.append((measurement, _observe(task, workload, context, measurement)))
        return measurement.times_us if measurement else []

    method = load_half(context.benchmark, kind_of(context.benchmark).builder)(context, measure) or {}
    if len(outcomes) != 1:
        raise BadValue(f"a case must time one call to its end, and this one timed {len(outcomes) or 'none'}")
    measurement, observation = outcomes[0]
    if measurement is not None:
        measurement = Measurement.model_validate(dict(measurement) | {"method": {**method, **measurement.method}})
    return measurement, observation


def discover_cases(request: Discover, device: Device, groups: ProcessGroups) -> Discovery:
    """List the cases that a benchmark's code has, with the discoverer that its kind names."""
    context = Context(parse_benchmark(request.benchmark), {}, request.seed, device, groups)
    user_code().take_from(request.tree)
    with context.exits:
        discovery: Discovery = load_half(context.benchmark, kind_of(context.benchmark).discoverer)(context)
    return discovery


def precompile_case(request: Precompile, device: Device, groups: ProcessGroups) -> list[CompiledKernel]:
    """Compile a case's kernels, with the precompiler that its kind names."""
    context = _make_context(request.task, device, groups)
    precompiler = load_half(context.benchmark, str(kind_of(context.benchmark).precompiler))
    with context.exits:
        return list(precompiler(context, request.capability))


def _make_context(task: Task, device: Device, groups: ProcessGroups) -> Context[Any]:
    benchmark = parse_benchmark(task.benchmark)
    values = dict(task.values)
    if not task.discovered:  # whose dtypes may be any library's
        values |= {name: parse_dtype(value) for name, value in values.items() if is_dtype_axis(name)}
    if isinstance(benchmark, TensorBenchmark) and "world_size" in values:
        values.setdefault("rank", groups.rank)
    profile = Profile.model_validate(task.profile)
    return Context(
        benchmark,
        case_names(benchmark, values, device),
        task.seed,
        device,
        groups,
        profiling=profile.active,
        sanitizer=flags.tool if (flags := profile.sanitizer) else None,
        brief=task.brief,
        deadline_s=time.monotonic() + benchmark.timeout.case_s,
        hosts=task.hosts,
        discovered=task.discovered,
        answers=task.answers,
        stands_in=task.stands_in,
    )


def _prepare_process(task: Task, context: Context[Any]) -> None:
    """Give the process groups, the device and the user's code the same start in every case."""
    benchmark = context.benchmark
    context.groups.begin_case(benchmark.timeout.case_s)
    context.device.begin_case(benchmark.measure.timer)
    if context.sanitizer:
        from runner.worker.profiling.sanitizer import prepare_sanitizer

        prepare_sanitizer()
    if runs_user_code(benchmark):
        context.reseed()
        user_code().take_from(task.tree)
        if task.is_try_out:
            user_code().origins.follow_files()
        user_code().state.is_wanted = not benchmark.measure.isolate
        user_code().state.begin()


@contextlib.contextmanager
def _skip_if_unfit(benchmark: Benchmark) -> Iterator[None]:
    """Skip a case that does not compile or does not fit its device, if the benchmark has `on_invalid: skip`."""
    try:
        yield
    except Exception as error:
        if getattr(benchmark, "on_invalid", None) == "skip" and (reason := _why_unfit(error)):
            raise Skip(reason) from error
        raise


@contextlib.contextmanager
def _noting_syntax_error() -> Iterator[None]:
    """Tell the host of a file that does not compile, and so never counts as loaded."""
    try:
        yield
    except SyntaxError as error:
        if error.filename and os.path.isfile(error.filename):
            leave_note("files", os.path.abspath(error.filename))
        raise


def _why_unfit(error: BaseException) -> str | None:
    if isinstance(error, Unfit):
        return str(error)
    if is_out_of_memory(error):
        return f"it does not fit the device's memory: {str(error).partition('. ')[0]}"
    return triton_internals.why_refused(error)


def _measure(task: Task, workload: Workload, context: Context[Any]) -> Measurement | None:
    """Profile or time the workload. A task that only observes makes a first call, and gives no measurement."""
    if context.profiling:
        return _profile(task, workload, context)
    if "time" in task.passes:
        return _check_and_time(task, workload, context)
    caller = Caller(workload.timed, context)
    caller()
    caller.watch()
    workload.timed = caller.timed()
    return None


def _profile(task: Task, workload: Workload, context: Context[Any]) -> Measurement:
    """Make the exact number of calls that profile mode promises, with no check."""
    from runner.worker.profiling.profile_mode import run_profiled

    profile = Profile.model_validate(task.profile)
    caller, call = Caller(workload.timed, context), workload.timed.call
    timed = replace(workload.timed, call=lambda: caller.settle(call())) if workload.inputs else workload.timed
    with contextlib.ExitStack() as around:
        if context.sanitizer:
            from runner.worker.profiling.sanitizer import sanitized

            around.enter_context(sanitized(workload, context.device))
        time_us = run_profiled(task.case, timed, context.device, context.groups, profile.warmup, profile.calls)
    method: Method = {"timer": "host", "cache": "warm", "batch": profile.calls, "stop": "count", **workload.method}
    return Measurement(
        profiled_time_us=time_us if workload.takes_part else None, method=method, warnings=caller.warnings()
    )


def _check_and_time(task: Task, workload: Workload, context: Context[Any]) -> Measurement:
    """Check the workload, time it and check it again. Its `timed` is left as the samples were taken."""
    caller, inputs = Caller(workload.timed, context), workload.inputs
    is_probed = context.is_checked or workload.uses_torch  # Python code may have a cache, with a check or without
    checker = Checker(workload, inputs, caller) if inputs and is_probed else None
    marks = inputs.marks() if inputs else {}
    describer = Describer(workload.described_call, inputs)
    checked = _first_calls(workload, context, caller, checker)
    context.verify()

    measurement = Measurement()
    restored = checker.to_restore if checker else []
    if not checked.failed:
        if inputs:
            caller.watch()
        timed = caller.timed()
        if inputs and context.any_rank(restored):
            timed = replace(timed, reset=in_sequence(inputs.restorer(restored), timed.reset))
        timing = CaseTiming(workload, timed, context, task, checker.spare_bytes if checker else 0)
        measurement = timing.run(marks)
        context.verify()
        workload.timed = timing.timed
        put_back = [*getattr(context.benchmark, "reset", ()), *restored, *measurement.method.get("restored", [])]
        measurement = measurement.model_copy(update={"inputs": describer.finish(put_back)})

    # These are read now, since the check puts back what the calls have changed.
    warnings = workload.warnings()
    if not checked.failed and (spent := workload.state.spent_iterators()):
        warnings = [*warnings, warning("spent_iterator", names=abridged(spent, 3))]
    late_method = workload.method_after_timing()
    if checker and not checked.failed:
        checker.after_timing(statistics.median(measurement.times_us or [0.0]))

    method: Method = {**checked.method, **workload.method, **late_method}
    warnings += [*caller.warnings(is_right=checked.holds), *checked.warnings]
    if checked.failed:
        wrong_values = _save_evidence(workload, checked, context)
        return Measurement(
            wrong=checked.wrong, wrong_values=wrong_values, checks=checked.checks, method=method, warnings=warnings
        )
    if restored:
        method["restored"] = list(dict.fromkeys([*restored, *measurement.method.get("restored", [])]))
    if workload.uses_torch and tf32.in_products(context.device.name):
        method["tf32"] = True
    kernels = workload.launched_code().on(context.device).kernels
    metrics = {**measurement.metrics, **kernel_metrics(kernels), **checked.metrics}
    if caller.first_us:
        metrics["first_call_us"] = caller.first_us
    fields = {
        "checks": checked.checks,
        "metrics": metrics,
        "method": {**measurement.method, **method},
        "kernels": kernels,
        "warnings": [*warnings, *measurement.warnings, *remarks_on(kernels)],
    }
    # Validated here, so that a kind's mistake fails its own case, and not the supervisor.
    return Measurement.model_validate(dict(measurement) | fields)


def _save_evidence(workload: Workload, checked: Checked, context: Context[Any]) -> WrongValues | None:
    """Save the evidence on the first rank that is wrong, whose reason the result gives. Every rank calls this."""
    precedence = context.groups.size - context.groups.rank if checked.wrong else 0
    is_first = context.groups.largest([precedence])[0] == precedence
    save = checked.evidence.save if checked.evidence else workload.save_evidence
    return save(os.environ[SCRATCH_VARIABLE]) if is_first and save else None


def _first_calls(workload: Workload, context: Context[Any], caller: Caller, checker: Checker | None) -> Checked:
    """Make the calls before the timing, with the check if there is one.

    Lazy loading and compiling happen here, before any timer can be held up by them.
    """
    if checker:
        checker.before_timing()
        return checker.checked
    if workload.checks_itself:
        wrong: object = workload.check()
        if not (wrong is None or (isinstance(wrong, str) and wrong)):
            raise BadValue(f"a workload's `check` must return None or a text that says what is wrong, not {wrong!r}")
        return Checked(context.any_rank(wrong), wrong, {FIRST_CALL: FAILED if wrong else PASSED})
    if context.is_checked:
        raise BadValue("the benchmark has a check, but its kind's workload has neither `inputs` nor a `check`")
    caller()
    return Checked()


def _with_loaded_code(measurement: Measurement, task: Task, context: Context[Any]) -> Measured:
    """Make the message of a measurement, which also says which of the user's files were loaded."""
    context.verify()
    if not runs_user_code(context.benchmark):
        return Measured(measurement=measurement)
    code = user_code()
    borrowed = sorted(code.origins.borrowed())
    if borrowed and not measurement.wrong_values:  # to save those, kernrig has borrowed safetensors itself
        raise BadValue(f"the code imports {borrowed[0]}, which is not installed for {sys.executable}. Install it there")
    measurement = measurement.model_copy(update={"warnings": [*code.warnings(), *measurement.warnings]})
    return Measured(measurement=measurement, loaded=code.origins.report(is_full=not task.brief))


def _observe(task: Task, workload: Workload, context: Context[Any], measurement: Measurement | None) -> Observation:
    """Collect the counters, the trace and the profile that the task asks for, unless the answer was wrong.

    Their modules are imported only when asked for, which is how profile mode keeps CUPTI out of the process.
    """
    benchmark, observation = context.benchmark, Observation()
    if task.passes == ("time",):
        return observation
    if measurement is not None and not context.profiling:
        if context.any_rank(measurement.wrong):
            return observation
        if workload.inputs and measurement.checks:
            workload.inputs.refill()  # the probes have left other values than those that were timed
    if "counters" in task.passes:
        from runner.worker.profiling.counters import collect

        cache, batch = benchmark.measure.cache, benchmark.measure.batch or 1
        cold = cache == "cold" or (cache == "auto" and batch == 1)
        counters, warnings = collect(benchmark.counters, workload.timed, context.device, cold=cold)
        observation = Observation(counters=counters, warnings=warnings)
    if "trace" in task.passes:
        from runner.worker.profiling.trace import record

        path = Path(os.environ[SCRATCH_VARIABLE]) / "trace.json"
        observation = observation.model_copy(update={"trace": record(workload, context, benchmark.trace, path)})
    if "breakdown" in task.passes and measurement is not None:
        from runner.worker.profiling.breakdown import break_down

        profile, warnings = break_down(workload.timed, context, measurement, task.tree)
        observation = observation.model_copy(update={"profile": profile, "warnings": observation.warnings + warnings})
    if "assembly" in task.passes:
        from runner.worker.profiling.assembly import keep_assembly

        kernels, warnings = keep_assembly(workload, context)
        observation = observation.model_copy(update={"kernels": kernels, "warnings": observation.warnings + warnings})
    return observation


def _has_left_state(benchmark: Benchmark) -> bool:
    """Whether the user's code has changed the process. That is watched only where `measure.isolate` leaves it open."""
    is_watched = runs_user_code(benchmark) and benchmark.measure.isolate is None
    if not is_watched:
        return False
    # A test runner always has.
    return benchmark.discovers or user_code().state.has_changed() or not kept_modules().put_back()
