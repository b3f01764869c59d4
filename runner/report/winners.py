"""The fastest among cases that do the same work."""

import statistics
from collections import Counter
from typing import NamedTuple

from runner.metrics import format_speedup
from runner.report.best import can_win, is_within_noise
from runner.report.rivals import Role, group_by, variants_differ_in
from runner.report.rows import JOB, VARIANT, Key, Row, Section
from runner.report.tables import Column, printable
from runner.results.pairs import has_enough_samples
from runner.units import counted, format_time

_NAMED = 3


class Race(NamedTuple):
    problem: str
    ranked: list[tuple[str, Row]]  # those that passed, each with its name, the fastest first
    failed: int

    @property
    def ties(self) -> list[str]:
        return [name for name, row in self.ranked[1:] if is_within_noise(row, self.ranked[0][1])]

    @property
    def doubt(self) -> str:
        """Why the fastest is not called the winner. Empty where it is."""
        if len(self.ranked) < 2:
            return "only one passed"
        if any(row.result.method.get("interpreter") for _, row in self.ranked):
            return "no winner under Triton's interpreter"
        if self.ties:
            return "too close to call"
        return "" if all(has_enough_samples(row.point) for _, row in self.ranked[:2]) else "too few samples to call"


class Standings(NamedTuple):
    summary: str
    columns: list[Column]
    is_from_one_round: bool  # whose noise does not show that the machine changed speed between two cases


def typical(repeats: list[Row]) -> Row:
    """Of a case that several jobs measured: a failure, or else the median. The best would flatter it."""
    if len(repeats) == 1 or not all(map(can_win, repeats)):
        return min(repeats, key=lambda row: (not row.result.failed, can_win(row)))
    middle = statistics.median_high(row.metrics["time_us"] for row in repeats)
    return next(row for row in repeats if row.metrics["time_us"] == middle)


def _name(row: Row, choices: list[Key]) -> str:
    others = row.describe([key for key in choices if key != VARIANT])
    return " ".join(filter(None, [row.labels.get(VARIANT) if VARIANT in choices else None, others]))


def _by_variant(race: Race) -> Race:
    """Where the fastest ties only with other cases of its variant, the race is between the best of each variant."""
    bests: dict[str, Row] = {}
    for _, row in race.ranked:
        bests.setdefault(row.labels.get(VARIANT, ""), row)
    merged = race._replace(ranked=list(bests.items()))
    return merged if race.ties and len(bests) > 1 and not merged.ties else race


def _races(section: Section, roles: dict[Key, Role]) -> list[Race]:
    choices = [key for key, role in roles.items() if role is Role.CHOICE]
    if not choices:
        return []
    races = []
    for problem, rows in group_by(section.rows, [key for key in roles if key not in (*choices, JOB)]).items():
        entrants = [typical(repeats) for repeats in group_by(rows, choices).values()]
        passed = sorted(filter(can_win, entrants), key=lambda row: row.metrics["time_us"])
        failed = sum(row.result.failed for row in entrants)
        if passed and len(passed) + failed > 1:
            races.append(_by_variant(Race(problem, [(_name(row, choices), row) for row in passed], failed)))
    return races


def _remarks(race: Race, failing: set[str]) -> str:
    name, best = race.ranked[0]
    remarks = [] if len(race.ranked) > 1 else [f"only {name} passed"]
    if ties := race.ties:
        remarks.append(f"within noise of {' and '.join(ties) if len(ties) < _NAMED else counted(len(ties), 'rival')}")
    if not has_enough_samples(best.point):
        remarks.append("few samples")
    if not best.result.checked:
        remarks.append("not checked")
    if name in failing:
        remarks.append("fails in another case")
    if warnings := {text.partition(":")[0] for one in best.point.rounds for text in one.warning_codes}:
        remarks.append(f"warns of {', '.join(sorted(warnings))}")
    if race.failed:
        remarks.append(f"{counted(race.failed, 'rival')} failed")
    return "; ".join(remarks)


def _summary(races: list[Race], failing: set[str]) -> str:
    def told(name: str, rows: list[Row]) -> str:
        if name in failing:
            return f"{name} (which also fails)"
        return name if all(row.result.checked for row in rows) else f"{name} (not checked)"

    def share(count: int, is_first: bool) -> str:
        return f"{count:,} of {len(races):,} comparisons" if is_first else f"{count:,}"

    clear = [each.ranked[0] for each in races if not each.doubt]
    wins = Counter(name for name, _ in clear)
    several = len(races) > 1
    parts: list[str] = []
    for name, count in wins.most_common(_NAMED):
        winner = told(name, [row for other, row in clear if other == name])
        text = winner if parts else f"{winner} is fastest"
        parts.append(f"{text} in {share(count, is_first=not parts)}" if several else text)
    if rest := len(clear) - sum(count for _, count in wins.most_common(_NAMED)):
        parts.append(f"others in {rest:,}")
    sentences = [", ".join(parts)] if parts else []
    for doubt, count in Counter(each.doubt for each in races if each.doubt).most_common():
        sentences.append(f"{doubt} in {share(count, is_first=not sentences)}" if several else doubt)
    return "; ".join(sentences) + "."


def find_winners(section: Section, roles: dict[Key, Role]) -> Standings | None:
    if not (races := _races(section, roles)):
        return None
    choices = [key for key, role in roles.items() if role is Role.CHOICE]
    failures = [row for row in section.rows if row.result.failed]
    failing = {name for row in failures for name in (_name(row, choices), row.labels.get(VARIANT, ""))}
    fastest = [each.ranked[0] if len(each.ranked) > 1 else None for each in races]

    def lead(race: Race) -> str:
        times = [row.metrics["time_us"] for _, row in race.ranked[:2]]
        return f"{format_speedup(times[1] / times[0])} over {race.ranked[1][0]}" if len(times) > 1 else ""

    columns = [
        Column("for", [printable(each.problem) for each in races], numeric=False),
        Column("fastest", [printable(each[0]) if each else "" for each in fastest], numeric=False),
        Column("time", [format_time(each[1].metrics["time_us"]) if each else "" for each in fastest]),
        Column("lead", [printable(lead(each)) for each in races], numeric=False),
        Column("remarks", [printable(_remarks(each, failing)) for each in races], numeric=False),
    ]
    summary = _summary(races, failing)
    if differences := variants_differ_in(section):
        summary += f" The variants differ in their {' and '.join(differences)}."
    is_from_one_round = any(len(each.ranked[0][1].point.rounds) == 1 for each in races if not each.doubt)
    return Standings(printable(summary), [column for column in columns if any(column.cells)], is_from_one_round)
