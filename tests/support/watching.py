"""Driving `kernrig --watch` through a pipe, and packages that count as installed."""

import contextlib
import queue
import signal
import subprocess
import textwrap
import threading

_PATIENCE_S = 120
_ENOUGH_MODULES = 60  # for a package to be preloaded


class Watch:
    """A running watch. What it prints on stdout and stderr is read together."""

    def __init__(self, kernrig, process):
        self.process = process
        self._kernrig = kernrig
        self._lines = queue.SimpleQueue()
        threading.Thread(
            target=lambda: [*map(self._lines.put, process.stdout), self._lines.put("")], daemon=True
        ).start()

    def read_until(self, start="Watching"):
        """Give what is printed up to a line that starts so."""
        lines = []
        while not (lines and lines[-1].startswith(start)):
            lines.append(self._lines.get(timeout=_PATIENCE_S))
            assert lines[-1], "".join(lines)
        return "".join(lines)

    def save(self, name, text, by_rename=False):
        """Save a file, and give what the next pass prints."""
        if by_rename:
            self._kernrig.write(f"{name}.tmp~", text).replace(self._kernrig.folder / name)
        else:
            self._kernrig.write(name, text)
        return self.read_until()

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(_PATIENCE_S), "".join(iter(self._lines.get, ""))


@contextlib.contextmanager
def watching(kernrig, *arguments):
    with kernrig.start(*arguments, "--watch", stderr=subprocess.STDOUT, env={"COLUMNS": "200"}) as process:
        try:
            yield Watch(kernrig, process)
        finally:
            process.kill()


def install(site, name, code=""):
    """Write a large package, in which IMPORTER is the process that has imported it. `code` runs at its end."""
    (folder := site / name).mkdir(parents=True, exist_ok=True)
    parts = [f"part{number}" for number in range(_ENOUGH_MODULES)]
    for part in parts:
        (folder / f"{part}.py").touch()
    start = f"import os\nfrom . import {', '.join(parts)}\nIMPORTER = os.getpid()\n"
    (folder / "__init__.py").write_text(start + textwrap.dedent(code))
