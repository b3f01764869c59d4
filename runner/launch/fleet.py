"""All the hosts of a launch, and what planning needs to ask of them."""

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from runner.config.benchmark import Benchmark
from runner.config.job import Job, variants_of
from runner.config.schema import Config
from runner.errors import ConfigError
from runner.launch.group import Discard, Group
from runner.launch.host import Host, LocalHost, Startup
from runner.launch.orders import Orders
from runner.launch.runtime import Runtime
from runner.plan.case import Case
from runner.plan.placement import place_names, pool_for
from runner.protocol import CaseName, Compile, Compiled, Machine, Message, Probe, Signature, Source
from runner.redaction import redact
from runner.trees import Tree

_START_S = 120.0  # importing torch is not the rendezvous, which a short timeout.init is meant for
_BUILD_S = 1800.0
_BUILD_BYTES = 3 * 2**30  # what a compiler can take for a file that includes torch or CUTLASS


class Peers(Protocol):
    """The launched processes, this one first."""

    @property
    def hosts(self) -> Sequence[Host]: ...
    @property
    def nodes(self) -> Sequence[int]: ...
    @property
    def store(self) -> str: ...

    def job_number(self, config: Config, tree: Tree | None) -> int:
        """The number by which the others know a job. One that their own commands do not give is sent to them."""


def _numbered(machines: Sequence[Machine]) -> dict[str, int]:
    """A number for each GPU of one node. Where Slurm binds a GPU to each task, all of them call theirs cuda:0."""
    gpus = {gpu.uuid: gpu for machine in machines for gpu in machine.gpus}
    if len({machine.gpus for machine in machines if machine.gpus}) < 2:
        return {uuid: gpu.index for uuid, gpu in gpus.items()}
    return {uuid: number for number, uuid in enumerate(sorted(gpus, key=lambda uuid: gpus[uuid].bus_id))}


def share_out(machines: Sequence[Machine], nodes: Sequence[int]) -> list[Machine]:
    """Give each node a name of its own, and each GPU to one of the processes that see it."""
    members: dict[int, list[Machine]] = {}
    seeing: dict[tuple[str, ...], list[int]] = {}
    for index, machine in enumerate(machines):
        members.setdefault(nodes[index], []).append(machine)
        seeing.setdefault(tuple(gpu.uuid for gpu in machine.gpus), []).append(index)
    repeated = Counter(found[0].host for found in members.values())
    names = {
        node: f"{found[0].host}#{place}" if repeated[found[0].host] > 1 else found[0].host
        for place, (node, found) in enumerate(members.items())
    }
    numbers = {node: _numbered(found) for node, found in members.items()}
    shared = list(machines)
    taken: set[str] = set()  # views may overlap, and a GPU must not be counted twice
    for view, indexes in seeing.items():
        free = [uuid for uuid in view if uuid not in taken]
        taken.update(free)
        for place, index in enumerate(indexes):
            machine, node = machines[index], nodes[index]
            own = free[-(-place * len(free) // len(indexes)) : -(-(place + 1) * len(free) // len(indexes))]
            gpus = tuple(
                gpu.model_copy(update={"index": numbers[node][gpu.uuid], "own_index": gpu.index})
                for gpu in machine.gpus
                if gpu.uuid in own
            )
            shared[index] = machine.model_copy(update={"host": names[node], "gpus": gpus})
    return shared


class Fleet:
    def __init__(self, local: LocalHost, peers: Peers | None = None) -> None:
        self.hosts: list[Host] = list(peers.hosts) if peers else [local]
        self._peers = peers
        self.store = peers.store if peers else None
        self._machines: dict[Runtime, list[Machine]] = {}
        self._names: dict[int, CaseName] = {}  # by the identity of a benchmark, which `peers` keeps alive
        self._pool_sizes: dict[int, int] = {}

    def share(self, job: Job) -> None:
        """Let the other hosts know a job, before anything is asked of them for it."""
        if self._peers:
            number = self._peers.job_number(job.config, job.tree)
            for bench, whole in job.config.bench.items():
                for variant, benchmark in {None: whole, **variants_of(whole)}.items():
                    self._names[id(benchmark)] = CaseName(job=number, bench=bench, variant=variant)

    def name_of(self, case: Case, orders: Orders) -> CaseName | None:
        """None for a case that no other process has a part in."""
        if not self._peers or not any(slot.machine for slot in case.slots):
            return None
        benchmark = case.benchmark
        if id(benchmark) not in self._pool_sizes:
            self._pool_sizes[id(benchmark)] = pool_for(benchmark, self.survey(benchmark), os.environ).size
        values = {name: redact(case.values[name]) for name in benchmark.axis_names}
        if case.pair:  # it has replaced the axis's own value
            values["world_size"] = sum(map(len, case.pair.units.values()))
        planned = {
            "job": self._peers.job_number(orders.config, orders.tree),
            "values": values,
            "pool_size": self._pool_sizes[id(benchmark)],
            "pair_size": len(case.slots) if case.pair else None,
            **{name: case.values[name] for name in ("device_type", "sm_count")},
            **place_names(case.slots, case.device_name),
        }
        return CaseName.model_validate(dict(self._names[id(benchmark)]) | planned)

    def _answers(self, group: Group, message: Message, timeout_s: float, task: str) -> list[Message]:
        if fault := group.ask([message] * len(group.states), timeout_s, "timeout.init"):
            raise ConfigError(f"a worker could not {task}: {fault.reason}")
        return [replies[-1] for replies in group.replies]

    def survey(self, benchmark: Benchmark) -> list[Machine]:
        """The machines as this benchmark's workers will see them."""
        if (runtime := Runtime.of(benchmark)) not in self._machines:
            startup = Startup(name=self._names.get(id(benchmark)), env=runtime.env, python=runtime.python)
            group = Group(self.hosts, startup, Discard())
            found = self._answers(group, Probe(), max(benchmark.timeout.init_s, _START_S), "start")
            group.close()
            machines = [machine for machine in found if isinstance(machine, Machine)]
            self._machines[runtime] = share_out(machines, self._peers.nodes if self._peers else [0])
        return self._machines[runtime]

    @property
    def surveys(self) -> list[list[Machine]]:
        """The machines as each runtime so far has seen them."""
        return list(self._machines.values())

    def build(self, sources: Sequence[Source], runtime: Runtime, on_built: Callable[[Source, Signature], None]) -> None:
        """Build on the first host, one source to a core."""

        def hear(reply: Message) -> None:
            if isinstance(reply, Compiled):
                on_built(sources[reply.index], reply.signature)

        machine = self._machines[runtime][0]
        at_once = max(1, min(machine.cores, machine.memory_bytes // _BUILD_BYTES))
        group = Group(self.hosts[:1], Startup(env=runtime.env, python=runtime.python), Discard(), on_reply=hear)
        try:
            order = Compile(sources=list(sources), at_once=at_once)
            self._answers(group, order, _BUILD_S * math.ceil(len(sources) / at_once), f"compile {sources[0].entry}")
        finally:
            group.close(kill=True)
