"""One self-contained page: no script, and nothing fetched."""

import shlex
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from runner.report.cluster import pair_maps, suspect_lines
from runner.report.failures import find_failures, run_logs
from runner.report.grids import grid_maps
from runner.report.heading import outcome_counts, title
from runner.report.means import mean_speedups
from runner.report.plots import benchmark_charts, ratio_charts
from runner.report.rivals import Role, find_roles
from runner.report.roofline import roofline_charts
from runner.report.rows import Key, Section, gather_sections, run_numbers, x_key
from runner.report.tables import build_table, printable
from runner.report.verdicts import count_verdicts, verdict_columns, verdicts_in
from runner.report.winners import find_winners
from runner.results.flat import flatten
from runner.results.folder import RUN_FILE, Run
from runner.results.verdicts import FAILING, Verdict, worst_first
from runner.units import abridged, counted, format_time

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
