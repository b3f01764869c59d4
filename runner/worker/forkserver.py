"""The fork server: it imports torch once, never touches CUDA, and forks a worker for each request.

A request with `steps` forks another server, which first imports the installed packages of some benchmark's code.
"""

import contextlib
import ctypes
import gc
import importlib.metadata
import json
import os
import pkgutil
import select
import signal
import socket
import sys
import traceback
import warnings
from typing import Any, NoReturn

from runner import protocol
from runner.carry.switches_internals import read_all
from runner.config.check import Check
from runner.config.kinds import BUILT_IN_KINDS, load_kind
from runner.config.schema import Profile
from runner.framing import READ_BYTES, FrameBuffer, frame
from runner.installed import file_of
from runner.results.records import Record
from runner.worker import preloading
from runner.worker.lifetime import adopt_orphans, die_with, end_all, end_children
from runner.worker.loaded_code import LOADED_VERSIONS, mapped_libraries
from runner.worker.main import run_worker
from runner.worker.tampering import guard

_IMPORTED_ON_USE = ("numpy.ma", "numpy.random", "torch.utils.serialization")  # by libraries, in a first case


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
    models: list[Any] = [*(kind.spec for kind in kinds), Profile, Check, *Record.__subclasses__()]
    for model in models:
        model.model_rebuild()
    for name in _IMPORTED_ON_USE:
        importlib.import_module(name)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        LOADED_VERSIONS.update((name, importlib.metadata.version(name)) for name in ("torch", "numpy"))
    guard()
    read_all()
    gc.freeze()  # so that no worker's collector walks, and thereby copies, all of torch
    gc.enable()


def _reply(replies: int, **fields: object) -> None:
    with open(replies, "wb", closefd=False) as pipe:
        pipe.write(frame(json.dumps(fields).encode()))


def _become_server(address: str, number: int, steps: list[tuple[str, str | None, str]]) -> None:
    """Hand the supervisor the pipes of a new server, and be that unless its imports have left it unfit."""
    requests, requests_end = os.pipe()
    replies_end, replies = os.pipe()
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(f"\0{address}")
        socket.send_fds(channel, [b"%16d" % number], [requests_end, replies_end])
    os.close(requests_end)
    os.close(replies_end)
    before = dict(os.environ)
    gc.disable()
    if (harmless := preloading.preload(steps)) is None:
        guard().accept()
        gc.freeze()
        gc.enable()
        _serve(address, requests, replies, dict(os.environ.items() - before.items()))
    else:
        _reply(replies, harmless=harmless)
        end_children()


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
        importlib.invalidate_caches()  # the server may have looked into a folder before a file was saved there
        if "steps" in request:
            _become_server(address, request["number"], request["steps"])
        else:
            run_worker(address, request["number"])
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _fork_on_request(address: str, requests: int, replies: int, variables: dict[str, str]) -> None:
    """Fork a worker for each request, and reply with its exit code when it ends, until `requests` is closed.

    `variables` are those that the imports for the workers' code have set.
    """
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
                _reply(replies, worker=number, code=os.waitstatus_to_exitcode(status))
        if requests in readable:
            if not (received := os.read(requests, READ_BYTES)):
                return
            for request in map(json.loads, buffer.feed(received)):
                with warnings.catch_warnings(action="ignore"):  # of BLAS's idle threads, which are safe to fork over
                    pid = os.fork()
                if pid == 0:
                    request["env"] |= variables
                    _become_worker(address, request, server, [requests, replies, wakeup, wakeup_end])
                children[pid] = request["number"]


def _serve(address: str, requests: int, replies: int, variables: dict[str, str], **imported: list[str]) -> None:
    """Tell the supervisor that the imports are over, and fork workers."""
    adopt_orphans()
    signal.signal(signal.SIGTERM, end_all)
    _reply(replies, **imported)
    try:
        _fork_on_request(address, requests, replies, variables)
    finally:
        end_children()


def serve(address: str, requests: int, replies: int) -> None:
    """Run the server. `requests` and `replies` are the descriptors of its pipes to the supervisor."""
    _preload()
    files = {*filter(None, map(file_of, list(sys.modules.values()))), *mapped_libraries()}
    names = [name for name in sys.modules if "." not in name]
    _serve(address, requests, replies, {}, files=list(files), folders=sys.path, names=names)
