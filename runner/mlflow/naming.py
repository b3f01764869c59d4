"""What a series is called in MLflow, and where it sorts. A chart's legend shows only the name."""

import re
from collections import defaultdict

from runner.mlflow.figures import Figures
from runner.mlflow.keys import safe_value
from runner.results.records import as_text
from runner.results.series import fixed_labels

_MAX_NAME = 240  # a database server's column holds 250 characters
_MAX_WORD = 60
_MAX_MARKS = 2

Words = dict[str, str]  # by what each stands for


def _swept(figures: Figures) -> dict[str, object]:
    fixed = figures.series.points[0].result.axes.keys() - {figures.x}
    return {name: value for name, value in figures.run.info.swept.items() if name not in (*fixed, "bench")}


def _words(figures: Figures) -> Words:
    first, labels = figures.series.points[0].result, fixed_labels(figures.series.points[0].result)
    words = {"bench": first.bench}
    if "variant" in labels:
        words["variant"] = labels.pop("variant")
    words |= {f"swept {name}": f"{name}={as_text(value)}" for name, value in _swept(figures).items()}
    words |= {f"axis {name}": f"{name}={label}" for name, label in labels.items()}
    return words | {"host": first.host, "device": first.device}


def _shortened(word: str) -> str:
    return word if len(word) <= _MAX_WORD else f"{word[: _MAX_WORD // 2]}…{word[-_MAX_WORD // 2 :]}"


def _name(figures: Figures, leading: list[str], rest: list[str]) -> str:
    halves = (" ".join(map(_shortened, half)) for half in (leading, rest) if half)
    return f"{safe_value(' · '.join(halves))[: _MAX_NAME - 12]} #{figures.run.id.rpartition('-')[2][:10]}"


def plain_name(figures: Figures) -> str:
    """The name until a view shows it among others."""
    words = _words(figures)
    if len(figures.run.info.environment.get("hosts") or []) < 2:
        del words["host"]
    return _name(figures, [], list(words.values()))


def names(shown: list[Figures], marks: list[list[str]]) -> list[str]:
    """Each begins with what tells it from the others. `marks` has the words that tell each one's run apart."""
    described = [_words(figures) for figures in shown]
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)  # by benchmark and part

    def scope(words: Words, part: str) -> tuple[str, str]:
        return ("" if part in ("bench", "host", "device") else words["bench"], part)

    for words in described:
        for part, word in words.items():
            seen[scope(words, part)].add(word)
    found = []
    for figures, words, own in zip(shown, described, marks, strict=True):
        leading = [word for part, word in words.items() if len(seen[scope(words, part)]) > 1]
        rest = [word for part, word in words.items() if len(seen[scope(words, part)]) == 1 and part != "host"]
        if failed := sum(point.result.failed for point in figures.series.points):  # MLflow draws on across a gap
            leading.append(f"({failed} failed)")
        found.append(_name(figures, list(dict.fromkeys([*own[:_MAX_MARKS], *leading])), rest))
    return found


def _sortable(value: object) -> str:
    """Text that sorts as the value does."""
    if isinstance(value, int | float) and abs(value) < 1e20:
        return f"1{value:030.9f}" if value >= 0 else f"0{10**21 + round(value * 1000):030d}"
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), as_text(value))


def order(figures: Figures) -> str:
    """By benchmark and then by number, with the baseline first among its variants."""
    first = figures.series.points[0].result
    axes = [value for name, value in first.axes.items() if name not in (first.x, "variant")]
    variant = first.axes.get("variant")
    parts = [first.bench, *axes, "0" if variant == first.baseline else f"1 {variant}", *_swept(figures).values()]
    return " ".join(map(_sortable, [*parts, first.host, first.device, figures.run.id]))
