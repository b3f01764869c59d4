"""Which case of the first variant each case's speed-up is over."""

from collections.abc import Sequence
from dataclasses import replace

from runner.plan.case import Case


def _key(case: Case, axes: Sequence[str]) -> tuple[object, ...]:
    return case.host, case.device, *((axis, repr(case.axes.get(axis))) for axis in axes)


def with_baselines(cases: list[Case]) -> list[Case]:
    """`cases` are those of one benchmark. An axis that the first variant lacks, such as a tile size, is left out."""
    firsts = [case for case in cases if case.axes["variant"] == case.baseline]
    keys = firsts[0].benchmark.active_keys if firsts else {}
    apart = (name for name, key in keys.items() if key.tells_variants_apart)
    left_out = {"variant", *(name for name in apart if len({case.axes.get(name) for case in firsts}) == 1)}
    outlines, names = dict[tuple[str, ...], None](), {}
    for case in firsts:
        axes = tuple(axis for axis in case.axes if axis not in left_out)
        outlines[axes], names[_key(case, axes)] = None, case.name
    longest_first = sorted(outlines, key=len, reverse=True)
    return [
        replace(case, baseline_case=next(filter(None, (names.get(_key(case, axes)) for axes in longest_first)), None))
        for case in cases
    ]
