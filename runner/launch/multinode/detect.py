"""Finding this process's place in a launch by torchrun or Slurm, and the addresses that lead to the other hosts."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from runner.errors import ConfigError

_FIRST_PORT = 15_000
_PORT_COUNT = 15_000  # all below the range that the kernel hands out
_PORTS_PER_JOB = 16
_OUTSIDE_ADDRESS = "192.0.2.1"  # reserved for documentation, so only the default route leads there


@dataclass(frozen=True)
class Launched:
    """One process's place in a launch, and where the launch's TCP store is."""

    index: int  # 0 leads: it plans, stores and reports
    size: int
    address: str
    port: int
    is_our_store: bool  # the first process opens it; under torchrun the agent has
    prefix: str  # keeps a restart's messages from those of the attempt before
    nodes: tuple[str, ...] = ()  # by name, where the launcher tells
    node: int | None = None  # this process's, among those
    is_one_node: bool = False  # as far as the launcher tells

    @property
    def serves(self) -> bool:
        """Whether this process opens the store."""
        return self.is_our_store and self.index == 0

    @property
    def store(self) -> str:
        """The store's place, as a worker is told it."""
        return f"tcp:{self.address}:{self.port}/{self.prefix}"


def expand_nodelist(text: str) -> list[str]:
    """Expand a Slurm node list such as `gpu[01-03,7],login` into names."""
    names = []
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        if not (match := re.fullmatch(r"([^\[]*)\[([\d,-]+)\](.*)", item)):
            names.append(item)
            continue
        for span in match[2].split(","):
            first, _, last = span.partition("-")
            for number in range(int(first), int(last or first) + 1):
                names += expand_nodelist(f"{match[1]}{number:0{len(first)}d}{match[3]}")
    return names


def _typed_in_a_step(environ: Mapping[str, str]) -> bool:
    """Whether the command was typed into the shell of `srun --pty bash`, so that no other task runs it.

    Only the first task has a terminal. A shell gives a typed command a process group of its own. A task, and a script
    that it runs, have the task's.
    """
    if "SLURM_PTY_PORT" not in environ or environ.get("SLURM_PROCID") != "0":
        return False
    if "SLURM_TASK_PID" not in environ:
        return True
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:  # a task of an srun that was typed there inherits the variables, but not the terminal
        return False
    return environ["SLURM_TASK_PID"] != str(os.getpgrp())


def _number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = environ.get(name, "")
    if not text and default is not None:
        return default
    if not text.isdecimal():
        raise ConfigError(f"this process is one of several, but {name} is {text or 'not set'}. Use torchrun or srun")
    return int(text)


def _port(environ: Mapping[str, str], default: int | None = None) -> int:
    if not 0 < (port := _number(environ, "MASTER_PORT", default)) < 2**16:
        raise ConfigError(f"MASTER_PORT is {port}, which is no port")
    return port


def _from_torch_variables(environ: Mapping[str, str]) -> Launched:
    index, size = _number(environ, "RANK"), _number(environ, "WORLD_SIZE")
    if index >= size or not environ.get("MASTER_ADDR"):
        raise ConfigError(f"WORLD_SIZE is {size}, so RANK must be below that, and MASTER_ADDR must be set")
    prefix = f"kernrig.{_number(environ, 'TORCHELASTIC_RESTART_COUNT', 0)}"
    return Launched(
        index=index,
        size=size,
        address=environ["MASTER_ADDR"],
        port=_port(environ),
        is_our_store=environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        prefix=prefix,
        is_one_node=environ.get("LOCAL_WORLD_SIZE") == str(size),
    )


def _from_slurm_variables(environ: Mapping[str, str]) -> Launched:
    nodes = tuple(expand_nodelist(environ.get("SLURM_STEP_NODELIST", "")))
    if not nodes or "TORCHELASTIC_RUN_ID" in environ:
        raise ConfigError(
            "this step has several tasks that cannot find each other. Use `srun kernrig`, or give torchrun --nnodes"
        )
    index, size = _number(environ, "SLURM_PROCID"), _number(environ, "SLURM_STEP_NUM_TASKS")
    job, step = _number(environ, "SLURM_JOB_ID"), _number(environ, "SLURM_STEP_ID", 0)
    port = _port(environ, _FIRST_PORT + (job * _PORTS_PER_JOB + step % _PORTS_PER_JOB) % _PORT_COUNT)
    return Launched(
        index=index,
        size=size,
        address=environ.get("MASTER_ADDR") or nodes[0],
        port=port,
        is_our_store=True,
        prefix=f"kernrig.{job}.{step}",
        nodes=nodes,
        node=_number(environ, "SLURM_NODEID"),
        is_one_node=len(nodes) == 1,
    )


def detect_launch(environ: Mapping[str, str]) -> Launched | None:
    """Read this process's place in a launch from its variables, or return None for a process on its own.

    A launch that cannot be joined is an error, so nobody runs alone by mistake.
    """
    if "TORCHELASTIC_RUN_ID" not in environ and _typed_in_a_step(environ):
        return None
    # Batch scripts export some of torch's variables for all their steps, and leave each task's rank to Slurm.
    has_torch_variables = all(map(environ.get, ("RANK", "MASTER_ADDR", "MASTER_PORT")))
    in_step = _number(environ, "SLURM_STEP_NUM_TASKS", 1) > 1  # a batch script has SLURM_NTASKS too
    slurm_gives_rank = in_step or ("SLURM_JOB_ID" in environ and not environ.get("RANK"))
    if _number(environ, "WORLD_SIZE", 1) > 1 and (has_torch_variables or not slurm_gives_rank):
        return _from_torch_variables(environ)
    if in_step:
        return _from_slurm_variables(environ)
    if _number(environ, "OMPI_COMM_WORLD_SIZE", 1) > 1 or _number(environ, "PMI_SIZE", 1) > 1:
        raise ConfigError("under mpirun each process would run alone. Use torchrun or srun")
    return None


@cache  # so that the store, the interface and the machine's id all go by one answer. A failure is not kept.
def _look_up(name: str) -> tuple[str, ...]:
    entries = socket.getaddrinfo(name, None, type=socket.SOCK_DGRAM)
    return tuple(str(entry[4][0]) for entry in sorted(entries, key=lambda entry: entry[0]))


def _resolve(name: str) -> tuple[str, ...]:
    """Look up a name's addresses, IPv4 first. A name that does not resolve yet has none."""
    try:
        return _look_up(name)
    except (OSError, UnicodeError):
        return ()


def _socket_for(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _source_towards(name: str) -> str | None:
    """The address of ours from which packets to a host would be sent."""
    for address in _resolve(name):
        with contextlib.suppress(OSError), _socket_for(address) as probe:
            probe.connect((address, 9))  # only looks up the route; nothing is sent
            return str(probe.getsockname()[0])
    return None


def interface_towards(name: str) -> str | None:
    """The interface that leads to a host. gloo would go by this host's name, which often means loopback."""
    source = _source_towards(name)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == source for entry in entries):
            return interface
    return None


def own_address(interface: str | None) -> str | None:
    """An interface's IPv4 address."""
    entries = psutil.net_if_addrs().get(interface or "", [])
    return next((entry.address for entry in entries if entry.family == socket.AF_INET), None)


def machine_id(first_host: str) -> str:
    """An id that is the same for processes that share a kernel and a network, in whatever containers they run.

    Launchers often do not tell who shares a node, and host names can be alike or differ for no such reason.
    """
    try:
        kernel = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        kernel = socket.gethostname()
    return f"{kernel} {own_address(interface_towards(first_host))}"  # clones of a running machine share the rest


def store_address(launched: Launched) -> str:
    """The address at which this process finds the store.

    That is the launcher's, unless it resolves to loopback only here: on Debian a host's name means loopback to itself,
    but not to others.
    """
    name, addresses = launched.address, _resolve(launched.address)
    means_loopback = name in addresses or name.lower().startswith(("localhost", "ip6-"))
    if means_loopback or launched.is_one_node or not launched.is_our_store or not any(map(_is_loopback, addresses)):
        return name
    peers = (node for number, node in enumerate(launched.nodes) if number != launched.node)
    for peer in (*peers, _OUTSIDE_ADDRESS):
        if (source := _source_towards(peer)) and not _is_loopback(source):
            return source
    outward = [address for address in map(own_address, psutil.net_if_addrs()) if address and not _is_loopback(address)]
    if len(outward) > 1:
        raise ConfigError(
            f"here {name} means loopback, and the other hosts could mean any of {', '.join(outward)}. "
            "Set MASTER_ADDR to one of those"
        )
    return outward[0] if outward else name


def listening_address(name: str) -> str:
    """The address for the store to listen on.

    That is the one that `name` means, if it is this host's. If `name` is only forwarded here, it is the one that faces
    it.
    """
    for address in _resolve(name):
        with contextlib.suppress(OSError), _socket_for(address) as probe:
            probe.bind((address, 0))
            if not ipaddress.ip_address(address).is_unspecified:
                return address
    return _source_towards(name) or name
