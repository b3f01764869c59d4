"""Matching each case of one side with the same case of the other."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol, TypeVar

from runner.errors import ConfigError
from runner.units import AxisValue


class Placed(Protocol):
    """What a planned case and a stored result have in common."""

    @property
    def bench(self) -> str: ...
    @property
    def axes(self) -> Mapping[str, AxisValue | None]: ...
    @property
    def host(self) -> str: ...
    @property
    def device(self) -> str: ...


T = TypeVar("T")


def axes_that_name_the_side(old: Sequence[Placed], new: Sequence[Placed]) -> list[str]:
    """List the axes that tell the sides apart and nothing else: on a side, no benchmark has two values of one."""
    names = {name for item in (*old, *new) for name in item.axes}
    return [name for name in sorted(names) if _names_the_side(name, old, new)]


def match(
    old: Sequence[T], new: Sequence[T], place: Callable[[T], Placed], ignored: Collection[str], by_name: bool = True
) -> list[tuple[T | None, T | None]]:
    """Pair the items of two sides by benchmark and axes. An item that only one side has is paired with None.

    The device and the host count only where a side has the case on several.
    """
    groups: dict[tuple[object, ...], tuple[list[T], list[T]]] = {}
    for side, items in enumerate((old, new)):
        for item in items:
            axes = sorted((name, repr(value)) for name, value in place(item).axes.items() if name not in ignored)
            key = (place(item).bench if by_name else "", *axes)
            groups.setdefault(key, ([], []))[side].append(item)

    pairs: list[tuple[T | None, T | None]] = []
    for sides in groups.values():
        by_device = any(len({place(item).device for item in items}) > 1 for items in sides)
        by_host = any(len({place(item).host for item in items}) > 1 for items in sides)
        keyed: tuple[dict[object, T], dict[object, T]] = ({}, {})
        for by_place, items in zip(keyed, sides, strict=True):
            for item in items:
                host = place(item).host if by_host else None
                device = place(item).device if by_device else None
                by_place[host, device] = item
            if len(by_place) < len(items):
                raise ConfigError(
                    f"without {', '.join(sorted(ignored)) or 'an axis to tell them apart'}, one side has "
                    f"{len(items)} cases of {place(items[0]).bench} that cannot be told apart"
                )
        pairs += [(keyed[0].get(where), keyed[1].get(where)) for where in {**keyed[0], **keyed[1]}]
    return pairs


def _names_the_side(axis: str, old: Sequence[Placed], new: Sequence[Placed]) -> bool:
    values_of_sides = []
    for items in (old, new):
        by_benchmark: dict[str, set[str]] = {}
        if any(axis in item.axes for item in items):
            for item in items:
                by_benchmark.setdefault(item.bench, set()).add(repr(item.axes.get(axis)))
        if any(len(values) > 1 for values in by_benchmark.values()):
            return False
        values_of_sides.append(set[str]().union(*by_benchmark.values()))
    return values_of_sides[0] != values_of_sides[1]
