"""Every launched process but the first: it runs those of its own cases that the first host names.

The jobs that a host has from its own command, and finding in them the cases that the first host names.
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
from runner.expressions import Scope
from runner.launch.host import Exited, File, LocalHost, Lost, Output, Startup, WorkerEvent
from runner.launch.multinode import messages
from runner.launch.multinode.detect import Launched, interface_towards, machine_id, own_address
from runner.launch.multinode.handshake import Fingerprint, find_copies, fingerprint, move_paths
from runner.launch.multinode.transport import BEAT_S, Link, lost_after_s
from runner.launch.orders import Orders
from runner.launch.profilers import reports_folder
from runner.launch.runtime import LOOPBACK, Runtime
from runner.plan.case import Values
from runner.plan.grid import GridRow, build_grid, env_of
from runner.plan.planner import backend_of
from runner.plan.shapes import derive_names
from runner.protocol import CaseName, Join, Pass, Place, Task
from runner.redaction import redact
from runner.results.writer import writing
from runner.textfiles import printable
from runner.trees import Tree
from runner.units import format_duration

_Dimension = tuple[list[str], dict[str, GridRow | None]]  # its axes, and its rows by their redacted values


def not_named(what: str) -> ClusterError:
    return ClusterError(f"a message asked for {what} that this host's own command does not name. It was not obeyed")


def _identity(axes: Sequence[str], values: Mapping[str, Any]) -> str:
    return json.dumps([redact(values.get(axis)) for axis in axes])


def _dimensions(benchmark: Benchmark, device_type: str, pool_size: int) -> list[_Dimension]:
    dimensions = []
    for rows in build_grid(benchmark, device_type, pool_size).dimensions:
        axes = list(rows[0])
        known: dict[str, GridRow | None] = {}
        for row in rows:
            values = {axis: value for axis, (value, _) in row.items()}
            earlier = known.setdefault(identity := _identity(axes, values), row)
            if earlier and any(earlier[axis][0] != values[axis] for axis in axes):
                known[identity] = None
        dimensions.append((axes, known))
    return dimensions


@dataclass(frozen=True)
class OwnCase:
    """A case, all of whose code, values and variables are this host's own."""

    orders: Orders
    values: Values
    env: dict[str, str | None]
    backend: str | None

    def join(self, place: Place, first_host: str) -> Join:
        devices = self.orders.benchmark.device
        is_allowed = (place.device == "cpu") == (self.values["device_type"] == "cpu") and (
            not isinstance(devices, tuple) or place.shown_device in devices
        )
        if not is_allowed or place.world_size != self.values.get("world_size", 1) or place.rank >= place.world_size:
            raise not_named("a device or a world size")
        return self.orders.join(place, self.backend, first_host)

    def task(self, work: Pass, started_for: "OwnCase") -> Task:
        benchmark = self.orders.benchmark
        if self._process != started_for._process:
            raise not_named("a case in the worker of another")
        asked = {"time": True, "counters": benchmark.counters, "trace": benchmark.trace}
        if not all(asked[name] for name in work.passes) or (
            work.window is not None and not benchmark.measure.duration_s
        ):
            raise not_named("a pass")
        if benchmark.measure.batch and work.batch not in (None, benchmark.measure.batch):
            work = work.model_copy(update={"batch": benchmark.measure.batch})
        return self.orders.task(None, self.values, work)

    @property
    def _process(self) -> tuple[object, ...]:
        benchmark, place = self.orders.benchmark, (self.values["device_type"], self.values.get("world_size", 1))
        return (self.env, self.backend, benchmark.runtime, benchmark.threads, self.orders.config.profile, *place)


class OwnJobs:
    def __init__(self, configs: Sequence[Config]) -> None:
        self._jobs: dict[int, tuple[Config, Tree | None]] = {number: (one, None) for number, one in enumerate(configs)}
        self._grid: tuple[object, list[_Dimension]] = (None, [])  # the last one, since cases come in order
        self._orders: dict[int, Orders] = {}

    def add(self, number: int, config: Config, tree: Tree | None) -> None:
        self._jobs[number] = (config, tree)

    def _orders_of(self, name: CaseName) -> Orders:
        try:
            config, tree = self._jobs[name.job]
            whole = config.bench[name.bench]
            benchmark = whole if name.variant is None else whole.variants[name.variant]
        except KeyError:
            raise not_named("a benchmark") from None
        return self._orders.setdefault(id(benchmark), Orders(config, benchmark, tree))

    def probe(self, name: CaseName) -> Startup:
        """A worker that only describes the machine."""
        runtime = Runtime.of(self._orders_of(name).benchmark)
        return Startup(env=runtime.env, python=runtime.python)

    def _row(self, benchmark: Benchmark, name: CaseName) -> GridRow:
        if self._grid[0] != (key := (id(benchmark), name.device_type, name.pool_size)):
            self._grid = (key, _dimensions(benchmark, name.device_type, name.pool_size))
        row: GridRow = {}
        for axes, known in self._grid[1]:
            if (identity := _identity(axes, name.values or {})) not in known:
                raise not_named(f"a value of {', '.join(axes)}")
            if not (cells := known[identity]):
                raise ClusterError(f"values of {', '.join(axes)} differ only in a secret. Put the secret under `env`")
            row |= cells
        return row

    def case(self, name: CaseName) -> OwnCase:
        orders = self._orders_of(name)
        benchmark, is_gpu = orders.benchmark, name.device_type == "cuda"
        if benchmark.device not in ("auto", "all") and (benchmark.device != "cpu") != is_gpu:
            raise not_named("a device")
        if name.values is None or (name.variant is None and benchmark.variants):
            raise not_named("a benchmark")
        try:
            row = self._row(benchmark, name)
            values: Values = {axis: value for axis, (value, _) in row.items()}
            values.update(variant=name.variant, device_type=name.device_type, sm_count=name.sm_count)
            if benchmark.pairing and name.pair_size:
                values["world_size"] = name.pair_size
            names = derive_names(benchmark, values)
            place = {"device_name": name.device_name, "hosts": name.hosts}
            where = None if benchmark.pairing else benchmark.where  # a pair that is tested again was not held to it
            if where is not None and not Scope(place | names).holds(where):
                raise not_named("a case")
        except BadValue:
            raise not_named("a case") from None
        return OwnCase(orders, values, env_of(benchmark, row), backend_of(benchmark, names))


_PIECE_BYTES = 1 << 20  # the store takes values of 8 MiB at most
_LEADER = 0
_GRACE_S = 10.0  # the first host knows best who is missing, so it gets the time to say so


class _Follower:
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
        self._patience_s = float("inf")  # until our own relay is up
        self._welcomed = False
        self._paths: dict[str, str] = {}
        self._workers: dict[int, tuple[int, OwnCase | None]] = {}  # by the leader's numbers: ours, and what it is for
        self._inbox: queue.SimpleQueue[messages.HostMessage] = queue.SimpleQueue()
        self.link = Link(launched, key, self._init_s, self._inbox.put)

    def _forward(self, worker: int, event: WorkerEvent) -> None:
        send = partial(self.link.send, _LEADER)
        match event:
            case Output():
                send(messages.WorkerOutput(worker=worker, text=event.text, is_stack=event.is_stack))
            case Exited():
                send(messages.WorkerExited(worker=worker, code=event.code))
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

    def _welcome(self, letter: messages.Welcome) -> None:
        self._welcomed, self._patience_s = True, lost_after_s(letter.lost_after_s)
        if self._local.interface == LOOPBACK and letter.interface in psutil.net_if_addrs():  # we share its node
            self._local.interface = letter.interface
        self._paths = dict(zip(letter.paths, self._ours.paths, strict=False))

    def _add_job(self, letter: messages.AddJob) -> None:
        if not self._has_key:
            raise not_named("a config")
        paths = self._paths
        if not paths.keys() >= set(letter.files.paths):
            paths = find_copies(letter.files, letter.anchors)
        move_paths(letter.config, paths)
        self._jobs.add(letter.number, load_config(letter.config, self._secrets), letter.tree)

    def _start(self, letter: messages.StartWorker) -> None:
        if letter.name.values is None:
            case, startup = None, self._jobs.probe(letter.name)
        else:
            case = self._jobs.case(letter.name)
            startup = case.orders.startup(None, case.values, case.env, letter.spans_hosts)
        self._workers[letter.worker] = (self._local.start(startup, partial(self._forward, letter.worker)), case)

    def _tell_worker(self, letter: messages.AboutWorker) -> None:
        if letter.worker not in self._workers:
            raise not_named("a worker")
        worker, case = self._workers[letter.worker]
        match letter:
            case messages.JoinGroup() if case:
                self._local.send(worker, case.join(letter.place, self._launched.store))
            case messages.RunCase() if case:
                self._local.send(worker, self._jobs.case(letter.name).task(letter.work, case))
            case messages.Prompt():
                self._local.send(worker, letter.message)
            case messages.DumpStack():
                self._local.dump_stack(worker)
            case messages.KillWorker():
                self._local.kill(worker)
            case _:
                raise not_named("an order")

    def _obey(self, letter: messages.HostMessage) -> None:
        match letter:
            case messages.Loaded():
                self._patience_s = self._init_s + _GRACE_S
            case messages.Welcome():
                self._welcome(letter)
            case messages.AddJob():
                self._add_job(letter)
            case messages.StartWorker():
                self._start(letter)
            case messages.AboutWorker():
                self._tell_worker(letter)
            case messages.Broken():
                raise self._alone(letter.reason)

    def _alone(self, cause: str) -> ClusterError:
        place = f"the first host at {self._launched.address}:{self._launched.port}"
        if self._welcomed:
            return ClusterError(f"lost {place}: {cause}")
        limit = f"timeout.init={format_duration(self._init_s)}"
        return ClusterError(f"could not join {place} within {limit}: {cause}{self.link.remark}")

    def serve(self) -> tuple[int, str | None]:
        launched, interface = self._launched, interface_towards(self._launched.address)
        self._local.interface = interface
        hello = messages.Hello(
            host=socket.gethostname(),
            machine=machine_id(launched.address),
            node=launched.node,
            size=launched.size,
            address=IPv4Address(address) if (address := own_address(interface)) else None,
            fingerprint=self._ours,
        )
        self.link.send(_LEADER, hello)
        heard_at = beat_at = time.monotonic()
        while True:
            try:
                letter = self._inbox.get(timeout=BEAT_S / 2)
            except queue.Empty:
                if time.monotonic() - heard_at > self._patience_s:
                    raise self._alone(f"nothing was heard for {format_duration(self._patience_s)}") from None
            else:
                heard_at = time.monotonic()
                if isinstance(letter, messages.Finish):
                    return letter.code, letter.reason
                self._obey(letter)
            if self._welcomed and time.monotonic() - beat_at >= BEAT_S:
                beat_at = time.monotonic()
                self.link.send(_LEADER, messages.Alive())


def follow(
    launched: Launched, key: bytes, local: LocalHost, configs: Sequence[Config], secrets: Mapping[str, Any]
) -> int:
    """Serve until the first host has finished, and give its exit code. `configs` are those of this host's command."""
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
