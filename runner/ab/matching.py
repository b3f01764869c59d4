"""Which case of one side is which of the other."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol, TypeVar

from runner.errors import ConfigError
from runner.units import AxisValue


class Placed(Protocol):
    @property
    def bench(self) -> str: ...
    @property
    def axes(self) -> Mapping[str, AxisValue | None]: ...
    @property
    def host(self) -> str: ...
    @property
    def device(self) -> str: ...


T = TypeVar("T")


def lone_differences(old: Sequence[Placed], new: Sequence[Placed]) -> list[str]:
    """The axes that tell the sides apart and nothing else: no benchmark has two values of one on the same side."""
    values: dict[str, dict[tuple[int, str], set[str]]] = {}
    for side, items in enumerate((old, new)):
        names = {name for item in items for name in item.axes}
        for item in items:
            for name in names:
                values.setdefault(name, {}).setdefault((side, item.bench), set()).add(repr(item.axes.get(name)))

    def of_side(name: str, side: int) -> set[str]:
        return {value for (owner, _), found in values[name].items() if owner == side for value in found}

    lone = (name for name, sets in values.items() if all(len(found) == 1 for found in sets.values()))
    return sorted(name for name in lone if of_side(name, 0) != of_side(name, 1))


def match(
    old: Sequence[T], new: Sequence[T], place: Callable[[T], Placed], ignored: Collection[str], by_name: bool = True
) -> list[tuple[T | None, T | None]]:
    """On benchmark and axes; on the device, and then the host, only where a side has the case on several."""
    groups: dict[tuple[object, ...], tuple[list[T], list[T]]] = {}
    for side, items in enumerate((old, new)):
        for item in items:
            axes = sorted((name, repr(value)) for name, value in place(item).axes.items() if name not in ignored)
            groups.setdefault((place(item).bench if by_name else "", *axes), ([], []))[side].append(item)
    pairs: list[tuple[T | None, T | None]] = []
    for sides in groups.values():
        by_device = any(len({place(item).device for item in items}) > 1 for items in sides)
        by_host = any(len({place(item).host for item in items}) > 1 for items in sides)
        keyed = [
            {(place(item).host * by_host, place(item).device * by_device): item for item in items} for items in sides
        ]
        for found, items in zip(keyed, sides, strict=True):
            if len(found) < len(items):
                raise ConfigError(
                    f"without {', '.join(sorted(ignored)) or 'an axis to tell them apart'}, one side has "
                    f"{len(items)} cases of {place(items[0]).bench} that cannot be told apart"
                )
        pairs += [(keyed[0].get(key), keyed[1].get(key)) for key in {**keyed[0], **keyed[1]}]
    return pairs
