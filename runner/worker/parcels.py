"""Giving a worker what the caller of `runner.bench` had set."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from runner.carry import objects_internals, patches, switches_internals
from runner.carry.snapshot import Place
from runner.config.benchmark import Benchmark
from runner.pickling import Parcel, unpack
from runner.results.warnings import CaseWarning, warning


def _left_to_keys(benchmark: Benchmark) -> set[str]:
    """Name the switches that the benchmark's own keys decide."""
    names: set[str] = set()
    if benchmark.threads:
        names.add(switches_internals.THREADS)
    if getattr(benchmark, "autograd", None) is not None:
        names.update(switches_internals.GRADIENT_MODES)
    return names


class Parcels:
    """Opens the parcels of one case after another.

    Each place and switch is set once in a case. So a reference's parcel undoes nothing that the code has set since.
    A worker serves one variant of one benchmark, so the next case sets the same ones again.
    """

    def __init__(self) -> None:
        self._exits = contextlib.ExitStack()
        self._done: set[Place | str] = set()
        self._has_switches = False
        self._compared: set[str] = set()  # installed modules, each before any case could change it
        self.warnings: list[CaseWarning] = []

    def begin_case(self, benchmark: Benchmark, exits: contextlib.ExitStack) -> None:
        objects_internals.forget_ops()
        self._exits, self._done, self._has_switches = exits, set(_left_to_keys(benchmark)), False

    def _take_settings(self, parcel: Parcel) -> None:
        """Take over the public settings of installed packages, and warn of those that may not be the caller's doing.

        A private variable may say that something has been set up, and `env` may be why one differs.
        """
        settings = {name: values for name, values in parcel.settings.items() if name not in self._compared}
        self._compared |= settings.keys() & sys.modules.keys()
        for place, callers, ours in patches.differing_settings(settings):
            if parcel.changed_by_env() or any(key.startswith("_") for _, key in place.steps):
                self.warnings.append(warning("not_carried", name=place, callers=repr(callers), ours=repr(ours)))
            else:
                place.set(callers)

    def open(self, path: Path) -> Any:
        """Load a parcel's value, and make its changes."""
        before = switches_internals.read_switches()
        parcel = unpack(path)
        self._take_settings(parcel)
        patches.borrow_alike(parcel.borrowed)
        for changes, apply in ((parcel.changes, Place.set), (parcel.patches, patches.patch)):
            for place in [place for place in changes if place not in self._done]:
                apply(place, changes[place])
                self._done.add(place)
        if self._has_switches:  # they have what this parcel's imports did in the caller, or what was set after that
            switches_internals.write_switches(before)
        else:
            if "OMP_NUM_THREADS" in parcel.changed_by_env():
                self._done.add(switches_internals.THREADS)
            switches = {name: value for name, value in parcel.switches.items() if name not in self._done}
            self._exits.enter_context(switches_internals.switched(switches))
            self._has_switches = True
        return parcel.value
