"""Which op and how many ranks a log of nccl-tests holds, checked against its own figures."""

import re
from bisect import bisect_left, bisect_right

from runner.collectives import OPS, bandwidths
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, ConfigError, shorten, suggest
from runner.importers.nccl_tests.log import Invocation, LogRow, binary_in

_OPS = [op for op in OPS if op != "barrier"]
_SLACK = 0.02  # beyond what the printed digits explain
_RANKS = range(1, 2**20)


def parse_op(text: str) -> str:
    """kernrig's name, nccl-tests', or the binary's."""
    ops = {op.replace("_", ""): op for op in _OPS}
    key = re.sub(r"[_ -]", "", binary_in(text) or text.lower())
    if key not in ops:
        raise ConfigError(f"{shorten(text)} is not an op that can be imported. {suggest(text, _OPS)}")
    return ops[key]


def row_dtype(row: LogRow) -> Dtype:
    try:
        return parse_dtype("int8" if row.dtype == "char" else row.dtype)
    except BadValue as error:
        raise ConfigError(f"{row.place}: {error}") from None


def _bandwidth_misfit(row: LogRow, op: str, ranks: int) -> str | None:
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


def _shape_misfit(row: LogRow, op: str, ranks: int) -> str | None:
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


def _ranks_that_fit(row: LogRow, op: str) -> range:
    """By the printed digits alone. Large worlds differ by less than the slack that a row is otherwise allowed."""
    factor, low, high = OPS[op].bus_factor, 0, len(_RANKS)
    if OPS[op].split:
        ranks, rest = divmod(row.size, row.elements * row_dtype(row).size_bytes or 1)
        return range(ranks, ranks + (not rest and ranks in _RANKS))
    for time, busbw, *_ in row.timings.values():
        if busbw:
            scale = 1e3 / row.size
            least = (busbw.value - busbw.error) * (time.value - time.error) * scale * (1 - 1e-9)
            most = (busbw.value + busbw.error) * (time.value + time.error) * scale * (1 + 1e-9)
            low, high = (
                max(low, bisect_left(_RANKS, least, key=factor)),
                min(high, bisect_right(_RANKS, most, key=factor)),
            )
    return _RANKS[low:high]


def _ranks_misfit(row: LogRow, op: str, ranks: int) -> str | None:
    if not (fitting := _ranks_that_fit(row, op)) or ranks in fitting:
        return None
    span = str(fitting[0]) + (
        "" if len(fitting) == 1 else " or more" if fitting[-1] == _RANKS[-1] else f" to {fitting[-1]}"
    )
    return f"{row.place}: its figures are those of {op} on {span} ranks, not {ranks}"


def _only_ranks(invocation: Invocation, op: str) -> range:
    spans = [_ranks_that_fit(row, op) for row in invocation.rows if row.size]
    return range(max(span.start for span in spans), min(span.stop for span in spans))


def _misfit(invocation: Invocation, op: str, ranks: int, claimed: bool) -> str | None:
    for row in invocation.rows:
        if row.size and (why := _bandwidth_misfit(row, op, ranks)):
            return why
        if row.size and claimed and (why := _shape_misfit(row, op, ranks) or _ranks_misfit(row, op, ranks)):
            return why
    return None


def _listed_ranks(invocation: Invocation) -> int | None:
    """None where lines are missing. With NCCL_TESTS_SPLIT the figures are those of rank 0's group."""
    if not invocation.ranks or max(invocation.ranks) != len(invocation.ranks) - 1:
        return None
    return (
        sum(rank.group == invocation.ranks[0].group for rank in invocation.ranks.values()) * invocation.ranks_per_entry
    )


def groups_in(invocation: Invocation) -> int:
    return len({rank.group for rank in invocation.ranks.values()})


def _choices(invocation: Invocation, op: str | None, ranks: int | None) -> list[tuple[str, range]]:
    """Each op that the figures allow, with its numbers of ranks."""
    spans = {
        each: range(ranks, ranks + 1) if ranks else _only_ranks(invocation, each) for each in ([op] if op else _OPS)
    }
    return [(each, span) for each, span in spans.items() if span and not _misfit(invocation, each, span[0], True)]


def identify(invocation: Invocation, name: str, op: str | None, world_size: int | None) -> tuple[str, int, bool]:
    """The op, the ranks of one group, and whether only the figures tell them."""
    told, listed = invocation.binary and parse_op(invocation.binary), _listed_ranks(invocation)
    if op and told and op != told:
        raise ConfigError(f"{name} holds {told}, not {op}. Leave out --op")
    if world_size and listed and world_size != listed and not _fits_only(invocation, told or op, world_size, listed):
        raise ConfigError(f"{name} lists {listed} ranks, not {world_size}. Leave out --world-size")
    chosen, ranks = told or op, world_size or listed
    if not chosen or not ranks:
        choices = _choices(invocation, chosen, ranks)
        if len(choices) == 1 and len(choices[0][1]) == 1:
            return choices[0][0], choices[0][1][0], True
        missing = {"the collective": "--op OP"} if not chosen else {}
        missing |= {"the number of ranks": "--world-size N"} if not ranks else {}
        hint = f" Its figures fit {' or '.join(each for each, _ in choices)}." if choices and not chosen else ""
        raise ConfigError(f"{name} does not tell {' or '.join(missing)}. Give {' and '.join(missing.values())}.{hint}")
    claimed = not told or ranks != listed
    if why := _misfit(invocation, chosen, ranks, claimed):
        advice = "The log is damaged, or holds the rows of several jobs"
        advice = "Check --op and --world-size, and import tables of different worlds apart" if claimed else advice
        raise ConfigError(f"{why}. {advice}")
    return chosen, ranks, False


def _fits_only(invocation: Invocation, op: str | None, ranks: int, other: int) -> bool:
    """nccl-tests cuts a long list of ranks short, and then the figures have to decide."""
    return op is not None and not _misfit(invocation, op, ranks, True) and bool(_misfit(invocation, op, other, True))
