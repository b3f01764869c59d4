"""Colours for the lines of one view. MLflow's own come from a hash, and so can be the same for two lines."""

import colorsys
import itertools
from collections.abc import Iterable, Iterator

from runner.mlflow.entry import COLOUR_GIVEN_TAG, COLOUR_TAG

_FIRST = ("#1f6fd0", "#e8590c", "#2b9348", "#c2255c", "#7048e8", "#8a5a2b", "#0fb5c4", "#c9a400", "#555f6b", "#f783ac")
_GOLDEN_TURN = 0.381966  # each hue then falls into the widest gap that the others have left


def _palette() -> Iterator[str]:
    yield from _FIRST
    for number in itertools.count():
        lightness, saturation = (0.3, 0.68, 0.46)[number % 3], 0.9 - 0.5 * (number // 30 * _GOLDEN_TURN % 1)
        parts = colorsys.hls_to_rgb(number * _GOLDEN_TURN % 1, lightness, saturation)
        yield "#" + "".join(f"{round(255 * part):02x}" for part in parts)


_OURS = frozenset(itertools.islice(_palette(), 1000))


def is_users_colour(tags: dict[str, str]) -> bool:
    colour = tags.get(COLOUR_TAG)
    if COLOUR_GIVEN_TAG in tags:
        return colour != tags[COLOUR_GIVEN_TAG]
    return colour is not None and colour not in _OURS  # earlier releases did not note which they gave


def distinct_colours(present: list[str | None], users: Iterable[str | None] = ()) -> list[str]:
    """A line keeps the colour that it has, unless an earlier line has it too or the user gave it to another."""
    reserved = set(users)
    taken, palette, chosen = {*present, *reserved}, _palette(), dict[str, None]()
    for colour in present:
        if colour is None or colour in chosen or colour in reserved:
            colour = next(other for other in palette if other not in taken)
            taken.add(colour)
        chosen[colour] = None
    return list(chosen)
