"""The verdicts of `ab` and `compare`, as they are stored. stats/verdict.py works them out."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from runner.redaction import redact
from runner.results.records import Record, Result

VerdictName = Literal["failed", "slower", "missing", "inconclusive", "new", "same", "faster"]  # the worst first
FAILING = ("slower", "failed", "missing")
SHOWN_CAUSES = 5
OF_PROFILES = ("why", "stands_out", "why_unknown", "kernel_changes")


@dataclass(frozen=True)
class Cause:
    """An op, a kernel or a function whose self time in one call has changed. BreakdownRow tells of its place."""

    name: str
    kind: str
    old_us: float
    new_us: float
    share: float  # of the measured change; negative if it went the other way
    old_calls: float
    new_calls: float
    file: str | None = None
    line: int | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    detail: str | None = None
    caller: str | None = None
    old_shapes: tuple[tuple[int, ...], ...] = ()  # that only the old side has, where only the new one has `shapes`
    old_dtypes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verdict:
    """How one case on one device changed. `ratio` is the new time over the old, from `low` to `high`."""

    case: str
    device: str
    verdict: VerdictName
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    detectable: float | None = None  # the smallest change that could have been seen, as a share
    old_us: float | None = None
    new_us: float | None = None
    rounds: int = 0
    reason: str | None = None
    memory_ratio: float | None = None  # the new peak over the old
    old_bytes: int | None = None
    new_bytes: int | None = None
    memory_failure: Literal["grew", "unknown"] | None = None  # why fail_on=memory fails the case, if it does
    why: tuple[Cause, ...] | None = None  # the largest change first; None where the sides were not profiled
    stands_out: bool = False  # the first few of those account for the change, and not merely by their size
    why_unknown: str | None = None  # what kept a side from being profiled
    kernel_changes: tuple[str, ...] = ()  # sentences on how the sides' compiled kernels differ

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", redact(self.reason))
        object.__setattr__(self, "why_unknown", redact(self.why_unknown))
        object.__setattr__(self, "kernel_changes", tuple(map(redact, self.kernel_changes)))

    def of_profiles(self) -> dict[str, Any]:
        """The fields that profiles give, as JSON has them: only if the sides were profiled."""
        return {name: value for name, value in asdict(self).items() if name in OF_PROFILES and self.why is not None}

    def as_data(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in OF_PROFILES} | self.of_profiles()

    @property
    def fails(self) -> bool:
        """Whether it fails the command, without fail_on=inconclusive."""
        return self.verdict in FAILING or self.memory_failure is not None


@dataclass(frozen=True)
class Bisection:
    """The answer of `bisect`."""

    commit: str | None  # the first slow one
    case: str | None
    ratio: float | None  # over its parent; where there is no such commit, of BAD over GOOD; None for a timeout
    low: float | None
    high: float | None
    range: list[str]  # the commits that it may be, the oldest first
    reason: str
    verdict: Verdict | None = None  # on the commit against its parent

    def as_json(self) -> str:
        """The text of bisection.json, which takes from the verdict what the profiles say."""
        own = {name: value for name, value in vars(self).items() if name != "verdict"}
        return json.dumps(own | (self.verdict.of_profiles() if self.verdict else {}), indent=2) + "\n"


class StoredBisection(Record):
    """The contents of bisection.json."""

    commit: str | None
    case: str | None
    ratio: float | None
    low: float | None
    high: float | None
    range: list[str]
    reason: str
    why: tuple[Cause, ...] | None = None
    stands_out: bool = False
    why_unknown: str | None = None
    kernel_changes: tuple[str, ...] = ()

    def as_bisection(self) -> Bisection:
        """The answer, with as much of its verdict as is stored."""
        profiles = {name: getattr(self, name) for name in OF_PROFILES}
        verdict = Verdict(str(self.case), "", "slower", self.ratio, self.low, self.high, **profiles)
        own = {name: value for name, value in self if name not in OF_PROFILES}
        return Bisection(**own, verdict=verdict if self.commit else None)


class StoredVerdicts(Record):
    """The contents of verdicts.json."""

    cases: list[Verdict]


def as_json(verdicts: Sequence[Verdict], differences: list[str] | None = None) -> str:
    """The text of verdicts.json, and of `compare`'s JSON, which also has the differences between the runs."""
    extra = {} if differences is None else {"differences": differences}
    return json.dumps({"cases": [verdict.as_data() for verdict in verdicts], **extra}, indent=2) + "\n"


def worst_first(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Sort verdicts with those that fail first, then by their word, and those of one word by falling ratio."""
    words = get_args(VerdictName)
    return sorted(
        verdicts, key=lambda verdict: (not verdict.fails, words.index(verdict.verdict), -(verdict.ratio or 0))
    )


def place_of(result: Result) -> tuple[tuple[str, str], ...]:
    """Each (case, device) that a verdict on this result may have. It names the host only if there are several."""
    return (result.case, result.device), (result.case, f"{result.host}/{result.device}")
