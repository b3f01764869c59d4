"""nccl-tests' output as results that match kernrig's own, case for case.

Which op and how many ranks a log of nccl-tests holds, checked against its own figures.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from runner.collectives import OPS, bandwidths, layout
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, ConfigError, shorten, suggest
from runner.importers.imported import Imported, numbered
from runner.importers.nccl_tests.json_output import read_json
from runner.importers.nccl_tests.log import IN_PLACE, OUT_OF_PLACE, Invocation, Log, LogRow, binary_in
from runner.importers.nccl_tests.text_output import read_table
from runner.results.environment import allowed_variables
from runner.results.records import Environment, Method, Result, case_name
from runner.results.warnings import size_warnings
from runner.textfiles import undecoded
from runner.units import AxisValue, counted, format_size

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


DEVICE = "cuda:0"
_TOO_SLOW = "nccl-tests failed the run: its average bus bandwidth is below NCCL_TESTS_MIN_BW"


def _requested_size(invocation: Invocation, row: LogRow, op: str, ranks: int) -> int:
    """The log has sizes after rounding, while a case is named for the size that was asked for."""
    first, step = invocation.first_size, invocation.step
    if first is None or not step or (invocation.step_multiplies and (step < 2 or not first)):
        asked = 1 << (row.size - 1).bit_length()
    elif invocation.step_multiplies:
        asked = first
        while asked < row.size:
            asked *= step
    else:
        asked = first + max(0, -((first - row.size) // step)) * step
    rounded = layout(op, asked, row_dtype(row).size_bytes, ranks).size_bytes
    element = row_dtype(row).size_bytes * (ranks if OPS[op].split else 1)
    return asked if row.size in (rounded, asked - asked % element) else row.size


def _wrong_rows(invocation: Invocation) -> Iterator[str | None]:
    """For each row, why it is wrong, if it is."""
    every = [timing for row in invocation.rows for timing in row.timings.values()]
    # An old log tells that some row failed, but not which. Only a row without any deviation is clear.
    is_untold = invocation.passed is False and not any(timing.wrong for timing in every)
    has_deviations = any(timing.deviation for timing in every)
    for row in invocation.rows:
        timings = row.timings.values()
        if count := max((timing.wrong or 0 for timing in timings), default=0):
            yield f"nccl-tests found {count:g} wrong elements"
        elif is_untold and (not has_deviations or any(timing.deviation for timing in timings)):
            yield "nccl-tests ended with values out of bounds"
        else:
            yield None


def _result(invocation: Invocation, row: LogRow, op: str, ranks: int, groups: int, wrong: str | None) -> Result:
    size = _requested_size(invocation, row, op, ranks)
    axes: dict[str, AxisValue | None] = {"world_size": ranks, "size": size, "dtype": str(row_dtype(row))}
    if groups > 1:
        axes |= {"world_size": len(invocation.ranks) * invocation.ranks_per_entry, "split": groups}
    if OPS[op].reduces and row.redop not in (None, "none", "sum"):
        axes["reduce"] = row.redop
    if OPS[op].rooted and row.root and row.root > 0:
        axes["root"] = row.root
    labels = {name: str(value) for name, value in axes.items()} | {"size": format_size(size)}
    placement = IN_PLACE if OPS[op].in_place else OUT_OF_PLACE
    placement = placement if placement in row.timings else next(iter(row.timings), placement)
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
        # Worked out again, because two decimals print a small message's bandwidth as 0.00.
        algbw, busbw = bandwidths(op, row.size, ranks, timing.time_us.value)
        if timing.busbw_gb_s and timing.busbw_gb_s.error * timing.time_us.value < timing.time_us.error * busbw:
            algbw, busbw = algbw * timing.busbw_gb_s.value / busbw, timing.busbw_gb_s.value  # it has more digits
        metrics = {"time_us": timing.time_us.value, "size_bytes": row.size, "algbw_gb_s": algbw}
        metrics |= {"busbw_gb_s": busbw} if busbw else {}  # one rank has no bus
        checked = timing.wrong is not None or (timing.deviation is not None and invocation.passed is not None)
        warnings = size_warnings(size, row.size)
        outcome = {
            "status": "missed" if invocation.too_slow else "ok",
            "reason": _TOO_SLOW if invocation.too_slow else None,
            "metrics": metrics,
            "checked": checked,
            "warnings": [each.text for each in warnings],
            "warning_codes": [each.code for each in warnings],
        }
    return Result(
        case=case_name(op, labels),
        bench=op,
        kind="collective",
        axes=axes,
        labels=labels,
        x="size",
        host=_first_host(invocation),
        device=DEVICE,
        method={**method, "profile": "none", "cupti": False},
        **outcome,
    )


def _failure_after(invocation: Invocation, last: Result) -> list[Result]:
    """A launch that failed between two rows has no row for that, and its case no size."""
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
    for op, placement in dict.fromkeys((one.bench, one.method["placement"]) for one in results if one.metrics):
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


def _identify(
    invocation: Invocation, name: str, op: str | None, world_size: int | None, alone: bool
) -> tuple[str, int, bool]:
    if not alone:
        with suppress(ConfigError):  # then it needs the flags
            return identify(invocation, name, None, None)
    return identify(invocation, name, op, world_size)


def read_nccl_tests(
    text: str, name: str, op: str | None, world_size: int | None, alone: bool, is_json: bool
) -> Imported:
    log = read_json(text, name) if is_json else read_table(text, name)
    invocations = [invocation for invocation in log.invocations if any(row.size for row in invocation.rows)]
    if not invocations:
        failure = next((invocation.failure for invocation in log.invocations if invocation.failure), None)
        expected = undecoded(text) or "It should be what all_reduce_perf or the like printed"
        cause = f"It reports: {failure}" if failure else expected
        raise ConfigError(f"{name} holds no result rows of nccl-tests. {cause}")
    given = parse_op(op) if op else None
    results, notices = [], []
    for invocation in invocations:
        chosen, ranks, is_inferred = _identify(invocation, name, given, world_size, alone)
        groups, rows = groups_in(invocation), zip(invocation.rows, _wrong_rows(invocation), strict=True)
        results += [_result(invocation, row, chosen, ranks, groups, wrong) for row, wrong in rows if row.size]
        results += _failure_after(invocation, results[-1])
        if is_inferred:
            notices.append(f"{name}: its figures fit only {chosen} on {ranks} ranks")
        if given and given != chosen:
            notices.append(f"{name} holds {chosen}, so --op {op} was not applied to it")
        if world_size and world_size != ranks:
            notices.append(f"{name} has {counted(ranks, 'rank')}, so --world-size {world_size} was not applied to it")
    notices += _notices(log.invocations, results)
    return Imported(numbered(results), _environment(log, invocations), notices)
