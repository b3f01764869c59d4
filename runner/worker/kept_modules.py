"""Keeping a module, and that of its reference, for the next case that would build the same.

A module is kept as its constructor left it on the host, and only if all that it reaches can be put back. That rules
out weights on a GPU, iterators, caches, and compiled or quantised parts. Such a module is built for each case.
"""

import enum
import gc
import re
import sys
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import PurePath
from types import EllipsisType, ModuleType
from typing import Any

import numpy as np
import torch

from runner.errors import NeedsFreshWorker
from runner.worker import generators, torch_internals
from runner.worker.context import Context
from runner.worker.importer import user_code
from runner.worker.inputs.bits import same_bits
from runner.worker.inputs.memory import has_room
from runner.worker.inputs.views import is_dense
from runner.worker.process_state import any_alive, package_state
from runner.worker.snapshot import Snapshot, Values, is_table, rewind
from runner.worker.state import PLAIN, Node, TooLarge, is_transparent, nodes

_STATELESS = (torch.dtype, torch.device, enum.Enum, ModuleType, range, slice, EllipsisType, re.Pattern, PurePath)
_COPIES_TO_SPARE = 8  # of the weights, so that ours takes no room that the check needs


def _can_put_back(node: Node) -> bool:
    value = node.value
    if node.members is not None:
        return is_transparent(value)
    if isinstance(value, torch.Tensor):
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and is_dense(value) and not value.is_inference()
        return is_plain and value.is_cpu and value.is_leaf and PLAIN.issuperset(map(type, vars(value).values()))
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    if type(value) in (set, frozenset):
        return PLAIN.issuperset(map(type, value))
    is_constant = type(value) in PLAIN or isinstance(value, (*_STATELESS, np.generic))
    return is_constant or is_table(value) or generators.is_own_generator(value)


def _is_keepable(module: torch.nn.Module) -> bool:
    try:
        reached = list(nodes(module, callables=True, is_leaf=is_table))
    except TooLarge:
        return False
    if not all(map(_can_put_back, reached)):
        return False
    size_bytes = sum(node.value.nbytes for node in reached if isinstance(node.value, torch.Tensor | np.ndarray))
    return has_room("cpu", _COPIES_TO_SPARE * size_bytes, 1)


def _is_intact(part: Values) -> bool:
    """Whether a tensor is known to need no writing, which would copy each page of a file that it maps."""
    return isinstance(part.buffer, torch.Tensor) and same_bits(part.buffer.detach(), part.start)


def _packages() -> dict[object, object]:
    return package_state(user_code().origins.names)


class _Kept:
    """A module with a snapshot of it, and the warnings of its making."""

    def __init__(self, recipe: object, module: torch.nn.Module, warnings: list[Any]) -> None:
        self._recipe, self.module, self.warnings = recipe, module, warnings
        self._snapshot = Snapshot({"": module})
        tensors = [node.value for node in self._snapshot.nodes if isinstance(node.value, torch.Tensor)]
        self._tensors = [(tensor, tensor.data, tensor.requires_grad, dict(vars(tensor))) for tensor in tensors]
        self._fixed = self._what_stays()
        self._own_holders: list[int] = []

    def _holders(self) -> list[int]:
        """Count the references to the module, to those inside it and to their tensors, weak ones included."""
        parts = (node.value for node in self._snapshot.nodes if isinstance(node.value, torch.Tensor | torch.nn.Module))
        return [sys.getrefcount(part) + weakref.getweakrefcount(part) for part in parts]

    def note_holders(self) -> None:
        self._own_holders = self._holders()

    def serves(self, recipe: object) -> bool:
        """Whether it has this recipe, and nothing else holds a part of it, as a cache does that has a weight as key."""

        def has_more() -> bool:
            return any(map(int.__gt__, self._holders(), self._own_holders))

        if recipe == self._recipe and has_more():
            gc.collect()
        return recipe == self._recipe and not has_more()

    def _what_stays(self) -> object:
        """Describe what `put_back` cannot mend."""
        classes = [type(node.value) for node in self._snapshot.nodes]
        return classes, [(data.data_ptr(), torch_internals.hook_count(tensor)) for tensor, data, *_ in self._tensors]

    def put_back(self) -> bool:
        """Give the module back what it held, which frees the case's memory, and return whether that could be done."""
        snapshot = self._snapshot
        if self._what_stays() != self._fixed or any(part.start is None for part in snapshot.values):
            return False
        for tensor, data, requires_grad, attributes in self._tensors:
            tensor.grad = None
            tensor.requires_grad_(False).data = data
            tensor.requires_grad_(requires_grad).__dict__ = dict(attributes)
        rewind([*snapshot.rebound(), *snapshot.gradients, *snapshot.draws])
        return True

    def refilled(self) -> torch.nn.Module:
        """Give the module, with the values that it was built with."""
        rewind(part for part in self._snapshot.values if not _is_intact(part))
        return self.module

    def copies(self) -> dict[int, torch.Tensor]:
        tensors = (part for part in self._snapshot.values if isinstance(part.start, torch.Tensor))
        return {
            id(part.buffer): part.start
            for part in tensors
            if part.start.shape == part.buffer.shape and not part.has_changed()
        }


class KeptModules:
    """The modules of one worker.

    What our module's constructor does to the process, such as starting a thread, it does for every case that shares
    the module. Any other case then needs a fresh worker. No module is shared once an installed package's variables
    differ from what its constructor left, since that might have set them again.
    """

    def __init__(self) -> None:
        self._kept: dict[bool, _Kept] = {}  # ours under True
        self._lent: set[bool] = set()  # in this case
        self._has_marked_process = False
        self._packages: dict[object, object] = {}  # as our module's constructor left them
        self._converted: list[weakref.ref[Any]] = []  # to a dtype, which matters if the user's code holds them too

    def module(
        self, recipe: object, build: Callable[[], torch.nn.Module], context: Context[Any], is_ours: bool
    ) -> torch.nn.Module:
        """Give the module that was built from an equal recipe, or else build it."""
        if is_ours in self._lent:  # a reference is built once more, from another seed
            return build()
        if not self._serves(recipe, is_ours):
            if is_ours and not self._forget():
                raise NeedsFreshWorker
            module = self._build(recipe, build, context, is_ours)
        else:
            module = self._kept[is_ours].refilled()
            context.warnings.extend(self._kept[is_ours].warnings)
        self._lent.add(is_ours)
        context.reseed()  # since only a build has drawn numbers
        return module

    def _serves(self, recipe: object, is_ours: bool) -> bool:
        if is_ours not in self._kept or not self._kept[is_ours].serves(recipe):
            return False
        return not is_ours or self._packages.items() <= _packages().items()

    def _build(
        self, recipe: object, build: Callable[[], torch.nn.Module], context: Context[Any], is_ours: bool
    ) -> torch.nn.Module:
        state, n_warnings = user_code().state, len(context.warnings)
        self._kept.pop(is_ours, None)
        before = _packages()
        module = build()
        if (is_ours or True in self._kept) and _is_keepable(module):
            after = _packages()
            if not is_ours and after != before:
                return module
            self._packages = after if is_ours else after | self._packages
            self._kept[is_ours] = _Kept(recipe, module, context.warnings[n_warnings:])
            self._converted += state.take_changed()
            if is_ours and (state.has_changed() or after != before):
                self._has_marked_process = True
                state.accept()
            del module  # which is no lasting holder
            self._kept[is_ours].note_holders()
            return self._kept[is_ours].module
        return module

    def copies(self, is_ours: bool) -> dict[int, torch.Tensor]:
        """Give the copies that are kept of a module's tensors anyway, by each tensor's id. They must not be written."""
        return self._kept[is_ours].copies() if is_ours in self._kept else {}

    def _forget(self) -> bool:
        """Drop the modules, and return whether the process is then as if they had never been built."""
        self._kept.clear()
        return not (self._has_marked_process or any_alive(self._converted))

    def put_back(self) -> bool:
        """Undo what a case has done to the modules, and return whether the process is fit for another."""
        lent, self._lent = self._lent, set()
        return all(self._kept[role].put_back() for role in lent & self._kept.keys()) or self._forget()


@cache
def kept_modules() -> KeptModules:
    """The one KeptModules of this process."""
    return KeptModules()
