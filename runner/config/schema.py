"""The root config, which has the keys of a whole run, and the JSON Schema of config files for editors."""

from typing import Annotated, Any

from pydantic import Field

from runner.config.benchmark import Benchmark, OfItsKind, spec_of
from runner.config.fields import Count, Flag, Listed, PositiveCount, Text, choice
from runner.config.kinds import installed_kinds
from runner.config.sanitizer_flags import SanitizerFlags, read_sanitizer_flags
from runner.config.settings import Model, Settings

# Hydra takes these out of a file before it is validated.
_HYDRAS_KEYS = {
    "defaults": {
        "type": "array",
        "description": "The built-ins and other files that this file builds on, such as `- bench: [copy, matmul]`.",
    },
    "hydra": {
        "type": "object",
        "description": "Hydra's own settings, such as the launcher, the sweeper and callbacks.",
    },
}


class Profile(Model):
    mode: Annotated[str, choice("none", "external", "nsys", "ncu", "sanitizer")] = Field(
        default="none",
        description="`nsys`, `ncu` or `sanitizer` runs each worker under that tool. `external` is for a profiler that "
        "you start yourself.",
    )
    warmup: Count = Field(default=1, description="How many calls come before the profiled range.")
    calls: PositiveCount = Field(default=1, description="How many calls are in the profiled range.")
    args: Annotated[list[Text], Listed] = Field(
        default=[], description="Further flags for the tool, such as `--tool=racecheck`."
    )

    @property
    def active(self) -> bool:
        return self.mode != "none"

    @property
    def sanitizer(self) -> SanitizerFlags | None:
        """What compute-sanitizer is asked for, if workers run under it."""
        return read_sanitizer_flags(self.args) if self.mode == "sanitizer" else None


class Mlflow(Model):
    enabled: Flag = Field(
        default=True, description="Whether results are copied to MLflow. The run's folder is written either way."
    )
    uri: Text | None = Field(
        default=None,
        description="The tracking server or database that runs are copied to and read from. By default it is "
        "MLFLOW_TRACKING_URI, or else `mlflow.db` in `output_dir`.",
    )
    experiment: Text | None = Field(
        default=None,
        description="The experiment's name. By default MLflow's environment variables choose it, or else it is "
        "`kernrig`.",
    )


class Config(Settings):
    bench: dict[str, Annotated[Benchmark, *OfItsKind]] = Field(default={}, description="Maps a name to a benchmark.")
    axes: dict[str, Any] = Field(
        default={}, description="Maps an axis to values, which replace it in every benchmark that has it."
    )
    parallel: Flag = Field(
        default=False,
        description="Whether one-device cases on different GPUs are measured at the same time. Use it with several "
        "under `device`.",
    )
    rounds: PositiveCount = Field(
        default=1, description="How many times each case is measured, each time in fresh processes."
    )
    seed: Count = Field(default=0, description="The seed of the random inputs, and of the order of `ab`'s sides.")
    profile: Profile = Field(
        default_factory=Profile,
        description="An exact number of calls, for Nsight. `profile: nsys` is short for `mode: nsys`.",
    )
    fail_fast: Flag = Field(default=False, description="Whether to stop at the first case that fails.")
    fail_on: Annotated[list[Annotated[str, choice("skipped", "inconclusive", "memory", "suspect")]], Listed] = Field(
        default=[],
        description="What else gives exit code 1: a `skipped` case, an `inconclusive` comparison, more peak "
        "`memory` in a comparison, or a `suspect` host or device.",
    )
    objective: Text | None = Field(
        default=None, description="The metric that each job returns to an optimising sweeper, such as Optuna."
    )
    output_dir: Text = Field(default="outputs", description="The folder that runs are stored in.")
    shared: Annotated[list[Text], Listed] = Field(
        default=[],
        description="Files and folders that depend on no revision, such as a data set. Both sides of `ab` may use the "
        "one copy.",
    )
    tags: dict[str, Text] = Field(
        default={}, description="Maps a name to text that labels the run. `tag:NAME=VALUE` finds the run again."
    )
    mlflow: Mlflow = Field(default_factory=Mlflow, description="Where the results are copied to.")


def _merged(by_kind: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The schema of a key that several kinds have.

    Where they describe it differently, it gets each one's description, and takes each one's alternatives.
    """
    first = next(iter(by_kind.values()))
    described = {kind: key["description"] for kind, key in by_kind.items() if "description" in key}
    if len(set(described.values())) < 2:
        return first
    merged = {**first, "description": "\n\n".join(f"{kind}: {text}" for kind, text in described.items())}
    if "anyOf" in first:
        forms = [form for key in by_kind.values() for form in key.get("anyOf", ())]
        merged["anyOf"] = [form for index, form in enumerate(forms) if form not in forms[:index]]
    return merged


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a file with root keys, or with one bare benchmark."""
    root = Config.model_json_schema()
    definitions = root.pop("$defs")
    of_kinds: dict[str, dict[str, Any]] = {}
    for kind in installed_kinds():
        own = spec_of(kind).model_json_schema()
        definitions = own.get("$defs", {}) | definitions
        for name, key in own.get("properties", {}).items():
            of_kinds.setdefault(name, {})[kind] = key

    definitions["Benchmark"]["description"] = "A benchmark, or one of its variants."
    keys = definitions["Benchmark"]["properties"]  # those of every kind, since variants may mix them
    keys["kind"] = {"type": "string", "enum": list(installed_kinds()), "description": keys["kind"]["description"]}
    keys |= {name: _merged(by_kind) for name, by_kind in of_kinds.items() if name not in keys}
    for key in keys.values():  # in a variant, null removes a key
        if "type" in key or "$ref" in key:
            key["anyOf"] = [{name: key.pop(name) for name in ("type", "$ref", "enum") if name in key}, {"type": "null"}]

    profile = root["properties"]["profile"]
    profile["anyOf"] = [{"$ref": profile.pop("$ref")}, {"type": ["string", "boolean"]}]
    root["properties"] |= _HYDRAS_KEYS
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "kernrig",
        "if": {"anyOf": [{"required": ["kind"]}, {"required": ["variants"]}]},
        "then": {"$ref": "#/$defs/Benchmark"},
        "else": {"$ref": "#/$defs/Config"},
        "$defs": definitions | {"Config": {**root, "patternProperties": {"^(x-|_|\\.)": {}}}},
    }
