"""What a kind of benchmark supplies for one case. Deadlines, checks, sampling and profiling are the same for all."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import torch

from runner.config.benchmark import Benchmark
from runner.config.kinds import load_failure
from runner.errors import BadValue
from runner.plan.kind import kind_of
from runner.plan.shapes import derive_names
from runner.results.records import Method, Metrics, WrongValues
from runner.results.warnings import CaseWarning
from runner.worker.case_state import CaseState
from runner.worker.context import Context
from runner.worker.description import Call
from runner.worker.device import Timed
from runner.worker.device_code import DeviceCode
from runner.worker.inputs.bits import Tensors
from runner.worker.inputs.modules import Bound, make_module
from runner.worker.inputs.tensors import Inputs


class Workload:
    """The code under test with its tensors, ready to be called.

    A simple kind makes one as it is. Another subclasses it, and overrides what differs. Making one never calls the code
    under test, since profile mode promises an exact number of calls.
    """

    autotunes = False  # the first call runs the code many times over, so its answer does not count
    uses_torch = False  # so torch's settings, such as TF32, bear on it
    takes_part = True  # false on a rank outside the subgroup
    default_batch: int | None = None  # calls in a sample, unless `measure.batch` says; None lets the sampler choose
    events_per_call: int | None = None  # collective events that a trace must show; None if that is not known
    takes_any_dtype = False  # `bind` is overridden, and takes tensors of other dtypes than the case's
    checks_itself = False
    save_evidence: Callable[[str], WrongValues] | None = None  # in a folder, once its own `check` has failed
    has_setup = False  # the call may hold on to the values that it was made from

    def __init_subclass__(cls) -> None:
        """Derive two flags from the methods that a subclass overrides, so that neither can be forgotten."""
        cls.checks_itself = cls.check is not Workload.check
        cls.has_setup = cls.set_up_again is not Workload.set_up_again

    def __init__(self, timed: Timed, inputs: Inputs | None = None, work: Metrics | None = None) -> None:
        """Take the call that is timed. With `inputs`, kernrig checks it, and `work` defaults to the benchmark's."""
        if self.checks_itself and inputs:
            raise TypeError("a workload with `inputs` is checked by kernrig, so its own `check` would never be called")
        self.timed = timed
        self.inputs = inputs
        self.described_call = Call.of(timed.call)  # what it gets is held against the other side of a comparison
        self.state = CaseState()  # what the call reaches beside `inputs`
        if work is None:
            work = inputs.work() if inputs else {}
        self.work = work  # what one call does, from which the rates follow
        self.method = Method()  # how the code was built, to be stored with the result
        self.device_code = DeviceCode()
        self.extras: dict[str, Timed] = {}  # timed too, for the kind's rates
        self.delays_us: list[float] = []  # a straggler's wait in each call, which is not part of its own time

    def named_tensors(self) -> Tensors:
        """The tensors by the names that an error in their memory is told with."""
        return self.inputs.reachable() if self.inputs else {}

    # The check calls these.

    def check(self) -> str | None:
        """Call the code, and say what is wrong with its answer, if anything is. For a workload without inputs."""
        raise NotImplementedError

    def restore(self) -> None:
        """Put back what calls change beside the tensors. This comes before each checked call."""

    def set_up_again(self) -> Callable[[], object]:
        """Make the call anew, from the values that the tensors have now."""
        return self.timed.call

    def bind(self, tensors: Tensors) -> Bound:
        """Make the same call on other tensors, so that this workload can be the reference of another variant.

        By default the code knows only its own tensors. So the values are copied into those, which then take the place
        of the given ones in `tensors`.
        """
        inputs = self.inputs
        assert inputs is not None
        inputs.refill()
        for name, tensor in inputs.tensors.items():
            tensor.data.copy_(tensors[name].detach())
            tensors[name] = tensor.requires_grad_(tensors[name].requires_grad)
        for argument in inputs.scope.derived:
            argument.refresh()
        self.restore()
        return Bound(self.set_up_again(), inputs.scope)

    def make_module(self, context: Context[Any], maker: Any) -> torch.nn.Module:
        """Make an instance of a reference that is a module class. By default it gets no arguments."""
        return make_module(maker, lambda: ([], {}), context, training=False)

    # The timing calls these.

    def before_timing(self) -> None:
        """Take note that the first calls are over, and that the samples begin."""

    def time_again(self, timed: Timed) -> Timed | None:
        """Give the code as it must be timed, if the first samples have shown that they were not of the work."""
        return None

    def launched_code(self) -> DeviceCode:
        """The kernels, once the calls have been made. A kind that knows them beforehand sets `device_code`."""
        return self.device_code

    def metrics(self) -> Metrics:
        """Metrics of the code itself, such as what an autotuner chose. They are read after the timing."""
        return {}

    def method_after_timing(self) -> Method:
        """Additions to `method` that only the calls can show."""
        return {}

    def warnings(self) -> list[CaseWarning]:
        """Warnings about the code. They are read after the timing."""
        return []


Measure = Callable[[Workload], list[float]]  # measures a workload, and gives its samples in microseconds


def load_half(benchmark: Benchmark, place: str) -> Any:
    """Import a function of the worker's half of a benchmark's kind."""
    try:
        return pkgutil.resolve_name(place)
    except ImportError as error:
        raise load_failure(str(benchmark.kind), place, error) from error


def case_names(benchmark: Benchmark, values: Mapping[str, Any], device: Any) -> dict[str, Any]:
    """Give a case's names. Another host and a reference variant have no plan, so the constants are looked up."""
    names = derive_names(benchmark, values)
    if set(benchmark.constant_names()) <= values.keys():
        return names
    from runner.worker.compile.builder import signature_of

    constants = kind_of(benchmark).constants(benchmark, names, device.capability, signature_of)
    return derive_names(benchmark, {**values, **(constants or {})})


def build_workload(context: Context[Any]) -> Workload:
    """Make the workload of a case, with the builder that its kind names."""
    kind = kind_of(context.benchmark)
    if kind.calls_back:
        raise BadValue(f"a {context.benchmark.kind} benchmark cannot run as a part of another")
    workload: Workload = load_half(context.benchmark, kind.builder)(context)
    return workload


def in_sequence(*steps: Callable[[], object] | None) -> Callable[[], None]:
    """Combine steps into one function that calls them in order, and skips each None."""
    present = [step for step in steps if step]

    def run_steps() -> None:
        for step in present:
            step()

    return run_steps
