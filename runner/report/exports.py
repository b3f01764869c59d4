"""Exports for other tools: CSV, JUnit's XML, and the JSON of Bencher and of github-action-benchmark."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from runner.errors import ConfigError
from runner.report.overview import failure_lines
from runner.report.prediction import gain_lines
from runner.report.ranking import answer, describe_fast_p, places_of
from runner.report.rows import VARIANT, Row, gather_sections, subject_in
from runner.report.verdicts import describe, names_of, verdicts_in
from runner.results.credit import BEARING_ON_FIGURES, warnings_with
from runner.results.folder import Run
from runner.results.frame import Cells, to_records
from runner.results.prediction import predictions_of
from runner.results.ranking import rankings_of
from runner.results.records import as_text
from runner.results.verdicts import FAILING, OF_PROFILES, Verdict, place_of, worst_first
from runner.textfiles import printable
from runner.units import AxisValue, Scalar, format_time

_BENCHER_LATENCY = {"value": "time_us", "lower_value": "time_min_us", "upper_value": "time_p95_us"}
_JUNIT_OUTCOMES = {"ok": None, "skipped": "skipped", "wrong": "failure", "missed": "failure"}
_FORMULA_STARTS = ("=", "+", "-", "@")


def _timed_rows(runs: list[Run]) -> Iterator[tuple[str, Row]]:
    """Yield each row that has a time, with its name. Of an `ab` only side B, which a dashboard is to follow."""
    shown = [run for run in runs if run.verdicts is None or run.info.swept.get("side") == "B"]
    for section in gather_sections(shown):
        for row in section.rows:
            if "profiled_time_us" in row.metrics:
                raise ConfigError(f"{row.run.id} ran in profile mode, so it holds no measurement to export")
            if "time_us" in row.metrics:
                yield section.name_of(row), row


def _warning_lines(row: Row) -> list[str]:
    """A line for each warning that bears on a row's time."""
    return [f"warning: {text}" for text in warnings_with(row.point.rounds, BEARING_ON_FIGURES).values()]


def _variant_of(row: Row) -> tuple[str, str, str | None]:
    return row.run.id, row.result.bench, row.labels.get(VARIANT)


def render_bencher(runs: list[Run]) -> str:
    """Version 0 of Bencher's format, for `--adapter json_v0`. Its measure `latency` is in nanoseconds."""
    document = {}
    places = places_of(rankings_of(runs))
    for name, row in _timed_rows(runs):
        latency = {key: 1e3 * row.metrics[metric] for key, metric in _BENCHER_LATENCY.items() if metric in row.metrics}
        measures = {"latency": latency}
        if (verdict := row.run.verdict_on(row.result)) and verdict.ratio:
            ratio = {"value": verdict.ratio, "lower_value": verdict.low, "upper_value": verdict.high}
            measures["ratio"] = {key: value for key, value in ratio.items() if value}
        if (place := places.get(_variant_of(row))) and place[0].rank:
            measures["rank"] = {"value": place[0].rank}
        document[name] = measures
    return json.dumps(document, indent=1) + "\n"


def render_github(runs: list[Run]) -> str:
    """JSON for github-action-benchmark, with `tool: customSmallerIsBetter`."""
    entries = []
    places = places_of(rankings_of(runs))
    predicted = {(one.run.id, one.whole, *one.place): list(gain_lines(one)) for one in predictions_of(runs)}
    for name, row in _timed_rows(runs):
        time_us = row.metrics["time_us"]
        entry = {"name": name, "unit": "us", "value": time_us}
        if "noise_pct" in row.metrics:
            entry["range"] = f"± {time_us * row.metrics['noise_pct'] / 200:.3g}"
        gains = predicted.get((row.run.id, row.result.bench, row.result.host, row.result.device), ())
        if verdict := row.run.verdict_on(row.result):
            entry["extra"] = f"{verdict.verdict}: {describe(verdict)}"
        elif lines := [*places.get(_variant_of(row), ())[1:], *gains, *_warning_lines(row)]:
            entry["extra"] = "\n".join(lines)
        entries.append(entry)
    return json.dumps(entries, indent=1) + "\n"


def _add_test_case(suite: Element, name: str, seconds: float, outcome: str | None, status: str, text: str) -> None:
    """Add a test to the suite. `outcome` is JUnit's tag, or None for a pass, and `status` is kernrig's own word."""
    text = "\n".join(map(printable, text.splitlines()))
    bench = name.partition("[")[0]
    case = SubElement(suite, "testcase", classname=f"kernrig.{bench}", name=name, time=f"{seconds:.3f}")
    if outcome:
        attributes = {} if outcome == "skipped" else {"type": status}
        first_line = text.partition("\n")[0]
        SubElement(case, outcome, attributes, message=f"{status}: {first_line}").text = text
    else:
        SubElement(case, "system-out").text = f"{status}: {text}"


def _add_verdicts(suite: Element, runs: list[Run], verdicts: Sequence[Verdict], fail_on: Sequence[str]) -> None:
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for result in (result for run in runs for result in run.results):
        for place in place_of(result):
            seconds[place] += result.elapsed_s
    ordered = worst_first(verdicts)
    for verdict, name in zip(ordered, names_of(ordered), strict=True):
        outcome, status = None, str(verdict.verdict)
        if verdict.verdict in (*FAILING, *fail_on):
            outcome = "failure"
        elif verdict.memory_failure:
            outcome, status = "failure", "memory"
        elif verdict.verdict == "inconclusive":
            outcome = "skipped"
        _add_test_case(suite, name, seconds[verdict.case, verdict.device], outcome, status, describe(verdict))


def _add_cases(suite: Element, runs: list[Run], fail_on: Sequence[str]) -> None:
    for section in gather_sections(runs):
        for row in section.rows:
            status, time_us = row.result.status, row.metrics.get("time_us")
            outcome = "failure" if status in fail_on else _JUNIT_OUTCOMES.get(status, "error")
            seconds = sum(result.elapsed_s for result in row.point.rounds)
            text = row.result.reason or ("\n".join([format_time(time_us), *_warning_lines(row)]) if time_us else "")
            _add_test_case(suite, printable(section.name_of(row)), seconds, outcome, status, text)


def render_junit(runs: list[Run], verdicts: Sequence[Verdict] | None, fail_on: Sequence[str]) -> str:
    """JUnit's XML, which CI systems show as tests: one for each verdict, or else one for each case."""
    suite = Element("testsuite", name="kernrig")
    if verdicts is None:
        _add_cases(suite, runs, fail_on)
        for ranking in rankings_of(runs):
            lines = [f"{name}: {line}" for (_, _, name), (_, line) in places_of([ranking]).items()]
            text = "\n".join([answer(ranking), describe_fast_p(ranking.fast_p), *lines])
            _add_test_case(
                suite, printable(f"{subject_in(runs, ranking.run, ranking.bench)}[ranking]"), 0, None, "ranking", text
            )
    else:
        _add_verdicts(suite, runs, verdicts, fail_on)
    has_failure = any(suite.findall(f"testcase/{tag}") for tag in ("failure", "error"))
    if verdicts == verdicts_in(runs) and not has_failure and (lines := failure_lines(runs)):  # as for a suspect
        _add_test_case(suite, "run", 0, "failure", "outcome", "\n".join(lines))
    return _junit(suite)


def render_skipped(texts: Iterable[tuple[str, str]]) -> str:
    """JUnit's XML for comparisons that have no verdict, each a name and a text. They neither pass nor fail."""
    suite = Element("testsuite", name="kernrig")
    for name, text in texts:
        _add_test_case(suite, name, 0, "skipped", "no verdict", text)
    return _junit(suite)


def _junit(suite: Element) -> str:
    suites = Element("testsuites")
    suites.append(suite)
    counts = {"tests": ".", "failures": "failure", "errors": "error", "skipped": "skipped"}
    seconds = sum(float(case.attrib["time"]) for case in suite)
    for element in (suites, suite):
        element.set("time", f"{seconds:.3f}")
        element.attrib |= {name: str(len(suite.findall(f"testcase/{tag}"))) for name, tag in counts.items()}
    indent(suites)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(suites, encoding="unicode")}\n'


def _csv_cell(value: AxisValue | None) -> Scalar | None:
    """Make a value safe for a spreadsheet, which runs text that starts like a formula unless ' leads it."""
    if isinstance(value, bool | tuple):
        return as_text(value)
    if not isinstance(value, str):
        return value
    text = printable(value, keep="\t\n\r")  # readers cut a cell at a NUL, or refuse the file
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")) else text


def as_csv(columns: list[str], rows: list[Cells]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def render_csv(runs: list[Run]) -> str:
    """CSV with a row for each result."""
    return as_csv(*to_records(runs))


def render_verdicts_csv(verdicts: list[Verdict]) -> str:
    """CSV with a row for each verdict."""
    names = [field.name for field in fields(Verdict) if field.name not in OF_PROFILES]
    return as_csv(names, [asdict(verdict) for verdict in verdicts])
