"""`kernrig init`: draft a benchmark's YAML, or list what a file has to benchmark."""

import shlex
import sys
from pathlib import Path

from runner.cli.args import Parser
from runner.draft.files import new_files, require_new
from runner.textfiles import expand_home, printable

_DESCRIPTION = """\
Draft the YAML of a benchmark for a CUDA kernel or host function, a Triton
kernel, a Python function or a module. Comments mark what is a guess, and the
check is yours to fill in. With a file alone, list what it has to benchmark."""
_EPILOG = """\
examples:
  kernrig init kernels.cu
  kernrig init kernels.cu:axpy -o axpy.yaml
  kernrig init model.py:Model"""


def main(arguments: list[str]) -> int:
    parser = Parser("init", "FILE[:NAME] [-o FILE]", _DESCRIPTION, _EPILOG)
    parser.add_argument("-o", "--output", metavar="FILE", default="-", help="a new file for it, in place of stdout")
    options = parser.read(arguments)
    if len(options.words) != 1:
        parser.error("give one target, such as k.cu:name or k.py:name")
    output = None if options.output == "-" else expand_home(options.output)
    if output:
        require_new("init", output)

    from runner.cli.terminal import Terminal, notice
    from runner.draft.target import Target
    from runner.runs.finished import shown

    target = Target(options.words[0])
    if target.name is None:
        offers = {shlex.quote(f"{target.written}:{offer.name}"): offer for offer in target.offers()}
        if output:
            parser.error(f"-o needs something to draft, such as {next(iter(offers))}")
        width = max(map(len, offers))
        for word, offer in offers.items():
            print(printable(f"{word:{width}}  {offer.what} ({', '.join(offer.parameters)})"))
        sys.stdout.flush()
        notice(f"To draft one: kernrig init {next(iter(offers))} -o bench.yaml")
        return 0
    text = target.draft(output.parent.resolve() if output else Path.cwd(), Terminal())
    if output:
        advice = f"Go through its guesses and add a check, then run: kernrig {shown(output.absolute())}"
        with new_files({output: text}):
            notice(f"Wrote {output}. {advice}")
    else:
        sys.stdout.write(text)
    return 0
