"""A Config as JSON data, for run.json and for the workers, and back."""

import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from runner.config.benchmark import Benchmark, spec_of
from runner.config.fields import as_list
from runner.config.parts import wholes_named
from runner.config.scalars import YES_OR_NO
from runner.config.schema import Config
from runner.config.settings import Settings
from runner.errors import ConfigError
from runner.redaction import REDACTED, redact, redact_variables, remember, secret_names
from runner.units import abridged


def dump_benchmark(benchmark: Benchmark, with_variants: bool = True) -> dict[str, Any]:
    """Dump a benchmark: its own keys where they say something, and all its settings."""
    settings = set(Settings.model_fields)
    data = benchmark.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={*settings, "variants"})
    data |= benchmark.model_dump(mode="json", by_alias=True, include=settings)
    if benchmark.variants and with_variants:
        data["variants"] = {name: dump_benchmark(variant) for name, variant in benchmark.variants.items()}
    return data


def dump_embedded(benchmark: Benchmark) -> dict[str, Any]:
    """Dump a benchmark that runs inside another's case, which has the settings and does the checking."""
    left_out = {"check", "require", "metrics", *Settings.model_fields}
    return {key: value for key, value in dump_benchmark(benchmark).items() if key not in left_out}


def dump_config(config: Config) -> dict[str, Any]:
    benches = {name: dump_benchmark(benchmark) for name, benchmark in config.bench.items()}
    return {"bench": benches, **config.model_dump(mode="json", by_alias=True, exclude={"bench"})}


def as_yaml(data: Any) -> str:
    """Write data as YAML that reads back the same, also in a reader that takes a bare `no` for false."""
    from ruamel.yaml import YAML
    from ruamel.yaml.representer import SafeRepresenter

    class Representer(SafeRepresenter):
        def represent_text(self, text: str) -> Any:
            style = "'" if text.lower() in YES_OR_NO else None
            return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    Representer.add_representer(str, Representer.represent_text)
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.Representer = Representer
    writer.default_flow_style = False
    writer.representer.sort_base_mapping_type_on_output = False  # the first variant is the baseline
    writer.dump(data, text)
    return text.getvalue().removesuffix("...\n")


def literally(data: Any, key: str = "") -> Any:
    """Escape resolved data so that it gives the same again as a config, where `${` would be interpolated."""
    if isinstance(data, dict):
        return {name: literally(value, name) for name, value in data.items()}
    if isinstance(data, list):
        return [literally(item) for item in data]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", data) if isinstance(data, str) and key != "code" else data


def repeatable(data: dict[str, Any]) -> dict[str, Any]:
    """A dumped and redacted config as a file to run. A secret is taken from the environment."""
    data = {**literally(data), "axes": {}}  # each benchmark has its axes already
    for settings in (data, *benchmarks_in(data)):
        env = settings.get("env", {})
        env.update({name: f"${{oc.env:{name}}}" for name, value in env.items() if REDACTED in str(value)})
    for benchmark in benchmarks_in(data):
        for group in ("measure", "timeout"):  # so that a config group such as measure=quick still reaches it
            benchmark[group] = {key: value for key, value in benchmark[group].items() if value != data[group][key]}
        for name, key in spec_of(benchmark["kind"]).axis_keys.items():
            if key.on_request and name in benchmark:
                del benchmark["axes"][name]
            # An axis of one word would be left out of the cases' names, so one that they show is made a list.
            if key.stays_a_key and name in benchmark and benchmark.pop(name) != benchmark["axes"].get(name):
                benchmark["axes"][name] = as_list(benchmark["axes"][name])
    for name, benchmark in data["bench"].items():
        if "variants" in benchmark:  # each is whole, and would otherwise inherit the first one's keys
            data["bench"][name] = {key: benchmark[key] for key in ("description", "variants") if key in benchmark}
    data["bench"] |= {name: None for name in wholes_named(data["bench"]) if name not in data["bench"]}
    return data


def benchmarks_in(data: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each benchmark and variant of a dumped config."""
    for benchmark in data.get("bench", {}).values():
        yield benchmark
        yield from benchmark.get("variants", {}).values()


def _envs(data: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each `env` of a dumped config, with its place."""
    yield "", data.get("env", {})
    for name, benchmark in data["bench"].items():
        yield name, benchmark.get("env", {})
        yield from ((f"{name}/{label}", one.get("env", {})) for label, one in benchmark.get("variants", {}).items())


def _env_only(settings: Settings) -> dict[str, Any]:
    """Dump only the `env` of some settings and their variants, without the cost of a table of points."""
    variants = settings.variants if isinstance(settings, Benchmark) else {}
    own = settings.model_dump(mode="json", include={"env"})
    return {**own, "variants": {label: _env_only(variant) for label, variant in variants.items()}}


def secrets_of(config: Config) -> dict[str, Any]:
    """The values under `env` that are not stored, by `PLACE=NAME`, since each variant may have its own."""
    benchmarks = {name: _env_only(benchmark) for name, benchmark in config.bench.items()}
    envs = _envs({**_env_only(config), "bench": benchmarks})
    return {f"{place}={name}": env[name] for place, env in envs for name in secret_names(env)}


def secrets_in_use(config: Config) -> list[tuple[str, Any]]:
    """The names and values of the secrets that a worker gets."""
    return [(key.rpartition("=")[2], value) for key, value in secrets_of(config).items() if not key.startswith("=")]


def _redacted_keys(data: Any, key: str) -> Iterator[str]:
    if isinstance(data, dict):
        for name, value in data.items():
            yield from () if name in ("env", "description") else _redacted_keys(value, f"{key}.{name}")
    elif REDACTED in str(data):
        yield key


def why_incomplete(data: dict[str, Any]) -> str | None:
    """Why a redacted config cannot be made whole again."""
    if not (keys := list(_redacted_keys(data.get("bench", {}), "bench"))):
        return None
    return (
        f"{abridged(keys, 3)} is stored as {REDACTED}, since it holds a secret, or the text of a variable that is "
        "named like one. Move the secret to `env`, or unset that variable"
    )


def _fits(name: str, value: Any, stored: Any) -> bool:
    """Whether a secret agrees with what was stored round it, such as the host of a URI."""
    around = "[^,]*".join(map(re.escape, str(stored).split(REDACTED)))
    return redact_variables({name: value})[name] == stored or bool(re.fullmatch(around, str(value)))


def load_config(data: dict[str, Any], secrets: Mapping[str, Any]) -> Config:
    """Read a stored config back.

    `secrets` has the values that were redacted, by name or as `secrets_of` gives them. `data` is changed.
    """
    if not data.get("bench"):
        raise ConfigError("the run holds no config to measure by; it was imported")
    if problem := why_incomplete(data):
        raise ConfigError(f"{problem}, and start the run anew")
    for place, env in _envs(data):
        for name, stored in [(name, value) for name, value in env.items() if REDACTED in str(value)]:
            if (value := secrets.get(f"{place}={name}", secrets.get(name))) is None:
                raise ConfigError(
                    f"env.{name} is a secret, so it was not stored. Export {name}, or pass env.{name}=..."
                )
            remember({name: value})
            if f"{place}={name}" not in secrets and not _fits(name, value, stored):
                raise ConfigError(f"env.{name} was {stored}, and is now {redact(value)}. Give it as it was")
            env[name] = value
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(
            f"the stored config is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from None
