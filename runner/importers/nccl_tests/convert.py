"""Convert a parsed log of nccl-tests into results that match kernrig's own, case for case.

The op and the number of ranks come from the log or from flags, and are checked against the log's own figures.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from runner.collectives import OPS, bandwidths, layout
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, ConfigError, shorten, suggest
from runner.importers.imported import Imported, number_rounds
from runner.importers.nccl_tests.json_output import read_json
from runner.importers.nccl_tests.log import IN_PLACE, OUT_OF_PLACE, Invocation, Log, LogRow, Timing, binary_in
from runner.importers.nccl_tests.text_output import read_table
from runner.results.environment import allowed_variables
from runner.results.records import Environment, Method, Metrics, Result, case_name
from runner.results.warnings import size_warnings
from runner.textfiles import undecoded
from runner.units import AxisValue, counted, format_size

_Axes = dict[str, AxisValue | None]

_OPS = [op for op in OPS if op != "barrier"]
_SLACK = 0.02  # beyond what the printed digits explain
_RANKS = range(1, 2**20)
_DEVICE = "cuda:0"
_TOO_SLOW = "nccl-tests failed the run: its average bus bandwidth is below NCCL_TESTS_MIN_BW"


class _Collective(NamedTuple):
    """What an invocation ran."""

    op: str
    ranks: int  # of one group
    is_inferred: bool  # only the figures tell the op or the ranks


def _parse_op(text: str) -> str:
    """The op that `text` names, by kernrig's name, by nccl-tests' or by the binary's."""
    ops = {op.replace("_", ""): op for op in _OPS}
    key = re.sub(r"[_ -]", "", binary_in(text) or text.lower())
    if key not in ops:
        raise ConfigError(f"{shorten(text)} is not an op that can be imported. {suggest(text, _OPS)}")
    return ops[key]


def _row_dtype(row: LogRow) -> Dtype:
    try:
        return parse_dtype("int8" if row.dtype == "char" else row.dtype)
    except BadValue as error:
        raise ConfigError(f"{row.place}: {error}") from None


def _bandwidth_mismatch(row: LogRow, op: str, ranks: int) -> str | None:
    """Say why a row's bandwidth does not fit this op and world, if it does not.

    The bandwidth follows from the size and the time, which exposes a wrong op, world size or column.
    """
    for time, busbw, *_ in row.timings.values():
        if time.value <= time.error:
            return f"{row.place}: the time is {time.value:g}"
        expected = bandwidths(op, row.size, ranks, time.value)[1]
        relative_slack = _SLACK + 2 * time.error / time.value
        if busbw and abs(busbw.value - expected) > 2 * busbw.error + expected * relative_slack:
            return (
                f"{row.place}: {row.size} bytes in {time.value:g} µs is a busbw of {expected:.2f} GB/s "
                f"for {op} on {ranks} ranks, but the log has {busbw.value:g}"
            )
    return None


def _shape_mismatch(row: LogRow, op: str, ranks: int) -> str | None:
    """Say why a row's reduction, root or count does not fit this op, if it does not.

    It is only held against what the user says, not against the log's own words.
    """
    facts = OPS[op]
    reduces = row.redop not in (None, "none")
    if reduces != facts.reduces and op != "sendrecv":  # sendrecv prints `sum`
        expected = "a reduction" if facts.reduces else "no reduction"
        return f"{row.place}: {op} has {expected}, but the row has {row.redop or 'none'}"
    has_root = row.root is not None and row.root >= 0
    if row.timings and has_root != facts.rooted and (row.root or facts.rooted):
        return f"{row.place}: {op} has {'a' if facts.rooted else 'no'} root, unlike the row"
    if row.size != row.elements * _row_dtype(row).size_bytes * (ranks if facts.split else 1):
        return f"{row.place}: a count of {row.elements} {row.dtype} is not {row.size} bytes for {op} on {ranks} ranks"
    return None


def _ranks_that_fit(row: LogRow, op: str) -> range:
    """The numbers of ranks that a row's printed digits allow.

    No slack is added here, because large worlds differ by less than the slack that a row is otherwise allowed.
    """
    if OPS[op].split:
        ranks, rest = divmod(row.size, row.elements * _row_dtype(row).size_bytes or 1)
        fits = not rest and ranks in _RANKS
        return range(ranks, ranks + 1 if fits else ranks)
    bus_factor = OPS[op].bus_factor
    low, high = 0, len(_RANKS)
    for time, busbw, *_ in row.timings.values():
        if busbw:
            scale = 1e3 / row.size
            least = (busbw.value - busbw.error) * (time.value - time.error) * scale * (1 - 1e-9)
            most = (busbw.value + busbw.error) * (time.value + time.error) * scale * (1 + 1e-9)
            low = max(low, bisect_left(_RANKS, least, key=bus_factor))
            high = min(high, bisect_right(_RANKS, most, key=bus_factor))
    return _RANKS[low:high]


def _ranks_mismatch(row: LogRow, op: str, ranks: int) -> str | None:
    """Say which numbers of ranks a row fits, if `ranks` is not among them."""
    fitting = _ranks_that_fit(row, op)
    if not fitting or ranks in fitting:
        return None
    if len(fitting) == 1:
        span = str(fitting[0])
    elif fitting[-1] == _RANKS[-1]:
        span = f"{fitting[0]} or more"
    else:
        span = f"{fitting[0]} to {fitting[-1]}"
    return f"{row.place}: its figures are those of {op} on {span} ranks, not {ranks}"


def _ranks_that_fit_all(invocation: Invocation, op: str) -> range:
    """The numbers of ranks that every row allows."""
    spans = [_ranks_that_fit(row, op) for row in invocation.rows if row.size]
    return range(max(span.start for span in spans), min(span.stop for span in spans))


def _mismatch(invocation: Invocation, op: str, ranks: int, claimed: bool) -> str | None:
    """Say why the rows do not fit this op and world, if they do not.

    More is checked where these are only `claimed`, and the log does not state them.
    """
    for row in invocation.rows:
        if row.size and (why := _bandwidth_mismatch(row, op, ranks)):
            return why
        if row.size and claimed and (why := _shape_mismatch(row, op, ranks) or _ranks_mismatch(row, op, ranks)):
            return why
    return None


def _listed_ranks(invocation: Invocation) -> int | None:
    """The number of ranks in the log's list of devices, or None where lines of it are missing.

    With NCCL_TESTS_SPLIT only rank 0's group counts, since the figures are that group's.
    """
    ranks = invocation.ranks
    if not ranks or max(ranks) != len(ranks) - 1:
        return None
    entries = sum(rank.group == ranks[0].group for rank in ranks.values())
    return entries * invocation.ranks_per_entry


def _group_count(invocation: Invocation) -> int:
    return len({rank.group for rank in invocation.ranks.values()})


def _possible_ops(invocation: Invocation, op: str | None, ranks: int | None) -> dict[str, range]:
    """Each op that the figures allow, with its numbers of ranks."""
    candidates = [op] if op else _OPS
    if ranks:
        spans = dict.fromkeys(candidates, range(ranks, ranks + 1))
    else:
        spans = {candidate: _ranks_that_fit_all(invocation, candidate) for candidate in candidates}
    return {
        candidate: span
        for candidate, span in spans.items()
        if span and not _mismatch(invocation, candidate, span[0], claimed=True)
    }


def _infer(invocation: Invocation, name: str, op: str | None, ranks: int | None) -> _Collective:
    """Work out the op, the ranks or both from the figures. Refuse a log whose figures allow several answers."""
    possible = _possible_ops(invocation, op, ranks)
    if len(possible) == 1:
        [(only_op, span)] = possible.items()
        if len(span) == 1:
            return _Collective(only_op, span[0], is_inferred=True)
    flags = {}
    if not op:
        flags["the collective"] = "--op OP"
    if not ranks:
        flags["the number of ranks"] = "--world-size N"
    hint = f" Its figures fit {' or '.join(possible)}." if possible and not op else ""
    raise ConfigError(f"{name} does not tell {' or '.join(flags)}. Give {' and '.join(flags.values())}.{hint}")


def _fits_only(invocation: Invocation, op: str | None, ranks: int, other: int) -> bool:
    """Whether the figures fit `ranks` and not `other`. They decide where nccl-tests has cut a long list of ranks."""
    if op is None or _mismatch(invocation, op, ranks, claimed=True):
        return False
    return bool(_mismatch(invocation, op, other, claimed=True))


def _identify(invocation: Invocation, name: str, op: str | None, world_size: int | None) -> _Collective:
    """Settle the op and the ranks from the log and the flags. Refuse where they disagree."""
    logged_op = invocation.binary and _parse_op(invocation.binary)
    listed = _listed_ranks(invocation)
    if op and logged_op and op != logged_op:
        raise ConfigError(f"{name} holds {logged_op}, not {op}. Leave out --op")
    op = logged_op or op
    if world_size and listed and world_size != listed and not _fits_only(invocation, op, world_size, listed):
        raise ConfigError(f"{name} lists {listed} ranks, not {world_size}. Leave out --world-size")
    ranks = world_size or listed
    if not op or not ranks:
        return _infer(invocation, name, op, ranks)
    claimed = not logged_op or ranks != listed
    if why := _mismatch(invocation, op, ranks, claimed):
        if claimed:
            raise ConfigError(f"{why}. Check --op and --world-size, and import tables of different worlds apart")
        raise ConfigError(f"{why}. The log is damaged, or holds the rows of several jobs")
    return _Collective(op, ranks, is_inferred=False)


def _identify_with_flags(
    invocation: Invocation, name: str, op: str | None, world_size: int | None, alone: bool
) -> _Collective:
    """Identify a log that is `alone` with the flags, and one of several without them if it can be."""
    if not alone:
        with suppress(ConfigError):
            return _identify(invocation, name, None, None)
    return _identify(invocation, name, op, world_size)


def _requested_size(invocation: Invocation, row: LogRow, op: str, ranks: int) -> int:
    """The size that nccl-tests was asked for, which names the case. The log has it after rounding."""
    first, step = invocation.first_size, invocation.step
    if first is None or not step or (invocation.step_multiplies and (step < 2 or not first)):
        asked = 1 << (row.size - 1).bit_length()
    elif invocation.step_multiplies:
        asked = first
        while asked < row.size:
            asked *= step
    else:
        asked = first + max(0, -((first - row.size) // step)) * step
    rounded = layout(op, asked, _row_dtype(row).size_bytes, ranks).size_bytes
    element = _row_dtype(row).size_bytes * (ranks if OPS[op].split else 1)
    return asked if row.size in (rounded, asked - asked % element) else row.size


def _wrong_rows(invocation: Invocation) -> Iterator[str | None]:
    """Yield for each row why its values are wrong, or None."""
    all_timings = [timing for row in invocation.rows for timing in row.timings.values()]
    # An old log tells that some row failed, but not which. Only a row without any deviation is clear.
    is_untold = invocation.passed is False and not any(timing.wrong for timing in all_timings)
    has_deviations = any(timing.deviation for timing in all_timings)
    for row in invocation.rows:
        timings = row.timings.values()
        if count := max((timing.wrong or 0 for timing in timings), default=0):
            yield f"nccl-tests found {count:g} wrong elements"
        elif is_untold and (not has_deviations or any(timing.deviation for timing in timings)):
            yield "nccl-tests ended with values out of bounds"
        else:
            yield None


def _axes(invocation: Invocation, row: LogRow, op: str, ranks: int, size: int, groups: int) -> _Axes:
    """The axes that kernrig's own case would have."""
    axes: _Axes = {"world_size": ranks, "size": size, "dtype": str(_row_dtype(row))}
    if groups > 1:
        axes |= {"world_size": len(invocation.ranks) * invocation.ranks_per_entry, "split": groups}
    if OPS[op].reduces and row.redop not in (None, "none", "sum"):
        axes["reduce"] = row.redop
    if OPS[op].rooted and row.root and row.root > 0:
        axes["root"] = row.root
    return axes


def _placement(row: LogRow, op: str) -> str:
    """Choose the columns to take: those of the way in which torch runs the op, or else the only ones."""
    like_torch = IN_PLACE if OPS[op].in_place else OUT_OF_PLACE
    if like_torch in row.timings or not row.timings:
        return like_torch
    return next(iter(row.timings))


def _metrics(timing: Timing, op: str, size_bytes: int, ranks: int) -> Metrics:
    """The time and the bandwidths, which are worked out again because two decimals print a small one as 0.00."""
    time, printed = timing.time_us, timing.busbw_gb_s
    algbw, busbw = bandwidths(op, size_bytes, ranks, time.value)
    if printed and printed.error * time.value < time.error * busbw:  # it has more digits than the time
        algbw, busbw = algbw * printed.value / busbw, printed.value
    metrics = {"time_us": time.value, "size_bytes": size_bytes, "algbw_gb_s": algbw}
    if busbw:  # one rank has no bus
        metrics["busbw_gb_s"] = busbw
    return metrics


def _result(invocation: Invocation, row: LogRow, op: str, ranks: int, groups: int, wrong: str | None) -> Result:
    size = _requested_size(invocation, row, op, ranks)
    axes = _axes(invocation, row, op, ranks, size, groups)
    labels = {name: str(value) for name, value in axes.items()} | {"size": format_size(size)}
    placement = _placement(row, op)
    method: Method = {"source": "nccl-tests", "placement": placement, "timer": "host", "graph": invocation.graph}
    if invocation.iterations:
        method["batch"] = invocation.iterations

    outcome: dict[str, Any]
    if not row.timings:
        outcome = {"status": "error", "reason": invocation.failure or "the log breaks off in this row"}
    elif wrong:
        outcome = {"status": "wrong", "reason": wrong, "checked": True}
    else:
        timing = row.timings[placement]
        checked = timing.wrong is not None or (timing.deviation is not None and invocation.passed is not None)
        warnings = size_warnings(size, row.size)
        outcome = {
            "status": "missed" if invocation.too_slow else "ok",
            "reason": _TOO_SLOW if invocation.too_slow else None,
            "metrics": _metrics(timing, op, row.size, ranks),
            "checked": checked,
            "warnings": [warning.text for warning in warnings],
            "warning_codes": [warning.code for warning in warnings],
        }
    return Result(
        case=case_name(op, labels),
        bench=op,
        kind="collective",
        axes=axes,
        labels=labels,
        x="size",
        host=_first_host(invocation),
        device=_DEVICE,
        method={**method, "profile": "none", "cupti": False},
        **outcome,
    )


def _failure_after(invocation: Invocation, last: Result) -> list[Result]:
    """The error result of a launch that failed between two rows, if it did. Its case has no size."""
    if not invocation.failure or invocation.passed is not None or last.status == "error":
        return []
    axes = {name: value for name, value in last.axes.items() if name != "size"}
    labels = {name: last.labels[name] for name in axes}
    kept = {key: getattr(last, key) for key in ("bench", "kind", "host", "device", "method")}
    reason = f"after size={last.labels['size']}: {invocation.failure}"
    return [Result(case=case_name(last.bench, labels), axes=axes, labels=labels, status="error", reason=reason, **kept)]


def _first_host(invocation: Invocation) -> str:
    return (invocation.ranks[0].host if 0 in invocation.ranks else "") or "unknown"


def _environment(log: Log, invocations: list[Invocation]) -> Environment:
    models = {
        (rank.host or "unknown", f"cuda:{rank.device}"): rank.model
        for invocation in invocations
        for rank in invocation.ranks.values()
    }
    return {
        "host": _first_host(invocations[0]),
        "versions": log.versions,
        "devices": [{"host": host, "device": device, "name": name} for (host, device), name in models.items()],
        "variables": allowed_variables(log.variables),
    }


def _notices(invocations: list[Invocation], results: list[Result]) -> list[str]:
    notices = []
    placements = dict.fromkeys((result.bench, result.method["placement"]) for result in results if result.metrics)
    for op, placement in placements:
        like_torch = (placement == IN_PLACE) == OPS[op].in_place
        notices.append(f"{op}: took the {placement} columns, {'as torch runs it' if like_torch else 'the only ones'}")
    if empty := sum(not row.size for invocation in invocations for row in invocation.rows):
        notices.append(f"left out {counted(empty, 'row')} of size 0")
    if any("split" in result.axes for result in results):
        notices.append("groups ran side by side, and the figures are those of one group")
    for invocation in invocations:
        if invocation.failure:
            notices.append(f"the log reports: {invocation.failure}")
        elif invocation.passed is None and invocation.rows:
            notices.append("the log has no footer, so it may be cut short")
    return list(dict.fromkeys(notices))


def read_nccl_tests(
    text: str, name: str, op: str | None, world_size: int | None, alone: bool, is_json: bool
) -> Imported:
    """Import a log of nccl-tests. `op` and `world_size` are the flags, and `name` is for messages."""
    log = read_json(text, name) if is_json else read_table(text, name)
    invocations = [invocation for invocation in log.invocations if any(row.size for row in invocation.rows)]
    if not invocations:
        failure = next((invocation.failure for invocation in log.invocations if invocation.failure), None)
        expected = undecoded(text) or "It should be what all_reduce_perf or the like printed"
        cause = f"It reports: {failure}" if failure else expected
        raise ConfigError(f"{name} holds no result rows of nccl-tests. {cause}")
    given_op = _parse_op(op) if op else None
    results, notices = [], []
    for invocation in invocations:
        chosen, ranks, is_inferred = _identify_with_flags(invocation, name, given_op, world_size, alone)
        groups = _group_count(invocation)
        rows = zip(invocation.rows, _wrong_rows(invocation), strict=True)
        results += [_result(invocation, row, chosen, ranks, groups, wrong) for row, wrong in rows if row.size]
        results += _failure_after(invocation, results[-1])
        if is_inferred:
            notices.append(f"{name}: its figures fit only {chosen} on {ranks} ranks")
        if given_op and given_op != chosen:
            notices.append(f"{name} holds {chosen}, so --op {op} was not applied to it")
        if world_size and world_size != ranks:
            notices.append(f"{name} has {counted(ranks, 'rank')}, so --world-size {world_size} was not applied to it")
    notices += _notices(log.invocations, results)
    return Imported(number_rounds(results), _environment(log, invocations), notices)
