"""JUnit's XML, which CI systems show as tests: one for each verdict, or else for each case.

JSON for Bencher and for github-action-benchmark, which follow one series of times for each name.

CSV, with a row for each result.
"""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from runner.errors import ConfigError
from runner.report.rows import Row, gather_sections
from runner.report.verdicts import describe, names_of
from runner.results.folder import Run
from runner.results.frame import Cells, to_records
from runner.results.records import as_text
from runner.results.verdicts import FAILING, Verdict, worst_first
from runner.textfiles import printable
from runner.units import AxisValue, Scalar, format_time


def _timed(runs: list[Run]) -> Iterator[tuple[str, Row]]:
    """Of an `ab` only the new side, which is what a dashboard is to follow."""
    shown = [run for run in runs if run.verdicts is None or run.info.swept.get("side") == "B"]
    for section in gather_sections(shown):
        for row in section.rows:
            if "profiled_time_us" in row.metrics:
                raise ConfigError(f"{row.run.id} ran in profile mode, so it holds no measurement to export")
            if "time_us" in row.metrics:
                yield section.name_of(row), row


def render_bencher(runs: list[Run]) -> str:
    """Its measure `latency` is in nanoseconds."""
    document = {}
    for name, row in _timed(runs):
        ends = {"value": "time_us", "lower_value": "time_min_us", "upper_value": "time_p95_us"}
        measures = {
            "latency": {key: 1e3 * row.metrics[metric] for key, metric in ends.items() if metric in row.metrics}
        }
        if (verdict := row.run.verdict_on(row.result)) and verdict.ratio:
            ratio = {"value": verdict.ratio, "lower_value": verdict.low, "upper_value": verdict.high}
            measures["ratio"] = {key: value for key, value in ratio.items() if value}
        document[name] = measures
    return json.dumps(document, indent=1) + "\n"


def render_github(runs: list[Run]) -> str:
    """For `tool: customSmallerIsBetter`."""
    entries = []
    for name, row in _timed(runs):
        time_us = row.metrics["time_us"]
        entry = {"name": name, "unit": "us", "value": time_us}
        if "noise_pct" in row.metrics:
            entry["range"] = f"± {time_us * row.metrics['noise_pct'] / 200:.3g}"
        if verdict := row.run.verdict_on(row.result):
            entry["extra"] = f"{verdict.verdict}: {describe(verdict)}"
        entries.append(entry)
    return json.dumps(entries, indent=1) + "\n"


_OUTCOMES = {"ok": None, "skipped": "skipped", "wrong": "failure", "missed": "failure"}


def _add(suite: Element, name: str, seconds: float, outcome: str | None, word: str, text: str) -> None:
    text = "\n".join(map(printable, text.splitlines()))
    case = SubElement(
        suite, "testcase", classname=f"kernrig.{name.partition('[')[0]}", name=name, time=f"{seconds:.3f}"
    )
    if outcome:
        kind = {} if outcome == "skipped" else {"type": word}
        SubElement(case, outcome, {**kind, "message": f"{word}: {text.partition(chr(10))[0]}"}).text = text
    else:
        SubElement(case, "system-out").text = f"{word}: {text}"


def render_junit(runs: list[Run], verdicts: Sequence[Verdict] | None, fail_on: Sequence[str]) -> str:
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", name="kernrig")
    for found, name in zip(ordered := worst_first(verdicts or ()), names_of(ordered), strict=True):
        is_failure = found.verdict in (*FAILING, *fail_on)
        outcome = "failure" if is_failure else "skipped" if found.verdict == "inconclusive" else None
        _add(suite, name, 0, outcome, found.verdict, describe(found))
    for section in gather_sections(runs) if verdicts is None else ():
        for row in section.rows:
            result, time_us = row.result, row.metrics.get("time_us")
            outcome = "failure" if result.status in fail_on else _OUTCOMES.get(result.status, "error")
            seconds = sum(each.elapsed_s for each in row.point.rounds)
            text = result.reason or (format_time(time_us) if time_us else "")
            _add(suite, printable(section.name_of(row)), seconds, outcome, result.status, text)
    counts = {"tests": ".", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (suites, suite):
        element.attrib |= {name: str(len(suite.findall(f"testcase/{tag}"))) for name, tag in counts.items()}
    indent(suites)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(suites, encoding="unicode")}\n'


_FORMULA_STARTS = ("=", "+", "-", "@")


def _cell(value: AxisValue | None) -> Scalar | None:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads it."""
    if isinstance(value, bool | tuple):
        return as_text(value)
    if not isinstance(value, str):
        return value
    text = printable(value, keep="\t\n\r")  # readers cut a cell at a NUL, or refuse the file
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
