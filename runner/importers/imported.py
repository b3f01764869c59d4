"""The results that an importer makes of a file, their limits, and the merging of several files into one run."""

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
    """What was read from one or more files, with the notices for the user."""

    results: list[Result]
    environment: Environment
    notices: list[str]


def limit_results(count: int, place: str) -> None:
    """Refuse an import of more than MAX_RESULTS results."""
    if count > MAX_RESULTS:
        raise ConfigError(f"{place}: one import takes at most {MAX_RESULTS:,} results. Import them in parts")


def number_rounds(results: Sequence[Result]) -> list[Result]:
    """Set each result's round and series length. A case that comes again is a further round."""
    series_lengths = Counter(map(series_key, results))
    rounds_seen: Counter[tuple[str, str, str]] = Counter()
    numbered = []
    for result in results:
        case = result.case_key
        update = {"round": rounds_seen[case], "series_length": series_lengths[series_key(result)]}
        numbered.append(result.model_copy(update=update))
        rounds_seen[case] += 1
    return numbered


def _common_entries(per_file: Sequence[dict[str, str]], notices: list[str]) -> dict[str, str]:
    """The entries on which the files agree. The others are named in a notice that is added to `notices`."""
    entries = [entry for of_file in per_file for entry in of_file.items()]
    merged = dict(entries)
    differing = {name for name, value in entries if merged[name] != value}
    if differing:
        notices.append(f"the files differ in {', '.join(sorted(differing))}. To compare them, import them one by one")
    return {name: value for name, value in merged.items() if name not in differing}


def merge_imports(parts: Sequence[Imported]) -> Imported:
    """Merge several files into one run, which keeps the versions and variables on which they agree."""
    notices = [notice for part in parts for notice in part.notices]
    results = number_rounds([result for part in parts for result in part.results])
    devices = {(info["host"], info["device"]): info for part in parts for info in part.environment["devices"]}
    environment: Environment = {
        "host": parts[0].environment["host"],
        "versions": _common_entries([part.environment["versions"] for part in parts], notices),
        "devices": list(devices.values()),
        "variables": _common_entries([part.environment["variables"] for part in parts], notices),
    }
    if last_round := max(result.round for result in results):
        notices.append(f"cases come up to {last_round + 1} times, and were taken as rounds")
    return Imported(results, environment, list(dict.fromkeys(notices)))
