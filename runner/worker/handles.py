"""Handles of work in progress, such as futures and JAX's arrays: finding them, and waiting for them."""

import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import cache, partial
from itertools import islice
from multiprocessing.pool import AsyncResult
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist

from runner.worker.distributed import waits
from runner.worker.snapshot import Binding, is_donated, is_table, reach
from runner.worker.state import Node

_CONTAINERS = (list, tuple, dict)
_RUNNERS = (threading.Thread, BaseProcess, subprocess.Popen)
_LAST_ITEMS = 64  # of a container that gets handles in ever new places, so many are looked at

Waiter = Callable[[Any], Any]


@waits
def _wait_for_ranks(work: Any) -> Any:
    waited = work.wait()
    return waited if isinstance(waited, torch.Tensor) else None


def _wait_for_array(array: Any) -> Any:
    try:
        ready = array.block_until_ready()
    except RuntimeError:
        if not is_donated(array):  # the later work has a handle of its own
            raise
        return array
    return array if ready is None else ready


_WAITERS: dict[Any, Waiter] = {
    Future: Future.result,
    torch.Future: lambda future: future.wait(),
    dist.Work: _wait_for_ranks,
    AsyncResult: AsyncResult.get,
    threading.Thread | BaseProcess: lambda runner: runner.join(),
    subprocess.Popen: subprocess.Popen.wait,
}


@cache
def _waiter_of(kind: type) -> Waiter | None:
    if issubclass(kind, torch.Tensor):  # what torch's functional collectives return is a tensor with wait()
        return _wait_for_ranks if hasattr(kind, "wait") else None
    if hasattr(kind, "block_until_ready"):
        return _wait_for_array
    return next((wait for handle_type, wait in _WAITERS.items() if issubclass(kind, handle_type)), None)


def _waiter(value: Any) -> Waiter | None:
    """The function that waits for `value` and gives its result, if that is a handle."""
    kind: Any = type(value)
    return _waiter_of(kind)


def reached(value: Any, callables: bool = False) -> list[Node]:
    """List what a value reaches, with handles and tables of numbers as leaves, up to the walk's limit."""
    return reach(value, callables, is_leaf=lambda item: bool(_waiter(item)) or is_table(item))


def is_in_containers(node: Node) -> bool:
    """Whether only lists, tuples and dicts lie on the way to a node."""
    return all(step.parent and isinstance(step.parent.value, _CONTAINERS) for step in node.lineage())


def handles_among(parts: list[Node]) -> list[Node]:
    """Pick the handles among the parts of a result. A thread or a process that an object holds may never end."""
    return [
        node
        for node in parts
        if _waiter(node.value) and (not isinstance(node.value, _RUNNERS) or is_in_containers(node))
    ]


def wait_for(value: Any) -> Any:
    """Wait for each handle in a result, and give the result as it is."""
    if wait := _waiter(value):
        wait(value)
    else:
        for node in handles_among(reached(value)):
            _wait(node.value)
    return value


def _wait(handle: Any) -> Any:
    wait = _waiter(handle)
    assert wait is not None
    return wait(handle)


def finish(value: Any) -> Any:
    """Wait for each handle in a result, and put what it gives in its place. A holder of such a one is copied."""
    parts = reached(value)
    results = {id(node.value): _wait(node.value) for node in handles_among(parts)}
    for node in reversed(parts):  # members come before what holds them
        members = node.members or []
        if any(results.get(id(member.value), member.value) is not member.value for member in members):
            items = {member.key: results.get(id(member.value), member.value) for member in members}
            results[id(node.value)] = list(items.values()) if isinstance(node.value, list | tuple | deque) else items
    return results.get(id(value), value)


class _Keeper:
    """A container or an object in which the calls leave new handles."""

    def __init__(self, holder: Node) -> None:
        self._holder = holder
        self._places: dict[str, Callable[[], Any]] = {}
        self._moves = False
        self._last_items: dict[int, Any] = {}

    def add(self, members: list[Node]) -> None:
        """Note the members through which one call has left its handles."""
        steps = {node.member.step: node.member for node in members if node.member}
        container = self._holder.value
        is_sequence = isinstance(container, list | deque)
        has_new_keys = isinstance(container, dict) and bool(self._places) and steps.keys() != self._places.keys()
        self._moves |= is_sequence or has_new_keys
        for step, member in steps.items():
            if is_sequence and member.key < len(container) - _LAST_ITEMS:
                self._places[step] = partial(_item, container, member.key)
            elif not is_sequence and member.store is not None:
                self._places[step] = Binding(self._holder, member, None).read

    def fresh(self) -> Iterator[Any]:
        """Yield the values in which the last call may have left handles."""
        for read in self._places.values():
            yield read()
        if self._moves:
            container, earlier = self._holder.value, self._last_items
            items = islice(reversed(container.values() if isinstance(container, dict) else container), _LAST_ITEMS)
            self._last_items = {id(item): item for item in items}
            yield from (item for key, item in self._last_items.items() if key not in earlier)


def _item(sequence: Any, index: int) -> Any:
    return sequence[index] if index < len(sequence) else None


class KeptHandles:
    """The handles that calls leave in a closure, an attribute or a global, instead of returning them."""

    def __init__(self) -> None:
        self.may_exist = True  # until a walk has met no handle
        self._earlier: dict[int, Any] | None = None  # what the last walk reached, which keeps each id in use
        self._standing: dict[int, Any] = {}  # handles that outlast a call, and so are not of its work
        self._keepers: dict[int, _Keeper] = {}

    def search(self, code: Callable[[], object]) -> None:
        """Walk all that some code reaches after a call, wait for the new handles, and learn where they lie."""
        everything, earlier = reached(code, callables=True), self._earlier
        handles = [node for node in everything if _waiter(node.value) and not isinstance(node.value, _RUNNERS)]
        self.may_exist = bool(handles or self._keepers)
        self._earlier = {id(node.value): node.value for node in everything} if self.may_exist else {}
        entries: dict[int, list[Node]] = {}
        for node in handles:
            if earlier is None:  # an array is sure to become ready, but a future may be for the end of the program
                if _waiter(node.value) is _wait_for_array:
                    _wait(node.value)
            elif id(node.value) not in earlier:
                _wait(node.value)
                entry = next(step for step in node.lineage() if id(step.value) not in earlier)
                entries.setdefault(id(entry.parent and entry.parent.value), []).append(entry)
            elif _waiter(node.value) is not _wait_for_array:
                self._standing[id(node.value)] = node.value
        for key, members in entries.items():
            assert members[0].parent is not None
            self._keepers.setdefault(key, _Keeper(members[0].parent)).add(members)

    def forget_values(self) -> None:
        """Let go of what the last walk reached, which would count as the case's memory."""
        self._earlier = None

    @property
    def are_renewed(self) -> bool:
        return bool(self._keepers)

    def wait(self) -> None:
        """Wait for the handles in the places that are known. It is quick enough to be timed with the call."""
        for keeper in self._keepers.values():
            for value in keeper.fresh():
                for handle in [value] if _waiter(value) else (node.value for node in reached(value)):
                    if _waiter(handle) and not isinstance(handle, _RUNNERS) and id(handle) not in self._standing:
                        _wait(handle)
