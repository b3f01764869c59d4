"""All that kernrig uses of Triton beyond its documented interface.

Triton need not be installed, and the supervisor must not import it. So its classes are told by their names.
"""

import sys
from collections.abc import Collection
from typing import Any, NamedTuple

# The interpreter has one error for all that the compiler would refuse.
_SOURCE_ERRORS = ("CompilationError", "InterpreterError")
_RESOURCE_ERRORS = ("OutOfResources", "PTXASError")
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def _is_instance(value: object, class_names: Collection[str]) -> bool:
    return any(base.__name__ in class_names and base.__module__.startswith("triton") for base in type(value).__mro__)


def is_kernel(value: object) -> bool:
    """Whether it is a @triton.jit function, which may have an autotuner or heuristics around it."""
    return _is_instance(value, ["KernelInterface"])


def _layers(kernel: Any) -> list[Any]:
    """The autotuner and the heuristics around a kernel, outermost first, and then the kernel itself."""
    return [kernel, *_layers(kernel.fn)] if hasattr(kernel, "fn") else []


def _autotuner(kernel: Any) -> Any:
    return next((layer for layer in _layers(kernel) if hasattr(layer, "configs")), None)


def python_function(kernel: Any) -> Any:
    """The plain function under a kernel's decorators."""
    return _layers(kernel)[-1].fn


def is_interpreted(kernel: Any) -> bool:
    """Whether the kernel was made under TRITON_INTERPRET, and so runs on the CPU."""
    return _is_instance(_layers(kernel)[-1], ["InterpretedFunction"])


def last_interpreted_launch() -> object:
    """An object that Triton's interpreter makes anew for each launch, or None before the first."""
    builder = getattr(sys.modules.get("triton.runtime.interpreter"), "interpreter_builder", None)
    return getattr(builder, "grid_dim", None)


def is_autotuned(kernel: Any) -> bool:
    return _autotuner(kernel) is not None


def has_pre_hooks(kernel: Any) -> bool:
    """Whether the kernel is autotuned, and each of its configs has a pre_hook."""
    autotuner = _autotuner(kernel)
    return autotuner is not None and all(config.pre_hook for config in autotuner.configs)


def tuned_settings(kernel: Any) -> dict[str, Any]:
    """The constants and launch settings that the autotuner chose for the last launch, if there is an autotuner."""
    config = getattr(_autotuner(kernel), "best_config", None)
    return dict(config.all_kwargs()) if config else {}


class Decoration(NamedTuple):
    """A decorator by its dotted name, its keyword arguments, and what it was applied to."""

    decorator: str
    options: dict[str, Any]
    inner: Any


def outermost_decoration(kernel: Any) -> Decoration:
    """Tell how a kernel was decorated last, so that another process can do the same."""
    if hasattr(kernel, "configs"):
        options = {
            "configs": kernel.configs,
            "key": kernel.keys,
            "prune_configs_by": {
                "early_config_prune": kernel.early_config_prune,
                "perf_model": kernel.perf_model,
                "top_k": kernel.configs_top_k,
            },
            "reset_to_zero": kernel.reset_to_zero or None,
            "restore_value": kernel.restore_value or None,
            "pre_hook": kernel.pre_hook if kernel.user_defined_pre_hook else None,
            "post_hook": kernel.post_hook if kernel.user_defined_post_hook else None,
        }
        return Decoration("triton.autotune", options, kernel.fn)
    if hasattr(kernel, "values"):
        return Decoration("triton.heuristics", {"values": kernel.values}, kernel.fn)
    given = getattr(kernel, "kwargs", None) or vars(kernel)  # the interpreter's kernel keeps them apart
    return Decoration("triton.jit", {name: given[name] for name in _JIT_OPTIONS if name in given}, kernel.fn)


def is_source_error(error: BaseException) -> bool:
    """Whether Triton raised it about a kernel's code, and not about the resources that the code needs."""
    return _is_instance(error, _SOURCE_ERRORS)


def is_passed_over(error: BaseException) -> bool:
    """Whether an autotuner goes on to its next config after this error."""
    return _is_instance(error, (*_RESOURCE_ERRORS, "CompileTimeAssertionFailure"))


def why_refused(error: BaseException) -> str | None:
    """The reason to show if this error is Triton's refusal of a kernel, and otherwise None."""
    if not _is_instance(error, _SOURCE_ERRORS + _RESOURCE_ERRORS):
        return None
    # An error in a function that the kernel calls has its message further down the chain.
    while error.__cause__ is not None and not getattr(error, "error_message", None):
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error) or type(error).__name__
    return f"Triton refuses it: {message}"
