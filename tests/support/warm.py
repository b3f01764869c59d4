"""Running the command in the test's own process, on fork servers that have imported torch already.

Starting Python and importing torch are most of what a short command costs. The workers are real processes all the same.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from unittest import mock

# A fork server lives for one command, and gives the workers its working directory. These outlive many, so each of
# their workers goes to the directory that the supervisor is in by then.
FOLLOW_THE_SUPERVISOR = """
import os, runpy, sys
server, supervisor = os.getpid(), os.getppid()
os.register_at_fork(after_in_child=lambda: os.getppid() == server and os.chdir(f"/proc/{supervisor}/cwd"))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
hosts = contextlib.ExitStack()  # closed at the end of the session


def _following(worker_command):
    def command(*arguments, **options):
        words = worker_command(*arguments, **options)
        if words[1:3] == ["-P", "-m"]:
            words[2:3] = ["-c", FOLLOW_THE_SUPERVISOR]
        return words

    return command


@functools.cache
def _host(has_mock_gpu):
    """The mock GPU has a host of its own, since it is put under torch as that is imported."""
    from runner.launch.host import LocalHost

    return hosts.enter_context(contextlib.closing(LocalHost()))


@contextlib.contextmanager
def warm_host():
    """Have kernrig take its workers from the session's host, in place of starting one."""
    from runner.launch import forkserver

    host = _host("MOCK_GPU_BUILT" in os.environ)
    with (
        mock.patch("runner.runs.hosts.local_host", lambda _=(): contextlib.nullcontext(host)),
        mock.patch.object(forkserver, "worker_command", _following(forkserver.worker_command)),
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


def run_warm(arguments, folder, environment):
    """Call the command's `main`, and give what `subprocess.run` would."""
    from runner import redaction
    from runner.cli.main import main

    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with (
            warm_host(),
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
