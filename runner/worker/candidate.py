"""What a worker does for a candidate alone: it loads the shared code first, and names the causes of failures."""

import contextlib
import hashlib
import os
import traceback
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from runner import triton_internals
from runner.config.benchmark import Benchmark
from runner.config.patterns import code_files, shared_functions
from runner.errors import BadReference, BadValue, KernrigError, MissingName, Skip
from runner.plan.sources import cache_root
from runner.worker.context import Context
from runner.worker.importer import user_code
from runner.worker.inputs.memory import NoRoom, is_out_of_memory
from runner.worker.loaded_code import is_users
from runner.worker.preloading import import_log
from runner.worker.tampering import guard

_EXTENSIONS_VARIABLE = "TORCH_EXTENSIONS_DIR"


def _own_extensions_folder(files: list[str]) -> str:
    """torch keeps a built extension by its name alone, and generated candidates tend to choose the same."""
    root = os.environ.get(_EXTENSIONS_VARIABLE) or cache_root() / "torch_extensions"
    return str(Path(root, hashlib.sha256(os.fsencode("\0".join(files))).hexdigest()[:16]))


def load_shared(benchmark: Benchmark, but_from: Collection[str] = ()) -> None:
    """Import the functions that make the inputs and judge the answer, but for those in some files."""
    import_log()
    for function, folder in shared_functions(benchmark):
        if function.rpartition(":")[0] not in but_from:
            with user_code().load_temporarily(function, folder):
                pass


@contextlib.contextmanager
def blaming_reference(applies: bool) -> Iterator[None]:
    """Mark an error as the reference's, unless it is a want of memory, which the check can bear."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if not applies or isinstance(error, Skip | NoRoom) or is_out_of_memory(error):
            raise
        told = str(error) if isinstance(error, KernrigError | MissingName) else f"{type(error).__name__}: {error}"
        raise BadReference(f"the reference or the inputs fail: {told}").with_traceback(error.__traceback__) from error


@contextlib.contextmanager
def guarded(context: Context[Any]) -> Iterator[Callable[[], None]]:
    """Watch what a candidate replaces, from before its import on. Gives the function that raises if it has."""
    benchmark = context.benchmark
    if not benchmark.candidate:
        yield lambda: None
        return
    watch = guard()
    if not watch.is_armed:
        own = code_files(benchmark)
        with blaming_reference(applies=True):
            load_shared(benchmark, own)
        os.environ[_EXTENSIONS_VARIABLE] = _own_extensions_folder(own)
        user_code().install_hooks()
        watch.arm(user_code().modules())
    with watch.blaming_tampering():
        yield watch.verify


def cause_of(error: BaseException) -> str:
    """The `error_type` of a candidate's failure: its class, or one word for all that have the same cause."""
    if isinstance(error, SyntaxError):
        return SyntaxError.__name__
    if triton_internals.why_refused(error) or str(error).startswith("Error building extension"):
        return "CompileError"
    frames = traceback.extract_tb(error.__traceback__)
    never_began = not any(is_users(frame.filename) and frame.filename[:1] != "<" for frame in frames)
    of_constructor = isinstance(error, BadValue) and isinstance(error.__context__, TypeError)
    if never_began and (of_constructor or isinstance(error, TypeError)):
        return "WrongSignature"
    return type(error).__name__
