"""One self-contained page: no script, and nothing fetched.

What failed, for the top of a page.
"""

import re
import shlex
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from runner.report.cluster import pair_maps, suspect_lines
from runner.report.heatmaps import grid_maps
from runner.report.plots import benchmark_charts, ratio_charts, roofline_charts
from runner.report.rows import (
    VARIANT,
    Key,
    Row,
    Section,
    gather_sections,
    link,
    logs_of,
    outcome_counts,
    run_numbers,
    title,
    x_key,
)
from runner.report.tables import build_table, explanation, mean_speedups, split_lines
from runner.report.verdicts import count_verdicts, verdict_columns, verdicts_in
from runner.report.winners import Role, find_roles, find_winners
from runner.results.folder import RUN_FILE, Run
from runner.results.records import flatten
from runner.results.verdicts import FAILING, Verdict, worst_first
from runner.textfiles import printable
from runner.units import abridged, counted, format_time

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


_MAX_METHOD_VALUES = 12
_NAMED_CASES = 50


def _rank_times(benchmark: Section) -> list[dict[str, Any]]:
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


def _method(benchmark: Section) -> dict[str, str]:
    seen: dict[str, dict[str, None]] = defaultdict(dict)
    for row in benchmark.rows:
        for name, value in flatten(row.result.method).items():
            seen[name][value] = None
    return {name: abridged(list(values), _MAX_METHOD_VALUES) for name, values in seen.items()}


def _pictures(section: Section, roles: dict[Key, Role]) -> dict[str, Any]:
    if "pairs" in section.rows[0].result.method:
        maps, more_maps = pair_maps(section), 0
        has_curves = len({row.point.step for row in section.rows}) > 1
    elif section.rows[0].run.winners:  # what is left of a grid is no grid
        maps, more_maps, has_curves = [], 0, True
    else:
        maps, more_maps = grid_maps(section, roles)
        # Curves along a tile size would only repeat the maps.
        mapped = {title for each in maps for title in (each.row_title, each.column_title)}
        xs = {x_key(row.result) for row in section.rows}
        has_curves = bool(more_maps) or not all(x and x.name in mapped and roles[x] is Role.CHOICE for x in xs)
    charts, more_curves = benchmark_charts(section, roles) if has_curves else ([], 0)
    rooflines, more_rooflines = roofline_charts(section, roles)
    more = {"curve": more_curves, "heat map": more_maps, "roofline": more_rooflines}
    left_out = [counted(count, noun) for noun, count in more.items() if count]
    return {"heat_maps": maps, "charts": charts + rooflines, "left_out": left_out}


def _section(section: Section, with_winners: bool) -> dict[str, Any]:
    table, roles = build_table(section, _NAMED_CASES), find_roles(section)
    configured = section.rows[0].run.info.config.get("bench", {}).get(section.name, {})
    return {
        "table": table,
        "description": configured.get("description"),
        "columns": table.keys + table.figures if table.figures else [],
        "failed_rows": {index for index, row in enumerate(section.rows) if row.result.failed},
        "winners": find_winners(section, roles) if with_winners else None,
        "notes": [note for note in table.notes if not note.failed and note.label != "warning"],
        "warnings": [note for note in table.notes if note.label == "warning"],
        "rank_times": _rank_times(section),
        "method": _method(section),
        **_pictures(section, roles),
    }


def _about(run: Run) -> dict[str, str]:
    info = run.info
    facts = {"status": info.status, "command": shlex.join(info.command)}
    facts["started"] = info.started_iso or ""
    details = {"swept": info.swept, "tags": info.config.get("tags", {}), **info.environment}
    return {name: value for name, value in (facts | flatten(details)).items() if value}


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["printable"] = printable
    return environment.get_template(f"{name}.html.jinja")


def _verdicts(verdicts: list[Verdict]) -> dict[str, Any]:
    ordered = worst_first(verdicts)
    return {
        "counts": count_verdicts(verdicts),
        "columns": verdict_columns(ordered),
        "failed_rows": {index for index, found in enumerate(ordered) if found.verdict in FAILING},
        "charts": ratio_charts(ordered),
    }


def render_page(runs: list[Run], verdicts: list[Verdict] | None, folder: Path | None) -> str:
    """A page that will lie in `folder`. Without one, its links to logs are absolute."""
    benchmarks = gather_sections(runs)
    with_winners = verdicts is None and not any(run.winners for run in runs)
    return template("page").render(
        title=title(runs),
        outcome=outcome_counts(runs, benchmarks),
        failures=[failure for benchmark in benchmarks for failure in find_failures(benchmark, folder)],
        run_logs=run_logs(runs, folder),
        verdicts=None if verdicts is None else _verdicts(verdicts),
        suspects=suspect_lines(runs),
        numbers=run_numbers(runs),
        means=mean_speedups(benchmarks),
        sections=[_section(benchmark, with_winners) for benchmark in benchmarks],
        runs=[(run.id, _about(run)) for run in runs],
    )


def _own_folder(runs: list[Run]) -> Path | None:
    """That of a run or a job, or of the sweep that has these jobs. A sweep's only job has its page in both."""
    parents = {run.path.resolve().parent for run in runs}
    is_in_sweep = len(parents) == 1 and all("/" in run.id for run in runs)
    if len(runs) != 1:
        return parents.pop() if is_in_sweep else None
    if is_in_sweep and not any(job.parent.name != runs[0].path.name for job in parents.pop().glob(f"*/{RUN_FILE}")):
        return None
    return runs[0].path.resolve()


def render_html(runs: list[Run]) -> str:
    """The report.html of a run's or a sweep's own folder."""
    return render_page(runs, verdicts_in(runs), _own_folder(runs))
