"""The supervisor's end of the pipe to the child process that runs MLflow's client.

The client can block for minutes and cannot be interrupted in a thread, so it runs in a process that can be killed.
That also keeps its import, its memory and its environment variables out of the supervisor.
"""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.errors import StorageError
from runner.framing import READ_BYTES, FrameBuffer, frame, keep_from_forks
from runner.launch.runtime import scratch_folder
from runner.mlflow.address import Address, quiet_environment
from runner.mlflow.schema import Reply, StoreSpec

MEASURING_TIMEOUT_S = 7.0  # for one request to a server, while cases are waiting to be measured
SERVER_TIMEOUT_S = 45.0  # and while none are
_LOCAL_TIMEOUT_S = 180.0  # for the import, and for a file that other runs are writing to
_MAX_TIMEOUT_S = 86400.0
_GRACE_S = 0.4  # to finish the series in hand after Ctrl-C
_PAUSE_S = 1.0  # before a request is sent again to a busy server
_DEFAULT_RETRIES = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0",
}
_SINGLE_THREADED = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class TrackingError(Exception):
    """The store cannot be used. The text is safe to print."""


class TooSlow(TrackingError):
    """The store kept cases waiting, and may yet answer a caller that has more time."""


def _timeout_s(address: Address) -> float:
    if address.database:
        return _LOCAL_TIMEOUT_S
    chosen = os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT", "")
    return min(float(chosen), _MAX_TIMEOUT_S) if chosen.isdecimal() else SERVER_TIMEOUT_S


def store_spec(address: Address, timeout_s: float) -> StoreSpec:
    return StoreSpec(
        uri=address.uri,
        database=str(address.database) if address.database else None,
        artifacts=str(address.artifacts) if address.artifacts else None,
        experiment=address.experiment,
        experiment_id=address.experiment_id,
        timeout_s=timeout_s,
    )


def _stop(process: "subprocess.Popen[bytes]", scratch: contextlib.ExitStack, grace_s: float) -> None:
    assert process.stdin and process.stdout
    with contextlib.suppress(OSError):
        process.stdin.close()
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace_s)
    finally:
        process.kill()
        process.wait()
        process.stdout.close()
        scratch.close()


class Connection:
    """A child process that imports MLflow and opens a store in the background. `experiment_id` waits for that.

    A request that finds a server busy is sent again until its time is up. While `is_measuring`, a server gets less
    time and no second try, and then raises `TooSlow`. With `is_reading`, the store is only read.
    """

    def __init__(self, address: Address, is_measuring: bool = False, is_reading: bool = False) -> None:
        self._address = address
        self._timeout_s = _timeout_s(address)
        self._is_shortened = is_measuring and not address.database and self._timeout_s > MEASURING_TIMEOUT_S
        if self._is_shortened:
            self._timeout_s = MEASURING_TIMEOUT_S
        self._experiment_id: str | None = None
        self._n_openings = 1  # of the store, whose answers have not been read
        self._frames = FrameBuffer()
        self._unread: deque[bytes] = deque()
        self._scratch = contextlib.ExitStack()
        try:
            # The client uploads only files, and a child that is killed cannot remove those that it made for that.
            temporary = {"TMPDIR": str(self._scratch.enter_context(scratch_folder("kernrig-mlflow-")))}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "runner.mlflow.store", "read" if is_reading else "write"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # MLflow's log lines can hold the URI's password
                env=_DEFAULT_RETRIES | quiet_environment() | _SINGLE_THREADED | temporary,
                start_new_session=True,  # Ctrl-C reaches only the supervisor, so that it can finish the series in hand
            )
        except StorageError as error:
            raise self._failure(str(error)) from None
        except OSError as error:
            self._scratch.close()
            raise self._failure(f"cannot start a process: {error.strerror}") from None
        self._finalizer = weakref.finalize(self, _stop, self._process, self._scratch, 0)
        keep_from_forks(self._process.stdin)
        keep_from_forks(self._process.stdout)
        self._send(store_spec(address, self._timeout_s))

    def reopen(self, address: Address) -> bool:
        """Have the store opened again for another command, unless it is another one or its file has been replaced.

        The experiment may have been deleted meanwhile.
        """
        if address != self._address or self._process.poll() is not None or self._has_lost_file():
            return False
        self._experiment_id = None
        self._n_openings += 1
        self._send({"call": "reopen"})
        return True

    def _has_lost_file(self) -> bool:
        """Whether the SQLite file at the store's place is not the one that the child has open, and would go on with."""
        if not (database := self._address.database):
            return False
        try:
            paths = [os.path.realpath(link) for link in Path(f"/proc/{self._process.pid}/fd").iterdir()]
        except OSError:
            return True
        return os.path.realpath(database) not in paths

    def experiment_id(self) -> str:
        while self._n_openings:
            self._experiment_id = str(self._answer_to({"call": "reopen"}, _LOCAL_TIMEOUT_S))
            self._n_openings -= 1
        return str(self._experiment_id)

    def call(self, name: str, **arguments: object) -> Any:
        """Call a method of `store.Store` or of `fetcher.Fetcher`, and wait for its value."""
        self.experiment_id()
        request = {"call": name, **arguments}
        self._send(request)
        return self._answer_to(request, self._timeout_s)

    def close(self, graceful: bool = False) -> None:
        """End the process. `graceful` leaves it a moment to finish the series in hand, which would stay RUNNING."""
        if self._finalizer.detach():
            _stop(self._process, self._scratch, _GRACE_S if graceful and self._experiment_id else 0)

    def _failure(self, cause: str) -> TrackingError:
        """The error for a cause in MLflow's words, with advice and without secrets."""
        address = self._address
        if address.uri is None and ("sqlite3." in cause or "schema" in cause):
            cause += ". If the file is damaged or from another MLflow, move it away: `kernrig sync` rebuilds it"
        if address.uri and re.fullmatch(r"[^/]+:\d+/?", address.uri):
            cause = "a server's URI starts with http:// or https://"
        return TrackingError(f"{address}: {address.redact(cause)}")

    def _timeout_error(self) -> TrackingError:
        silence = f"no answer within {self._timeout_s:g} s"
        if self._is_shortened:
            return TooSlow(silence)
        return self._failure(f"{silence}. MLFLOW_HTTP_REQUEST_TIMEOUT sets how long to wait")

    def _send(self, request: Mapping[str, object]) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # if it has died, the reply will say so
            self._process.stdin.write(frame(json.dumps(request).encode()))
            self._process.stdin.flush()

    def _is_computing(self) -> bool:
        import psutil

        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_RUNNING
        return False

    def _next_reply(self, deadline: float) -> Reply:
        assert self._process.stdout
        descriptor = self._process.stdout.fileno()
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        while not self._unread:
            if poller.poll(1000 * max(0.2, deadline - time.monotonic())):
                data = os.read(descriptor, READ_BYTES)
                if not data:
                    raise self._failure(f"MLflow's client ended with exit code {self._process.wait()}")
                self._unread += self._frames.feed(data)
            elif not self._is_computing():  # on a busy machine the delay is this host's, not the store's
                raise self._timeout_error()
        reply: Reply = json.loads(self._unread.popleft())
        return reply

    def _receive(self, timeout_s: float) -> Reply:
        """Wait for a value or an error. The child moves the deadline as long as it makes progress."""
        reply = self._next_reply(time.monotonic() + timeout_s)
        while "deadline" in reply:
            reply = self._next_reply(reply["deadline"])
        return reply

    def _answer_to(self, request: Mapping[str, object], timeout_s: float) -> Any:
        """Wait for the value of a request that has been sent, and send it again while the server is busy."""
        reply = self._receive(timeout_s)
        deadline = time.monotonic() + self._timeout_s
        while reply.get("may_pass"):
            if self._is_shortened:
                raise TooSlow(f"an error that may pass ({self._address.redact(reply['error'])})")
            if time.monotonic() > deadline:
                still = f"{reply['error']}, also after {self._timeout_s:g} s"
                raise self._failure(f"{still}. MLFLOW_HTTP_REQUEST_TIMEOUT sets how long to try")
            time.sleep(_PAUSE_S)
            self._send(request)
            reply = self._receive(timeout_s)
        if "error" in reply:
            raise self._failure(reply["error"])
        return reply["value"]
