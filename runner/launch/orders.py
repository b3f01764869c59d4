"""What a case's workers are told: how to start, which group to join and what to measure.

Each host makes these orders from its own copy of the config, so that no code or secret has to be sent between hosts.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.config.benchmark import Benchmark
from runner.config.schema import Config
from runner.config.stored import dump_benchmark
from runner.config.validate import count_cases
from runner.launch.host import Startup
from runner.launch.soak import in_window
from runner.plan.case import Values
from runner.protocol import CaseName, Discover, Join, Pass, Place, Task
from runner.trees import Tree


def _dumped(benchmark: Benchmark) -> dict[str, Any]:
    """Dump a benchmark without its grid and its variables, of which a worker gets only its own case's."""
    dumped = dump_benchmark(benchmark, with_variants=False)
    return {name: value for name, value in dumped.items() if name not in ("axes", "points", "env")}


@dataclass(frozen=True)
class Orders:
    """Makes the orders for the cases of one benchmark, or of one variant."""

    config: Config
    benchmark: Benchmark
    tree: Tree | None

    @cached_property
    def _dumped_benchmark(self) -> dict[str, Any]:
        dumped = _dumped(self.benchmark)
        if self.is_only_case:
            dumped["measure"]["isolate"] = True
        return dumped

    @cached_property
    def is_only_case(self) -> bool:
        """Whether this is a candidate's one case, so that its worker need keep and watch nothing for another."""
        return self.benchmark.candidate and count_cases(self.benchmark) == 1

    def startup(self, name: CaseName | None, values: Values, env: dict[str, str | None], spans_hosts: bool) -> Startup:
        profile = self.config.profile
        return Startup(
            name=name,
            env=env,
            python=self.benchmark.runtime.python,
            profile=profile.model_dump() if profile.active else None,
            on_gpu=values["device_type"] != "cpu",
            spans_hosts=spans_hosts,
        )

    def join(self, place: Place, backend: str | None, first_host: str | None) -> Join:
        """Make the message that turns a worker into a rank.

        `first_host` is the launch's store. One host's ranks meet through a file, so nothing listens for them.
        """
        threads = self.benchmark.threads
        store = first_host if place.spans_processes else "file:.."
        return Join(
            **dict(place),
            threads=threads or place.cores,
            threads_are_a_share=threads is None,
            backend=backend,
            store=f"{store}/group-{place.group}",
            **self.benchmark.timeout.model_dump(),
        )

    def discover(self) -> Discover:
        """Make the message that has a worker list the benchmark's cases."""
        return Discover(benchmark=self._dumped_benchmark, seed=self.config.seed, tree=self.tree)

    def task(self, name: CaseName | None, values: Values, work: Pass) -> Task:
        """Make the message that has a rank run one pass of a case."""
        benchmark = self.benchmark
        return Task(
            name=name,
            **dict(work),
            benchmark=self._dumped_benchmark if work.window is None else _dumped(in_window(benchmark, work.window)),
            values={axis: value for axis, value in values.items() if axis != "pair" or not benchmark.pairing},
            seed=int(str(values["seed"])) if "seed" in benchmark.point_names else self.config.seed,
            profile=self.config.profile.model_dump(),
            tree=self.tree,
        )
