"""The state of a case beside its declared tensors: all else that its callable and its arguments can reach."""

import contextlib
import gc
import inspect
import itertools
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from runner.errors import BadValue, suggest
from runner.worker.inputs.views import memory_of
from runner.worker.snapshot import (
    ABSENT,
    Binding,
    Part,
    Snapshot,
    Values,
    buffers_of,
    is_table,
    mark_of,
    reach,
    rewind,
)
from runner.worker.state import MAX_VALUES, PLAIN, Node, TooLarge, is_array


def is_flag(part: Part) -> bool:
    return isinstance(part, Binding) and isinstance(part.start, bool)


def began_empty(part: Part) -> bool:
    """Whether a part held nothing at first, so that what it holds now was made by a call."""
    if isinstance(part, Values):
        return False
    start = part.start
    if is_array(start):
        return 0 in start.shape
    return start is None or start is ABSENT or (isinstance(start, list | tuple | dict) and not start)


def _deep_mark(part: Part) -> list[object]:
    """Sum up all that a part holds now."""
    leaves = [node.value for node in reach(part.read()) if node.members is None]
    marks = [mark_of(buffer) for leaf in leaves if is_array(leaf) for buffer in buffers_of(leaf)]
    return [len(leaves), *marks, *(repr(leaf) for leaf in leaves if type(leaf) in PLAIN)]


def _items_left(iterator: Any) -> int | None:
    """Count the items that an iterator of Python's own is known to have left. None if only taking one would tell."""
    if inspect.isgenerator(iterator):
        return int(iterator.gi_frame is not None)
    if isinstance(iterator, itertools.cycle | itertools.count):
        return 1
    count = operator.length_hint(iterator, -1)
    return None if count < 0 else count


def _can_run_out(value: Any) -> bool:
    is_pythons = type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator)
    return is_pythons and _items_left(value) != 0


def _has_run_out(iterator: Any) -> bool:
    left = _items_left(iterator)
    return next(iterator, ABSENT) is ABSENT if left is None else left == 0


class CaseState:
    """A snapshot from before a case's first call, and the rules for going back to it.

    What a call makes once, such as a workspace or a table, stays where it is, or its making would be timed.
    """

    def __init__(
        self,
        code: dict[str, Any] | None = None,
        arguments: dict[str, Any] | None = None,
        declared: Iterable[torch.Tensor] = (),
        n_ranks: int = 1,
    ) -> None:
        """Take the snapshot. `code` has the callable and `arguments` its arguments, each under its name in paths."""
        self.unwatched: str | None = None  # why changes may go unseen
        self.was_rewound = False
        self.restorers: list[Callable[[], None]] = []  # of the parts that the timing has found to need it
        self._arguments = arguments or {}
        self._roots, self._n_ranks = {**self._arguments, **(code or {})}, n_ranks
        self.start_from_here(declared)
        self._in_arguments = self.start.ids_under(self._arguments.values())
        self._iterators = [node for node in self.start.nodes if _can_run_out(node.value)]
        self._in_reset: set[int] = set()
        self._reset_bindings: list[Binding] = []
        self._made_once: set[Hashable] | None = None  # None until `watch_call`

    def start_from_here(self, declared: Iterable[torch.Tensor]) -> None:
        """Take the snapshot, so that nothing that calls have done so far is ever put back."""
        try:
            self.start = Snapshot(self._roots, declared, self._n_ranks)
        except TooLarge:
            self.unwatched, self.start = f"they reach more than {MAX_VALUES:,} values", Snapshot({})

    def name_for_reset(self, names: Collection[str], known: Collection[str]) -> None:
        """Let `reset` reach the argument with each of these names, or else each variable and attribute.

        `known` are the names of declared tensors. Raise BadValue for a name that nothing has.
        """
        members = [
            (holder, member)
            for holder in self.start.holders.values()
            for member in holder.members or ()
            if member.step.startswith(".")
        ]
        arguments = self._arguments
        named = [(holder, member) for holder, member in members if member.key in {*names} - {*known, *arguments}]
        if unknown := {*names} - {*known, *arguments, *(member.key for _, member in named)}:
            variables = (member.key for _, member in members if not callable(member.value))
            hint = suggest(min(unknown), {*known, *arguments, *variables})
            raise BadValue(f"`reset` names '{min(unknown)}', but the call reaches nothing by that name. {hint}")
        roots = [arguments[name] for name in names if name in arguments]
        self._in_reset = self.start.ids_under([*roots, *(member.value for _, member in named)])
        self._reset_bindings = [
            Binding(holder, member, member.value) for holder, member in named if member.store is not None
        ]

    def resetter(self) -> Callable[[], None] | None:
        """Make the function that puts back what `reset` names, or give None if that is only declared tensors."""
        start = self.start
        mutable = {*start.holders, *start.contents, *(id(part.holder.value) for part in (*start.values, *start.draws))}
        return self._reset if self._reset_bindings or self._in_reset & mutable else None

    def _reset(self) -> None:
        self._rewind([*self._reset_bindings, *self.start.changed(self._in_reset)])

    def is_reset(self, part: Part) -> bool:
        places = (binding.place for binding in self._reset_bindings)
        return id(part.holder.value) in self._in_reset or part.place in places

    def restore_for_check(self) -> None:
        """Put back the arguments and what `reset` names, since the reference gets those as they began.

        What is restored before a timed call is restored before a checked one too.
        """
        for restore in self.restorers:
            restore()
        self._rewind([*self._reset_bindings, *self.start.changed(self._in_arguments | self._in_reset)])

    def restore_all(self) -> None:
        """Put everything back, even what was made once."""
        self.was_rewound = True
        rewind(self.start.changed())
        self.start.renew()

    def is_lost(self) -> bool:
        """Whether the calls have donated an array of which there is no copy, so that there is no way back."""
        return not all(map(self.start.can_renew, self.start.donated()))

    def _rewind(self, parts: list[Part]) -> None:
        self.was_rewound |= bool(parts)
        rewind(part for part in parts if part.place not in (self._made_once or ()))

    def watch_call(self, call: Callable[[], object]) -> None:
        """Make a call, and learn from it which of the things that earlier calls made stay as they are."""
        changed = self.start.rebound()
        made = [part for part in changed if began_empty(part) or is_flag(part)]
        self._made_once = {part.place for part in made}
        marks = [_deep_mark(part) for part in made]
        call()
        moving = [part for part, mark in zip(made, marks, strict=True) if _deep_mark(part) != mark]
        self._made_once -= {part.place for part in self.with_flags(moving)}

    def with_flags(self, parts: list[Part]) -> list[Part]:
        """Add the flags beside each part that began empty. They tell the code whether that has been made."""
        holders = {id(part.holder.value) for part in parts if began_empty(part)}
        return parts + [part for part in self.start.rebound(holders) if is_flag(part)]

    def counts_calls(self) -> bool:
        """Whether the calls so far have moved a whole number, or the code holds an `itertools.count`."""
        starts = (part.start if isinstance(part.start, list) else [part.start] for part in self.start.rebound())
        has_moved = any(start and all(type(item) is int for item in start) for start in starts)
        return has_moved or any(type(node.value) is itertools.count for node in self.start.nodes)

    def spent_iterators(self) -> list[str]:
        """Name the iterators in the state that have run out. One such as a `zip` loses an item if it has not."""
        held = {id(node.value) for node in reach(self._roots)} if self._iterators else set()
        kept = (node for node in self._iterators if id(node.value) in held)  # the code may have begun a new one
        return [node.path.lstrip(".") for node in kept if _has_run_out(node.value)]

    def sizes(self) -> tuple[Counter[Hashable], dict[Hashable, Part]]:
        """Count the elements of the arrays that each changed part holds now. Also give the parts, by their places."""
        sizes: Counter[Hashable] = Counter()
        parts: dict[Hashable, Part] = {}
        for part in self.start.rebound():
            count = sum(int(np.prod(shape)) for shape in shapes_in(part.read()))
            parts[part.place], sizes[part.place] = part, count
            whole = self.start.contents.get(id(part.holder.value))
            if whole and count and part.start is ABSENT:  # a dict may grow by a key in each call
                parts[whole.place] = whole
                sizes[whole.place] += 1
        for part in self.start.values:
            if part.start is not None and (count := int(np.prod(part.buffer.shape))) != np.prod(part.start.shape):
                parts[part.place], sizes[part.place] = part, count
        return sizes, parts

    def memories(self, device: str) -> list[tuple[Callable[[], object], int]]:
        """List the memory that the state holds on a device now, each block once: a weak reference, and its bytes."""
        return _memories(self.start, reach(self._roots), device)

    def table_lengths(self) -> dict[int, int]:
        """The length of each long container of plain values, by its id."""
        return {id(node.value): len(node.value) for node in reach(self._roots) if is_table(node.value)}

    def plain_bytes(self, logs: Collection[int] = ()) -> int:
        """Count the memory of the state's other values, such as text or a DataFrame, each with the pointer to it.

        What `functools.lru_cache` keeps counts too. It cannot be restored, so it is no part of the state. `logs` are
        the ids of containers that grow with every call, and are left out, since their size tells only of the timing.
        """
        nodes = reach(self._roots)
        known = {id(node.value) for node in nodes}
        caches = [node.value for node in nodes if hasattr(type(node.value), "cache_info")]
        kept = reach([value for value in gc.get_referents(*caches) if not callable(value)], callables=False)
        kept = [node for node in kept if id(node.value) not in known] if caches else []
        tables = [node.value for node in (*nodes, *kept) if is_table(node.value) and id(node.value) not in logs]
        items = itertools.chain.from_iterable(gc.get_referents(table) for table in tables)
        ends = (node.value for node in (*nodes, *kept) if node.members is None and not is_table(node.value))
        values = itertools.chain((value for value in ends if not buffers_of(value)), tables, items)
        leaves = {id(value): value for value in values}
        array_bytes = sum(size_bytes for _, size_bytes in _memories(self.start, kept, "cpu"))
        return 8 * (len(nodes) + len(kept)) + sum(map(_own_bytes, leaves.values())) + array_bytes

    def bytes_beside(self, call: Callable[[], object], declared: dict[str, torch.Tensor], device: str) -> int:
        """Count the memory on a device that another call holds, but for what is ours or among its `declared`."""
        known = {id(block()) for block, _ in self.memories(device)}
        known |= {id(tensor.untyped_storage()) for tensor in declared.values() if memory_of(tensor)}
        blocks = _memories(self.start, reach(call), device)
        return sum(size_bytes for block, size_bytes in blocks if id(block()) not in known)

    def spare_bytes(self, device: str) -> int:
        """Count the memory on a device that only the snapshot keeps alive."""
        in_use = {id(block()) for block, _ in self.memories(device)}
        kept = _memories(self.start, self.start.nodes, device)
        return sum(size_bytes for block, size_bytes in kept if id(block()) not in in_use)


def shapes_in(value: Any) -> list[tuple[int, ...]]:
    """List the shapes of the arrays that a value reaches. Single numbers, as in a log of losses, are left out."""
    return [tuple(node.value.shape) for node in reach(value) if is_array(node.value) and len(node.value.shape)]


def _own_bytes(value: Any) -> int:
    """The memory that a value says it takes."""
    with contextlib.suppress(Exception):  # another library's object may refuse in any way
        return sys.getsizeof(value)
    return 0


def _memories(snapshot: Snapshot, among: list[Node], device: str) -> list[tuple[Callable[[], object], int]]:
    blocks: dict[int, tuple[Callable[[], object], int]] = {}
    for _, buffer in snapshot.private_buffers(among):
        if isinstance(buffer, np.ndarray):
            while isinstance(buffer.base, np.ndarray):
                buffer = buffer.base
            if not isinstance(buffer.base, torch.Tensor):
                if device == "cpu":
                    blocks[buffer.ctypes.data] = (weakref.ref(buffer), buffer.nbytes)
                continue
            buffer = buffer.base
        gradients = buffers_of(buffer.grad) if buffer.is_leaf else []
        for tensor in (buffer, *gradients):
            if tensor.device == torch.device(device):
                storage = tensor.untyped_storage()
                blocks[memory_of(tensor) or 0] = (weakref.ref(storage), storage.nbytes())
    return list(blocks.values())
