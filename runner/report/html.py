"""One self-contained page: no script, and nothing fetched."""

import shlex
from collections import defaultdict
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from runner.redaction import redact
from runner.report.plots import benchmark_charts
from runner.report.rows import Benchmark, gather_benchmarks, run_numbers
from runner.report.summary import outcome_counts, title
from runner.report.tables import build_table, printable
from runner.results.flat import flatten
from runner.results.folder import Run
from runner.units import format_time

_MAX_CURVES = 64
_MAX_METHOD_VALUES = 12
_NAMED_CASES = 50


def _rank_times(benchmark: Benchmark) -> list[dict[str, Any]]:
    """For each case of several ranks: every rank's place and time, in the round that is nearest the median."""
    cases = []
    for row in benchmark.rows:
        median = row.metrics.get("time_us")
        timed = [one for one in row.point.rounds if "time_us" in one.metrics and len(one.ranks) > 1]
        if median is None or not timed:
            continue
        result = timed[min((abs(one.metrics["time_us"] - median), index) for index, one in enumerate(timed))[1]]
        slowest = max(rank.time_us or 0 for rank in result.ranks)
        ranks = [
            (rank.rank, f"{rank.host} {rank.device}", format_time(rank.time_us), rank.time_us == slowest)
            for rank in result.ranks
            if rank.time_us is not None
        ]
        cases.append({"name": benchmark.describe(row) or benchmark.name, "ranks": ranks})
    return cases


def _method(benchmark: Benchmark) -> dict[str, str]:
    seen: dict[str, dict[str, None]] = defaultdict(dict)
    for row in benchmark.rows:
        for name, value in flatten(row.result.method).items():
            seen[name][value] = None
    return {
        name: ", ".join(list(values)[:_MAX_METHOD_VALUES]) + ", ..." * (len(values) > _MAX_METHOD_VALUES)
        for name, values in seen.items()
    }


def _section(benchmark: Benchmark) -> dict[str, Any]:
    table = build_table(benchmark, _NAMED_CASES)
    columns = table.keys + table.figures if table.figures else []
    charts, left_out = benchmark_charts(benchmark, _MAX_CURVES)
    configured = benchmark.rows[0].run.info.config.get("bench", {}).get(benchmark.name, {})
    return {
        "table": table,
        "description": configured.get("description"),
        "columns": columns,
        "rows": list(zip(*(column.cells for column in columns), strict=True)),
        "charts": charts,
        "left_out": left_out,
        "rank_times": _rank_times(benchmark),
        "method": _method(benchmark),
    }


def _about(run: Run) -> dict[str, str]:
    info = run.info
    facts = {"status": info.status, "command": shlex.join(info.command)}
    if 0 < info.started < 2**33:
        facts["started"] = datetime.fromtimestamp(info.started, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    details = {"swept": info.swept, "tags": info.config.get("tags", {}), **info.environment}
    return {name: value for name, value in (facts | flatten(redact(details))).items() if value}


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["printable"] = printable
    return environment.get_template("page.html.jinja")


def render_html(runs: list[Run]) -> str:
    benchmarks = gather_benchmarks(runs)
    numbers = run_numbers(runs)
    return _template().render(
        title=title(runs),
        outcome=outcome_counts(runs, benchmarks),
        numbers=numbers,
        sections=[_section(benchmark) for benchmark in benchmarks],
        runs=[(run.id, _about(run)) for run in runs],
    )
