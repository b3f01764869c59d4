"""The environment that a worker gets."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import runner

# These are read when they are used, so a forked worker can have its own. Any other may be read by an import.
_READ_LATE = ("NCCL_", "TORCH_NCCL_", "GLOO_", "TRITON_", "UCX_", "FI_")
_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")
_LOOPBACK = "lo"
_DEFAULTS = {
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",  # the watchdog sleeps four times this: by default a minute
    "NCCL_RUNTIME_CONNECT": "0",  # connect at start-up, under timeout.init, and not in the first operation
}


def read_at_import(env: Mapping[str, str | None]) -> dict[str, str | None]:
    """The part of a benchmark's `env` that calls for a server of its own."""
    return {
        name: value for name, value in env.items() if not name.startswith(_READ_LATE) and os.environ.get(name) != value
    }


def worker_environment(env: Mapping[str, str | None], interface: str | None = _LOOPBACK) -> dict[str, str]:
    """`interface` is the one that leads to the other hosts; None leaves that choice to the libraries."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCHERS and not name.startswith("TORCHELASTIC_")
    }
    defaults = {**_DEFAULTS, **({"GLOO_SOCKET_IFNAME": interface} if interface else {})}
    if interface == _LOOPBACK:
        defaults["NCCL_SOCKET_IFNAME"] = _LOOPBACK
    merged = {name: value for name, value in {**defaults, **inherited, **env}.items() if value is not None}
    merged.pop("KINETO_USE_DAEMON", None)  # it starts CUPTI without being asked, whatever its value
    root = str(Path(runner.__file__).parent.parent)
    if Path(root).name not in ("site-packages", "dist-packages"):  # a checkout, which -P would hide from the worker
        merged["PYTHONPATH"] = os.pathsep.join(filter(None, (merged.get("PYTHONPATH"), root)))
    return merged


def worker_command(role: str, *arguments: object, direct: bool = True) -> list[str]:
    """`direct` is false where a profiler stands between us and the worker."""
    return [sys.executable, "-P", "-m", "runner.worker", role, str(os.getpid() if direct else 0), *map(str, arguments)]
