"""CSV, with a row for each result."""

import csv
import io

from runner.results.folder import Run
from runner.results.frame import to_records
from runner.units import Scalar

_FORMULA_STARTS = ("=", "+", "-", "@")


def _cell(value: Scalar | None) -> Scalar | None:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def render_csv(runs: list[Run]) -> str:
    columns, rows = to_records(runs)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()
