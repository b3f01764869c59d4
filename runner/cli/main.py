"""The `kernrig` command: choose the subcommand, and turn failures into messages and exit codes."""

import gc
import importlib
import io
import os
import signal
import stat
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any, NoReturn

from runner.cli.args import COMMANDS
from runner.errors import KernrigError, StorageError, Terminated, exit_code_of
from runner.redaction import redact_text

_FLAGS_WITH_VALUES = (
    "--config-dir", "-cd", "--config-name", "-cn", "--threshold", "--max-rounds", "--ignore", "--format", "--output",
    "-o", "--port", "--op", "--world-size", "--build", "--best", "--tag", "--by", "--steps", "--modules",
    "--share",
)  # fmt: skip
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _stop(number: int, _frame: FrameType | None) -> NoReturn:
    """Handle a signal that ends the command, by raising it as an exception."""
    for name in _STOPPING:
        signal.signal(name, lambda *_: None)  # launchers repeat the signal, and the clean-up is brief
    if number == signal.SIGHUP:
        for descriptor in (1, 2):
            if stat.S_ISCHR(os.fstat(descriptor).st_mode):  # a terminal that has hung up fails every write
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(number)


def find_command(arguments: list[str]) -> tuple[ModuleType, list[str]]:
    """Find the subcommand's module, and the arguments that are its own.

    The module's `main` takes those. It returns a `Finished` if it has stored a run, and otherwise an exit code.
    """
    for index, word in enumerate(arguments):
        if word.startswith("-") or (index and arguments[index - 1] in _FLAGS_WITH_VALUES):
            continue
        if word in COMMANDS:
            module = importlib.import_module(f"runner.cli.{COMMANDS[word][0]}")
            return module, arguments[:index] + arguments[index + 1 :]
        break
    return importlib.import_module("runner.cli.run"), arguments


def main(arguments: list[str]) -> int:
    """Run a command, print its error if it has one, and return its exit code."""
    try:
        command, rest = find_command(arguments)
        ending = command.main(rest)
        sys.stdout.flush()
    except KernrigError as error:
        print(f"kernrig: error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt as stop:
        return exit_code_of(stop)
    except BrokenPipeError:  # `kernrig plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return ending if isinstance(ending, int) else int(ending.exit_code)


class _Stdout(io.TextIOWrapper):
    """Standard output, on which a failure to write is a StorageError. What is left unwritten is dropped."""

    def write(self, text: str) -> int:
        with self._explained():
            return super().write(text)

    def flush(self) -> None:
        with self._explained():
            super().flush()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            raise StorageError(f"cannot write to stdout: {error.strerror}") from None


def entry() -> NoReturn:
    """Be the installed command: set up the streams and signals, run `main`, and exit."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:  # closed, so the next file to be opened would get its number
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "w"))
    out: Any = sys.stdout
    settings = {"line_buffering": out.line_buffering, "write_through": out.write_through, "encoding": out.encoding}
    sys.stdout = _Stdout(out.buffer, errors="replace", **settings)  # µ in an ASCII locale
    sys.stderr.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.excepthook = lambda _, error, __: sys.stderr.write(redact_text("".join(traceback.format_exception(error))))
    for stop in _STOPPING:
        is_under_nohup = stop == signal.SIGHUP and signal.getsignal(stop) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(stop, _stop)
    code = main(sys.argv[1:])
    gc.freeze()  # or Python would spend a fifth of a second on collecting what the exit frees anyway
    sys.exit(code)
