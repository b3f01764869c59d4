"""MLflow's own UI: the links into it, its port, serving it on loopback, and showing a store that is read-only."""

import contextlib
import hashlib
import http.client
import os
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from runner.config.schema import Mlflow
from runner.errors import ConfigError, KernrigError, StorageError
from runner.framing import decode_output
from runner.launch.runtime import under_keeper
from runner.mlflow import mlflow_internals
from runner.mlflow.address import ARTIFACTS_FOLDER, DATABASE_FILE, Address, quiet_environment, resolve
from runner.mlflow.schema import lock_file, relative_uri

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
_PORTS_TRIED = 100
_START_TIMEOUT_S = 180


class ServerError(KernrigError):
    """The UI's server did not start, or has died."""

    exit_code = 1


@dataclass(frozen=True)
class Links:
    """Where to look at some runs."""

    experiment_id: str
    workspace: str | None
    view_key: str
    has_charts: bool
    has_verdicts: bool
    failed: list[str]  # MLflow's ids of the series that failed

    def lines(self, base: str, first_step: str = "") -> str:
        """A line for each link into the UI at `base`. A failure comes first, and none leads to an empty chart."""
        pages = mlflow_internals.Pages(base, self.experiment_id, self.workspace)
        table = pages.view(self.view_key, charts=False)
        links = {}
        if self.has_verdicts:
            links["Verdicts"] = table
        elif len(self.failed) == 1:
            links["Failure"] = pages.run(self.failed[0])
        elif self.failed:
            links["Failures"] = table
        if self.has_charts:
            links["Curves"] = pages.view(self.view_key, charts=True)
        if not links:
            links["Table"] = table
        return "\n".join(f"{label}: {first_step}{link}" for label, link in links.items())


def local_url(port: int) -> str:
    return f"http://{HOST}:{port}"


def directions(address: Address, links: Links) -> str:
    """The lines that tell where to look, with the command that starts a UI if none is running."""
    if address.server:
        return links.lines(address.server)
    if not address.is_sql:
        return f"Curves: in the experiment {address.experiment or address.experiment_id!r} at {address}"
    if ports := running_ports(address):
        return links.lines(local_url(ports[0]))
    port = DEFAULT_PORT
    with contextlib.suppress(ConfigError):
        port = choose_port(None)
    return links.lines(local_url(port), f"run `{_ui_command(address, port)}` and open ")


def _ui_command(address: Address, port: int) -> str:
    """The shortest `kernrig ui` that shows this store on this port."""
    words = ["kernrig", "ui"]
    if port != DEFAULT_PORT:
        words += ["--port", str(port)]
    if address.output_dir != Path("outputs").resolve():
        is_inside = address.output_dir.is_relative_to(Path.cwd())
        words.append(f"output_dir={os.path.relpath(address.output_dir) if is_inside else address.output_dir}")
    default = resolve(Mlflow(), address.output_dir)
    if address.uri != default.uri:
        words.append(f"mlflow.uri={address}")
    if address.experiment != default.experiment:
        words.append(f"mlflow.experiment={address.experiment}")
    return shlex.join(words)


def _bind_error(port: int) -> str | None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            return error.strerror
    return None


def choose_port(asked: int | None) -> int:
    """The port that was asked for, or else the first free one from MLflow's usual."""
    candidates = [asked] if asked else range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TRIED)
    for port in candidates:
        error = _bind_error(port)
        if error is None:
            return port
    raise ConfigError(f"cannot listen on port {port}: {error}. Choose another with --port")


def _port_lock_name(address: Address, port: object) -> str:
    store = hashlib.sha256(str(address.database or address).encode(errors="replace")).hexdigest()[:8]
    return f".ui-{store}-{port}.lock"


@contextlib.contextmanager
def announcing(address: Address, port: int) -> Iterator[None]:
    """Let runs find this UI. The kernel drops the lock when its holder dies, so no link leads to a dead one."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # runs then only say how to start a UI
            path = address.folder / _port_lock_name(address, port)
            stack.enter_context(FileLock(path))
            stack.callback(path.unlink, missing_ok=True)
        yield


def running_ports(address: Address) -> list[int]:
    """The ports of the UIs that are showing this store now."""
    ports = []
    for path in sorted(address.folder.glob(_port_lock_name(address, "[0-9]*"))):
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout:
            ports.append(int(path.stem.rpartition("-")[2]))
        except OSError:
            continue
    return ports


def require_installed() -> None:
    if not mlflow_internals.has_ui():
        raise ConfigError("MLflow's UI is not installed (mlflow-skinny has none). Run `pip install mlflow`")


def answers(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection:  # never through a proxy
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _server_environment(address: Address) -> dict[str, str]:
    environment = quiet_environment() | {
        # Not an argument, where other users could read a password.
        "MLFLOW_BACKEND_STORE_URI": relative_uri(address.database) if address.database else address.uri or "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONSAFEPATH": "1",  # an outputs folder from elsewhere is no place to import from
    }
    environment.pop("MLFLOW_TRACKING_URI", None)
    return environment


@contextlib.contextmanager
def serving(address: Address, port: int) -> Iterator["subprocess.Popen[bytes]"]:
    """Run the UI, and enter once it answers. Leaving stops it, and so does the death of this process."""
    assert address.artifacts is not None
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", address.artifacts.as_uri()]
    with tempfile.TemporaryFile() as log, announcing(address, port):
        process = subprocess.Popen(
            under_keeper(command),
            cwd=address.database.parent if address.database else None,
            env=_server_environment(address),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def failure(what: str) -> ServerError:
            log.seek(0)
            lines = decode_output(log.read()).splitlines()[-8:]
            return ServerError(address.redact("\n".join([f"MLflow's UI {what}. Its last lines:", *lines])))

        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not answers(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise failure("did not start")
                time.sleep(0.1)
            yield process
            if process.poll():
                raise failure(f"ended with exit code {process.returncode}")
        finally:
            with process, contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the launcher does not take its web server with it


def is_read_only(database: Path) -> bool:
    """Whether this user cannot change a store. That also takes its folder, for SQLite's journal, and its artifacts."""
    needed = (database, database.parent, lock_file(database), database.with_name(ARTIFACTS_FOLDER))
    return any(os.path.exists(path) and not os.access(path, os.W_OK) for path in needed)


def _copy_database(source: Path, target: Path) -> None:
    try:
        with (
            contextlib.closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True, timeout=20)) as original,
            contextlib.closing(sqlite3.connect(target)) as copy,
        ):
            original.backup(copy)  # which is consistent even while the store's owner writes to it
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            raise
        for suffix in ("", "-journal", "-wal"):  # SQLite must write to recover from these, and can in the copy
            if Path(f"{source}{suffix}").exists():
                shutil.copyfile(f"{source}{suffix}", f"{target}{suffix}")


def temporary_copy(address: Address, scratch: Path) -> Address:
    """Copy a read-only store into `scratch`. The copy reads the original's artifacts, and changes nothing there."""
    assert address.database and address.artifacts
    copy = scratch / DATABASE_FILE
    try:
        if address.database.exists() and address.database.stat().st_size:
            _copy_database(address.database, copy)
            mlflow_internals.mend_artifact_paths(copy, address.artifacts.as_uri())
            mlflow_internals.divert_artifacts(copy, scratch / ARTIFACTS_FOLDER)
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"cannot read {address.database} into a temporary copy: {error}") from None
    return replace(address, uri=None, output_dir=scratch)
