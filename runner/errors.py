"""Errors that are the user's to mend. They print as a message, never as a traceback."""

import difflib
from collections.abc import Iterable


class KernrigError(Exception):
    """An expected failure, with the exit code that it gives the command."""

    exit_code = 2


class ConfigError(KernrigError):
    """Bad arguments, config or input files. Nothing ran."""


class BadValue(ConfigError, ValueError):
    """One value that cannot be read. `key` is its place in a benchmark; the caller adds the file and line."""

    def __init__(self, message: str, key: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.key = key


class StorageError(KernrigError):
    """Results could not be written."""

    exit_code = 1


class ClusterError(KernrigError):
    """A host never joined, or was lost."""

    exit_code = 1


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does."""


def exit_code_of(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 143 if isinstance(error, Terminated) else 130
    return error.exit_code if isinstance(error, KernrigError) else 1


def suggest(name: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else lists them."""
    options = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower()[:100], options, n=1, cutoff=0.6)
    if nearest:
        return f"Did you mean '{options[nearest[0]]}'?"
    names = sorted(options.values())
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}." if names else ""


def shorten(value: object, limit: int = 60) -> str:
    """A value as it is quoted in a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
