"""What a series is called in MLflow, and where it sorts. A chart's legend shows only the name.

MLflow keeps one name for all views. So a name follows from the series' own folder alone, and an overlay of several
folders can only put words before it, which then stay.
"""

import re
from collections import defaultdict

from runner.mlflow.curves import has_several_hosts
from runner.mlflow.figures import Figures
from runner.mlflow.schema import NAME_DOT, led_by, safe_value
from runner.results.records import as_text
from runner.results.series import fixed_labels

_MAX_WORD = 60
_MAX_RUN_WORDS = 2
_MAX_CAVEATS = 2

_Words = dict[str, str]  # the words of a name, by the part that each stands for


def _swept(figures: Figures) -> dict[str, object]:
    """The values of its job in a sweep, but for those that the series has as its benchmark or as a fixed axis."""
    known = {"bench", *(axis for axis in figures.first.axes if axis != figures.x)}
    return {name: value for name, value in figures.run.info.swept.items() if name not in known}


def _words(figures: Figures) -> _Words:
    first = figures.first
    labels = fixed_labels(first)
    words = {"bench": first.bench}
    if "variant" in labels:
        words["variant"] = labels.pop("variant")
    words |= {f"swept {name}": f"{name}={as_text(value)}" for name, value in _swept(figures).items()}
    if side := figures.run.info.side:
        words["swept side"] = side
    words |= {f"axis {name}": f"{name}={label}" for name, label in labels.items()}
    hosts = dict.fromkeys(part.series.host for part in figures.parts)
    return words | {"host": ",".join(hosts), "device": first.device}


def _shortened(word: str) -> str:
    half = _MAX_WORD // 2
    word = " ".join(safe_value(word).split())
    return word if len(word) <= _MAX_WORD else f"{word[:half]}…{word[-half:]}"


def _name(figures: Figures, leading: list[str], rest: list[str]) -> str:
    rest = [word for word in dict.fromkeys(rest) if word not in leading]
    text = NAME_DOT.join(" ".join(map(_shortened, words)) for words in (leading, rest) if words)
    if caveats := figures.caveats(briefly=True):
        more = ["…"] if len(caveats) > _MAX_CAVEATS else []
        text += safe_value(f" (⚠ {'; '.join([*caveats[:_MAX_CAVEATS], *more])})")
    end_of_id = figures.run.id.rpartition("-")[2][:10]
    return led_by([], f"{text} #{end_of_id}")


def plain_name(figures: Figures) -> str:
    """A series' name until a view shows it among others."""
    words = _words(figures)
    if not has_several_hosts(figures.run):
        del words["host"]
    return _name(figures, [], list(words.values()))


def _scope(words: _Words, part: str) -> tuple[str, str]:
    """Among which series a part is compared: an axis only within its benchmark, and the other parts among all."""
    bench = "" if part in ("bench", "host", "device") else words["bench"]
    return bench, part


def _telling_words(shown: list[Figures]) -> list[list[str]]:
    """Map each series to those of its words that some of the others lack."""
    all_words = [_words(figures) for figures in shown]
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for words in all_words:
        for part, word in words.items():
            seen[_scope(words, part)].add(word)
    return [
        list(dict.fromkeys(word for part, word in words.items() if len(seen[_scope(words, part)]) > 1))
        for words in all_words
    ]


def distinct_names(of_folder: list[Figures]) -> list[str]:
    """Name the series of one folder, so that each name begins with what tells it from the others."""
    names = []
    for figures, leading in zip(of_folder, _telling_words(of_folder), strict=True):
        if failures := sum(point.result.failed for point in figures.series.points):  # MLflow draws on across a gap
            leading.append(f"({failures} failed)")
        names.append(_name(figures, leading, [word for part, word in _words(figures).items() if part != "host"]))
    return names


def overlay_words(shown: list[Figures], names: list[str], run_words: list[list[str]]) -> list[list[str]]:
    """Map each series of an overlay to the words that its name must also begin with there.

    `run_words` has, for each series, the words that tell its run from the other runs.
    """
    by_series = []
    for name, of_run, telling in zip(names, run_words, _telling_words(shown), strict=True):
        words = dict.fromkeys(map(_shortened, [*of_run[:_MAX_RUN_WORDS], *telling]))
        by_series.append([word for word in words if f" {word} " not in f" {name.rpartition(NAME_DOT)[0]} "])
    return by_series


def _sortable(value: object) -> str:
    """Text that sorts as the value does."""
    if not (isinstance(value, int | float) and abs(value) < 1e20):
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), as_text(value))
    if value < 0:
        return f"0{10**21 + round(value * 1000):030d}"
    return f"1{value:030.9f}"


def order(figures: Figures) -> str:
    """The key that series sort by: benchmark, and then axes by number, with the baseline first among its variants."""
    first = figures.first
    axes = [value for name, value in first.axes.items() if name not in (first.x, "variant")]
    variant = first.axes.get("variant")
    baseline_first = "0" if variant == first.baseline else f"1 {variant}"
    parts = [first.bench, *axes, baseline_first, *_swept(figures).values(), first.host, first.device, figures.run.id]
    return " ".join(map(_sortable, parts))
