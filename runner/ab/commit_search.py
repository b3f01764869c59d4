"""The search of a bisection: which commits to compare, so as to find the one that brought a slowdown.

A commit is compared only with one of its ancestors. One that lacks the other's changes could be slower for that alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runner.ab.git import Repository, git

Judge = Callable[[str, str], bool | None]  # whether the second commit is slower than the first; None if not known


@dataclass(frozen=True)
class Finding:
    """Where a search has ended."""

    commits: list[str]  # that may have brought the slowdown, the oldest first
    parent: str | None = None  # that the one commit has been confirmed against
    doubt: str | None = None  # why no commit is named, if none is


class CommitSearch:
    """A search through one repository. `confirm` makes a new comparison, and `judge` may cut one short."""

    def __init__(self, repository: Repository, judge: Judge, confirm: Judge) -> None:
        self._repository = repository
        self._judge = judge
        self._confirm = confirm

    def find(self, base: str, slow: str) -> Finding:
        """Find a commit that is slower than its parent, given that `slow` is slower than its ancestor `base`."""
        before, after, is_adjacent = self._halve(self._line(base, slow))
        if not is_adjacent:
            return self._among(before, after, "the others in this range do not build, fail, or gave no verdict")
        # A new comparison, since the search has chosen this commit for having looked slow.
        if not self._confirm(before, after):
            doubt = f"the search led to {after[:12]}, but that is not shown to be slower than its parent"
            return self._among(base, slow, f"{doubt}. The slowdown may have come in several small steps")
        return self._enter_branches(before, after)

    def _line(self, base: str, tip: str) -> list[str]:
        """The commits from `base` to `tip`. The way back takes the first of a commit's parents that has `base`."""
        listed = self._git("rev-list", "--ancestry-path", "--parents", tip, f"^{base}")
        parents = {commit: rest for commit, *rest in map(str.split, listed.splitlines())}
        line = [tip]
        while line[-1] != base:
            line.append(next(parent for parent in parents[line[-1]] if parent == base or parent in parents))
        return line[::-1]

    def _halve(self, line: Sequence[str]) -> tuple[str, str, bool]:
        """Narrow a line to a commit that is not slow and a later one that is. Also tell whether none is between."""
        low, high = 0, len(line) - 1
        passed_over = set[int]()
        while untried := [index for index in range(low + 1, high) if index not in passed_over]:
            index = untried[len(untried) // 2]
            is_slow = self._judge(line[0], line[index])
            if is_slow is None:
                passed_over.add(index)
            elif is_slow:
                high = index
            else:
                low = index
        return line[low], line[high], high == low + 1

    def _enter_branches(self, before: str, commit: str) -> Finding:
        """Look into each branch that a slow commit has merged. It is to blame itself if none of them got slower."""
        is_certain = True
        for tip in self._repository.parents(commit):
            if self._repository.is_ancestor(tip, before):
                continue
            forks = self._forks(before, tip)
            # With several, each lacks changes that both parents have, and those can hide a slowdown.
            is_certain &= len(forks) == 1
            for fork in forks:
                is_slow = self._judge(fork, tip)
                is_certain &= is_slow is not None
                if is_slow:
                    finding = self.find(fork, tip)
                    if finding.doubt and len(forks) == 1:
                        return finding
                    if not finding.doubt and not self._repository.is_ancestor(finding.commits[0], before):
                        return finding
        if is_certain:
            return Finding([commit], parent=before)
        doubt = f"the merge {commit[:12]} is slower than its parent, but its branch cannot be compared with its start"
        return self._among(before, commit, doubt)

    def _forks(self, one: str, other: str) -> list[str]:
        """The merge bases of two commits, of which unrelated histories have none."""
        # `A...B` stands for both and, each after a caret, their merge bases.
        return [word[1:] for word in self._git("rev-parse", f"{one}...{other}").split() if word.startswith("^")]

    def _among(self, good: str, slow: str, doubt: str) -> Finding:
        return Finding(self._git("rev-list", "--date-order", "--reverse", slow, f"^{good}").split(), doubt=doubt)

    def _git(self, *words: str) -> str:
        return git(self._repository.root, *words)
