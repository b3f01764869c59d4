"""What failed, for the top of a page."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from runner.report.logs import link, logs_of
from runner.report.rows import VARIANT, Row, Section
from runner.report.tables import explanation, printable, split_lines
from runner.results.folder import Run

_NUMBER = re.compile(r"(ranks? \[?[\d, ]+)|-?\d[\d.,]*(?:e[-+]\d+)?")  # a rank's number is kept
_OWN_LOGS = ("logs/job.log", "logs/build.log")


class LogLink(NamedTuple):
    text: str
    href: str


class FailedCase(NamedTuple):
    name: str
    lines: list[str]
    logs: list[LogLink]


class Failure(NamedTuple):
    status: str
    cases: list[FailedCase]  # whose reasons differ only in their figures


def _case(section: Section, row: Row, page_folder: Path | None) -> FailedCase:
    logs = [
        LogLink(f"rank {log.rank}" if index else f"logs/{log.path.name}", link(log.path, page_folder))
        for index, log in enumerate(logs_of(row))
    ]
    return FailedCase(printable(section.name_of(row)), split_lines(explanation(row.result)), logs)


def find_failures(section: Section, page_folder: Path | None) -> list[Failure]:
    alike = defaultdict(list)
    for row in section.rows:
        if row.result.failed:
            gist = _NUMBER.sub(r"\1#", explanation(row.result))
            alike[row.result.status, row.labels.get(VARIANT), gist].append(_case(section, row, page_folder))
    return [Failure(status, cases) for (status, _, _), cases in alike.items()]


def run_logs(runs: list[Run], page_folder: Path | None) -> list[LogLink]:
    """Those of a job or of its build, where it did not end well."""
    troubled = (run for run in runs if run.info.status != "finished")
    return [
        LogLink(f"{run.id}/{name}", link(path, page_folder))
        for run in troubled
        for name in _OWN_LOGS
        if (path := run.file(name))
    ]
