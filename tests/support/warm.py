"""Running the command in the test's own process, on fork servers that have imported torch already.

Starting Python and importing torch are most of what a short command costs. The workers are real processes all the same.
"""

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
from unittest import mock

# A fork server gives the workers its working directory, and so is replaced when that changes. These stay, so each of
# their workers goes to the directory that the supervisor is in by then.
FOLLOW_THE_SUPERVISOR = """
import os, runpy, sys
server, supervisor = os.getpid(), os.getppid()
os.register_at_fork(after_in_child=lambda: os.getppid() == server and os.chdir(f"/proc/{supervisor}/cwd"))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
# Dynamo takes as long to import as torch, and each worker that traces or goes backward would import it anew.
IMPORT_DYNAMO = "import gc; gc.disable(); import torch._dynamo"
MADE_UP = ("MY_", "A_", "B_")  # how variables begin that tests invent, and that no library reads
hosts = contextlib.ExitStack()  # closed at the end of the session


def _starting_with(code, worker_command):
    def command(*arguments, **options):
        words = worker_command(*arguments, **options)
        if words[1:3] == ["-P", "-m"]:
            words[2:3] = ["-c", code]
        return words

    return command


def _without_made_up_variables(runtime):
    """kernrig starts a server for each set of variables, lest an import read one. The workers still get them all."""
    variables = tuple((name, value) for name, value in runtime.variables if not name.startswith(MADE_UP))
    return dataclasses.replace(runtime, variables=variables)


@functools.cache
def _warm(has_mock_gpu, has_dynamo):
    """Servers for each state of the imports. The mock GPU is put under torch as that is imported."""
    from runner.runs.warm import Warm

    warm = hosts.enter_context(contextlib.closing(Warm()))
    warm.conditions = lambda: None  # each test has a folder of its own, and many set variables that no import reads
    server_for = warm.host._server
    warm.host._server = lambda runtime: server_for(_without_made_up_variables(runtime))
    return warm


@contextlib.contextmanager
def warm_host(dynamo=False, prelude=""):
    """Have kernrig take its workers from the session's host, in place of starting one.

    `prelude` is code that a new server runs first.
    """
    from runner.launch import forkserver

    warm = _warm("MOCK_GPU_BUILT" in os.environ, dynamo)

    def refreshed():
        warm.refresh()
        return warm

    code = f"{IMPORT_DYNAMO if dynamo else ''}\n{prelude}{FOLLOW_THE_SUPERVISOR}"
    with (
        mock.patch("runner.runs.hosts.warm_in_use", refreshed),
        mock.patch.object(forkserver, "worker_command", _starting_with(code, forkserver.worker_command)),
    ):
        yield


@contextlib.contextmanager
def _redirected(name, descriptor, file):
    """Send a standard stream to the file, with what child processes write to it."""
    saved = os.dup(descriptor)
    os.dup2(file.fileno(), descriptor)
    stream = open(descriptor, "w", buffering=1, closefd=False)  # noqa: SIM115 (a logging handler may keep it)
    try:
        with mock.patch.object(sys, name, stream):
            yield
    finally:
        stream.flush()
        os.dup2(saved, descriptor)
        os.close(saved)


def run_warm(arguments, folder, environment, dynamo=False):
    """Call the command's `main`, and give what `subprocess.run` would."""
    from runner import redaction
    from runner.cli.main import main

    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with (
            warm_host(dynamo),
            contextlib.chdir(folder),
            mock.patch.dict(os.environ, environment),
            mock.patch.object(redaction, "_known", []),  # or an earlier command's secrets would hide a leak
            _redirected("stdout", 1, stdout),
            _redirected("stderr", 2, stderr),
        ):
            redaction.remember(os.environ)
            try:
                code = main(arguments)
            except SystemExit as stop:  # as after --help
                code = stop.code
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())
