"""The root config: the keys of a whole run."""

from typing import Annotated, Any

from pydantic import Field

from runner.config.benchmark import Benchmark, OfItsKind
from runner.config.fields import (
    Count,
    Flag,
    Listed,
    PositiveCount,
    Text,
    choice,
)
from runner.config.settings import Model, Settings
from runner.config.tensors import TensorBenchmark

# Outside kinds import the two benchmark classes from here.
__all__ = ["Benchmark", "Config", "Mlflow", "Profile", "TensorBenchmark"]


class Profile(Model):
    mode: Annotated[str, choice("none", "external", "nsys", "ncu")] = Field(
        default="none",
        description="`nsys` or `ncu` runs each worker under that profiler. `external` is for a profiler that you "
        "start yourself, and `none` measures as usual.",
    )
    warmup: Count = Field(default=1, description="How many calls come before the profiled range.")
    calls: PositiveCount = Field(default=1, description="How many calls are in the profiled range.")
    args: Annotated[list[Text], Listed] = Field(default=[], description="Further flags for nsys or ncu.")

    @property
    def active(self) -> bool:
        return self.mode != "none"


class Mlflow(Model):
    enabled: Flag = Field(
        default=True, description="Whether results are copied to MLflow. The run's folder is written either way."
    )
    uri: Text | None = Field(
        default=None,
        description="The tracking server or database. By default it is MLFLOW_TRACKING_URI, or else `mlflow.db` in "
        "`output_dir`.",
    )
    experiment: Text | None = Field(
        default=None,
        description="The experiment's name. By default MLflow's environment variables choose it, or else it is "
        "`kernrig`.",
    )


class Config(Settings):
    bench: dict[str, Annotated[Benchmark, *OfItsKind]] = Field(default={}, description="Maps a name to a benchmark.")
    axes: dict[str, Any] = Field(
        default={}, description="Maps an axis's name to values, which replace that axis in every benchmark that has it."
    )
    parallel: Flag = Field(
        default=False,
        description="Whether one-device cases on different devices are measured at the same time. Use it with "
        "`device: all` or a list of GPUs.",
    )
    rounds: PositiveCount = Field(
        default=1, description="How many times each case is measured, each time in fresh processes."
    )
    seed: Count = Field(
        default=0, description="The seed of the random inputs, and of the order in which `ab` measures its sides."
    )
    profile: Profile = Field(
        default_factory=Profile,
        description="Profile mode, which makes an exact number of calls for Nsight. `profile: nsys` is short for "
        "`mode: nsys`.",
    )
    fail_fast: Flag = Field(default=False, description="Whether to stop at the first case that fails.")
    fail_on: Annotated[list[Annotated[str, choice("skipped", "inconclusive", "suspect")]], Listed] = Field(
        default=[],
        description="What else gives exit code 1: a `skipped` case, an `inconclusive` comparison, or a `suspect` "
        "host or device.",
    )
    objective: Text | None = Field(
        default=None, description="The metric that each job returns to an optimising sweeper, such as Optuna."
    )
    output_dir: Text = Field(default="outputs", description="The folder that runs are stored in.")
    tags: dict[str, Text] = Field(
        default={}, description="Maps a name to text that labels the run. `tag:NAME=VALUE` finds the run again."
    )
    mlflow: Mlflow = Field(default_factory=Mlflow, description="Where the results are copied to.")
