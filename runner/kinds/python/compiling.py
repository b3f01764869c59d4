"""torch.compile for one case, and whether what was timed is the compiled code."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from runner.results.records import Method
from runner.results.warnings import CaseWarning, warning
from runner.worker import torch_internals


class Compilation:
    def __init__(self, mode: str, exits: ExitStack) -> None:
        self._mode = mode
        torch.compiler.reset()
        torch_internals.clear_compile_counts()
        exits.enter_context(torch_internals.without_graph_caches())
        self._compiles_before_timing = 0

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Nothing is compiled before the first call."""
        compiled: Callable[..., Any] = torch.compile(function, mode=self._mode)
        return compiled

    def begin_timing(self) -> None:
        self._compiles_before_timing = torch_internals.compile_counts().compiles

    def method(self) -> Method:
        counts = torch_internals.compile_counts()
        return {"compile": self._mode, "graphs": counts.graphs, "graph_breaks": counts.breaks}

    def warnings(self) -> list[CaseWarning]:
        counts, found = torch_internals.compile_counts(), []
        if again := counts.compiles - self._compiles_before_timing:
            found.append(warning("recompiled", count=again))
        if counts.hit_limit:
            found.append(warning("ran_eagerly", why="it was recompiled until torch gave up"))
        elif not counts.graphs:
            found.append(warning("ran_eagerly", why="torch.compile found no graph in it"))
        elif counts.given_up:
            found.append(warning("ran_eagerly", why="torch.compile gave up on a function in it"))
        return found
