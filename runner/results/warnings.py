"""A warning on one case. The codes, with their texts and consequences, are in runner/warning_codes.py."""

from runner.results.records import Record, Result
from runner.warning_codes import WARNINGS

_ABOUT = ("name", "rank", "ranks")


class CaseWarning(Record):
    """A warning on one case. Code decides by `code`, and `text` is for people."""

    code: str  # with a colon and what it is about, if it names something: late_rank:3
    text: str


def warning(code: str, **values: object) -> CaseWarning:
    """Make the warning of this code, with `values` filled into its text."""
    about = [str(values[key]) for key in _ABOUT if key in values]
    return CaseWarning(code=":".join([code, *about]), text=WARNINGS[code].format(**values))


def warnings_of(result: Result) -> list[CaseWarning]:
    """The warnings of a result that has just been measured, and so has a code for each."""
    return [CaseWarning(code=code, text=text) for code, text in zip(result.warning_codes, result.warnings, strict=True)]


def size_warnings(asked_bytes: int, measured_bytes: int) -> list[CaseWarning]:
    """Warn of a collective's size that was rounded, or that is not aligned."""
    warnings = []
    if measured_bytes < 0.99 * asked_bytes:  # rounding by less shows only in the table
        warnings.append(warning("rounded_size", size=measured_bytes))
    if measured_bytes > 1024 and measured_bytes % 16:  # alignment matters little to a small one
        warnings.append(warning("unaligned_size", size=measured_bytes))
    return warnings
