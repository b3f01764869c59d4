"""The fastest among cases that do the same work: for `--best`, and for the winners at the top of a page."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from runner.errors import ConfigError, suggest
from runner.metrics import format_speedup
from runner.report.roles import Role, seed_names, variants_differ_in
from runner.report.rows import JOB, VARIANT, Key, Row, Section, gather_sections, group_by
from runner.report.tables import Column, filled
from runner.results.credit import (
    WITHOUT_CREDIT,
    clocks_of,
    codes_with,
    has_credit,
    in_words,
    warns_of,
    why_clocks_differ,
)
from runner.results.folder import Run, Winners
from runner.results.records import Result
from runner.results.series import FAR_APART, speedup_over, widest_tie
from runner.results.suspects import has_enough_samples
from runner.textfiles import printable
from runner.units import counted, format_time
from runner.warning_codes import base_code

_NAMED = 3


class _NoWinner(Enum):
    """Why the fastest case is not called the winner."""

    ALONE = "only one passed"
    UNRIVALLED = "only one has a time that can win"
    NO_CREDIT = "no time can win"
    CLOCKS = "no winner between different clocks"
    TIED = "too close to call"
    NOISY = "too noisy to call"
    FEW_SAMPLES = "too few samples to call"


class _Entry(NamedTuple):
    name: str
    row: Row


class _Ranking(NamedTuple):
    """The cases that solve one problem."""

    problem: str
    ranked: list[_Entry]  # those that can win, the fastest first
    failed: int
    without_credit: list[_Entry]  # those that passed, with a time that earns nothing

    @property
    def fastest(self) -> _Entry:
        return self.ranked[0]

    @property
    def ties(self) -> list[_Entry]:
        """The others that are within the noise of the fastest."""
        return [entry for entry in self.ranked[1:] if is_within_noise(entry.row, self.fastest.row)]

    def lead_over(self, entry: _Entry) -> float:
        return entry.row.metrics["time_us"] / self.fastest.row.metrics["time_us"]

    @property
    def why_clocks_differ(self) -> str | None:
        return why_clocks_differ(_rounds(row for _, row in self.ranked))

    @property
    def has_order(self) -> bool:
        """Whether there are several times that can be held against each other."""
        return len(self.ranked) > 1 and not self.why_clocks_differ

    @property
    def why_no_winner(self) -> _NoWinner | None:
        if not self.ranked:
            return _NoWinner.NO_CREDIT
        if len(self.ranked) < 2:
            return _NoWinner.UNRIVALLED if self.without_credit else _NoWinner.ALONE
        if self.why_clocks_differ:
            return _NoWinner.CLOCKS
        if ties := self.ties:
            return _NoWinner.NOISY if self.lead_over(ties[0]) > FAR_APART else _NoWinner.TIED
        if not all(has_enough_samples(row.point) for _, row in self.ranked[:2]):
            return _NoWinner.FEW_SAMPLES
        return None


class WinnersTable(NamedTuple):
    """The winners of a benchmark, with a row for each problem."""

    summary: str
    columns: list[Column]
    is_from_one_round: bool  # whose noise does not show that the machine changed speed between two cases


def _rounds(rows: Iterable[Row]) -> list[Result]:
    return [result for row in rows for result in row.point.rounds]


def has_passed(row: Row) -> bool:
    """Whether a case passed and has a time.

    A time alone is not enough: a case that missed a requirement, or failed in any round, may have one.
    """
    return row.result.status == "ok" and row.metrics.get("time_us", 0) > 0


def can_win(row: Row) -> bool:
    return has_passed(row) and has_credit(row.point.rounds)


def is_within_noise(row: Row, best: Row, metric: str = "time_us") -> bool:
    """Whether a row cannot be told from the best. `metric` is the time, or a rate that follows from it."""
    low, high = sorted((row.metrics[metric], best.metrics[metric]))
    return high <= low * widest_tie(best.point.noise, row.point.noise)


def typical_row(repeats: list[Row]) -> Row:
    """The row that stands for a case that several jobs measured: one that cannot win, or else the median.

    The best would flatter it.
    """
    if len(repeats) == 1 or not all(map(can_win, repeats)):
        return min(repeats, key=lambda row: (not row.result.failed, can_win(row)))
    middle = statistics.median_high(row.metrics["time_us"] for row in repeats)
    return next(row for row in repeats if row.metrics["time_us"] == middle)


def _labels_beside(row: Row, names: Collection[str]) -> frozenset[tuple[Key, str]]:
    """A row's labels, without those of these names and without its job, which what a sweep sweeps tells apart."""
    return frozenset((key, label) for key, label in row.labels.items() if key.name not in (*names, JOB.name))


def _pick_best(rows: list[Row], over: Sequence[str]) -> list[tuple[Row, list[str]]]:
    """The winner on each clock, with the names of those that cannot be told from it.

    Where no time can win, all that passed stay. Where none passed, a failure stands for all.
    """
    by_clock = defaultdict(list)
    for row in sorted(filter(can_win, rows), key=lambda row: row.metrics["time_us"]):
        by_clock[clocks_of(row.point.rounds)].append(row)
    picked = []
    for best, *others in by_clock.values():
        tied = [row for row in others if is_within_noise(row, best)]
        picked.append((best, [row.describe([key for key in row.labels if key.name in over]) for row in tied]))
    failure = min(rows, key=lambda row: (not row.result.failed, row.metrics.get("time_us", math.inf)))
    return picked or [(row, []) for row in list(filter(has_passed, rows)) or [failure]]


def _over_best_baseline(best: Row, baselines: list[Row], over: Sequence[str]) -> list[Result]:
    """A winner's rounds, with their speed-up over the best case of the first variant in place of its own twin."""
    labels = frozenset(best.labels.items())
    rivals = [row for row in baselines if _labels_beside(row, [*over, VARIANT.name]) <= labels]
    ratios = [ratio for row in rivals if (ratio := speedup_over(best.point, row.point))]
    if best.speedup is None or not ratios:
        return list(best.point.rounds)
    speedup = {"speedup": min(ratios)}
    return [
        result.model_copy(update={"metrics": result.metrics | speedup, "baseline_case": ""})
        for result in best.point.rounds
    ]


def keep_best(runs: list[Run], axes: Sequence[str]) -> list[Run]:
    """Apply `--best`: for each value of the other axes, keep only the fastest case over `axes`."""
    sections = gather_sections(runs)
    rows = [row for section in sections for row in section.rows]
    known = {key.name for row in rows for key in row.labels}
    over = tuple(name if name in known else name.removeprefix("env.") for name in axes)
    for name in over:
        if name not in known:
            raise ConfigError(f"--best: no case has an axis '{name}'. {suggest(name, known)}")
        if any(name in seed_names(section) for section in sections):
            raise ConfigError(f"--best: '{name}' gives a seed, and the fastest seed is only the luckiest. Leave it out")
    rivals = defaultdict(list)
    for row in rows:
        rivals[row.result.bench, _labels_beside(row, over)].append(row)
    winners = {run.path: Winners(over, [], {}) for run in runs}
    of_first_variant = [
        row for row in rows if row.result.axes.get("variant", "") == row.result.baseline and row.speedup
    ]
    for group in rivals.values():
        for best, ties in _pick_best(group, over):
            baselines = [row for row in of_first_variant if row.result.bench == best.result.bench]
            winners[best.run.path].results.extend(_over_best_baseline(best, baselines, over))
            winners[best.run.path].ties[best.result.case_key] = ties
    return [replace(run, winners=winners[run.path]) for run in runs]


def _name(row: Row, choices: list[Key]) -> str:
    """Name a case among its rivals: by its variant, and then by its other choices."""
    others = row.describe([key for key in choices if key != VARIANT])
    return " ".join(filter(None, [row.labels.get(VARIANT) if VARIANT in choices else None, others]))


def _by_variant(ranking: _Ranking) -> _Ranking:
    """Rank only the best case of each variant, where the fastest ties only with others of its own variant."""
    bests: dict[str, Row] = {}
    for _, row in ranking.ranked:
        bests.setdefault(row.labels.get(VARIANT, ""), row)
    merged = ranking._replace(ranked=[_Entry(variant, row) for variant, row in bests.items()])
    return merged if ranking.has_order and ranking.ties and len(bests) > 1 and not merged.ties else ranking


def _rankings(section: Section, choices: list[Key]) -> list[_Ranking]:
    """A ranking for each problem that has several cases, of which at least one passed."""
    rankings = []
    problem_keys = [key for key in section.varied if key not in (*choices, JOB)]
    for problem, rows in group_by(section.rows, problem_keys).items():
        rivals = [typical_row(repeats) for repeats in group_by(rows, choices).values()]
        passed = sorted(filter(has_passed, rivals), key=lambda row: row.metrics["time_us"])
        failed = sum(row.result.failed for row in rivals)
        if passed and len(passed) + failed > 1:
            ranked = [_Entry(_name(row, choices), row) for row in passed if can_win(row)]
            without_credit = [_Entry(_name(row, choices), row) for row in passed if not can_win(row)]
            rankings.append(_by_variant(_Ranking(problem, ranked, failed, without_credit)))
    return rankings


def _lead(ranking: _Ranking) -> str:
    """How far the fastest is ahead of the second."""
    if not ranking.has_order:
        return ""
    second = ranking.ranked[1]
    return f"{format_speedup(ranking.lead_over(second))} over {second.name}"


def _some(names: list[str]) -> str:
    return " and ".join(names) if len(names) < _NAMED else counted(len(names), "rival")


def _remarks_on_fastest(ranking: _Ranking, failing: set[str]) -> list[str]:
    """What a reader should know before trusting the fastest. `failing` has the names that fail in any case."""
    name, best = ranking.fastest
    remarks = []
    if len(ranking.ranked) == 1:
        remarks.append(f"only {name} can win" if ranking.without_credit else f"only {name} passed")
    if ties := ranking.ties:
        how = "its samples overlap those of" if ranking.why_no_winner is _NoWinner.NOISY else "within noise of"
        remarks.append(f"{how} {_some([entry.name for entry in ties])}")
    if not has_enough_samples(best.point):
        remarks.append("few samples")
    if not best.result.checked:
        remarks.append("not checked")
    if name in failing:
        remarks.append("fails in another case")
    if warnings := {base_code(code) for result in best.point.rounds for code in result.warning_codes}:
        remarks.append(warns_of(sorted(warnings)))
    for second, row in ranking.ranked[1:2]:  # the lead rests on its time too
        if codes := codes_with(row.point.rounds):
            remarks.append(f"{second} {warns_of(codes)}")
    return remarks


def _remarks(ranking: _Ranking, failing: set[str]) -> str:
    remarks = []
    if why := ranking.why_clocks_differ:
        remarks.append(why)
    elif ranking.ranked:
        remarks += _remarks_on_fastest(ranking, failing)
    if barred := ranking.without_credit:
        codes = codes_with(_rounds(row for _, row in barred), WITHOUT_CREDIT)
        remarks.append(f"{_some([name for name, _ in barred])} cannot win, for {in_words(codes)}")
    if ranking.failed:
        remarks.append(f"{counted(ranking.failed, 'rival')} failed")
    return "; ".join(remarks)


def _summary(rankings: list[_Ranking], failing: set[str]) -> str:
    """Say in a sentence which cases win how often, and why the other problems have no winner."""
    winners = [ranking.fastest for ranking in rankings if not ranking.why_no_winner]

    def with_caveat(name: str) -> str:
        if name in failing:
            return f"{name} (which also fails)"
        is_checked = all(winner.row.result.checked for winner in winners if winner.name == name)
        return name if is_checked else f"{name} (not checked)"

    def with_count(text: str, count: int, is_first: bool) -> str:
        if len(rankings) == 1:
            return text
        return f"{text} in {count:,} of {len(rankings):,} comparisons" if is_first else f"{text} in {count:,}"

    most_wins = Counter(winner.name for winner in winners).most_common(_NAMED)
    parts: list[str] = []
    for name, count in most_wins:
        text = with_caveat(name) if parts else f"{with_caveat(name)} is fastest"
        parts.append(with_count(text, count, is_first=not parts))
    if rest := len(winners) - sum(count for _, count in most_wins):
        parts.append(f"others in {rest:,}")
    clauses = [", ".join(parts)] if parts else []
    reasons = Counter(filter(None, (ranking.why_no_winner for ranking in rankings)))
    for reason, count in reasons.most_common():
        clauses.append(with_count(reason.value, count, is_first=not clauses))
    return "; ".join(clauses) + "."


def find_winners(section: Section, roles: dict[Key, Role]) -> WinnersTable | None:
    """Rank the cases of each problem of a benchmark. Return None where no problem has rival cases."""
    choices = [key for key, role in roles.items() if role is Role.CHOICE]
    rankings = _rankings(section, choices) if choices else []
    if not rankings:
        return None
    failing = set()
    for row in section.rows:
        if row.result.failed:
            failing |= {_name(row, choices), row.labels.get(VARIANT, "")}
    fastest = [ranking.fastest if ranking.has_order else None for ranking in rankings]
    columns = [
        Column("for", [printable(ranking.problem) for ranking in rankings], numeric=False),
        Column("fastest", [printable(entry.name) if entry else "" for entry in fastest], numeric=False),
        Column("time", [format_time(entry.row.metrics["time_us"]) if entry else "" for entry in fastest]),
        Column("lead", [printable(_lead(ranking)) for ranking in rankings], numeric=False),
        Column("remarks", [printable(_remarks(ranking, failing)) for ranking in rankings], numeric=False),
    ]
    summary = _summary(rankings, failing)
    if differences := variants_differ_in(section):
        summary += f" The variants differ in their {' and '.join(differences)}."
    winners = [ranking.fastest.row for ranking in rankings if not ranking.why_no_winner]
    is_from_one_round = any(len(row.point.rounds) == 1 for row in winners)
    return WinnersTable(printable(summary), filled(columns), is_from_one_round)
