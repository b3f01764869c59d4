"""The errors that are the user's to mend, and the suggestions in their messages.

They print as a message, never as a traceback.
"""

import re
import signal
from collections.abc import Iterable

from runner.redaction import redact_text

_MAX_LISTED = 20
_MAX_LENGTH = 200
_MAX_OFFERED = 3
_COUNT_PREFIXES = ("n", "num")
_PARTIAL = 4  # the distance from which only a part of the name matches


class KernrigError(Exception):
    """An expected failure, with the exit code that it gives the command."""

    exit_code = 2

    def __str__(self) -> str:
        return redact_text(super().__str__())


class ConfigError(KernrigError):
    """Bad arguments, config or input files. Nothing ran."""


class BadValue(ConfigError, ValueError):
    """One value that cannot be read. `key` is its place in a benchmark; the caller adds the file and line."""

    def __init__(self, message: str, key: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.key = key


class Unfit(BadValue):
    """A case that does not compile, or does not fit its device. `on_invalid: skip` makes that a skip."""


class MissingName(AttributeError):
    """A file lacks the function or the class that a key names."""


class Tampering(KernrigError):
    """A candidate has replaced code that is not its own."""


class BadReference(KernrigError):
    """What a candidate is checked against fails, also where there is no candidate."""


class Skip(Exception):
    """Raise this from the code under test to skip its case. The text is the reason."""


class NeedsFreshWorker(Skip):
    """The case could notice what an earlier one has left in this worker, so it is to be sent to a new one."""


class StorageError(KernrigError):
    """Results could not be written."""

    exit_code = 1


class ClusterError(KernrigError):
    """A host never joined, or was lost."""

    exit_code = 1


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which unwinds as Ctrl-C does."""

    def __init__(self, number: int = signal.SIGTERM) -> None:
        super().__init__()
        self.exit_code = 128 + number


def exit_code_of(error: BaseException) -> int:
    """The exit code of a command that this exception has ended."""
    if isinstance(error, KernrigError | Terminated):
        return error.exit_code
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _edit_distance(typed: str, meant: str) -> int:
    """How many letters are missing, extra, wrong or swapped with a neighbour."""
    rows = [list(range(len(meant) + 1))]
    for i, letter in enumerate(typed, 1):
        row = [i]
        for j, other in enumerate(meant, 1):
            row.append(min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (letter != other)))
            if i > 1 and j > 1 and typed[i - 2 : i] == other + meant[j - 2]:
                row[-1] = min(row[-1], rows[-2][j - 2] + 1)
        rows.append(row)
    return rows[-1][-1]


def _max_edits(typed: str, meant: str) -> int:
    """How many edits may lie between a typo and the name that was meant.

    Short names are all near each other, as are `gpu` and `cpu`, and another number names another thing.
    """
    shorter, longer = sorted((len(typed), len(meant)))
    numbers = [re.findall(r"\d+", text) for text in (typed, meant)]
    if longer - shorter > 2 or longer < 3 or (all(numbers) and numbers[0] != numbers[1]):
        return 0
    has_other_letters = longer == shorter and sorted(typed) != sorted(meant)
    if has_other_letters and (longer < 4 or (longer < 6 and typed[0] != meant[0])):
        return 0
    return 2 if shorter >= 8 else 1


def _distance(name: str, choice: str) -> int | None:
    """How far a name is from a choice: lower is likelier, and None is not likely at all."""
    words, choice_words = _words(name), _words(choice)
    typed, meant = "".join(words), "".join(choice_words)
    if not typed or not meant:
        return None
    if typed == meant:
        return 0
    bare = "".join(words[1:]) if words[0] in _COUNT_PREFIXES else typed
    if meant in (bare, bare.removesuffix("s"), f"{bare}s"):
        return 1
    max_edits = _max_edits(typed, meant)
    if max_edits and (edits := _edit_distance(typed, meant)) <= max_edits:
        return 1 + edits
    is_part = meant.startswith(typed) or set(words) <= set(choice_words)
    adds_words = len(meant) > 3 and words[: len(choice_words)] == choice_words
    is_longer = adds_words or (len(meant) > 4 and typed.startswith(meant))
    if (len(typed) > 2 and is_part) or is_longer:
        return _PARTIAL + abs(len(choice_words) - len(words))
    return None


def likely(name: object, choices: Iterable[str], in_part: bool = True) -> list[str]:
    """The choices that were probably meant. With `in_part`, those that match only a part of the name count too.

    A far-fetched guess misleads, and so does one of many that are as near.
    """
    typed = str(name)[:_MAX_LENGTH]
    distances = {choice: _distance(typed, choice) for choice in choices}
    best = min((distance for distance in distances.values() if distance is not None), default=0)
    nearest = sorted(choice for choice, distance in distances.items() if distance == best)
    return nearest if len(nearest) <= _MAX_OFFERED and (in_part or best < _PARTIAL) else []


def did_you_mean(names: Iterable[str]) -> str:
    return "Did you mean " + " or ".join(f"'{name}'" for name in names) + "?"


def listed(names: Iterable[str]) -> str:
    """Join names in order for a message. Nobody reads a long list, so it is cut."""
    ordered = sorted(set(names))
    if len(ordered) <= _MAX_LISTED:
        return ", ".join(ordered)
    return f"{', '.join(ordered[:10])} and {len(ordered) - 10} more"


def suggest(name: object, choices: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers a likely name, or else lists the choices. `otherwise` takes the place of a long list."""
    options = set(choices)
    if nearest := likely(name, options):
        return did_you_mean(nearest)
    if otherwise and len(options) > _MAX_LISTED:
        return otherwise
    return f"Choose from: {listed(options)}." if options else ""


def shorten(value: object, limit: int = 60) -> str:
    """Quote a value for a message, redacted and cut to `limit` characters."""
    text = redact_text(repr(value))  # half a secret would not be recognised later
    return text if len(text) <= limit else text[: limit - 3] + "..."
