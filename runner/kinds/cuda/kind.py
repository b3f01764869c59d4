"""The planning of a `cuda` benchmark: whether the compiled kernel and its architecture allow each launch."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import BadValue, Unfit, shorten
from runner.expressions import NeedsData, Scope, names_in
from runner.kinds.compiled import check_built, with_headers
from runner.kinds.cuda.arguments import Part, argument_parts, every_part, variable_parts
from runner.kinds.cuda.spec import CudaBenchmark, constants_source, kernel_source, setup_source
from runner.kinds.launch import Dims, Launch, dimensions
from runner.occupancy import ARCHITECTURES, WARP_THREADS, warps_by_registers
from runner.plan.kind import Examination, Inspect, Needs, Site, TensorKind
from runner.plan.shapes import TensorInfo, describe_tensors
from runner.protocol import KernelSource, Limits, Signature
from runner.results.kernels import launched
from runner.results.records import CompiledKernel
from runner.results.warnings import CaseWarning, warning
from runner.tensor_maps import FIRST_CAPABILITY, TensorMap, driver_violations, refuse_violations

_MAX_CLUSTER_BLOCKS = 16
_FIRST_WITH_CLUSTERS = 90


class Geometry(NamedTuple):
    """The `launch` key as it evaluates for one case."""

    grid: Dims
    block: Dims
    shared_bytes: int
    cluster: Dims | None = None
    cooperative: bool = False


def geometry(launch: Launch, scope: Scope) -> Geometry:
    """Evaluate `launch`, and raise for what no GPU allows."""
    block, grid = dimensions(scope, launch.block, "block"), dimensions(scope, launch.grid, "grid")
    cluster = None if launch.cluster is None else dimensions(scope, launch.cluster, "cluster")
    try:
        shared_bytes = scope.whole(launch.shared)
    except BadValue as error:
        raise BadValue(str(error), key=("launch", "shared")) from None
    cooperative = scope.evaluate(launch.cooperative)
    if not isinstance(cooperative, bool):
        raise BadValue(f"{shorten(launch.cooperative)} is neither true nor false", key=("launch", "cooperative"))
    if cluster:
        _check_divides(grid, cluster)
    return Geometry(grid, block, shared_bytes, cluster, cooperative)


def _check_divides(grid: Dims, cluster: Dims) -> None:
    for axis, blocks, size in zip("xyz", grid, cluster, strict=True):
        if blocks % size:
            raise Unfit(
                f"grid.{axis} is {blocks:,}, which a cluster of {size} does not divide. Round it up to a multiple",
                key=("launch", "grid"),
            )


def _check_cluster(launch: Geometry, limits: Limits) -> None:
    key = ("launch", "cluster")
    if launch.cluster and limits.cluster and launch.cluster != limits.cluster:
        raise Unfit(f"the kernel's __cluster_dims__ are {list(limits.cluster)}, not {list(launch.cluster)}", key)
    cluster = launch.cluster or limits.cluster
    if not cluster:
        if limits.needs_cluster:
            raise BadValue("the kernel is declared with __cluster_dims__(), so it needs launch.cluster", ("launch",))
        return
    if limits.capability < _FIRST_WITH_CLUSTERS:
        raise Unfit(f"clusters need sm_{_FIRST_WITH_CLUSTERS} or later, and this is sm_{limits.capability}", key)
    max_blocks = limits.max_cluster_blocks or _MAX_CLUSTER_BLOCKS
    if math.prod(cluster) > max_blocks:
        whose = "the kernel's __launch_bounds__ allow" if limits.max_cluster_blocks else "CUDA allows"
        raise Unfit(f"the cluster has {math.prod(cluster)} blocks, but {whose} {max_blocks} at most", key)
    _check_divides(launch.grid, cluster)


def _check_block(launch: Geometry, limits: Limits, registers: int) -> None:
    threads, key = math.prod(launch.block), ("launch", "block")
    if limits.max_threads and threads > limits.max_threads:
        raise Unfit(
            f"the block has {threads} threads, but the kernel's __launch_bounds__ allow {limits.max_threads}", key
        )
    max_threads = WARP_THREADS * warps_by_registers(registers)
    if threads > max_threads:
        raise Unfit(
            f"the block has {threads} threads, but at {registers} registers a thread only {max_threads} fit. "
            "Use a smaller block, or cap the registers with -maxrregcount in `options`",
            key,
        )


def _check_limits(launch: Geometry, limits: Limits, kernel: CompiledKernel | None) -> None:
    """Raise for a launch that this kernel or its architecture does not allow."""
    _check_block(launch, limits, kernel.registers if kernel else 0)
    _check_cluster(launch, limits)
    if kernel and (sm := ARCHITECTURES.get(kernel.capability)) and kernel.shared_bytes > sm.block_shared_bytes:
        raise Unfit(
            f"the block needs {kernel.shared_bytes:,} bytes of shared memory, but sm_{kernel.capability} has "
            f"{sm.block_shared_bytes:,} at most",
            key=("launch", "shared"),
        )
    if limits.always_syncs_grid and not launch.cooperative:
        raise BadValue("the kernel calls grid.sync(), which needs `cooperative: true` in `launch`", key=("launch",))


def _check_maps(parts: Iterable[Part], signature: Signature, key: str) -> None:
    """Raise for a tensor map among the parts that the driver would refuse."""
    for part in every_part(parts):
        if isinstance(part.value, TensorMap):
            if signature.capability < FIRST_CAPABILITY:
                raise Unfit(
                    f"tensor maps need sm_{FIRST_CAPABILITY} or later, and this is sm_{signature.capability}", (key,)
                )
            tensor = part.value.tensor
            if isinstance(tensor, TensorInfo) and tensor.place == "cpu":
                raise BadValue("the GPU cannot reach a tensor with `device: cpu` through a tensor map", (key,))
            refuse_violations(driver_violations(part.value), (key,))


def check_kernel(
    benchmark: CudaBenchmark, scope: Scope, signature: Signature | None
) -> tuple[tuple[CompiledKernel, ...], tuple[CaseWarning, ...]]:
    """Raise BadValue for a call that cannot be right. What needs the tensors' values is left to the worker.

    Give the kernels, with the occupancy of this launch, and warnings of what is allowed but probably a mistake.
    """
    if signature is not None:
        check_built(signature, "source" if benchmark.source else "code")
        _check_maps(chain(*argument_parts(benchmark, scope, signature)), signature, "args")
        if benchmark.globals:
            _check_maps(chain(*variable_parts(benchmark, scope, signature).values()), signature, "globals")
    launch = None
    with suppress(NeedsData):
        launch = geometry(benchmark.launch, scope) if benchmark.launch else None
    if signature is None:
        return (), ()
    notes = [warning("unfilled_constant", name=name) for name in signature.unfilled]
    notes += [warning("unused_macro", name=name) for name in signature.unused_macros]
    if signature.limits is None or launch is None:
        return signature.kernels, tuple(notes)
    kernels = tuple(launched(kernel, math.prod(launch.block), launch.shared_bytes) for kernel in signature.kernels)
    _check_limits(launch, signature.limits, next(iter(kernels), None))
    if signature.limits.syncs_grid and not launch.cooperative:
        notes.append(warning("may_sync_grid"))
    if signature.limits.uses_dynamic_shared and not launch.shared_bytes:
        notes.append(warning("no_dynamic_shared"))
    return kernels, tuple(notes)


def setup_parts(benchmark: CudaBenchmark, scope: Scope, signature: Signature) -> list[list[Part]]:
    """Lay out the arguments of `setup`. Raise BadValue under that key for a call that cannot be right."""
    try:
        check_built(signature, "entry")
        parts = argument_parts(benchmark.as_setup, scope, signature)
        _check_maps(chain(*parts), signature, "args")
    except BadValue as error:
        raise type(error)(str(error), ("setup", *error.key) if "args" in error.key else ("setup",)) from None
    return parts


class CudaKind(TensorKind[CudaBenchmark]):
    spec = CudaBenchmark
    builder = "runner.kinds.cuda.worker:CudaWorkload"
    always_needs_gpu = True

    def needs(self, benchmark: CudaBenchmark, environ: Mapping[str, object]) -> Needs:
        return Needs(gpu=True, packages=("cupy",))

    def is_compiled(self, benchmark: CudaBenchmark) -> bool:
        return True

    def compiled_names(self, benchmark: CudaBenchmark) -> set[str]:
        return names_in([benchmark.template, benchmark.defines])

    def source(self, benchmark: CudaBenchmark, names: Mapping[str, Any], capability: int) -> KernelSource:
        return kernel_source(benchmark, names, capability)

    def setup_source(self, benchmark: CudaBenchmark, names: Mapping[str, Any], capability: int) -> KernelSource | None:
        return setup_source(benchmark, names, capability) if benchmark.setup else None

    def constants(
        self, benchmark: CudaBenchmark, names: Mapping[str, Any], capability: int, inspect: Inspect
    ) -> dict[str, int] | None:
        if (signature := inspect(constants_source(benchmark, names, capability))) is None:
            return None
        check_built(signature, "source" if benchmark.source else "code")
        return signature.constants

    def examine(self, benchmark: CudaBenchmark, names: dict[str, Any], site: Site) -> Examination:
        """Examine `setup` first, since a mistake in its name also fails the entry's build."""
        if site.setup:
            try:
                setup_parts(benchmark, Scope({**names, **describe_tensors(benchmark, names)}), site.setup)
            except Unfit as error:
                if benchmark.on_invalid != "skip":
                    raise
                return Examination(skip=str(error))
        return super().examine(benchmark, names, site)

    def files(self, benchmark: CudaBenchmark) -> list[Path]:
        return with_headers(benchmark, tuple(dict.fromkeys(benchmark.source_paths)), benchmark.code or "")

    def examine_call(
        self, benchmark: CudaBenchmark, scope: Scope, signature: Signature | None
    ) -> tuple[tuple[CompiledKernel, ...], tuple[CaseWarning, ...]]:
        return check_kernel(benchmark, scope, signature)
