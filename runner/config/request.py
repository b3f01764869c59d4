"""What to run, as the command line says it."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.redaction import redact_argument, redact_command_line


@dataclass(frozen=True)
class Request:
    """A command's config file, overrides and folders, before any of them is read."""

    file: Path | None = None
    overrides: Sequence[str] = ()  # NAME=VALUE
    multirun: bool = False
    config_dirs: Sequence[Path] = ()
    command_line: Sequence[str] = ()  # the words that it was read from, if it was
    data: Mapping[str, Any] | None = None  # in place of a file: what one would hold
    revision: str | None = None  # the git revision that its code is taken from; for a run it may be a range, A..B

    def _words(self) -> list[str]:
        words = [f"git:{self.revision}"] if self.revision else []
        if self.file:
            words.append(str(self.file))
        words += self.overrides
        words += [f"--config-dir={folder}" for folder in self.config_dirs]
        if self.multirun:
            words.append("-m")
        return words

    def recorded(self) -> list[str]:
        """The command that is stored with the run."""
        return redact_command_line(["kernrig", *(self.command_line or self._words())])

    def as_word(self) -> str:
        """The request as one argument, as a side of `ab` is typed."""
        return shlex.join(map(redact_argument, self._words()))
