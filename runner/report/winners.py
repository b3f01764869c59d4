"""The fastest among cases that do the same work.

Which axes of a benchmark only choose how the same work is done. Times compare along those, and along no other.

`--best`: for each value of the other axes, the fastest case over some.
"""

import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

from runner.dtypes import is_dtype_axis
from runner.errors import ConfigError, suggest
from runner.metrics import format_speedup
from runner.report.rows import JOB, VARIANT, Key, Row, Section, gather_sections
from runner.report.tables import Column
from runner.results.folder import Run, Winners
from runner.results.records import Result
from runner.results.suspects import has_enough_samples
from runner.textfiles import printable
from runner.units import counted, format_time

_OF_THE_PROBLEM = ("size", "world_size", "op", "root", "split", "pair", "ranks", "calls", "steps", "mode")
_RATES = ("bandwidth_gb_s", "tflops", "items_per_s", "algbw_gb_s")
_PROOF_OF_WORK = {"bandwidth_gb_s", "tflops"}  # a deeper model handles as many items as a shallow one
_NAME = re.compile(r"[A-Za-z_]\w*")


class Role(Enum):
    CHOICE = "choice"  # such as a variant or a tile size
    PROBLEM = "problem"  # such as a size or a dtype
    UNKNOWN = "unknown"  # nothing that was stored tells which
    SETTING = "setting"  # the run, the device, or how it was measured


def _definitions(section: Section) -> list[dict[str, Any]]:
    """The benchmark and its variants as each run stored them. An imported run has none."""
    runs = {row.run.id: row.run for row in section.rows}.values()
    found = [run.info.config.get("bench", {}).get(section.name, {}) for run in runs]
    return [part for each in found for part in (each, *(each.get("variants") or {}).values()) if part]


def _names_under(definitions: list[dict[str, Any]], *keys: str) -> set[str]:
    """The names that these keys read, also by way of `let`. A word that is no name does no harm."""
    names = set(_NAME.findall(json.dumps([each.get(key) for each in definitions for key in keys])))
    derived = [item for each in definitions for item in (each.get("let") or {}).items()]
    while more := {word for name, text in derived if name in names for word in _NAME.findall(str(text))} - names:
        names |= more
    return names


def _work(row: Row) -> list[float]:
    metrics = row.result.metrics
    return [metrics[name] * metrics["time_us"] for name in _RATES if name in metrics]


def _keeps_work(section: Section, key: Key) -> bool | None:
    """Whether cases that differ in this axis alone do the same work. None where no two such cases tell."""
    others = [other for other in section.varied if other != key and other.is_axis]
    first: dict[tuple[str | None, ...], tuple[str, list[float]]] = {}
    is_told = False
    for row in section.rows:
        if key in row.labels and "time_us" in row.result.metrics and (work := _work(row)):
            label, twin = first.setdefault(tuple(map(row.labels.get, others)), (row.labels[key], work))
            if not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(work, twin, strict=False)):
                return False
            is_told = is_told or (label != row.labels[key] and not _PROOF_OF_WORK.isdisjoint(row.result.metrics))
    return True if is_told else None


def _variants_own(section: Section) -> set[Key]:
    """The axes that the first variant lacks. A speed-up leaves them out of the match, too."""
    first = [row for row in section.rows if row.result.baseline and row.labels.get(VARIANT) == row.result.baseline]
    return {key for key in section.varied if first and not any(key in row.labels for row in first)}


def _has_one_answer(section: Section, definitions: list[dict[str, Any]], key: Key) -> bool:
    """The cases were checked against an answer that does not depend on this axis."""
    checks = [each["check"] for each in definitions if "check" in each]
    if not checks or not all(isinstance(check, dict) and check.get("expect") for check in checks):
        return False
    is_checked = all(row.result.checked for row in section.rows if row.result.status == "ok")
    return is_checked and key.name not in _names_under(definitions, "check")


def find_roles(section: Section) -> dict[Key, Role]:
    """For each key that varies. In doubt an axis is no choice, since a smaller problem must never pass for a winner."""
    definitions, own = _definitions(section), _variants_own(section)
    of_inputs = _names_under(definitions, "tensors", "work", "init", "inputs")
    is_collective = any("size_bytes" in row.metrics for row in section.rows)

    def role(key: Key) -> Role:
        if not key.is_axis or "." in key.name:
            return Role.SETTING
        if key == VARIANT:
            return Role.CHOICE
        if key.name in _OF_THE_PROBLEM or is_dtype_axis(key.name):
            return Role.PROBLEM
        if key.name.startswith("NCCL_"):
            return Role.CHOICE
        keeps_work = _keeps_work(section, key)
        if keeps_work is False:
            return Role.PROBLEM
        is_same_task = keeps_work or _has_one_answer(section, definitions, key)
        if key in own and (is_same_task or key.name not in of_inputs):  # a tile size may shape a workspace
            return Role.CHOICE
        if key.name in of_inputs:
            return Role.PROBLEM
        if not definitions or is_collective:  # the same bytes may be of another type, or reduced in another way
            return Role.UNKNOWN
        return Role.CHOICE if is_same_task else Role.UNKNOWN

    return {key: role(key) for key in section.varied}


def variants_differ_in(section: Section) -> list[str]:
    """Variants are rivals because the user says so. A reader should still know where their tasks may not be alike."""
    if VARIANT not in section.varied:
        return []
    variants = [variant for each in _definitions(section) for variant in (each.get("variants") or {}).values()]
    tensors = {json.dumps((variant or {}).get("tensors") or {}, sort_keys=True) for variant in variants}
    differs = {"tensors": len(tensors) > 1, "work": _keeps_work(section, VARIANT) is False}
    return [name for name in differs if differs[name]]


def group_by(rows: list[Row], keys: list[Key]) -> dict[str, list[Row]]:
    """The rows that agree in these keys, under a name such as `n=64,dtype=float16`."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.describe(keys)].append(row)
    return groups


_LEAST_NOISE = 0.005  # of a time, each way


def can_win(row: Row) -> bool:
    """A case that missed a requirement, or failed in any round, may have a time all the same."""
    return row.result.status == "ok" and row.metrics.get("time_us", 0) > 0


def _noise_factor(row: Row) -> float:
    """By what factor its time may be off each way, going by its samples, its rounds and its clock.

    It is a factor because a noise of over 200%, once subtracted, would let any time tie with any other.
    """
    time_us = row.metrics["time_us"]
    rounds = [each.metrics["time_us"] for each in row.point.rounds if "time_us" in each.metrics]
    width_us = max(max(rounds) - min(rounds), row.metrics.get("resolution_us", 0))
    return 1 + max(row.metrics.get("noise_pct", 0) / 100 / 2, width_us / time_us / 2, _LEAST_NOISE)


def is_within_noise(row: Row, best: Row, metric: str = "time_us") -> bool:
    """`metric` is the time, or a rate that follows from it."""
    low, high = sorted((row.metrics[metric], best.metrics[metric]))
    return high <= low * _noise_factor(row) * _noise_factor(best)


def _contest(rows: list[Row], over: Sequence[str]) -> tuple[Row, list[str]]:
    """The winner, and those that cannot be told from it. Where none has passed, a failure speaks for them."""
    timed = list(filter(can_win, rows))
    if not timed:
        return min(rows, key=lambda row: (not row.result.failed, row.metrics.get("time_us", math.inf))), []
    best, *others = sorted(timed, key=lambda row: row.metrics["time_us"])
    close = (row for row in others if is_within_noise(row, best))
    return best, [
        ",".join(f"{key.name}={label}" for key, label in row.labels.items() if key.name in over) for row in close
    ]


def _over_best_baseline(best: Row, baselines: list[Row], over: Sequence[str]) -> list[Result]:
    """Its rounds, with their speed-up over the best of the first variant and not over its own twin."""
    own = best.labels.items()
    times = [
        row.metrics["time_us"]
        for row in baselines
        if all(item in own for item in row.labels.items() if item[0].name not in (*over, "variant", "job"))
    ]
    if best.speedup is None or not times:
        return list(best.point.rounds)
    speedup = {"speedup": min(times) / best.metrics["time_us"]}
    return [
        each.model_copy(update={"metrics": each.metrics | speedup, "baseline_case": ""}) for each in best.point.rounds
    ]


def keep_best(runs: list[Run], axes: Sequence[str]) -> list[Run]:
    rows = [row for section in gather_sections(runs) for row in section.rows]
    known = {key.name for row in rows for key in row.labels}
    over = tuple(name if name in known else name.removeprefix("env.") for name in axes)
    for name in (name for name in over if name not in known):
        raise ConfigError(f"--best: no case has an axis '{name}'. {suggest(name, known)}")
    rivals = defaultdict(list)
    for row in rows:
        # The jobs of a sweep are told apart by what it sweeps.
        others = frozenset(item for item in row.labels.items() if item[0].name not in (*over, "job"))
        rivals[row.result.bench, others].append(row)
    winners = {run.path: Winners(over, [], {}) for run in runs}
    firsts = [row for row in rows if row.result.axes.get("variant", "") == row.result.baseline and row.speedup]
    for found in rivals.values():
        best, ties = _contest(found, over)
        baselines = [row for row in firsts if row.result.bench == best.result.bench]
        winners[best.run.path].results.extend(_over_best_baseline(best, baselines, over))
        winners[best.run.path].ties[best.result.key[:3]] = ties
    return [replace(run, winners=winners[run.path]) for run in runs]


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
