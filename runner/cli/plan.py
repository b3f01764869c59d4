"""`kernrig plan`: validate a run's arguments and list its cases."""

import json
import sys
from typing import TYPE_CHECKING

from runner.cli.args import Parser, add_config_flags, read_request
from runner.redaction import redact
from runner.units import counted

if TYPE_CHECKING:
    from runner.plan.case import Case


def _row(case: "Case") -> dict[str, object]:
    from runner.results.kernels import kernel_metrics

    row = {"case": case.name, "bench": case.bench, "axes": case.axes, "device": case.device, "skip": redact(case.skip)}
    if case.fault:
        return {**row, "error": redact(case.fault.reason), "error_type": case.fault.cause}
    if not case.kernels:
        return row
    kernels = [kernel.redacted().model_dump(exclude_none=True) for kernel in case.kernels]
    figures: dict[str, object] = dict(kernel_metrics(case.kernels))
    if "occupancy_pct" in figures:
        figures["limited_by"] = case.kernels[0].limited_by
    return {**row, **figures, "kernels": kernels}


def _lines(case: "Case", with_host: bool) -> list[str]:
    """A case's line, which has its kernel. Several kernels, or those of a host function, have a line each."""
    from runner.results.kernels import describe_kernel, short_name

    parts = [case.name, f"{case.host} {case.device}" if with_host else case.device]
    listed = list(case.kernels)
    if len(listed) == 1 and listed[0].threads:
        parts.append(describe_kernel(listed.pop()))
    if case.skip:
        parts.append(f"skipped: {redact(case.skip)}")
    if case.fault:
        parts.append(f"error: {' '.join(redact(case.fault.reason).split())}")
    below = (f"  {redact(kernel.config or short_name(kernel))}: {describe_kernel(kernel)}" for kernel in listed)
    return ["  ".join(parts), *below]


def main(arguments: list[str]) -> int:
    parser = Parser(
        "plan",
        "[FILE] [NAME=VALUE...] [-m] [--json]",
        "Validate a run's arguments, compile its kernels and list its cases.\nNothing is measured or stored.",
    )
    add_config_flags(parser)
    parser.add_argument(
        "--json", action="store_true", help="a list of {case, bench, axes, device, skip}, with a kernel's resources"
    )
    options = parser.read(arguments)
    from runner import api
    from runner.cli.terminal import Terminal, notice
    from runner.textfiles import printable

    plan = api.plan(read_request(options.words, options), Terminal())
    if not (cases := plan.cases):  # this process only served the first host of a launch
        return 0
    several = len({case.host for case in cases}) > 1
    if options.json:
        print("[\n" + ",\n".join(json.dumps(_row(case)) for case in cases) + "\n]")
    else:
        print("\n".join(printable(line) for case in cases for line in _lines(case, several)))
    sys.stdout.flush()
    total = counted(len(cases), "case")
    if plan.is_first_trial:
        total += " (the sweeper's first choice)"
    elif plan.jobs > 1:
        total += f" in {plan.jobs} jobs"
    if skipped := sum(case.skip is not None for case in cases):
        total += f", {skipped:,} skipped here"
    notice(total)
    return 0
