"""Verdicts as they are stored and told."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, get_args

from runner.redaction import redact
from runner.results.records import Record, Result

Word = Literal["failed", "slower", "missing", "inconclusive", "new", "same", "faster"]  # the worst first
FAILING = ("slower", "failed", "missing")


@dataclass(frozen=True)
class Verdict:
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
    """verdicts.json."""

    cases: list[Verdict]


def as_json(verdicts: Sequence[Verdict], differences: list[str] | None = None) -> str:
    extra = {} if differences is None else {"differences": differences}
    return json.dumps({"cases": [asdict(found) for found in verdicts], **extra}, indent=2) + "\n"


def worst_first(verdicts: Iterable[Verdict]) -> list[Verdict]:
    return sorted(verdicts, key=lambda found: (get_args(Word).index(found.verdict), -(found.ratio or 0)))


def place_of(result: Result) -> tuple[tuple[str, str], ...]:
    """The case and device that a verdict on this result has. The host is named only where there are several."""
    return (result.case, result.device), (result.case, f"{result.host}/{result.device}")
