"""The colours of the lines in MLflow's charts."""

import colorsys
import itertools
from collections.abc import Iterable, Iterator

from runner.mlflow.mlflow_internals import COLOUR_TAG
from runner.mlflow.schema import COLOUR_GIVEN_TAG

_FIRST_COLOURS = (
    *("#1f6fd0", "#e8590c", "#2b9348", "#c2255c", "#7048e8"),
    *("#8a5a2b", "#0fb5c4", "#c9a400", "#555f6b", "#f783ac"),
)
_GOLDEN_TURN = 0.381966  # each hue then falls into the widest gap that the others have left
_RECOGNISED_COLOURS = 1000  # of the palette, on a run that does not say which colour kernrig gave it


def _palette() -> Iterator[str]:
    yield from _FIRST_COLOURS
    for number in itertools.count():
        hue = number * _GOLDEN_TURN % 1
        lightness = (0.3, 0.68, 0.46)[number % 3]
        saturation = 0.9 - 0.5 * (number // 30 * _GOLDEN_TURN % 1)
        channels = colorsys.hls_to_rgb(hue, lightness, saturation)
        yield "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def distinct_colours(present: list[str | None], users: Iterable[str | None] = ()) -> list[str]:
    """Choose a colour for each line of a view. MLflow's own come from a hash, and so can be the same for two.

    A line keeps its `present` colour, unless an earlier line has it too or it is one that the user gave to another.
    """
    unavailable = set(users)
    in_use = {*present, *unavailable}
    palette = _palette()
    chosen = []
    for colour in present:
        if colour is None or colour in unavailable:
            colour = next(other for other in palette if other not in in_use)
            in_use.add(colour)
        unavailable.add(colour)
        chosen.append(colour)
    return chosen


def has_users_colour(tags: dict[str, str]) -> bool:
    colour = tags.get(COLOUR_TAG)
    if COLOUR_GIVEN_TAG in tags:
        return colour != tags[COLOUR_GIVEN_TAG]
    # Earlier releases did not note which they gave.
    return colour is not None and colour not in itertools.islice(_palette(), _RECOGNISED_COLOURS)
