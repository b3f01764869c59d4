"""A case's times over many runs, and where they changed."""

from dataclasses import dataclass
from typing import NamedTuple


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
