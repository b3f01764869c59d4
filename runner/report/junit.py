"""JUnit's XML, which CI systems show as tests: one for each verdict, or else for each case."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from runner.report.rows import gather_sections
from runner.report.tables import printable
from runner.report.verdicts import describe, names_of
from runner.results.folder import Run
from runner.results.verdicts import FAILING, Verdict, worst_first
from runner.units import format_time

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
