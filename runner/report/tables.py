"""A benchmark as a table of text with notes, which the console, Markdown and the page each lay out.

Each variant's speed-up over all its cases.
"""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from runner.metrics import METRICS, format_percent, format_speedup
from runner.report.rows import DEVICE, HOST, RUN, Row, Section
from runner.results.records import Result
from runner.results.traced_calls import describe_calls
from runner.textfiles import printable
from runner.units import abridged, counted, format_figure, format_time

_FIGURE = re.compile(r"(ranks? \[?[\d, ]+)|\d[\d.,]*(?: ?[nµm]?s\b)?")
_NAMED_CASES = 3
_NAMED_HOSTS = 8
_OF_A_CALL = ("op", "ranks", "size", "dtype", "calls")
_PROFILED = "Times under a profiler are no measurement. Run again without profile mode to measure."


class Column(NamedTuple):
    heading: str
    cells: list[str]
    numeric: bool = True


class Note(NamedTuple):
    label: str  # a status, `slow`, `warning`, `note`, `groups` or `traced`
    cases: str
    lines: list[str]
    rows: Sequence[Row] = ()  # the cases that ended with this status

    @property
    def failed(self) -> bool:
        return self.label not in ("skipped", "slow", "warning", "note", "groups", "traced")


class Table(NamedTuple):
    name: str
    facts: list[str]  # what all rows share
    keys: list[Column]
    figures: list[Column]  # none where nothing was measured
    notes: list[Note]


def _spread_pct(row: Row) -> float | None:
    """How far apart the rounds lie, which the noise within one round does not show."""
    if len(row.point.rounds) == 1:
        return None
    times = [result.metrics["time_us"] for result in row.point.rounds if "time_us" in result.metrics]
    median = row.metrics.get("time_us")
    return 100 * (max(times) - min(times)) / median if len(times) > 1 and median else None


def _figures(rows: list[Row]) -> Iterator[tuple[str, list[float | None], Callable[[float], str]]]:
    def metric(name: str) -> list[float | None]:
        return [row.metrics.get(name) for row in rows]

    for name, facts in METRICS.items():
        if name == "tflops" and not any(tflops and tflops >= 1 for tflops in metric(name)):
            yield "GFLOP/s", metric(name), lambda tflops: format_figure(tflops * 1e3)
        elif facts.column:
            yield facts.column, metric(name), facts.show
        if name == "noise_pct":  # these two are worked out from several results, and are not stored
            yield "spread", [_spread_pct(row) for row in rows], format_percent
            yield "speed-up", [row.speedup for row in rows], format_speedup
    if any("compile" in row.result.method for row in rows):
        yield "first call", metric("first_call_us"), format_time
    own = (name for row in rows for name in row.metrics if name not in METRICS and not name.startswith("tuned."))
    for name in dict.fromkeys(own):
        yield printable(name.removeprefix("counters.")), metric(name), format_figure


def _status(row: Row) -> str:
    status = [row.result.status] if row.result.status != "ok" else []
    return ", ".join([*status, f"slow {format_figure(row.slower)}x"] if row.slower else status)


def _ties(row: Row) -> str:
    more = len(row.ties) - _NAMED_CASES
    return "; ".join(row.ties[:_NAMED_CASES]) + (f"; and {more} more" if more > 0 else "")


def _columns(rows: list[Row]) -> list[Column]:
    columns = [
        Column(heading, ["" if value is None else show(value) for value in values])
        for heading, values, show in _figures(rows)
        if any(value is not None for value in values)
    ]
    measured = [row for row in rows if row.metrics]
    sizes = [row.metrics.get("size_bytes") for row in rows]
    if any(size not in (None, row.result.axes.get("size")) for size, row in zip(sizes, rows, strict=True)):
        columns.insert(0, Column("bytes measured", [f"{size:,.0f}" if size else "" for size in sizes]))
    if columns and len({_rounds(row) for row in measured}) > 1:
        columns.append(Column("rounds", [str(_rounds(row) or "") for row in rows]))
    if columns and len({row.result.checked for row in measured}) > 1:
        columns.append(Column("checked", [("no", "yes")[row.result.checked] if row.metrics else "" for row in rows]))
    if columns and any(row.ties for row in rows):
        columns.append(Column("within noise", [printable(_ties(row)) for row in rows], numeric=False))
    statuses = [_status(row) for row in rows]
    if columns and any(statuses):
        columns.append(Column("status", statuses, numeric=False))
    return columns


def _rounds(row: Row) -> int:
    return sum(bool(result.metrics) for result in row.point.rounds) if row.metrics else 0


def gpus_of(result: Result, at_most: bool = False) -> str | None:
    """None unless the case ran on several, for which rank 0's device would not stand."""
    gpus = {(rank.host, rank.device) for rank in result.ranks if rank.device != "cpu"}
    if len(gpus) < 2:
        return None
    return f"up to {len(gpus)} GPUs" if at_most else f"{len(gpus)} GPUs"


def _facts(benchmark: Section) -> list[str]:
    facts = [f"{key.name}={label}" for key, label in benchmark.fixed.items() if key not in (HOST, DEVICE)]
    if DEVICE in benchmark.fixed:
        widest = max((row.result for row in benchmark.rows), key=lambda result: len(result.ranks))
        several = len({len(row.result.ranks) for row in benchmark.rows if row.result.ranks}) > 1
        facts.append(f"on {gpus_of(widest, at_most=several) or benchmark.fixed[DEVICE]}")
    hosts = {rank.host for row in benchmark.rows if len(row.result.ranks) > 1 for rank in row.result.ranks}
    if len(hosts) > 1:
        facts.append(f"across {abridged(sorted(hosts, key=lambda host: (len(host), host)), _NAMED_HOSTS)}")
    measured = [row for row in benchmark.rows if row.metrics]
    if len(rounds := {_rounds(row) for row in measured}) == 1 and max(rounds) > 1:
        facts.append(f"median of {max(rounds)} rounds")
    if len(checked := {row.result.checked for row in measured}) == 1:
        facts.append("checked" if checked.pop() else "not checked")
    if held := dict.fromkeys(name for row in measured for name in row.result.method.get("held", ())):
        facts.append(f"with {abridged(list(held), _NAMED_CASES)} prepared once")
    return [printable(fact) for fact in facts]


def _cases(benchmark: Section, rows: list[Row], limit: int) -> str:
    if len(rows) == len(benchmark.rows):
        return f"all {len(rows)} cases" if len(rows) > 1 else ""
    more = f"; and {len(rows) - limit} more" if len(rows) > limit else ""
    return printable("; ".join(benchmark.describe(row) for row in rows[:limit]) + more)


def split_lines(text: str) -> list[str]:
    return [printable(line.expandtabs(4)) for line in text.splitlines() if line.strip()]


def _coded_warnings(result: Result) -> Iterable[tuple[str, str]]:
    """A result that was stored without codes has its warnings told apart by their words and ranks."""
    codes = result.warning_codes
    if len(codes) != len(result.warnings):
        codes = [_FIGURE.sub(r"\1#", text) for text in result.warnings]
    return zip(codes, result.warnings, strict=True)


def _where(result: Result, ranks: list[int]) -> str:
    """Nothing for a case on one host."""
    if len({rank.host for rank in result.ranks}) < 2:
        return ""
    return (
        f" on {abridged(list(dict.fromkeys(rank.host for rank in result.ranks if rank.rank in ranks)), _NAMED_HOSTS)}"
    )


def explanation(result: Result) -> str:
    """Why it did not pass, and the ranks at fault."""
    reason = result.reason or "no reason was recorded"
    if not result.culprits:
        return reason
    ranks = ", ".join(map(str, result.culprits)) + _where(result, result.culprits)
    return f"{reason}\nAt fault: {'ranks' if len(result.culprits) > 1 else 'rank'} {ranks}"


def _group_lines(result: Result) -> list[str]:
    return [
        printable(
            f"ranks {abridged(group.ranks, _NAMED_HOSTS)}{_where(result, group.ranks)}: {format_time(group.time_us)}"
        )
        + (f", busbw {format_figure(group.busbw_gb_s)} GB/s" if group.busbw_gb_s else "")
        for group in sorted(result.groups, key=lambda group: -group.time_us)
    ]


def _step_times(benchmark: Section) -> Iterator[Note]:
    """Where each case stands for some calls of a traced step, the sum of them all."""
    steps: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in benchmark.rows:
        if type(row.result.axes.get("calls")) is int and "world_size" in row.result.axes:
            # Without `ranks`, the size of the world is what tells one call's group from another's.
            own = (*_OF_A_CALL, "host", "device", *([] if "ranks" in row.result.axes else ["world_size"]))
            others = (key for key in benchmark.varied if key.name not in own)
            steps[tuple(f"{key.name}={row.labels.get(key, '-')}" for key in others)].append(row)
    for labels, rows in steps.items():
        if type(traced := rows[0].result.axes.get("steps", 1)) is not int or traced < 1:
            yield Note("note", ",".join(labels), [f"steps={traced} is no number of steps, so no step's time is given."])
            continue
        calls = [float(str(row.result.axes["calls"])) / traced for row in rows]
        times = [count * row.metrics.get("time_us", 0) for count, row in zip(calls, rows, strict=True)]
        lacking = sum(count for count, time in zip(calls, times, strict=True) if not time)
        take = "call takes" if sum(calls) == 1 else "calls take"
        text = f"One step's {sum(calls):g} {take} {format_time(sum(times))}, one after the other"
        if any(times):
            yield Note(
                "note",
                ",".join(labels),
                [text + (f", without {lacking:g} that were not measured." if lacking else ".")],
            )


def _notes(benchmark: Section, named_cases: int) -> list[Note]:
    outcomes: dict[tuple[str, str], list[Row]] = defaultdict(list)
    slow: dict[tuple[str, str], list[float]] = defaultdict(list)
    warnings: dict[str, tuple[str, list[Row]]] = {}
    for row in benchmark.rows:
        result = row.result
        if result.status != "ok":
            outcomes[result.status, explanation(result)].append(row)
        if row.slower:
            slow[result.host, result.device].append(row.slower)
        for code, text in dict(pair for one in row.point.rounds for pair in _coded_warnings(one)).items():
            warnings.setdefault(code, (text, []))[1].append(row)

    notes = [
        Note(status, _cases(benchmark, rows, named_cases), split_lines(reason), rows)
        for (status, reason), rows in sorted(outcomes.items(), key=lambda item: item[0][0] == "skipped")
    ]
    for (host, device), ratios in slow.items():
        count = counted(len(ratios), "case")
        text = f"Takes up to {format_figure(max(ratios))} times as long as other devices of its model, in {count}."
        notes.append(Note("slow", printable(f"{host} {device}"), [text]))
    for text, rows in warnings.values():
        alike = all(any(text in one.warnings for one in row.point.rounds) for row in rows)
        example = "" if alike or len(rows) == 1 else "The first: "
        notes.append(Note("warning", _cases(benchmark, rows, named_cases), split_lines(example + text)))
    for row in benchmark.rows:
        if row.result.groups:
            notes.append(
                Note("groups", printable(benchmark.describe(row)) or "the slowest first", _group_lines(row.result))
            )
        if (trace := row.result.trace) and trace.collectives:
            heading = f"{printable(benchmark.describe(row))} in {counted(trace.calls, 'call')} on rank 0".strip()
            notes.append(Note("traced", heading, list(map(describe_calls, trace.collectives))))
    notes += _step_times(benchmark)
    if any("profiled_time_us" in row.metrics for row in benchmark.rows):
        notes.insert(0, Note("note", "", [_PROFILED]))
    return notes


def build_table(benchmark: Section, named_cases: int = _NAMED_CASES) -> Table:
    rows = benchmark.rows
    keys = []
    for key in benchmark.varied:
        cells = [printable(row.labels.get(key, "-")) for row in rows]
        keys.append(Column(printable(key.name), cells, numeric=all(cell[:1] in "-0123456789" for cell in cells)))
    return Table(printable(benchmark.name), _facts(benchmark), keys, _columns(rows), _notes(benchmark, named_cases))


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
