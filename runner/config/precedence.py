"""Notices for an argument that loses to an earlier one, where Hydra's users expect the later to win.

Arguments for all benchmarks, for one and for one variant are ranked by their reach, so their order does not count.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from runner.config.benchmark import Benchmark
from runner.config.overrides import Override
from runner.config.schema import Config
from runner.config.settings import Settings

Key = tuple[str, ...]


class _Claim(NamedTuple):
    reach: str  # all, benchmark or variant; or file, for one that ranks as a file's key does
    word: str
    value: Any


def _claims(overrides: Sequence[Override], name: str, variant: str, benchmark: Benchmark) -> dict[Key, list[_Claim]]:
    """For each key of the benchmark, the arguments that set it."""
    claims: dict[Key, list[_Claim]] = {}
    for override in overrides:
        for key, value in override.leaves.items():
            if key[:4] == ("bench", name, "variants", variant):
                reach, key = "variant", key[4:]
            elif key[:2] == ("bench", name):
                reach, key = "benchmark", key[2:]
            elif key[0] == "axes" or key[0] in Settings.model_fields:
                reach = "all"
            else:
                continue
            if len(key) == 1 and key[0] in benchmark.active_keys:  # bench.NAME.size, for bench.NAME.axes.size
                reach, key = "variant" if reach == "variant" else "file", ("axes", *key)
            earlier = claims.setdefault(key, [])
            if override.is_definition:  # it overwrites what was set inside it
                reach = next((claim.reach for claim in reversed(earlier) if claim.reach != "all"), "file")
            earlier.append(_Claim(reach, override.word, value))
    return claims


def _winner(claims: list[_Claim]) -> _Claim:
    """As resolve.py layers them. A variant's beats one for all only by taking the place of its benchmark's."""
    last = {claim.reach: claim for claim in claims}
    if "benchmark" in last:
        return last.get("variant", last["benchmark"])
    return last.get("all") or last.get("variant") or last["file"]


def _notices(overrides: Sequence[Override], config: Config) -> Iterator[str]:
    for name, whole in config.bench.items():
        for variant in list(whole.variants) or [""]:
            for claims in _claims(overrides, name, variant, whole.variants.get(variant, whole)).values():
                winner, latest = _winner(claims), claims[-1]
                if winner.value != latest.value:
                    whose = f"the variant {variant} of {name}" if "variant" in (winner.reach, latest.reach) else name
                    cause = f"{winner.word} beats it in either order"
                    yield f"argument {latest.word} does not apply to {whose}, because {cause}"


def outranked(overrides: Sequence[Override], typed: Sequence[Override], config: Config) -> list[str]:
    """`overrides` are one job's, and `typed` gives their order. What a file's sweep sets comes first."""
    places = {override.key: index for index, override in enumerate(typed)}
    in_order = sorted(overrides, key=lambda override: places.get(override.key, -1))
    return list(dict.fromkeys(_notices(in_order, config)))
