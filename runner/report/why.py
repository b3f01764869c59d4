"""The causes of a verdict, and the breakdowns of `--explain`, as small tables for every format."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runner.report.rows import VARIANT, Row, Section
from runner.report.tables import Column, filled
from runner.report.verdicts import names_of
from runner.results.breakdown import by_processor, total_us
from runner.results.records import BreakdownRow
from runner.results.verdicts import SHOWN_CAUSES, Cause, Verdict, worst_first
from runner.textfiles import printable
from runner.units import abridged, format_figure, format_time

_LEAST_CAUSE = 0.05  # of the change
_LEAST_ROW = 0.005  # of the time
_BUSY_GPU = 0.8  # of a call's time: where its kernels take less, the host's rows are shown too
_LONGEST_NAME = 70
_NAMED_TENSORS = 3


class Panel(NamedTuple):
    """A sentence with a table below it, and maybe further sentences."""

    heading: str
    columns: list[Column]
    notes: Sequence[str] = ()


def _name(row: BreakdownRow | Cause) -> str:
    """The name of a row. A kernel's, which may have a page of template arguments, is cut."""
    name = printable(row.name.removeprefix("void ") if row.kind == "kernel" else row.name)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def _tensors(shapes: Sequence[Sequence[int]], dtypes: Sequence[str]) -> str:
    return abridged([f"{dtype}{list(shape)}" for shape, dtype in zip(shapes, dtypes, strict=True)], _NAMED_TENSORS)


def _where(row: BreakdownRow | Cause) -> str:
    """A function's file and line or an op's tensors, what it is a part of, and which function leads to it."""
    tensors = _tensors(row.shapes, row.dtypes)
    if tensors and isinstance(row, Cause):
        if row.old_shapes:
            tensors = f"{tensors} in the place of {_tensors(row.old_shapes, row.old_dtypes)}"
        if max(row.old_calls, row.new_calls) > 1:  # the row has the calls of all shapes
            tensors = f"mostly for {tensors}"
    words = [f"{row.file}:{row.line}" if row.file else tensors]
    if row.detail and row.detail != row.name:
        words.append(f"mostly in {row.detail}" if row.kind == "function" else f"in {row.detail}")
    if row.caller:
        words.append(f"from {row.caller}")
    return printable(", ".join(filter(None, words)))


def _count(calls: float) -> str:
    return f"{calls:,.0f}" if calls % 1 == 0 or calls >= 100 else format_figure(calls)


def _time(time_us: float) -> str:
    return format_time(time_us) if time_us else "0"


def why_panel(verdict: Verdict) -> Panel | None:
    """What the profiles and the compiled kernels say of a verdict, if the sides were profiled."""
    if verdict.why is None:
        return None
    return _causes_panel(verdict, verdict.why)._replace(notes=list(map(printable, verdict.kernel_changes)))


def _causes_panel(verdict: Verdict, why: Sequence[Cause]) -> Panel:
    if verdict.why_unknown:
        return Panel(printable(f"The cause is not known: {verdict.why_unknown}"), [])
    causes = [cause for cause in why[:SHOWN_CAUSES] if abs(cause.share) >= _LEAST_CAUSE]
    share, several = sum(cause.share for cause in causes), len(causes) > 1
    if not causes:
        return Panel("Nothing stands out: no op, kernel or function has 5% of the measured change.", [])
    part = "all" if share >= 0.95 else f"{max(0.0, share):.0%}"
    heading = f"{'These explain' if several else 'This explains'} {part} of the measured change:"
    if not verdict.stands_out:
        largest = "The largest changes make" if several else "The largest change makes"
        heading = f"Nothing stands out. {largest} up {part} of the measured one:"
    columns = [
        Column("share", [f"{cause.share:.0%}" for cause in causes]),
        Column("name", list(map(_name, causes)), numeric=False),
        Column("self time", [f"{_time(cause.old_us)} -> {_time(cause.new_us)}" for cause in causes]),
        Column("calls", [f"{_count(cause.old_calls)} -> {_count(cause.new_calls)}" for cause in causes]),
        Column("where", list(map(_where, causes)), numeric=False),
    ]
    return Panel(heading, filled(columns))


def why_panels(verdicts: Sequence[Verdict]) -> list[tuple[str, Panel]]:
    """The name and the panel of each verdict that has one, the worst first."""
    ordered = worst_first(verdicts)
    return [(name, panel) for name, panel in zip(names_of(ordered), map(why_panel, ordered), strict=True) if panel]


def _one_case(rows: Sequence[BreakdownRow], limit: int) -> list[Column]:
    all_us = total_us(rows)
    shown = [row for row in rows[:limit] if row.self_us >= _LEAST_ROW * all_us] or rows[:1]
    return filled(
        [
            Column("share", [f"{row.self_us / all_us:.1%}" for row in shown]),
            Column("name", list(map(_name, shown)), numeric=False),
            Column("self time", [_time(row.self_us) for row in shown]),
            Column("calls", [_count(row.calls) if row.calls else "" for row in shown]),
            Column("where", list(map(_where, shown)), numeric=False),
        ]
    )


def _in_common(rows: Sequence[BreakdownRow]) -> BreakdownRow:
    """The first of some variants' rows, without the details that another's lacks."""
    differing = [name for name in ("detail", "caller") if len({getattr(row, name) for row in rows}) > 1]
    return rows[0].model_copy(update=dict.fromkeys(differing))


def _side_by_side(variants: dict[str, list[BreakdownRow]], limit: int) -> list[Column]:
    """A column for each variant, with the rows that are among the largest of any."""
    alike: dict[object, dict[str, BreakdownRow]] = defaultdict(dict)
    largest_share: dict[object, float] = defaultdict(float)
    for label, rows in variants.items():
        all_us = total_us(rows)
        for row in rows:
            key = row.kind, row.name, row.shapes, row.dtypes, row.file, row.line
            alike[key][label] = row
            largest_share[key] = max(largest_share[key], row.self_us / all_us)
    keys = [key for key in sorted(alike, key=lambda key: -largest_share[key]) if largest_share[key] >= _LEAST_ROW]
    lines = [alike[key] for key in keys[: limit + len(variants)]]
    firsts = [_in_common(list(line.values())) for line in lines]
    columns = [Column("name", list(map(_name, firsts)), numeric=False)]
    for label in variants:
        cells = [line.get(label) for line in lines]
        texts = [
            (f"{_count(row.calls)} calls, " if row.calls > 1 else "") + _time(row.self_us) if row else ""
            for row in cells
        ]
        columns.append(Column(label, texts))
    return filled([*columns, Column("where", list(map(_where, firsts)), numeric=False)])


def _breakdown(row: Row) -> tuple[list[BreakdownRow], list[BreakdownRow]]:
    """A case's rows of the GPU, and those of the host unless the GPU's account for the time."""
    result = next((result for result in row.point.rounds if result.breakdown and row.metrics), None)
    on_gpu, on_host = by_processor(result.breakdown if result else ())
    is_busy = total_us(on_gpu) >= _BUSY_GPU * row.metrics.get("time_us", 0)
    return on_gpu, [] if is_busy else on_host


def breakdown_panels(section: Section, limit: int) -> Iterator[Panel]:
    """The breakdowns of a benchmark's cases, with about `limit` rows each. Variants of one case stand side by side."""
    others = [key for key in section.varied if key != VARIANT]
    cases: dict[tuple[str, str], dict[str, list[BreakdownRow]]] = defaultdict(dict)
    for row in section.rows:
        for where, rows in zip(("on the GPU", "on the host"), _breakdown(row), strict=True):
            if rows:
                place = f"{where} " if row.result.device != "cpu" else ""
                place += "in one call" + (", as the mean over the ranks" if len(row.result.ranks) > 1 else "")
                cases[row.describe(others), place][printable(row.labels.get(VARIANT, ""))] = rows
    for (case, place), variants in cases.items():
        if len(variants) > 1:
            columns = _side_by_side(variants, limit)
        else:
            ((label, rows),) = variants.items()
            case = ",".join(filter(None, [label and f"variant={label}", case]))
            columns = _one_case(rows, limit)
        yield Panel(printable(f"{section.subject(case)}: self time {place}"), columns)
