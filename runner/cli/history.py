"""`kernrig history`: follow each case over the stored runs."""

import sys

from runner.cli.args import Parser, add_output_flag, read_outputs, store_arguments
from runner.cli.compare import add_threshold_flag
from runner.errors import ConfigError

_DESCRIPTION = """\
Follow each case over the stored runs, and name the runs where its time changed.

  kernrig history 'matmul*' --tag branch=main -o history.html
  kernrig history mlflow.uri=http://tracker:5000    # a server's runs too"""


def main(arguments: list[str]) -> int:
    parser = Parser("history", "[CASE_GLOB] [--tag NAME=VALUE] [--by commit|time] [--json] [-o FILE]", _DESCRIPTION)
    parser.add_argument("--tag", metavar="NAME=VALUE", action="append", default=[], help="only the runs with this tag")
    parser.add_argument("--by", choices=("commit", "time"), help="the order; by commit where the repository has them")
    add_threshold_flag(parser)
    parser.add_argument("--json", action="store_true", help="print {changes, possible_changes, lines}")
    add_output_flag(parser, "also write it there, as .html, .json or .txt")
    options = parser.read(arguments)
    from runner import api
    from runner.cli.terminal import Terminal, notice
    from runner.report import history
    from runner.report.formats import write_file

    words, output_dir, mlflow = store_arguments(options.words)
    if len(words) > 1:
        parser.error("give one CASE_GLOB, in quotes")
    renderers = {"table": history.render_text, "json": history.render_json, "html": history.render_page}
    outputs = read_outputs(options.output, "json")
    for path, name in outputs:
        if name not in renderers:
            raise ConfigError(f"{path}: a history is written as .html, .json or .txt")
    trends = api.history(
        *words,
        tags=options.tag,
        by=options.by,
        threshold=options.threshold,
        output_dir=output_dir,
        mlflow=mlflow,
        listener=Terminal(),
    )
    sys.stdout.write(renderers["json" if options.json else "table"](trends))
    for path, name in outputs:
        if path:
            write_file(path, renderers[name](trends))
            notice(f"Wrote {path}")
    notice(history.summary(trends))
    return 0
