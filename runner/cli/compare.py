"""`kernrig compare`."""

import argparse

from runner.analysis.verdict import DEFAULT_THRESHOLD, fails
from runner.cli.arguments import Parser, store_arguments
from runner.errors import BadValue
from runner.units import parse_fraction

_DESCRIPTION = """\
Verdicts from two stored runs or sweeps, each a folder, an id or `latest`. Exits 1
if a case is slower, failed or missing, or if none is in common; with
fail_on=inconclusive, also if one is undecided. `kernrig ab` is the stronger test."""


def _threshold(text: str) -> float:
    try:
        return parse_fraction(text)
    except BadValue as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_verdict_flags(parser: Parser) -> None:
    parser.add_argument(
        "--threshold", type=_threshold, default=DEFAULT_THRESHOLD, metavar="3%", help="the smallest change that counts"
    )
    parser.add_argument(
        "--ignore",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        metavar="AXIS",
        help="match cases without this axis",
    )
    parser.add_argument(
        "--json", action="store_true", help="print {cases: [{case, device, verdict, ratio, low, high}]}"
    )


def main(arguments: list[str]) -> int:
    parser = Parser("compare", "OLD NEW [--threshold 3%%] [--ignore AXIS] [--json]", _DESCRIPTION)
    add_verdict_flags(parser)
    options = parser.read(arguments)
    from runner.analysis.stored import compare, differences
    from runner.config.fields import as_list, pick
    from runner.config.overrides import read_value, split_word
    from runner.pipeline.verdicts import count_verdicts, print_verdicts
    from runner.report.progress import notice
    from runner.results.folder import find_folder, open_runs

    gates = [word for word in options.words if word.startswith("fail_on=")]
    words, output_dir, _ = store_arguments([word for word in options.words if word not in gates])
    if len(words) != 2:
        parser.error("give two runs, OLD and NEW")
    old, new = (open_runs(find_folder(word, output_dir)) for word in words)
    stored = [gate for run in new for gate in run.info.config.get("fail_on", ())]
    given = [
        pick(gate, ("skipped", "inconclusive"))
        for word in gates
        for gate in as_list(read_value(split_word(word)).value)
    ]
    fail_on = given if gates else stored
    verdicts = compare(old, new, options.threshold, options.ignore)
    print_verdicts(verdicts, options.json, differences(old, new, options.ignore))
    notice("note: this is weaker than `kernrig ab`: whatever else changed between the two runs counts as a change.")
    if any(found.ratio is not None and found.rounds < 3 for found in verdicts):
        notice("note: with under 3 rounds the spread between processes is assumed, cautiously. Use rounds=5.")
    skipped = "skipped" in fail_on and any(result.status == "skipped" for run in new for result in run.results)
    notice(count_verdicts(verdicts) + ", and fail_on has skipped" * skipped)
    return int(skipped or fails(verdicts, strict="inconclusive" in fail_on))
