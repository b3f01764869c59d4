"""`kernrig plan`."""

import json
import sys

from runner.cli.arguments import Parser
from runner.cli.request import add_config_flags, read_request


def main(arguments: list[str]) -> int:
    parser = Parser(
        "plan",
        "[FILE] [NAME=VALUE...] [-m] [--json]",
        "Validate a run's arguments, compile its CUDA sources and list its cases.\nNothing is measured or stored.",
    )
    add_config_flags(parser)
    parser.add_argument("--json", action="store_true", help="a list of {case, bench, axes, device, skip}")
    options = parser.read(arguments)
    from runner.config.jobs import Jobs

    source = Jobs(read_request(options.words, options))
    jobs = [source.trial(None)] if source.adaptive else source.expand()
    from runner.pipeline.starting import plan_only
    from runner.report.progress import notice
    from runner.report.tables import printable

    if not (cases := plan_only(jobs)):  # this process only served the first host of a launch
        return 0
    several = len({case.host for case in cases}) > 1
    if options.json:
        rows = (
            json.dumps(
                {"case": case.name, "bench": case.bench, "axes": case.axes, "device": case.device, "skip": case.skip}
            )
            for case in cases
        )
        print("[\n" + ",\n".join(rows) + "\n]")
    else:
        lines = (
            f"{case.name}  {f'{case.host} ' * several}{case.device}" + (f"  skipped: {case.skip}" if case.skip else "")
            for case in cases
        )
        print("\n".join(map(printable, lines)))
    sys.stdout.flush()
    skipped = sum(case.skip is not None for case in cases)
    shape = " (the sweeper's first choice)" if source.adaptive else f" in {len(jobs)} jobs" if len(jobs) > 1 else ""
    notice(f"{len(cases):,} case{'s' * (len(cases) > 1)}{shape}" + f", {skipped:,} skipped here" * bool(skipped))
    return 0
