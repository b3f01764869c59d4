"""The `kernrig` command: choose the subcommand, and turn failures into messages and exit codes."""

import importlib
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

from runner.errors import KernrigError
from runner.redaction import redact_text

# Each is imported only when it is used, which keeps `--help` and config errors quick.
COMMANDS = {
    "plan": ("plan", "validate and list the cases; measure nothing"),
    "list": ("listing", "the built-in benchmarks and suites"),
    "resume": ("resume", "finish a run that was cut short"),
    "ab": ("ab", "run two sides interleaved, and say whether B is slower"),
    "compare": ("compare", "verdicts from two stored runs"),
    "report": ("report", "show or export stored runs"),
    "import": ("importing", "make a run from nccl-tests output"),
    "ui": ("ui", "start MLflow's UI and print the link to the curves"),
    "sync": ("sync", "bring MLflow up to date from run folders"),
    "doctor": ("doctor", "what this machine can do, and what is missing"),
}


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does."""


def _stop(number: int, _frame: FrameType | None) -> NoReturn:
    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, lambda *_: None)  # launchers repeat the signal, and the clean-up is brief
    raise Terminated if number == signal.SIGTERM else KeyboardInterrupt


def main(arguments: list[str]) -> int:
    name = next((word for word in arguments if not word.startswith("-")), "")
    module = "run"
    if name in COMMANDS:
        arguments = arguments.copy()
        arguments.remove(name)
        module = COMMANDS[name][0]
    try:
        code: int = importlib.import_module(f"runner.cli.{module}").main(arguments)
        sys.stdout.flush()
    except KernrigError as error:
        print(f"kernrig: error: {redact_text(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt as stop:
        return 143 if isinstance(stop, Terminated) else 130
    except BrokenPipeError:  # `kernrig plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code


def entry() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]  # µ in an ASCII locale
    signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGTERM, _stop)
    sys.exit(main(sys.argv[1:]))
