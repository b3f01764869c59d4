"""Which devices a benchmark's cases land on.

Pairs of hosts or ranks, in rounds within which no two pairs share one.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from runner.config.benchmark import Benchmark, Pairing
from runner.errors import BadValue
from runner.plan.kind import kind_of
from runner.protocol import GpuInfo, Machine
from runner.results.suspects import pair_label

NO_GPU = "needs an NVIDIA GPU, and there is none"


class Slot(NamedTuple):
    """Where one rank runs."""

    machine: int  # which launched process starts it
    host: str
    device: str
    own_device: str | None = None  # what its process calls that device, where it sees only some of its host's


def host_numbers(slots: Sequence[Slot]) -> tuple[int, ...]:
    numbers: dict[str, int] = {}
    return tuple(numbers.setdefault(slot.host, len(numbers)) for slot in slots)


def place_names(slots: Sequence[Slot], device_name: str | None) -> dict[str, Any]:
    return {"device_name": device_name or "", "hosts": len({slot.host for slot in slots})}


@dataclass(frozen=True)
class Pool:
    """The devices that one benchmark may use, in the order in which ranks take them."""

    machines: Sequence[Machine]
    device_type: str
    gpus: dict[Slot, GpuInfo]
    each: bool  # a one-device case runs on every device
    skip: str | None = None

    @property
    def size(self) -> int:
        """What `world_size=all` means. Each launched process counts as one CPU device, and a collective needs two."""
        return len(self.gpus) or max(2, len(self.machines))

    def sm_count(self, slot: Slot) -> int:
        return self.gpus[slot].sm_count if slot in self.gpus else self.machines[slot.machine].cores

    def name_of(self, slot: Slot) -> str:
        return self.gpus[slot].name if slot in self.gpus else self.machines[slot.machine].cpu

    def memories(self, slots: Sequence[Slot]) -> Iterator[tuple[Slot, int, int]]:
        """Each slot, with the bytes of its memory and the number of ranks that share them."""
        sharing = Counter(slot.host for slot in slots)
        for slot in dict.fromkeys(slots):
            gpu = self.gpus.get(slot)
            yield slot, (gpu or self.machines[slot.machine]).memory_bytes, 1 if gpu else sharing[slot.host]

    def seatings(self, ranks: int) -> list[tuple[tuple[Slot, ...], str | None]]:
        """Each way in which a case of this many ranks is run, with the reason if it cannot be."""
        if self.device_type == "cuda":
            slots = list(self.gpus)
            if self.skip or ranks > len(slots):
                first = slots[0] if slots else Slot(0, self.machines[0].host, "cuda")
                return [((first,), self.skip or f"needs {ranks} GPUs, and has {len(slots)}")]
            if ranks == 1 and self.each:
                return [((slot,), None) for slot in slots]
            return [(tuple(slots[:ranks]), None)]
        slots = [Slot(index, machine.host, "cpu") for index, machine in enumerate(self.machines)]
        if ranks == 1 and self.each:
            return [((slot,), self.skip) for slot in {slot.host: slot for slot in slots}.values()]
        spread = min(ranks, len(slots))
        return [(tuple(slots[rank * spread // ranks] for rank in range(ranks)), self.skip)]


def pool_for(benchmark: Benchmark, machines: Sequence[Machine], environ: Mapping[str, str]) -> Pool:
    wanted, needs = benchmark.device, kind_of(benchmark).needs(benchmark, {**environ, **benchmark.env})
    gpus = {
        Slot(index, machine.host, f"cuda:{gpu.index}", None if gpu.own_index is None else f"cuda:{gpu.own_index}"): gpu
        for index, machine in enumerate(machines)
        for gpu in machine.gpus
    }
    problem = next((machine.gpu_problem for machine in machines if machine.gpu_problem), None)
    lacking = (machine.missing.get(package) for package in needs.packages for machine in machines)
    missing = next(filter(None, lacking), None)
    each = wanted == "all" or isinstance(wanted, tuple)
    if wanted == "cpu" or (wanted in ("auto", "all") and needs.prefers_cpu):
        if needs.gpu:
            return Pool(machines, "cuda", {}, each, "needs a GPU, but the device is cpu")
        return Pool(machines, "cpu", {}, each, missing)
    if problem:
        return Pool(machines, "cuda", {}, each, problem)
    if isinstance(wanted, tuple):
        hosts = list(dict.fromkeys(machine.host for machine in machines))
        slots = {(slot.host, slot.device): slot for slot in gpus}
        for host, name in ((host, name) for host in hosts for name in wanted if (host, name) not in slots):
            present = ", ".join(device for owner, device in slots if owner == host) or "no GPU"
            raise BadValue(f"there is no {name}: {host} has {present}", ("device",))
        gpus = {slots[host, name]: gpus[slots[host, name]] for host in hosts for name in wanted}
    if not gpus and (wanted == "cuda" or needs.gpu):
        return Pool(machines, "cuda", {}, each, NO_GPU)
    if needs.why_no_gpu:
        return Pool(machines, "cuda", gpus, each, needs.why_no_gpu)
    return Pool(machines, "cuda" if gpus else "cpu", gpus, each, missing)


class UnitPair(NamedTuple):
    names: tuple[str, str]
    wave: int  # the pairs of one wave are measured at the same time
    units: Mapping[str, tuple[Slot, ...]]  # all that could be paired
    is_retest: bool = False

    @property
    def label(self) -> str:
        return pair_label(self.names)

    @property
    def slots(self) -> tuple[Slot, ...]:
        """Equally many of each, so that every rank has a counterpart."""
        first, second = (self.units[name] for name in self.names)
        return (*first[: len(second)], *second[: len(first)])


def round_robin(count: int) -> Iterator[list[tuple[int, int]]]:
    """One stays in its place while the others move round it. With an odd count, that place is a rest."""
    moving = count - 1 + count % 2
    for turn in range(moving if count > 1 else 0):
        pairs = [
            (turn, moving),
            *(((turn + step) % moving, (turn - step) % moving) for step in range(1, moving // 2 + 1)),
        ]
        yield sorted((min(pair), max(pair)) for pair in pairs if max(pair) < count)


def pairs_of(slots: Sequence[Slot], pairing: Pairing) -> list[UnitPair]:
    units: dict[str, tuple[Slot, ...]] = {}
    for rank, slot in enumerate(slots):
        name = slot.host if pairing.units == "hosts" else str(rank)
        units[name] = (*units.get(name, ()), slot)
    names, waves = list(units), islice(round_robin(len(units)), pairing.rounds)
    return [UnitPair((names[a], names[b]), wave, units) for wave, pairs in enumerate(waves) for a, b in pairs]
