"""A benchmark as a table of text with notes, which the console, Markdown and the page each lay out."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from runner.metrics import METRICS, format_percent, format_speedup
from runner.report import findings
from runner.report.kernels import kernel_remarks
from runner.report.rows import DEVICE, HOST, Row, Section, x_key
from runner.report.svg import BOLD, width_of
from runner.results.credit import WITHOUT_CREDIT, how_to_accept
from runner.results.kernels import limits_of
from runner.results.records import Result
from runner.results.traced_calls import describe_calls
from runner.textfiles import printable
from runner.units import abridged, counted, format_figure, format_time
from runner.warning_codes import consequence_of

_FIGURE = re.compile(r"(ranks? \[?[\d, ]+)|\d[\d.,]*(?: ?[nµm]?s\b)?")
_NAMED_CASES = 3
_NAMED_HOSTS = 8
_CALL_AXES = ("op", "ranks", "size", "dtype", "calls")
LONG_WIDTH, CELL_PADDING = 100, 6  # in pixels on a phone, as in the CSS
_MOST_LINES = 3  # of a cell on a phone; a table that needs more stacks there
_PROFILED = "Times under a profiler are no measurement. Run again without profile mode to measure."


class Look(NamedTuple):
    """How a page lays out a column."""

    classes: str  # of its cells, for the CSS
    least_width: float  # on a phone, in pixels


class Column(NamedTuple):
    heading: str
    cells: list[str]
    numeric: bool = True
    worded: tuple[str, list[str]] | None = None  # its heading and cells on a page, if they are others

    @property
    def on_page(self) -> "Column":
        return Column(*self.worded, self.numeric) if self.worded else self

    @property
    def look(self) -> Look:
        """The layout on a page. Only a long column may wrap, or a browser would break figures to spare a name."""
        bold_words = (BOLD * width_of(word) for word in self.heading.split())
        width = max([0, *bold_words, *map(width_of, set(self.cells))])
        classes = ([] if self.numeric else ["text"]) + (["long"] if width > LONG_WIDTH else [])
        return Look(" ".join(classes), max(min(width, LONG_WIDTH), width / _MOST_LINES) + CELL_PADDING)


class Note(NamedTuple):
    """A remark below a table, about some of its cases."""

    label: str  # a status, `slow`, `warning`, `note`, `fit`, `groups`, `traced`, `kernels` or `finding`
    cases: str
    lines: list[str]
    rows: Sequence[Row] = ()  # the cases that ended with this status

    @property
    def failed(self) -> bool:
        return any(row.result.failed for row in self.rows)


class Table(NamedTuple):
    name: str
    facts: list[str]  # what all rows share
    keys: list[Column]
    figures: list[Column]  # none where nothing was measured
    notes: list[Note]


def describe_change(ratio: float) -> str:
    """Say a new time over an old one in words, as in `78 times slower` or `1.5 times faster`."""
    factor = max(ratio, 1 / ratio)
    times = f"{factor:,.0f}" if factor >= 10 else f"{factor:.3g}"
    return "about as fast" if times == "1" else f"{times} times {'slower' if ratio > 1 else 'faster'}"


def speedup_column(heading: str, speedups: Sequence[float | None]) -> Column:
    """A column of speed-ups. A page says a slowdown in words, since 0.0128x is easily misread."""
    cells = [format_speedup(speedup) if speedup else "" for speedup in speedups]
    words = [
        describe_change(1 / speedup) if speedup and speedup < 0.995 else cell
        for speedup, cell in zip(speedups, cells, strict=True)
    ]
    return Column(heading, cells, worded=(heading, words))


def what_was_seen(warning: str) -> str:
    """A warning's first sentence, for a cell. The rest is advice."""
    return warning.partition(". ")[0]


def filled(columns: Iterable[Column]) -> list[Column]:
    """The columns that are not empty."""
    return [column for column in columns if any(column.cells)]


def _spread_pct(row: Row) -> float | None:
    """How far apart the rounds lie, which the noise within one round does not show."""
    if len(row.point.rounds) == 1:
        return None
    times = [result.metrics["time_us"] for result in row.point.rounds if "time_us" in result.metrics]
    median = row.metrics.get("time_us")
    return 100 * (max(times) - min(times)) / median if len(times) > 1 and median else None


def _figures(rows: list[Row]) -> Iterator[Column]:
    """Yield each column of figures that a table may have."""

    def cells(name: str, show: Callable[[float], str]) -> list[str]:
        return [show(row.metrics[name]) if name in row.metrics else "" for row in rows]

    for name, metric in METRICS.items():
        values = [row.metrics[name] for row in rows if name in row.metrics]
        if metric.column and values and (name != "spill_bytes" or any(values)):
            column = Column(metric.column, cells(name, metric.show))
            if name == "tflops" and max(values) < 1:
                column = Column("GFLOP/s", cells(name, lambda tflops: format_figure(tflops * 1e3)))
            on_page = rows[0].units[name]
            yield column._replace(worded=(str(on_page.column), cells(name, on_page.show)))
        if name == "noise_pct":  # these two are worked out from several results, and are not stored
            yield Column("spread", ["" if pct is None else format_percent(pct) for pct in map(_spread_pct, rows)])
            yield speedup_column("speed-up", [row.speedup for row in rows])
    if any("compile" in row.result.method for row in rows):
        yield Column("first call", cells("first_call_us", format_time))
    nsight_columns, left_out = findings.columns([row.result for row in rows])
    for name, heading, show in nsight_columns:
        yield Column(heading, cells(name, show))
    own = (name for row in rows for name in row.metrics if name not in METRICS and not name.startswith("tuned."))
    for name in dict.fromkeys(name for name in own if name not in left_out):
        yield Column(printable(name.removeprefix("counters.")), cells(name, format_figure))


def _statuses(rows: list[Row], say_slow: Callable[[float], str]) -> list[str]:
    def status(row: Row) -> str:
        parts = [row.result.status] if row.result.status != "ok" else []
        return ", ".join([*parts, say_slow(row.slower)] if row.slower else parts)

    return list(map(status, rows))


def _checked(row: Row) -> str:
    if not row.metrics:
        return ""
    return "yes" if row.result.checked else "no"


def _ties(row: Row) -> str:
    more = len(row.ties) - _NAMED_CASES
    return "; ".join(row.ties[:_NAMED_CASES]) + (f"; and {more} more" if more > 0 else "")


def _round_count(row: Row) -> int:
    """The number of rounds that gave a row its figures."""
    return sum(bool(result.metrics) for result in row.point.rounds) if row.metrics else 0


def _columns(rows: list[Row]) -> list[Column]:
    """The columns of figures. One that would be empty, or would tell nothing, is left out."""
    columns = filled(_figures(rows))
    measured = [row for row in rows if row.metrics]
    sizes = [row.metrics.get("size_bytes") for row in rows]
    if any(size not in (None, row.result.axes.get("size")) for size, row in zip(sizes, rows, strict=True)):
        columns.insert(0, Column("bytes measured", [f"{size:,.0f}" if size else "" for size in sizes]))
    if not columns:
        return []
    limits = ["".join(map(limits_of, row.result.kernels)) if "occupancy_pct" in row.metrics else "" for row in rows]
    if any(limits):
        columns.append(Column("bound by", list(map(printable, limits)), numeric=False))
    if len({_round_count(row) for row in measured}) > 1:
        columns.append(Column("rounds", [str(_round_count(row) or "") for row in rows]))
    if len({row.result.checked for row in measured}) > 1:
        columns.append(Column("checked", [_checked(row) for row in rows]))
    if any(row.ties for row in rows):
        columns.append(Column("within noise", [printable(_ties(row)) for row in rows], numeric=False))
    if any(statuses := _statuses(rows, lambda ratio: f"slow {format_figure(ratio)}x")):
        words = _statuses(rows, lambda ratio: f"{describe_change(ratio)} than its peers")
        columns.append(Column("status", statuses, numeric=False, worded=("status", words)))
    return columns


def gpus_of(result: Result, at_most: bool = False) -> str | None:
    """Count the GPUs of a case that ran on several, for which rank 0's device would not stand. Otherwise None."""
    gpus = {(rank.host, rank.device) for rank in result.ranks if rank.device != "cpu"}
    if len(gpus) < 2:
        return None
    return f"up to {len(gpus)} GPUs" if at_most else f"{len(gpus)} GPUs"


def _facts(section: Section) -> list[str]:
    """What all rows of a table share, for its heading."""
    facts = [f"{key.name}={label}" for key, label in section.fixed.items() if key not in (HOST, DEVICE)]
    if DEVICE in section.fixed:
        widest = max((row.result for row in section.rows), key=lambda result: len(result.ranks))
        several = len({len(row.result.ranks) for row in section.rows if row.result.ranks}) > 1
        facts.append(f"on {gpus_of(widest, at_most=several) or section.fixed[DEVICE]}")
    hosts = {rank.host for row in section.rows if len(row.result.ranks) > 1 for rank in row.result.ranks}
    if len(hosts) > 1:
        facts.append(f"across {abridged(sorted(hosts, key=lambda host: (len(host), host)), _NAMED_HOSTS)}")
    measured = [row for row in section.rows if row.metrics]
    rounds = {_round_count(row) for row in measured}
    if len(rounds) == 1 and max(rounds) > 1:
        facts.append(f"median of {max(rounds)} rounds")
    checked = {row.result.checked for row in measured}
    if len(checked) == 1:
        facts.append("checked" if checked.pop() else "not checked")
    if held := dict.fromkeys(name for row in measured for name in row.result.method.get("held", ())):
        facts.append(f"with {abridged(list(held), _NAMED_CASES)} prepared once")
    if section.is_cut:
        facts.append("only the first candidates of the ranking")
    return [printable(fact) for fact in facts]


def _name_cases(section: Section, rows: list[Row], limit: int) -> str:
    """Say which of a section's cases a note is about, naming at most `limit`."""
    if len(rows) == len(section.rows):
        return f"all {len(rows)} cases" if len(rows) > 1 else ""
    more = f"; and {len(rows) - limit} more" if len(rows) > limit else ""
    return printable("; ".join(section.describe(row) for row in rows[:limit]) + more)


def split_lines(text: str) -> list[str]:
    """The lines of a text that are not blank, made safe to print."""
    return [printable(line.expandtabs(4)) for line in text.splitlines() if line.strip()]


def _coded_warnings(result: Result) -> Iterable[tuple[str, str]]:
    """Pair each warning's text with its code.

    A result from before there were codes has its warnings told apart by their words and ranks.
    """
    codes = result.warning_codes
    if len(codes) != len(result.warnings):
        codes = [_FIGURE.sub(r"\1#", text) for text in result.warnings]
    return zip(codes, result.warnings, strict=True)


def _on_hosts(result: Result, ranks: list[int]) -> str:
    """Name the hosts of these ranks, as in ` on node1, node2`. It is empty for a case on one host."""
    if len({rank.host for rank in result.ranks}) < 2:
        return ""
    hosts = dict.fromkeys(rank.host for rank in result.ranks if rank.rank in ranks)
    return f" on {abridged(list(hosts), _NAMED_HOSTS)}"


def explanation(result: Result) -> str:
    """Say why a case did not pass, and which ranks were at fault."""
    reason = result.reason or "no reason was recorded"
    if not result.culprits:
        return reason
    ranks = ", ".join(map(str, result.culprits)) + _on_hosts(result, result.culprits)
    return f"{reason}\nAt fault: {'ranks' if len(result.culprits) > 1 else 'rank'} {ranks}"


def _outcome_notes(section: Section, named_cases: int) -> Iterator[Note]:
    """A note for each reason that cases failed for, and then for each that they were skipped for."""
    outcomes: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in section.rows:
        if row.result.status != "ok":
            outcomes[row.result.status, explanation(row.result)].append(row)
    for status, reason in sorted(outcomes, key=lambda outcome: outcome[0] == "skipped"):
        rows = outcomes[status, reason]
        yield Note(status, _name_cases(section, rows, named_cases), split_lines(reason), rows)


def _slow_device_notes(section: Section) -> Iterator[Note]:
    slow: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row in section.rows:
        if row.slower:
            slow[row.result.host, row.result.device].append(row.slower)
    for (host, device), ratios in slow.items():
        count = counted(len(ratios), "case")
        text = f"Takes up to {format_figure(max(ratios))} times as long as other devices of its model, in {count}."
        yield Note("slow", printable(f"{host} {device}"), [text])


def _what_follows(code: str, rows: list[Row]) -> list[str]:
    """The line that says what a warning has cost these cases, or would have."""
    if all(any(code in result.accepted for result in row.point.rounds) for row in rows):
        return ["The benchmark accepts this."]
    if consequence_of(code) in WITHOUT_CREDIT and any(row.metrics for row in rows):
        return [f"So the time earns no speed-up, win or met requirement. {how_to_accept([code])}"]
    return []


def _warning_notes(section: Section, named_cases: int) -> Iterator[Note]:
    """A note for each warning code, with the text that its first case has. One that made an error has that note."""
    first_texts: dict[str, str] = {}
    warned: dict[str, list[Row]] = defaultdict(list)
    for row in section.rows:
        texts: dict[str, str] = {}
        for result in row.point.rounds:
            texts.update(_coded_warnings(result))
        for code, text in texts.items():
            if text not in (row.result.reason or ""):
                first_texts.setdefault(code, text)
                warned[code].append(row)
    for code, rows in warned.items():
        text = first_texts[code]
        is_shared = all(any(text in result.warnings for result in row.point.rounds) for row in rows)
        if len(rows) > 1 and not is_shared:
            text = f"The first: {text}"
        yield Note("warning", _name_cases(section, rows, named_cases), [*split_lines(text), *_what_follows(code, rows)])


def _group_lines(result: Result) -> list[str]:
    """A line for each of the groups that ran at the same time, the slowest first."""
    lines = []
    for group in sorted(result.groups, key=lambda group: -group.time_us):
        ranks = abridged(group.ranks, _NAMED_HOSTS) + _on_hosts(result, group.ranks)
        line = printable(f"ranks {ranks}: {format_time(group.time_us)}")
        if group.busbw_gb_s:
            line += f", busbw {format_figure(group.busbw_gb_s)} GB/s"
        lines.append(line)
    return lines


def _group_and_trace_notes(section: Section) -> Iterator[Note]:
    for row in section.rows:
        result = row.result
        if result.groups:
            yield Note("groups", printable(section.describe(row)) or "the slowest first", _group_lines(result))
        if result.trace and result.trace.collectives:
            heading = f"{printable(section.describe(row))} in {counted(result.trace.calls, 'call')} on rank 0".strip()
            yield Note("traced", heading, list(map(describe_calls, result.trace.collectives)))


def _step_time(rows: list[Row]) -> str | None:
    """Add up the times of the cases that stand for the calls of one traced step. None if none was measured."""
    steps = rows[0].result.axes.get("steps", 1)
    if type(steps) is not int or steps < 1:
        return f"steps={steps} is no number of steps, so no step's time is given."
    calls = [float(str(row.result.axes["calls"])) / steps for row in rows]
    times = [count * row.metrics.get("time_us", 0) for count, row in zip(calls, rows, strict=True)]
    if not any(times):
        return None
    take = "call takes" if sum(calls) == 1 else "calls take"
    text = f"One step's {sum(calls):g} {take} {format_time(sum(times))}, one after the other"
    if unmeasured := sum(count for count, time in zip(calls, times, strict=True) if not time):
        text += f", without {unmeasured:g} that were not measured"
    return f"{text}."


def _step_notes(section: Section) -> Iterator[Note]:
    """Give the time of a whole step, where each case stands for some of the calls of a traced one."""
    steps: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in section.rows:
        axes = row.result.axes
        if type(axes.get("calls")) is not int or "world_size" not in axes:
            continue
        of_the_call = {*_CALL_AXES, "host", "device"}
        if "ranks" not in axes:  # then the size of the world is what tells one call's group from another's
            of_the_call.add("world_size")
        others = (key for key in section.varied if key.name not in of_the_call)
        steps[tuple(f"{key.name}={row.labels.get(key, '-')}" for key in others)].append(row)
    for labels, rows in steps.items():
        if text := _step_time(rows):
            yield Note("note", ",".join(labels), [text])


def _nsight_notes(section: Section, limit: int) -> Iterator[Note]:
    """The kernels that Nsight Compute saw in each case, and its first findings. A short table explains only one."""
    is_short = limit <= _NAMED_CASES
    for row in section.rows:
        case = section.describe(row)
        if lines := findings.kernel_lines(row.result):
            yield Note("kernels", printable(case) or "as Nsight saw them", list(map(printable, lines)))
        for index, (heading, text) in enumerate(findings.finding_lines(row.result, limit)):
            lines = [printable(text)] if index == 0 or not is_short else []
            yield Note("finding", printable(f"{case}: {heading}" if case else heading), lines)
    rest_in = "report.html" if is_short else "results.jsonl"
    for text in findings.advice([row.result for row in section.rows], limit, rest_in):
        yield Note("note", "", [text])


def _fit_notes(section: Section) -> Iterator[Note]:
    """Give the latency and the bandwidth of each series of a collective."""
    for fit, row in {row.fit: row for row in section.rows if row.fit}.items():
        series = row.describe([key for key in section.varied if key != x_key(row.result)])
        yield Note("fit", printable(series), list(map(printable, fit.lines())))


def _sanitizer_notes(section: Section, named_cases: int) -> Iterator[Note]:
    """Say what `ok` means for the cases that ran under compute-sanitizer."""
    clean: dict[str, list[Row]] = defaultdict(list)
    for row in section.rows:
        method = row.result.method
        if row.result.status == "ok" and "sanitizer" in method:
            clean[" ".join([method["sanitizer"], *method.get("sanitizer_args", ())])].append(row)
    for tool, rows in clean.items():
        text = f"compute-sanitizer's {printable(tool)} found no error. The answer was not checked."
        yield Note("note", _name_cases(section, rows, named_cases), [text])


def _notes(section: Section, named_cases: int) -> list[Note]:
    notes = list(_sanitizer_notes(section, named_cases))
    if any("profiled_time_us" in row.metrics for row in section.rows):
        notes.append(Note("note", "", [_PROFILED]))
    notes += _outcome_notes(section, named_cases)
    notes += _slow_device_notes(section)
    notes += _warning_notes(section, named_cases)
    notes += _group_and_trace_notes(section)
    notes += _step_notes(section)
    notes += _nsight_notes(section, named_cases)
    notes += _fit_notes(section)
    for label, rows, lines in kernel_remarks(section):
        notes.append(Note(label, _name_cases(section, rows, named_cases), list(map(printable, lines))))
    return notes


def build_table(section: Section, named_cases: int = _NAMED_CASES) -> Table:
    """Make the table of a benchmark. A note names at most `named_cases` of the cases that it is about."""
    rows = section.rows
    keys = []
    for key in section.varied:
        cells = [printable(row.labels.get(key, "-")) for row in rows]
        is_numeric = all(cell[:1] in "-0123456789" for cell in cells)
        keys.append(Column(printable(key.name), cells, is_numeric))
    return Table(printable(section.name), _facts(section), keys, _columns(rows), _notes(section, named_cases))
