"""A worker's main loop: connect to the supervisor, and carry out its messages until it says to quit."""

import errno
import faulthandler
import os
import queue
import re
import select
import signal
import socket
import sys
import threading
import traceback
from types import ModuleType
from typing import Literal, NoReturn

import torch

from runner import protocol, triton_internals
from runner.errors import KernrigError, MissingName, Skip
from runner.framing import READ_BYTES, FrameBuffer
from runner.installed import is_installed, is_kernrigs
from runner.redaction import redact_text, remember
from runner.worker.candidate import cause_of
from runner.worker.case import discover_cases, precompile_case, run_case
from runner.worker.device import Device
from runner.worker.distributed import ProcessGroups
from runner.worker.probe import probe
from runner.worker.process_state import OWN_THREAD
from runner.worker.scripts import HAD_TO_RUN
from runner.worker.timing.cpu import CpuDevice

# What gloo and NCCL say, since they raise a plain RuntimeError for everything.
_TIMED_OUT = re.compile(r"Timed out waiting|Operation timed out|Wait timeout|operation timeout|timed out after", re.I)
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|pair closure|Broken pipe|connectFullMesh failed|(Read|Write) error \[|"
    r"Socket closed|remote process exited|communicator was aborted",
    re.I,
)
_MIN_HEARTBEAT_S = 0.01
_MAX_HEARTBEAT_S = 0.25


def _classify(error: BaseException | None, several_ranks: bool) -> Literal["raised", "skip", "timeout", "peer"]:
    """Tell whether a rank failed by itself or for want of another. The text cannot tell which other one it was."""
    if isinstance(error, Skip):
        return "skip"
    while error is not None and several_ranks:
        if isinstance(error, RuntimeError) and _TIMED_OUT.search(str(error)):
            return "timeout"
        if isinstance(error, RuntimeError) and _PEER_GONE.search(str(error)):
            return "peer"
        error = error.__cause__ or error.__context__
    return "raised"


def _summarise(error: BaseException) -> str:
    """Describe an error briefly, with the innermost line of the user's code that led to it."""
    if isinstance(error, Skip):
        return str(error) or "the code skipped it"
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error}"
    summary = (
        str(error)
        if isinstance(error, KernrigError | MissingName)
        else traceback.format_exception_only(error)[0].strip()
    )
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not is_kernrigs(frame.filename) and not is_installed(frame.filename)
    ]
    if frames and not frames[-1].filename.startswith(("<", sys.base_prefix + "/lib")):
        summary += f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})"
    return ". ".join([summary, *(note for note in getattr(error, "__notes__", ()) if note.startswith(HAD_TO_RUN))])


def _what_is_missing(error: BaseException) -> protocol.Missing:
    """Describe the file or the function whose absence raised `error`."""
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        return protocol.Missing(attribute=error.name)
    # dlopen and compilers give no errno, only the C library's words for it.
    return protocol.Missing(file=isinstance(error, FileNotFoundError) or os.strerror(errno.ENOENT) in str(error))


def _redacted(text: str) -> str:
    """The text without secrets, and without what UTF-8 cannot encode."""
    remember(os.environ)  # the worker's own, with what the code has put there
    return redact_text(text).encode(errors="replace").decode()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()


class Rank:
    """One worker's connection to the supervisor, with its device and its process groups."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._send_lock = threading.Lock()
        self._inbox: queue.SimpleQueue[protocol.Message] = queue.SimpleQueue()
        self._groups = ProcessGroups()
        self._sends_heartbeats = False
        self._device: Device = CpuDevice()

    def _send(self, message: protocol.Message) -> None:
        with self._send_lock:
            self._channel.sendall(protocol.encode(message))

    def _listen(self) -> NoReturn:
        """Receive messages and send heartbeats, on a side thread.

        It runs while the main thread is blocked in a collective, since that releases the GIL.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV})
        buffer = FrameBuffer()
        try:
            while True:
                groups = self._groups
                # Several beats fall within the second half of a wait that times out. One rank waits for nobody.
                pause_s = min(max(groups.op_timeout.total_seconds() / 10, _MIN_HEARTBEAT_S), _MAX_HEARTBEAT_S)
                readable, _, _ = select.select([self._channel], [], [], pause_s if self._sends_heartbeats else None)
                if not readable:
                    self._send(self._groups.beat())
                    continue
                if not (received := self._channel.recv(READ_BYTES)):
                    break
                for message in map(protocol.decode, buffer.feed(received)):
                    if isinstance(message, protocol.Join) and message.world_size > 1:
                        self._sends_heartbeats = True
                    if isinstance(message, protocol.Ping):
                        self._send(self._groups.beat(answer=True))
                    else:
                        self._inbox.put(message)
        except Exception:
            traceback.print_exc()
        os._exit(1)  # the supervisor is gone

    def _join(self, join: protocol.Join) -> None:
        """Take the device, the threads and the place in a group that the supervisor assigns."""
        if join.device != "cpu":
            from runner.worker.timing.cuda import CudaDevice

            self._device = CudaDevice(join.device)
        if join.threads:  # a GPU's worker may now have fewer cores than its host
            cores = len(os.sched_getaffinity(0))
            torch.set_num_threads(min(join.threads, cores) if join.threads_are_a_share else join.threads)
        if join.backend:
            os.environ.update(RANK=str(join.rank), WORLD_SIZE=str(join.world_size))
            os.environ["LOCAL_RANK"] = join.device.partition(":")[2] or str(join.rank)
        self._groups = ProcessGroups(join)

    def _handle(self, request: protocol.Message) -> None:
        match request:
            case protocol.Secrets():
                os.environ.update(request.env)
            case protocol.Probe():
                self._send(probe())
            case protocol.Compile():
                from runner.worker.compile.builder import build_all

                for index, signature in build_all(request.sources, request.at_once):
                    self._send(protocol.Compiled(index=index, signature=signature))
                self._send(protocol.Done())
            case protocol.Discover():
                self._send(discover_cases(request, self._device, self._groups))
            case protocol.Precompile():
                try:
                    self._send(protocol.Precompiled(kernels=precompile_case(request, self._device, self._groups)))
                except (Exception, SystemExit) as error:  # the next case may yet compile
                    why = triton_internals.why_refused(error) or _summarise(error)
                    self._send(protocol.Precompiled(error=_redacted(why)[:2000]))
            case protocol.Join():
                self._join(request)
                self._send(protocol.Ready())
            case protocol.Connect():
                self._groups.connect()
                self._send(protocol.Ready())
            case protocol.Task():
                for message in run_case(request, self._device, self._groups):
                    _flush_output()
                    self._send(message)

    def serve(self) -> None:
        """Handle messages until the supervisor says to quit, and report each failure to it."""
        threading.Thread(target=self._listen, name=OWN_THREAD, daemon=True).start()
        while not isinstance(request := self._inbox.get(), protocol.Quit):
            try:
                self._handle(request)
            except BaseException as error:  # sys.exit() in the code under test is that case's failure too
                # The rank stays: leaving would close its connections, and make the others fail as well.
                beat = self._groups.beat()
                _flush_output()
                is_candidate = isinstance(request, protocol.Task) and bool(request.benchmark.get("candidate"))
                self._send(self._failure(error, beat, is_candidate))
        self._groups.close()

    def _failure(self, error: BaseException, beat: protocol.Beat, is_candidate: bool) -> protocol.Failed:
        return protocol.Failed(
            cause=_classify(error, self._groups.size > 1),
            summary=_redacted(_summarise(error))[:2000],
            traceback=_redacted("".join(traceback.format_exception(error)))[-100_000:],
            beat=beat,
            error_type=cause_of(error) if is_candidate else type(error).__name__,
            missing=_what_is_missing(error),
        )


def run_worker(address: str, number: int) -> None:
    """Connect to the supervisor, hand it the pipes for this process's output and stacks, and serve it.

    Results go over a socket of their own, so stdout and stderr are the user's. Stacks have their own pipe too, where no
    flood of output can bury them.
    """
    channel = socket.socket(socket.AF_UNIX)
    channel.connect(f"\0{address}")
    output, output_end = os.pipe()
    stacks, stacks_end = os.pipe()
    os.dup2(output_end, 1)
    os.dup2(output_end, 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # or a crash would take the last lines
    faulthandler.enable(stacks_end)
    faulthandler.register(signal.SIGUSR1, stacks_end)
    socket.send_fds(channel, [b"%16d" % number], [output, stacks])
    for descriptor in (output, output_end, stacks):
        os.close(descriptor)
    Rank(channel).serve()
