"""`kernrig capture`: write benchmarks of the ops that one case's call makes."""

import sys
from pathlib import Path

from runner.cli.args import Parser, add_config_flags, read_request
from runner.units import counted, format_time, parse_number

_DESCRIPTION = """\
Run the call of one case, and write a new config with a benchmark for each of
its ops, at their real shapes and with their numbers of calls. Add a variant to
one of them, and the report predicts what it would gain in the whole call."""
_EPILOG = """\
examples:
  kernrig capture model.yaml -o ops.yaml
  kernrig capture model.yaml batch=8 autograd=backward -o ops.yaml
  kernrig capture model.yaml --modules LlamaRMSNorm,LlamaMLP -o ops.yaml"""


def main(arguments: list[str]) -> int:
    usage = "FILE [NAME=VALUE...] -o FILE [--modules NAME,...] [--share PERCENT]"
    parser = Parser("capture", usage, _DESCRIPTION, _EPILOG)
    add_config_flags(parser, sweeps=False)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="a new file for the config")
    parser.add_argument(
        "--modules", metavar="NAME,...", action="append", default=[], help="classes of modules to take whole"
    )
    parser.add_argument(
        "--share", metavar="PERCENT", default="95", help="take the ops that make up so much of the ops' time (95)"
    )
    options = parser.read(arguments)
    classes = [name.strip() for names in options.modules for name in names.split(",")]
    if not all(map(str.isidentifier, classes)):
        parser.error("--modules takes the bare names of classes, such as LlamaRMSNorm,LlamaMLP")
    share = parse_number(options.share.removesuffix("%")) / 100
    if 0 < share <= 0.01 and not options.share.endswith("%"):
        parser.error(f"--share is a percentage. Write {options.share}% if that is meant, or else {10_000 * share:g}")

    from runner import api
    from runner.cli.terminal import Terminal, notice
    from runner.redaction import redact_text
    from runner.runs.finished import shown
    from runner.textfiles import printable

    request = read_request(options.words, options)
    captured = api.capture(request, Path(options.output), modules=classes, share=share, listener=Terminal())
    lines = [f"{captured.case} takes {format_time(captured.time_us)}", ""]
    lines.append(f"  {'share':>6}  {'time':>9}  {'calls':>6}  {'rows':>4}  benchmark")
    for op in captured.ops:
        if op.benches:
            figures = f"{op.share:6.1%}  {format_time(op.time_us):>9}  {op.calls:6,}  {op.rows:4}"
            lines.append(f"  {figures}  {', '.join(op.benches)}")
    for line in (*lines, "", *captured.remarks()):
        print(printable(redact_text(line)))
    sys.stdout.flush()
    path = shown(captured.path.absolute())
    beside = f" and {shown(captured.folder.absolute())}/" if captured.folder else ""
    count = counted(sum(len(op.benches) for op in captured.ops), "part")
    notice(f"Wrote {path}{beside}, with the whole call and {count}. To measure them, run: kernrig {path}")
    return 0
