"""Which of this host's addresses and interfaces lead to the others."""

import contextlib
import ipaddress
import os
import socket
from pathlib import Path

import psutil

from runner.errors import ConfigError
from runner.execute.launchers import Launched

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
