"""MLflow's own UI, served on loopback."""

import contextlib
import http.client
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from runner.errors import ConfigError, KernrigError
from runner.launch.runtime import under_keeper
from runner.mlflow.address import Address, quiet_environment
from runner.mlflow.ports import HOST, announcing
from runner.mlflow.sqlite import relative_uri

_START_S = 180


class ServerError(KernrigError):
    exit_code = 1


def require_ui() -> None:
    spec = importlib.util.find_spec("mlflow")
    if not (spec and spec.origin and os.path.isdir(os.path.join(os.path.dirname(spec.origin), "server/js/build"))):
        raise ConfigError("MLflow's UI is not installed (mlflow-skinny has none). Run `pip install mlflow`")


def _answers(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection:  # never through a proxy
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


@contextlib.contextmanager
def serving(address: Address, port: int) -> Iterator["subprocess.Popen[bytes]"]:
    """Entered once the UI answers. Leaving stops it, and so does the death of this process."""
    database = address.database
    assert address.artifacts is not None
    environment = quiet_environment() | {
        # Not an argument, where other users could read a password.
        "MLFLOW_BACKEND_STORE_URI": relative_uri(database) if database else address.uri or "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    environment.pop("MLFLOW_TRACKING_URI", None)
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", address.artifacts.as_uri()]
    with tempfile.TemporaryFile() as log, announcing(address, port):
        process = subprocess.Popen(
            under_keeper(command),
            cwd=database.parent if database else None,
            env=environment | {"PYTHONSAFEPATH": "1"},  # an outputs folder from elsewhere is no place to import from
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def failure(what: str) -> ServerError:
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()[-8:]
            return ServerError(address.redact("\n".join([f"MLflow's UI {what}. Its last lines:", *lines])))

        try:
            deadline = time.monotonic() + _START_S
            while not _answers(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise failure("did not start")
                time.sleep(0.1)
            yield process
            if process.poll():
                raise failure(f"ended with exit code {process.returncode}")
        finally:
            with process, contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the launcher does not take its web server with it
