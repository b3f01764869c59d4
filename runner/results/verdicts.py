"""The verdicts of `ab` and `compare`, as they are stored. stats/verdict.py works them out."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, get_args

from runner.redaction import redact
from runner.results.records import Record, Result

VerdictName = Literal["failed", "slower", "missing", "inconclusive", "new", "same", "faster"]  # the worst first
FAILING = ("slower", "failed", "missing")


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", redact(self.reason))

    @property
    def fails(self) -> bool:
        """Whether it fails the command, without fail_on=inconclusive."""
        return self.verdict in FAILING or self.memory_failure is not None


class StoredVerdicts(Record):
    """The contents of verdicts.json."""

    cases: list[Verdict]


def as_json(verdicts: Sequence[Verdict], differences: list[str] | None = None) -> str:
    """The text of verdicts.json, and of `compare`'s JSON, which also has the differences between the runs."""
    extra = {} if differences is None else {"differences": differences}
    return json.dumps({"cases": [asdict(verdict) for verdict in verdicts], **extra}, indent=2) + "\n"


def worst_first(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Sort verdicts with those that fail first, then by their word, and those of one word by falling ratio."""
    words = get_args(VerdictName)
    return sorted(
        verdicts, key=lambda verdict: (not verdict.fails, words.index(verdict.verdict), -(verdict.ratio or 0))
    )


def place_of(result: Result) -> tuple[tuple[str, str], ...]:
    """Each (case, device) that a verdict on this result may have. It names the host only if there are several."""
    return (result.case, result.device), (result.case, f"{result.host}/{result.device}")
