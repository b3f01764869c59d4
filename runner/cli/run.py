"""`kernrig [FILE] [OVERRIDE...]`: measure a run or a sweep, or only show its config."""

import argparse
import json
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from runner.cli.args import COMMANDS, REVISION, Parser, add_config_flags, read_request
from runner.errors import ConfigError
from runner.version import __version__

if TYPE_CHECKING:
    from runner.runs.finished import Finished

_DESCRIPTION = """\
Measure GPU kernels and collectives that are described in YAML, store the
results under outputs/, and log them to MLflow.

  kernrig                                  the smoke suite, on this machine
  kernrig bench=all_reduce world_size=[2,4] size=1KiB..64MiB
  kernrig axpy.yaml block=[128,256] device=all        your file, on every GPU
  kernrig axpy.yaml --watch                           again after each save
  kernrig -m bench=all_reduce env.NCCL_ALGO=Ring,Tree a job for each value
  kernrig git:v1.0..main axpy.yaml --steps 10         ten commits, for `history`
  kernrig ab old/axpy.yaml new/axpy.yaml              is the new one slower?"""
_EPILOG = """\
overrides:
  bench=NAME suite=NAME   built-in benchmarks; `kernrig list` shows them
  AXIS=VALUES             a value, [a,b] or a range: 1KiB..1MiB:x4, 0..256:+64
  device=auto|cpu|cuda:1|all    rounds=5    env.NAME=VALUE    tags.NAME=VALUE
  measure.budget=5s    timeout.op=10s    trace=true    counters=true
  output_dir=DIR    mlflow.uri=URL    mlflow.enabled=false
  `kernrig --cfg job` shows every key.

commands (each has its own --help):
{commands}

exit codes: 0 all is well; 1 a case failed, or nothing was measured; 2 bad
arguments or config; 3 measured, but MLflow's copy is incomplete; 130 and 143
interrupted."""
_NOT_WATCHED = ("cfg", "package", "info", "shell_completion", "schema", "steps", "build", "profile")
_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def _parser() -> Parser:
    commands = "\n".join(f"  {name:<9}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = Parser(
        "",
        "[COMMAND] [git:REV] [FILE] [NAME=VALUE...] [-m] [--watch] [--explain] [--profile]",
        _DESCRIPTION,
        _EPILOG.format(commands=commands),
    )
    add_config_flags(parser)
    parser.add_argument("--watch", action="store_true", help="measure again whenever a file of the run is saved")
    parser.add_argument("--steps", type=int, metavar="N", help="with git:A..B: the commits to measure, ends included")
    parser.add_argument("--build", metavar="CMD", help="with git:REV: a shell command to run in each checkout")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"), help="print the config, and run nothing")
    parser.add_argument("--package", "-p", metavar="KEY", help="with --cfg: only this key")
    parser.add_argument(
        "--info", "-i", choices=_INFO, metavar="TOPIC", help=f"how Hydra composed it: {', '.join(_INFO)}"
    )
    parser.add_argument("--shell-completion", "-sc", action="store_true", help='eval "$(kernrig -sc install=bash)"')
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of config files, for editors")
    parser.add_argument("--version", action="version", version=f"kernrig {__version__}")
    return parser


def _show(options: argparse.Namespace) -> None:
    """Print what --schema, --shell-completion, --info or --cfg asks for."""
    from runner.config import inspection
    from runner.config.schema import json_schema
    from runner.config.sweep import Jobs

    if options.schema:
        print(json.dumps(json_schema(), indent=1))
    elif options.shell_completion:
        inspection.complete(options.words, list(COMMANDS))
    elif options.info:
        print(inspection.hydra_info(Jobs(read_request(options.words, options)), options.info), end="")
    else:
        print(inspection.config_text(Jobs(read_request(options.words, options)), options.cfg, options.package), end="")


def _watch(options: argparse.Namespace, arguments: list[str]) -> NoReturn:
    defaults = _parser().read([])
    given = [f"--{name.replace('_', '-')}" for name in _NOT_WATCHED if vars(options)[name] != vars(defaults)[name]]
    if given := given + [word for word in options.words if word.startswith(REVISION)]:
        raise ConfigError(f"--watch measures the working tree again and again, so it cannot go with {given[0]}")
    request = read_request(options.words, options, [word for word in arguments if word != "--watch"])
    from runner.cli.watch import watch

    watch(request)


def main(arguments: list[str]) -> "Finished | int":
    # A bare --info must not take the override after it for its topic.
    spelled = [
        "--info=all" if word in ("--info", "-i") and following not in _INFO else word
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]
    options = _parser().read(spelled)
    if options.watch:
        _watch(options, arguments)
    if options.cfg or options.info or options.shell_completion or options.schema:
        _show(options)
        return 0
    from runner import api
    from runner.cli.terminal import Terminal

    revisions = [word.removeprefix(REVISION) for word in options.words if word.startswith(REVISION)]
    if len(revisions) > 1 or "" in revisions:
        raise ConfigError("name one revision, as in git:main, or one range, as in git:v1.0..main")
    request = read_request([word for word in options.words if not word.startswith(REVISION)], options, arguments)
    request = replace(request, revision=next(iter(revisions), None))
    return api.run(request, Terminal(), steps=options.steps, build=options.build)
