"""The files that `-o` names."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from runner.cli.arguments import Parser
from runner.errors import ConfigError, suggest

if TYPE_CHECKING:
    from runner.report.formats import Compared
    from runner.results.folder import Run

Outputs = list[tuple[Path | None, str]]  # each file with its format; None is stdout


def add_output_flag(parser: Parser, help_text: str) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", action="append", default=[], help=f"{help_text}; repeatable")


def read_outputs(names: list[str], json_is: str, given_format: str | None = None) -> Outputs:
    """Refuses what could not be written, before any time goes into measuring."""
    from runner.report.formats import FORMATS, format_of

    if given_format and given_format not in FORMATS:
        raise ConfigError(f"'{given_format}' is not a format. {suggest(given_format, FORMATS)}")
    outputs: Outputs = []
    for name in names:
        path = None if name == "-" else Path(name).expanduser()
        if path and path.is_dir():
            raise ConfigError(f"cannot write {path}: it is a folder")
        outputs.append((path, given_format or (format_of(path, json_is) if path else "table")))
    return outputs


def write_outputs(outputs: Outputs, runs: "list[Run]", compared: "Compared | None" = None) -> None:
    from runner.report.formats import render, write_file

    for path, name in outputs:
        text = render(runs, name, compared)
        if path:
            write_file(path, text)
            print(f"Wrote {path}", file=sys.stderr)
        else:
            sys.stdout.write(text)
