"""What the reports say of compiled kernels: those that a table leaves out, and how those of variants differ."""

from collections import defaultdict
from collections.abc import Iterator

from runner.report.rows import Row, Section
from runner.results.kernels import describe_kernel, kernel_differences, short_name


def _is_explained(row: Row) -> bool:
    return any(kernel.instructions is not None for kernel in row.result.kernels)


def kernel_remarks(section: Section) -> Iterator[tuple[str, list[Row], list[str]]]:
    """Yield the label, the rows and the lines of each note. Rows that would have the same lines share one."""
    by_key = {(id(row.run), *row.result.case_key): row for row in section.rows}
    notes: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in section.rows:
        result = row.result
        if result.kernels and "occupancy_pct" not in result.metrics:  # the table does not tell it all
            listed = (f"{short_name(kernel)}: {describe_kernel(kernel)}." for kernel in result.kernels)
            notes["kernels", *listed].append(row)
        first = by_key.get((id(row.run), str(result.baseline_case), result.host, result.device), row)
        if first is not row and _is_explained(first) and _is_explained(row):
            lines = kernel_differences(first.result.kernels, result.kernels)
            notes["differs", f"From {result.baseline}:", *lines].append(row)
    for (label, *lines), rows in notes.items():
        yield label, rows, lines
