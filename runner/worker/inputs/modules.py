"""Calling a user's function or nn.Module: making the module, and binding either to a case's arguments."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, reduce
from types import ModuleType
from typing import Any, NamedTuple

import torch

from runner.errors import BadValue, shorten, suggest
from runner.worker.context import Context
from runner.worker.importer import user_code
from runner.worker.inputs.bits import Tensors, native
from runner.worker.inputs.casting import cast_module, is_castable
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs
from runner.worker.inputs.views import RecordingScope, is_dense

Arguments = tuple[list[Any], dict[str, Any]]
_WEIGHTS_SEED = 1000  # so that the weights are not the same numbers as the inputs


class Bound(NamedTuple):
    """A call with its arguments bound, and the scope that made them from the tensors."""

    call: Callable[[], Any]
    scope: RecordingScope


def offered_names(context: Context[Any]) -> dict[str, Any]:
    """Return the names that a user's function may declare as parameters, apart from the tensors."""
    names = {name: native(value) for name, value in context.names.items()}
    return {"rank": context.groups.rank, **names, "device": torch.device(context.device.name)}


def declared(function: Callable[..., Any], offered: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Pick those of `offered` that a function has parameters for. `key` is the config key that names it."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        raise BadValue(f"`{key}` gives {shorten(function)}, which is no function with named parameters") from None
    given: dict[str, Any] = {}
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            given = dict(offered)
        elif name in offered:
            given[name] = offered[name]
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            raise BadValue(f"`{key}` asks for '{name}', which is no axis or tensor. {suggest(name, offered)}")
    return given


def as_arguments(value: Any) -> Arguments:
    """Take a mapping as keyword arguments, and a list or a single value as positional ones."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return [], dict(value)
    return list(value) if isinstance(value, list | tuple) else [value], {}


def is_module_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


def _has_dtype(value: Any, dtype: torch.dtype, depth: int = 3) -> bool:
    """Whether a value is a dtype or its name, or holds it as a config does."""
    if isinstance(value, torch.dtype | str):
        return str(value).removeprefix("torch.") == str(dtype).removeprefix("torch.")
    if not depth or callable(value) or isinstance(value, ModuleType):
        return False
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return any(_has_dtype(part, dtype, depth - 1) for part in value)


def _is_built_for(dtype: torch.dtype, arguments: Arguments, module: torch.nn.Module) -> bool:
    """Whether a constructor took the dtype from its arguments.

    One that gets it only inside a config may pay it no heed, as those of transformers do, so the module must show it.
    """
    given = [*arguments[0], *arguments[1].values()]
    if _has_dtype(given, dtype, depth=1):
        return True
    kept = (value for part in module.modules() for value in vars(part).values())
    shows_it = any(weights.dtype == dtype for weights in module.parameters()) or any(value is dtype for value in kept)
    return shows_it and _has_dtype(given, dtype)


def make_module(
    maker: Any, init: Callable[[], Arguments], context: Context[Any], training: bool | None
) -> torch.nn.Module:
    """Build a module in the case's dtype, and leave it on the device where it was made.

    Two classes that draw alike get the same weights. With None for `training`, each part stays in its mode.
    """
    module = maker
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    if not isinstance(maker, torch.nn.Module):
        args, kwargs = init()
        context.reseed(_WEIGHTS_SEED)
        try:
            with torch.enable_grad():
                module = maker(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            raise BadValue(f"{error}. `init` gives the constructor its arguments") from None
    if not isinstance(module, torch.nn.Module):
        raise BadValue(f"`module` gives {shorten(module)}, which is no nn.Module. For a function, use `call`")
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise BadValue("a lazy module has no weights before its first call. Give its sizes in `init`")
    dtype = native(context.names.get("dtype"))
    if dtype is not None and is_castable(dtype) and not _is_built_for(dtype, (args, kwargs), module):
        warnings = cast_module(module, dtype)
        if warnings is not None:
            context.warnings.extend(warnings)
            user_code().state.note_changed(module)
    if training is not None:
        module.train(training)
    return module


def weights_of(module: torch.nn.Module) -> Tensors:
    """Return a module's parameters and buffers, as far as they are plain dense tensors."""
    weights = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if is_dense(tensor) and type(tensor.data) is torch.Tensor:
            weights[WEIGHTS_PREFIX + name] = tensor
    return weights


def packed_weights_of(module: torch.nn.Module) -> set[str]:
    """Name the weights that torch's quantised layers hold in a packed form, behind a method of that name."""
    return {
        WEIGHTS_PREFIX + f"{path}.{name}".lstrip(".")
        for path, layer in module.named_modules()
        if type(layer).__module__.startswith("torch.ao.")
        for name in ("weight", "bias")
        if inspect.ismethod(method := getattr(layer, name, None)) and method() is not None
    }


def _call_scripted(module: torch.nn.Module, weights: Tensors, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call a TorchScript module with other weights, which torch's functional_call refuses to do."""
    with ExitStack() as undo:
        for path, tensor in weights.items():
            *parents, name = path.split(".")
            owner = reduce(getattr, parents, module)
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, tensor)
        return module(*args, **kwargs)


def bind(function: Any, inputs: Inputs, tensors: Tensors, more: Mapping[str, Any] | None = None) -> Bound:
    """Bind the call that `inputs` describe to other tensors. A module takes its weights from among those."""
    scope = inputs.scope_over(tensors)
    args, kwargs = inputs.arguments(scope)
    kwargs |= more or {}
    weights = {
        name.removeprefix(WEIGHTS_PREFIX): tensor for name, tensor in tensors.items() if name.startswith(WEIGHTS_PREFIX)
    }
    if weights and isinstance(function, torch.jit.ScriptModule):
        return Bound(partial(_call_scripted, function, weights, args, kwargs), scope)
    if weights and isinstance(function, torch.nn.Module):
        return Bound(partial(torch.func.functional_call, function, weights, tuple(args), kwargs), scope)
    return Bound(partial(function, *args, **kwargs), scope)
