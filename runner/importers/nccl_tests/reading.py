"""nccl-tests' output as results that match kernrig's own, case for case."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from runner.collectives import OPS, bandwidths, layout
from runner.errors import ConfigError
from runner.importers.imported import Imported, numbered
from runner.importers.nccl_tests.checks import groups_in, identify, parse_op, row_dtype
from runner.importers.nccl_tests.json_output import read_json
from runner.importers.nccl_tests.log import IN_PLACE, OUT_OF_PLACE, Invocation, Log, LogRow
from runner.importers.nccl_tests.text_output import read_table
from runner.results.environment import allowed_variables
from runner.results.records import Environment, Method, Result, case_name
from runner.results.warnings import size_warnings
from runner.textfiles import undecoded
from runner.units import AxisValue, counted, format_size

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
