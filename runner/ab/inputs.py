"""The guard on inputs: `same` and `faster` are said only where both sides' calls got the same ones.

What the call is given must agree in full. What its code holds must agree where both sides have it under one name, and
may otherwise be added to or rearranged, since that is a change of the code.
"""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Any, NamedTuple

from runner.config.job import Job
from runner.plan.case import Case
from runner.results.definitions import definition
from runner.results.folder import Run
from runner.results.records import Input, Result, device_models
from runner.results.verdicts import Verdict
from runner.stats.verdict import with_remarks
from runner.units import abridged

ALL_INPUTS = "inputs"  # after --ignore, alone or as inputs.NAME
_SHOWN = 3
_CODE_KEYS = {"call", "source", "entry", "code", "kind"}
# These say where the code is, or how it is run and judged.
_NEUTRAL_KEYS = ("runtime", "measure", "check", "work", "metrics", "variants", "counters", "trace")


@dataclass(frozen=True)
class Expected:
    """How the inputs of two sides may differ, because the user has asked for it."""

    everything: bool = False
    held: bool = False  # the sides name different code
    values: str | None = None  # why random values cannot agree
    ignored: Collection[str] = ()  # the words after --ignore

    def ignores(self, name: str) -> bool:
        path = f"{ALL_INPUTS}.{name}"
        return any(path == word or path.startswith((f"{word}.", f"{word}[")) for word in self.ignored)


def names_inputs(word: str) -> bool:
    """Whether a word after --ignore is meant for inputs, and not for an axis."""
    return word.partition(".")[0] == ALL_INPUTS


def _why_values_differ(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """Name the first of the things that random values depend on in which the sides differ."""
    return next((f"the sides differ in {name}" for name in old if old[name] != new[name]), None)


def expected_in_ab(cases: Sequence[Case], jobs: Sequence[Job], ignored: Collection[str]) -> Expected:
    """Work out what the user has asked to differ. A definition that differs between revisions is nobody's request."""
    seeds, are_revisions = [job.config.seed for job in jobs], jobs[0].tree is not None
    dumps = (case.benchmark.model_dump(mode="json") for case in cases)
    is_one_folder = cases[0].benchmark.folder == cases[1].benchmark.folder
    old, new = (definition(dump, _NEUTRAL_KEYS, with_folders=is_one_folder) for dump in dumps)
    changed = {key for key in old | new if old.get(key) != new.get(key) and not fnmatch(key, "env.*PATH")}
    keys = set() if are_revisions else {key.partition(".")[0] for key in changed}
    sources = (
        {"seed": seed, "device": case.device_name or case.device, "runtime": case.benchmark.runtime.python}
        for case, seed in zip(cases, seeds, strict=True)
    )
    has_other_seed = not are_revisions and seeds[0] != seeds[1]  # a length may be drawn too
    has_other_axes = cases[0].axes != cases[1].axes and not (are_revisions and jobs[0].overrides == jobs[1].overrides)
    everything = has_other_axes or bool(keys - _CODE_KEYS) or has_other_seed
    return Expected(everything, bool(keys), _why_values_differ(*sources), ignored)


def expected_in_compare(old: tuple[Run, Result], new: tuple[Run, Result], ignored: Collection[str]) -> Expected:
    """Work out how two stored results may differ. Only an axis is asked for: their files may have been edited."""
    sources = (
        {
            "seed": run.info.config.get("seed"),
            "device": device_models(run.info.environment).get((result.host, result.device)),
            **{name: run.info.environment.get("versions", {}).get(name) for name in ("torch", "numpy")},
        }
        for run, result in (old, new)
    )
    return Expected(old[1].axes != new[1].axes, values=_why_values_differ(*sources), ignored=ignored)


class _Difference(NamedTuple):
    name: str
    text: str
    is_of_values: bool = False


class _Side:
    """One side's inputs, as far as they are the same in all its rounds."""

    def __init__(self, rounds: Sequence[Result]) -> None:
        described = [result.inputs for result in rounds if result.inputs]
        self.n_rounds = len(described)
        self.is_whole = all(description.is_whole for description in described)
        self.inputs: dict[str, Input] = {}
        self.unsteady: set[str] = set()  # in their values at least
        self.shapeless: set[str] = set()  # in their forms too
        for name, first in described[0].values.items() if described else ():
            seen = [description.values[name] for description in described if name in description.values]
            digests = {entry.digest for entry in seen}
            if len(seen) < len(described) or len({entry.form for entry in seen}) > 1:
                self.shapeless.add(name)
            if name in self.shapeless or len(digests - {None}) > 1:
                self.unsteady.add(name)
            digest = first.digest if len(digests) == 1 else None
            is_written = any(entry.is_written for entry in seen)
            self.inputs[name] = first.model_copy(update={"digest": digest, "is_written": is_written})

    def names(self, is_given: bool) -> list[str]:
        return [name for name, entry in self.inputs.items() if entry.is_given == is_given]

    def data_beyond(self, other: "_Side") -> dict[str, int]:
        """The bytes of each array that only this side's code holds, and that the calls only read."""
        own = {name: self.inputs[name] for name in self.names(is_given=False) if name not in other.inputs}
        return {name: entry.size_bytes for name, entry in own.items() if entry.size_bytes and not entry.is_written}


def _compare(old: _Side, new: _Side, old_name: str, name: str) -> Iterator[_Difference]:
    before, after = old.inputs[old_name], new.inputs[name]
    if old_name in old.shapeless or name in new.shapeless:
        return
    if before.form != after.form:
        yield _Difference(name, f"{name} is {before.form} in A and {after.form} in B")
    elif before.digest and after.digest and before.digest != after.digest:
        yield _Difference(name, f"{name} ({after.form}) has other values", is_of_values=True)


def _given_differences(old: _Side, new: _Side) -> Iterator[_Difference]:
    """Compare the arguments by name, or else in order. A buffer that only one side has, and writes to, is code."""
    before, after = ([name for name in side.names(is_given=True) if name not in side.shapeless] for side in (old, new))
    if set(before) == set(after):
        before = after
    elif len(before) != len(after):
        read = [
            [name for name in names if not side.inputs[name].is_written]
            for side, names in ((old, before), (new, after))
        ]
        if len(read[0]) != len(read[1]):
            for name in dict.fromkeys([*before, *after]):
                if name in before and name in after:
                    yield from _compare(old, new, name, name)
                elif name not in old.shapeless | new.shapeless:
                    yield _Difference(name, f"only {'A' if name in before else 'B'} gets {name}")
            return
        before, after = read
    for old_name, name in zip(before, after, strict=True):
        yield from _compare(old, new, old_name, name)


def _held_differences(old: _Side, new: _Side) -> Iterator[_Difference]:
    """Compare what the code holds. Arrays that have taken the place of others must be as large in all."""
    lost, gained = old.data_beyond(new), new.data_beyond(old)
    is_rearranged = bool(lost and gained)
    if is_rearranged and sum(gained.values()) < sum(lost.values()):
        sizes = [f"{abridged(list(data), _SHOWN)} of {sum(data.values()):,} bytes" for data in (lost, gained)]
        yield _Difference(next(iter(gained)), f"A holds {sizes[0]}, and B {sizes[1]}")
    for name in new.names(is_given=False):
        for difference in _compare(old, new, name, name) if name in old.inputs else ():
            # Arrays that are made in another order get other random values.
            if not (is_rearranged and difference.is_of_values and new.inputs[name].size_bytes):
                yield difference


def _unchecked(old: _Side, new: _Side, expected: Expected) -> Iterator[str]:
    """Say what could not be compared."""
    if unsteady := sorted(old.unsteady | new.unsteady):
        yield f"not compared, as it differs from round to round: {abridged(unsteady, _SHOWN)}"
    if opaque := [f"{name} ({entry.form})" for name, entry in new.inputs.items() if entry.is_opaque]:
        yield f"not compared, as its contents cannot be read: {abridged(opaque, _SHOWN)}"
    for label, data in (("A", old.data_beyond(new)), ("B", new.data_beyond(old))):
        if data and not expected.held:
            yield f"only {label} holds {abridged(list(data), _SHOWN)}"
    if not (old.is_whole and new.is_whole):
        yield "the inputs are too many to compare them all"


def _listed(differences: Sequence[_Difference]) -> str:
    return abridged([difference.text for difference in differences], _SHOWN)


def _covering_word(names: Sequence[str]) -> str:
    """The narrowest word after --ignore that covers all these inputs."""
    path = f"{ALL_INPUTS}.{names[0]}"
    words = (path[: end.start()] for end in re.finditer(r"[.\[]|$", path))
    return max((word for word in words if all(map(Expected(ignored=[word]).ignores, names))), key=len)


def changed_forms(old_rounds: Sequence[Result], new_rounds: Sequence[Result]) -> str | None:
    """Name the inputs of a case that differ between two runs in shape, type or length."""
    old, new = _Side(old_rounds), _Side(new_rounds)
    differences = [*_given_differences(old, new), *_held_differences(old, new)] if old.n_rounds and new.n_rounds else []
    return _listed([difference for difference in differences if not difference.is_of_values]) or None


def got_other_arguments(old_rounds: Sequence[Result], new_rounds: Sequence[Result]) -> bool:
    """Whether a case's arguments or declared tensors differ in any way between two runs."""
    old, new = _Side(old_rounds), _Side(new_rounds)
    return bool(old.n_rounds and new.n_rounds and list(_given_differences(old, new)))


def allow_for_inputs(
    verdict: Verdict, old_rounds: Sequence[Result], new_rounds: Sequence[Result], expected: Expected
) -> Verdict:
    """Fail a case whose sides got different inputs, unless it is `slower` anyway, and say what was not compared."""
    if verdict.verdict == "failed":
        return verdict
    old, new = _Side(old_rounds), _Side(new_rounds)
    if lacking := [label for label, side in (("A", old), ("B", new)) if not side.n_rounds]:
        return with_remarks(verdict, [f"the inputs were not compared, as side {lacking[0]} has no record of them"])
    differences = [*_given_differences(old, new), *(() if expected.held else _held_differences(old, new))]
    if expected.everything:
        of_forms = [difference for difference in differences if not difference.is_of_values]
        return with_remarks(verdict, [f"the inputs differ as the sides ask: {_listed(of_forms)}"] if of_forms else [])
    remarks = list(_unchecked(old, new, expected))
    if ignored := [difference for difference in differences if expected.ignores(difference.name)]:
        remarks.append(f"ignored: {_listed(ignored)}")
    differences = [difference for difference in differences if difference not in ignored]
    if expected.values and any(difference.is_of_values for difference in differences):
        remarks.append(f"the inputs' values were not compared, as {expected.values}")
        differences = [difference for difference in differences if not difference.is_of_values]
    if not differences:
        return with_remarks(verdict, remarks)

    problem = f"the sides got different inputs: {_listed(differences)}"
    if verdict.verdict == "slower":
        return with_remarks(verdict, [problem, *remarks])
    if max(old.n_rounds, new.n_rounds) == 1 and all(difference.is_of_values for difference in differences):
        doubt = f"{problem}. One round cannot tell whether that is by chance. Measure with rounds=2 or more"
        return with_remarks(replace(verdict, verdict="inconclusive", detectable=None), [doubt, *remarks])
    word = shlex.quote(_covering_word([difference.name for difference in differences]))
    cure = f"Change the inputs apart from the code, or pass --ignore {word} if the times are still comparable"
    return Verdict(verdict.case, verdict.device, "failed", reason=f"{problem}. {cure}")
