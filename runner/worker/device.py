"""The interfaces between sampling and a device: the code to time, a Timer, and the Device that makes one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from runner.results.records import Method, Metrics
from runner.results.warnings import CaseWarning
from runner.stats.samples import Clock


@dataclass(frozen=True)
class Timed:
    """The code to time. It has been called once, unmeasured, before a Timer sees it."""

    call: Callable[[], object]
    reset: Callable[[], None] | None = None  # before every call and outside the timing
    drain: Callable[[], None] | None = None  # after a batch and inside the timing: waits for overlapped operations
    several_ranks: bool = False  # it communicates, so no rank may make a call that the others do not
    uncapturable: str | None = None  # why no graph can stand in for the calls; the same on every rank


@dataclass(frozen=True)
class TimerReport:
    """What a Timer tells about its samples, beside their times."""

    method: Method  # timer and cache as they really were, and any fallback
    metrics: Metrics = field(default_factory=dict)
    warnings: list[CaseWarning] = field(default_factory=list)
    throttled: list[int] = field(default_factory=list)  # numbered as the samples that the report was asked about


class OwnTime(NamedTuple):
    """One sample, without what the machine is known to have added. The times are per call."""

    batch: int
    own_us: float
    waited_us: float = 0.0  # for a core


class History(NamedTuple):
    """All the samples that a Timer has taken, with those of the warm-up."""

    samples: list[OwnTime]
    others_waited_us: float = (
        0.0  # how long in all the process's other threads, which the code may wait for, had no core
    )
    is_sure: bool = True  # nothing else on the machine can have lengthened a sample


class Timer(Protocol):
    """Takes samples of one piece of code."""

    @property
    def max_batch(self) -> int | None:
        """The largest batch that should be chosen automatically: 1 with a cold cache."""

    @property
    def clock(self) -> Clock: ...

    def sample(self, batch: int) -> float:
        """Make exactly `batch` calls, wait for them, and give the microseconds per call."""

    def history(self) -> History: ...

    def settling(self, elapsed_s: float) -> bool:
        """Whether it is too early to trust the samples, after taking them for this long."""

    def needs_trial(self, samples: int) -> bool:
        """Whether the last `samples` samples raise a suspicion that more calls must settle before the report."""

    def make_trial(self) -> None:
        """Make the calls that `needs_trial` asks for, which are no sample. Every rank must, if any needs to."""

    def report(self, samples: int) -> TimerReport:
        """Report how the last `samples` samples were taken; earlier ones were warm-up."""

    def close(self) -> None: ...


class Device(Protocol):
    """The CPU or a GPU, on which a case runs."""

    @property
    def name(self) -> str:
        """The device's name as torch spells it: cpu or cuda:1."""

    @property
    def peak_bytes_per_s(self) -> float | None: ...

    def synchronize(self) -> None: ...

    def begin_case(self, timer: str) -> None:
        """Free what the last case held, start counting memory anew, and choose the stream that suits `timer`."""

    def set_workspaces_aside(self, backward: bool) -> None:
        """Keep the libraries' workspaces that only the check will need out of the code's memory."""

    def timer(self, timed: Timed, timer: str, cache: str, batch: int | None) -> Timer:
        """Make a Timer for some code.

        `timer`, `cache` and `batch` are the settings of those names; None and "auto" leave the choice here.
        """
