"""One case in one rank: build, check, time, check again, and then the passes that observe.

Telling a case that does not compile, or does not fit its device, from one that fails.
"""

import os
import statistics
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner import triton_internals
from runner.config.benchmark import TensorBenchmark, parse_benchmark
from runner.config.schema import Profile
from runner.dtypes import is_dtype_axis, parse_dtype
from runner.errors import BadValue, Skip, Unfit
from runner.plan.kind import runs_user_code
from runner.plan.shapes import derive_names
from runner.protocol import SCRATCH_VARIABLE, Done, Measured, Task
from runner.results.measurement import Measurement, Observation
from runner.results.records import Method
from runner.results.warnings import warning
from runner.worker.caller import Caller
from runner.worker.check import tf32
from runner.worker.check.checker import Checked, Checker
from runner.worker.context import Context
from runner.worker.device import Device
from runner.worker.distributed import ProcessGroups
from runner.worker.importer import process_code
from runner.worker.inputs.memory import is_out_of_memory
from runner.worker.process_state import busy_thread
from runner.worker.timing.measurement import CaseTiming
from runner.worker.workload import Workload, build_workload


def _why_unfit(error: BaseException) -> str | None:
    """The reason, if the error means only that the case does not compile or does not fit its device."""
    if isinstance(error, Unfit):
        return str(error)
    if is_out_of_memory(error):
        return f"it does not fit the device's memory: {str(error).partition('. ')[0]}"
    return triton_internals.why_refused(error)


def _checker(workload: Workload, context: Context[Any], caller: Caller) -> Checker | None:
    return Checker(workload, workload.inputs, caller) if workload.inputs and context.is_checked else None


def _first_calls(workload: Workload, context: Context[Any], caller: Caller, checker: Checker | None) -> Checked:
    """Lazy loading and compiling happen here, before any timer can be held up by them."""
    if checker:
        checker.before_timing()
        return checker.checked
    if workload.checks_itself:
        wrong = workload.check()
        return Checked(failed=context.any_rank(wrong), wrong=wrong)
    caller()
    return Checked(holds=False)


def _time(workload: Workload, context: Context[Any], task: Task) -> Measurement:
    """Check and time the workload, and leave its call as that was timed."""
    caller = Caller(workload.timed, context)
    checker, marks = _checker(workload, context, caller), workload.inputs.marks() if workload.inputs else {}
    checked, measurement = _first_calls(workload, context, caller, checker), Measurement()
    warnings = caller.warnings()
    if not checked.failed:
        if workload.inputs and (thread := busy_thread(caller, context.any_rank)):
            warnings.append(warning("busy_thread", thread=thread))
        timing = CaseTiming(workload, caller.timed(), context, task, checker.spare_bytes if checker else 0)
        measurement = timing.run(marks)
        workload.timed = timing.timed
    warnings = [*workload.warnings(), *warnings]  # now, since the check puts back what the calls have changed
    late_method = workload.method_after_timing()
    if checker and not checked.failed:
        checker.after_timing(statistics.median(measurement.times_us or [0.0]))
    method: Method = {**checked.method, **workload.method, **late_method}
    warnings += checked.warnings
    if checked.failed:
        return Measurement(wrong=checked.wrong, checked=True, method=method, warnings=warnings)
    if workload.uses_torch and tf32.in_products(context.device.name):
        method["tf32"] = True
    first_call = {"first_call_us": caller.first_us} if caller.first_us else {}
    whole = {
        "checked": checked.holds,
        "metrics": {**measurement.metrics, **checked.metrics, **first_call},
        "method": {**measurement.method, **method},
        "warnings": [*warnings, *measurement.warnings],
    }
    return measurement.model_copy(update=whole)


def _profile(task: Task, workload: Workload, context: Context[Any], profile: Profile) -> Measurement:
    from runner.worker.profiling.profile_mode import run_profiled

    caller, call = Caller(workload.timed, context), workload.timed.call
    timed = replace(workload.timed, call=lambda: caller.settle(call())) if workload.inputs else workload.timed
    time_us = run_profiled(task.case, timed, context.device, context.groups, profile.warmup, profile.calls)
    method: Method = {"timer": "host", "cache": "warm", "batch": profile.calls, "stop": "count", **workload.method}
    return Measurement(
        profiled_time_us=time_us if workload.takes_part else None, method=method, warnings=caller.warnings()
    )


def _observe(task: Task, workload: Workload, context: Context[Any]) -> Observation:
    """Imported only when asked for, which is how profile mode keeps CUPTI out of the process."""
    benchmark, observation = context.benchmark, Observation()
    if "counters" in task.passes:
        from runner.worker.profiling.counters import collect

        cold = benchmark.measure.cache == "cold" or (
            benchmark.measure.cache == "auto" and (benchmark.measure.batch or 1) == 1
        )
        counters, warnings = collect(benchmark.counters, workload.timed, context.device, cold=cold)
        observation = Observation(counters=counters, warnings=warnings)
    if "trace" in task.passes:
        from runner.worker.profiling.trace import record

        path = Path(os.environ[SCRATCH_VARIABLE]) / "trace.json"
        observation = observation.model_copy(update={"trace": record(workload, context, benchmark.trace, path)})
    return observation


def _measured(task: Task, measurement: Measurement, is_users: bool) -> Measured:
    if not is_users:
        return Measured(measurement=measurement)
    code = process_code()
    for name in sorted(code.origins.borrowed()):
        raise BadValue(f"the code imports {name}, which is not installed for {sys.executable}. Install it there")
    warned = measurement.model_copy(update={"warnings": [*code.warnings(), *measurement.warnings]})
    return Measured(measurement=warned, loaded=code.origins.report(with_packages=not task.brief))


def _passes(
    task: Task, workload: Workload, context: Context[Any], profile: Profile
) -> Generator[Measured, None, Observation]:
    is_users = runs_user_code(context.benchmark)
    if profile.active:
        yield _measured(task, _profile(task, workload, context, profile), is_users)
    elif "time" in task.passes:
        measurement = _time(workload, context, task)
        yield _measured(task, measurement, is_users)
        if len(task.passes) > 1 and context.any_rank(measurement.wrong):
            return Observation()
        if len(task.passes) > 1 and workload.inputs and context.is_checked:
            workload.inputs.refill()  # the check has left other values than those that were timed
    else:
        caller = Caller(workload.timed, context)
        caller()
        workload.timed = caller.timed()
    return _observe(task, workload, context)


def run_case(task: Task, device: Device, groups: ProcessGroups) -> Iterator[Measured | Done]:
    benchmark, profile = parse_benchmark(task.benchmark), Profile.model_validate(task.profile)
    values = {name: parse_dtype(value) if is_dtype_axis(name) else value for name, value in task.values.items()}
    if isinstance(benchmark, TensorBenchmark) and "world_size" in values:
        values.setdefault("rank", groups.rank)
    names, deadline_s = derive_names(benchmark, values), time.monotonic() + benchmark.timeout.case_s
    context = Context(benchmark, names, task.seed, device, groups, profile.active, task.brief, deadline_s, task.hosts)
    groups.begin_case(benchmark.timeout.case_s)
    device.begin_case(benchmark.measure.timer)
    if runs_user_code(benchmark):
        context.reseed()
        process_code().take_from(task.tree)
        process_code().state.begin()
    try:
        with context.exits:
            observation = yield from _passes(task, build_workload(context), context, profile)
    except Exception as error:
        if getattr(benchmark, "on_invalid", None) == "skip" and (reason := _why_unfit(error)):
            raise Skip(reason) from error
        raise
    is_watched = runs_user_code(benchmark) and benchmark.measure.isolate is None
    yield Done(observation=observation, left_state=is_watched and process_code().state.has_changed())
