"""The verdicts of `ab` and `compare`, as they are stored. stats/verdict.py works them out."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple, get_args

from runner.redaction import redact
from runner.results.records import Record, Result

Word = Literal["failed", "slower", "missing", "inconclusive", "new", "same", "faster"]  # the worst first
FAILING = ("slower", "failed", "missing")


@dataclass(frozen=True)
class Verdict:
    """How one case on one device changed. `ratio` is the new time over the old, from `low` to `high`."""

    case: str
    device: str
    verdict: Word
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    detectable: float | None = None  # the smallest change that could have been seen, as a share
    old_us: float | None = None
    new_us: float | None = None
    rounds: int = 0
    reason: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", redact(self.reason))


class StoredVerdicts(Record):
    """The contents of verdicts.json."""

    cases: list[Verdict]


def as_json(verdicts: Sequence[Verdict], differences: list[str] | None = None) -> str:
    """The text of verdicts.json, and of `compare`'s JSON, which also has the differences between the runs."""
    extra = {} if differences is None else {"differences": differences}
    return json.dumps({"cases": [asdict(verdict) for verdict in verdicts], **extra}, indent=2) + "\n"


def worst_first(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Sort verdicts by their word, and those of one word by falling ratio."""
    return sorted(verdicts, key=lambda verdict: (get_args(Word).index(verdict.verdict), -(verdict.ratio or 0)))


def place_of(result: Result) -> tuple[tuple[str, str], ...]:
    """Each (case, device) that a verdict on this result may have. It names the host only if there are several."""
    return (result.case, result.device), (result.case, f"{result.host}/{result.device}")


class Sighting(NamedTuple):
    run: str
    commit: str | None
    started: str | None
    time_us: float


@dataclass(frozen=True)
class Shift:
    case: str
    device: str
    run: str  # the first after the change
    commit: str | None
    ratio: float
    previous_run: str
    previous_commit: str | None


@dataclass(frozen=True)
class Trend:
    """One case with one definition, on one type of device."""

    case: str
    device: str
    model: str
    sightings: list[Sighting]
    levels_us: list[float]  # one for each sighting
    shifts: list[Shift]
    began_with: str | None  # what tells it from the line of this case before it
