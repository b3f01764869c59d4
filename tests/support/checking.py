"""The check of a case, made in the test's own process."""

from runner.config.benchmark import parse_benchmark
from runner.worker.caller import Caller
from runner.worker.check.checker import Checker
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.distributed import ProcessGroups
from runner.worker.inputs.tensors import Inputs
from runner.worker.timing.cpu import CpuDevice
from runner.worker.workload import Workload


def inputs_of(tensors, check=None, seed=0):
    benchmark = parse_benchmark({"kind": "python", "tensors": tensors, "args": list(tensors), "check": check})
    return Inputs(Context(benchmark, {}, seed, CpuDevice(), ProcessGroups()))


def check_of(inputs, call, whole=True, time_us=1e9, set_up=None):
    """What the probes find, with no timing between them. Without `whole`, only those before it are made."""
    workload = Workload(Timed(call), inputs)
    if set_up:
        workload.has_setup, workload.set_up_again = True, set_up
    checker = Checker(workload, inputs, Caller(workload.timed, inputs.context))
    checker.before_timing()
    if whole and not checker.checked.failed:
        checker.after_timing(time_us)
        inputs.refill()
    return checker.checked
