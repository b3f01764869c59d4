"""`kernrig report`: show or export stored runs."""

import sys

from runner.cli.args import Parser, add_output_flag, read_outputs, store_arguments, write_outputs
from runner.errors import ConfigError

_JUDGING = ("junit", "ranking")  # formats whose answer a missing result could change
_EPILOG = """\
RUN is a folder, a run's id, `latest` (the default) or tag:NAME=VALUE. A sweep
stands for all its jobs. Several runs are overlaid. With mlflow.uri=, runs are
read from that store too.

formats:
  table    what a run prints
  md       Markdown that fits a pull-request comment
  csv      a row for each result, with every metric
  html     one self-contained page with curves
  junit    XML for a CI system's page of tests
  nvbench  JSON for NVBench's compare tools
  bencher  Bencher Metric Format
  github   JSON for github-action-benchmark's customSmallerIsBetter
  ranking  JSON with each candidate's rank, or why it failed

examples:
  kernrig report
  kernrig report outputs/OLD outputs/NEW -o both.html
  kernrig report --best block,num_warps
  kernrig report latest --format csv > results.csv"""


def main(arguments: list[str]) -> int:
    parser = Parser(
        "report",
        "[RUN...] [--best AXIS,...] [--format F] [-o FILE] [output_dir=DIR]",
        "Show or export stored runs.",
        _EPILOG,
    )
    parser.add_argument("--format", metavar="F", type=str.lower, help="by default told from FILE's name, or else table")
    add_output_flag(parser, "write there instead of to stdout")
    parser.add_argument(
        "--best", metavar="AXIS,...", action="append", help="keep only the fastest case over these axes"
    )
    options = parser.read(arguments)
    outputs = read_outputs(options.output or ["-"], "nvbench", options.format)

    from runner import api
    from runner.cli.terminal import Terminal
    from runner.results.folder import LATEST

    store = store_arguments(options.words)
    references = store.words or [LATEST]
    runs = api.open_stored(references, output_dir=store.output_dir, mlflow=store.mlflow, listener=Terminal())
    for _, name in outputs:
        if name in _JUDGING and (partial := next((run for run in runs if run.lacks), None)):
            raise ConfigError(f"{name} needs the whole of {partial.id}, and the store lacks {partial.lacks}")
    shown = runs
    if options.best:
        from runner.report.winners import keep_best

        shown = keep_best(runs, [axis.strip() for axes in options.best for axis in axes.strip("[]").split(",")])
    write_outputs(outputs, shown)
    for run in runs:
        if run.info.status in ("pending", "running", "interrupted"):
            print(f"kernrig: {run.id} has not finished, so cases may be missing", file=sys.stderr)
        elif not run.results:
            print(f"kernrig: {run.id} holds no results", file=sys.stderr)
    return 0
