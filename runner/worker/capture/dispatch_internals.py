"""All that the capture uses of torch's dispatcher and of autograd's graph, neither of which has a public interface."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runner.installed import file_of

HIDDEN_FUNCTIONS = {"torch._C._nn": torch._C._nn}  # that those of torch.nn.functional call


def seeing_ops(make_call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> AbstractContextManager[Any]:
    """Hand `make_call` each op of this thread and of its backward passes. Compiled code stays compiled."""

    class Mode(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return "torch._dynamo" in sys.modules  # hiding the mode from Dynamo would import it, which takes seconds

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return make_call(func, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]


class Parameter(NamedTuple):
    """A parameter of an op's schema, with the value that one call gives it."""

    name: str
    value: Any
    is_keyword: bool = False
    is_default: bool = False
    is_written: bool = False
    is_out: bool = False


def schema_of(op: Any) -> str | None:
    """An op's schema. One that takes functions, as flex_attention does, has none."""
    return str(op._schema) if hasattr(op, "_schema") else None


def parameters_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Parameter]:
    """All the parameters of an op. The dispatcher leaves out those that have their defaults."""
    parameters = []
    for index, declared in enumerate(op._schema.arguments):
        value = args[index] if index < len(args) else kwargs.get(declared.name, declared.default_value)
        is_given = index < len(args) or kwargs.get(declared.name) is not None or not declared.has_default_value()
        is_given |= value is None and declared.default_value is not None
        is_written = bool(declared.alias_info and declared.alias_info.is_write)
        parameters.append(
            Parameter(declared.name, value, declared.kwarg_only, not is_given, is_written, declared.is_out)
        )
    return parameters


def without_autograd() -> AbstractContextManager[Any]:
    """Skip autograd's kernels. Those take an op such as `linear` apart before a mode sees it."""
    guard: AbstractContextManager[Any] = torch._C._AutoDispatchBelowAutograd()
    return guard


def next_node_number() -> int:
    """The number that autograd will give the next node that this thread records."""
    return int(torch._C._autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """The number of the node whose backward function is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def has_compiled() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs"))


def registered_ops() -> set[str]:
    """Name all ops that are registered, each as its `name()` does."""
    return set(torch._C._dispatch_get_all_op_names())


def definition_of(op: Any) -> tuple[Any, str] | None:
    """The module and the name of the variable that `torch.library.custom_op` has made of an op."""
    definition = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}).get(op.name())
    function = getattr(definition, "_init_fn", None)
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = [name for name, value in vars(module).items() if value is definition] if file_of(module) else []
    return (module, names[0]) if names else None
