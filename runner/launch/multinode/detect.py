"""Telling that torchrun or Slurm started this process, and where the others are.

Which of this host's addresses and interfaces lead to the others.
"""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from runner.errors import ConfigError

_FIRST_PORT, _PORTS = 15_000, 15_000  # below the range that the kernel hands out
_STEPS_APART = 16


@dataclass(frozen=True)
class Launched:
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
        return self.is_our_store and self.index == 0

    @property
    def store(self) -> str:
        return f"tcp:{self.address}:{self.port}/{self.prefix}"


def expand_nodelist(text: str) -> list[str]:
    """Slurm's `gpu[01-03,7],login`."""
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
    """In `srun --pty bash` only the first task has a terminal, so no other task runs what is typed there.

    A shell gives a typed command a process group of its own. A task, and a script that it runs, have the task's.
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
    text = environ.get(name) or ("" if default is None else str(default))
    if not text.isdecimal():
        raise ConfigError(f"this process is one of several, but {name} is {text or 'not set'}. Use torchrun or srun")
    return int(text)


def _port(environ: Mapping[str, str], default: int | None = None) -> int:
    if not 0 < (port := _number(environ, "MASTER_PORT", default)) < 2**16:
        raise ConfigError(f"MASTER_PORT is {port}, which is no port")
    return port


def _by_torch(environ: Mapping[str, str]) -> Launched:
    index, size = _number(environ, "RANK"), _number(environ, "WORLD_SIZE")
    if index >= size or not environ.get("MASTER_ADDR"):
        raise ConfigError(f"WORLD_SIZE is {size}, so RANK must be below that, and MASTER_ADDR must be set")
    is_ours = environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    prefix = f"kernrig.{_number(environ, 'TORCHELASTIC_RESTART_COUNT', 0)}"
    is_one_node = environ.get("LOCAL_WORLD_SIZE") == str(size)
    return Launched(index, size, environ["MASTER_ADDR"], _port(environ), is_ours, prefix, is_one_node=is_one_node)


def _by_slurm(environ: Mapping[str, str]) -> Launched:
    nodes = tuple(expand_nodelist(environ.get("SLURM_STEP_NODELIST", "")))
    if not nodes or "TORCHELASTIC_RUN_ID" in environ:
        raise ConfigError(
            "this step has several tasks that cannot find each other. Use `srun kernrig`, or give torchrun --nnodes"
        )
    index, size = _number(environ, "SLURM_PROCID"), _number(environ, "SLURM_STEP_NUM_TASKS")
    job, step = _number(environ, "SLURM_JOB_ID"), _number(environ, "SLURM_STEP_ID", 0)
    port = _port(environ, _FIRST_PORT + (job * _STEPS_APART + step % _STEPS_APART) % _PORTS)
    address, node = environ.get("MASTER_ADDR") or nodes[0], _number(environ, "SLURM_NODEID")
    return Launched(index, size, address, port, True, f"kernrig.{job}.{step}", nodes, node, len(nodes) == 1)


def detect_launch(environ: Mapping[str, str]) -> Launched | None:
    """None for a process on its own. A launch that cannot be joined is an error, so nobody runs alone by mistake."""
    if "TORCHELASTIC_RUN_ID" not in environ and _typed_in_a_step(environ):
        return None
    # Batch scripts export some of torch's variables for all their steps, and leave each task's rank to Slurm.
    is_whole = all(map(environ.get, ("RANK", "MASTER_ADDR", "MASTER_PORT")))
    in_step = _number(environ, "SLURM_STEP_NUM_TASKS", 1) > 1  # a batch script has SLURM_NTASKS too
    is_slurms = in_step or ("SLURM_JOB_ID" in environ and not environ.get("RANK"))
    if _number(environ, "WORLD_SIZE", 1) > 1 and (is_whole or not is_slurms):
        return _by_torch(environ)
    if in_step:
        return _by_slurm(environ)
    if _number(environ, "OMPI_COMM_WORLD_SIZE", 1) > 1 or _number(environ, "PMI_SIZE", 1) > 1:
        raise ConfigError("under mpirun each process would run alone. Use torchrun or srun")
    return None


_BEYOND = "192.0.2.1"  # reserved for documentation, so only the default route leads there


def _resolved(name: str) -> list[str]:
    """IPv4 first. A name that does not resolve yet has none."""
    try:
        entries = socket.getaddrinfo(name, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in sorted(entries, key=lambda entry: entry[0])]


def _socket_for(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _source_towards(name: str) -> str | None:
    for address in _resolved(name):
        with contextlib.suppress(OSError), _socket_for(address) as probe:
            probe.connect((address, 9))  # only looks up the route; nothing is sent
            return str(probe.getsockname()[0])
    return None


def interface_towards(name: str) -> str | None:
    """The interface that leads to a host. gloo would go by this host's name, which often means loopback."""
    source = _source_towards(name)
    interfaces = psutil.net_if_addrs().items()
    return next((key for key, own in interfaces if source in [one.address.partition("%")[0] for one in own]), None)


def own_address(interface: str | None) -> str | None:
    addresses = psutil.net_if_addrs().get(interface or "", [])
    return next((one.address for one in addresses if one.family == socket.AF_INET), None)


def machine_id(first_host: str) -> str:
    """The same for processes that share a kernel and a network, in whatever containers they run.

    Launchers often do not tell who shares a node, and host names can be alike or differ for no such reason.
    """
    try:
        kernel = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        kernel = socket.gethostname()
    return f"{kernel} {own_address(interface_towards(first_host))}"  # clones of a running machine share the rest


def store_address(launched: Launched) -> str:
    """Where this process finds the store. On Debian a host's name means loopback to itself, but not to others."""
    name, addresses = launched.address, _resolved(launched.address)
    means_loopback = name in addresses or name.lower().startswith(("localhost", "ip6-"))
    if means_loopback or launched.is_one_node or not launched.is_our_store or not any(map(_is_loopback, addresses)):
        return name
    peers = (node for number, node in enumerate(launched.nodes) if number != launched.node)
    for peer in (*peers, _BEYOND):
        if (source := _source_towards(peer)) and not _is_loopback(source):
            return source
    outward = [own for own in map(own_address, psutil.net_if_addrs()) if own and not _is_loopback(own)]
    if len(outward) > 1:
        raise ConfigError(
            f"here {name} means loopback, and the other hosts could mean any of {', '.join(outward)}. "
            "Set MASTER_ADDR to one of those"
        )
    return outward[0] if outward else name


def listening_address(name: str) -> str:
    """The address that `name` means, if it is this host's. If it is only forwarded here, the one that faces it."""
    for address in _resolved(name):
        with contextlib.suppress(OSError), _socket_for(address) as probe:
            probe.bind((address, 0))
            if not ipaddress.ip_address(address).is_unspecified:
                return address
    return _source_towards(name) or name
