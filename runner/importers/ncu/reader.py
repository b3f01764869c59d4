"""The program that reads one report with NVIDIA's `ncu_report`, and prints its launches as a line of JSON.

That library is native code, trusts the file, and never frees the megabytes that it takes for a launch. So it runs in a
process of its own, and a long report in several. Only names, metrics and the rules' messages are taken: a report's
command line, environment and sources are never read.
"""

import io
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
from xopen import xopen

from runner.errors import ConfigError
from runner.importers.ncu.report import MAGIC, Kernel, Part
from runner.results.ncu_counters import COUNTERS, STALL_METRIC, STALL_PREFIX
from runner.results.records import Finding, Metrics, ProfiledKernel

MAX_LAUNCHES = 10_000
_MAX_MEMORY_BYTES = 2**29
_MAX_HEADER_BYTES = 2**28
_RESULTS_FIELD, _PAYLOAD_FIELD = 2, 5  # of a BlockHeader
_DAMAGED = "it is damaged or cut short, or newer than this ncu-report can read (pip install --upgrade ncu-report)"
_FEW_COUNTERS = 20  # a report with no more was made with --metrics
_COUNTER_NAME = re.compile(r"(?!profiler__)\w+__\w+\.[\w.]+")
_ASKED_FOR = "Command line profiler metrics"  # the section of those that --metrics adds to a set
_DURATION = "gpu__time_duration.sum"
_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
_LINK = re.compile(r"@(?:url:([^@]*?):\w+://[^@]*|(?:section|sass):[^:@]*:([^@]*)|source:[^@]*?:\d+:([^@]*))@")
_KERNEL_WORKLOAD = 0
_REMARK_TYPES = (0, 1)  # of a rule's message: none, and all is well
_WHOLE_KERNEL = 2  # the type of an estimate
_BOTTLENECK_RULE = "SOLBottleneck"  # says what bounds a kernel even where all is well


def _limit_launches(count: int) -> None:
    if count > MAX_LAUNCHES:
        raise ConfigError(f"it has over {MAX_LAUNCHES:,} launches. Take some: ncu -i FILE --launch-count 1000 -o part")


def count_launches(path: Path) -> int:
    """Walk a report's blocks, as NVIDIA documents them, and count its launches of kernels.

    The library gives no sign that a file is foreign or ends early, and would read a part as the whole. A file that is
    cut just between two blocks still passes.
    """
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    def take(length: int) -> bytes:
        if length > _MAX_HEADER_BYTES or len(data := file.read(length)) < length:
            raise ConfigError(_DAMAGED)
        return data

    launches = 0
    with path.open("rb") as packed, xopen(packed, "rb", threads=0) as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ConfigError("it is no report of Nsight Compute" if path.stat().st_size else "it is empty")
        take(int.from_bytes(take(4), "little"))
        while first := file.read(1):
            header = Empty.FromString(take(int.from_bytes(first + take(3), "little")))
            fields = {field.field_number: field.data for field in UnknownFieldSet(header)}
            launches += fields.get(_RESULTS_FIELD, 0)
            _limit_launches(launches)
            if payload := fields.get(_PAYLOAD_FIELD):
                file.seek(payload - 1, io.SEEK_CUR)
                take(1)
    return launches


def _value(action: Any, name: str) -> Any:
    metric = action.metric_by_name(name)
    return None if metric is None else metric.value()


def _number(action: Any, *names: str) -> int | float | None:
    """The value of the first of these metrics that has a finite one."""
    for name in names:
        value = _value(action, name)
        if isinstance(value, int | float) and math.isfinite(value):
            return int(value) if value == int(value) else value
    return None


def _time_us(action: Any) -> float | None:
    duration = _number(action, _DURATION)
    return duration * _MICROSECONDS[action.metric_by_name(_DURATION).unit()] if duration else None


def _shape(action: Any, of: str) -> str | None:
    sizes = [_number(action, f"launch__{of}_dim_{axis}") for axis in "xyz"]
    return "x".join(map(str, sizes)).removesuffix("x1").removesuffix("x1") if all(sizes) else None


def _asked_for(action: Any) -> list[str]:
    """The counters that were named to ncu with --metrics."""
    counters = list(filter(_COUNTER_NAME.fullmatch, action.metric_names()))
    if len(counters) <= _FEW_COUNTERS:
        return counters
    sections = [section for section in action.sections() if section.name() == _ASKED_FOR]
    return [metric.name() for section in sections for metric in section.header_metrics()]


def _metrics(action: Any) -> Metrics:
    sources = {f"counters.{name}": counter.metrics for name, counter in COUNTERS.items()}
    for stall in filter(None, map(STALL_METRIC.fullmatch, action.metric_names())):
        sources[f"counters.{STALL_PREFIX}{stall[1]}"] = (stall[0],)
    named = {_DURATION, *(metric for metrics in sources.values() for metric in metrics)}
    sources |= {f"counters.{name}": (name,) for name in _asked_for(action) if name not in named}
    if action.workload_type() == _KERNEL_WORKLOAD:
        sources["registers"] = ("launch__registers_per_thread",)
        sources["occupancy_pct"] = ("sm__maximum_warps_per_active_cycle_pct",)
    values = {name: _number(action, *metrics) for name, metrics in sources.items()}
    return {name: value for name, value in values.items() if value is not None}


def plain_text(message: str) -> str:
    """A rule's message in one line, with each of Nsight's links replaced by its text."""
    return " ".join(_LINK.sub(lambda link: "".join(filter(None, link.groups())), message).split())


def findings_of(rule_results: Iterable[Mapping[str, Any]], kernel: str) -> Iterator[Finding]:
    """Make findings of the rules' results, without those that only say that all is well."""
    for rule in rule_results:
        message, estimate = rule["rule_message"], rule.get("speedup_estimation")
        is_remark = message["type"] in _REMARK_TYPES and rule["rule_identifier"] != _BOTTLENECK_RULE
        if is_remark and not estimate:
            continue
        gain = estimate["speedup"] if estimate and math.isfinite(estimate["speedup"]) else None
        is_whole = bool(estimate and estimate["type"] == _WHOLE_KERNEL)
        yield Finding(
            rule=rule["rule_identifier"],
            title=plain_text(message["title"] or rule["name"]),
            text=plain_text(message["message"]),
            speedup_pct=gain if is_whole else None,
            local_speedup_pct=None if is_whole else gain,
            section=rule["section_identifier"],
            kernel=kernel,
        )


def launch_of(action: Any, number: int) -> Kernel:
    """Describe one of a report's actions, as a kernel that has this one launch."""
    name = action.name()
    if not name:
        raise ConfigError(_DAMAGED)
    identity: dict[str, Any]
    if action.workload_type() == _KERNEL_WORKLOAD:
        identity = {
            "signature": action.name(action.NameBase_DEMANGLED),
            "grid": _shape(action, "grid"),
            "block": _shape(action, "block"),
            "dynamic_shared_bytes": _number(action, "launch__shared_mem_per_block_dynamic") or 0,
        }
    else:  # nothing tells whether two ranges or graphs hold the same work, so each stands alone
        identity = {"signature": f"{name} {number}"}
    rule_results = action.rule_results_as_dicts()
    sections = {section.identifier() for section in action.sections()} if rule_results else set()
    sections |= {rule["section_identifier"] for rule in rule_results}
    time_us = _time_us(action)
    return Kernel(
        profile=ProfiledKernel(
            name=name, **identity, launches=1, time_us=time_us, total_us=time_us, sections=sorted(sections)
        ),
        device=int(_number(action, "device__attribute_device_index") or 0),
        gpu=_value(action, "device__attribute_display_name"),
        metrics=_metrics(action),
        findings=list(findings_of(rule_results, identity["signature"])),
    )


def read_part(path: Path, first: int) -> Part:
    """Read the launches from the one numbered `first`, until they end or have taken too much memory."""
    import ncu_report

    n_expected = 0 if first else count_launches(path)
    context = ncu_report.load_report(path)  # which owns the ranges and their actions
    places = [(actions, index) for actions in context for index in range(len(actions))]
    if len(places) < n_expected:
        raise ConfigError(_DAMAGED)
    if not places:
        raise ConfigError("it holds no kernel")
    _limit_launches(len(places))
    process = psutil.Process()
    launches = []
    for number, (actions, index) in enumerate(places[first:], first):
        launches.append(launch_of(actions[index], number))
        if process.memory_info().rss > _MAX_MEMORY_BYTES:
            break
    return Part(launches=launches, is_last=first + len(launches) == len(places))


def main(path: Path, first: int) -> None:
    try:
        part = read_part(path, first)
    except ConfigError as error:
        part = Part(problem=str(error))
    except ImportError as error:
        part = Part(problem=f"NVIDIA's reader is missing ({error}). Install it with: pip install 'kernrig[ncu]'")
    except Exception as error:  # each layer has errors of its own, whose texts may quote the file
        part = Part(problem=getattr(error, "strerror", None) or f"{_DAMAGED} ({type(error).__name__})")
    sys.stdout.buffer.write(b"\n" + part.model_dump_json().encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
