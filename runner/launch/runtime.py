"""What a child process runs in: its Python, its environment, its command line and its scratch folder."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.config.benchmark import Benchmark
from runner.errors import StorageError
from runner.framing import keep_from_forks
from runner.installed import is_installed
from runner.redaction import remember
from runner.version import __version__

LOOPBACK = "lo"
KEY_VARIABLE = "KERNRIG_KEY"  # signs the messages between hosts, so no worker gets it
_LAUNCHER_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
)
_DEFAULTS = {
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",  # the watchdog sleeps four times this: by default a minute
    "NCCL_RUNTIME_CONNECT": "0",  # connect at start-up, under timeout.init, and not in the first operation
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",  # these two would hand back the old code of an edited custom op
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
}
# These are read when they are used, so a forked worker can have its own. Any other may be read by an import.
_READ_LATE = ("NCCL_", "TORCH_NCCL_", "GLOO_", "TRITON_", "UCX_", "FI_")
# A shell script whose input ends when we do. The second try is for what a dying process wrote during the first.
_REMOVE_AT_END_OF_INPUT = 'read -r line; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'


@dataclass(frozen=True)
class Runtime:
    """The Python and the variables that a worker's imports see.

    Fork servers, probes and builds are shared only by workers that have the same.
    """

    variables: tuple[tuple[str, str | None], ...] = ()  # in which it differs from this process; None is unset
    python: str | None = None  # None is our own

    @classmethod
    def with_env(cls, env: Mapping[str, str | None], python: str | None = None) -> "Runtime":
        """The runtime of a worker that is given these variables."""
        early = {name: value for name, value in env.items() if not name.startswith(_READ_LATE)}
        differing = [(name, value) for name, value in early.items() if os.environ.get(name) != value]
        return cls(tuple(sorted(differing)), python)

    @classmethod
    def of(cls, benchmark: Benchmark) -> "Runtime":
        """A benchmark's runtime. Of a variable that is an axis, the first value stands for all."""
        env = {name: value[0] if isinstance(value, tuple) else value for name, value in benchmark.env.items()}
        return cls.with_env(env, benchmark.runtime.python)

    @property
    def env(self) -> dict[str, str | None]:
        return dict(self.variables)


def worker_environment(
    env: Mapping[str, str | None], interface: str | None = LOOPBACK, python: str | None = None
) -> dict[str, str]:
    """Build a worker's environment: kernrig's defaults, then ours without the launcher's, then `env`.

    `interface` is the one that leads to the other hosts; None leaves that choice to the libraries.
    """
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in (*_LAUNCHER_VARIABLES, KEY_VARIABLE) and not name.startswith("TORCHELASTIC_")
    }
    defaults = dict(_DEFAULTS)
    if interface:
        defaults["GLOO_SOCKET_IFNAME"] = interface
    if interface == LOOPBACK:
        defaults["NCCL_SOCKET_IFNAME"] = LOOPBACK
    merged = {name: value for name, value in {**defaults, **inherited, **env}.items() if value is not None}
    merged.pop("KINETO_USE_DAEMON", None)  # it starts CUPTI without being asked, whatever its value
    remember(merged)  # a variant's, and those that a script has set since it imported kernrig
    root = str(Path(__file__).parents[2])
    if python:  # for the programs that its packages bring, and that its code starts
        merged["PATH"] = os.pathsep.join(filter(None, (os.path.dirname(python), merged.get("PATH"))))
    elif not is_installed(root):  # a checkout, which -P would hide from the worker
        merged["PYTHONPATH"] = os.pathsep.join(filter(None, (merged.get("PYTHONPATH"), root)))
    return merged


def worker_command(role: str, *arguments: object, direct: bool = True, python: str | None = None) -> list[str]:
    """The command line of a process of `runner.worker`. `direct` is false where a keeper stands between it and us."""
    start = [sys.executable, "-P", "-m", "runner.worker"]
    if python:
        ours = {"python": sys.version_info[:2], "kernrig": __version__, "path": list(filter(None, sys.path))}
        start = [python, str(Path(__file__).parents[1] / "worker" / "guest.py"), json.dumps(ours)]
    return [*start, role, str(os.getpid() if direct else 0), *map(str, arguments)]


def under_keeper(command: Sequence[str | Path]) -> list[str | Path]:
    """Wrap a command in a keeper, which ends all its processes when it ends, or when the calling thread does."""
    return [sys.executable, "-P", Path(__file__).parents[1] / "worker" / "lifetime.py", str(os.getpid()), *command]


@contextlib.contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    """Make a private temporary folder that is removed even if kernrig is killed.

    A shell stands by to remove it, since nothing of ours runs after SIGKILL.
    """
    try:
        folder = Path(tempfile.mkdtemp(prefix=prefix)).resolve()
    except OSError as error:
        raise StorageError(f"cannot make a temporary folder: {error}. Free some space, or set TMPDIR") from None
    with subprocess.Popen(
        ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.environ.get("PATH", os.defpath)},
        start_new_session=True,  # so that it survives a signal to our whole group
    ) as remover:
        keep_from_forks(remover.stdin)
        owner = os.getpid()
        try:
            yield folder
        finally:
            if os.getpid() == owner:  # and not a child that the user's script has forked
                shutil.rmtree(folder, ignore_errors=True)
                remover.kill()
