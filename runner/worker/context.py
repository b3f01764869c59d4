"""The context of a case, which a kind's builder gets and which the check and the timing share."""

import contextlib
import math
import os
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
import torch

from runner.plan.kind import Spec
from runner.protocol import SCRATCH_VARIABLE, DiscoveredCase
from runner.results.warnings import CaseWarning
from runner.worker.device import Device
from runner.worker.distributed import ProcessGroups
from runner.worker.importer import user_code

_SEED_STRIDE = 1_000_003  # more than there are ranks


@dataclass(frozen=True)
class Context(Generic[Spec]):
    """One case in one rank: its benchmark, the values of its names, its device and its process groups."""

    benchmark: Spec
    names: dict[str, Any]  # axes, `let`, device_type and sm_count
    seed: int
    device: Device
    groups: ProcessGroups
    profiling: bool = False
    brief: bool = False  # an earlier process has made the slower parts of the check
    deadline_s: float = math.inf  # on the monotonic clock
    hosts: tuple[int, ...] = ()  # the number of each rank's host
    discovered: DiscoveredCase | None = None  # what the case is in the user's code, if its kind found it there
    is_reference: bool = False  # this is the variant that the case is checked against
    exits: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed when the case is over
    warnings: list[CaseWarning] = field(default_factory=list)  # about how its module and its inputs were made
    sanitizer: str | None = None  # the tool of compute-sanitizer that the worker runs under
    answers: str | None = None  # these two are as in the task
    stands_in: bool = False
    verify: Callable[[], None] = field(default=lambda: None)  # raises if a candidate has replaced others' code

    @property
    def is_checked(self) -> bool:
        return self.stands_in or self.benchmark.is_checked(self.names)

    @property
    def scratch(self) -> str | None:
        """A folder for temporary folders, which is removed even if the worker is killed."""
        return os.environ.get(SCRATCH_VARIABLE)

    def reseed(self, number: int = 0) -> None:
        """Start the global generators anew, for code that draws values itself. Each `number` gives other values."""
        seed = self.seed + self.groups.rank + number * _SEED_STRIDE
        torch.default_generator.manual_seed(seed % 2**63)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        if self.device.name != "cpu":
            torch.cuda.manual_seed(seed % 2**63)
            if cupy := sys.modules.get("cupy"):  # which makes its next generator from the variable, if it needs one
                os.environ.setdefault("CUPY_SEED", str(self.seed + self.groups.rank))
                with contextlib.suppress(AttributeError):
                    cupy.random.reset_states()

    def load(self, reference: str, only: Sequence[str] = ()) -> Any:
        """Import the function that a key of the benchmark names. `only` is as in `UserCode.load`."""
        if not self.is_reference:
            user_code().parcels.begin_case(self.benchmark, self.exits)
        function = user_code().load(reference, self.benchmark.folder, is_first=not self.is_reference, only=only)
        self.reseed()  # again, since a module draws at its import only in the first case of a process
        return function

    def begin_imports(self) -> None:
        """Let imports find and record the user's code, for a kind that has a library import it."""
        self.load("builtins")

    def any_rank(self, condition: object) -> bool:
        """Whether the condition holds on any rank. Every rank must call this."""
        return bool(self.groups.largest([float(bool(condition))])[0])
