"""Which port a store's UI is on, or would be on."""

import contextlib
import hashlib
import socket
from collections.abc import Iterator

from filelock import FileLock, Timeout

from runner.errors import ConfigError
from runner.mlflow.address import Address

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
_PORTS_TRIED = 100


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
    for port in [asked] if asked else range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TRIED):
        if (error := _bind_error(port)) is None:
            return port
    raise ConfigError(f"cannot listen on port {port}: {error}. Choose another with --port")


def _claim_name(address: Address, port: object) -> str:
    store = hashlib.sha256(str(address.database or address).encode(errors="replace")).hexdigest()[:8]
    return f".ui-{store}-{port}.lock"


@contextlib.contextmanager
def announcing(address: Address, port: int) -> Iterator[None]:
    """Let runs find this UI. The kernel drops the lock when its holder dies, so no link leads to a dead one."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # runs then only say how to start a UI
            path = address.folder / _claim_name(address, port)
            stack.enter_context(FileLock(path))
            stack.callback(path.unlink, missing_ok=True)
        yield


def running_port(address: Address) -> int | None:
    for path in sorted(address.folder.glob(_claim_name(address, "[0-9]*"))):
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout:
            return int(path.stem.rpartition("-")[2])
        except OSError:
            continue
    return None
