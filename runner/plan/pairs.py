"""Pairs of hosts or ranks, in rounds within which no two pairs share one."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from runner.config.benchmark import Pairing
from runner.plan.placement import Seat
from runner.results.pairs import pair_label


class UnitPair(NamedTuple):
    names: tuple[str, str]
    wave: int  # the pairs of one wave are measured at the same time
    units: Mapping[str, tuple[Seat, ...]]  # all that could be paired
    is_retest: bool = False

    @property
    def label(self) -> str:
        return pair_label(self.names)

    @property
    def seats(self) -> tuple[Seat, ...]:
        """Equally many of each, so that every rank has a counterpart."""
        first, second = (self.units[name] for name in self.names)
        return (*first[: len(second)], *second[: len(first)])


def round_robin(count: int) -> Iterator[list[tuple[int, int]]]:
    """One stays in its place while the others move round it. With an odd count, that place is a rest."""
    moving = count - 1 + count % 2
    for turn in range(moving if count > 1 else 0):
        pairs = [
            (turn, moving),
            *(((turn + step) % moving, (turn - step) % moving) for step in range(1, moving // 2 + 1)),
        ]
        yield sorted((min(pair), max(pair)) for pair in pairs if max(pair) < count)


def pairs_of(seats: Sequence[Seat], pairing: Pairing) -> list[UnitPair]:
    units: dict[str, tuple[Seat, ...]] = {}
    for rank, seat in enumerate(seats):
        name = seat.host if pairing.units == "hosts" else str(rank)
        units[name] = (*units.get(name, ()), seat)
    names, waves = list(units), islice(round_robin(len(units)), pairing.rounds)
    return [UnitPair((names[a], names[b]), wave, units) for wave, pairs in enumerate(waves) for a, b in pairs]
