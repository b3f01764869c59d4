"""A module that is taken whole: how a config builds another like it, and the proof that the two are alike."""

import inspect
import io
import os
import pickle
import sys
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from runner.dtypes import parse_dtype
from runner.installed import file_of
from runner.results.captured import CapturedModule
from runner.worker.capture.arguments import Arguments, Unwritable
from runner.worker.capture.dispatch_internals import Parameter, seeing_ops
from runner.worker.capture.origins import Construction, place_of
from runner.worker.capture.recording import only_allocates
from runner.worker.capture.values import MOST_SAVED_BYTES, Saved
from runner.worker.context import Context
from runner.worker.inputs.casting import is_castable
from runner.worker.inputs.modules import make_module
from runner.worker.inputs.tensors import can_scale

_PLAIN = (bool, int, float, str, type(None))


def reference_to(kind: type) -> str:
    """Spell a class as `module` takes it. Raises Unwritable."""
    home = sys.modules.get(kind.__module__)
    reached: object = reduce(lambda owner, name: getattr(owner, name, None), kind.__qualname__.split("."), home)
    if home is None or reached is not kind:
        raise Unwritable("its class cannot be imported by its name")
    return f"{place_of(home)}:{kind.__qualname__}"


def call_parameters(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Parameter]:
    """Name the arguments of a module's call after the parameters of its `forward`."""
    declared = inspect.signature(module.forward).parameters.values()
    names = [own.name for own in declared if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
    names += [f"arg{index}" for index in range(len(names), len(args))]
    keywords = [Parameter(name, value, is_keyword=True) for name, value in kwargs.items()]
    return [*map(Parameter, names, args), *keywords]


def _init_parameters(kind: type, given: Construction) -> list[Parameter]:
    """List a constructor's arguments as `init` can give them: all by position, or else all by name."""
    defaults = {name: own.default for name, own in inspect.signature(kind.__init__).parameters.items()}  # type: ignore[misc]

    def is_default(name: str, value: Any) -> bool:
        return name in defaults and value is defaults[name]

    named = [(name, value) for name, value in given.named if not is_default(name, value)]
    return [Parameter(name, value, bool(named), is_default(name, value)) for name, value in (*given.positional, *named)]


class _Pickler(pickle.Pickler):
    """A pickler that notes the folders from which the user's own classes and functions must be importable."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.folders: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        home = sys.modules.get(value.__module__) if isinstance(value, type) or inspect.isfunction(value) else None
        if home and place_of(home) == (path := file_of(home)):
            tail = os.sep + home.__name__.replace(".", os.sep)
            stem = path.removesuffix(".py").removesuffix(f"{os.sep}__init__")
            if not stem.endswith(tail):
                raise pickle.PicklingError(f"{os.path.basename(path)} has the name of another module")
            self.folders.add(stem.removesuffix(tail))
        return NotImplemented


def _pickled(value: Any) -> tuple[bytes, str | None]:
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except Exception as error:  # an object refuses in any way
        raise Unwritable(f"its constructor's arguments cannot be pickled: {error}") from None
    if file.tell() > MOST_SAVED_BYTES or len(pickler.folders) > 1:
        raise Unwritable("its constructor's arguments are too large, or have classes from several folders")
    return file.getvalue(), next(iter(pickler.folders), None)


def outline(module: torch.nn.Module, with_gradients: bool) -> dict[str, object]:
    """Describe all that decides a module's work, but for the values of its weights."""
    facts: dict[str, object] = {}
    for path, part in module.named_modules():
        facts[f"{path}.__class__".lstrip(".")] = type(part)
        for name, value in vars(part).items():
            items = value if isinstance(value, tuple | list) else [value]
            if name == "forward" or (not name.startswith("_") and all(type(item) in _PLAIN for item in items)):
                facts[f"{path}.{name}".lstrip(".")] = repr(value)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
        facts[name] = (
            type(tensor),
            tuple(tensor.shape),
            *strides,
            tensor.dtype,
            with_gradients and tensor.requires_grad,
        )
    return facts


def _with_nan_for_nothing(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = op(*args, **kwargs)
    return result.fill_(torch.nan) if only_allocates(op) and can_scale(result) else result


def rebuild(
    module: torch.nn.Module, given: Construction | None, context: Context[Any], saved: Saved
) -> tuple[CapturedModule, torch.nn.Module]:
    """Describe how a config builds a module like this one, and build it so. Raises Unwritable if they differ."""
    if given is None:
        raise Unwritable("its constructor was not seen to run")
    parameters = _init_parameters(type(module), given)
    keywords = {parameter.name: parameter.value for parameter in parameters if parameter.is_keyword}
    value: Any = keywords or [parameter.value for parameter in parameters]
    try:
        plain = Arguments(parameters, context.device.name, is_op=False)
    except Unwritable:
        plain = None
    if plain and not plain.tensors:
        described, init = CapturedModule(init=plain.written), plain.over({})
    else:
        data, folder = _pickled(value)
        described = CapturedModule(pickled=saved.add(data, ".pickle"), folder=folder)
        init = ([], pickle.loads(data)) if keywords else (pickle.loads(data), {})

    floats = [weights for weights in module.parameters() if is_castable(weights.dtype)]
    dtype = parse_dtype(max(floats, key=torch.numel).dtype) if floats else None
    names = {} if dtype in (None, "float32") else {"dtype": dtype}
    try:
        with seeing_ops(_with_nan_for_nothing):
            built = make_module(type(module), lambda: init, replace(context, names=names, warnings=[]), module.training)
    except Exception as error:  # a constructor refuses in any way
        raise Unwritable(f"it cannot be built alone: {error}") from None
    built.to(context.device.name)

    ours, theirs = (outline(one, torch.is_grad_enabled()) for one in (built, module))
    if changed := [name for name in {**theirs, **ours} if ours.get(name) != theirs.get(name)]:
        raise Unwritable(f"its {changed[0]} is not as its constructor leaves it")
    for name, weights in built.named_parameters():
        if can_scale(weights) and weights.isnan().any():
            raise Unwritable(f"its constructor gives {name} no values")
    shapes = tuple((name, tuple(weights.shape)) for name, weights in built.named_parameters())
    return described.model_copy(update={"weights": shapes, "dtype": dtype, "train": module.training}), built
