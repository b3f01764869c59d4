"""The relay, which carries a supervisor's messages to and from other hosts through torch's TCPStore.

Each process has a queue in the store. A line from the supervisor is `<to> <text>`. One to it is `loaded`,
`broken <reason>` or `received <text>`.
"""

import json
import os
import socket
import threading
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from runner.framing import frame, read_frames

_FOREVER = timedelta(days=365)  # the supervisor decides when a silent host is lost


def _listen(address: str, port: int) -> int:
    """Open a listening socket on one address, since the store by itself would listen on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN).detach()


def _connect(settings: dict[str, Any], serve: bool = False) -> Any:
    """Connect to the store, or with `serve` start it."""
    address, port = settings["listens_on"] or settings["address"], settings["port"]
    store = dist.TCPStore(
        address,
        port,
        is_master=serve,
        timeout=timedelta(seconds=settings["timeout_s"]),
        wait_for_workers=False,
        master_listen_fd=_listen(address, port) if serve else None,
    )
    store.set_timeout(_FOREVER)
    return store


def _fail(channel: socket.socket, error: Exception) -> NoReturn:
    """Tell the supervisor why the link broke, and exit."""
    reason = str(error).partition("\n")[0][:300]
    # torch's own words for this ask whether the server has crashed, and mention bytes.
    if "Connection was likely closed" in reason:
        reason = "the connection was closed"
    channel.sendall(frame(f"broken {reason}".encode()))
    os._exit(1)


def _receive(store: Any, inbox: str, channel: socket.socket) -> NoReturn:
    """Pass on to the supervisor all that arrives in this process's queue."""
    try:
        while True:
            payload = store.queue_pop(inbox).replace(b"\n", b" ")  # anybody can write to the store
            channel.sendall(frame(b"received " + payload))
    except RuntimeError as error:
        _fail(channel, error)


def relay(encoded: str, descriptor: int) -> None:
    """Run the relay. `encoded` is its settings as JSON, and `descriptor` its socket to the supervisor."""
    settings = json.loads(encoded)
    channel = socket.socket(fileno=descriptor)
    channel.sendall(frame(b"loaded"))
    try:
        store = _connect(settings, serve=bool(settings["listens_on"]))
        # A connection of its own, since a wait holds the one that it is made on.
        arguments = (_connect(settings), f"{settings['prefix']}/{settings['index']}", channel)
        threading.Thread(target=_receive, args=arguments, daemon=True).start()
        for line in read_frames(channel.recv):
            target, _, payload = line.partition(b" ")
            store.queue_push(f"{settings['prefix']}/{target.decode()}", payload)
        store.num_keys()  # answered only after all that was pushed has arrived
    except (RuntimeError, OSError) as error:
        _fail(channel, error)
    os._exit(0)
