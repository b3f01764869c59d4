"""The benchmark of one op or class. What its calls share is written once, and the rest makes its rows' columns."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from runner.config.parts import CALLS
from runner.draft.draft import RESERVED
from runner.dtypes import is_dtype_axis
from runner.errors import BadValue
from runner.plan.shapes import contiguous_strides
from runner.results.captured import PLAIN_REACH, Argument, CapturedCall, CapturedTensor
from runner.units import as_lists, parse_value

ORIGINAL = "original"
_TAKEN = {*RESERVED, CALLS, "steps", "autograd", "compile", "module", "inputs", "state", "built_from", "dtype"}
_PLAIN, _NULL = "a plain value", "null"
_SHORT_LIST = 4  # tensors, beyond which shapes that all rows share stay out of the cases' names

Data = dict[str, Any]


def _form(argument: Argument, call: CapturedCall) -> object:
    """What an argument must have in common in all rows of a benchmark."""
    if argument.items is not None:
        return argument.is_tuple, *(_form(item, call) for item in argument.items)
    if argument.tensor is None:
        return _NULL if argument.text == _NULL else _PLAIN
    tensor = next(tensor for tensor in call.tensors if tensor.name == argument.tensor)
    sort = "drawn" if tensor.fill in ("normal", "uniform") else tensor.fill
    return tensor.name, tensor.device, tensor.requires_grad, sort, tensor.overlaps and sort == "saved"


def _can_be_null(argument: Argument) -> bool:
    return argument.items is None and argument.tensor in (None, argument.name)


def _can_share(one: CapturedCall, other: CapturedCall) -> bool:
    """Whether two calls can be rows of one benchmark. An optional tensor may be there in one of them alone."""

    def frame(call: CapturedCall) -> object:
        module = call.module and (call.module.autograd, call.module.train, call.module.folder, not call.module.pickled)
        arguments = (*call.arguments, *(call.module.init if call.module else ()))
        has_weights = bool(call.module and call.module.weights)
        return call.reference, module, has_weights, [(argument.name, argument.is_keyword) for argument in arguments]

    if frame(one) != frame(other):
        return False
    for ours, theirs in zip(one.arguments, other.arguments, strict=True):
        forms = {_form(ours, one), _form(theirs, other)}
        if len(forms) > 1 and not (_NULL in forms and _can_be_null(ours) and _can_be_null(theirs)):
            return False
    return True


def group_calls(calls: Sequence[CapturedCall]) -> list[list[CapturedCall]]:
    """Share the calls of one op or class out among as few benchmarks as their arguments allow."""
    groups: list[list[CapturedCall]] = []
    for call in calls:
        if group := next((group for group in groups if all(_can_share(call, other) for other in group)), None):
            group.append(call)
        else:
            groups.append([call])
    return groups


def _literal(text: str) -> Any:
    """An expression as YAML's own value, if it is a number, a boolean, null or a list of those."""
    with suppress(ValueError):
        return json.loads(text)
    return text


def _spelt(value: Any) -> str:
    """A list of expressions as one expression."""
    if isinstance(value, list):
        return f"[{', '.join(map(_spelt, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _fits_a_cell(value: Any) -> bool:
    """Whether a row can hold a value so that it reads back the same. There, 1.0 is 1."""
    with suppress(BadValue):
        return not isinstance(value, str) and repr(as_lists(parse_value(value).value)) == repr(value)
    return False


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    if len(shape) not in (4, 5):
        return None
    first, *inner, channels = contiguous_strides((shape[0], *shape[2:], shape[1]))
    return first, channels, *inner


class Part:
    """The keys of one benchmark. `place` spells a class's or op's reference, and `file_of` a saved member."""

    def __init__(
        self, calls: Sequence[CapturedCall], place: Callable[[str], str], file_of: Callable[[str], str]
    ) -> None:
        self._calls, self._file_of = calls, file_of
        self._taken = set(_TAKEN)
        self._uses: dict[str, str] = {}  # the expression that stands for each captured tensor
        self._tensors: dict[str, Data] = {}
        self._reset: list[str] = []
        self.rows: list[Data] = [{} for _ in calls]

        first = calls[0]
        binding = first.binding if len({call.binding for call in calls}) == 1 else None
        self.keys: Data = {"kind": "python", "module" if first.module else "call": binding or place(first.reference)}
        self._dtypes = [self._main_dtype(call) for call in calls]
        if len(set(self._dtypes)) > 1:
            self._add_column("dtype", self._dtypes)
        elif self._dtypes[0] != "float32":
            self.keys["axes"] = {"dtype": self._dtypes[0]}
        args, kwargs = self._arguments([call.arguments for call in calls])
        if first.module:
            self._add_module()
        self._add_column(CALLS, [call.calls for call in calls])
        given = {"tensors": self._tensors, "args": args, "kwargs": kwargs, "reset": self._reset}
        self.keys |= {name: value for name, value in given.items() if value}
        has_weights = bool(first.module and first.module.weights)
        self.keys["check"] = {"variant": ORIGINAL, **({"weights": "shared"} if has_weights else {})}
        if scratch := sorted({index for call in calls for index in call.scratch}):
            self.keys["check"]["ignore"] = [f"result {index}" for index in scratch]

    @staticmethod
    def _main_dtype(call: CapturedCall) -> str:
        floats = (tensor.dtype for tensor in call.tensors if re.fullmatch(r"b?float\d+", tensor.dtype))
        return (call.module and call.module.dtype) or next(floats, "float32")

    def _claim(self, name: str) -> str:
        """Give a name that means nothing else in a config."""
        name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        name = name.replace("dtype", "type") if is_dtype_axis(name) else name
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _add_column(self, name: str, cells: Sequence[Any]) -> str:
        for row, cell in zip(self.rows, cells, strict=True):
            row[name] = cell
        return name

    def _shared_or_column(self, name: str, cells: Sequence[Any]) -> Any:
        return cells[0] if all(cell == cells[0] for cell in cells) else self._add_column(self._claim(name), cells)

    def _choice(self, name: str, texts: Sequence[str]) -> Any:
        """Spell a value that may differ between the rows: as itself, as a column, or by its number in a list."""
        distinct, cells = list(dict.fromkeys(texts)), list(map(_literal, texts))
        if len(distinct) == 1:
            return cells[0]
        if all(map(_fits_a_cell, cells)):
            return self._add_column(self._claim(name), cells)
        column = self._add_column(self._claim(f"which_{name}"), list(map(distinct.index, texts)))
        return f"[{', '.join(distinct)}][{column}]"

    def _arguments(self, of_rows: Sequence[Sequence[Argument]]) -> tuple[list[Any], Data]:
        """Spell the positional and the keyword arguments, but for those that every row leaves at their defaults."""
        across = list(zip(*of_rows, strict=True))
        is_given = [not all(argument.is_default for argument in alike) for alike in across]
        positional = [index for index, alike in enumerate(across) if not alike[0].is_keyword]
        count = max((index + 1 for index in positional if is_given[index]), default=0)
        args = [self._argument(alike) for alike in across[:count]]
        named = [alike for alike, given in zip(across, is_given, strict=True) if given and alike[0].is_keyword]
        return args, {alike[0].name: self._argument(alike) for alike in named}

    def _argument(self, alike: Sequence[Argument], is_in_long_list: bool = False) -> Any:
        first = next((argument for argument in alike if argument.text is None), alike[0])
        if first.text is not None:
            return self._choice(first.name, [str(argument.text) for argument in alike])
        if first.items is not None:
            across = zip(*(argument.items or () for argument in alike), strict=True)
            items = [self._argument(item, len(first.items) > _SHORT_LIST) for item in across]
            return f"({_spelt(items)[1:-1]}{',' * (len(items) == 1)})" if first.is_tuple else items
        name = str(first.tensor)
        if name not in self._uses:
            forms = [next((tensor for tensor in call.tensors if tensor.name == name), None) for call in self._calls]
            self._uses[name] = self._declare(name, forms, is_in_long_list)
        if all(argument.tensor for argument in alike):
            return self._uses[name]
        column = self._add_column(self._claim(f"has_{name}"), [bool(argument.tensor) for argument in alike])
        return f"{self._uses[name]} if {column} else null"

    def _declare(self, own_name: str, present: Sequence[CapturedTensor | None], is_in_long_list: bool) -> str:
        """Add a tensor, and give the expression that passes it. A row without it has a small one that is not used."""
        name = self._claim(own_name)
        first = next(form for form in present if form)
        absent = first if first.saved else first.model_copy(update={"shape": (), "strides": ()})
        forms = [form or absent for form in present]
        shapes, strides = [list(form.shape) for form in forms], [list(form.strides) for form in forms]
        is_hidden = is_in_long_list and all(shape == shapes[0] for shape in shapes)
        shape = shapes[0] if is_hidden else self._add_column(self._claim(f"{own_name}_shape"), shapes)

        keys: Data = {"shape": shape}
        use = name
        if any(form.overlaps for form in forms):
            keys["shape"] = [self._shared_or_column(f"{own_name}_span", [form.span for form in forms])]
            use = f"{name}.as_strided({shape}, {self._shared_or_column(f'{own_name}_strides', strides)})"
        elif any(form.span and form.strides != contiguous_strides(form.shape) for form in forms):
            is_last = all(form.strides == _channels_last(form.shape) for form in forms)
            layout = "channels_last" if is_last else self._add_column(self._claim(f"{own_name}_strides"), strides)
            keys["layout"] = layout if is_last else [layout]
        dtypes = [form.dtype for form in forms]
        if first.saved or any(form and form.dtype != main for form, main in zip(present, self._dtypes, strict=True)):
            keys["dtype"] = dtypes[0] if len(set(dtypes)) == 1 else self._add_column(f"{name}_dtype", dtypes)
        keys |= self._values(own_name, forms)
        if first.device != "auto":
            keys["device"] = first.device
        if (module := self._calls[0].module) and module.autograd != "none" and "float" in first.dtype:
            keys["requires_grad"] = first.requires_grad
        if first.fill != "output" and any(form.is_written for form in forms):
            self._reset.append(name)
        self._tensors[name] = keys
        return use

    def _values(self, name: str, forms: Sequence[CapturedTensor]) -> Data:
        """The keys that give a tensor its values."""
        fills = {form.fill for form in forms}
        if fills == {"saved"}:
            members = [str(form.saved) for form in forms]
            if len(set(members)) == 1:
                return {"file": self._file_of(members[0])}
            sources = {member: self._claim(f"{name}_{index}") for index, member in enumerate(dict.fromkeys(members))}
            self._tensors |= {source: {"file": self._file_of(member)} for member, source in sources.items()}
            return {"value": self._choice(name, [sources[member] for member in members])}
        if fills == {"output"}:
            return {"fill": "output"}
        # The same function takes in any row what it takes in one.
        scalars = {tuple(argument.text for argument in call.arguments) for call in self._calls}
        is_covered = all(max(-form.low, form.high) <= PLAIN_REACH for form in forms)
        if fills == {"normal"} or (
            "normal" in fills and is_covered and len(scalars) == 1 and not self._calls[0].module
        ):
            return {}
        bounds = [(-PLAIN_REACH, PLAIN_REACH) if form.fill == "normal" else (form.low, form.high) for form in forms]
        low, high = (
            self._shared_or_column(f"{name}_{end}", [pair[at] for pair in bounds])
            for at, end in enumerate(("low", "high"))
        )
        return {"fill": "randint" if "randint" in fills else "uniform", "low": low, "high": high}

    def _add_module(self) -> None:
        modules = [call.module for call in self._calls if call.module]
        first = modules[0]
        if first.pickled:
            self.keys["init"] = self._file_of("init.py")
            names = [repr(self._file_of(str(module.pickled))) for module in modules]
            self.keys["let"] = {"built_from": self._choice("init", names)}
        else:
            args, kwargs = self._arguments([module.init for module in modules])
            self.keys |= {"init": args or kwargs} if args or kwargs else {}
        if first.autograd != "none":
            self.keys["autograd"] = first.autograd
        if first.train != (first.autograd != "none"):
            self.keys["train"] = first.train
