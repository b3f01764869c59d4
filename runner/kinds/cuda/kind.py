"""Planning a `cuda` benchmark."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.expressions import Scope, names_in
from runner.kinds.compiled import with_headers
from runner.kinds.cuda.launches import check_kernel
from runner.kinds.cuda.source import kernel_source
from runner.kinds.cuda.spec import CudaBenchmark
from runner.plan.kind import Needs, TensorKind
from runner.protocol import KernelSource, Signature
from runner.results.warnings import CaseWarning


class CudaKind(TensorKind[CudaBenchmark]):
    spec = CudaBenchmark
    builder = "runner.kinds.cuda.worker:build"
    always_needs_gpu = True

    def needs(self, benchmark: CudaBenchmark, environ: Mapping[str, object]) -> Needs:
        return Needs(gpu=True, packages=("cupy",))

    def is_compiled(self, benchmark: CudaBenchmark) -> bool:
        return True

    def compiled_names(self, benchmark: CudaBenchmark) -> set[str]:
        return names_in([benchmark.template, benchmark.defines])

    def source(self, benchmark: CudaBenchmark, names: Mapping[str, Any], capability: int) -> KernelSource:
        return kernel_source(benchmark, names, capability)

    def files(self, benchmark: CudaBenchmark) -> list[Path]:
        return with_headers(benchmark, tuple(dict.fromkeys(benchmark.source_paths)), benchmark.code or "")

    def examine_call(
        self, benchmark: CudaBenchmark, scope: Scope, signature: Signature | None
    ) -> tuple[Mapping[str, int] | None, tuple[CaseWarning, ...]]:
        return check_kernel(benchmark, scope, signature)
