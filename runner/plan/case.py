"""One thing to measure, on the devices where it will be measured."""

from dataclasses import dataclass
from typing import NamedTuple

from runner.config.schema import Benchmark
from runner.units import Scalar

Values = dict[str, Scalar | None]


class Seat(NamedTuple):
    """Where one rank runs."""

    machine: int  # which launched process starts it
    host: str
    device: str


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    bench: str
    benchmark: Benchmark  # the variant's, where there are variants
    axes: Values  # as results show them
    labels: dict[str, str]
    values: Values  # every axis, those at their default too, with device_type and sm_count
    x: str | None
    baseline: str | None
    seats: tuple[Seat, ...]
    backend: str | None  # None: no process group
    env: dict[str, str | None]
    skip: str | None = None

    @property
    def host(self) -> str:
        return self.seats[0].host

    @property
    def device(self) -> str:
        return self.seats[0].device

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def series(self) -> tuple[object, ...]:
        return (self.bench, self.host, self.device, *(item for item in self.labels.items() if item[0] != self.x))
