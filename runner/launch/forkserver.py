"""The supervisor's end of a fork server, which imports torch once and forks a worker for each request.

Its child process and pipes never hold up the event loop, whatever the process at the other end does. Workers are
reached through the same classes.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import Any

from runner.framing import READ_BYTES, CappedText, FrameBuffer, frame
from runner.launch.runtime import worker_command
from runner.launch.stamps import Stamps, file_time_ns

_MAX_DRAINED_READS = 32  # a writer may never stop


class Reader:
    """Passes what arrives on a descriptor to `consume`, on the event loop. It owns the descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop, descriptor: int, consume: Callable[[bytes], None]) -> None:
        self._loop = loop
        self._descriptor: int | None = descriptor
        self._consume = consume
        os.set_blocking(descriptor, False)
        loop.add_reader(descriptor, self._read)

    def _read(self) -> bool:
        """Read once, and return whether anything came."""
        if self._descriptor is None:
            return False
        try:
            data = os.read(self._descriptor, READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if data:
            self._consume(data)
        else:
            self.close()
        return bool(data)

    def drain(self) -> None:
        """Read what is there now, without waiting for the loop."""
        for _ in range(_MAX_DRAINED_READS):
            if not self._read():
                break

    def close(self) -> None:
        if self._descriptor is not None:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None


class Writer:
    """Writes to a descriptor without blocking, and owns it.

    It keeps what cannot be written yet, also before there is anywhere to write it.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._descriptor: int | None = None
        self._unsent = bytearray()

    def attach(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self.write(b"")

    def write(self, data: bytes) -> None:
        self._unsent += data
        if self._descriptor is None:
            return
        try:
            del self._unsent[: os.write(self._descriptor, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the reader has died, which is reported as its exit
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._descriptor, self.write, b"")
        else:
            self._loop.remove_writer(self._descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            self._loop.remove_writer(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None


def by_frame(consume: Callable[[bytes], None]) -> Callable[[bytes], None]:
    """Make a Reader's callback that hands `consume` one whole message at a time."""
    buffer = FrameBuffer()

    def feed(data: bytes) -> None:
        for message in buffer.feed(data):
            consume(message)

    return feed


class Child:
    """A child process whose output and exit are reported on the event loop.

    It has a session of its own, so that Ctrl-C reaches only the supervisor.
    """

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
        """Ask the process to end, even if it is stopped. It ends its descendants first."""
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        self._output.close()


class ForkServer:
    """A process of worker/forkserver.py, and the workers that it has forked.

    `on_exit(worker, code, output)` is called for each worker that ends. `output` is the server's own, if that has died.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, on_exit: Callable[[int, int, str], None]) -> None:
        self.workers: set[int] = set()
        self.alive = True
        self.is_ready = False  # its imports are over
        self.harmless = 0  # the steps before the one that left it unfit, if one did
        self.settled = threading.Event()  # it is ready, or has ended
        self._loop = loop
        self._on_exit = on_exit
        self._began_ns = file_time_ns()
        self._stamps: Stamps | None = None
        self._tail: list[str] = []
        self._output = CappedText(self._tail.append, head_bytes=0)
        self._requests = Writer(loop)
        self._replies: Reader | None = None
        self._child: Child | None = None
        self._pid: int | None = None  # where another server has forked it

    def start(self, address: str, env: dict[str, str], python: str | None) -> None:
        """Start the process, as a child of this one."""
        requests, requests_end = os.pipe()
        replies, replies_end = os.pipe()
        command = worker_command("server", address, requests, replies_end, python=python)
        self._child = Child(
            self._loop, command, self._output.feed, self.died, env=env, pass_fds=(requests, replies_end)
        )
        os.close(requests)
        os.close(replies_end)
        self.attach(requests_end, replies)

    def attach(self, requests: int, replies: int, pid: int | None = None) -> None:
        """Take the pipes of the process. `pid` is for one that another server has forked."""
        self._pid = pid
        self._requests.attach(requests)
        self._replies = Reader(self._loop, replies, by_frame(self._on_reply))

    def _on_reply(self, line: bytes) -> None:
        reply = json.loads(line)
        if "worker" in reply:
            self.workers.discard(reply["worker"])
            self._on_exit(reply["worker"], reply["code"], "")
        elif "harmless" in reply:
            self.harmless = reply["harmless"]
        else:
            self.is_ready = True
            if reply:  # a preloaded server lists nothing, since it ends with its command
                self._stamps = Stamps(self._began_ns, **reply)
            self.settled.set()

    def is_current(self) -> bool:
        """Whether a new server would import the same code. One that is still at its imports is taken to."""
        return self.alive and (self._stamps is None or self._stamps.hold())

    def died(self, code: int) -> None:
        if self._replies:
            self._replies.drain()
        self._pid = None
        self.end()
        self._output.flush()
        for worker in sorted(self.workers):
            self._on_exit(worker, code or 1, "".join(self._tail))

    def fork(self, worker: int, env: dict[str, str], **more: object) -> None:
        self.workers.add(worker)
        self._requests.write(frame(json.dumps({"number": worker, "env": env, **more}).encode()))

    def end(self) -> None:
        """End the process. Its workers end with it."""
        self.alive = False
        if self._child:
            self._child.end()
            if not self.is_ready:  # it has no workers to end, and may be stuck in an import
                self._child.process.kill()
        elif self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)  # the server that forked it ends what it leaves
        self._requests.close()
        if self._replies:
            self._replies.close()
        self.settled.set()
