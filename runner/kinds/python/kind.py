"""Planning a `python` benchmark."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.errors import BadValue
from runner.expressions import Scope
from runner.kinds.compiled import check_built, compiler_options, with_headers
from runner.kinds.python.spec import PythonBenchmark
from runner.plan.kind import Needs, TensorKind
from runner.protocol import ExtensionSource, Signature


def _extension_files(benchmark: PythonBenchmark) -> tuple[str, ...]:
    return tuple(dict.fromkeys((benchmark.extension, *benchmark.source_paths))) if benchmark.extension else ()


def _has_cuda(benchmark: PythonBenchmark) -> bool:
    return any(path.endswith(".cu") for path in _extension_files(benchmark))


def extension_source(benchmark: PythonBenchmark, capability: int | None) -> ExtensionSource:
    return ExtensionSource(
        files=_extension_files(benchmark),
        folder=benchmark.folder,
        entry=str(benchmark.call).rpartition(":")[2],
        options=compiler_options(benchmark),
        libraries=tuple(benchmark.libraries),
        capability=capability if _has_cuda(benchmark) else None,
    )


class PythonKind(TensorKind[PythonBenchmark]):
    spec = PythonBenchmark
    builder = "runner.kinds.python.worker:PythonWorkload"

    def needs(self, benchmark: PythonBenchmark, environ: Mapping[str, object]) -> Needs:
        if benchmark.arrays == "cupy":
            return Needs(gpu=True, packages=("cupy",))
        if benchmark.arrays == "numpy":
            return Needs(prefers_cpu=True, why_no_gpu="NumPy arrays live on the CPU, but the device is a GPU")
        return Needs(gpu=_has_cuda(benchmark) or super().needs(benchmark, environ).gpu)

    def is_compiled(self, benchmark: PythonBenchmark) -> bool:
        return benchmark.extension is not None

    def source(self, benchmark: PythonBenchmark, names: Mapping[str, Any], capability: int) -> ExtensionSource:
        return extension_source(benchmark, capability)

    def files(self, benchmark: PythonBenchmark) -> list[Path]:
        return with_headers(benchmark, _extension_files(benchmark)) if benchmark.extension else []

    def examine_call(
        self, benchmark: PythonBenchmark, scope: Scope, signature: Signature | None
    ) -> tuple[None, tuple[()]]:
        if signature:
            check_built(signature, "call")
        if benchmark.autograd_in(scope.names) == "backward" and (batch := benchmark.measure.batch or 1) > 1:
            raise BadValue(
                f"a forward pass comes between samples, so the batch must be 1, not {batch}", ("measure", "batch")
            )
        return None, ()
