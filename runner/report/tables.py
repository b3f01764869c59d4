"""A benchmark as a table of text with notes, which the console, Markdown and the page each lay out."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from runner.report.rows import DEVICE, HOST, Benchmark, Row
from runner.units import format_figure, format_time

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_FIGURE = re.compile(r"(ranks? \[?[\d, ]+)|\d[\d.,]*(?: ?[nµm]?s\b)?")
_NAMED_CASES = 3
_PROFILED = "Times under a profiler are no measurement. Run again without profile mode to measure."


class Column(NamedTuple):
    heading: str
    cells: list[str]
    numeric: bool = True


class Note(NamedTuple):
    label: str  # a status, `slow`, `warning` or `note`
    cases: str
    lines: list[str]

    @property
    def failed(self) -> bool:
        return self.label not in ("skipped", "slow", "warning", "note")


class Table(NamedTuple):
    name: str
    facts: list[str]  # what all rows share
    keys: list[Column]
    figures: list[Column]  # none where nothing was measured
    notes: list[Note]


def printable(text: str) -> str:
    """One line, with control characters spelled out so that no terminal acts on them."""
    return text if text.isprintable() else _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _scaled(number: float, base: int, units: tuple[str, ...]) -> str:
    power = max((power for power in range(len(units)) if number >= base**power), default=0)
    return f"{format_figure(number / base**power)} {units[power]}".rstrip()


def _percent(number: float) -> str:
    return f"{number:.1f}%"


def _memory(size_bytes: float) -> str:
    return f"{size_bytes:g} B" if size_bytes < 1024 else _scaled(size_bytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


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

    yield "time", metric("time_us"), format_time
    yield "profiled time", metric("profiled_time_us"), format_time
    yield "noise", metric("noise_pct"), _percent
    yield "spread", [_spread_pct(row) for row in rows], _percent
    yield "speed-up", [row.speedup for row in rows], lambda ratio: f"{format_figure(ratio)}x"
    yield "algbw GB/s", metric("algbw_gb_s"), format_figure
    yield "busbw GB/s", metric("busbw_gb_s"), format_figure
    yield "GB/s", metric("bandwidth_gb_s"), format_figure
    yield "of peak", metric("bandwidth_pct"), _percent
    if any(tflops and tflops >= 1 for tflops in metric("tflops")):
        yield "TFLOP/s", metric("tflops"), format_figure
    else:
        yield "GFLOP/s", metric("tflops"), lambda tflops: format_figure(tflops * 1e3)
    yield "items/s", metric("items_per_s"), lambda rate: _scaled(rate, 1000, ("", "k", "M", "G", "T"))
    yield "skew", metric("skew_us"), lambda skew: format_time(skew) if skew else "0"
    yield "memory", metric("memory_bytes"), _memory
    for name in dict.fromkeys(name for row in rows for name in row.metrics if name.startswith("counters.")):
        yield printable(name.removeprefix("counters.")), metric(name), format_figure


def _status(row: Row) -> str:
    status = [row.result.status] if row.result.status != "ok" else []
    return ", ".join([*status, f"slow {format_figure(row.slower)}x"] if row.slower else status)


def _columns(rows: list[Row]) -> list[Column]:
    columns = [
        Column(heading, ["" if value is None else show(value) for value in values])
        for heading, values, show in _figures(rows)
        if any(value is not None for value in values)
    ]
    measured = [row for row in rows if row.metrics]
    if columns and len({_rounds(row) for row in measured}) > 1:
        columns.append(Column("rounds", [str(_rounds(row) or "") for row in rows]))
    if columns and len({row.result.checked for row in measured}) > 1:
        columns.append(Column("checked", [("no", "yes")[row.result.checked] if row.metrics else "" for row in rows]))
    statuses = [_status(row) for row in rows]
    if columns and any(statuses):
        columns.append(Column("status", statuses, numeric=False))
    return columns


def _rounds(row: Row) -> int:
    return sum(bool(result.metrics) for result in row.point.rounds) if row.metrics else 0


def _facts(benchmark: Benchmark) -> list[str]:
    facts = [f"{key.name}={label}" for key, label in benchmark.fixed.items() if key not in (HOST, DEVICE)]
    if DEVICE in benchmark.fixed:
        facts.append(f"on {benchmark.fixed[DEVICE]}")
    measured = [row for row in benchmark.rows if row.metrics]
    if len(rounds := {_rounds(row) for row in measured}) == 1 and max(rounds) > 1:
        facts.append(f"median of {max(rounds)} rounds")
    if len(checked := {row.result.checked for row in measured}) == 1:
        facts.append("checked" if checked.pop() else "not checked")
    return [printable(fact) for fact in facts]


def _cases(benchmark: Benchmark, rows: list[Row], limit: int) -> str:
    if len(rows) == len(benchmark.rows):
        return f"all {len(rows)} cases" if len(rows) > 1 else ""
    more = f"; and {len(rows) - limit} more" if len(rows) > limit else ""
    return printable("; ".join(benchmark.describe(row) for row in rows[:limit]) + more)


def _lines(text: str) -> list[str]:
    return [printable(line.expandtabs(4)) for line in text.splitlines() if line.strip()]


def _notes(benchmark: Benchmark, named_cases: int) -> list[Note]:
    outcomes: dict[tuple[str, str], list[Row]] = defaultdict(list)
    slow: dict[tuple[str, str], list[float]] = defaultdict(list)
    warnings: dict[str, tuple[str, list[Row]]] = {}
    for row in benchmark.rows:
        result = row.result
        if result.status != "ok":
            ranks = ", ".join(map(str, result.culprits))
            blame = f"\nAt fault: rank{'s' * (len(result.culprits) > 1)} {ranks}" if ranks else ""
            outcomes[result.status, (result.reason or "no reason was recorded") + blame].append(row)
        if row.slower:
            slow[result.host, result.device].append(row.slower)
        # Warnings that differ only in their figures are one warning, unless they name different ranks.
        texts = [text for one in row.point.rounds for text in one.warnings]
        for pattern, text in {_FIGURE.sub(r"\1#", text): text for text in texts}.items():
            warnings.setdefault(pattern, (text, []))[1].append(row)

    notes = [
        Note(status, _cases(benchmark, rows, named_cases), _lines(reason))
        for (status, reason), rows in sorted(outcomes.items(), key=lambda item: item[0][0] == "skipped")
    ]
    for (host, device), ratios in slow.items():
        count = f"{len(ratios)} case{'s' * (len(ratios) > 1)}"
        text = f"Takes up to {format_figure(max(ratios))} times as long as other devices of its model, in {count}."
        notes.append(Note("slow", printable(f"{host} {device}"), [text]))
    for text, rows in warnings.values():
        alike = all(any(text in one.warnings for one in row.point.rounds) for row in rows)
        example = "" if alike or len(rows) == 1 else "The first: "
        notes.append(Note("warning", _cases(benchmark, rows, named_cases), _lines(example + text)))
    if any("profiled_time_us" in row.metrics for row in benchmark.rows):
        notes.insert(0, Note("note", "", [_PROFILED]))
    return notes


def build_table(benchmark: Benchmark, named_cases: int = _NAMED_CASES) -> Table:
    rows = benchmark.rows
    keys = []
    for key in benchmark.varied:
        cells = [printable(row.labels.get(key, "-")) for row in rows]
        keys.append(Column(printable(key.name), cells, numeric=all(cell[:1] in "-0123456789" for cell in cells)))
    return Table(printable(benchmark.name), _facts(benchmark), keys, _columns(rows), _notes(benchmark, named_cases))
