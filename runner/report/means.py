"""Each variant's speed-up over all its cases."""

import statistics
from collections import defaultdict

from runner.metrics import format_speedup
from runner.report.rows import RUN, Row, Section
from runner.report.tables import printable
from runner.units import counted

HEADING = "Geometric mean speed-up"


def mean_speedups(sections: list[Section]) -> list[str]:
    """A line for each. It says how many cases have no speed-up, since leaving out the slow ones would flatter it."""
    variants: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for section in sections:
        for row in section.rows:
            variant, baseline = str(row.result.axes.get("variant")), row.result.baseline
            if baseline and variant != baseline:
                variants[
                    section.name + (f" (run {row.labels[RUN]})" if RUN in row.labels else ""), variant, baseline
                ].append(row)
    lines = []
    for (name, variant, baseline), rows in variants.items():
        if ratios := [row.speedup for row in rows if row.speedup]:
            count = counted(len(rows), "case") if len(ratios) == len(rows) else f"{len(ratios)} of {len(rows)} cases"
            if failed := sum(row.result.failed for row in rows):
                count += f"; {failed:,} failed"
            mean = format_speedup(statistics.geometric_mean(ratios))
            lines.append(printable(f"{name}: {variant} is {mean} over {baseline}, in {count}"))
    return lines
