"""All the hosts of a launch, and what planning needs to ask of them."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, cast

from runner.config.benchmark import Benchmark
from runner.config.job import Job, variants_of
from runner.config.schema import Config
from runner.errors import ConfigError
from runner.launch.group import Discard, Group
from runner.launch.host import Host, LocalHost, Startup
from runner.launch.orders import Orders
from runner.launch.runtime import Runtime
from runner.launch.stand_ins import StandIns
from runner.plan.case import Case
from runner.plan.placement import place_names, pool_for
from runner.protocol import (
    CaseName,
    Compile,
    Compiled,
    DiscoveredCase,
    Discovery,
    Machine,
    Message,
    Pass,
    Precompile,
    Precompiled,
    Probe,
    Signature,
    Source,
)
from runner.redaction import redact
from runner.trees import Tree

_START_S = 120.0  # importing torch is not the rendezvous, which a short timeout.init is meant for
_BUILD_S = 1800.0
_BUILD_BYTES = 3 * 2**30  # what a compiler can take for a file that includes torch or CUTLASS


class Peers(Protocol):
    """The launched processes, this one first, as multinode/leader.py gives them."""

    @property
    def hosts(self) -> Sequence[Host]: ...
    @property
    def nodes(self) -> Sequence[int]: ...
    @property
    def store(self) -> str: ...

    def job_number(self, config: Config, tree: Tree | None) -> int:
        """The number by which the others know a job. One that their own commands do not give is sent to them."""


def _gpu_numbers(machines: Sequence[Machine]) -> dict[str, int]:
    """A number for each GPU of one node. Where Slurm binds a GPU to each task, all of them call theirs cuda:0."""
    gpus = {gpu.uuid: gpu for machine in machines for gpu in machine.gpus}
    if len({machine.gpus for machine in machines if machine.gpus}) < 2:
        return {uuid: gpu.index for uuid, gpu in gpus.items()}
    return {uuid: number for number, uuid in enumerate(sorted(gpus, key=lambda uuid: gpus[uuid].bus_id))}


def _node_names(machines_by_node: Mapping[int, Sequence[Machine]]) -> dict[int, str]:
    """Each node's host name, with a number where several nodes have the same."""
    hosts = {node: machines[0].host for node, machines in machines_by_node.items()}
    uses = Counter(hosts.values())
    return {node: f"{host}#{number}" if uses[host] > 1 else host for number, (node, host) in enumerate(hosts.items())}


def _builds_at_once(machine: Machine) -> int:
    return max(1, min(machine.cores, machine.memory_bytes // _BUILD_BYTES))


def share_out(machines: Sequence[Machine], nodes: Sequence[int]) -> list[Machine]:
    """Give each node a name of its own, and each GPU to one of the processes that see it.

    `machines` has what each launched process sees, and `nodes` the node that it is on.
    """
    machines_by_node: dict[int, list[Machine]] = {}
    processes_by_view: dict[tuple[str, ...], list[int]] = {}
    for index, machine in enumerate(machines):
        machines_by_node.setdefault(nodes[index], []).append(machine)
        processes_by_view.setdefault(tuple(gpu.uuid for gpu in machine.gpus), []).append(index)
    names = _node_names(machines_by_node)
    gpu_numbers = {node: _gpu_numbers(on_node) for node, on_node in machines_by_node.items()}

    shared = list(machines)
    taken: set[str] = set()  # views may overlap, and a GPU must not be counted twice
    for view, processes in processes_by_view.items():
        free = [uuid for uuid in view if uuid not in taken]
        taken.update(free)
        for position, index in enumerate(processes):
            machine, node = machines[index], nodes[index]
            start = math.ceil(position * len(free) / len(processes))
            end = math.ceil((position + 1) * len(free) / len(processes))
            gpus = tuple(
                gpu.model_copy(update={"index": gpu_numbers[node][gpu.uuid], "own_index": gpu.index})
                for gpu in machine.gpus
                if gpu.uuid in free[start:end]
            )
            shared[index] = machine.model_copy(update={"host": names[node], "gpus": gpus})
    return shared


class Fleet:
    """The hosts that cases can run on: the local one alone, or with its peers."""

    def __init__(self, local: LocalHost, peers: Peers | None = None) -> None:
        self.hosts: list[Host] = list(peers.hosts) if peers else [local]
        self.local = local
        self.stand_ins = StandIns()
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
        """The name by which other hosts find a case in their own jobs, or None if none of them has a part in it."""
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
            "device_type": case.values["device_type"],
            "sm_count": case.values["sm_count"],
            **place_names(case.slots, case.device_name),
        }
        return CaseName.model_validate(dict(self._names[id(benchmark)]) | planned)

    def _ask_all(self, group: Group, message: Message, timeout_s: float, task: str) -> list[Message]:
        """Send each worker the message and return their answers. `task` says in an error what they were to do."""
        if fault := group.ask([message] * len(group.states), timeout_s, "timeout.init"):
            raise ConfigError(f"a worker could not {task}: {fault.reason}")
        return [replies[-1] for replies in group.replies]

    def survey(self, benchmark: Benchmark) -> list[Machine]:
        """Probe the machines as this benchmark's workers will see them, once for each runtime."""
        if (runtime := Runtime.of(benchmark)) not in self._machines:
            startup = Startup(name=self._names.get(id(benchmark)), env=runtime.env, python=runtime.python)
            group = Group(self.hosts, startup, Discard())
            replies = self._ask_all(group, Probe(), max(benchmark.timeout.init_s, _START_S), "start")
            group.close()
            machines = [reply for reply in replies if isinstance(reply, Machine)]
            self._machines[runtime] = share_out(machines, self._peers.nodes if self._peers else [0])
        return self._machines[runtime]

    @property
    def surveys(self) -> list[list[Machine]]:
        """The machines as each runtime so far has seen them."""
        return list(self._machines.values())

    def discover(self, job: Job, benchmark: Benchmark) -> Discovery:
        """Have a worker on the first host list a benchmark's cases. If it fails, that is the one case."""
        self.survey(benchmark)  # which waits for the fork server, under its own deadline
        env = {name: value[0] if isinstance(value, tuple) else value for name, value in benchmark.env.items()}
        group = Group(self.hosts[:1], Startup(env=env, python=benchmark.runtime.python), Discard())
        try:
            order = Orders(job.config, benchmark, job.tree).discover()
            if fault := group.ask([order], benchmark.timeout.init_s, "timeout.init"):
                return Discovery(cases=[DiscoveredCase(error=fault.reason)])
        finally:
            group.close(kill=True)
        return cast(Discovery, group.replies[0][-1])

    def precompile(self, job: Job, cases: Sequence[Case]) -> Iterator[Precompiled]:
        """Have workers on the first host compile the kernels of cases that share a benchmark and its variables."""
        benchmark = cases[0].benchmark
        machines, orders = self.survey(benchmark), Orders(job.config, benchmark, job.tree)
        capabilities = {
            (machine.host, f"cuda:{gpu.index}"): gpu.capability for machine in machines for gpu in machine.gpus
        }
        requests = [
            Precompile(
                task=orders.task(None, case.values, Pass(case=case.name)),
                capability=capabilities.get((case.host, case.device)),
            )
            for case in cases
        ]
        at_once = min(len(cases), _builds_at_once(machines[0]))
        startup = Startup(env=cases[0].env, python=benchmark.runtime.python)
        group = Group(self.hosts[:1] * at_once, startup, Discard())
        try:
            for start in range(0, len(cases), at_once):
                batch = requests[start : start + at_once]
                padded = [*batch, *[batch[-1]] * (at_once - len(batch))]  # each worker of a group must be asked
                if fault := group.ask(padded, benchmark.timeout.case_s, "timeout.case"):
                    yield from (Precompiled(error=fault.reason) for _ in cases[start:])
                    return
                yield from (cast(Precompiled, replies[-1]) for replies in group.replies[: len(batch)])
        finally:
            group.close(kill=True)

    def build(self, sources: Sequence[Source], runtime: Runtime, on_built: Callable[[Source, Signature], None]) -> None:
        """Build on the first host, one source to a core."""

        def on_reply(reply: Message) -> None:
            if isinstance(reply, Compiled):
                on_built(sources[reply.index], reply.signature)

        at_once = _builds_at_once(self._machines[runtime][0])
        group = Group(self.hosts[:1], Startup(env=runtime.env, python=runtime.python), Discard(), on_reply=on_reply)
        try:
            order = Compile(sources=list(sources), at_once=at_once)
            self._ask_all(group, order, _BUILD_S * math.ceil(len(sources) / at_once), f"compile {sources[0].entry}")
        finally:
            group.close(kill=True)
