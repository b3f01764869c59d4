"""CSV, with a row for each result."""

import csv
import io
import re
from dataclasses import asdict, fields

from runner.results.flat import as_text
from runner.results.folder import Run
from runner.results.frame import Cells, to_records
from runner.results.verdicts import Verdict
from runner.units import AxisValue, Scalar

_FORMULA_STARTS = ("=", "+", "-", "@")
_CONTROL = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f]")  # readers cut a cell at a NUL, or refuse the file


def _cell(value: AxisValue | None) -> Scalar | None:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads it."""
    if isinstance(value, bool | tuple):
        return as_text(value)
    if not isinstance(value, str):
        return value
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")) else text


def _render(columns: list[str], rows: list[Cells]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def render_csv(runs: list[Run]) -> str:
    return _render(*to_records(runs))


def render_verdicts(verdicts: list[Verdict]) -> str:
    return _render([field.name for field in fields(Verdict)], [asdict(found) for found in verdicts])
