"""What a report says of a run as a whole: its title, its outcomes, its suspects and its mean speed-ups."""

import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

from runner.metrics import format_speedup
from runner.report.outcome import by_command, failures_of
from runner.report.rows import RUN, Row, Section, run_numbers
from runner.report.tables import describe_change
from runner.report.verdicts import is_slowdown
from runner.results.credit import codes_with, warns_of
from runner.results.folder import Run
from runner.results.series import gather_points
from runner.results.suspects import LEAST_SAMPLES, WITNESSES, has_enough_samples, pair_tables, peers_by_place
from runner.textfiles import printable
from runner.units import abridged, counted

SPEEDUPS_HEADING = "Geometric mean speed-up"
_NAMED = 3


class SuspectList(NamedTuple):
    heading: str  # without suspects, it says how much that proves
    lines: list[str]  # one for each suspect


def title(runs: list[Run]) -> str:
    """The id of the run or sweep, or else the number of runs."""
    if run_numbers(runs) or not runs:
        return f"{len(run_numbers(runs))} runs"
    return runs[0].id if len(runs) == 1 else runs[0].folder_id


def outcome_counts(sections: list[Section]) -> str:
    """Count the cases by status."""
    counts = Counter(row.result.status for section in sections for row in section.rows)
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    return f"{counted(counts.total(), 'case')}: {parts}." if parts else "0 cases."


def failure_lines(runs: list[Run]) -> list[str]:
    """Say why the commands that made these runs have failed, or what a store lacks of them.

    Where there are several, each line names its own.
    """
    numbers = run_numbers(runs)
    lines = []
    for own in by_command(runs) or [[]]:
        number = numbers and numbers[own[0].folder_id]
        lacks = dict.fromkeys(f"Incomplete: the store lacks {run.lacks}." for run in own if run.lacks)
        lines += [printable(f"Run {number}: {line}" if number else line) for line in (*failures_of(own), *lacks)]
    return lines


def _looks_for_suspects(run: Run) -> bool:
    return "suspect" in run.fail_on or any("pairs" in bench for bench in run.info.config.get("bench", {}).values())


def _why_no_suspects(runs: list[Run]) -> str:
    """Say that there are no suspects, and whether these runs could have shown one."""
    if any(result.failed for run in runs for result in run.results):
        return "No suspects, but some cases failed, and no one host or device explains that."
    if not all(has_enough_samples(point) for run in runs for point in gather_points(run.results)):
        return f"No suspects, but a time from fewer than {LEAST_SAMPLES} samples is no evidence. Raise measure.samples."
    if any(len(table.partners) <= WITNESSES for run in runs for table in pair_tables(run.results)):
        return "No suspects, but a single pair has nothing to be compared with. Give it a limit with `require`."
    peers = [peers_by_place(run.results, run.info.environment) for run in runs]
    compared = {place for own in peers for place in own if own[place]}
    if not compared:
        return "No suspects, but nothing had a peer to be compared with. Set limits with `require`."
    if alone := list(dict.fromkeys(" ".join(place) for own in peers for place in own if place not in compared)):
        return printable(f"No suspects, but {abridged(alone, _NAMED)} had no peer to be compared with.")
    return "No suspects."


def list_suspects(runs: list[Run]) -> SuspectList | None:
    """The suspect hosts and devices, or None where there are none and no run had a reason to look for any."""
    lines = []
    for run in runs:
        for suspect in run.info.suspects:
            place = f"{suspect.host} {suspect.device}" if suspect.device else suspect.host
            lines.append(printable(f"{place}: {suspect.reason}"))
    if lines:
        return SuspectList("Suspects:", list(dict.fromkeys(lines)))
    searched = [run for run in runs if _looks_for_suspects(run) and run.is_over]
    return SuspectList(_why_no_suspects(searched), []) if searched else None


def _against(speedup: float, baseline: str) -> str:
    if is_slowdown(speedup):
        return f"{describe_change(1 / speedup)} than {baseline}"
    return f"{format_speedup(speedup)} over {baseline}"


def mean_speedups(sections: list[Section]) -> list[str]:
    """A line for each variant, with its speed-up over all its cases. A candidate's is in its ranking.

    It says how many cases have no speed-up, since leaving out the slow ones would flatter the variant.
    """
    variants: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for section in sections:
        for row in section.rows:
            variant, baseline = str(row.result.axes.get("variant")), row.result.baseline
            if baseline and variant != baseline and not row.result.candidate:
                name = f"{section.name} (run {row.labels[RUN]})" if RUN in row.labels else section.name
                if row.run.verdicts is not None:
                    name += f" (side {row.run.info.swept.get('side')})"
                variants[name, variant, baseline].append(row)
    lines = []
    for (name, variant, baseline), rows in variants.items():
        ratios = [row.speedup for row in rows if row.speedup]
        if not ratios:
            continue
        count = counted(len(rows), "case") if len(ratios) == len(rows) else f"{len(ratios)} of {len(rows)} cases"
        if failed := sum(row.result.failed for row in rows):
            count += f"; {failed:,} failed"
        if codes := codes_with(result for row in rows if row.speedup for result in row.point.rounds):
            count += f"; {warns_of(codes)}"
        lines.append(
            printable(f"{name}: {variant} is {_against(statistics.geometric_mean(ratios), baseline)}, in {count}")
        )
    return lines
