"""Real MLflow stores: an SQLite file to copy, and one server for all tests."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

from runner.config.schema import Mlflow
from runner.mlflow.address import quiet_environment
from runner.mlflow.publisher import Publisher
from tests.mlflow.stores import PASSWORD, InProcess, free_port


@contextlib.contextmanager
def _store_in_process():
    import mlflow

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runner.mlflow.publisher.Connection", InProcess)
        # MLflow remembers a store by its URI, and the relative ones are all alike.
        patch.setattr("runner.mlflow.client.relative_uri", lambda database: f"sqlite:///{database}")
        try:
            yield
        finally:
            mlflow.set_tracking_uri(None)


@pytest.fixture
def in_process():
    """Publishers call MLflow's client in this process, which saves two seconds of imports for each."""
    with _store_in_process():
        yield


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    with _store_in_process(), Publisher(Mlflow(), folder) as publisher:
        publisher.wait()
    assert publisher.problem is None
    return folder / "mlflow.db"


@pytest.fixture
def outputs(tmp_path, empty_store):
    """An outputs folder whose store has its tables already, which saves a second."""
    (tmp_path / "outputs").mkdir()
    shutil.copy(empty_store, tmp_path / "outputs")
    return tmp_path / "outputs"


@contextlib.contextmanager
def _serving(folder, empty_store, *options, **variables):
    shutil.copy(empty_store, folder)
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", "sqlite:///mlflow.db", "--workers", "1"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port), *options],
            cwd=folder,
            env=quiet_environment() | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **variables},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 180
        while True:
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="session")
def server_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="session")
def server(server_folder, empty_store):
    with _serving(server_folder, empty_store) as url:
        yield url


@pytest.fixture(scope="module")
def guarded_server(tmp_path_factory, empty_store):
    """A server with MLflow's basic auth, on which a user has no permission until `admin` grants one."""
    folder = tmp_path_factory.mktemp("guarded")
    settings = ["default_permission = NO_PERMISSIONS", "database_uri = sqlite:///users.db", "admin_username = admin"]
    settings += [f"admin_password = {PASSWORD}", "auth_cache_ttl_seconds = 600"]  # or each request hashes a password
    (folder / "auth.ini").write_text("\n".join(["[mlflow]", *settings]))
    variables = {"MLFLOW_AUTH_CONFIG_PATH": str(folder / "auth.ini"), "MLFLOW_FLASK_SERVER_SECRET_KEY": "of a test"}
    with _serving(folder, empty_store, "--app-name", "basic-auth", **variables) as url:
        yield url


@pytest.fixture
def silent_server():
    """It accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(120)
        yield listener
