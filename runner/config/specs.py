"""Which specs speak for a benchmark as it is written, before its variants have been made whole."""

from contextlib import suppress
from typing import Any

from runner.config.benchmark import Benchmark
from runner.config.kinds import BUILT_IN_KINDS, load_kind
from runner.errors import BadValue


def spec_of(kind: object) -> type[Benchmark]:
    """A kind that is missing or unknown has only the keys of every benchmark."""
    with suppress(BadValue):
        spec: type[Benchmark] = load_kind(kind).spec if kind is not None else Benchmark
        return spec
    return Benchmark


def specs_for(bench: Any) -> list[type[Benchmark]]:
    """That of its own kind, and then those of its variants, which may use any of its keys."""
    variants = bench.get("variants") if isinstance(bench, dict) else None
    layers = [bench, *(variants.values() if isinstance(variants, dict) else ())]
    return list(dict.fromkeys(spec_of(layer.get("kind")) for layer in layers if isinstance(layer, dict)))


def built_in_specs() -> list[type[Benchmark]]:
    return [spec_of(name) for name in BUILT_IN_KINDS]
