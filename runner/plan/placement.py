"""Placement: the device that each rank of a case runs on, and the pairs of hosts or ranks for `pairs`."""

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
    """The host and device where one rank runs."""

    machine: int  # which launched process starts it
    host: str
    device: str
    own_device: str | None = None  # what its process calls that device, where it sees only some of its host's


def host_numbers(slots: Sequence[Slot]) -> tuple[int, ...]:
    """Number the hosts in order of appearance, and return the number of each rank's."""
    numbers: dict[str, int] = {}
    return tuple(numbers.setdefault(slot.host, len(numbers)) for slot in slots)


def place_names(slots: Sequence[Slot], device_name: str | None) -> dict[str, Any]:
    """Return the names by which `where` and `require` see the placement."""
    return {"device_name": device_name or "", "hosts": len({slot.host for slot in slots})}


@dataclass(frozen=True)
class Pool:
    """The devices that one benchmark may use, in the order in which ranks take them."""

    machines: Sequence[Machine]
    device_type: str
    gpus: dict[Slot, GpuInfo]
    on_every_device: bool  # a one-device case is repeated on all of them
    skip: str | None = None  # why none of its cases can run
    lacks_gpu: bool = False  # that reason is that the machine has no GPU at all

    @property
    def size(self) -> int:
        """The number that `world_size=all` means.

        Each launched process counts as one CPU device, and a collective needs two.
        """
        return len(self.gpus) or max(2, len(self.machines))

    def sm_count(self, slot: Slot) -> int:
        """Return a GPU's number of SMs, or a CPU's number of cores."""
        return self.gpus[slot].sm_count if slot in self.gpus else self.machines[slot.machine].cores

    def name_of(self, slot: Slot) -> str:
        return self.gpus[slot].name if slot in self.gpus else self.machines[slot.machine].cpu

    def memories(self, slots: Sequence[Slot]) -> Iterator[tuple[Slot, int, int]]:
        """Yield each slot, with the bytes of its memory and the number of ranks that share them."""
        sharing = Counter(slot.host for slot in slots)
        for slot in dict.fromkeys(slots):
            if gpu := self.gpus.get(slot):
                yield slot, gpu.memory_bytes, 1
            else:
                yield slot, self.machines[slot.machine].memory_bytes, sharing[slot.host]

    def placements(self, ranks: int) -> list[tuple[tuple[Slot, ...], str | None]]:
        """List the slots of each run of a case with this many ranks, with the reason if it must be skipped."""
        if self.device_type == "cuda":
            slots = list(self.gpus)
            if self.skip or ranks > len(slots):
                first = slots[0] if slots else Slot(0, self.machines[0].host, "cuda")
                return [((first,), self.skip or f"needs {ranks} GPUs, and has {len(slots)}")]
            if ranks == 1 and self.on_every_device:
                return [((slot,), None) for slot in slots]
            return [(tuple(slots[:ranks]), None)]
        slots = [Slot(index, machine.host, "cpu") for index, machine in enumerate(self.machines)]
        if ranks == 1 and self.on_every_device:
            one_per_host = {slot.host: slot for slot in slots}
            return [((slot,), self.skip) for slot in one_per_host.values()]
        spread = min(ranks, len(slots))
        return [(tuple(slots[rank * spread // ranks] for rank in range(ranks)), self.skip)]


def _all_gpus(machines: Sequence[Machine]) -> dict[Slot, GpuInfo]:
    gpus = {}
    for index, machine in enumerate(machines):
        for gpu in machine.gpus:
            own_device = None if gpu.own_index is None else f"cuda:{gpu.own_index}"
            gpus[Slot(index, machine.host, f"cuda:{gpu.index}", own_device)] = gpu
    return gpus


def _named_gpus(machines: Sequence[Machine], devices: Sequence[str]) -> dict[Slot, GpuInfo]:
    """Pick these devices on every host. Raise BadValue if a host lacks one."""
    gpus = _all_gpus(machines)
    slots = {(slot.host, slot.device): slot for slot in gpus}
    chosen = {}
    for host in dict.fromkeys(machine.host for machine in machines):
        for name in devices:
            if (slot := slots.get((host, name))) is None:
                present = ", ".join(device for owner, device in slots if owner == host) or "no GPU"
                raise BadValue(f"there is no {name}: {host} has {present}", ("device",))
            chosen[slot] = gpus[slot]
    return chosen


def _missing_package(machines: Sequence[Machine], packages: Sequence[str]) -> str | None:
    """Give the reason to skip, if any machine lacks one of these packages."""
    for package in packages:
        for machine in machines:
            if reason := machine.missing.get(package):
                return reason
    return None


def pool_for(benchmark: Benchmark, machines: Sequence[Machine], environ: Mapping[str, str]) -> Pool:
    """Choose the devices that a benchmark may use, from its `device` and from what its kind needs."""
    wanted = benchmark.device
    needs = kind_of(benchmark).needs(benchmark, {**environ, **benchmark.env})
    missing = _missing_package(machines, needs.packages)
    on_every_device = wanted == "all" or isinstance(wanted, tuple)
    if wanted == "cpu" or (wanted in ("auto", "all") and needs.prefers_cpu):
        if needs.gpu:
            return Pool(machines, "cuda", {}, on_every_device, "needs a GPU, but the device is cpu")
        return Pool(machines, "cpu", {}, on_every_device, missing)
    for machine in machines:
        if machine.gpu_problem:
            return Pool(machines, "cuda", {}, on_every_device, machine.gpu_problem)
    gpus = _named_gpus(machines, wanted) if isinstance(wanted, tuple) else _all_gpus(machines)
    if not gpus and (wanted == "cuda" or needs.gpu):
        return Pool(machines, "cuda", {}, on_every_device, NO_GPU, lacks_gpu=True)
    if needs.why_no_gpu:
        return Pool(machines, "cuda", gpus, on_every_device, needs.why_no_gpu)
    return Pool(machines, "cuda" if gpus else "cpu", gpus, on_every_device, missing)


class UnitPair(NamedTuple):
    """Two hosts, or two ranks, that are measured against each other."""

    names: tuple[str, str]
    wave: int  # the pairs of one wave are measured at the same time
    units: Mapping[str, tuple[Slot, ...]]  # all that could be paired
    is_retest: bool = False

    @property
    def label(self) -> str:
        return pair_label(self.names)

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The slots of both units: equally many of each, so that every rank has a counterpart."""
        first, second = (self.units[name] for name in self.names)
        return (*first[: len(second)], *second[: len(first)])


def round_robin(count: int) -> Iterator[list[tuple[int, int]]]:
    """Yield rounds of pairs, in which no two pairs share a member, until all have met.

    One member stays in its place while the others move round it. With an odd count, that place is a rest.
    """
    moving = count - 1 + count % 2
    for turn in range(moving if count > 1 else 0):
        pairs = [(turn, moving)]
        for step in range(1, moving // 2 + 1):
            pairs.append(((turn + step) % moving, (turn - step) % moving))
        yield sorted((min(pair), max(pair)) for pair in pairs if max(pair) < count)


def pairs_of(slots: Sequence[Slot], pairing: Pairing) -> list[UnitPair]:
    """Pair up the hosts or the ranks of a case, wave by wave."""
    units: dict[str, tuple[Slot, ...]] = {}
    for rank, slot in enumerate(slots):
        name = slot.host if pairing.units == "hosts" else str(rank)
        units[name] = (*units.get(name, ()), slot)
    names = list(units)
    waves = islice(round_robin(len(units)), pairing.rounds)
    return [UnitPair((names[a], names[b]), wave, units) for wave, pairs in enumerate(waves) for a, b in pairs]
