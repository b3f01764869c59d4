"""Sets of ranks as text: 0-3+8 and, with a stride, 0-120:8. That is as taskset has it, but an axis takes no comma."""

import re
from collections.abc import Iterable
from itertools import groupby, pairwise

from runner.errors import BadValue, shorten

WHOLE_WORLD = "all"
_ITEM = re.compile(r"(\d{1,6})(?:-(\d{1,6})(?::([1-9]\d{0,5}))?)?")


def format_ranks(ranks: Iterable[int], separator: str = "+") -> str:
    ordered = sorted(ranks)
    strides = {later - earlier for earlier, later in pairwise(ordered)}
    if len(ordered) > 2 and len(strides) == 1 and (stride := strides.pop()) > 1:
        return f"{ordered[0]}-{ordered[-1]}:{stride}"
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]))
    return separator.join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def parse_ranks(text: str) -> list[int]:
    ranks: set[int] = set()
    for item in text.split("+"):
        if not (found := _ITEM.fullmatch(item.strip())) or int(found[2] or found[1]) < int(found[1]):
            raise BadValue(f"{shorten(text)} is no list of ranks such as 0-3+8 or 0-120:8")
        ranks.update(range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)))
    return sorted(ranks)


def fit_ranks(text: object, world_size: int) -> list[int] | None:
    """A traced group in a world of any size. None is the whole world.

    A group that does not fit keeps its size as far as it can, and its ranks as far apart as they were.
    """
    text = "+".join(map(str, text)) if isinstance(text, list | tuple) else text
    ranks = [] if text == WHOLE_WORLD else parse_ranks(str(text))
    if not ranks or len(ranks) >= world_size:
        return None
    if ranks[-1] < world_size:
        return ranks
    stride = max(1, min((ranks[-1] - ranks[0]) // max(1, len(ranks) - 1), world_size // len(ranks)))
    return list(range(0, stride * len(ranks), stride))
