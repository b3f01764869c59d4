"""The HTML report: one self-contained page, with no script and nothing fetched."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2

from runner.report.error_map import draw_error_map, saved_tensors
from runner.report.heatmaps import grid_maps, pair_maps
from runner.report.outcome import by_command, is_whole
from runner.report.overview import failure_lines, list_suspects, mean_speedups, outcome_counts, title
from runner.report.plots import benchmark_charts, ratio_charts, roofline_charts
from runner.report.prediction import prediction_panels
from runner.report.ranking import ranking_panels, without_the_rest
from runner.report.roles import Role, find_roles
from runner.report.rows import VARIANT, Key, Row, Section, gather_sections, logs_of, run_numbers, x_key
from runner.report.sides import differences_of_sides, sides_of, step_columns
from runner.report.tables import Table, build_table, describe_change, explanation, split_lines
from runner.report.verdicts import count_verdicts, verdict_columns, verdicts_in
from runner.report.why import breakdown_panels, why_panel, why_panels
from runner.report.winners import find_winners
from runner.results.folder import Run
from runner.results.ranking import rankings_of
from runner.results.records import Result, WrongValues, flatten
from runner.results.verdicts import Bisection, Verdict, worst_first
from runner.textfiles import printable
from runner.units import abridged, counted, format_time

_NUMBER = re.compile(r"(ranks? \[?[\d, ]+)|-?\d[\d.,]*(?:e[-+]\d+)?")  # a rank's number is kept
_OWN_LOGS = ("logs/job.log", "logs/build.log")
_MAX_METHOD_VALUES = 12
_NAMED_CASES = 50
_BREAKDOWN_ROWS = 30
_MAX_ERROR_MAPS = 16


class _LogLink(NamedTuple):
    text: str
    href: str


class _FailedCase(NamedTuple):
    name: str
    lines: list[str]
    logs: list[_LogLink]
    tensors: _LogLink | None  # a link to them if they were saved, and a remark
    wrong_values: WrongValues | None
    error_map: str = ""


class _Failure(NamedTuple):
    status: str
    cases: list[_FailedCase]  # whose reasons differ only in their figures


class Changes(NamedTuple):
    """What `compare` found besides verdicts. The first two are only for runs that were profiled, and get no verdict."""

    headline: str
    tables: list[Table]
    differences: list[str]
    failures: Sequence[str] = ()  # why the command failed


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


def _link(path: Path, page_folder: Path | None) -> str:
    """The URL of a file. It is relative, so that it survives a move of both, unless the page's place is unknown."""
    return quote(os.fsencode(os.path.relpath(path, page_folder))) if page_folder else path.as_uri()


def _failed_case(section: Section, row: Row, page_folder: Path | None) -> _FailedCase:
    logs = [
        _LogLink(f"rank {log.rank}" if index else f"logs/{log.path.name}", _link(log.path, page_folder))
        for index, log in enumerate(logs_of(row))
    ]
    saved = saved_tensors(row)
    tensors = _LogLink(saved.remark, _link(saved.path, page_folder) if saved.path else "") if saved else None
    lines = split_lines(explanation(row.result))
    return _FailedCase(printable(section.name_of(row)), lines, logs, tensors, row.result.wrong_values)


def _failures(section: Section, page_folder: Path | None) -> list[_Failure]:
    """A benchmark's failed cases for the top of the page, with those that failed alike folded together."""
    alike = defaultdict(list)
    for row in section.rows:
        if row.result.failed:
            without_figures = _NUMBER.sub(r"\1#", explanation(row.result))
            key = (row.result.status, row.labels.get(VARIANT), without_figures)
            alike[key].append(_failed_case(section, row, page_folder))
    return [_Failure(status, cases) for (status, _, _), cases in alike.items()]


def _with_error_maps(failures: list[_Failure]) -> list[_Failure]:
    """Draw the maps of a few cases, beginning with the first of each failure."""
    places = [(index, failure.cases) for failure in failures for index in range(len(failure.cases))]
    left = _MAX_ERROR_MAPS
    for index, cases in sorted(places, key=lambda place: place[0]):
        if left and (wrong := cases[index].wrong_values) and wrong.map:
            cases[index] = cases[index]._replace(error_map=draw_error_map(wrong, wrong.map).svg)
            left -= 1
    return failures


def _run_logs(runs: list[Run], page_folder: Path | None) -> list[_LogLink]:
    """Links to the logs of a job and of its build, for each run that did not end well."""
    links = []
    for run in runs:
        if run.info.status == "finished":
            continue
        for name in _OWN_LOGS:
            if path := run.file(name):
                links.append(_LogLink(f"{run.id}/{name}", _link(path, page_folder)))
    return links


def _assembly(section: Section, page_folder: Path | None) -> list[tuple[str, list[_LogLink]]]:
    """Links to the PTX and the SASS of each case that has them."""
    cases = []
    for row in section.rows:
        paths = filter(None, (row.run.file(name) for name in row.result.files if name.endswith((".ptx", ".sass"))))
        if links := [_LogLink(path.suffix[1:].upper(), _link(path, page_folder)) for path in paths]:
            cases.append((section.name_of(row), links))
    return cases


def _median_round(row: Row) -> Result | None:
    """The round of a case of several ranks whose time is nearest the median."""
    median = row.metrics.get("time_us")
    timed = [result for result in row.point.rounds if "time_us" in result.metrics and len(result.ranks) > 1]
    if median is None or not timed:
        return None
    return min(timed, key=lambda result: abs(result.metrics["time_us"] - median))


def _rank_times(section: Section) -> list[dict[str, Any]]:
    """Every rank's place and time, for each case of several ranks."""
    cases = []
    for row in section.rows:
        result = _median_round(row)
        if result is None:
            continue
        slowest = max(rank.time_us or 0 for rank in result.ranks)
        ranks = [
            (rank.rank, f"{rank.host} {rank.device}", format_time(rank.time_us), rank.time_us == slowest)
            for rank in result.ranks
            if rank.time_us is not None
        ]
        cases.append({"name": section.describe(row) or section.name, "ranks": ranks})
    return cases


def _method(section: Section) -> dict[str, str]:
    """How a benchmark's cases were measured: each key of `method` and each probe, with all its values."""
    seen: dict[str, dict[str, None]] = defaultdict(dict)
    for row in section.rows:
        for name, value in (flatten(row.result.method) | flatten(row.result.checks, "checks.")).items():
            seen[name][value] = None
    return {name: abridged(list(values), _MAX_METHOD_VALUES) for name, values in seen.items()}


def _figures(section: Section, roles: dict[Key, Role]) -> dict[str, Any]:
    """A benchmark's heat maps and charts, and how many of each are left out."""
    if "pairs" in section.rows[0].result.method:
        maps, more_maps = pair_maps(section), 0
        has_curves = len({row.point.step for row in section.rows}) > 1
    elif section.rows[0].run.winners:  # what is left of a grid is no grid
        maps, more_maps, has_curves = [], 0, True
    else:
        maps, more_maps = grid_maps(section, roles)
        # Curves along a tile size would only repeat the maps.
        mapped = {axis for grid in maps for axis in (grid.row_title, grid.column_title)}
        x_keys = {x_key(row.result) for row in section.rows}
        maps_show_all = not more_maps and all(x and x.name in mapped and roles[x] is Role.CHOICE for x in x_keys)
        has_curves = not maps_show_all
    charts, more_curves = benchmark_charts(section, roles) if has_curves else ([], 0)
    rooflines, more_rooflines = roofline_charts(section, roles)
    more = {"curve": more_curves, "heat map": more_maps, "roofline": more_rooflines}
    left_out = [counted(count, noun) for noun, count in more.items() if count]
    return {"heat_maps": maps, "charts": charts + rooflines, "left_out": left_out}


def _section(section: Section, with_winners: bool, page_folder: Path | None) -> dict[str, Any]:
    """What the template needs for one benchmark."""
    table = build_table(section, _NAMED_CASES)
    roles = find_roles(section)
    configured = section.rows[0].run.info.config.get("bench", {}).get(section.name, {})
    return {
        "table": table,
        "description": configured.get("description"),
        "columns": table.keys + table.figures if table.figures else [],
        "failed_rows": {index for index, row in enumerate(section.rows) if row.result.failed},
        "winners": find_winners(section, roles) if with_winners else None,
        "notes": [note for note in table.notes if not note.failed and note.label not in ("warning", "finding")],
        "findings": [note for note in table.notes if note.label == "finding"],
        "warnings": [note for note in table.notes if note.label == "warning"],
        "breakdowns": list(breakdown_panels(section, _BREAKDOWN_ROWS)),
        "rank_times": _rank_times(section),
        "method": _method(section),
        "assembly": _assembly(section, page_folder),
        **_figures(section, roles),
    }


def _run_facts(run: Run) -> dict[str, str]:
    """What the page says of a run under Environment."""
    info = run.info
    facts = {"status": info.status, "command": shlex.join(info.command), "started": info.started_iso or ""}
    details = {"swept": info.swept, "tags": info.config.get("tags", {}), **info.environment}
    return {name: value for name, value in (facts | flatten(details)).items() if value}


def _verdicts(verdicts: list[Verdict]) -> dict[str, Any]:
    ordered = worst_first(verdicts)
    return {
        "counts": count_verdicts(verdicts),
        "columns": verdict_columns(ordered),
        "failed_rows": {index for index, verdict in enumerate(ordered) if verdict.fails},
        "why": why_panels(verdicts),
        "charts": ratio_charts(ordered),
    }


def _bisection(bisection: Bisection) -> dict[str, Any]:
    return {
        "answer": bisection,
        "change": describe_change(bisection.ratio) if bisection.ratio else "",
        "why": bisection.verdict and why_panel(bisection.verdict),
    }


def render_page(
    runs: list[Run], verdicts: list[Verdict] | None, folder: Path | None, changes: Changes | None = None
) -> str:
    """Render a page that will lie in `folder`. Without one, its links to logs are absolute."""
    sections = gather_sections(runs)
    is_paired = any(run.sweep and run.sweep.paired for run in runs)
    is_comparison = verdicts is not None or changes is not None or is_paired
    with_winners = not is_comparison and not any(run.winners for run in runs)
    rankings = [] if is_paired else rankings_of(runs)
    ranked = {ranking.bench for ranking in rankings}
    shown = [] if changes and verdicts is None else without_the_rest(sections, rankings)
    bisection = runs[0].bisection if len(by_command(runs)) == 1 and not changes else None
    return template("page").render(
        title=title(runs),
        why_failed=changes.failures if changes else failure_lines(runs),
        outcome=outcome_counts(sections),
        failures=_with_error_maps([failure for section in sections for failure in _failures(section, folder)]),
        run_logs=_run_logs(runs, folder),
        verdicts=None if verdicts is None else _verdicts(verdicts),
        bisection=bisection and _bisection(bisection),
        steps=step_columns(runs),
        is_compare=changes is not None,
        changes=changes if verdicts is None else None,
        sides=sides_of(runs, is_compare=changes is not None),
        differences=changes.differences if changes else differences_of_sides(runs),
        suspects=list_suspects(runs),
        numbers={} if changes else run_numbers(runs),
        means=[] if is_comparison else mean_speedups(sections),
        rankings=[] if is_comparison else list(ranking_panels(runs, rankings)),
        predictions=[] if is_comparison else list(prediction_panels(runs)),
        sections=[_section(section, with_winners and section.name not in ranked, folder) for section in shown],
        runs=[(run.id, _run_facts(run)) for run in runs],
    )


def _own_folder(runs: list[Run]) -> Path | None:
    """The folder whose report.html shows these runs: that of a run or a job, or of the sweep that has these jobs.

    It is None for a sweep's only job, which has the same page in both folders.
    """
    if len(by_command(runs)) != 1:
        return None
    folder = runs[0].path.resolve()
    if len(runs) > 1:
        return folder.parent
    return None if runs[0].is_job and is_whole(runs) else folder


def render_html(runs: list[Run]) -> str:
    """Render the report.html of a run's or a sweep's own folder."""
    return render_page(runs, verdicts_in(runs), _own_folder(runs))
