"""What a case's workers are told. Each host makes these from its own copy of the config."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.config.benchmark import Benchmark
from runner.config.schema import Config
from runner.config.stored import dump_benchmark
from runner.launch.host import Startup
from runner.launch.soak import in_window
from runner.plan.case import Values
from runner.protocol import CaseName, Join, Pass, Place, Task
from runner.trees import Tree


def _dumped(benchmark: Benchmark) -> dict[str, Any]:
    dumped = dump_benchmark(benchmark, with_variants=False)
    return {name: value for name, value in dumped.items() if name not in ("axes", "points", "env")}


@dataclass(frozen=True)
class Orders:
    """For the cases of one benchmark, or of one variant."""

    config: Config
    benchmark: Benchmark
    tree: Tree | None

    @cached_property
    def _whole(self) -> dict[str, Any]:
        return _dumped(self.benchmark)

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
        """`first_host` is the launch's store. One host's ranks meet through a file, so nothing listens for them."""
        threads = self.benchmark.threads
        return Join(
            **dict(place),
            threads=threads or place.cores,
            threads_are_a_share=threads is None,
            backend=backend,
            store=f"{first_host if place.spans_processes else 'file:..'}/group-{place.group}",
            **self.benchmark.timeout.model_dump(),
        )

    def task(self, name: CaseName | None, values: Values, work: Pass) -> Task:
        benchmark = self.benchmark
        return Task(
            name=name,
            **dict(work),
            benchmark=self._whole if work.window is None else _dumped(in_window(benchmark, work.window)),
            values={axis: value for axis, value in values.items() if axis != "pair" or not benchmark.pairing},
            seed=int(str(values["seed"])) if "seed" in benchmark.point_names else self.config.seed,
            profile=self.config.profile.model_dump(),
            tree=self.tree,
        )
