"""What a report says of a cluster: its suspects, and its pairs as a heat map."""

from runner.report.heatmaps import Cell, HeatMap, shade
from runner.report.rows import DEVICE, HOST, Section
from runner.results.folder import Run
from runner.results.series import gather_points
from runner.results.suspects import LEAST_SAMPLES, WITNESSES, PairTable, has_enough_samples, pair_tables
from runner.textfiles import printable
from runner.units import format_figure, format_time

_MAX_MAPS = 8


def _seeks_suspects(run: Run) -> bool:
    config = run.info.config
    return "suspect" in config.get("fail_on", ()) or any("pairs" in each for each in config.get("bench", {}).values())


def suspect_lines(runs: list[Run]) -> list[str]:
    """A heading, and a line for each. Nothing for a run that had no reason to look for any."""
    lines = [
        printable(f"{each.host}{f' {each.device}' if each.device else ''}: {each.reason}")
        for run in runs
        for each in run.info.suspects
    ]
    if lines:
        return ["Suspects:", *dict.fromkeys(lines)]
    searched = [run for run in runs if _seeks_suspects(run) and run.info.status in ("finished", "failed")]
    if not searched:
        return []
    if any(result.failed for run in searched for result in run.results):
        return ["No suspects, but some cases failed, and no one host or device explains that."]
    if not all(has_enough_samples(point) for run in searched for point in gather_points(run.results)):
        return [
            f"No suspects, but a time from fewer than {LEAST_SAMPLES} samples is no evidence. Raise measure.samples."
        ]
    if any(len(table.partners) <= WITNESSES for run in searched for table in pair_tables(run.results)):
        return ["No suspects, but a single pair has nothing to be compared with. Give it a limit with `require`."]
    return ["No suspects."]


def _heat_map(table: PairTable, title: str) -> HeatMap:
    names = list(table.partners)
    passed = {pair for pair, point in table.points.items() if not point.result.failed}
    rates = {(a, b): rate for a in names for b in table.partners[a] if (rate := table.rate(a, b))}
    best_rate = max((rate for (a, b), rate in rates.items() if (a, b) in passed or (b, a) in passed), default=0.0)
    best_us = min((table.points[pair].metrics["time_us"] for pair in passed), default=0.0)

    def cell(source: str, target: str) -> Cell:
        if (point := table.partners[source].get(target)) is None:
            return Cell()
        rate, time_us = rates.get((source, target)), point.metrics.get("time_us")
        text = format_figure(rate) if rate else format_time(time_us) if time_us else ""
        if point.result.failed:
            status = point.result.status
            return Cell(status, f"{source} to {target}: {text} {status}".replace("  ", " "), kind="failed")
        share = rate / best_rate if rate else best_us / time_us if time_us else 1.0
        return Cell(text, f"{source} to {target}: {text}", shade(share))

    legend = "GB/s from the row to the column" if rates else "The time of each pair"
    rows = [[cell(source, target) for target in names] for source in names]
    return HeatMap(title, f"{legend}. Darker is slower.", names, names, rows)


def pair_maps(section: Section) -> list[HeatMap]:
    """The last are those of the largest sizes."""
    firsts = {row.run.id: row for row in section.rows if "pairs" in row.result.method}.values()
    of_run = [key for key in section.varied if not key.is_axis and key not in (HOST, DEVICE)]
    tables = [
        (table, f"{table.name} {row.describe(of_run)}".strip())
        for row in firsts
        for table in pair_tables(each for each in row.run.results if each.bench == section.name)
    ]
    return [_heat_map(table, title) for table, title in tables[-_MAX_MAPS:]]
