"""The way to a build: from the cache where that is still right, and otherwise from a compiler."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from pathlib import Path

from runner.errors import BadValue
from runner.plan.sources import scan_text
from runner.protocol import SCRATCH_VARIABLE, ExtensionSource, KernelSource, Signature, Source
from runner.worker.compile import cuda_source, extension
from runner.worker.compile.cache import CacheEntry, States, forget_unused
from runner.worker.compile.toolkit import Build, CompileError, CompilerOutput, NoCompiler, Rejected


def _entry(source: Source, compiler: object) -> CacheEntry:
    code = source.code if isinstance(source, KernelSource) else ""
    return CacheEntry([source.model_dump(mode="json"), compiler], scan_text(code.encode()).names)


def _make(entry: CacheEntry, compile_in: Callable[[Path], tuple[Build, CompilerOutput]]) -> Build:
    with tempfile.TemporaryDirectory(prefix="build-", dir=os.environ.get(SCRATCH_VARIABLE)) as folder:
        build, output = compile_in(Path(folder))
    if output.read is not None:
        entry.store(build, output.read, output.searched)
    return build


def _build_kernel(source: KernelSource, states: States) -> Build:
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
        entries[compiler] = _entry(source, identities)
        if cached := entries[compiler].load(states):
            return cached
    for compiler, entry in entries.items():
        try:
            return _make(entry, partial(cuda_source.build_with, compiler, source))
        except Rejected as error:
            failures[compiler] = error
    raise cuda_source.give_up(source, failures)


def _build(source: Source, states: States) -> Build:
    try:
        if isinstance(source, ExtensionSource):
            entry = _entry(source, extension.identity(source))
            return entry.load(states) or _make(entry, partial(extension.build_extension, source))
        return _build_kernel(source, states)
    except OSError as error:
        raise CompileError(f"cannot build: {error}") from error


def build(source: Source) -> Build:
    try:
        return _build(source, {})
    except (CompileError, NoCompiler) as error:
        raise BadValue(str(error)) from None


def signature_of(source: Source, states: States | None = None) -> Signature:
    try:
        return _build(source, {} if states is None else states).signature
    except CompileError as error:
        return Signature(error=str(error))
    except NoCompiler as error:
        return Signature(missing=str(error))


def build_all(sources: Sequence[Source], at_once: int) -> Iterator[tuple[int, Signature]]:
    """Each source's number and signature, as soon as it is built. Compilers run outside Python's lock."""
    forget_unused()
    states: States = {}
    with suppress(NoCompiler):
        cuda_source.IDENTITIES["nvrtc"]()  # loads the library, which two threads must not do at once
    with ThreadPoolExecutor(at_once) as pool:
        numbers = {pool.submit(signature_of, source, states): number for number, source in enumerate(sources)}
        for future in as_completed(numbers):
            yield numbers[future], future.result()
