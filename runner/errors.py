"""Errors that are the user's to mend. They print as a message, never as a traceback."""

import re
import signal
from collections.abc import Iterable

from runner.redaction import redact_text

_MAX_LISTED = 20
_MAX_LENGTH = 200
_MAX_OFFERED = 3
_COUNTING = ("n", "num")
_PARTIAL = 4  # the remoteness from which only a part of the name matches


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
    """A case does not compile, or does not fit its device. `on_invalid: skip` makes that a skip."""


class Skip(Exception):
    """Raise this from the code under test to skip its case. The text is the reason."""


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
    if isinstance(error, KernrigError | Terminated):
        return error.exit_code
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _slips(typed: str, meant: str) -> int:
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


def _slips_allowed(typed: str, meant: str) -> int:
    """Short names are all near each other, as are `gpu` and `cpu`, and another number names another thing."""
    shorter, longer = sorted((len(typed), len(meant)))
    numbers = [re.findall(r"\d+", text) for text in (typed, meant)]
    if longer - shorter > 2 or longer < 3 or (all(numbers) and numbers[0] != numbers[1]):
        return 0
    if longer == shorter and sorted(typed) != sorted(meant) and (longer < 4 or (longer < 6 and typed[0] != meant[0])):
        return 0
    return 2 if shorter >= 8 else 1


def _remoteness(name: str, choice: str) -> int | None:
    """Lower is likelier, and None is not likely at all."""
    words, own = _words(name), _words(choice)
    typed, meant = "".join(words), "".join(own)
    if not typed or not meant:
        return None
    if typed == meant:
        return 0
    bare = "".join(words[1:]) if words[0] in _COUNTING else typed
    if meant in (bare, bare.removesuffix("s"), f"{bare}s"):
        return 1
    if (allowed := _slips_allowed(typed, meant)) and (slips := _slips(typed, meant)) <= allowed:
        return 1 + slips
    is_part = meant.startswith(typed) or set(words) <= set(own)
    is_longer = (len(meant) > 3 and words[: len(own)] == own) or (len(meant) > 4 and typed.startswith(meant))
    return _PARTIAL + abs(len(own) - len(words)) if (len(typed) > 2 and is_part) or is_longer else None


def likely(name: object, choices: Iterable[str], in_part: bool = True) -> list[str]:
    """The choices that were probably meant. A far-fetched guess misleads, and so does one of many that are as near."""
    typed = str(name)[:_MAX_LENGTH]
    ranks = {choice: rank for choice in choices if (rank := _remoteness(typed, choice)) is not None}
    best = min(ranks.values(), default=0)
    nearest = sorted(choice for choice, rank in ranks.items() if rank == best)
    return nearest if len(nearest) <= _MAX_OFFERED and (in_part or best < _PARTIAL) else []


def did_you_mean(names: Iterable[str]) -> str:
    return "Did you mean " + " or ".join(f"'{name}'" for name in names) + "?"


def listed(names: Iterable[str]) -> str:
    """Nobody reads a long list, so it is cut."""
    every = sorted(set(names))
    if len(every) <= _MAX_LISTED:
        return ", ".join(every)
    return f"{', '.join(every[:10])} and {len(every) - 10} more"


def suggest(name: object, choices: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers a likely name, or else lists the choices. `otherwise` takes the place of a long list."""
    options = set(choices)
    if nearest := likely(name, options):
        return did_you_mean(nearest)
    if otherwise and len(options) > _MAX_LISTED:
        return otherwise
    return f"Choose from: {listed(options)}." if options else ""


def shorten(value: object, limit: int = 60) -> str:
    """A value as it is quoted in a message."""
    text = redact_text(repr(value))  # half a secret would not be recognised later
    return text if len(text) <= limit else text[: limit - 3] + "..."
