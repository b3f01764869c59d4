"""Every launched process but the first: it runs those of its own cases that the first host names.

A message only chooses among what this host's own command gives. The code, values and variables come from its own
config.
"""

import base64
import json
import os
import queue
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from ipaddress import IPv4Address
from secrets import token_hex
from typing import Any

import psutil

from runner.config.benchmark import Benchmark
from runner.config.schema import Config
from runner.config.settings import Timeout
from runner.config.stored import load_config, secrets_in_use, secrets_of
from runner.errors import BadValue, ClusterError, KernrigError
from runner.launch.host import Cancelled, Exited, File, LocalHost, Lost, Output, Startup, WorkerEvent
from runner.launch.multinode import messages
from runner.launch.multinode.detect import Launched, interface_towards, machine_id, own_address
from runner.launch.multinode.handshake import Fingerprint, find_copies, fingerprint, move_paths
from runner.launch.multinode.transport import HEARTBEAT_S, Link, lost_after_s
from runner.launch.orders import Orders
from runner.launch.profilers import reports_folder
from runner.launch.runtime import LOOPBACK, Runtime
from runner.plan.case import Values
from runner.plan.grid import GridRow, build_grid, env_of
from runner.plan.planner import backend_of
from runner.plan.shapes import derive_names, may_hold
from runner.protocol import CaseName, Join, Pass, Place, Task
from runner.redaction import redact
from runner.results.writer import writing
from runner.textfiles import printable
from runner.trees import Tree
from runner.units import format_duration

_PIECE_BYTES = 1 << 20  # the store takes values of 8 MiB at most
_LEADER = 0
_GRACE_S = 10.0  # the first host knows best who is missing, so it gets the time to say so

# The axes of one dimension of a grid, and its rows by their redacted values. None is for rows that look alike.
_Dimension = tuple[list[str], dict[str, GridRow | None]]


def _refusal(what: str) -> ClusterError:
    """The error for a message that asks for more than this host's own command gives."""
    return ClusterError(f"a message asked for {what} that this host's own command does not name. It was not obeyed")


def _row_key(axes: Sequence[str], values: Mapping[str, Any]) -> str:
    """A row's values as they are sent, which is without their secrets."""
    return json.dumps([redact(values.get(axis)) for axis in axes])


def _dimensions(benchmark: Benchmark, device_type: str, pool_size: int) -> list[_Dimension]:
    """Index a benchmark's grid, so that a row can be found from its redacted values."""
    dimensions = []
    for rows in build_grid(benchmark, device_type, pool_size).dimensions:
        axes = list(rows[0])
        known: dict[str, GridRow | None] = {}
        for row in rows:
            values = {axis: value for axis, (value, _) in row.items()}
            row_key = _row_key(axes, values)
            earlier = known.setdefault(row_key, row)
            if earlier and any(earlier[axis][0] != values[axis] for axis in axes):
                known[row_key] = None
        dimensions.append((axes, known))
    return dimensions


@dataclass(frozen=True)
class _OwnCase:
    """A case, all of whose code, values and variables are this host's own."""

    orders: Orders
    values: Values
    env: dict[str, str | None]
    backend: str | None

    def join(self, place: Place, first_host: str) -> Join:
        """Make a worker's Join, if the case allows that place."""
        devices = self.orders.benchmark.device
        has_device_type = (place.device == "cpu") == (self.values["device_type"] == "cpu")
        has_listed_device = not isinstance(devices, tuple) or place.shown_device in devices
        has_world_size = place.world_size == self.values.get("world_size", 1) and place.rank < place.world_size
        if not (has_device_type and has_listed_device and has_world_size):
            raise _refusal("a device or a world size")
        return self.orders.join(place, self.backend, first_host)

    def task(self, work: Pass, started_for: "_OwnCase") -> Task:
        """Make a worker's Task, if the case allows that pass and the worker was started with the same settings."""
        benchmark = self.orders.benchmark
        if self._worker_settings != started_for._worker_settings:
            raise _refusal("a case in the worker of another")
        configured = {"time": True, "counters": benchmark.counters, "trace": benchmark.trace}
        configured |= {"assembly": True, "breakdown": not self.orders.config.profile.active}  # `ab` asks for these
        if not all(configured[name] for name in work.passes):
            raise _refusal("a pass")
        if work.window is not None and not benchmark.measure.duration_s:
            raise _refusal("a pass")
        if benchmark.measure.batch and work.batch not in (None, benchmark.measure.batch):
            work = work.model_copy(update={"batch": benchmark.measure.batch})
        return self.orders.task(None, self.values, work)

    @property
    def _worker_settings(self) -> tuple[object, ...]:
        benchmark = self.orders.benchmark
        place = (self.values["device_type"], self.values.get("world_size", 1))
        return (self.env, self.backend, benchmark.runtime, benchmark.threads, self.orders.config.profile, *place)


class OwnJobs:
    """The jobs that a follower may run, in which it looks up the cases that the first host names."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self._jobs: dict[int, tuple[Config, Tree | None]] = {}
        for number, config in enumerate(configs):
            self.add(number, config, None)
        self._grid: list[_Dimension] = []  # only the last one is kept, since cases come in order
        self._grid_key: object = None
        self._orders: dict[int, Orders] = {}

    def add(self, number: int, config: Config, tree: Tree | None) -> None:
        self._jobs[number] = (config, tree)

    def _orders_of(self, name: CaseName) -> Orders:
        try:
            config, tree = self._jobs[name.job]
            whole = config.bench[name.bench]
            benchmark = whole if name.variant is None else whole.variants[name.variant]
        except KeyError:
            raise _refusal("a benchmark") from None
        return self._orders.setdefault(id(benchmark), Orders(config, benchmark, tree))

    def probe(self, name: CaseName) -> Startup:
        """Say how to start a worker that only describes the machine."""
        runtime = Runtime.of(self._orders_of(name).benchmark)
        return Startup(env=runtime.env, python=runtime.python)

    def _row(self, benchmark: Benchmark, name: CaseName) -> GridRow:
        """Find the row of our own grid that has the named values."""
        grid_key = (id(benchmark), name.device_type, name.pool_size)
        if grid_key != self._grid_key:
            self._grid = _dimensions(benchmark, name.device_type, name.pool_size)
            self._grid_key = grid_key
        row: GridRow = {}
        for axes, known in self._grid:
            row_key = _row_key(axes, name.values or {})
            if row_key not in known:
                raise _refusal(f"a value of {', '.join(axes)}")
            if not (cells := known[row_key]):
                raise ClusterError(f"values of {', '.join(axes)} differ only in a secret. Put the secret under `env`")
            row |= cells
        return row

    def case(self, name: CaseName) -> _OwnCase:
        """Find the named case. Raises ClusterError if our own jobs do not have it."""
        orders = self._orders_of(name)
        benchmark = orders.benchmark
        is_gpu = name.device_type == "cuda"
        if benchmark.device not in ("auto", "all") and (benchmark.device != "cpu") != is_gpu:
            raise _refusal("a device")
        if name.values is None or (name.variant is None and benchmark.variants):
            raise _refusal("a benchmark")
        try:
            row = self._row(benchmark, name)
            values: Values = {axis: value for axis, (value, _) in row.items()}
            values.update(variant=name.variant, device_type=name.device_type, sm_count=name.sm_count)
            if benchmark.pairing and name.pair_size:
                values["world_size"] = name.pair_size
            names = derive_names(benchmark, values)
            place = {"device_name": name.device_name, "hosts": name.hosts}
            where = None if benchmark.pairing else benchmark.where  # a pair that is tested again was not held to it
            if where is not None and not may_hold(benchmark, where, place | names):
                raise _refusal("a case")
        except BadValue:
            raise _refusal("a case") from None
        return _OwnCase(orders, values, env_of(benchmark, row), backend_of(benchmark, names))


class _Follower:
    """Carries out the first host's messages on the local host, and sends back what its workers do."""

    def __init__(
        self, launched: Launched, key: bytes, local: LocalHost, configs: Sequence[Config], secrets: Mapping[str, Any]
    ) -> None:
        self._launched = launched
        self._local = local
        self._ours = fingerprint(configs) if configs else Fingerprint()
        self._jobs = OwnJobs(configs)
        self._reports = reports_folder(configs[0] if configs else Config())
        self._has_key = bool(key)
        self._secrets = {**os.environ, **secrets}
        for config in configs:  # the jobs that are sent are made from these
            self._secrets |= dict(secrets_in_use(config)) | secrets_of(config)
        self._init_s = (configs[0].timeout if configs else Timeout()).init_s
        self._silence_limit_s = float("inf")  # until our own relay is up
        self._welcomed = False
        self._paths: dict[str, str] = {}  # from the first host's to ours
        self._workers: dict[int, tuple[int, _OwnCase | None]] = {}  # by the leader's numbers: ours, and what it is for
        self._inbox: queue.SimpleQueue[messages.HostMessage] = queue.SimpleQueue()
        self.link = Link(launched, key, self._init_s, self._inbox.put)

    def _forward(self, worker: int, event: WorkerEvent) -> None:
        """Send one of a worker's events to the first host."""
        send = partial(self.link.send, _LEADER)
        match event:
            case Output():
                send(messages.WorkerOutput(worker=worker, text=event.text, is_stack=event.is_stack))
            case Exited():
                send(messages.WorkerExited(worker=worker, code=event.code))
            case Cancelled():
                raise event
            case Lost():
                send(messages.Leaving(reason=event.reason))
            case File(is_private=True):
                folder = self._reports / token_hex(16)
                with writing(folder):
                    folder.mkdir(0o700, parents=True)
                    path = shutil.move(event.path, folder / event.path.name)
                send(messages.FileKept(worker=worker, folder=folder.name, name=event.path.name, path=str(path)))
            case File():
                piece_of_file = partial(messages.FilePiece, worker=worker, name=event.path.name)
                with event.path.open("rb") as file:
                    while piece := file.read(_PIECE_BYTES):
                        send(piece_of_file(data=base64.b64encode(piece).decode(), is_last=False))
                send(piece_of_file(data="", is_last=True))
                event.path.unlink()
            case _:
                send(messages.WorkerMessage(worker=worker, message=event))

    def _welcome(self, message: messages.Welcome) -> None:
        self._welcomed = True
        self._silence_limit_s = lost_after_s(message.lost_after_s)
        if self._local.interface == LOOPBACK and message.interface in psutil.net_if_addrs():  # we share its node
            self._local.interface = message.interface
        self._paths = dict(zip(message.paths, self._ours.paths, strict=False))

    def _add_job(self, message: messages.AddJob) -> None:
        if not self._has_key:
            raise _refusal("a config")
        paths = self._paths
        if not paths.keys() >= set(message.files.paths):
            paths = find_copies(message.files, message.anchors)
        move_paths(message.config, paths)
        self._jobs.add(message.number, load_config(message.config, self._secrets), message.tree)

    def _start(self, message: messages.StartWorker) -> None:
        if message.name.values is None:
            case, startup = None, self._jobs.probe(message.name)
        else:
            case = self._jobs.case(message.name)
            startup = case.orders.startup(None, case.values, case.env, message.spans_hosts)
        self._workers[message.worker] = (self._local.start(startup, partial(self._forward, message.worker)), case)

    def _tell_worker(self, message: messages.AboutWorker) -> None:
        if message.worker not in self._workers:
            raise _refusal("a worker")
        worker, case = self._workers[message.worker]
        match message:
            case messages.JoinGroup() if case:
                self._local.send(worker, case.join(message.place, self._launched.store))
            case messages.RunCase() if case:
                self._local.send(worker, self._jobs.case(message.name).task(message.work, case))
            case messages.TellWorker():
                self._local.send(worker, message.message)
            case messages.DumpStack():
                self._local.dump_stack(worker)
            case messages.KillWorker():
                self._local.kill(worker)
            case _:
                raise _refusal("an order")

    def _handle(self, message: messages.HostMessage) -> None:
        match message:
            case messages.RelayStarted():
                self._silence_limit_s = self._init_s + _GRACE_S
            case messages.Welcome():
                self._welcome(message)
            case messages.AddJob():
                self._add_job(message)
            case messages.StartWorker():
                self._start(message)
            case messages.AboutWorker():
                self._tell_worker(message)
            case messages.RelayFailed():
                raise self._without_leader(message.reason)

    def _without_leader(self, cause: str) -> ClusterError:
        """The error for a first host that was never reached, or is lost."""
        place = f"the first host at {self._launched.address}:{self._launched.port}"
        if self._welcomed:
            return ClusterError(f"lost {place}: {cause}")
        limit = f"timeout.init={format_duration(self._init_s)}"
        return ClusterError(f"could not join {place} within {limit}: {cause}{self.link.rejected_note}")

    def serve(self) -> tuple[int, str | None]:
        """Join the launch and handle messages until the last, whose exit code and reason are returned."""
        launched = self._launched
        self._local.interface = interface_towards(launched.address)
        address = own_address(self._local.interface)
        hello = messages.Hello(
            host=socket.gethostname(),
            machine=machine_id(launched.address),
            node=launched.node,
            size=launched.size,
            address=IPv4Address(address) if address else None,
            fingerprint=self._ours,
        )
        self.link.send(_LEADER, hello)
        heard_at = heartbeat_at = time.monotonic()
        while True:
            try:
                message = self._inbox.get(timeout=HEARTBEAT_S / 2)
            except queue.Empty:
                if time.monotonic() - heard_at > self._silence_limit_s:
                    raise self._without_leader(
                        f"nothing was heard for {format_duration(self._silence_limit_s)}"
                    ) from None
            else:
                heard_at = time.monotonic()
                if isinstance(message, messages.Finish):
                    return message.code, message.reason
                self._handle(message)
            if self._welcomed and time.monotonic() - heartbeat_at >= HEARTBEAT_S:
                heartbeat_at = time.monotonic()
                self.link.send(_LEADER, messages.Heartbeat())


def follow(
    launched: Launched, key: bytes, local: LocalHost, configs: Sequence[Config], secrets: Mapping[str, Any]
) -> int:
    """Serve until the first host has finished, and return its exit code. `configs` are from this host's command."""
    follower = _Follower(launched, key, local, configs, secrets)
    try:
        code, reason = follower.serve()
        follower.link.send(_LEADER, messages.Leaving(reason="it has finished"))
    except BaseException as error:
        follower.link.send(_LEADER, messages.Leaving(reason=str(error) or "it was interrupted"))
        raise
    finally:
        follower.link.close()
    if reason:
        failure = KernrigError(printable(reason, keep="\n"))
        failure.exit_code = code
        raise failure
    return code
