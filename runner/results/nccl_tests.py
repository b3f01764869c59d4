"""nccl-tests' output as results that match kernrig's own, case for case."""

import codecs
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from runner.collectives import OPS, bandwidths, layout
from runner.config.reader import read_start
from runner.errors import ConfigError
from runner.redaction import redact_text
from runner.results.environment import allowed_variables
from runner.results.nccl_tests_checks import identify, parse_op, row_dtype
from runner.results.nccl_tests_json import read_json
from runner.results.nccl_tests_log import IN_PLACE, OUT_OF_PLACE, Launch, Log, Row
from runner.results.nccl_tests_text import read_text
from runner.results.records import Result, case_name
from runner.results.series import series_key
from runner.units import Scalar, format_size

MAX_LOG_BYTES = 256 * 2**20
DEVICE = "cuda:0"


class Imported(NamedTuple):
    results: list[Result]
    environment: dict[str, Any]
    notices: list[str]


def _requested_size(launch: Launch, row: Row, op: str, ranks: int) -> int:
    """The log has sizes after rounding, while a case is named for the size that was asked for."""
    first, step = launch.first_size, launch.step
    if first is None or not step or (launch.step_multiplies and (step < 2 or not first)):
        asked = 1 << (row.size - 1).bit_length()
    elif launch.step_multiplies:
        asked = first
        while asked < row.size:
            asked *= step
    else:
        asked = first + max(0, -((first - row.size) // step)) * step
    rounded = layout(op, asked, row_dtype(row).size_bytes, ranks).size_bytes
    element = row_dtype(row).size_bytes * (ranks if OPS[op].split else 1)
    return asked if row.size in (rounded, asked - asked % element) else row.size


def _wrong(launch: Launch, row: Row) -> str | None:
    timings = row.timings.values()
    if count := max((timing.wrong or 0 for timing in timings), default=0):
        return f"nccl-tests found {count:g} wrong elements"
    if launch.passed is False and not any(timing.wrong for other in launch.rows for timing in other.timings.values()):
        # An old log tells that some row failed, but not which. Only a row without any deviation is clear.
        deviations = [timing.deviation for other in launch.rows for timing in other.timings.values()]
        if not any(deviations) or any(timing.deviation for timing in timings):
            return "nccl-tests ended with values out of bounds"
    return None


def _result(launch: Launch, row: Row, op: str, ranks: int) -> Result:
    size = _requested_size(launch, row, op, ranks)
    axes: dict[str, Scalar | None] = {"world_size": ranks, "size": size, "dtype": str(row_dtype(row))}
    if OPS[op].reduces and row.redop not in (None, "none", "sum"):
        axes["reduce"] = row.redop
    if OPS[op].rooted and row.root and row.root > 0:
        axes["root"] = row.root
    labels = {name: str(value) for name, value in axes.items()} | {"size": format_size(size)}
    placement = IN_PLACE if OPS[op].in_place else OUT_OF_PLACE
    placement = placement if placement in row.timings else next(iter(row.timings), placement)
    method = {"source": "nccl-tests", "placement": placement, "timer": "host", "graph": launch.graph}
    method |= {"batch": launch.iterations} if launch.iterations else {}

    outcome: dict[str, Any]
    if not row.timings:
        outcome = {"status": "error", "reason": redact_text(launch.failure or "the log breaks off in this row")}
    elif reason := _wrong(launch, row):
        outcome = {"status": "wrong", "reason": reason, "checked": True}
    else:
        timing = row.timings[placement]
        # Worked out again, because two decimals print a small message's bandwidth as 0.00.
        algbw, busbw = bandwidths(op, row.size, ranks, timing.time_us.value)
        if timing.busbw_gb_s and timing.busbw_gb_s.error * timing.time_us.value < timing.time_us.error * busbw:
            algbw, busbw = algbw * timing.busbw_gb_s.value / busbw, timing.busbw_gb_s.value  # it has more digits
        metrics = {"time_us": timing.time_us.value, "size_bytes": row.size, "algbw_gb_s": algbw}
        metrics |= {"busbw_gb_s": busbw} if busbw else {}  # one rank has no bus
        checked = timing.wrong is not None or (timing.deviation is not None and launch.passed is not None)
        outcome = {"status": "ok", "metrics": metrics, "checked": checked}
    return Result(
        case=case_name(op, labels),
        bench=op,
        kind="collective",
        axes=axes,
        labels=labels,
        x="size",
        host=_first_host(launch),
        device=DEVICE,
        method={**method, "profile": "none", "cupti": False},
        **outcome,
    )


def _first_host(launch: Launch) -> str:
    return (launch.ranks[0].host if 0 in launch.ranks else "") or "unknown"


def _numbered(results: list[Result]) -> list[Result]:
    """A case that comes again is a further round."""
    lengths = Counter(map(series_key, results))
    seen: Counter[tuple[str, str]] = Counter()
    numbered = []
    for result in results:
        changes = {"round": seen[result.case, result.host], "series_length": lengths[series_key(result)]}
        numbered.append(result.model_copy(update=changes))
        seen[result.case, result.host] += 1
    return numbered


def _environment(log: Log, launches: list[Launch]) -> dict[str, Any]:
    models = {
        (rank.host or "unknown", f"cuda:{rank.device}"): rank.model
        for launch in launches
        for rank in launch.ranks.values()
    }
    return {
        "host": _first_host(launches[0]),
        "versions": log.versions,
        "devices": [{"host": host, "device": device, "name": name} for (host, device), name in models.items()],
        "variables": allowed_variables(log.variables),
    }


def _notices(launches: list[Launch], results: list[Result]) -> list[str]:
    notices = []
    for op, placement in dict.fromkeys((one.bench, one.method["placement"]) for one in results if one.metrics):
        like_torch = (placement == IN_PLACE) == OPS[op].in_place
        notices.append(f"{op}: took the {placement} columns, {'as torch runs it' if like_torch else 'the only ones'}")
    if empty := sum(not row.size for launch in launches for row in launch.rows):
        notices.append(f"left out {empty} row{'s' * (empty > 1)} of size 0")
    if rounds := max(result.round for result in results):
        notices.append(f"cases come up to {rounds + 1} times in the log, and were taken as rounds")
    for launch in launches:
        if launch.failure:
            notices.append(f"the log reports: {redact_text(launch.failure)}")
        elif launch.passed is None and launch.rows:
            notices.append("the log has no footer, so it may be cut short")
    return list(dict.fromkeys(notices))


def read_log(data: bytes, name: str, op: str | None = None, world_size: int | None = None) -> Imported:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    log = read_json(text, name) if re.match(r'\s*\{\s*("|\}|$)', text) else read_text(text, name)
    launches = [launch for launch in log.launches if any(row.size for row in launch.rows)]
    if not launches:
        failure = next((launch.failure for launch in log.launches if launch.failure), None)
        cause = f"It reports: {failure}" if failure else "It should be what all_reduce_perf or the like printed"
        raise ConfigError(f"{name} holds no result rows of nccl-tests. {cause}")
    given = parse_op(op) if op else None
    results = []
    for launch in launches:
        identity = identify(launch, name, given, world_size)
        results += [_result(launch, row, *identity) for row in launch.rows if row.size]
    results = _numbered(results)
    return Imported(results, _environment(log, launches), _notices(log.launches, results))


def read_file(path: Path, op: str | None = None, world_size: int | None = None) -> Imported:
    data = read_start(path, MAX_LOG_BYTES + 1)
    if len(data) > MAX_LOG_BYTES:
        raise ConfigError(f"{path} is over {format_size(MAX_LOG_BYTES)}. Take out the debug lines: grep -v 'NCCL INFO'")
    return read_log(data, str(path), op, world_size)
