"""All the hosts of a launch, and what planning needs to ask of them."""

import os
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from runner.config.schema import Benchmark
from runner.errors import ConfigError
from runner.execute.group import Discard, Group
from runner.execute.host import Host, Launch
from runner.execute.local import LocalHost
from runner.protocol import Compile, Compiled, KernelSource, Machine, Message, Probe, Signature

_START_S = 120.0  # importing torch is not the rendezvous, which a short timeout.init is meant for


class Peers(Protocol):
    """The launched processes, this one first."""

    @property
    def hosts(self) -> Sequence[Host]: ...
    @property
    def nodes(self) -> Sequence[int]: ...
    @property
    def store(self) -> str: ...


def first_env(benchmark: Benchmark) -> dict[str, str | None]:
    return {name: value[0] if isinstance(value, tuple) else value for name, value in benchmark.env.items()}


def share_out(machines: Sequence[Machine], nodes: Sequence[int]) -> list[Machine]:
    """Give each node a name of its own, and each GPU to one of the processes that see it."""
    names = {node: machine.host for node, machine in zip(nodes, machines, strict=True)}
    repeated = Counter(names.values())
    seeing: dict[tuple[object, ...], list[int]] = {}
    for index, machine in enumerate(machines):
        seeing.setdefault((nodes[index], *(gpu.uuid for gpu in machine.gpus)), []).append(index)
    views = Counter(key[0] for key in seeing)
    shared = list(machines)
    taken: set[tuple[object, str]] = set()  # views may overlap, and a GPU must not be counted twice
    for view, ((node, *_), indexes) in enumerate(seeing.items()):
        free = tuple(gpu for gpu in machines[indexes[0]].gpus if (node, gpu.uuid) not in taken)
        taken |= {(node, gpu.uuid) for gpu in free}
        for place, index in enumerate(indexes):
            machine = machines[index]
            gpus = free[-(-place * len(free) // len(indexes)) : -(-(place + 1) * len(free) // len(indexes))]
            # Where Slurm binds a GPU to each task, all of a node's are called cuda:0.
            suffix = f"#{view}" if views[node] > 1 else f"#{node}" if repeated[machine.host] > 1 else ""
            shared[index] = machine.model_copy(update={"host": machine.host + suffix, "gpus": gpus})
    return shared


class Fleet:
    def __init__(self, local: LocalHost, peers: Peers | None = None) -> None:
        self.hosts: list[Host] = list(peers.hosts) if peers else [local]
        self._peers = peers
        self._machines: dict[str | None, list[Machine]] = {}
        self._signatures: dict[KernelSource, Signature] = {}
        self._compiler: Group | None = None
        self._env: dict[str, str | None] = {}

    def store(self, spans_hosts: bool) -> str:
        """Where a new group's ranks meet. One host's use a file, so that nothing listens on the network."""
        name = f"group-{secrets.token_hex(8)}"
        return f"{self._peers.store}/{name}" if self._peers and spans_hosts else f"file:../{name}"

    def _answers(self, group: Group, message: Message, timeout_s: float, task: str) -> list[Message]:
        if fault := group.ask([message] * len(group.states), timeout_s, "timeout.init"):
            raise ConfigError(f"a worker could not {task}: {fault.reason}")
        return [replies[-1] for replies in group.replies]

    def survey(self, benchmark: Benchmark) -> list[Machine]:
        """The machines as this benchmark's workers will see them."""
        env = self._env = first_env(benchmark)
        visible = env.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
        if visible not in self._machines:
            group = Group(self.hosts, Launch(env=env), Discard())
            found = self._answers(group, Probe(), max(benchmark.timeout.init_s, _START_S), "start")
            group.close()
            machines = [machine for machine in found if isinstance(machine, Machine)]
            self._machines[visible] = share_out(machines, self._peers.nodes if self._peers else [0])
        return self._machines[visible]

    @property
    def machines(self) -> list[Machine]:
        return next(iter(self._machines.values()))

    def inspect(self, source: KernelSource) -> Signature | None:
        """None where NVRTC is absent."""
        if "nvrtc" in self.machines[0].missing:
            return None
        if source not in self._signatures:
            self._compiler = self._compiler or Group(self.hosts[:1], Launch(env=self._env), Discard())
            (compiled,) = self._answers(
                self._compiler, Compile(kernels=[source]), 5 * _START_S, f"compile {source.entry}"
            )
            assert isinstance(compiled, Compiled)
            self._signatures[source] = compiled.signatures[0]
        return self._signatures[source]

    def end_planning(self) -> None:
        if self._compiler:
            self._compiler.close()
        self._compiler = None
