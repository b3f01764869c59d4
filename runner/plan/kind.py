"""What planning and the supervisor ask of a kind of benchmark. docs/kinds.md shows how to write one."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from runner.config.benchmark import Benchmark, TensorBenchmark
from runner.config.kinds import load_kind
from runner.errors import Unfit
from runner.expressions import UNKNOWN, NeedsData, Scope
from runner.plan.shapes import describe_tensors, evaluate_tolerances, evaluate_work, peak_dtype
from runner.protocol import Signature, Source
from runner.results.records import CompiledKernel, Metrics
from runner.results.warnings import CaseWarning, warning
from runner.stats.summary import Waiting

Spec = TypeVar("Spec", bound=Benchmark)
TensorSpec = TypeVar("TensorSpec", bound=TensorBenchmark)
Inspect = Callable[[Source], Signature | None]  # builds a source, or gives None where that cannot be done


class Needs(NamedTuple):
    """What a benchmark needs of the machine. A case whose needs are not met is skipped."""

    gpu: bool = False
    packages: tuple[str, ...] = ()  # as `kernrig doctor` names them
    prefers_cpu: bool = False  # for device=auto and device=all
    why_no_gpu: str | None = None


class Site(NamedTuple):
    """Where a case would run."""

    on_gpu: bool
    capability: int
    backend: str | None
    signature: Signature | None  # of what was compiled for it
    hosts: tuple[int, ...] = ()  # the number of each rank's host
    setup: Signature | None = None  # of its `setup_source`


class Examination(NamedTuple):
    """What can be told of a case without running it."""

    needed_bytes: int = 0
    skip: str | None = None
    kernels: tuple[CompiledKernel, ...] = ()
    notes: tuple[CaseWarning, ...] = ()
    axes: Mapping[str, int] | None = None  # that follow from its keys, and that its name must show


class Kind(Generic[Spec]):
    """The supervisor's half of a kind of benchmark. It must not import torch."""

    spec: type[Spec]  # the benchmark's keys, and their validation
    builder: str  # module:name of what makes a Workload from a Context. Only workers import it.
    # The builder also takes a `Measure`, and calls it once while the user's code has all set up. Afterwards it may fail
    # the case, or return additions to `method`.
    calls_back = False
    discoverer: str  # module:name of what makes a Discovery from a Context, for a spec that `discovers`
    # module:name of what compiles a case's kernels for `plan`, where a run leaves that to the first call
    precompiler: str | None = None
    runs_user_code = True  # which may change its process for good, so other benchmarks do not share that
    always_needs_gpu = False

    def needs(self, benchmark: Spec, environ: Mapping[str, object]) -> Needs:
        """Say what the benchmark needs of the machine."""
        return Needs(gpu=self.always_needs_gpu)

    def examine(self, benchmark: Spec, names: dict[str, Any], site: Site) -> Examination:
        """Tell what can be known of a case without running it.

        Raise BadValue for what is wrong on any machine. Give `skip` for what only cannot run at this site.
        """
        return Examination()

    def is_compiled(self, benchmark: Spec) -> bool:
        """Whether `source` must be built before anything is measured."""
        return False

    def compiled_names(self, benchmark: Spec) -> set[str]:
        """Return the names that `source` depends on. Cases that agree in them share one build."""
        return set()

    def source(self, benchmark: Spec, names: Mapping[str, Any], capability: int) -> Source:
        """Return what is compiled for a case, on a GPU of this compute capability."""
        raise NotImplementedError("a kind that is compiled must say what from")

    def setup_source(self, benchmark: Spec, names: Mapping[str, Any], capability: int) -> Source | None:
        """Return what is compiled for the signature of a function that prepares the case, if there is one."""
        return None

    def constants(
        self, benchmark: Spec, names: Mapping[str, Any], capability: int, inspect: Inspect
    ) -> dict[str, int] | None:
        """Give the values of a spec's `constant_names`, or None if `inspect` cannot tell. Raises BadValue."""
        return {}

    def files(self, benchmark: Spec) -> list[Path]:
        """List the files of code that the benchmark's keys do not name themselves, such as headers."""
        return []

    def kept_for(self, benchmark: Spec, values: Mapping[str, Any]) -> Hashable:
        """Name what a worker keeps from the case with these values for the next. Cases that agree run in a row."""
        return None

    def backend(self, names: Mapping[str, Any]) -> str:
        """Name the backend of the process group of a case that has `world_size`."""
        return "auto"

    def waiting(self, names: Mapping[str, Any]) -> Waiting:
        """Say which ranks wait for a late one."""
        return Waiting.NOBODY

    def rates(self, names: Mapping[str, Any], work: Metrics, time_us: float) -> Metrics:
        """Compute the kind's own metrics, beside those that `work.bytes`, `work.flops` and `work.items` give.

        `work` has the extra times too.
        """
        return {}


class TensorKind(Kind[TensorSpec]):
    """A kind whose benchmarks declare tensors."""

    def examine(self, benchmark: TensorSpec, names: dict[str, Any], site: Site) -> Examination:
        """Evaluate all expressions that need no values, and add up the memory of the tensors."""
        tensors = describe_tensors(benchmark, names)
        scope = Scope({**dict.fromkeys(benchmark.open_names(), UNKNOWN), **names, **tensors})
        if benchmark.work.dtype is not None:
            with suppress(NeedsData):
                peak_dtype(benchmark, scope)
        with suppress(NeedsData):
            evaluate_work(benchmark, scope)
            if benchmark.check:
                evaluate_tolerances(benchmark.check, scope)
        try:
            kernels, notes = self.examine_call(benchmark, scope, site.signature)
        except Unfit as error:
            if benchmark.on_invalid != "skip":
                raise
            return Examination(skip=str(error))
        places = ("auto",) if site.on_gpu else ("auto", "cpu")
        needed_bytes = 0
        for name, tensor in tensors.items():
            if tensor is UNKNOWN:
                continue
            if tensor.place in places:
                needed_bytes += tensor.nbytes
            if (number := tensor.unrepresentable_fill()) is not None:
                notes += (warning("fill_misfit", name=name, dtype=tensor.dtype, number=number),)
        return Examination(needed_bytes, None, kernels, notes)

    def needs(self, benchmark: TensorSpec, environ: Mapping[str, object]) -> Needs:
        """Ask for a GPU if a tensor is pinned, too, since only a GPU's driver can pin memory."""
        has_pinned = any(tensor.device == "pinned" for tensor in benchmark.tensors.values())
        return Needs(gpu=self.always_needs_gpu or has_pinned)

    def examine_call(
        self, benchmark: TensorSpec, scope: Scope, signature: Signature | None
    ) -> tuple[tuple[CompiledKernel, ...], tuple[CaseWarning, ...]]:
        """Check the call's arguments, and return the kernels that it launches and any notes.

        In `scope` a tensor has a shape and a dtype, but no values.
        """
        return (), ()


def kind_of(benchmark: Benchmark) -> Kind[Any]:
    kind: Kind[Any] = load_kind(benchmark.kind)
    return kind


def runs_user_code(benchmark: Benchmark) -> bool:
    """Whether a benchmark or its companion runs the user's code."""
    return kind_of(benchmark).runs_user_code or benchmark.companion_name is not None
