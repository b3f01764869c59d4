"""A Config as JSON data, for run.json and for the workers, and back."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from runner.config.schema import Benchmark, Config, Settings
from runner.errors import ConfigError
from runner.redaction import REDACTED, remember


def dump_benchmark(benchmark: Benchmark, with_variants: bool = True) -> dict[str, Any]:
    """Its own keys where they say something, and all its settings."""
    settings = set(Settings.model_fields)
    data = benchmark.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={*settings, "variants"})
    data |= benchmark.model_dump(mode="json", by_alias=True, include=settings)
    if benchmark.variants and with_variants:
        data["variants"] = {name: dump_benchmark(variant) for name, variant in benchmark.variants.items()}
    return data


def dump_config(config: Config) -> dict[str, Any]:
    benches = {name: dump_benchmark(benchmark) for name, benchmark in config.bench.items()}
    return {"bench": benches, **config.model_dump(mode="json", by_alias=True, exclude={"bench"})}


def as_yaml(data: Any) -> str:
    from ruamel.yaml import YAML

    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style = False
    writer.representer.sort_base_mapping_type_on_output = False  # the first variant is the baseline
    writer.dump(data, text)
    return text.getvalue().removesuffix("...\n")


def benchmarks_in(data: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for benchmark in data.get("bench", {}).values():
        yield benchmark
        yield from benchmark.get("variants", {}).values()


def load_config(data: dict[str, Any], secrets: Mapping[str, Any]) -> Config:
    """`secrets` has the variables whose values were redacted. `data` is changed in place."""
    if not data.get("bench"):
        raise ConfigError("the run holds no config to measure by; it was imported")
    for settings in (data, *benchmarks_in(data)):
        env = settings.get("env", {})
        for name in [name for name, value in env.items() if REDACTED in str(value)]:
            if name not in secrets:
                raise ConfigError(
                    f"env.{name} is a secret, so it was not stored. Export {name}, or pass env.{name}=..."
                )
            env[name] = secrets[name]
        remember(env)
    if REDACTED in str([{**benchmark, "description": "", "variants": ""} for benchmark in benchmarks_in(data)]):
        raise ConfigError("a benchmark holds a secret outside `env`, which was not stored. Start the run anew")
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(
            f"the stored config is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from None
