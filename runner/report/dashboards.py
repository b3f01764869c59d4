"""JSON for Bencher and for github-action-benchmark, which follow one series of times for each name."""

import json
from collections.abc import Iterator

from runner.errors import ConfigError
from runner.report.rows import Row, gather_sections
from runner.report.verdicts import describe
from runner.results.folder import Run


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
