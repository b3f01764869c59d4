"""MLflow at arm's length.

Its client can block for minutes and cannot be interrupted in a thread, so it runs in a process that can be killed.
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
from typing import Any

from runner.mlflow.address import Address, quiet_environment
from runner.mlflow.entry import Opening, Reply

HURRIED_PATIENCE_S = 7.0  # for one request to a server, while cases are waiting to be measured
SERVER_PATIENCE_S = 45.0  # and while none are
_LOCAL_PATIENCE_S = 180.0  # for the import, and for a file that other runs are writing to
_MAX_PATIENCE_S = 86400.0
_PARTING_S = 0.4


class TrackingError(Exception):
    """The store cannot be used. The text is safe to print."""


class TooSlow(TrackingError):
    """The store gave no answer in a hurry, and may yet give one to a caller that can wait."""


def _patience_s(address: Address) -> float:
    if address.database:
        return _LOCAL_PATIENCE_S
    chosen = os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT", "")
    return min(float(chosen), _MAX_PATIENCE_S) if chosen.isdecimal() else SERVER_PATIENCE_S


def _stop(process: "subprocess.Popen[bytes]", grace_s: float) -> None:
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


class Connection:
    """Creating one starts the import and opens the store in the background; `experiment_id` waits for that."""

    def __init__(self, address: Address, hurried: bool = False) -> None:
        self.address = address
        self._hurried = hurried and not address.database and _patience_s(address) > HURRIED_PATIENCE_S
        self._patience_s = HURRIED_PATIENCE_S if self._hurried else _patience_s(address)
        self._experiment_id: str | None = None
        self._unread = b""
        settings = {
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
            "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
            "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0",
        }
        single_threaded = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "runner.mlflow.copier"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # MLflow's log lines can hold the URI's password
                env=settings | quiet_environment() | single_threaded,
                start_new_session=True,  # Ctrl-C reaches only us, so that it can finish the series in hand
            )
        except OSError as error:
            raise self._failure(f"cannot start a process: {error.strerror}") from None
        self._finalizer = weakref.finalize(self, _stop, self._process, 0)
        opening = Opening(
            uri=address.uri,
            database=str(address.database) if address.database else None,
            artifacts=str(address.artifacts) if address.artifacts else None,
            experiment=address.experiment,
            experiment_id=address.experiment_id,
            patience_s=self._patience_s,
        )
        self._send(**opening)

    def experiment_id(self) -> str:
        if self._experiment_id is None:
            self._experiment_id = str(self._receive(_LOCAL_PATIENCE_S))
        return self._experiment_id

    def call(self, name: str, **arguments: object) -> Any:
        """A method of `Store`."""
        self.experiment_id()
        self._send(call=name, **arguments)
        return self._receive(self._patience_s)

    def close(self, patient: bool = False) -> None:
        """`patient` leaves a moment to finish the series in hand, which would otherwise stay RUNNING."""
        if self._finalizer.detach():
            _stop(self._process, _PARTING_S if patient and self._experiment_id else 0)

    def _failure(self, cause: str) -> TrackingError:
        if self.address.uri is None and ("sqlite3." in cause or "schema" in cause):
            cause += ". If the file is damaged or from another MLflow, move it away: `kernrig sync` rebuilds it"
        if self.address.uri and re.fullmatch(r"[^/]+:\d+/?", self.address.uri):
            cause = "a server's URI starts with http:// or https://"
        return TrackingError(f"{self.address}: {self.address.redact(cause)}")

    def _send(self, **request: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # if it has died, the reply will say so
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()

    def _is_computing(self) -> bool:
        import psutil

        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_RUNNING
        return False

    def _receive(self, patience_s: float) -> Any:
        assert self._process.stdout
        descriptor = self._process.stdout.fileno()
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + patience_s
        while True:
            while b"\n" not in self._unread:
                if poller.poll(1000 * max(0.2, deadline - time.monotonic())):
                    if not (data := os.read(descriptor, 1 << 16)):
                        raise self._failure(f"MLflow's client ended with exit code {self._process.wait()}")
                    self._unread += data
                elif not self._is_computing():  # on a busy machine the delay is our own
                    silence = f"no answer within {self._patience_s:g} s"
                    if self._hurried:
                        raise TooSlow(silence)
                    raise self._failure(f"{silence}. MLFLOW_HTTP_REQUEST_TIMEOUT sets how long to wait")
            line, _, self._unread = self._unread.partition(b"\n")
            reply: Reply = json.loads(line)
            if "error" in reply:
                raise self._failure(reply["error"])
            if "value" in reply:
                return reply["value"]
            deadline = reply["deadline"]
