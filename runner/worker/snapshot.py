"""A snapshot of all that some code can reach, which tells the parts that have changed since, and puts them back."""

import contextlib
import copy
import operator
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from types import CellType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from runner.worker import generators, torch_internals
from runner.worker.inputs.bits import fingerprint
from runner.worker.inputs.memory import has_room
from runner.worker.inputs.views import is_dense, memory_of, without_repeats
from runner.worker.state import PLAIN, Member, Node, Slot, TooLarge, is_array, members_of, nodes

ABSENT = object()  # the value of a variable, key or attribute that does not exist
_SEQUENCES = (list, deque, set, bytearray)
_LONG = 64  # a longer container of plain values is not walked value by value


def is_table(value: Any) -> bool:
    """Whether a value is a long container with only plain values in it, such as a vocabulary."""
    if type(value) not in (list, tuple, deque, dict) or len(value) <= _LONG:
        return False
    return PLAIN.issuperset(map(type, value.values() if type(value) is dict else value))


def reach(root: Any, callables: bool = True, is_leaf: Callable[[Any], bool] = is_table) -> list[Node]:
    """List what some code or data reaches, up to the walk's limit. It is for a log that the calls have made long."""
    reached = []
    with contextlib.suppress(TooLarge):
        for node in nodes(root, callables=callables, is_leaf=is_leaf):
            reached.append(node)
    return reached


def is_donatable(value: Any) -> bool:
    """Whether a value is an immutable array that may give its memory to a later one, as JAX's can."""
    return hasattr(type(value), "is_deleted") and hasattr(type(value), "block_until_ready")


def is_donated(value: Any) -> bool:
    return is_donatable(value) and value.is_deleted()


def buffers_of(array: Any) -> list[Any]:
    """List the dense tensors or NumPy arrays that hold an array's values. An immutable array gives none."""
    if isinstance(array, np.ndarray):
        return [array] if array.size and array.flags.writeable and not isinstance(array, np.memmap) else []
    if type(array).__module__ == "cupy":
        with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
            return [from_dlpack(array)] if array.size and min(array.strides, default=0) >= 0 else []
    if not isinstance(array, torch.Tensor) or torch.nn.parameter.is_lazy(array):
        return []
    if hasattr(array, "__tensor_flatten__"):  # a quantised or a distributed tensor
        return [buffer for name in array.__tensor_flatten__()[0] for buffer in buffers_of(getattr(array, name))]
    return [array] if is_dense(array) and array.numel() and memory_of(array) else []


def address_of(buffer: Any) -> int:
    return int(buffer.ctypes.data if isinstance(buffer, np.ndarray) else buffer.data_ptr())


def mark_of(buffer: Any) -> object:
    """Sum up the values of a tensor or NumPy array in a few bytes."""
    if isinstance(buffer, np.ndarray):
        return buffer.shape, zlib.crc32(buffer.tobytes())
    return buffer.shape, fingerprint(buffer)


def same(left: Any, right: Any) -> bool:
    """Whether two values are one object, or equal plain values. None of their own code is run."""
    return left is right or (type(left) is type(right) and type(left) in PLAIN and left == right)


def place_of(holder: Node, member: Member) -> Hashable:
    """Identify the place of a member. A key that is spelled by its position may move, so it goes by its id."""
    return id(holder.value), id(member.key) if member.step.startswith("[#") else member.step


class Part:
    """A piece of state that can be saved and put back. `start` is what it held when the snapshot was taken."""

    place: Hashable
    start: Any

    def __init__(self, holder: Node, path: str) -> None:
        self.holder = holder
        self.path = path.lstrip(".")

    def read(self) -> Any:
        """Give what it holds now, in the form that `write` takes."""
        raise NotImplementedError

    def write(self, held: Any) -> None:
        raise NotImplementedError

    def has_changed(self) -> bool:
        raise NotImplementedError


class Binding(Part):
    """A variable, attribute or key, which may come to name another object."""

    def __init__(self, holder: Node, member: Member, start: Any) -> None:
        super().__init__(holder, holder.path + member.step)
        self.place, self.start = place_of(holder, member), start
        self._store, self.key = member.store, member.key

    def read(self) -> Any:
        store = self._store
        with contextlib.suppress(AttributeError, ValueError):
            if isinstance(store, CellType):
                return store.cell_contents
            if isinstance(store, Slot):
                return store.descriptor.__get__(store.owner)
            table = vars(store) if isinstance(store, type) else store
            if self.key in table:  # a defaultdict would make what is looked up
                return dict.__getitem__(table, self.key) if isinstance(table, OrderedDict) else table[self.key]
        return ABSENT

    def write(self, held: Any) -> None:
        store, key = self._store, self.key
        if held is self.read():
            return
        if isinstance(store, Slot):
            store.descriptor.__delete__(store.owner) if held is ABSENT else store.descriptor.__set__(store.owner, held)
        elif isinstance(store, CellType | type):
            name = "cell_contents" if isinstance(store, CellType) else key
            delattr(store, name) if held is ABSENT else setattr(store, name, held)
        elif held is ABSENT:
            del store[key]
        else:
            store[key] = held

    def has_changed(self) -> bool:
        return not same(self.read(), self.start)


class Contents(Part):
    """All the items of a list, deque, set, bytearray or dict."""

    def __init__(self, holder: Node) -> None:
        super().__init__(holder, holder.path)
        self.place = id(holder.value)
        self.start = self.read()

    def read(self) -> Any:
        container = self.holder.value
        if isinstance(container, OrderedDict):  # of which dict() would ask a subclass's own `__getitem__`
            return dict(OrderedDict.items(container))
        return dict(container) if isinstance(container, dict) else list(container)

    def write(self, held: Any) -> None:
        container = self.holder.value
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(held)

    def equals(self, held: Any) -> bool:
        container = self.holder.value
        if len(container) != len(held):
            return False
        if isinstance(container, set):
            return container.issuperset(held)
        if isinstance(container, OrderedDict):
            container = self.read()
        sides = [[*side, *side.values()] if isinstance(side, dict) else side for side in (container, held)]
        return all(map(operator.is_, *sides)) or all(map(same, *sides))

    def has_changed(self) -> bool:
        return not self.equals(self.start)


class Values(Part):
    """The values in a tensor or array. Its `start` is on the host, or None where there was no room for it."""

    def __init__(self, holder: Node, buffer: Any, keeps_copy: bool) -> None:
        super().__init__(holder, holder.path)
        self.place = id(buffer)
        self.buffer = buffer
        self.start_mark = mark_of(buffer)
        self.start = self.read("cpu") if keeps_copy else None

    def read(self, device: str | None = None) -> Any:
        if isinstance(self.buffer, np.ndarray):
            return self.buffer.copy()
        return without_repeats(self.buffer).to(device or self.buffer.device, copy=True)

    def write(self, held: Any) -> None:
        buffer = self.buffer
        if isinstance(buffer, np.ndarray):
            np.copyto(buffer, held)
            return
        with torch.inference_mode(buffer.is_inference()):
            target = without_repeats(buffer.data)  # autograd must not take this for a change
            if (target.shape, target.dtype) == (held.shape, held.dtype):
                target.copy_(held)
            else:  # the code has resized it, or has assigned to its `data`
                buffer.data = held.to(buffer.device, copy=True)

    def has_changed(self) -> bool:
        return mark_of(self.buffer) != self.start_mark

    def stamp(self) -> tuple[object, int]:
        """Give something that differs after any write of torch's, and after any other that changes a value."""
        is_tensor = isinstance(self.buffer, torch.Tensor)
        return mark_of(self.buffer), is_tensor and torch_internals.changes_to(self.buffer)


class Draws(Part):
    """The state of a random generator."""

    def __init__(self, holder: Node) -> None:
        super().__init__(holder, holder.path)
        self.place = id(holder.value)
        self.start = self.read()

    def read(self) -> Any:
        return generators.state_of(self.holder.value)

    def write(self, held: Any) -> None:
        generators.set_state(self.holder.value, held)

    def mark(self) -> object:
        return generators.mark_of_state(self.read())

    def has_changed(self) -> bool:
        return self.mark() != generators.mark_of_state(self.start)


def restorer(held: Iterable[tuple[Part, Any]]) -> Callable[[], None]:
    """Make a function that gives each of these parts what is beside it."""
    writes = [partial(part.write, value) for part, value in held]

    def restore() -> None:
        for write in writes:
            write()

    return restore


def saved(parts: Iterable[Part], device: str | None = None) -> Callable[[], None]:
    """Make a function that puts these parts back as they are now. The copies are beside them, or on `device`."""
    return restorer((part, part.read(device) if isinstance(part, Values) else part.read()) for part in parts)


class Snapshot:
    """All that some roots reach, as it is now. Raises TooLarge if that is too much to follow."""

    def __init__(self, roots: dict[str, Any], declared: Iterable[torch.Tensor] = (), n_ranks: int = 1) -> None:
        """Take the snapshot. The paths begin with the names in `roots`.

        The values of the `declared` tensors are left out, since kernrig can make those again.
        """
        self._roots, self._n_ranks = SimpleNamespace(**roots), n_ranks
        storages = [tensor.untyped_storage() for tensor in declared if memory_of(tensor)]
        self._declared = [range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        self._declared_starts = {memory.start for memory in self._declared}
        self.nodes = self.walk()
        self.holders = {id(node.value): node for node in self.nodes if node.members is not None}
        self.contents = {
            id(node.value): Contents(node) for node in self.nodes if isinstance(node.value, (*_SEQUENCES, dict))
        }
        buffers = sorted(self.private_buffers(self.nodes), key=lambda pair: pair[1].nbytes)
        self.values = [Values(node, buffer, has_room("cpu", 2 * buffer.nbytes, n_ranks)) for node, buffer in buffers]
        order = {id(node): index for index, node in enumerate(self.nodes)}
        self.values.sort(key=lambda part: order[id(part.holder)])
        self.gradients = [_Gradient(node, buffer) for node, buffer in buffers if _takes_gradient(buffer)]
        self.draws = [Draws(node) for node in self.nodes if generators.is_own_generator(node.value)]
        self.spares: dict[int, Any] = {}  # copies of the arrays that may be donated, by their ids

    def walk(self) -> list[Node]:
        """List what the roots reach now."""
        return list(nodes(self._roots, callables=True, is_leaf=is_table))[1:]

    def private_buffers(self, among: Iterable[Node]) -> Iterator[tuple[Node, Any]]:
        """Yield each tensor and NumPy array once, but for those that lie in a declared tensor."""
        seen = set()
        for node in among:
            if node.members is None and id(node.value) not in seen and is_array(node.value):
                seen.add(id(node.value))
                yield from ((node, buffer) for buffer in buffers_of(node.value) if not self._is_declared(buffer))

    def _is_declared(self, buffer: Any) -> bool:
        if isinstance(buffer, torch.Tensor) and memory_of(buffer) in self._declared_starts:
            return True
        address = address_of(buffer)
        return any(address in memory for memory in self._declared)

    def rebound(self, within: set[int] | None = None) -> list[Part]:
        """List the variables, attributes, keys and sequences that hold other objects than they did.

        `within` has the ids of the only containers and objects to look at. What held a donated array is left out.
        """
        return [part for part in self._rebound(within) if not _donated_in(part)]

    def _rebound(self, within: set[int] | None = None) -> list[Part]:
        parts: list[Part] = []
        for key, contents in self.contents.items():
            is_whole = isinstance(contents.holder.value, _SEQUENCES) or key not in self.holders
            if is_whole and (within is None or key in within) and contents.has_changed():
                parts.append(contents)
        for key, holder in self.holders.items():
            if (within is None or key in within) and not isinstance(holder.value, (tuple, *_SEQUENCES)):
                parts += _changed_bindings(holder)
        return parts

    def keep_spares(self) -> None:
        """Copy the arrays that a call may donate, as far as there is room, so that `renew` can replace them."""
        arrays = {id(node.value): node.value for node in self.nodes if is_donatable(node.value)}
        with contextlib.suppress(RuntimeError):  # the device is full
            for key, array in arrays.items():
                if not is_donated(array) and has_room("cpu", 2 * array.nbytes, self._n_ranks):
                    self.spares[key] = array.copy().block_until_ready()

    def donated(self) -> list[Part]:
        """List the parts that `rebound` leaves out."""
        has_any = any(is_donated(node.value) for node in self.nodes)
        return [part for part in self._rebound() if _donated_in(part)] if has_any else []

    def can_renew(self, part: Part) -> bool:
        return all(id(node.value) in self.spares for node in _donated_in(part))

    def renew(self) -> None:
        """Give each part that held donated arrays what it began with, with copies in their places."""
        parts = list(filter(self.can_renew, self.donated()))
        donated = [node for part in parts for node in _donated_in(part)]
        # Only what lies on the way to such an array is made anew, since it may be a tuple.
        stand_ins = {id(node.value): node.value for part in parts for node in reach(part.start)}
        for node in donated:
            stand_ins[id(node.value)] = self.spares[id(node.value)].copy()
            holder = node.parent
            while holder is not None:
                stand_ins.pop(id(holder.value), None)
                holder = holder.parent
        for part in parts:
            part.write(copy.deepcopy(part.start, stand_ins))

    def changed(self, within: set[int] | None = None) -> list[Part]:
        """List all the parts that differ from the snapshot."""
        parts = (*self.values, *self.gradients, *self.draws)
        wanted = [part for part in parts if within is None or id(part.holder.value) in within]
        return self.rebound(within) + [part for part in wanted if part.has_changed()]

    def ids_under(self, values: Iterable[Any]) -> set[int]:
        """Give the ids of these values, and of all that they reached when the snapshot was taken."""
        ids, stack = set(), list(values)
        while stack:
            value = stack.pop()
            if id(value) not in ids:
                ids.add(id(value))
                if holder := self.holders.get(id(value)):
                    stack += [member.value for member in holder.members or ()]
        return ids


def rewind(parts: Iterable[Part]) -> None:
    """Put parts back as they were in their snapshot, as far as there was room for their values."""
    for part in parts:
        if not (isinstance(part, Values) and part.start is None):
            part.write(part.start)


def _donated_in(part: Part) -> list[Node]:
    return [node for node in reach(part.start) if is_donated(node.value)]


def _takes_gradient(buffer: Any) -> bool:
    return isinstance(buffer, torch.Tensor) and buffer.is_leaf and buffer.requires_grad


class _Gradient(Part):
    """The gradient of a tensor."""

    def __init__(self, holder: Node, tensor: torch.Tensor) -> None:
        super().__init__(holder, f"{holder.path}.grad")
        self.place = (id(tensor), "grad")
        self._tensor = tensor
        self.start = self.read()

    def read(self) -> Any:
        gradient = self._tensor.grad
        return None if gradient is None else (gradient, gradient.detach().to("cpu", copy=True))

    def write(self, held: Any) -> None:
        if held is not None:
            held[0].data.copy_(held[1])
        self._tensor.grad = held and held[0]

    def has_changed(self) -> bool:
        return self._tensor.grad is not None or self.start is not None


def _changed_bindings(holder: Node) -> list[Binding]:
    """Compare what an object or dict holds now with what it held."""
    before = holder.members or []
    now = members_of(holder.value, callables=True) or []
    places = {place_of(holder, member) for member in before}
    bindings = [Binding(holder, member, member.value) for member in before if member.store is not None]
    added = [member for member in now if member.store is not None and place_of(holder, member) not in places]
    return [binding for binding in bindings if binding.has_changed()] + [
        Binding(holder, member, ABSENT) for member in added
    ]
