"""What workers run in. Servers, probes and builds are shared only by those that have the same."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from runner.config.benchmark import Benchmark

# These are read when they are used, so a forked worker can have its own. Any other may be read by an import.
_READ_LATE = ("NCCL_", "TORCH_NCCL_", "GLOO_", "TRITON_", "UCX_", "FI_")


@dataclass(frozen=True)
class Runtime:
    variables: tuple[tuple[str, str | None], ...] = ()  # in which it differs from this process; None is unset
    python: str | None = None  # None is our own

    @classmethod
    def with_env(cls, env: Mapping[str, str | None], python: str | None = None) -> "Runtime":
        early = {name: value for name, value in env.items() if not name.startswith(_READ_LATE)}
        return cls(
            tuple(sorted((name, value) for name, value in early.items() if os.environ.get(name) != value)), python
        )

    @classmethod
    def of(cls, benchmark: Benchmark) -> "Runtime":
        """Of a variable that is an axis, the first value stands for all."""
        env = {name: value[0] if isinstance(value, tuple) else value for name, value in benchmark.env.items()}
        return cls.with_env(env, benchmark.runtime.python)

    @property
    def env(self) -> dict[str, str | None]:
        return dict(self.variables)
