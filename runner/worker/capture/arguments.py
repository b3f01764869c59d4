"""The arguments of a call as a config has them: expressions for plain values, and the form of each tensor."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from runner.dtypes import parse_dtype
from runner.errors import BadValue, shorten
from runner.expressions import Scope
from runner.results.captured import Argument, CapturedTensor
from runner.worker.capture.dispatch_internals import Parameter
from runner.worker.inputs.bits import native
from runner.worker.inputs.views import is_dense

_MOST_TENSORS = 100  # of one call
# An op takes these as numbers too, and an expression has no name for them.
_ENUMS = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}


class Unwritable(Exception):
    """A call cannot be written in a config, for the reason that is given."""


def tensors_among(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_among(item)


def _listed(items: Iterable[str], is_tuple: bool) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})" if is_tuple else f"[{', '.join(items)}]"


class Arguments:
    """The arguments of one call. A tensor that is given twice is one tensor."""

    def __init__(self, parameters: Iterable[Parameter], device: str, is_op: bool = True) -> None:
        """Describe the arguments of an op or of a module's method. Raises Unwritable."""
        self._device, self._is_op = torch.device(device), is_op
        self.forms: dict[str, CapturedTensor] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[object, str] = {}
        self.written = tuple(
            self._argument(parameter.name, parameter.value, parameter).model_copy(
                update={"is_keyword": parameter.is_keyword, "is_default": parameter.is_default}
            )
            for parameter in parameters
        )
        if len(self.forms) > _MOST_TENSORS:
            raise Unwritable(f"it takes over {_MOST_TENSORS} tensors")

    @property
    def key(self) -> object:
        """What calls have in common that are one row."""
        return self.written, tuple(self.forms.values())

    def over(self, tensors: dict[str, torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Make the same arguments with other tensors, as the config will."""
        scope = Scope({"device_type": self._device.type})

        def value_of(argument: Argument) -> Any:
            if argument.items is not None:
                return (tuple if argument.is_tuple else list)(map(value_of, argument.items))
            return tensors[argument.tensor] if argument.tensor else native(scope.evaluate(argument.text))

        keywords = {argument.name: value_of(argument) for argument in self.written if argument.is_keyword}
        return [value_of(argument) for argument in self.written if not argument.is_keyword], keywords

    def _argument(self, name: str, value: Any, parameter: Parameter) -> Argument:
        if isinstance(value, torch.Tensor):
            return Argument(name=name, tensor=self._tensor(name, value, parameter))
        if type(value) in (list, tuple) and next(tensors_among(value), None) is not None:
            items = tuple(self._argument(f"{name}_{index}", item, parameter) for index, item in enumerate(value))
            return Argument(name=name, items=items, is_tuple=isinstance(value, tuple) and not self._is_op)
        text = self._spelt(name, value)
        try:
            read = Scope({"device_type": ""}).evaluate(text)
        except BadValue:
            raise Unwritable(f"its argument {name}, {shorten(value)}, cannot be written as an expression") from None
        if isinstance(value, str) and read != value:
            raise Unwritable(f"its argument {name}, {shorten(value)}, would be read as other text")
        return Argument(name=name, text=text)

    def _spelt(self, name: str, value: Any) -> str:
        if value is None or (self._is_op and isinstance(value, torch.Generator)):
            return "null"
        if type(value) is bool:
            return str(value).lower()
        if type(value) is float and math.isnan(value):
            return "inf - inf"
        if type(value) in (int, float, complex, str):
            return repr(value)
        if type(value) in (list, tuple, torch.Size):
            return _listed([self._spelt(name, item) for item in value], isinstance(value, tuple) and not self._is_op)
        if isinstance(value, torch.dtype):
            return self._dtype(name, value)
        if isinstance(value, torch.device):
            return "device_type" if value.type == self._device.type else repr(value.type)
        if self._is_op and isinstance(value, torch.layout | torch.memory_format) and value in _ENUMS:
            return str(_ENUMS[value])
        raise Unwritable(f"its argument {name} is a {type(value).__name__}")

    @staticmethod
    def _dtype(name: str, dtype: torch.dtype) -> str:
        try:
            return str(parse_dtype(dtype))
        except BadValue:
            raise Unwritable(f"its argument {name} has the dtype {dtype}") from None

    def _tensor(self, name: str, tensor: torch.Tensor, parameter: Parameter) -> str:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise Unwritable(f"its argument {name} is a {type(tensor).__name__}, a subclass of Tensor")
        if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            raise Unwritable(f"its argument {name} is sparse, quantised, nested or conjugated")
        if tensor.device != self._device and not tensor.is_cpu:
            raise Unwritable(f"its argument {name} is on {tensor.device}")
        memory = (tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype)
        name = self._names.setdefault(memory, name)
        earlier = self.forms.get(name)
        self.tensors.setdefault(name, tensor)
        self.forms[name] = CapturedTensor(
            name=name,
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
            dtype=self._dtype(name, tensor.dtype),
            device="auto" if tensor.device == self._device else "pinned" if tensor.is_pinned() else "cpu",
            requires_grad=tensor.requires_grad and torch.is_grad_enabled() and not self._is_op,
            fill="output" if parameter.is_out and not earlier else "normal",
            is_written=parameter.is_written or bool(earlier and earlier.is_written),
        )
        return name
