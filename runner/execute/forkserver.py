"""The supervisor's end of a warm server."""

import asyncio
import json
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import Any

from runner.execute.pipes import Reader, Writer, by_line
from runner.execute.variables import worker_command

_TAIL_BYTES = 8 << 10


class Child:
    """A process in a session of its own, so that Ctrl-C reaches only the supervisor."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        command: list[str],
        on_output: Callable[[bytes], None],
        on_exit: Callable[[int], None],
        **options: Any,
    ) -> None:
        output, output_end = os.pipe()
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output_end,
                stderr=output_end,
                start_new_session=True,
                **options,
            )
        finally:
            os.close(output_end)
        self._output = Reader(loop, output, on_output)
        self._on_exit = on_exit
        threading.Thread(target=self._wait, args=(loop,), daemon=True).start()

    def _wait(self, loop: asyncio.AbstractEventLoop) -> None:
        code = self.process.wait()
        try:
            loop.call_soon_threadsafe(self._exited, code)
        except RuntimeError:  # the host has closed
            return

    def _exited(self, code: int) -> None:
        self._output.drain()
        self._output.close()
        self._on_exit(code)

    def end(self) -> None:
        """It ends its descendants first."""
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        self._output.close()


class ForkServer:
    """`on_exit(worker, code, text)` is called for each worker that ends; `text` is the server's, if that died."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        address: str,
        env: dict[str, str],
        python: str | None,
        on_exit: Callable[[int, int, str], None],
    ) -> None:
        self.workers: set[int] = set()
        self.alive = True
        self._on_exit = on_exit
        self._tail = b""
        (requests, requests_end), (replies, replies_end) = os.pipe(), os.pipe()
        command = worker_command("server", address, requests, replies_end, python=python)
        self.child = Child(loop, command, self._note, self._died, env=env, pass_fds=(requests, replies_end))
        os.close(requests)
        os.close(replies_end)
        self._requests = Writer(loop)
        self._requests.attach(requests_end)
        self._replies = Reader(loop, replies, by_line(self._reaped))

    def _note(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]

    def _reaped(self, line: bytes) -> None:
        worker, code = map(int, line.split())
        self.workers.discard(worker)
        self._on_exit(worker, code, "")

    def _died(self, code: int) -> None:
        self._replies.drain()
        self.end()
        for worker in sorted(self.workers):
            self._on_exit(worker, code or 1, self._tail.decode(errors="replace"))

    def fork(self, worker: int, env: dict[str, str]) -> None:
        self.workers.add(worker)
        self._requests.write(json.dumps({"number": worker, "env": env}).encode() + b"\n")

    def end(self) -> None:
        self.alive = False
        self.child.end()
        self._requests.close()
        self._replies.close()
