"""Parse the table that nccl-tests prints, through whatever launchers and NCCL have mixed into it."""

import re
from typing import NamedTuple

from runner.errors import ConfigError, shorten
from runner.importers.imported import limit_results
from runner.importers.nccl_tests.log import (
    IN_PLACE,
    OUT_OF_PLACE,
    Invocation,
    Log,
    LogRank,
    LogRow,
    Timing,
    binary_in,
    nccl_version,
    read_figure,
)

_MAX_LINE = 2000  # longer ones are someone else's
MAX_LINES = 2_000_000
MAX_RANK_LINES = 500_000
_TYPES = r"u?int(?:8|32|64)|half|float|double|bfloat16|f8e4m3|f8e5m2|char|int"
_REDOPS = r"sum|prod|max|min|avg|mulsum|none"
_NOT_FIGURES = ("n/a", "inf", "nan", "-nan")
_NOISE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\[\d+,\d+\](?:\[[^\]]*\])?<std(?:out|err)>:|\[rank\d+\]:|[\ufeff\0]")
_DEBUG = re.compile(r"(?<!\S)(\S*?):\d+:\d+ \[\d+\] (?:\S+ )?NCCL (?:INFO|WARN|TRACE|CALL)")
_GLUED = re.compile(rf"-1|N/A|\d+e[+-]\d\d|0|\d+|{_REDOPS}|{_TYPES}")
_ROW = re.compile(r"(?<![\w.,-])(\d{1,19})\s+(\d{1,19})\s+([a-z]\w*)(?!\S)")
_LATER_ROW = re.compile(rf" \d{{1,19}} \d{{1,19}} (?:{_TYPES}) (?:{_REDOPS}|-?\d).*")
_HEADER = re.compile(r"(?<!\w)(size\s+count|bytes\s+N)\s+type\s.*busbw.*")
_RANK = re.compile(
    r"Rank\s+(\d{1,7})\s+(?:Group\s+(\d{1,7})\s+)?(?:Pid\s+\d+\s+on\s+(\S+)|uses)\s+device\s+(\d{1,4})\s+\[\S*\]\s*(.*)"
)
_FAILURE = re.compile(r"Test (?:NCCL |CUDA )?failure.*|Test timeout.*")
_VERDICT = re.compile(r"Out of bounds values\s*:\s*(\d+)\s+(OK|FAILED)")
_TOO_SLOW = re.compile(r"Avg bus bandwidth\s*:\s*\S+\s+FAILED")
_COLUMNS = ("time", "algbw", "busbw", "#wrong", "error", "res", "i_min", "i_max", "i_p99", "i_cv%")


class _Columns(NamedTuple):
    """The layout of the table's rows."""

    has_root: bool
    placements: dict[str, list[str]]  # each one's column names, in the order printed
    to_us: float = 1.0


def _assumed_columns(cells: list[str]) -> _Columns:
    """Guess the layout of rows that were copied without their header.

    A wrong guess shifts a column, which then fails the check of the bandwidth.
    """
    has_root = len(cells) > 8
    check = "error" if re.fullmatch(r"0e\+00|\de-\d+", cells[-1] if cells else "") else "#wrong"
    names = ["time", "algbw", "busbw", check]
    return _Columns(has_root, {OUT_OF_PLACE: names, IN_PLACE: names})


def _setting(line: str, name: str) -> int | None:
    """The number after `name` in the line of settings that opens a log."""
    match = re.search(rf"(?<!warmup )(?<!agg )\b{name}:? (\d{{1,19}})", line)
    return int(match[1]) if match else None


class _Reader:
    """A parser that is fed a log line by line, and builds `log`."""

    def __init__(self) -> None:
        self.log = Log([Invocation()])
        self.columns: _Columns | None = None
        self.order = [OUT_OF_PLACE, IN_PLACE]
        self.prefix = ""  # what the launcher puts before rank 0's lines
        self.pending: tuple[LogRow, list[str]] | None = None  # a row that other output has broken into
        self.row_count = self.rank_count = 0
        self.hosts: set[str] = set()

    @property
    def invocation(self) -> Invocation:
        return self.log.invocations[-1]

    def read(self, line: str, place: str) -> None:
        """Take in one line. `place` is its file and number, for messages."""
        line = " ".join(_NOISE.sub(" ", line[:_MAX_LINE]).split())
        line = self._without_debug(line)
        if failure := _FAILURE.search(line):
            self.invocation.failure = self.invocation.failure or failure[0].strip()
            line = re.sub(r"\S+( pid \d+)?: $", "", line[: failure.start()])  # its host, which may follow half a row
        if not self._read_comment(line, place):
            self._read_cells(line, place)

    def _read_cells(self, line: str, place: str) -> None:
        """Take in a line that may begin a row, or go on with one that other output has broken into."""
        if self.prefix.endswith(":"):
            line = line.replace(f"{self.prefix} ", " ")
        for match in _ROW.finditer(line):
            size, count, dtype = match.groups()
            rest = line[match.end() :].split()
            if re.fullmatch(_TYPES, dtype):
                if "#" not in line[: match.start()].split():
                    self._begin_row(LogRow(place, int(size), int(count), dtype, None, None, {}))
                    self._continue_row(rest)
                return
            if self.columns and sum(bool(read_figure(cell)) for cell in rest) >= 6:
                raise ConfigError(f"{place}: {shorten(dtype)} is not a type of nccl-tests")
        cells = line.split()
        prefix_words = len(self.prefix.split())
        if 0 < prefix_words < len(cells) and not read_figure(cells[0]):
            cells = cells[prefix_words:]  # a prefix that changes, such as a time stamp
        if self.pending and cells and all(_is_cell(cell) for cell in cells[:3]):
            self._continue_row(cells)
        elif self.columns and _looks_like_figures(cells):
            raise ConfigError(f"{place}: these figures belong to no row. The log is damaged, or holds several jobs")

    def _without_debug(self, line: str) -> str:
        """Take NCCL's debug output out of a line, and note the version and the variables that it tells.

        A debug line can start in the middle of a row, with its host's name glued to the last cell. A row can also start
        in the middle of a debug line.
        """
        if version := re.search(r"NCCL version (\d+\.\d+\.\d+)", line):
            self.log.versions["nccl"] = version[1]
            line = line if _DEBUG.search(line) else line[: version.start()]
        if not (debug := _DEBUG.search(line)):
            return line
        if variable := re.search(r"NCCL INFO (NCCL_\w+) set by environment to (\S+)", line):
            self.log.variables[variable[1]] = variable[2].removesuffix(".")
        before, word = line[: debug.start()], debug[1]
        later_row = _LATER_ROW.search(line, debug.end())
        after = f" {later_row[0]}" if later_row else ""
        if not _ROW.search(before):
            return after.strip()
        for start in range(len(word) + 1):
            if word[start:] in self.hosts:
                return before + word[:start] + after
        glued = _GLUED.match(word)
        return before + (glued[0] if glued else "") + after

    def _next_invocation(self, needed: bool) -> None:
        """End the pending row, and begin another invocation if one is `needed`."""
        self.end_row()
        if needed:
            self.log.invocations.append(Invocation())

    def _read_comment(self, line: str, place: str) -> bool:
        """Take in a line of the header or the footer. Return False if it is neither."""
        if binary := binary_in(line):
            if "concluded" in line:
                self.invocation.binary = self.invocation.binary or binary
            elif "test starting" in line or re.search(r"\s-[a-zA-Z]", line):  # the latter is an echoed command
                self._next_invocation(bool(self.invocation.rows))
                self.invocation.binary = binary
        elif "nThread" in line and "minBytes" in line:
            self._next_invocation(bool(self.invocation.rows))
            self.invocation.ranks.clear()
            self.invocation.first_size = _setting(line, "minBytes")
            self.invocation.step = _setting(line, "step")
            self.invocation.step_multiplies = "(factor)" in line
            self.invocation.iterations = _setting(line, "iters")
            self.invocation.graph = bool(_setting(line, "graph"))
        elif rank := _RANK.search(line):
            self._next_invocation(bool(self.invocation.rows) and self.invocation.passed is not None)
            self._add_rank(rank, place)
        elif len(order := re.findall(f"{OUT_OF_PLACE}|{IN_PLACE}", line)) == 2 and len(set(order)) == 2:
            self.order = order
        elif header := _HEADER.search(line):
            self._next_invocation(bool(self.invocation.rows) and self.invocation.passed is not None)
            self.prefix = line[: header.start()].strip().removesuffix("#").strip()
            self.columns = self._read_header(header[0].split(), place)
        elif verdict := _VERDICT.search(line):
            self.end_row()
            self.invocation.passed = verdict[2] == "OK"
        elif _TOO_SLOW.search(line):
            self.invocation.too_slow = True
        elif versions := re.search(r"nccl-tests version (\S+).*nccl-library=(\d{1,9})", line):
            self.log.versions |= {"nccl-tests": versions[1], "nccl": nccl_version(int(versions[2]))}
        else:
            return False
        return True

    def _add_rank(self, line: re.Match[str], place: str) -> None:
        self.rank_count += 1
        if self.rank_count > MAX_RANK_LINES:
            raise ConfigError(f"{place}: the log lists more than {MAX_RANK_LINES:,} ranks. Import it in parts")
        rank, group, host, device, model = line.groups(default="")
        self.hosts.add(host)
        self.invocation.ranks[int(rank)] = LogRank(int(group or 0), host, int(device), model.strip())

    def _read_header(self, names: list[str], place: str) -> _Columns:
        """Work out the layout from the columns' names. Each placement has a group of them that starts with `time`."""
        if "cputime" in names:
            raise ConfigError(f"{place}: with -C, nccl-tests prints CPU time and not the op's. Run it without -C")
        starts = [index for index, name in enumerate(names) if name == "time"]
        groups = [names[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]
        # Other output may run into the header. A column of a fork's own stands in both groups.
        groups = [group for number, group in enumerate(groups) if not number or "busbw" in group]
        shared = set.intersection(*map(set, groups)) if len(groups) > 1 else set(_COLUMNS)
        groups = [[name for name in dict.fromkeys(group) if name in shared] for group in groups]
        if len(groups) not in (1, 2) or any(group[:3] != ["time", "algbw", "busbw"] for group in groups):
            raise ConfigError(f"{place}: the header lacks the columns time, algbw and busbw")
        in_ms = names[0] == "bytes"  # NCCL 1
        return _Columns(
            has_root="root" in names[: starts[0]],
            placements=dict(zip(self.order, groups, strict=False)),
            to_us=1000.0 if in_ms else 1.0,
        )

    def _begin_row(self, row: LogRow) -> None:
        self._next_invocation(self.invocation.passed is not None)
        self.pending = (row, [])
        self.row_count += 1
        limit_results(self.row_count, row.place)

    def _continue_row(self, more: list[str]) -> None:
        """Add cells to the pending row, and store it once it has all its columns."""
        assert self.pending
        row, cells = self.pending
        cells += more
        if cells and re.fullmatch(_REDOPS, cells[0]):
            row = row._replace(redop=cells.pop(0))
        self.pending = (row, cells)
        columns = self.columns or _assumed_columns(cells)
        if columns.has_root and cells:
            if not re.fullmatch(r"-?\d{1,7}", cells[0], re.ASCII):
                raise ConfigError(f"{row.place}: {shorten(cells[0])} is not a root")
            row, cells = row._replace(root=int(cells[0])), cells[1:]
            self.pending = (row, self.pending[1])
        if len(cells) < sum(map(len, columns.placements.values())):
            return
        remaining = iter(cells)
        timings = {
            placement: _timing(dict(zip(names, remaining, strict=False)), columns.to_us, row.place)
            for placement, names in columns.placements.items()
        }
        if read_figure(next(remaining, "")):
            raise ConfigError(f"{row.place}: the row has more figures than the table has columns")
        self.invocation.rows.append(row._replace(timings=timings))
        self.pending = None

    def end_row(self) -> None:
        """Store the pending row, if there is one, as a row that breaks off."""
        if self.pending:
            self.invocation.rows.append(self.pending[0])
            self.pending = None


def _is_cell(text: str) -> bool:
    return bool(read_figure(text) or re.fullmatch(rf"N/A|-1|{_REDOPS}", text))


def _looks_like_figures(cells: list[str]) -> bool:
    decimals = sum("." in cell and bool(read_figure(cell)) for cell in cells)
    return decimals >= 4 and len(cells) >= 6 and all(map(_is_cell, cells[-6:]))


def _timing(cells: dict[str, str], to_us: float, place: str) -> Timing:
    """Parse the cells of one placement, given by their columns' names."""
    figures = {name: read_figure(text) for name, text in cells.items()}
    for name, text in cells.items():
        if figures[name] is None and (name in ("time", "algbw", "busbw") or text.lower() not in _NOT_FIGURES):
            raise ConfigError(f"{place}: {name} is {shorten(text)}, which is not a number")
    time = figures["time"]
    assert time is not None

    def error_figure(*names: str) -> float | None:
        """The figure in the first of these columns that is filled. A NaN counts as infinite."""
        for name in names:
            if cells.get(name, "N/A").upper() != "N/A":
                figure = figures[name]
                return figure.value if figure else float("inf")
        return None

    return Timing(time.scaled(to_us), figures["busbw"], error_figure("#wrong"), error_figure("error", "res"))


def read_table(text: str, name: str) -> Log:
    """Parse a text log. `name` is the file's, for messages."""
    if text.count("\n") > MAX_LINES:
        raise ConfigError(f"{name} has more than {MAX_LINES:,} lines. Take out those that are not nccl-tests'")
    reader = _Reader()
    number, counted_to = 1, 0
    for line in re.finditer(r".+", text):
        number += text.count("\n", counted_to, line.start())
        counted_to = line.start()
        reader.read(line[0], f"{name}:{number}")
    reader.end_row()
    return reader.log
