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


class Seat(NamedTuple):
    """Where one rank runs."""

    machine: int  # which launched process starts it
    host: str
    device: str
    own_device: str | None = None  # what its process calls that device, where it sees only some of its host's


def host_numbers(seats: Sequence[Seat]) -> tuple[int, ...]:
    numbers: dict[str, int] = {}
    return tuple(numbers.setdefault(seat.host, len(numbers)) for seat in seats)


def place_names(seats: Sequence[Seat], device_name: str | None) -> dict[str, Any]:
    return {"device_name": device_name or "", "hosts": len({seat.host for seat in seats})}


@dataclass(frozen=True)
class Pool:
    """The devices that one benchmark may use, in the order in which ranks take them."""

    machines: Sequence[Machine]
    device_type: str
    gpus: dict[Seat, GpuInfo]
    each: bool  # a one-device case runs on every device
    skip: str | None = None

    @property
    def size(self) -> int:
        """What `world_size=all` means. Each launched process counts as one CPU device, and a collective needs two."""
        return len(self.gpus) or max(2, len(self.machines))

    def sm_count(self, seat: Seat) -> int:
        return self.gpus[seat].sm_count if seat in self.gpus else self.machines[seat.machine].cores

    def name_of(self, seat: Seat) -> str:
        return self.gpus[seat].name if seat in self.gpus else self.machines[seat.machine].cpu

    def memories(self, seats: Sequence[Seat]) -> Iterator[tuple[Seat, int, int]]:
        """Each seat, with the bytes of its memory and the number of ranks that share them."""
        sharing = Counter(seat.host for seat in seats)
        for seat in dict.fromkeys(seats):
            gpu = self.gpus.get(seat)
            yield seat, (gpu or self.machines[seat.machine]).memory_bytes, 1 if gpu else sharing[seat.host]

    def seatings(self, ranks: int) -> list[tuple[tuple[Seat, ...], str | None]]:
        """Each way in which a case of this many ranks is run, with the reason if it cannot be."""
        if self.device_type == "cuda":
            seats = list(self.gpus)
            if self.skip or ranks > len(seats):
                first = seats[0] if seats else Seat(0, self.machines[0].host, "cuda")
                return [((first,), self.skip or f"needs {ranks} GPUs, and has {len(seats)}")]
            if ranks == 1 and self.each:
                return [((seat,), None) for seat in seats]
            return [(tuple(seats[:ranks]), None)]
        seats = [Seat(index, machine.host, "cpu") for index, machine in enumerate(self.machines)]
        if ranks == 1 and self.each:
            return [((seat,), self.skip) for seat in {seat.host: seat for seat in seats}.values()]
        spread = min(ranks, len(seats))
        return [(tuple(seats[rank * spread // ranks] for rank in range(ranks)), self.skip)]


def pool_for(benchmark: Benchmark, machines: Sequence[Machine], environ: Mapping[str, str]) -> Pool:
    wanted, needs = benchmark.device, kind_of(benchmark).needs(benchmark, {**environ, **benchmark.env})
    gpus = {
        Seat(index, machine.host, f"cuda:{gpu.index}", None if gpu.own_index is None else f"cuda:{gpu.own_index}"): gpu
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
        seats = {(seat.host, seat.device): seat for seat in gpus}
        for host, name in ((host, name) for host in hosts for name in wanted if (host, name) not in seats):
            present = ", ".join(device for owner, device in seats if owner == host) or "no GPU"
            raise BadValue(f"there is no {name}: {host} has {present}", ("device",))
        gpus = {seats[host, name]: gpus[seats[host, name]] for host in hosts for name in wanted}
    if not gpus and (wanted == "cuda" or needs.gpu):
        return Pool(machines, "cuda", {}, each, NO_GPU)
    if needs.why_no_gpu:
        return Pool(machines, "cuda", gpus, each, needs.why_no_gpu)
    return Pool(machines, "cuda" if gpus else "cpu", gpus, each, missing)


class UnitPair(NamedTuple):
    names: tuple[str, str]
    wave: int  # the pairs of one wave are measured at the same time
    units: Mapping[str, tuple[Seat, ...]]  # all that could be paired
    is_retest: bool = False

    @property
    def label(self) -> str:
        return pair_label(self.names)

    @property
    def seats(self) -> tuple[Seat, ...]:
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


def pairs_of(seats: Sequence[Seat], pairing: Pairing) -> list[UnitPair]:
    units: dict[str, tuple[Seat, ...]] = {}
    for rank, seat in enumerate(seats):
        name = seat.host if pairing.units == "hosts" else str(rank)
        units[name] = (*units.get(name, ()), seat)
    names, waves = list(units), islice(round_robin(len(units)), pairing.rounds)
    return [UnitPair((names[a], names[b]), wave, units) for wave, pairs in enumerate(waves) for a, b in pairs]
