"""The heading of a page or a comment."""

from collections import Counter

from runner.report.rows import Section, run_numbers
from runner.results.folder import Run
from runner.units import counted


def title(runs: list[Run]) -> str:
    if run_numbers(runs) or not runs:
        return f"{len(run_numbers(runs))} runs"
    return runs[0].id if len(runs) == 1 else runs[0].id.partition("/")[0]


def outcome_counts(runs: list[Run], benchmarks: list[Section]) -> str:
    counts = Counter(row.result.status for benchmark in benchmarks for row in benchmark.rows)
    total = counts.total()
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    text = f"{counted(total, 'case')}: {parts}." if parts else "0 cases."
    if unfinished := [run.id for run in runs if run.info.status in ("pending", "running", "interrupted")]:
        more = f" and {len(unfinished) - 3} more" if len(unfinished) > 3 else ""
        text += f" Not finished, so cases may be missing: {', '.join(unfinished[:3])}{more}."
    return text
