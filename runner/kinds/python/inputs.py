"""Arguments that the user's own function makes. Its tensors are then treated as declared ones are."""

import contextlib
import copy
import ctypes
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache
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
from runner.worker.inputs.bits import PACKED_FP4, Tensors, native, poison, same_bits
from runner.worker.inputs.casting import cast, range_warnings, replaced_dtypes
from runner.worker.inputs.modules import Arguments, as_arguments, declared, offered_names
from runner.worker.inputs.tensors import Inputs, can_scale
from runner.worker.inputs.views import hand_over, is_dense, memory_of, to_tensor, without_repeats
from runner.worker.snapshot import is_table, reach
from runner.worker.state import members_of, walk

_LATER_SEEDING = 2000  # of the global generators, for draws after the first
_SEED_STEP = 1009  # between the `seed` that the function gets for one draw and for the next
_UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)
_M_PERTURB = -6  # glibc's malloc fills new memory with the complement of this setting
_MALLOPT = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
_MOST_KEPT_BYTES, _MOST_KEPT_DRAWS = 2**20, 4  # the check goes through a few draws again and again
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_PLAIN = (bool, int, float, complex, str, type(None))


class _PoisonEmpty(TorchFunctionMode):
    """A mode in which torch.empty gives poison, since its memory could hold an earlier answer.

    What is still poison afterwards is an output.
    """

    def __init__(self) -> None:
        self.memories: set[int | None] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _UNINITIALISED and is_dense(result) and not result.is_meta:
            poison(result)
            self.memories.add(memory_of(result))
        return result


@contextlib.contextmanager
def _zeroed_allocations() -> Iterator[None]:
    """Have np.empty give zeros, since the heap's leftovers would look like inputs that differ between two sides."""
    _MALLOPT(_M_PERTURB, 0xFF)
    try:
        yield
    finally:
        _MALLOPT(_M_PERTURB, 0)


def _library_of(value: Any) -> str | None:
    """Name the library of an array whose values kernrig can hold in a tensor of its own, and otherwise give None."""
    if isinstance(value, torch.Tensor):
        return "torch" if is_dense(value) and type(value.data) is torch.Tensor else None
    if type(value) is np.ndarray:
        library = "numpy"
    elif type(value).__module__ == "cupy" and hasattr(value, "shape"):
        library = "cupy"
    else:
        return None
    return library if value.dtype.kind in "biufc" else None


def _is_whole(value: Any, lasting: Callable[[], set[int]]) -> bool:
    """Whether a value is handed to the code and to its reference as it is, and not as a copy for each.

    That is so for an object without arrays that cannot be copied, or is among the `lasting`, as a constant is.
    """
    if isinstance(value, list | tuple | dict) or members_of(value) is None:
        return False
    leaves = [leaf for _, leaf in walk(value, is_leaf=is_table)]
    if any(map(_library_of, leaves)):
        return False
    try:
        copy.deepcopy(value, {id(leaf): leaf for leaf in leaves})
    except Exception:  # it holds a lock or a handle, and says so in any way
        return True
    return id(value) in lasting()


class _Made(NamedTuple):
    """What one call of the user's function gave."""

    arguments: dict[int | str, Any]  # by position or keyword
    arrays: dict[tuple[int | str, str], Any]  # each once, by its argument and its path in that
    others: list[Any]  # the leaves that are no arrays
    tables: list[Any]  # long containers of plain values
    empty: set[int | None]  # the memories that torch.empty gave

    def outline(self) -> list[object]:
        """What must be the same in every draw: the places, shapes and dtypes of the arrays, and the plain values."""
        forms = [(place, array.shape, array.dtype) for place, array in self.arrays.items()]
        return [*forms, *self.tables, *(leaf for leaf in self.others if isinstance(leaf, _PLAIN))]


class _Slot(NamedTuple):
    """The place of an array in the template of the arguments."""

    placeholder: torch.Tensor  # stands in the template, and is known by its id
    shape: tuple[int, ...]
    library: str


def _compact(array: Any) -> torch.Tensor:
    return without_repeats(to_tensor(array))


def _guess_fill(values: torch.Tensor) -> tuple[str, float]:
    """Give a fill and its upper bound. It is `made` for values with a structure that the check's own could break."""
    if not values.is_floating_point() or values.itemsize == 1 or not values.numel():
        return "made", 1
    low, high = map(float, values.aminmax())
    is_symmetric = values.dim() > 1 and values.shape[-1] == values.shape[-2] and torch.equal(values, values.mT)
    if is_symmetric or not -np.inf < low < high < np.inf or int(values.count_nonzero()) < 0.99 * values.numel():
        return "made", 1
    return "uniform" if low >= 0 else "normal", high


def _parameters_of(function: Any) -> list[str]:
    """Name the positional parameters of a function, or of a module's `forward`."""
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
    return []


class MadeInputs(Inputs):
    """The tensors of a case whose `inputs` key names a function. Each draw calls that with another seed."""

    def __init__(self, context: Context[PythonBenchmark], callee: Callable[..., Any]) -> None:
        """Call the function for the first draw. The arguments are named after the parameters of `callee`."""
        self._parameters = _parameters_of(callee)
        self._later_draw = 0  # the last one after the first for which the function was called
        self._later_values: Tensors | None = None
        self._small_draws: dict[int, Tensors] = {}
        self._seed = context.seed
        super().__init__(context, context.benchmark.kwargs, context.benchmark.arrays)

    def _seed_for(self, draw: int) -> int:
        return (self.context.seed + draw * _SEED_STEP) % 2**32 if draw else self.context.seed

    def _call(self, draw: int) -> _Made:
        """Call the user's function for a draw, and find the arrays in what it gives."""
        context, key = self.context, self.context.benchmark.inputs
        offered = {"seed": self._seed_for(draw), **offered_names(context)}
        if offered["seed"] == context.seed:
            offered["seed"] = self._seed_for(draw)
        with user_code().load_temporarily(key.call, context.benchmark.folder) as function:
            given = declared(function, offered, "inputs")
            context.reseed(_LATER_SEEDING + draw if draw else 0)
            with _zeroed_allocations(), _PoisonEmpty() as mode:
                value = function(**given)
        lasting = cache(lambda: {id(node.value) for node in reach(function)})  # its globals may be large
        self.is_told_dtype = "dtype" in given
        args, kwargs = as_arguments(value) if key.unpack else ([value], {})
        arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        made = _Made(arguments, {}, [], [], mode.memories)
        seen: set[int] = set()
        for place, argument in arguments.items():
            for path, leaf in walk(argument, is_leaf=lambda value: is_table(value) or _is_whole(value, lasting)):
                if is_table(leaf):
                    made.tables.append(leaf)
                elif not _library_of(leaf):
                    made.others.append(leaf)
                elif id(leaf) not in seen:
                    seen.add(id(leaf))
                    made.arrays[place, path] = leaf
        return made

    def _name_of(self, place: int | str) -> str:
        """Name the argument at a position or keyword."""
        if isinstance(place, str):
            return place
        is_named = place < len(self._parameters) and self._parameters[place] not in self.context.names
        return self._parameters[place] if is_named else f"arg{place}"

    def _describe(self, array: Any, values: torch.Tensor, empty: set[int | None]) -> TensorInfo:
        """Describe an array as a declared tensor would be. `empty` has the memories that torch.empty gave."""
        dtype = parse_dtype(self._casts.get(values.dtype, values.dtype))
        fill, high = _guess_fill(values)
        if values.numel() and memory_of(values) in empty:
            blank = values.new_empty(())
            poison(blank)
            if same_bits(values, blank.expand(values.shape)):
                fill = "output"
        place = "auto"
        if self.context.device.name != "cpu" and values.is_pinned():
            place = "pinned"
        elif isinstance(array, np.ndarray) or self.arrays == "numpy":
            place = "cpu"
        requires_grad = getattr(array, "requires_grad", False)
        return TensorInfo(tuple(values.shape), dtype, fill, high, requires_grad, strides=values.stride(), place=place)

    def _declare(self) -> None:
        made = self._call(0)
        self._outline = made.outline()
        self._casts: dict[torch.dtype, torch.dtype] = {}
        dtype = native(self.context.names.get("dtype"))
        if dtype is not None and dtype.is_floating_point and dtype != PACKED_FP4 and not self.is_told_dtype:
            self._casts = dict.fromkeys(replaced_dtypes(list(map(_compact, made.arrays.values())), dtype), dtype)
        self._names = [self._name_of(place) + path for place, path in made.arrays]
        self._slots: dict[str, _Slot] = {}
        placeholders: dict[int, Any] = {}
        for name, array in zip(self._names, made.arrays.values(), strict=True):
            self._slots[name] = self._declare_array(name, array, made.empty)
            placeholders[id(array)] = self._slots[name].placeholder
        # The other leaves are shared with a reference. Only a sparse tensor or the like is moved.
        moved = [leaf.to(self.context.device.name) if isinstance(leaf, torch.Tensor) else leaf for leaf in made.others]
        self._others = {id(leaf): leaf for leaf in moved}
        # deepcopy's memo puts one object in the place of another, however deep that lies.
        memo = dict(zip(map(id, made.others), moved, strict=True)) | placeholders
        self._template = copy.deepcopy(made.arguments, memo)
        self._name_arguments()

    def _declare_array(self, name: str, array: Any, empty: set[int | None]) -> _Slot:
        """Make a tensor of kernrig's own with an array's values."""
        values = _compact(array)
        info = self._describe(array, values, empty)
        self._make(name, info)
        if info.fill != "output":
            self._given[name] = self._converted(values).to("cpu", copy=True)
            if values.dtype in self._casts:
                self.context.warnings.extend(range_warnings(name, values, self._casts[values.dtype]))
        self._fill(name, 0)
        library = self.arrays if _library_of(array) == "torch" else str(_library_of(array))
        return _Slot(torch.empty(0), tuple(array.shape), library)

    def _converted(self, values: torch.Tensor) -> torch.Tensor:
        return cast(values, self._casts[values.dtype]) if values.dtype in self._casts else values

    def _name_arguments(self) -> None:
        """Let expressions and `reset` name each whole argument, and all of them as `inputs`. A case's own names win."""
        places: dict[str, int | str | None] = {ALL_INPUTS: None}
        for place in self._template:
            places[f"arg{place}"] = places[self._name_of(place)] = place
        self._places = {name: place for name, place in places.items() if name not in self.context.names}
        tensor_names = {id(slot.placeholder): name for name, slot in self._slots.items()}
        for name, at in self._places.items():
            leaves = walk(self._template if at is None else self._template[at], is_leaf=is_table)
            if members := [tensor_names[id(leaf)] for _, leaf in leaves if id(leaf) in tensor_names]:
                self.groups[name] = members

    def _draw(self, draw: int) -> Tensors | None:
        """Give the values of a later draw, or None if there are no others of the same form.

        That is so when the function sets a seed of its own.
        """
        if draw in self._small_draws:
            return self._small_draws[draw]
        try:
            made = self._call(draw)
        except Exception:  # it need not take every seed
            return None
        if made.outline() != self._outline:
            return None
        arrays = zip(self._names, made.arrays.values(), strict=True)
        values = {name: self._converted(_compact(array)).cpu() for name, array in arrays}
        is_same = all(same_bits(values[name], first) for name, first in self._given.items())
        if not is_same and draw < _MOST_KEPT_DRAWS and sum(part.nbytes for part in values.values()) < _MOST_KEPT_BYTES:
            self._small_draws[draw] = {name: part.detach().clone() for name, part in values.items()}
        return None if is_same else values

    def _varies(self, name: str) -> bool:
        return name in self._given and (not self.scaled or name in self.scaled)

    def refill(self, draw: int = 0, only: Any = None, keep_outputs: bool = False) -> None:
        if draw and draw != self._later_draw and not self.scaled:
            self._later_draw, self._later_values = 0, None  # which frees the last ones first
            self._later_draw, self._later_values = draw, self._draw(draw)
            if self._later_values is None:
                self.scaled = {name for name in self._given if can_scale(self.tensors[name])}
        self._seed = self._seed_for(draw if self._later_values else 0)
        super().refill(draw, only, keep_outputs)

    def _fill(self, name: str, draw: int) -> None:
        if draw and self._later_values:
            self.tensors[name].data.copy_(self._later_values[name])
        else:
            super()._fill(name, draw)

    def _assembled(self, tensors: Mapping[str, Any], as_given: bool) -> dict[int | str, Any]:
        """Build the arguments anew, with these tensors in them. With `as_given`, each is in the code's own library."""
        memo = dict(self._others)
        for name, slot in self._slots.items():
            tensor = tensors.get(name, self.tensors[name])
            if tensor.shape != slot.shape:
                tensor = tensor.expand(slot.shape)
            memo[id(slot.placeholder)] = hand_over(tensor, slot.library) if as_given else tensor
        return copy.deepcopy(self._template, memo)

    def by_name(self, arguments: Arguments) -> dict[str, Any]:
        """Name the arguments of a call as `reset` does."""
        return {**{self._name_of(place): value for place, value in enumerate(arguments[0])}, **arguments[1]}

    def named(self, tensors: Tensors) -> dict[str, Any]:
        arguments = self._assembled(tensors, as_given=False)
        whole = {name: list(arguments.values()) if at is None else arguments[at] for name, at in self._places.items()}
        names = {**whole, **super().named(tensors)}
        if names.get("seed") == self.context.seed:
            names["seed"] = self._seed
        return names

    def arguments(self, scope: Scope | None = None) -> Arguments:
        arguments = self._assembled((scope or self.scope).names, as_given=True)
        keywords = {place: value for place, value in arguments.items() if isinstance(place, str)}
        positional = [value for place, value in arguments.items() if isinstance(place, int)]
        return positional, {**keywords, **super().arguments(scope)[1]}
