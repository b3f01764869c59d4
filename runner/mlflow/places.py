"""An order that puts every winner first, for a view with more series than MLflow's page loads at once."""

from collections import defaultdict

from runner.mlflow.figures import Figures
from runner.report.roles import Role, find_roles
from runner.report.rows import JOB, Row, gather_sections, group_by, x_key
from runner.report.winners import can_win
from runner.results.folder import Run

_WITHOUT_RANK = 10  # failures stay in view, behind the few best


def _ranks(groups: list[list[Row]]) -> dict[int, int]:
    """Each row's rank by time in its group, by the row's id."""
    ordered = (sorted(filter(can_win, rows), key=lambda row: row.metrics["time_us"]) for rows in groups)
    return {id(row): rank for rows in ordered for rank, row in enumerate(rows)}


def places_of(jobs: list[Run], all_figures: list[Figures]) -> list[str]:
    """Text for each series of a folder that sorts it by its best rank: among its rivals, and then among all at one x.

    A baseline counts as a winner, since the speed-ups are over it.
    """
    places: dict[tuple[object, ...], tuple[int, int]] = {}
    for section in gather_sections(jobs):
        roles = find_roles(section)
        problem = [key for key in section.varied if roles[key] is not Role.CHOICE and key != JOB]
        by_x = defaultdict(list)
        for row in section.rows:
            by_x[x_key(row.result), row.point.step].append(row)
        among_rivals, among_all = _ranks(list(group_by(section.rows, problem).values())), _ranks(list(by_x.values()))
        for row in filter(can_win, section.rows):
            is_baseline = row.result.baseline_case == row.result.case
            places[row.run.id, *row.result.case_key] = (0 if is_baseline else among_rivals[id(row)], among_all[id(row)])

    def place(figures: Figures) -> str:
        keys = [(part.run.id, *point.result.case_key) for part in figures.parts for point in part.series.points]
        best = min((places[key] for key in keys if key in places), default=(_WITHOUT_RANK, 0))
        return "{:06} {:06}".format(*best)

    return list(map(place, all_figures))
