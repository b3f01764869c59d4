"""The heading of a page or a comment."""

from collections import Counter

from runner.report.rows import Benchmark, run_numbers
from runner.results.folder import Run


def title(runs: list[Run]) -> str:
    if run_numbers(runs) or not runs:
        return f"{len(run_numbers(runs))} runs"
    return runs[0].id if len(runs) == 1 else runs[0].id.partition("/")[0]


def outcome_counts(runs: list[Run], benchmarks: list[Benchmark]) -> str:
    counts = Counter(row.result.status for benchmark in benchmarks for row in benchmark.rows)
    total = counts.total()
    parts = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    text = f"{total} case{'s' * (total != 1)}{f': {parts}' if parts else ''}."
    if unfinished := [run.id for run in runs if run.info.status in ("pending", "running", "interrupted")]:
        more = f" and {len(unfinished) - 3} more" if len(unfinished) > 3 else ""
        text += f" Not finished, so cases may be missing: {', '.join(unfinished[:3])}{more}."
    return text
