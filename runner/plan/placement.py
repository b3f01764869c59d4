"""Which devices a benchmark's cases land on."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.config.schema import Benchmark
from runner.errors import BadValue
from runner.plan.case import Seat
from runner.protocol import Gpu, Machine

NO_GPU = "needs an NVIDIA GPU, and there is none"


@dataclass(frozen=True)
class Pool:
    """The devices that one benchmark may use, in the order in which ranks take them."""

    machines: Sequence[Machine]
    device_type: str
    gpus: dict[Seat, Gpu]
    each: bool  # a one-device case runs on every device
    skip: str | None = None

    @property
    def size(self) -> int:
        """What `world_size=all` means. Each launched process counts as one CPU device, and a collective needs two."""
        return len(self.gpus) or max(2, len(self.machines))

    def sm_count(self, seat: Seat) -> int:
        return self.gpus[seat].sm_count if seat in self.gpus else self.machines[seat.machine].cores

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


def _needs(benchmark: Benchmark, interpreted: bool) -> list[str]:
    if benchmark.kind == "cuda":
        return ["gpu", "cupy"]
    if benchmark.kind == "triton":
        return ["triton"] if interpreted else ["gpu", "triton"]
    return ["gpu", "cupy"] if benchmark.arrays == "cupy" else []


def pool_for(benchmark: Benchmark, machines: Sequence[Machine], interpreted: bool = False) -> Pool:
    """`interpreted` tells that Triton's interpreter is on, which runs its kernels on the CPU."""
    wanted, needs = benchmark.device, _needs(benchmark, interpreted)
    gpus = {
        Seat(index, machine.host, f"cuda:{gpu.index}"): gpu
        for index, machine in enumerate(machines)
        for gpu in machine.gpus
    }
    problem = next((machine.gpu_problem for machine in machines if machine.gpu_problem), None)
    missing = next((machine.missing[need] for need in needs for machine in machines if need in machine.missing), None)
    each = wanted == "all" or isinstance(wanted, tuple)
    if wanted == "cpu" or (
        wanted in ("auto", "all")
        and (benchmark.arrays == "numpy" or ("gpu" not in needs and benchmark.kind == "triton"))
    ):
        if "gpu" in needs:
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
    if not gpus and (wanted == "cuda" or "gpu" in needs):
        return Pool(machines, "cuda", {}, each, NO_GPU)
    if benchmark.arrays == "numpy":
        return Pool(machines, "cuda", gpus, each, "NumPy arrays live on the CPU, but the device is a GPU")
    return Pool(machines, "cuda" if gpus else "cpu", gpus, each, missing)
