"""`kernrig ab`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from runner.cli.arguments import Parser, is_override
from runner.cli.compare import add_verdict_flags
from runner.cli.request import add_config_flags, read_request, recorded
from runner.errors import ConfigError
from runner.units import parse_count

if TYPE_CHECKING:
    from runner.pipeline.ending import Finished

_DESCRIPTION = """\
Is B slower than A? Both are measured in turn, in fresh processes and in random
order, until each case is decided. A and B are each one shell word that holds a
file, overrides or both; all that follows them applies to both.

  kernrig ab old/axpy.yaml new/axpy.yaml n=2**24
  kernrig ab block=128 block=256 bench=saxpy
  kernrig ab env.NCCL_ALGO=Ring env.NCCL_ALGO=Tree bench=all_reduce

Exits 1 if a case is slower, failed or missing; with fail_on=inconclusive, also
if one is undecided."""


def _side(word: str) -> list[str]:
    try:
        whole = " " not in word or (len(word) < 4000 and Path(word).expanduser().is_file())
        words = [word] if whole else shlex.split(word)
    except (ValueError, OSError) as error:
        raise ConfigError(f"cannot read the side {word!r}: {error}") from None
    # `size=[1KiB, 2KiB]` is one override.
    return (
        [word]
        if is_override(word) and any(part.count("[") != part.count("]") for part in words)
        else [*filter(None, words)]
    )


def execute(arguments: list[str]) -> "Finished":
    parser = Parser("ab", "A B [FILE] [NAME=VALUE...] [--threshold 3%%] [--json]", _DESCRIPTION)
    add_verdict_flags(parser)
    parser.add_argument("--max-rounds", metavar="N", help="pairs to measure at most for an undecided case (192)")
    add_config_flags(parser, runs=False)
    options = parser.read(arguments)
    if len(options.words) < 2:
        parser.error("give two sides, A and B")
    from runner.config.jobs import Jobs

    sides, common = [_side(word) for word in options.words[:2]], options.words[2:]
    sources = [Jobs(read_request([*common, *side], options)) for side in sides]
    if any(source.multirun for source in sources):
        raise ConfigError("a side of `ab` cannot be a sweep. Put the values on an axis")
    jobs = [source.expand()[0] for source in sources]
    from runner.analysis.paired import DEFAULT_MAX_ROUNDS, MOST_ROUNDS
    from runner.pipeline.pairing import Rules, run_ab

    max_rounds = parse_count(options.max_rounds or DEFAULT_MAX_ROUNDS, 1)
    if max_rounds > MOST_ROUNDS:
        parser.error(f"--max-rounds can be {MOST_ROUNDS} at most")
    return run_ab(
        jobs, Rules(options.threshold, max_rounds, options.ignore, options.json), recorded(["ab", *arguments])
    )


def main(arguments: list[str]) -> int:
    return execute(arguments).exit_code
