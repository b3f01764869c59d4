"""The description of a timed call's inputs, which `ab` and `compare` hold against the other side's.

It is stored, so it has no value in it: only names from the code, shapes, dtypes, lengths and short digests.
"""

import contextlib
import enum
import io
import itertools
import math
import numbers
import os
import pickle
import weakref
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from runner.redaction import is_secret_name, redact_text
from runner.results.records import Input, InputDescription, short_digest
from runner.worker.inputs.bits import fingerprint
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs
from runner.worker.inputs.views import is_dense, to_tensor, without_repeats
from runner.worker.snapshot import address_of, buffers_of
from runner.worker.state import PLAIN, Node, is_array, nodes

_MOST_ENTRIES = 300
_MOST_NODES = 50_000  # of one argument, or of the callable
_LONGEST_PATH = 400  # a linked list would go on and on
_LONG = 64  # a longer container is one entry, and a longer text has its length told
_FILE_BYTES = 2**20  # that are read of a file
_SAMPLED_VALUES = 4096
_ADDRESSES = range(2**40, 2**48)  # forked workers may agree on one, so it would pass for a value
_CONTAINERS = (list, tuple, deque, dict, set, frozenset)
_SPELLED = (numbers.Number, np.generic, np.dtype, torch.dtype, range, slice, type(None))


@dataclass(frozen=True)
class Call:
    """A timed call, taken apart into the code and what that is given."""

    code: Any = None
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    is_set_up: bool = True  # the code was made for the case, so the plain values that it holds are inputs too
    constants: Mapping[str, Any] = field(default_factory=dict)  # further inputs, which the code finds by itself

    @classmethod
    def of(cls, call: Any) -> "Call":
        return cls(call.func, call.args, call.keywords) if type(call) is partial else cls(call)


def _lists_weights(value: Any) -> bool:
    """Whether a value is an optimizer's list, whose length follows from how the code arranges its weights."""
    return type(value) is list and bool(value) and all(isinstance(item, torch.nn.Parameter) for item in value)


def _is_long(value: Any) -> bool:
    return isinstance(value, _CONTAINERS) and len(value) > _LONG and not _lists_weights(value)


def _array_bytes(array: Any) -> bytes | None:
    """Sum up the values of an array where they lie. None if they cannot be read."""
    with contextlib.suppress(Exception):  # an array of another library may refuse in any way
        if isinstance(array, np.ndarray):
            if array.dtype.hasobject or isinstance(array, np.memmap):
                return _items_digest(array.flat[:: array.size // _SAMPLED_VALUES | 1].tolist()).encode()
            compact = array[(*(slice(0, None if stride else 1) for stride in array.strides), ...)]
            return zlib.crc32(np.ascontiguousarray(compact).reshape(-1).view(np.uint8).data).to_bytes(4)
        if not isinstance(array, torch.Tensor) and hasattr(array, "iloc"):  # pandas
            return _array_bytes(np.asarray(array))
        tensor = to_tensor(array)
        if tensor.is_quantized:
            return fingerprint(tensor.int_repr())
        if not is_dense(tensor):
            sparse = tensor.detach().to_sparse_coo().coalesce()
            return fingerprint(sparse.values()) + fingerprint(sparse.indices())
        return b"".join(fingerprint(without_repeats(buffer)) for buffer in buffers_of(tensor))
    return None


def _array_input(array: Any, is_given: bool) -> Input:
    form, size_bytes = "array", 0
    with contextlib.suppress(Exception):  # a lazy or a nested tensor has no shape
        shape, dtype = list(map(int, array.shape)), getattr(array, "dtype", None)
        is_record = getattr(dtype, "names", None)  # its fields may be named after data
        form = f"{'array' if dtype is None or is_record else str(dtype).removeprefix('torch.')}{shape}"
        size_bytes = math.prod(shape) * getattr(dtype, "itemsize", 8)
        if is_given and isinstance(array, torch.Tensor) and is_dense(array) and not array.is_contiguous():
            form += f" with strides {list(array.stride())}"
        elif is_given and isinstance(array, np.ndarray) and not array.flags.c_contiguous:
            form += f" with strides {[stride // array.itemsize for stride in array.strides]}"
    summary = _array_bytes(array)
    return Input(form=form, size_bytes=size_bytes, digest=None if summary is None else short_digest(summary))


def _text_input(text: str, is_given: bool = False) -> Input:
    """Describe a text. A path leads into each side's own checkout, so what counts is the file that it names."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(text):
            if text.endswith(".py") or os.access(text, os.X_OK):
                return Input(form="code")
            with open(text, "rb") as file:
                size_bytes = os.fstat(file.fileno()).st_size
                return Input(form=f"file of {size_bytes} bytes", digest=short_digest(file.read(_FILE_BYTES)))
        if is_given and os.path.isabs(text) and not any(name.endswith(".py") for name in os.listdir(text)):
            sizes = sorted(entry.stat().st_size if entry.is_file() else -1 for entry in os.scandir(text))
            return Input(form="folder", digest=short_digest(repr(sizes)))
    if os.path.isabs(text) and "\n" not in text:
        return Input(form="str")
    return Input(form=f"str of {len(text)}" if len(text) > _LONG else "str", digest=short_digest(redact_text(text)))


def _leaf_input(value: Any, is_given: bool = False) -> Input | None:
    """Describe a value that the walk does not enter, or give None if it is no data."""
    if is_array(value) and not isinstance(value, np.generic):
        return _array_input(value, is_given)
    if isinstance(value, enum.Enum):
        return Input(form="enum", digest=short_digest(str(value.name)))
    if isinstance(value, str | PurePath):
        return _text_input(str(value), is_given)
    if isinstance(value, bytes | bytearray):
        form = f"bytes of {len(value)}" if len(value) > _LONG else "bytes"
        return Input(form=form, digest=short_digest(bytes(value)))
    if type(value) is int:
        return Input(form="int", digest=None if value in _ADDRESSES else short_digest(hex(value)))
    if isinstance(value, _SPELLED):
        return Input(form=type(value).__name__, digest=short_digest(str(value)))
    return None


def _items_digest(container: Collection[Any]) -> str:
    """Sum up a container by evenly spaced items. A set has no order to sample by, so only a small one counts."""
    if isinstance(container, set | frozenset):
        members = container if len(container) <= _SAMPLED_VALUES else ()
        return short_digest(repr(sorted(redact_text(repr(item)) for item in members if type(item) in PLAIN)))
    step = len(container) // _SAMPLED_VALUES + 1
    items = list(itertools.islice(container.values() if isinstance(container, dict) else container, 0, None, step))
    ends = (node for node in itertools.islice(nodes(items), 4 * _SAMPLED_VALUES) if node.members is None)
    leaves = (node.value for node in ends if is_array(node.value) or not _is_setting(node.lineage()))
    return short_digest(repr([(leaf.form, leaf.digest) for leaf in map(_leaf_input, leaves) if leaf]))


def _is_leaf(value: Any) -> bool:
    return _is_long(value) or isinstance(value, set | frozenset | str | PurePath | numbers.Number)


def _input_of(value: Any, is_given: bool) -> Input | None:
    if not isinstance(value, (*_CONTAINERS, torch.nn.ModuleList)):
        return _leaf_input(value, is_given)
    if (isinstance(value, dict) and not _is_long(value)) or _lists_weights(value):  # its items tell all
        return None
    noun = "dict" if isinstance(value, dict) else "set" if isinstance(value, set | frozenset) else "sequence"
    digest = _items_digest(value) if _is_leaf(value) and isinstance(value, _CONTAINERS) else None
    return Input(form=f"{noun} of {len(value)}", size_bytes=8 * len(value) if _is_long(value) else 0, digest=digest)


class _StateReader(pickle.Pickler):
    """Describes the first values in an object's pickled state, and counts the rest. The pickle is thrown away."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.leaves: list[str] = []
        self.count = 0

    def persistent_id(self, value: Any) -> int | None:
        self.count += 1
        if self.count > _MOST_NODES:
            return 0
        if self.count <= _SAMPLED_VALUES and (leaf := _leaf_input(value)):
            self.leaves.append(f"{leaf.form} {leaf.digest}")
        return 0 if type(value) in PLAIN or is_array(value) or callable(value) else None


def _opaque_input(value: Any, is_given: bool) -> Input | None:
    """Describe an object that the walk cannot enter, such as a stream or an XML element, by what it tells of itself."""
    if callable(value) or isinstance(value, ModuleType):
        return None
    form = type(value).__name__
    with contextlib.suppress(Exception):  # an object may refuse in any way
        if isinstance(value, io.IOBase) and isinstance(name := getattr(value, "name", None), str):
            return _text_input(name)
        form += f" of {len(value)}" if isinstance(value, Sized) else ""
        reader = _StateReader()
        reader.dump(value)
        return Input(form=form, digest=short_digest(repr([reader.count, sorted(reader.leaves)])))
    return Input(form=form, is_opaque=True) if is_given else None


def _length_input(value: Any) -> Input | None:
    """Describe a library's own container by its length, since how it stores its items is up to the code."""
    with contextlib.suppress(Exception):  # it has no length, or refuses in any way
        if not isinstance(value, (*_CONTAINERS, type, torch.nn.Module)):
            return Input(form=f"collection of {len(value)}")
    return None


def _name_of(root: str, line: Sequence[Node]) -> str:
    """Spell the path to a value. A dict's key may be data, so it is spelled only as the name of an array."""
    steps = []
    for node in line:
        assert node.member is not None and node.parent is not None
        key, step = node.member.key, node.member.step
        is_name = isinstance(key, str) and key.isidentifier() and is_array(node.value)
        if isinstance(node.parent.value, Mapping) and step.startswith("[") and not is_name:
            step = f"[#{short_digest(redact_text(step))}]"
        steps.append(step)
    return redact_text((root + "".join(steps)).lstrip(".")) or "call"


def _is_setting(line: Sequence[Node]) -> bool:
    """Whether a value belongs to the code: it is private, or is reached through a global, a default or a class."""
    for node in line:
        assert node.member is not None and node.parent is not None
        holder = node.parent.value
        if isinstance(holder, type) or (type(holder) is FunctionType and type(node.member.store) is not CellType):
            return True
        if node.member.step.startswith("._"):
            return True
    return False


class Describer:
    """Describes a call's inputs before its first run, and learns after the timing which arrays it writes to."""

    def __init__(self, call: Call, inputs: Inputs | None) -> None:
        tensors = inputs.tensors if inputs else {}
        declared = {name: tensor for name, tensor in tensors.items() if not name.startswith(WEIGHTS_PREFIX)}
        outputs = inputs.outputs if inputs else []
        self._filled = {
            address_of(buffer) for name in declared.keys() - outputs for buffer in buffers_of(tensors[name])
        }
        self._entries: dict[str, Input] = {}
        self._arrays: dict[str, weakref.ref[Any]] = {}  # weak, since the case's memory is measured
        self._seen: set[int] = set()
        self._is_whole = True

        given = {f"arg{index}": value for index, value in enumerate(call.args)} | dict(sorted(call.kwargs.items()))
        for name, value in (given or declared).items():
            self._add(name, value, is_argument=True, has_plain_inputs=True)
        self._add("", call.code, is_argument=False, has_plain_inputs=call.is_set_up)
        for name, value in call.constants.items():
            self._add(name, value, is_argument=False, has_plain_inputs=True)

    def _nodes(self, root: Any) -> Iterator[Node]:
        for number, node in enumerate(nodes(root, callables=True, is_leaf=_is_leaf)):
            if number == _MOST_NODES or len(node.path) > _LONGEST_PATH:
                self._is_whole = False
                return
            yield node

    def _add(self, root: str, value: Any, is_argument: bool, has_plain_inputs: bool) -> None:
        for node in self._nodes(value):
            if node.value is None and not is_argument:
                continue  # a place for something that the code may come to hold
            line = node.lineage()
            is_given = is_argument and all(isinstance(step.parent and step.parent.value, _CONTAINERS) for step in line)
            is_bulk = is_array(node.value) or _is_long(node.value)
            if is_bulk and not is_given and id(node.value) in self._seen:
                continue
            if not is_bulk and (not has_plain_inputs or _is_setting(line)):
                continue
            entry = _input_of(node.value, is_given)
            if entry is None:
                entry = _opaque_input(node.value, is_given) if node.members is None else _length_input(node.value)
            if entry is None:
                continue
            name = _name_of(root, line)
            while name in self._entries:
                name += "'"
            is_secret = isinstance(node.value, str | bytes) and is_secret_name(str(node.keys()[-1] if line else root))
            hidden = {"form": "secret", "digest": None} if is_secret else {}
            self._entries[name] = entry.model_copy(update={"is_given": is_given, **hidden})
            if is_bulk:
                self._seen.add(id(node.value))
                with contextlib.suppress(TypeError):
                    self._arrays[name] = weakref.ref(node.value)

    def _after_calls(self, name: str, restored: Collection[str]) -> Input:
        """Mark an array that the calls write to. It may have begun as any leftovers, unless it is filled or reset."""
        entry, array = self._entries[name], self._arrays[name]() if name in self._arrays else None
        if not is_array(array) or _array_input(array, False).digest == entry.digest:
            return entry
        is_filled = any(address_of(buffer) in self._filled for buffer in buffers_of(array))
        counts = is_filled or name in restored or name.rpartition(".")[2] in restored
        return entry.model_copy(update={"is_written": True, "digest": entry.digest if counts else None})

    def finish(self, restored: Collection[str]) -> InputDescription:
        """Give the description. `restored` names what is put back before each call."""
        entries = self._entries
        by_weight = sorted(entries, key=lambda name: (not entries[name].is_given, -entries[name].size_bytes))
        kept = set(by_weight[:_MOST_ENTRIES])
        return InputDescription(
            values={name: self._after_calls(name, restored) for name in entries if name in kept},
            is_whole=self._is_whole and len(kept) == len(entries),
        )
