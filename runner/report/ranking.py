"""Rankings of candidates as people read them, and as JSON for a program that writes kernels."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from runner.metrics import format_speedup
from runner.report.rows import VARIANT, Section, section_of, subject_in
from runner.report.tables import Column, describe_change, filled, speedup_column
from runner.report.verdicts import is_slowdown
from runner.report.why import Panel
from runner.results.credit import codes_with, warns_of
from runner.results.folder import Run
from runner.results.ranking import Candidate, Ranking, cause_of, first_candidates, mean_fast_p, rankings_of
from runner.results.series import Point, speedups
from runner.textfiles import printable
from runner.units import counted, format_figure, format_time

_DETAILED = 5  # the candidates of a ranking whose cases are in the tables and charts
_NAMED = 3
_LONGEST_REASON = 160
_CODE_KEYS = ("call", "module", "source")


def without_the_rest(sections: list[Section], rankings: Sequence[Ranking]) -> list[Section]:
    """The sections with the cases of only the first few candidates. The ranking has the others."""
    shown = first_candidates(rankings, _DETAILED)
    cut = []
    for section in sections:
        rows = []
        for row in section.rows:
            how = shown.get((row.run.id, section.name, row.labels.get(VARIANT, "")), "whole")
            if how != "not":
                rows.append(row if how == "whole" else replace(row, speedup=None))
        is_cut = len(rows) < len(section.rows)
        cut.append(replace(section_of(section.name, rows), is_cut=True) if is_cut else replace(section, rows=rows))
    return cut


def _interval(candidate: Candidate) -> str:
    if not (leader := candidate.leader):
        return ""
    is_slower = is_slowdown(leader.speedup)
    text = describe_change(1 / leader.speedup) if is_slower else format_speedup(leader.speedup)
    if not (leader.low and leader.high):
        return f"{text} in {counted(leader.rounds, 'round')}"
    low, high = (1 / leader.high, 1 / leader.low) if is_slower else (leader.low, leader.high)
    return f"{text} ({format_figure(low)} to {format_figure(high)})"


def _names(candidates: Sequence[Candidate]) -> str:
    more = len(candidates) - _NAMED
    return ", ".join(candidate.name for candidate in candidates[:_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def answer(ranking: Ranking) -> str:
    """Say who has won, or why nobody has."""
    best = ranking.candidates[0]
    if winner := ranking.winner:
        ties = ranking.ties_of(winner)
        text = f"{winner.name} is {_interval(winner)} as fast as {ranking.baseline}, measured again"
        return f"{text}. Tied with it: {_names(ties)}." if ties else f"{text}, and wins."
    if ranking.leaders:
        return f"None is shown to be faster than {ranking.baseline}: the leaders were not, when measured again."
    if best.standing == "unchecked":
        return "No winner, since no answer was checked."
    if best.standing != "right":
        return "No winner, since none is right at every case with a time that counts."
    if ranking.baseline is None:
        return "No winner, since there is no first variant to hold it against."
    if best.speedup is None:
        return f"No winner, since {ranking.baseline} has no time to hold them against."
    return "No winner, since the leaders were not measured again."


def describe_fast_p(shares: Mapping[float, float]) -> str:
    return ", ".join(f"fast_{p:g} {share:.1%}".replace(".0%", "%") for p, share in shares.items())


def _remarks(candidate: Candidate) -> str:
    remarks = ["not checked"] if candidate.standing == "unchecked" else []
    codes = codes_with(result for point in candidate.points for result in point.rounds)
    if codes := [code for code in codes if code != "doubtful_baseline"]:  # which all have, and the table tells
        remarks.append(warns_of(codes))
    return "; ".join(remarks)


def _rank_columns(ranking: Ranking, ranked: list[Candidate]) -> list[Column]:
    columns = [
        Column("rank", [f"{one.rank}{'=' if ranking.ties_of(one) else ' '}" for one in ranked]),
        Column("candidate", [printable(one.name) for one in ranked], numeric=False),
        Column("time", [format_time(one.time_us) if one.time_us else "" for one in ranked]),
        speedup_column("first figure", [one.first_speedup for one in ranked]),
        Column("measured again", list(map(_interval, ranked)), numeric=False),
        Column("remarks", [printable(_remarks(one)) for one in ranked], numeric=False),
    ]
    return filled(columns)


def _first_line(reason: str | None) -> str:
    line = (reason or "").strip().partition("\n")[0]
    return line if len(line) <= _LONGEST_REASON else f"{line[:_LONGEST_REASON]}..."


def _causes_panel(ranking: Ranking) -> Panel:
    causes = ranking.causes
    columns = [
        Column("count", [f"{len(alike):,}" for alike in causes.values()]),
        Column("cause", list(map(printable, causes)), numeric=False),
        Column(
            "candidates, and the reason of the first",
            [printable(f"{_names(alike)}: {_first_line(alike[0].reason)}") for alike in causes.values()],
            numeric=False,
        ),
    ]
    return Panel(f"{sum(map(len, causes.values())):,} without a rank:", columns)


def ranking_panels(runs: list[Run], rankings: Sequence[Ranking], limit: int | None = None) -> Iterator[Panel]:
    """Yield a panel of each ranking's first `limit` candidates, and one of its failures by their cause."""
    for ranking in rankings:
        ranked = [candidate for candidate in ranking.candidates if candidate.rank]
        right = sum(candidate.is_correct for candidate in ranking.candidates)
        cases = f" at all {ranking.cases:,} cases" if ranking.cases > 1 else ""
        counts = f"{right:,} of {counted(len(ranking.candidates), 'candidate')} right{cases}"
        notes = []
        if limit and len(ranked) > limit:
            notes.append(f"{len(ranked) - limit:,} more are in report.html and ranking.json.")
        if ranked:
            means = " Figures are geometric means over the cases." if ranking.cases > 1 else ""
            ties = "= marks a tie. " if any(map(ranking.ties_of, ranked[:limit])) else ""
            notes.append(f"{ties}A first figure has noise, and the best of many flatters.{means}")
        is_unconfirmed = not ranking.leaders and ranking.fast_p.get(1.0)
        notes.append(describe_fast_p(ranking.fast_p) + (", from first figures alone" if is_unconfirmed else ""))
        heading = f"{subject_in(runs, ranking.run, ranking.bench)}: {counts}. {answer(ranking)}"
        yield Panel(printable(heading), _rank_columns(ranking, ranked[:limit]), notes)
        if ranking.causes:
            yield _causes_panel(ranking)
    if len(rankings) > 1:
        yield Panel(f"Over all {len(rankings):,} rankings: {describe_fast_p(mean_fast_p(rankings))}", [])


def places_of(rankings: Sequence[Ranking]) -> dict[tuple[str, str, str | None], tuple[Candidate, str]]:
    """Each candidate with a line on its place, by its run's id, its benchmark and its name."""
    places: dict[tuple[str, str, str | None], tuple[Candidate, str]] = {}
    for ranking in rankings:
        for one in ranking.candidates:
            words = [f"rank {one.rank} of {len(ranking.candidates)}" if one.rank else f"no rank: {one.cause}"]
            words += ["tied"] if ranking.ties_of(one) else []
            words += [f"{_interval(one)} when measured again"] if one.leader else []
            places[ranking.run.id, ranking.bench, one.name] = one, printable(", ".join(words))
    return places


def _case_data(run: Run, point: Point, speedup: float | None) -> dict[str, Any]:
    result = point.result
    return {
        "case": result.case,
        "axes": result.axes,
        "device": result.device,
        "status": result.status,
        "checked": result.checked,
        "time_us": point.metrics.get("time_us"),
        "speedup": speedup,
        "cause": cause_of(result) if result.failed else None,
        "reason": result.reason,
        "warnings": list(dict.fromkeys(text for measured in point.rounds for text in measured.warnings)),
        "files": [str(path) for path in map(run.file, result.files) if path],
    }


def _candidate_data(ranking: Ranking, candidate: Candidate) -> dict[str, Any]:
    bench = ranking.run.info.config.get("bench", {}).get(ranking.bench, {})
    keys = (bench.get("variants") or {}).get(candidate.name, bench)
    ratios = speedups([*candidate.points, *ranking.baseline_points.values()])
    leader = candidate.leader
    return {
        "name": candidate.name,
        "code": next(filter(None, map(keys.get, _CODE_KEYS)), None),
        "standing": candidate.standing,
        "rank": candidate.rank,
        "tied": bool(ranking.ties_of(candidate)),
        "speedup": candidate.speedup,
        "first_speedup": candidate.first_speedup,
        "time_us": candidate.time_us,
        "again": leader.model_dump(exclude={"bench", "variant", "scatter", "spread"}) if leader else None,
        "cause": candidate.cause,
        "reason": candidate.reason,
        "cases": [_case_data(ranking.run, *pair) for pair in zip(candidate.points, ratios, strict=False)],
    }


def _fast_p_data(shares: Mapping[float, float]) -> dict[str, float]:
    return {f"{p:g}": share for p, share in shares.items()}


def rankings_data(rankings: Sequence[Ranking]) -> list[dict[str, Any]]:
    return [
        {
            "run": ranking.run.id,
            "bench": ranking.bench,
            "baseline": ranking.baseline,
            "winner": ranking.winner.name if ranking.winner else None,
            "answer": answer(ranking),
            "fast_p": _fast_p_data(ranking.fast_p),
            "causes": {cause: len(alike) for cause, alike in ranking.causes.items()},
            "candidates": [_candidate_data(ranking, candidate) for candidate in ranking.candidates],
        }
        for ranking in rankings
    ]


def render_ranking(runs: list[Run]) -> str | None:
    """The text of ranking.json, or None if the runs have no candidates."""
    if not (rankings := rankings_of(runs)):
        return None
    return (
        json.dumps({"fast_p": _fast_p_data(mean_fast_p(rankings)), "rankings": rankings_data(rankings)}, indent=1)
        + "\n"
    )
