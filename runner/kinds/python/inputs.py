"""Arguments that the user's own function makes. Its tensors are then treated as declared ones are."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from runner.dtypes import parse_dtype
from runner.expressions import Scope
from runner.kinds.python.kind import ALL_INPUTS, PythonBenchmark
from runner.plan.shapes import TensorInfo
from runner.worker.context import Context
from runner.worker.importer import user_code
from runner.worker.inputs.bits import Tensors, poison, same_bits
from runner.worker.inputs.modules import Arguments, as_arguments, declared, offered_names
from runner.worker.inputs.tensors import Inputs, can_scale
from runner.worker.inputs.views import hand_over, is_dense, memory_of, to_tensor

_DEPTH = 8
_LATER = 2000  # the global generators' seeding for draws after the first
_SEED_STEP = 1009
_UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)
_PLAIN = (bool, int, float, complex, str, type(None))


class _PoisonEmpty(TorchFunctionMode):
    """What torch.empty gives could be an earlier answer. What is still poison afterwards is an output."""

    def __init__(self) -> None:
        self.memories: set[int | None] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _UNINITIALISED and is_dense(result) and not result.is_meta:
            poison(result)
            self.memories.add(memory_of(result))
        return result


def _library_of(value: Any) -> str | None:
    """None unless kernrig can hold its values in a tensor of its own."""
    if isinstance(value, torch.Tensor):
        return "torch" if is_dense(value) and type(value.data) is torch.Tensor else None
    library = "numpy" if type(value) is np.ndarray else "cupy" if type(value).__module__ == "cupy" else None
    return library if library and hasattr(value, "shape") and value.dtype.kind in "biufc" else None


def _walk(value: Any, path: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """The arrays in lists, mappings and objects, and whatever else lies beside them."""
    parts: list[tuple[str, Any]] = []
    if isinstance(value, list | tuple):
        parts = [(f"[{index}]", item) for index, item in enumerate(value)]
    elif isinstance(value, Mapping):
        parts = [(f"[{key!r}]", item) for key, item in value.items()]
    elif not isinstance(value, torch.Tensor | type | ModuleType | FunctionType):
        parts = [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
    found = [each for step, part in parts if depth for each in _walk(part, path + step, depth - 1)]
    if isinstance(value, list | tuple | dict) or any(_library_of(leaf) for _, leaf in found):
        yield from found
    else:
        yield path, value


class _Made(NamedTuple):
    """What one call of the function gave."""

    arguments: dict[int | str, Any]  # by position or keyword
    arrays: dict[tuple[int | str, str], Any]  # each once, by its argument and its path in that
    others: list[Any]
    empty: set[int | None]  # the memories that torch.empty gave

    def outline(self) -> list[object]:
        forms = [(place, array.shape, array.dtype) for place, array in self.arrays.items()]
        return [*forms, *(each for each in self.others if isinstance(each, _PLAIN))]


def _compact(array: Any) -> torch.Tensor:
    """Without the repeats that expand() makes, which cannot be written to."""
    tensor = to_tensor(array).detach()
    return tensor[tuple(slice(0, 1 if stride == 0 else None) for stride in tensor.stride())]


def _kind_of_values(values: torch.Tensor) -> tuple[str, float]:
    """A fill and its upper bound, if the values have no structure that the check's odd ones could break."""
    if not values.is_floating_point() or values.itemsize == 1 or not values.numel():
        return "made", 1
    low, high = map(float, values.aminmax())
    is_symmetric = values.dim() > 1 and values.shape[-1] == values.shape[-2] and torch.equal(values, values.mT)
    if is_symmetric or not -np.inf < low < high < np.inf or int(values.count_nonzero()) < 0.99 * values.numel():
        return "made", 1
    return "uniform" if low >= 0 else "normal", high


def _parameters_of(function: Any) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return []


class MadeInputs(Inputs):
    def __init__(self, context: Context[PythonBenchmark], callee: Callable[..., Any]) -> None:
        """The arguments are named after the parameters of `callee`."""
        self._parameters = _parameters_of(callee)
        self._later: tuple[int, Tensors | None] = (0, None)
        self._seed = context.seed
        super().__init__(context, context.benchmark.kwargs, context.benchmark.arrays)

    def _seed_for(self, draw: int) -> int:
        return (self.context.seed + draw * _SEED_STEP) % 2**32 if draw else self.context.seed

    def _call(self, draw: int) -> _Made:
        context, key = self.context, self.context.benchmark.inputs
        offered = {"seed": self._seed_for(draw), **offered_names(context)}
        if offered["seed"] == context.seed:
            offered["seed"] = self._seed_for(draw)
        with user_code().load_temporarily(key.call, context.benchmark.folder) as function:
            given = declared(function, offered, "inputs")
            context.reseed(draw and _LATER + draw)
            with _PoisonEmpty() as mode:
                value = function(**given)
        self._dtype = None if "dtype" in given else offered.get("dtype")
        args, kwargs = as_arguments(value) if key.unpack else ([value], {})
        arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        leaves = [((place, path), leaf) for place, argument in arguments.items() for path, leaf in _walk(argument)]
        firsts = {id(leaf): place for place, leaf in reversed(leaves)}
        arrays = {place: leaf for place, leaf in leaves if _library_of(leaf) and firsts[id(leaf)] == place}
        return _Made(arguments, arrays, [leaf for _, leaf in leaves if not _library_of(leaf)], mode.memories)

    def _name_of(self, place: int | str) -> str:
        if isinstance(place, str):
            return place
        is_named = place < len(self._parameters) and self._parameters[place] not in self.context.names
        return self._parameters[place] if is_named else f"arg{place}"

    def _describe(self, array: Any, values: torch.Tensor, empty: set[int | None]) -> TensorInfo:
        casts = self._dtype is not None and self._dtype.is_floating_point and can_scale(values)
        dtype = parse_dtype(self._dtype if casts and not values.is_complex() else values.dtype)
        fill, high = _kind_of_values(values)
        if values.numel() and memory_of(values) in empty:
            poison(blank := values.new_empty(()))
            fill = "output" if same_bits(values, blank.expand(values.shape)) else fill
        on_host = isinstance(array, np.ndarray) or self.arrays == "numpy"
        is_pinned = self.context.device.name != "cpu" and values.is_pinned()
        place = "pinned" if is_pinned else "cpu" if on_host else "auto"
        requires_grad = getattr(array, "requires_grad", False)
        return TensorInfo(tuple(values.shape), dtype, fill, high, requires_grad, strides=values.stride(), place=place)

    def _declare(self) -> None:
        made = self._call(0)
        self._outline, self._names = made.outline(), [self._name_of(place) + path for place, path in made.arrays]
        stand_ins: dict[int, Any] = {}
        self._slots: dict[str, tuple[torch.Tensor, tuple[int, ...], str]] = {}
        for name, array in zip(self._names, made.arrays.values(), strict=True):
            self._make(name, info := self._describe(array, values := _compact(array), made.empty))
            if info.fill != "output":
                self._given[name] = values.to("cpu", copy=True)
            self._fill(name, 0)
            library = self.arrays if _library_of(array) == "torch" else str(_library_of(array))
            stand_ins[id(array)] = torch.empty(0)
            self._slots[name] = (stand_ins[id(array)], tuple(array.shape), library)
        # These are shared with a reference. Only a sparse tensor or the like is moved.
        moved = [each.to(self.context.device.name) if isinstance(each, torch.Tensor) else each for each in made.others]
        self._others = {id(each): each for each in moved}
        self._template = copy.deepcopy(
            made.arguments, {**dict(zip(map(id, made.others), moved, strict=True)), **stand_ins}
        )
        named = {id(stand_in): name for name, (stand_in, _, _) in self._slots.items()}
        self._places = {ALL_INPUTS: None} | {
            name: place for place in self._template for name in (f"arg{place}", self._name_of(place))
        }
        for name, place in list(self._places.items()):
            leaves = _walk(self._template if place is None else self._template[place])
            members = [named[id(leaf)] for _, leaf in leaves if id(leaf) in named]
            if members and name not in self.context.names:
                self.groups[name] = members
            elif name in self.context.names:
                del self._places[name]

    def _draw(self, draw: int) -> Tensors | None:
        """None if the function has no other values of the same form, as when it sets a seed of its own."""
        try:
            made = self._call(draw)
        except Exception:  # it need not take every seed
            return None
        if made.outline() != self._outline:
            return None
        values = {name: _compact(array).cpu() for name, array in zip(self._names, made.arrays.values(), strict=True)}
        return None if all(same_bits(values[name], first) for name, first in self._given.items()) else values

    def _varies(self, name: str) -> bool:
        return name in self._given and (not self.scaled or name in self.scaled)

    def refill(self, draw: int = 0, only: Any = None, keep_outputs: bool = False) -> None:
        if draw and draw != self._later[0] and not self.scaled:
            self._later = (0, None)  # which frees the last ones first
            self._later = (draw, self._draw(draw))
            if self._later[1] is None:
                self.scaled = {name for name in self._given if can_scale(self.tensors[name])}
        self._seed = self._seed_for(draw if self._later[1] else 0)
        super().refill(draw, only, keep_outputs)

    def _fill(self, name: str, draw: int) -> None:
        if draw and (values := self._later[1]):
            self.tensors[name].data.copy_(values[name])
        else:
            super()._fill(name, draw)

    def _assembled(self, tensors: Mapping[str, Any], as_given: bool) -> dict[int | str, Any]:
        """The arguments anew, with these tensors in them."""
        memo = dict(self._others)
        for name, (stand_in, shape, library) in self._slots.items():
            tensor = tensors.get(name, self.tensors[name])
            tensor = tensor if tensor.shape == shape else tensor.expand(shape)
            memo[id(stand_in)] = hand_over(tensor, library) if as_given else tensor
        return copy.deepcopy(self._template, memo)

    def named(self, tensors: Tensors) -> dict[str, Any]:
        arguments = self._assembled(tensors, as_given=False)
        whole = {name: list(arguments.values()) if at is None else arguments[at] for name, at in self._places.items()}
        names = {**whole, **super().named(tensors)}
        return names | {"seed": self._seed} if names.get("seed") == self.context.seed else names

    def arguments(self, scope: Scope | None = None) -> Arguments:
        arguments = self._assembled((scope or self.scope).names, as_given=True)
        keywords = {place: value for place, value in arguments.items() if isinstance(place, str)}
        positional = [value for place, value in arguments.items() if isinstance(place, int)]
        return positional, {**keywords, **super().arguments(scope)[1]}
