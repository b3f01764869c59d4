"""A case: one thing to measure, on the devices where it will be measured."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from runner.config.benchmark import Benchmark
from runner.plan.placement import Slot, UnitPair, place_names
from runner.plan.shapes import derive_names
from runner.protocol import DiscoveredCase
from runner.results.records import CompiledKernel, case_name
from runner.results.warnings import CaseWarning
from runner.units import AxisValue

Values = dict[str, AxisValue | None]


class OwnFault(NamedTuple):
    """What is wrong with a candidate's code, and would refuse the job if it were any other variant's."""

    cause: str  # the result's `error_type`
    reason: str


@dataclass(slots=True)  # a frozen one is slower to make, and a plan may have a million
class Case:
    """A benchmark with one value on each axis, on particular devices."""

    name: str
    bench: str
    benchmark: Benchmark  # the variant's, where there are variants
    axes: Values  # as results show them
    labels: dict[str, str]
    values: Values  # every axis, those at their default too, with device_type and sm_count
    x: str | None  # the axis that its curve runs along
    baseline: str | None  # the first variant, where there are several
    slots: tuple[Slot, ...]  # one for each rank
    backend: str | None  # None: no process group
    env: dict[str, str | None]
    skip: str | None = None  # why it cannot run here
    fault: OwnFault | None = None  # why it fails without being run
    kernels: tuple[CompiledKernel, ...] = ()  # those that were compiled for it beforehand
    notes: tuple[CaseWarning, ...] = ()  # what is allowed, but is probably a mistake
    device_name: str | None = None
    baseline_case: str | None = None  # the name of the first variant's case that its speed-up is over
    pair: UnitPair | None = None
    discovered: DiscoveredCase | None = None  # what it is in the user's code
    own_axes: frozenset[str] = frozenset()  # whose values that code chose, and not the config

    @property
    def host(self) -> str:
        return self.slots[0].host

    @property
    def device(self) -> str:
        return self.slots[0].device

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def series(self) -> tuple[object, ...]:
        """The key that the cases of one curve share. They differ only along `x`."""
        return (self.bench, self.host, self.device, *(item for item in self.labels.items() if item[0] != self.x))

    def names(self) -> dict[str, Any]:
        """Return the names that `require` sees beside the metrics."""
        return place_names(self.slots, self.device_name) | derive_names(self.benchmark, self.values)

    def between(self, pair: UnitPair) -> "Case":
        """Return the same case for another pair of hosts or ranks."""
        pair_values: Values = {"pair": pair.label, "world_size": len(pair.slots)}
        labels = self.labels | {name: str(value) for name, value in pair_values.items()}
        return replace(
            self,
            name=case_name(self.bench, labels),
            axes=self.axes | pair_values,
            values=self.values | pair_values,
            labels=labels,
            slots=pair.slots,
            pair=pair,
        )
