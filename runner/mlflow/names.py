"""What a series is called in MLflow, and where it sorts. A chart's legend shows only the name.

MLflow keeps one name for all views. So a series is named once, when it is copied, and a view can only bring words to
the front of that name.
"""

import re
from collections import defaultdict

from runner.mlflow.curves import has_several_hosts
from runner.mlflow.figures import Figures
from runner.mlflow.schema import led_by, safe_value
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


def plain_name(figures: Figures) -> str:
    """A series' name until a view shows it among others."""
    parts = _words(figures)
    if not has_several_hosts(figures.run):
        del parts["host"]
    words = [_shortened(word) for word in dict.fromkeys(parts.values())]
    if caveats := figures.caveats(briefly=True):  # early, since a legend cuts off the end of a long name
        more = ["…"] if len(caveats) > _MAX_CAVEATS else []
        words.insert(2 if "variant" in parts else 1, safe_value(f"(⚠ {'; '.join([*caveats[:_MAX_CAVEATS], *more])})"))
    failures = sum(point.result.failed for point in figures.series.points)  # MLflow draws on across a gap
    end_of_id = figures.run.id.rpartition("-")[2][:10]
    return led_by([f"({failures} failed)"] if failures else [], f"{' '.join(words)} #{end_of_id}")


def _scope(words: _Words, part: str) -> tuple[str, str]:
    """Among which series a part is compared: an axis only within its benchmark, and the other parts among all."""
    bench = "" if part in ("bench", "host", "device") else words["bench"]
    return bench, part


def leading_words(shown: list[Figures], run_words: list[list[str]]) -> list[list[str]]:
    """Map each series of a view to the words that tell it from the others, with which its name is to begin.

    `run_words` has, for each series, the words that tell its run from the other runs.
    """
    all_words = [_words(figures) for figures in shown]
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for words in all_words:
        for part, word in words.items():
            seen[_scope(words, part)].add(word)

    by_series = []
    for words, of_run in zip(all_words, run_words, strict=True):
        telling = [word for part, word in words.items() if len(seen[_scope(words, part)]) > 1]
        by_series.append(list(dict.fromkeys(map(_shortened, [*of_run[:_MAX_RUN_WORDS], *telling]))))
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
