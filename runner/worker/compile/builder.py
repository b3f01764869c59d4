"""Building a source, from the cache or with a compiler, and loading a built kernel onto the GPU.

A kernel or a host function goes to cuda_source.py, which runs nvrtc.py or nvcc.py. A torch extension goes to
extension.py.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from runner.errors import BadValue
from runner.plan.sources import scan_text
from runner.protocol import SCRATCH_VARIABLE, ExtensionSource, KernelSource, Signature, Source
from runner.worker.compile import cuda_source, extension
from runner.worker.compile.cache import CacheEntry, FileStates, evict_unused
from runner.worker.compile.diagnostics import combined_error
from runner.worker.compile.toolkit import Build, CompileError, CompilerOutput, NoCompiler, Rejected


def _cache_entry(source: Source, compiler: object) -> CacheEntry:
    code = source.code if isinstance(source, KernelSource) else ""
    return CacheEntry([source.model_dump(mode="json"), compiler], scan_text(code.encode()).names)


def _compile_and_store(entry: CacheEntry, compile_in: Callable[[Path], tuple[Build, CompilerOutput]]) -> Build:
    """Compile in a scratch folder, and cache the build if it is known which files went into it."""
    with tempfile.TemporaryDirectory(prefix="build-", dir=os.environ.get(SCRATCH_VARIABLE)) as folder:
        build, output = compile_in(Path(folder))
    if output.read is not None:
        entry.store(build, output.read, output.searched)
    return build


def _build_kernel(source: KernelSource, states: FileStates) -> Build:
    """Build CUDA C++ with the first compiler that takes it, unless any compiler's build is in the cache."""
    failures: dict[str, Rejected | NoCompiler] = {}
    identities: list[object] = []
    entries: dict[str, CacheEntry] = {}
    for compiler in cuda_source.compilers_for(source):
        try:
            # A later compiler's build stands only while the earlier ones are those that could not make it.
            identities.append(cuda_source.IDENTITIES[compiler]())
        except NoCompiler as error:
            failures[compiler] = error
            continue
        entries[compiler] = _cache_entry(source, identities)
        if cached := entries[compiler].load(states):
            return cached
    for compiler, entry in entries.items():
        try:
            return _compile_and_store(entry, partial(cuda_source.build_with, compiler, source))
        except Rejected as error:
            failures[compiler] = error
    raise combined_error(source, failures)


def _build(source: Source, states: FileStates) -> Build:
    try:
        if isinstance(source, ExtensionSource):
            entry = _cache_entry(source, extension.identity(source))
            return entry.load(states) or _compile_and_store(entry, partial(extension.build_extension, source))
        return _build_kernel(source, states)
    except OSError as error:
        raise CompileError(f"cannot build: {error}") from error


def build(source: Source) -> Build:
    """Build a source, or raise BadValue with the compiler's message."""
    try:
        return _build(source, {})
    except (CompileError, NoCompiler) as error:
        raise BadValue(str(error)) from None


def signature_of(source: Source, states: FileStates | None = None) -> Signature:
    """Build a source, and give its signature. A failure is reported in the signature, and not raised."""
    try:
        return _build(source, {} if states is None else states).signature
    except CompileError as error:
        return Signature(error=str(error))
    except NoCompiler as error:
        return Signature(missing=str(error))


def build_all(sources: Sequence[Source], at_once: int) -> Iterator[tuple[int, Signature]]:
    """Build sources in parallel, and yield the index and the signature of each as soon as it is built.

    Threads are enough, since compilers run outside Python's lock.
    """
    evict_unused()
    states: FileStates = {}
    with suppress(NoCompiler):
        cuda_source.IDENTITIES["nvrtc"]()  # loads the library, which two threads must not do at once
    with ThreadPoolExecutor(at_once) as pool:
        indices = {pool.submit(signature_of, source, states): index for index, source in enumerate(sources)}
        for future in as_completed(indices):
            yield indices[future], future.result()


def load_kernel(build: Build) -> tuple[Any, Any]:
    """Load a cubin onto the current device. Gives CuPy's module, which is a new one each time, and the kernel in it."""
    import cupy

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(build.binary)
        module = cupy.RawModule(path=str(path))
        return module, module.get_function(build.symbol)
