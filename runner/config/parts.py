"""The key `part_of`, which ties a benchmark to the one whose call makes its cases."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from runner.config.axes import DEVICE_TYPES, axis_values, read_value
from runner.config.benchmark import Benchmark, Problems
from runner.errors import suggest

CALLS = "calls"


def wholes_named(benches: Mapping[str, Any]) -> Iterator[str]:
    """The names under `part_of` in some benchmarks as they are written, and in their variants."""
    for bench in benches.values():
        if isinstance(bench, dict):
            yield from [str(bench["part_of"])] if bench.get("part_of") is not None else ()
            yield from wholes_named(variants) if isinstance(variants := bench.get("variants"), dict) else ()


def part_problems(name: str, part: Benchmark, names: Collection[str]) -> Problems:
    """What is wrong with a part. `names` has all benchmarks, also a whole that is not selected."""
    if part.part_of is None:
        return
    if part.part_of == name:
        yield ("part_of",), "a benchmark cannot be a part of itself"
    elif part.part_of not in names:
        yield ("part_of",), f"there is no benchmark '{part.part_of}'. {suggest(part.part_of, set(names) - {name})}"
    counts = [read_value(CALLS, row[CALLS], {}) for row in part.points if CALLS in row]
    for device_type in DEVICE_TYPES if CALLS in part.axes else ():
        counts += axis_values(CALLS, part.axes[CALLS], device_type, {})
    if not counts:
        yield ("part_of",), f"a part needs `{CALLS}` under `points` or `axes`: how often the whole call makes each case"
    elif wrong := [count.label for count in counts if type(count.value) is not int or count.value < 0]:
        yield ("part_of",), f"`{CALLS}` must be a whole number from 0 up, not {wrong[0]}"
