"""Whether the two sides of a duel ran the code and did the work that were meant."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from runner.ab.case_pair import CasePair
from runner.ab.loaded_sources import (
    Trees,
    differing_files,
    differs,
    dropped_files,
    may_be_read,
    never_loaded,
    strayed,
    strayed_from,
    trees_of,
)
from runner.config.fields import PathTo
from runner.config.job import Job
from runner.config.paths import texts_of
from runner.plan.case import Case
from runner.results.records import Result
from runner.stats.verdict import OF_THE_CODE, caveats
from runner.trees import Tree
from runner.units import abridged

IDENTICAL = "both sides run the same code with the same settings"


def weigh_warnings(contest: CasePair, firsts: Sequence[Result]) -> None:
    for side, first in zip("AB", firsts, strict=True):
        for code, text in zip(first.warning_codes, first.warnings, strict=True):
            if code == "remembers":
                contest.fail(f"side {side} is {text}")
        contest.remarks += caveats(side, [first], OF_THE_CODE)


def weigh_folders(contests: Sequence[CasePair]) -> list[CasePair]:
    """A verdict of `same` must not come from having measured one version twice. Gives the cases where it would."""
    identical: list[tuple[CasePair, list[str]]] = []
    differing = cache(differing_files)
    for contest in contests:
        old, new = contest.ran
        trees = trees_of(old.case, new.case)
        if trees and (problem := strayed(trees, contest.ran)):
            contest.fail(f"{problem}. Put the side's folder in env.PYTHONPATH, or beside the YAML")
        elif old.is_same_as(new):
            names = differing(trees, mentioned := new.mentioned()) if trees else []
            if not (names and may_be_read(names, mentioned)):
                identical.append((contest, names))
    for contest, names in identical:
        if names and len(identical) == len(contests):
            cure = "If an installed copy was used, set env.PYTHONPATH for each side"
            contest.fail(f"{IDENTICAL}. Their folders differ in {abridged(names, 3)}, which neither loaded. {cure}")
    return [contest for contest, _ in identical]


def _novelty(contest: CasePair, old: Tree, new: Tree, dropped: Sequence[str]) -> str | None:
    """Why `same` would say nothing of side A's code, if that is so. It may be in one of `dropped`."""
    own, others = (
        [path for path in ran.files if tree.owns(path) and os.path.isfile(path) and os.path.getsize(path)]
        for tree, ran in zip((old, new), contest.ran, strict=True)
    )
    if others and not own:
        return "side A has none of its code"
    unused = [name for name in dropped if name not in map(old.name_of, own)]
    return f"side A's code may be in {abridged(unused, 3)}, which it did not load" if unused else None


def _changed_configs(job: Job, old: Tree, checkouts: Trees) -> list[str]:
    paths = [*(file.path for _, file in job.origins.files), *job.point_files]
    names = {old.name_of(str(path)) for path in paths if Path(path).is_relative_to(old.root)}
    return sorted(name for name in names if differs(checkouts, name))


def lacks_function(case: Case, result: Result) -> bool:
    """Whether a revision failed only because the function that the case times was added to its file later."""
    timed = {
        text.rpartition(":")[2] for key, to, text in texts_of(case.benchmark) if to is PathTo.FUNCTION and len(key) == 1
    }
    lacked = re.match(r"AttributeError: module '[^']+' has no attribute '(\w+)'", result.reason or "")
    return lacked is not None and lacked[1] in timed


def weigh_revisions(
    contests: Sequence[CasePair], jobs: Sequence[Job], notice: Callable[[str], None], is_bisecting: bool
) -> list[CasePair]:
    """Likewise. Two revisions may well differ only in what has no bearing on a case."""
    old, new = (job.tree for job in jobs)
    assert old and new
    checkouts = Path(old.checkout), Path(new.checkout)
    differing, dropped = cache(differing_files), cache(dropped_files)
    configs = _changed_configs(jobs[0], old, checkouts)
    for contest in contests:
        borrowed: list[set[str]] = []
        for side, tree, ran in zip("AB", (old, new), contest.ran, strict=True):
            if problem := strayed_from(tree, ran):
                contest.fail(f"side {side} {problem}")
            borrowed.append(names := {tree.name_of(path) for path in ran.files if tree.is_borrowed(path)})
            if names:
                contest.remarks.append(f"side {side} lacks {abridged(sorted(names), 5)}, so the working tree's is used")
        # A file that was lent to side A alone may be a renamed one, which git knows only while half of it is left.
        lent = frozenset(borrowed[0] - borrowed[1])
        contest.novelty = _novelty(contest, old, new, dropped(checkouts, lent) if lent else [])
        if configs:
            contest.remarks.append(f"the revisions differ in {abridged(configs, 3)}, but both use the working tree's")
        # A commit of a branch that began before the code existed would seem as slow as the working tree.
        if is_bisecting and (lacked := borrowed[1] - borrowed[0]):
            contest.fail(f"it lacks {abridged(sorted(lacked), 3)}")
        changed = differing(checkouts, frozenset())
        if contest.open and (unused := never_loaded(changed, contest.ran)):
            cure = "Build each revision with --build, or name the folder of its package in env.PYTHONPATH"
            contest.fail(
                f"the revisions differ in {abridged(unused, 3)}, but both sides ran one build or installed copy. {cure}"
            )
    for remark in dict.fromkeys(each for contest in contests for each in contest.remarks if "working tree's" in each):
        notice(f"note: {remark}")
    return [contest for contest in contests if contest.open and contest.ran[0].is_same_as(contest.ran[1])]
