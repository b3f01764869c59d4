"""Telling a case that does not compile, or does not fit its device, from one that fails."""

from runner.errors import Unfit
from runner.worker.workloads.room import is_out_of_memory

# By name, since Triton need not be installed. Its interpreter has one error for all that its compiler would refuse.
_TRITONS = {"CompilationError", "OutOfResources", "PTXASError", "InterpreterError"}


def _is_tritons(error: BaseException) -> bool:
    return any(kind.__name__ in _TRITONS and kind.__module__.startswith("triton") for kind in type(error).__mro__)


def why_unfit(error: BaseException) -> str | None:
    if isinstance(error, Unfit):
        return str(error)
    if is_out_of_memory(error):
        return f"it does not fit the device's memory: {str(error).partition('. ')[0]}"
    if not _is_tritons(error):
        return None
    while error.__cause__ is not None and not getattr(error, "error_message", None):
        error = error.__cause__
    return f"Triton refuses it: {getattr(error, 'error_message', None) or str(error) or type(error).__name__}"
