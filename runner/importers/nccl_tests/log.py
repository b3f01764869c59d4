"""What nccl-tests printed, whether as text or as JSON, before any of it is interpreted."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

OUT_OF_PLACE, IN_PLACE = "out-of-place", "in-place"
_BINARY = re.compile(
    r"(?<![a-z])(all_reduce|all_gather|reduce_scatter|reduce|broadcast|alltoallv|alltoall|gather|scatter|sendrecv"
    r"|hypercube)_(?:perf|test)(?:_mpi)?(?![\w.])"
)
_NUMBER = re.compile(r"\d{1,15}(\.\d{1,20})?([eE][+-]?\d{1,2})?", re.ASCII)


class Figure(NamedTuple):
    """A printed number, with how far its rounding may have moved it."""

    value: float
    error: float  # half of the last digit that was printed

    def scaled(self, factor: float) -> "Figure":
        return Figure(self.value * factor, self.error * factor)


class Timing(NamedTuple):
    """The columns of a row for one placement: in place or out of place."""

    time_us: Figure
    busbw_gb_s: Figure | None
    wrong: float | None = None  # elements that differ; None where they were not counted
    deviation: float | None = None  # what logs from before August 2022 give instead


class LogRow(NamedTuple):
    """One row of the table."""

    place: str  # for messages
    size: int
    elements: int
    dtype: str
    redop: str | None
    root: int | None
    timings: dict[str, Timing]  # by placement; empty where the row breaks off


class LogRank(NamedTuple):
    """One entry in the list of devices."""

    group: int
    host: str
    device: int
    model: str


@dataclass
class Invocation:
    """One start of one binary. A log may hold several."""

    binary: str | None = None
    ranks: dict[int, LogRank] = field(default_factory=dict)
    ranks_per_entry: int = 1  # JSON lists processes, not GPUs
    first_size: int | None = None
    step: int | None = None
    step_multiplies: bool = False
    iterations: int | None = None
    graph: bool = False
    passed: bool | None = None  # the footer's verdict on the values; None without a footer
    too_slow: bool = False  # its verdict on the bandwidth
    failure: str | None = None
    rows: list[LogRow] = field(default_factory=list)


@dataclass
class Log:
    """The contents of one file."""

    invocations: list[Invocation]
    versions: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # unfiltered


def binary_in(text: str) -> str | None:
    """The op in the name of a binary that `text` mentions, such as all_reduce for all_reduce_perf."""
    match = _BINARY.search(text)
    return match[1] if match else None


def read_figure(text: str) -> Figure | None:
    """Parse a cell, or return None if it is no number."""
    if not _NUMBER.fullmatch(text):
        return None
    return Figure(float(text), 0.5 * 10.0 ** int(Decimal(text).as_tuple().exponent))


def nccl_version(code: int) -> str:
    """Spell out NCCL's version code: 22105 is 2.21.5."""
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"
