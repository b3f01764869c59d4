"""What to say of a key that does not exist. It may be mistyped, at the wrong level, or another tool's word."""

import typing
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

from pydantic import BaseModel

from runner.config.benchmark import Benchmark
from runner.config.scalars import KeyPath
from runner.config.schema import Config
from runner.errors import did_you_mean, likely, listed

_EVERY_KEY = "docs/keys.md lists every key."
EVERY_METRIC = "docs/results.md lists every metric."
_USUAL_AXES = ("dtype", "size", "world_size")
# Away from their group, these words usually mean something else.
_VAGUE = ("timeout.op", "timeout.init", "timeout.case", "profile.mode", "profile.args", "mlflow.enabled")
# What other tools, and first guesses, call each key.
_OTHER_WORDS = {
    "measure.samples": "iters iterations niter reps repeat repeats repetitions runs trials steps number",
    "measure.warmup": "warmup_iters warmup_iterations warmup_steps warmup_time warmup_ms",
    "measure.budget": "min_time max_time min_run_time time_limit",
    "measure.precision": "max_noise",
    "measure.cache": "flush flush_l2 flush_cache cold",
    "measure.timer": "clock cuda_graph",
    "world_size": "gpus ranks nranks nproc nproc_per_node np",
    "device": "gpu gpus",
    "size": "bytes minbytes maxbytes message_size",
    "dtype": "datatype type",
    "op": "operation collective",
    "env": "environment environ env_vars",
    "runtime.python": "interpreter venv",
    "output_dir": "out output outdir results_dir",
    "mlflow.uri": "url tracking_uri",
    "bench": "benchmark benchmarks",
    "kind": "type",
    "axes": "params parameters sweep matrix",
    "where": "filter when",
    "variants": "impls implementations providers",
    "require": "assert threshold",
    "require.where": "filter when",
    "check": "verify validate",
    "check.rtol": "tol tolerance",
    "check.reference": "ref",
    "call": "fn func function stmt kernel _target_",
    "entry": "fn func function kernel",
    "module": "model",
    "source": "src file",
    "options": "flags cflags nvcc_flags",
    "args": "arguments",
    "tensors.NAME.shape": "size dims",
    "tensors.NAME.dtype": "type",
    "tensors.NAME.fill": "init",
    "launch.grid": "blocks grid_dim",
    "launch.block": "threads block_dim block_size",
    "launch.shared": "smem",
}


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)


@cache
def keys_of(model: type[BaseModel]) -> dict[str, Any]:
    """A model's keys as a file has them, each with its type."""
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def dotted_keys(model: type[BaseModel]) -> list[str]:
    """A model's keys and those under them, leaving out the keys of the benchmarks or variants that it holds."""
    keys = []
    for name, annotation in keys_of(model).items():
        keys.append(name)
        if (inner := _model_in(annotation)) and not issubclass(inner, Benchmark):
            between = "NAME." if typing.get_origin(annotation) is dict else ""
            keys += [f"{name}.{between}{key}" for key in dotted_keys(inner)]
    return keys


def _last(key: str) -> str:
    return key.rpartition(".")[2]


def _called(name: str, keys: Collection[str]) -> list[str]:
    """The keys for which a name is another tool's word."""
    word = name.lower().replace("-", "_").removeprefix("num_").removeprefix("n_")
    return [key for key, words in _OTHER_WORDS.items() if word in words.split() and key in keys]


def _meant(name: str, beside: Collection[str], elsewhere: Collection[str]) -> list[str]:
    """The dotted keys that a name may have been meant for.

    Those beside it are likelier, unless one elsewhere has exactly this name.
    """

    def spelt_like(keys: Collection[str], in_part: bool) -> list[str]:
        by_name = {key if "." in name else _last(key): key for key in reversed(list(keys))}
        return [by_name[match] for match in likely(name, by_name, in_part)]

    elsewhere = [key for key in elsewhere if "." in name or key not in _VAGUE]
    exact = [key for key in elsewhere if name in (key, _last(key))]
    return (
        [key for key in beside if _last(key) == f"{name}s"]
        or _called(name, beside)
        or sorted(exact, key=lambda key: key.count("."))[:1]
        or _called(name, elsewhere)
        or spelt_like(beside, in_part=True)
        or spelt_like(elsewhere, in_part=False)
    )


def _place(key: KeyPath, keys: Collection[str]) -> str:
    """The dotted name of the mapping that holds the key."""
    place = ""
    for part in key[:-1]:
        if any(dotted.startswith(f"{place}.NAME.") for dotted in keys):
            place += ".NAME"
        elif isinstance(part, str):
            place = f"{place}.{part}".removeprefix(".")
    return place


def _where_it_goes(key: str, place: str) -> str:
    *outer, last = key.split(".")
    if outer:
        return f"In a file, write `{': {'.join([*outer, last])}: ...{'}' * len(outer)}`."
    return f"Move it out of `{place.partition('.')[0]}`." if place else ""


def key_hint(key: KeyPath, models: Iterable[type[BaseModel]]) -> str:
    """Advice on an unknown key.

    It is the last part of `key`, which starts at the root or at a benchmark of these specs.
    """
    own = list(dict.fromkeys(dotted for model in models for dotted in dotted_keys(model)))
    name, place = str(key[-1]), _place(key, own)
    beside = [dotted for dotted in own if dotted.rpartition(".")[0] == place]
    of_the_run = [dotted for dotted in dotted_keys(Config) if dotted not in own]
    axes = [] if place else [axis for axis in _USUAL_AXES if axis not in own]
    meant = _meant(name, beside, [dotted for dotted in (*axes, *own, *of_the_run) if dotted not in beside])
    if not meant:
        return f"Choose from: {listed(map(_last, beside))}." if place and beside else _EVERY_KEY
    if meant[0] in beside:
        return did_you_mean(map(_last, meant))
    best = meant[0]
    if best in axes:
        return f"For an axis, write `axes: {{{best}: ...}}`."
    outside = "It is a key of the whole run. Give it on the command line, or beside `bench: {NAME: {kind: ...}}`."
    advice = outside if best in of_the_run else _where_it_goes(best, place)
    return advice if best == name else f"{did_you_mean([best])} {advice}".strip()


def axis_hint(name: str, axes: Collection[str], specs: Iterable[type[Benchmark]]) -> str:
    """Advice on an unknown axis. NAME=VALUE is taken for an axis whenever NAME is no key of the root."""
    keys = [*dotted_keys(Config), "suite"]
    is_benchmarks = name not in ("variants", *_USUAL_AXES) and any(name in keys_of(spec) for spec in specs)
    if is_benchmarks and not likely(name, axes):
        return did_you_mean([f"bench.NAME.{name}"])
    if meant := _meant(name, axes, keys):
        return did_you_mean(meant)
    return f"The axes are: {listed(axes)}." if axes else "They have no axes."
