"""Which curves of a benchmark share a chart."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from runner.report.canvas import STYLES, Style
from runner.report.rivals import Role, group_by
from runner.report.rows import Key, Row, Section

_ORDER = (Role.PROBLEM, Role.UNKNOWN, Role.SETTING, Role.CHOICE)  # charts are split by the first, so rivals stay


class Course(NamedTuple):
    """The cases of one curve."""

    name: str
    rows: list[Row]
    style: Style


class Panel(NamedTuple):
    subject: str  # what its curves share, which tells it from the other charts
    courses: list[Course]


def _splitting_keys(rows: list[Row], keys: list[Key], roles: dict[Key, Role], limit: int) -> list[Key]:
    """As few as bring each chart down to `limit` curves. One key is always left to tell the curves apart."""
    counts = {key: len({row.labels.get(key) for row in rows}) for key in keys}
    ordered = sorted((key for key in keys if counts[key] > 1), key=lambda key: (_ORDER.index(roles[key]), counts[key]))
    firsts = [found[0] for found in group_by(rows, keys).values()]
    chosen = [key for key in keys if counts[key] == 1]
    for key in ordered[:-1]:
        if max(map(len, group_by(firsts, chosen).values())) <= limit:
            break
        groups = group_by(firsts, [*chosen, key])
        if 2 * len(groups) <= len(firsts):  # axes that vary together would leave a curve to a chart
            chosen.append(key)
    return [key for key in keys if key in chosen]


def split_into_panels(
    section: Section, rows: list[Row], keys: list[Key], roles: dict[Key, Role], limit: int = len(STYLES)
) -> Iterator[Panel]:
    """`keys` tell the curves apart. A name keeps its style from chart to chart, as far as the styles go."""
    outer = _splitting_keys(rows, keys, roles, limit)
    inner = [key for key in keys if key not in outer]
    numbers = {name: number for number, name in enumerate(group_by(rows, inner))}
    for shared, group in group_by(rows, outer).items():
        curves = list(group_by(group, inner).items())
        parts = math.ceil(len(curves) / limit)
        size = math.ceil(len(curves) / parts)
        for part in range(parts):
            courses = [
                Course(name, found, STYLES[(numbers[name] if len(numbers) <= len(STYLES) else index) % len(STYLES)])
                for index, (name, found) in enumerate(curves[part * size : (part + 1) * size])
            ]
            span = " to ".join(dict.fromkeys([courses[0].name, courses[-1].name]))
            yield Panel(section.subject(shared) + (f", {span}" if parts > 1 else ""), courses)
