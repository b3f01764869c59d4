"""The logs of a failed case, and how the terminal and a page point to them."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from runner.report.rows import Row

_RANK = re.compile(r"logs/.*\.rank(\d+)\.log")


class RankLog(NamedTuple):
    path: Path
    rank: int


def logs_of(row: Row) -> list[RankLog]:
    """Of the round that failed, with the ranks at fault first. A rank that printed nothing has none."""
    result = row.result
    matches = filter(None, map(_RANK.fullmatch, result.files))
    logs = [RankLog(path, int(match[1])) for match in matches if (path := row.run.file(match[0]))]
    return sorted(logs, key=lambda log: (log.rank not in result.culprits, log.rank))


def typed(path: Path) -> str:
    """Relative to the working folder, if it lies within it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def link(path: Path, page_folder: Path | None) -> str:
    """Relative, so that it survives a move of both. Absolute for a page whose place is not known."""
    return quote(os.fsencode(os.path.relpath(path, page_folder))) if page_folder else path.as_uri()
