"""The captured case as a benchmark of its own, and the root's keys that its parts must share with it."""

import os
from pathlib import Path
from typing import Any

from runner.config.conditions import needing_no_baseline
from runner.config.job import Job
from runner.config.paths import change_paths, path_keys
from runner.config.settings import Settings
from runner.config.stored import why_incomplete
from runner.draft.draft import KEY_ORDER
from runner.errors import ConfigError
from runner.plan.case import Case
from runner.redaction import REDACTED, redact
from runner.units import as_lists, parse_value

Data = dict[str, Any]
_SHARED = ("env", "threads", "measure", "timeout", "runtime")
_OF_MANY_CASES = ("variants", "candidate", "part_of", "where", "x", "axes", "points", "device", *_SHARED)


def relative(path: str | Path, folder: Path) -> str:
    """Spell a path as a config in `folder` does."""
    spelt = os.path.relpath(path, folder)
    return f"./{spelt}" if spelt.startswith("~") else spelt


def _pinned(case: Case, name: str) -> Any:
    """The case's value of an axis, as its name shows it where that reads the same."""
    value, label = case.values[name], case.labels.get(name)
    if isinstance(value, str):
        return str(value) if parse_value(value).value == value else f"'{value}'"
    is_spelt_otherwise = label and type(value) is int and label != str(value) and parse_value(label).value == value
    return label if is_spelt_otherwise else as_lists(value)


def root_keys(job: Job, case: Case, folder: Path) -> tuple[Data, list[str]]:
    """The case's settings and the root's other keys. Those that hold a secret are left out, and named."""
    own: Data = {"mode": "json", "by_alias": True, "exclude_defaults": True}
    is_any = case.device == "cuda:0" or len(case.slots) > 1
    keys: Data = {"device": case.values["device_type"] if is_any else case.device}
    keys |= case.benchmark.model_dump(include=set(_SHARED), **own)
    keys.get("measure", {}).pop("batch", None)  # a part that is reset has one call in a sample
    keys["env"] = {name: value for name, value in case.env.items() if name not in case.benchmark.env_axes}
    keys["env"] |= {name: [case.env[name]] for name in case.benchmark.env_axes}  # expressions may use those
    keys |= job.config.model_dump(exclude={"bench", "axes", "objective", *Settings.model_fields}, **own)
    keys["output_dir"] = relative(job.config.output_dir, folder) if job.origins.is_set(("output_dir",)) else None
    keys["shared"] = [relative(path, folder) for path in job.config.shared]
    if "seed" in case.benchmark.point_names:
        keys.pop("seed", None)
    keys, secrets = redact(keys), []
    for group in ("env", "tags", "mlflow"):
        for name in [name for name, value in keys.get(group, {}).items() if REDACTED in str(value)]:
            secrets.append(f"{group}.{name}")
            del keys[group][name]
    return {name: value for name, value in keys.items() if value}, secrets


def whole_keys(case: Case, folder: Path) -> Data:
    """The benchmark of the case alone. It keeps its variant's name, which its code may ask for."""
    benchmark = case.benchmark.model_copy(update={"require": needing_no_baseline(case.benchmark)})
    left_out = {*_OF_MANY_CASES, *(["check"] if benchmark.check and benchmark.check.variant else [])}
    keys: Data = benchmark.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=left_out)
    keys = change_paths(keys, path_keys(type(benchmark)), lambda _, path: relative(path, folder))
    if list(keys.get("inputs", ())) == ["call"]:
        keys["inputs"] = keys["inputs"]["call"]
    if not (benchmark.check and benchmark.check.reference) and not keys.get("module"):
        keys = {name: value for name, value in keys.items() if name not in ("init", "train")}  # a reference's
    axes = {name: _pinned(case, name) for name in benchmark.axes}
    keys |= {name: axes.pop(name) for name in benchmark.active_keys if name in axes}
    keys["axes"] = {name: [value] if isinstance(value, list) else value for name, value in axes.items()}
    keys["points"] = [{name: _pinned(case, name) for name in benchmark.point_names}] if benchmark.points else []
    keys["measure"] = {"batch": benchmark.measure.batch} if benchmark.measure.batch else {}
    keys["variants"] = {} if case.values["variant"] is None else {case.values["variant"]: {}}
    keys = dict(redact({name: value for name, value in keys.items() if value not in ({}, [])}))
    if problem := why_incomplete({"bench": {case.bench: keys}}):
        raise ConfigError(f"the benchmark cannot be written again: {problem}")
    return {name: keys[name] for name in KEY_ORDER if name in keys} | keys
