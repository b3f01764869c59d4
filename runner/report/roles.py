"""The role of each axis of a benchmark: whether it changes the problem, or only chooses how the same work is done.

Times compare along the axes of the second sort, and along no other.
"""

import json
import math
import re
from collections.abc import Iterator
from enum import Enum
from typing import Any

from runner.dtypes import is_dtype_axis
from runner.report.rows import VARIANT, Key, Row, Section

_PROBLEM_AXES = ("size", "world_size", "op", "root", "split", "pair", "ranks", "calls", "steps", "mode")
_RATES = ("bandwidth_gb_s", "tflops", "items_per_s", "algbw_gb_s")

_PROOF_OF_WORK = {"bandwidth_gb_s", "tflops"}  # a deeper model handles as many items as a shallow one

_NAME = re.compile(r"[A-Za-z_]\w*")
_SEED = re.compile(r"(\w+_)?seeds?(_\w+)?|random_state", re.IGNORECASE)


class Role(Enum):
    CHOICE = "choice"  # such as a variant or a tile size
    PROBLEM = "problem"  # such as a size or a dtype
    UNKNOWN = "unknown"  # nothing that was stored tells which
    SETTING = "setting"  # the run, the device, the seed, or how it was measured


def _definitions(section: Section) -> list[dict[str, Any]]:
    """The benchmark and its variants as each run stored them. An imported run has none."""
    definitions: list[dict[str, Any]] = []
    for run in {row.run.id: row.run for row in section.rows}.values():
        bench = run.info.config.get("bench", {}).get(section.name, {})
        variants = bench.get("variants") or {}
        definitions += filter(None, [bench, *variants.values()])
    return definitions


def _names_under(definitions: list[dict[str, Any]], *keys: str) -> set[str]:
    return _names_in(definitions, [definition.get(key) for definition in definitions for key in keys])


def _names_in(definitions: list[dict[str, Any]], values: list[Any]) -> set[str]:
    """The names that these values read, also by way of `let`. A word that is no name does no harm."""
    names = set(_NAME.findall(json.dumps(values)))
    lets = [entry for definition in definitions for entry in (definition.get("let") or {}).items()]
    while True:
        known = len(names)
        for name, expression in lets:
            if name in names:
                names.update(_NAME.findall(str(expression)))
        if len(names) == known:
            return names


def _given_as_seeds(data: object) -> Iterator[Any]:
    """Yield what a definition has under each key that is named as a seed, such as a `let` or a keyword argument."""
    for key, value in data.items() if isinstance(data, dict) else ():
        yield from [value] if _SEED.fullmatch(key) else _given_as_seeds(value)


def seed_names(section: Section) -> set[str]:
    """The names of the keys that vary and are a seed, or feed one."""
    definitions = _definitions(section)
    given = [{**definition, "variants": None} for definition in definitions]  # a variant's name is no key
    feeding = _names_in(definitions, [value for definition in given for value in _given_as_seeds(definition)])
    return {key.name for key in section.varied if key != VARIANT and (key.name in feeding or _SEED.fullmatch(key.name))}


def _work(row: Row) -> list[float]:
    """The bytes, operations and items of a call, worked back from its rates."""
    metrics = row.result.metrics
    return [metrics[name] * metrics["time_us"] for name in _RATES if name in metrics]


def _keeps_work(section: Section, key: Key) -> bool | None:
    """Whether cases that differ in this axis alone do the same work. None where no two such cases tell."""
    others = [other for other in section.varied if other != key and other.is_axis]
    firsts: dict[tuple[str | None, ...], tuple[str, list[float]]] = {}  # by the labels of the other axes
    is_proven = False
    for row in section.rows:
        metrics = row.result.metrics
        if key not in row.labels or "time_us" not in metrics or not (work := _work(row)):
            continue
        first_label, first_work = firsts.setdefault(tuple(map(row.labels.get, others)), (row.labels[key], work))
        if not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(work, first_work, strict=False)):
            return False
        if first_label != row.labels[key] and not _PROOF_OF_WORK.isdisjoint(metrics):
            is_proven = True
    return True if is_proven else None


def _variant_only_axes(section: Section) -> set[Key]:
    """The axes that the first variant lacks. A speed-up leaves them out of the match, too."""
    first = [row for row in section.rows if row.result.baseline and row.labels.get(VARIANT) == row.result.baseline]
    return {key for key in section.varied if first and not any(key in row.labels for row in first)}


def _has_one_answer(section: Section, definitions: list[dict[str, Any]], key: Key) -> bool:
    """Whether the cases were checked against an answer that does not depend on this axis."""
    checks = [definition["check"] for definition in definitions if "check" in definition]
    if not checks or not all(isinstance(check, dict) and check.get("expect") for check in checks):
        return False
    is_checked = all(row.result.checked for row in section.rows if row.result.status == "ok")
    return is_checked and key.name not in _names_under(definitions, "check")


def find_roles(section: Section) -> dict[Key, Role]:
    """Find the role of each key that varies.

    In doubt an axis is no choice, since a smaller problem must never pass for a winner.
    """
    definitions = _definitions(section)
    variant_only = _variant_only_axes(section)
    input_names = _names_under(definitions, "tensors", "work", "init", "inputs")
    seeds, shaping_names = seed_names(section), _names_under(definitions, "tensors", "work")
    is_collective = any("size_bytes" in row.metrics for row in section.rows)

    def role(key: Key) -> Role:
        if not key.is_axis or "." in key.name:
            return Role.SETTING
        if key == VARIANT:
            return Role.CHOICE
        if key.name in _PROBLEM_AXES or is_dtype_axis(key.name):
            return Role.PROBLEM
        if key.name in seeds:
            return Role.PROBLEM if key.name in shaping_names else Role.SETTING
        if key.name.startswith("NCCL_"):
            return Role.CHOICE
        keeps_work = _keeps_work(section, key)
        if keeps_work is False:
            return Role.PROBLEM
        is_same_task = keeps_work or _has_one_answer(section, definitions, key)
        if key in variant_only and (is_same_task or key.name not in input_names):  # a tile size may shape a workspace
            return Role.CHOICE
        if key.name in input_names:
            return Role.PROBLEM
        if not definitions or is_collective:  # the same bytes may be of another type, or reduced in another way
            return Role.UNKNOWN
        return Role.CHOICE if is_same_task else Role.UNKNOWN

    return {key: role(key) for key in section.varied}


def variants_differ_in(section: Section) -> list[str]:
    """Which of `tensors` and `work` differ between the variants.

    Variants are rivals because the user says so. A reader should still know where their tasks may not be alike.
    """
    if VARIANT not in section.varied:
        return []
    variants = [variant for bench in _definitions(section) for variant in (bench.get("variants") or {}).values()]
    tensors = {json.dumps((variant or {}).get("tensors") or {}, sort_keys=True) for variant in variants}
    differs = {"tensors": len(tensors) > 1, "work": _keeps_work(section, VARIANT) is False}
    return [name for name in differs if differs[name]]
