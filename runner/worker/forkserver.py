"""The fork server: it imports torch once, never touches CUDA, and forks a worker for each request."""

import contextlib
import ctypes
import gc
import json
import os
import pkgutil
import select
import signal
import traceback
import warnings
from typing import Any, NoReturn

from runner import protocol
from runner.config.kinds import BUILT_IN_KINDS, load_kind
from runner.config.schema import Profile
from runner.framing import READ_BYTES, FrameBuffer, frame
from runner.results.records import Record
from runner.worker.lifetime import adopt_orphans, die_with, end_all, end_children
from runner.worker.main import run_worker


def _preload() -> None:
    """Import and build all that a worker would otherwise spend its start on."""
    kinds = [load_kind(name) for name in BUILT_IN_KINDS]
    for kind in kinds:
        if not kind.always_needs_gpu:
            pkgutil.resolve_name(kind.builder)
    with contextlib.suppress(Exception):  # the probe says what is wrong with the driver or CuPy
        ctypes.CDLL("libcuda.so.1")  # with no driver, CuPy is not worth its seconds
        for name in ("cupy", "runner.worker.timing.cuda", *(kind.builder for kind in kinds)):
            pkgutil.resolve_name(name)
    # pydantic builds a model on its first use, which every worker would otherwise pay for.
    protocol.decode(protocol.encode(protocol.Ping()))
    models: list[Any] = [*(kind.spec for kind in kinds), Profile, *Record.__subclasses__()]
    for model in models:
        model.model_rebuild()
    gc.freeze()  # so that no worker's collector walks, and thereby copies, all of torch
    gc.enable()


def _become_worker(address: str, request: dict[str, Any], server: int, inherited: list[int]) -> NoReturn:
    """Run a worker in a freshly forked child, without the server's handlers, descriptors and environment."""
    code = 1
    try:
        die_with(server)
        os.setpgid(0, 0)  # so that code which signals its own group reaches no other worker
        adopt_orphans()  # or the server would take them for those of a worker that has ended
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in inherited:
            os.close(descriptor)
        os.environ.clear()
        os.environ.update(request["env"])
        run_worker(address, request["number"])
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _fork_on_request(address: str, requests: int, replies: int) -> None:
    """Fork a worker for each request, and reply with its exit code when it ends, until `requests` is closed."""
    wakeup, wakeup_end = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_end, warn_on_full_buffer=False)
    children: dict[int, int] = {}  # each worker's number, by its pid
    server = os.getpid()
    buffer = FrameBuffer()
    while True:
        readable = select.select([requests, wakeup], [], [])[0]
        if wakeup in readable:
            os.read(wakeup, 4096)
        while children:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            if pid in children:
                number = children.pop(pid)
                end_children(spared=children)
                os.write(replies, frame(b"%d %d" % (number, os.waitstatus_to_exitcode(status))))
        if requests in readable:
            if not (received := os.read(requests, READ_BYTES)):
                return
            for request in map(json.loads, buffer.feed(received)):
                with warnings.catch_warnings(action="ignore"):  # of BLAS's idle threads, which are safe to fork over
                    pid = os.fork()
                if pid == 0:
                    _become_worker(address, request, server, [requests, replies, wakeup, wakeup_end])
                children[pid] = request["number"]


def serve(address: str, requests: int, replies: int) -> None:
    """Run the server. `requests` and `replies` are the descriptors of its pipes to the supervisor."""
    _preload()
    adopt_orphans()
    signal.signal(signal.SIGTERM, end_all)
    try:
        _fork_on_request(address, requests, replies)
    finally:
        end_children()
