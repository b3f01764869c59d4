"""The `kernrig` command: choose the subcommand, and turn failures into messages and exit codes."""

import importlib
import os
import signal
import sys
from types import FrameType, ModuleType
from typing import NoReturn

from runner.errors import KernrigError, Terminated, exit_code_of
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


def _stop(number: int, _frame: FrameType | None) -> NoReturn:
    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, lambda *_: None)  # launchers repeat the signal, and the clean-up is brief
    raise Terminated if number == signal.SIGTERM else KeyboardInterrupt


def find_command(arguments: list[str]) -> tuple[ModuleType, list[str]]:
    """The subcommand's module, and the arguments that are its own."""
    for index, word in enumerate(arguments):
        if word.startswith("-") or arguments[index - 1 : index] in (["--config-dir"], ["-cd"], ["--threshold"]):
            continue
        if word in COMMANDS:
            return importlib.import_module(f"runner.cli.{COMMANDS[word][0]}"), arguments[:index] + arguments[
                index + 1 :
            ]
        break
    return importlib.import_module("runner.cli.run"), arguments


def main(arguments: list[str]) -> int:
    try:
        command, rest = find_command(arguments)
        code: int = command.main(rest)
        sys.stdout.flush()
    except KernrigError as error:
        print(f"kernrig: error: {redact_text(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt as stop:
        return exit_code_of(stop)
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
