"""What an importer makes of a file."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field

from runner.errors import ConfigError
from runner.results.records import Environment, Result
from runner.results.series import series_key

MAX_RESULTS = 20_000
MAX_JSON_VALUES = 2_000_000
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # an error for each of a million items would fill the memory


class Imported(NamedTuple):
    results: list[Result]
    environment: Environment
    notices: list[str]


def limit_results(count: int, place: str) -> None:
    if count > MAX_RESULTS:
        raise ConfigError(f"{place}: one import takes at most {MAX_RESULTS:,} results. Import them in parts")


def numbered(results: Sequence[Result]) -> list[Result]:
    """A case that comes again is a further round."""
    lengths = Counter(map(series_key, results))
    seen: Counter[tuple[str, str, str]] = Counter()
    found = []
    for result in results:
        found.append(
            result.model_copy(update={"round": seen[result.key[:3]], "series_length": lengths[series_key(result)]})
        )
        seen[result.key[:3]] += 1
    return found


def _shared(values: Sequence[dict[str, str]], notices: list[str]) -> dict[str, str]:
    merged = {name: value for each in values for name, value in each.items()}
    differing = {name for each in values for name, value in each.items() if merged[name] != value}
    if differing:
        notices.append(f"the files differ in {', '.join(sorted(differing))}. To compare them, import them one by one")
    return {name: value for name, value in merged.items() if name not in differing}


def joined(parts: Sequence[Imported]) -> Imported:
    """Several files as one run. It keeps the versions and variables on which they agree."""
    notices = [notice for part in parts for notice in part.notices]
    results = numbered([result for part in parts for result in part.results])
    devices = {(each["host"], each["device"]): each for part in parts for each in part.environment["devices"]}
    environment: Environment = {
        "host": parts[0].environment["host"],
        "versions": _shared([part.environment["versions"] for part in parts], notices),
        "devices": list(devices.values()),
        "variables": _shared([part.environment["variables"] for part in parts], notices),
    }
    if rounds := max(result.round for result in results):
        notices.append(f"cases come up to {rounds + 1} times, and were taken as rounds")
    return Imported(results, environment, list(dict.fromkeys(notices)))
