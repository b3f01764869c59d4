"""One case in one rank: build, check, time, and then the passes that observe."""

import importlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from runner.config.schema import Benchmark, Profile
from runner.dtypes import is_dtype_axis, parse_dtype
from runner.plan.shapes import derive_names
from runner.protocol import SCRATCH_VARIABLE, Done, Measured, Task
from runner.results.measurement import Measurement, Observation
from runner.worker.devices.base import Device
from runner.worker.sampling import Sampler
from runner.worker.team import Team
from runner.worker.workloads.base import Context, Workload, call_once


def _first_call(workload: Workload, context: Context) -> None:
    """Lazy loading and compiling happen here, before any timer can be held up by them."""
    context.team.meet()
    call_once(workload.timed, context)


def _without_delays(times_us: list[float], batch: int, delays_us: list[float]) -> list[float]:
    """A straggler's sleep is lateness, which shows in the other ranks' times and not in its own."""
    if not delays_us:
        return times_us
    slept = np.reshape(delays_us[-len(times_us) * batch :], (len(times_us), batch)).mean(axis=1)
    return [max(time - float(delay), 1e-3) for time, delay in zip(times_us, slept, strict=True)]


def _time(workload: Workload, context: Context, batch: int | None) -> Measurement:
    measure, device = context.benchmark.measure, context.device
    if workload.check:
        wrong = workload.check()
        if context.team.largest([float(wrong is not None)])[0]:
            return Measurement(wrong=wrong, checked=True, method=workload.method)
    else:
        _first_call(workload, context)
    context.team.meet()  # a GPU timer makes calls of its own, and the check takes some ranks longer
    timer = device.timer(workload.timed, measure.timer, measure.cache, measure.batch) if workload.takes_part else None
    try:
        fixed = 1 if context.benchmark.reset else measure.batch or batch
        sampled = Sampler(timer, context.team).run(measure, fixed, workload.default_batch)
        if timer is None:
            return Measurement(checked=bool(workload.check))
        times_us = _without_delays(sampled.times_us, sampled.batch, workload.delays_us)
        report = timer.report(len(times_us))
    finally:
        if timer is not None:
            timer.close()
    method = {"batch": sampled.batch, "stop": sampled.stop, "threads": torch.get_num_threads()}
    return Measurement(
        checked=bool(workload.check),
        times_us=times_us,
        throttled=report.throttled,
        work=workload.work,
        peak_bytes_per_s=device.peak_bytes_per_s,
        metrics={**report.metrics, **workload.metrics()},
        method={**report.method, **method, **workload.method},
        warnings=report.warnings,
    )


def _profile(task: Task, workload: Workload, context: Context, profile: Profile) -> Measurement:
    from runner.worker.observers.profile import run_profiled

    time_us = run_profiled(task.case, workload.timed, context.device, context.team, profile.warmup, profile.calls)
    method = {"timer": "host", "cache": "warm", "batch": profile.calls, "stop": "count", **workload.method}
    return Measurement(profiled_time_us=time_us if workload.takes_part else None, method=method)


def _observe(task: Task, workload: Workload, context: Context) -> Observation:
    """Imported only when asked for, which is how profile mode keeps CUPTI out of the process."""
    benchmark, observation = context.benchmark, Observation()
    if "counters" in task.passes:
        from runner.worker.observers.counters import collect

        cold = benchmark.measure.cache == "cold" or (
            benchmark.measure.cache == "auto" and (benchmark.measure.batch or 1) == 1
        )
        counters, warnings = collect(benchmark.counters, workload.timed, context.device, cold=cold)
        observation = Observation(counters=counters, warnings=warnings)
    if "trace" in task.passes:
        from runner.worker.observers.trace import record

        path = Path(os.environ[SCRATCH_VARIABLE]) / "trace.json"
        observation = observation.model_copy(update={"trace": record(workload, context, benchmark.trace, path)})
    return observation


def run_case(task: Task, device: Device, team: Team) -> Iterator[Measured | Done]:
    benchmark, profile = Benchmark.model_validate(task.benchmark), Profile.model_validate(task.profile)
    values = {name: parse_dtype(value) if is_dtype_axis(name) else value for name, value in task.values.items()}
    context = Context(benchmark, derive_names(benchmark, values), task.seed, device, team, profile.active)
    team.begin_case(benchmark.timeout.case_s)
    device.begin_case()
    if benchmark.kind == "python":  # for tensors that the user's code draws itself
        torch.default_generator.manual_seed((task.seed + team.rank) % 2**63)
        np.random.seed((task.seed + team.rank) % 2**32)
        if device.name != "cpu":
            torch.cuda.manual_seed((task.seed + team.rank) % 2**63)
    workload = importlib.import_module(f"runner.worker.workloads.{benchmark.kind}").build(context)
    if profile.active:
        yield Measured(measurement=_profile(task, workload, context, profile))
    elif "time" in task.passes:
        measurement = _time(workload, context, task.batch)
        yield Measured(measurement=measurement)
        if len(task.passes) > 1 and team.largest([float(measurement.wrong is not None)])[0]:
            yield Done()
            return
    else:
        _first_call(workload, context)
    yield Done(observation=_observe(task, workload, context))
