"""The function of torch's by which a model calls an op.

A call through `torch.ops` costs a microsecond or two more. A variant would win that back without being any faster.
"""

import inspect
from typing import Any

import torch

from runner.worker.capture.arguments import Arguments
from runner.worker.capture.dispatch_internals import HIDDEN_FUNCTIONS, parameters_of, seeing_ops

_HOMES = {
    "torch": torch,
    "torch.nn.functional": torch.nn.functional,
    "torch.Tensor": torch.Tensor,
    **HIDDEN_FUNCTIONS,
}


class _Reached(Exception):
    """A call has come to its first op, which is not made."""


def _first_op(function: Any, args: list[Any], kwargs: dict[str, Any], device: str) -> object:
    """The op that a call reaches, with the form of its arguments. None if the function refuses them."""

    def stop(op: Any, own_args: tuple[Any, ...], own_kwargs: dict[str, Any]) -> None:
        raise _Reached(op, Arguments(parameters_of(op, own_args, own_kwargs), device).key)

    try:
        with seeing_ops(stop):
            function(*args, **kwargs)
    except Exception as error:
        return error.args if isinstance(error, _Reached) else None
    return None


def binding_of(op: Any, arguments: Arguments, device: str) -> str | None:
    """Name a built-in function that makes just this call of the op, however many of its defaults a config spells."""
    args, kwargs = arguments.over(arguments.tensors)
    given = [argument for argument in arguments.written if not argument.is_default]
    least = max(
        (index + 1 for index, one in enumerate(arguments.written) if one in given and not one.is_keyword), default=0
    )
    named = {argument.name: kwargs[argument.name] for argument in given if argument.is_keyword}
    calls = [(args[:count], keywords) for count in range(least, len(args) + 1) for keywords in (named, kwargs)]
    name = op.name().partition(".")[0].removeprefix("aten::")
    wanted = _first_op(op, args, kwargs, device) if op.namespace == "aten" else None
    for place, home in _HOMES.items() if wanted else ():
        function = getattr(home, name, None)
        is_compiled = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
        if is_compiled and all(_first_op(function, *call, device) == wanted for call in calls):
            return f"{place}.{name}"
    return None
