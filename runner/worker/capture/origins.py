"""Where a captured op or module comes from: the import that gives it, and the arguments that it was built with."""

import contextlib
import inspect
import sys
from collections.abc import Collection, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from runner.config.fields import EXTENSION_SUFFIXES
from runner.installed import file_of
from runner.worker.capture.arguments import Unwritable
from runner.worker.capture.dispatch_internals import definition_of, registered_ops
from runner.worker.context import Context
from runner.worker.loaded_code import is_users

_MARK = "_kernrig_built"  # on a module, so that a deep copy of it has it too


class Construction(NamedTuple):
    """The arguments that a constructor got, each with its name."""

    positional: list[tuple[str, Any]]
    named: list[tuple[str, Any]]  # that it takes only by name


def place_of(module: ModuleType) -> str:
    """Spell a Python module as a config does before the colon."""
    path = file_of(module)
    return path if path and path.endswith(".py") and is_users(path) else module.__name__


class Origins:
    """What the capture must see before the case's code is built."""

    def __init__(self, classes: Collection[str]) -> None:
        self.classes = classes  # the names of those that are taken whole
        self._place = ""  # of the benchmark's code
        self._imported_ops: set[str] = set()  # that are there once that is imported
        self._built: list[Construction] = []

    def built_with(self, module: torch.nn.Module) -> Construction | None:
        """How a module's constructor was called. None if it was not seen to run."""
        return self._built[vars(module)[_MARK]] if _MARK in vars(module) else None

    def _on_call(self, frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event != "call" or code.co_name != "__init__" or not code.co_argcount:
            return
        variables = frame.f_locals
        module = variables.get(code.co_varnames[0])
        is_wanted = type(module).__name__ in self.classes and isinstance(module, torch.nn.Module)
        if is_wanted and _MARK not in vars(module):  # the constructors of its bases come later
            vars(module)[_MARK] = len(self._built)
            names, varargs, keywords, _ = inspect.getargvalues(frame)
            given = [(name, variables[name]) for name in names]
            positional = given[1 : code.co_argcount]
            unnamed = [(f"{varargs}_{index}", value) for index, value in enumerate(variables.get(varargs or "", ()))]
            named = [*given[code.co_argcount :], *variables.get(keywords or "", {}).items()]
            self._built.append(Construction([*positional, *unnamed], named))

    @contextlib.contextmanager
    def watch(self, context: Context[Any]) -> Iterator[None]:
        """Import the benchmark's code, and watch the constructors that run until the block ends."""
        benchmark, earlier = context.benchmark, sys.getprofile()
        if self.classes:
            sys.setprofile(self._on_call)
        try:
            reference = benchmark.setup or benchmark.module or benchmark.call
            place = reference.rpartition(":")[0] or reference.partition(".")[0]
            if not place.endswith(EXTENSION_SUFFIXES):
                context.load(reference)
                with contextlib.suppress(AttributeError):
                    if context.load(f"{place}:torch") is torch:
                        self._place, self._imported_ops = place, registered_ops()
            yield
        finally:
            sys.setprofile(earlier)

    def reference_to(self, op: Any) -> str:
        """Spell an op as `call` takes it, by way of a module whose import registers it. Raises Unwritable."""
        if op.namespace == "aten":
            return f"torch.ops.{op}"
        if definition := definition_of(op):
            return f"{place_of(definition[0])}:{definition[1]}"
        if op.name() in self._imported_ops:
            return f"{self._place}:torch.ops.{op}"
        raise Unwritable("no import is known to register it. Have the benchmark's file import both it and torch")
