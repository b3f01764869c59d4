"""`kernrig compare`: give verdicts from two stored runs."""

import argparse
import sys

from runner.cli.args import Parser, add_output_flag, read_outputs, store_arguments, write_outputs
from runner.errors import BadValue
from runner.stats.verdict import DEFAULT_THRESHOLD
from runner.units import parse_fraction

_DESCRIPTION = """\
Verdicts from two stored runs or sweeps, each a folder, an id, `latest`, or
tag:NAME=VALUE for the latest with that tag. Exits 1 if a case is slower, failed
or missing, or if none is in common; with fail_on=inconclusive, also if one is
undecided, and with fail_on=memory, if its peak memory grew. `kernrig ab` is the
stronger test. Two runs that Nsight Compute has profiled get no verdict, but the
metrics and findings that differ by more than the threshold. With mlflow.uri=,
runs are read from that store too."""
_GATES = ("skipped", "inconclusive", "memory")


def _threshold(text: str) -> float:
    try:
        return parse_fraction(text)
    except BadValue as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_ignore_flag(parser: Parser) -> None:
    parser.add_argument(
        "--ignore",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        metavar="AXIS",
        help="match cases without this axis; `inputs` or inputs.NAME lets inputs differ",
    )


def add_threshold_flag(parser: Parser) -> None:
    parser.add_argument(
        "--threshold", type=_threshold, default=DEFAULT_THRESHOLD, metavar="3%", help="the smallest change that counts"
    )


def add_verdict_flags(parser: Parser) -> None:
    add_threshold_flag(parser)
    add_output_flag(parser, "also write the verdicts there, as .md, .xml (JUnit), .html, .csv, .json or .txt")
    add_ignore_flag(parser)
    parser.add_argument(
        "--json", action="store_true", help="print {cases: [{case, device, verdict, ratio, low, high}]}"
    )


def main(arguments: list[str]) -> int:
    parser = Parser("compare", "OLD NEW [--threshold 3%%] [--ignore AXIS] [--json]", _DESCRIPTION)
    add_verdict_flags(parser)
    options = parser.read(arguments)
    from runner import api
    from runner.cli.terminal import Terminal, notice, show_verdicts
    from runner.config.fields import as_list, pick
    from runner.config.overrides import read_value, split_word
    from runner.report.formats import Compared
    from runner.report.profile_changes import headline
    from runner.report.verdicts import count_verdicts

    outputs = read_outputs(options.output, "verdicts")
    gates = [word for word in options.words if word.startswith("fail_on=")]
    words, output_dir, mlflow = store_arguments([word for word in options.words if word not in gates])
    if len(words) != 2:
        parser.error("give two runs, OLD and NEW")
    given = []
    for word in gates:
        given += [pick(gate, _GATES) for gate in as_list(read_value(split_word(word)).value)]
    old, new = words
    fail_on = given if gates else None
    comparison = api.compare(
        old,
        new,
        threshold=options.threshold,
        ignore=options.ignore,
        fail_on=fail_on,
        output_dir=output_dir,
        mlflow=mlflow,
        listener=Terminal(),
    )
    compared = Compared(
        comparison.verdicts, comparison.differences, comparison.fail_on, comparison.profiles, comparison.exit_code
    )
    if comparison.profiles is not None:
        write_outputs([(None, "verdicts" if options.json else "table"), *outputs], comparison.runs, compared)
        sys.stdout.flush()
        notice(f"{headline(comparison.profiles)}.")
        return comparison.exit_code
    show_verdicts(comparison.verdicts, options.json, comparison.differences)
    write_outputs(outputs, comparison.runs, compared)
    notice("note: this is weaker than `kernrig ab`: whatever else changed between the two runs counts as a change.")
    if any(verdict.ratio is not None and verdict.rounds < 3 for verdict in comparison.verdicts):
        notice("note: with under 3 rounds the spread between processes is assumed, cautiously. Use rounds=5.")
    notice(count_verdicts(comparison.verdicts) + (", and fail_on has skipped" if comparison.fails_for_skips else ""))
    return comparison.exit_code
