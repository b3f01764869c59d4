"""The colours of the lines in MLflow's charts."""

import colorsys
import itertools
from collections.abc import Container, Iterator

from runner.mlflow.mlflow_internals import COLOUR_TAG
from runner.mlflow.schema import COLOUR_GIVEN_TAG

_FIRST_COLOURS = (
    *("#1f6fd0", "#e8590c", "#2b9348", "#c2255c", "#7048e8"),
    *("#8a5a2b", "#0fb5c4", "#c9a400", "#555f6b", "#f783ac"),
)
# Each is the colour, neither too pale nor too dark, that looks least like all those before it.
_NEXT_COLOURS = (
    *("#113300", "#ccccff", "#66ee00", "#550055", "#770000", "#998888", "#ffbb99", "#ff00ff", "#88ddbb", "#9988ff"),
    *("#003366", "#446600", "#aa0099", "#443333", "#1100bb", "#77bbff", "#886699", "#77aa00", "#ee99ff", "#005544"),
    *("#ff0044", "#008888", "#aaaa88", "#aa7700", "#ff0099", "#ff9933", "#bb99bb", "#cccc66", "#554488", "#00cc66"),
)
_GOLDEN_TURN = 0.381966  # each hue then falls into the widest gap that the others have left
_RECOGNISED_COLOURS = 1000  # of the palette, on a run that does not say which colour kernrig gave it


def _palette() -> Iterator[str]:
    yield from _FIRST_COLOURS
    yield from _NEXT_COLOURS
    for number in itertools.count():
        hue = number * _GOLDEN_TURN % 1
        lightness = (0.3, 0.68, 0.46)[number % 3]
        saturation = 0.9 - 0.5 * (number // 30 * _GOLDEN_TURN % 1)
        channels = colorsys.hls_to_rgb(hue, lightness, saturation)
        yield "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def free_colour(taken: Container[str | None]) -> str:
    """The first colour that is not taken. MLflow's own come from a hash, and so can be the same for two lines."""
    return next(colour for colour in _palette() if colour not in taken)


def has_users_colour(tags: dict[str, str]) -> bool:
    colour = tags.get(COLOUR_TAG)
    if COLOUR_GIVEN_TAG in tags:
        return colour != tags[COLOUR_GIVEN_TAG]
    # Earlier releases did not note which they gave.
    return colour is not None and colour not in itertools.islice(_palette(), _RECOGNISED_COLOURS)
