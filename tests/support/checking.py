"""The check of a case, made in the test's own process."""

from runner.config.benchmark import parse_benchmark
from runner.worker.checking.checker import Checker
from runner.worker.devices.base import Timed
from runner.worker.devices.cpu import CpuDevice
from runner.worker.team import Team
from runner.worker.workloads.base import Workload
from runner.worker.workloads.calling import Caller
from runner.worker.workloads.context import Context
from runner.worker.workloads.tensors import Inputs


def inputs_of(tensors, check=None, seed=0):
    benchmark = parse_benchmark({"kind": "python", "tensors": tensors, "args": list(tensors), "check": check})
    return Inputs(Context(benchmark, {}, seed, CpuDevice(), Team()))


def check_of(inputs, call, whole=False, time_us=1e9, **more):
    """What the check finds before the timing, or with `whole` also after it."""
    workload = Workload(Timed(call), inputs, **more)
    checker = Checker(workload, inputs, Caller(workload.timed, inputs.context))
    checker.before_timing()
    if whole:
        checker.after_timing(time_us)
    return checker.checked
