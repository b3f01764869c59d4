"""Which op and how many ranks a log of nccl-tests holds, checked against its own figures."""

import re

from runner.collectives import OPS, bandwidths
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, ConfigError, shorten, suggest
from runner.results.nccl_tests_log import Launch, Row, binary_in

_OPS = [op for op in OPS if op != "barrier"]
_SLACK = 0.02  # beyond what the printed digits explain


def parse_op(text: str) -> str:
    """kernrig's name, nccl-tests', or the binary's."""
    ops = {op.replace("_", ""): op for op in _OPS}
    key = re.sub(r"[_ -]", "", binary_in(text) or text.lower())
    if key not in ops:
        raise ConfigError(f"{shorten(text)} is not an op that can be imported. {suggest(text, _OPS)}")
    return ops[key]


def row_dtype(row: Row) -> Dtype:
    try:
        return parse_dtype("int8" if row.dtype == "char" else row.dtype)
    except BadValue as error:
        raise ConfigError(f"{row.place}: {error}") from None


def _bandwidth_misfit(row: Row, op: str, ranks: int) -> str | None:
    """The bandwidth follows from the size and the time, which exposes a wrong op, world size or column."""
    for time, busbw, *_ in row.timings.values():
        if time.value <= time.error:
            return f"{row.place}: the time is {time.value:g}"
        expected = bandwidths(op, row.size, ranks, time.value)[1]
        if busbw and abs(busbw.value - expected) > 2 * busbw.error + expected * (_SLACK + 2 * time.error / time.value):
            return (
                f"{row.place}: {row.size} bytes in {time.value:g} µs is a busbw of {expected:.2f} GB/s "
                f"for {op} on {ranks} ranks, but the log has {busbw.value:g}"
            )
    return None


def _shape_misfit(row: Row, op: str, ranks: int) -> str | None:
    """What else tells ops apart. It is only held against what the user says, not against the log's own words."""
    facts = OPS[op]
    reduces = row.redop not in (None, "none")
    if reduces != facts.reduces and op != "sendrecv":  # sendrecv prints `sum`
        return (
            f"{row.place}: {op} has {'a' if facts.reduces else 'no'} reduction, but the row has {row.redop or 'none'}"
        )
    if row.timings and (row.root is not None and row.root >= 0) != facts.rooted and (row.root or facts.rooted):
        return f"{row.place}: {op} has {'a' if facts.rooted else 'no'} root, unlike the row"
    if row.size != row.elements * row_dtype(row).size_bytes * (ranks if facts.split else 1):
        return f"{row.place}: a count of {row.elements} {row.dtype} is not {row.size} bytes for {op} on {ranks} ranks"
    return None


def _misfit(launch: Launch, op: str, ranks: int, claimed: bool) -> str | None:
    for row in launch.rows:
        if row.size and (why := _bandwidth_misfit(row, op, ranks) or (claimed and _shape_misfit(row, op, ranks))):
            return why
    return None


def _listed_ranks(launch: Launch) -> int | None:
    """None where lines are missing. With NCCL_TESTS_SPLIT the figures are those of rank 0's group."""
    if not launch.ranks or max(launch.ranks) != len(launch.ranks) - 1:
        return None
    return sum(rank.group == launch.ranks[0].group for rank in launch.ranks.values()) * launch.ranks_per_entry


def identify(launch: Launch, name: str, op: str | None, world_size: int | None) -> tuple[str, int]:
    told, listed = launch.binary and parse_op(launch.binary), _listed_ranks(launch)
    if op and told and op != told:
        raise ConfigError(f"{name} holds {told}, not {op}. Leave out --op")
    if world_size and listed and world_size != listed and not _fits_only(launch, told or op, world_size, listed):
        raise ConfigError(f"{name} lists {listed} ranks, not {world_size}. Leave out --world-size")
    chosen, ranks = told or op, world_size or listed
    if not chosen or not ranks:
        missing = {"the collective": "--op OP"} if not chosen else {}
        missing |= {"the number of ranks": "--world-size N"} if not ranks else {}
        fitting = [other for other in _OPS if ranks and not _misfit(launch, other, ranks, claimed=True)]
        hint = f" Its figures fit {' or '.join(fitting)}." if fitting else ""
        raise ConfigError(f"{name} does not tell {' or '.join(missing)}. Give {' and '.join(missing.values())}.{hint}")
    claimed = not told or ranks != listed
    if why := _misfit(launch, chosen, ranks, claimed):
        advice = "Check --op and --world-size" if claimed else "The log is damaged, or holds the rows of several jobs"
        raise ConfigError(f"{why}. {advice}")
    return chosen, ranks


def _fits_only(launch: Launch, op: str | None, ranks: int, other: int) -> bool:
    """nccl-tests cuts a long list of ranks short, and then the figures have to decide."""
    return op is not None and not _misfit(launch, op, ranks, True) and bool(_misfit(launch, op, other, True))
