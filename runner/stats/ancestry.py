"""Which measured commits descend from which, and the chains in which their runs may be compared."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple


class Branch(NamedTuple):
    """A chain of commits, each an ancestor of the next. An earlier branch has the `shared` ones as its own."""

    shared: list[str]
    own: list[str]


class Ancestry:
    """The measured commits that a repository has.

    `subjects` has those commits. `parents` has them and all their ancestors, each after its parents. A set of measured
    commits is an integer here, with a bit for each.
    """

    def __init__(self, subjects: Mapping[str, str], parents: Mapping[str, Sequence[str]]) -> None:
        self.subjects = subjects
        self._parents = parents
        self._commits = [commit for commit in parents if commit in subjects]
        self.order = {commit: number for number, commit in enumerate(self._commits)}
        self._ancestors: dict[str, int] = {}
        self._first_ancestors: dict[str, int] = {}  # those along first parents
        for commit, own_parents in parents.items():
            self._ancestors[commit] = self._first_ancestors[commit] = 0
            for parent in own_parents:
                self._ancestors[commit] |= self._ancestors[parent] | self._bit(parent)
            for parent in own_parents[:1]:
                self._first_ancestors[commit] = self._first_ancestors[parent] | self._bit(parent)

    def _bit(self, commit: str) -> int:
        return 1 << self.order[commit] if commit in self.order else 0

    def is_ancestor(self, older: str | None, newer: str | None) -> bool:
        """Whether `older` is known to come before `newer`. No commit is its own ancestor."""
        return bool(older and newer and self._ancestors.get(newer, 0) & self._bit(older))

    def is_only_parent(self, older: str | None, newer: str | None) -> bool:
        return list(self._parents.get(newer or "", ())) == [older]

    def count_roots(self) -> int:
        """Count the measured commits that have no measured ancestor."""
        return sum(not self._ancestors[commit] for commit in self._commits)

    def _newest_first(self, commits: int) -> Iterable[str]:
        while commits:
            number = commits.bit_length() - 1
            yield self._commits[number]
            commits ^= 1 << number

    def _predecessor(self, commit: str, among: int) -> str | None:
        """The nearest ancestor among these. A merged branch counts if it has all that the first parents offer."""
        first = next(iter(self._newest_first(self._first_ancestors[commit] & among)), None)
        for ancestor in self._newest_first(self._ancestors[commit] & among):
            if first in (None, ancestor) or self.is_ancestor(first, ancestor):
                return ancestor
        return None

    def branches(self, commits: Collection[str]) -> list[Branch]:
        """Split commits into branches, so that each is the own of exactly one. The longest chain comes first."""
        among = sum(map(self._bit, set(commits)))
        predecessors = {commit: self._predecessor(commit, among) for commit in self._newest_first(among)}
        lengths: dict[str | None, int] = {None: 0}
        for commit in reversed(predecessors):
            lengths[commit] = lengths[predecessors[commit]] + 1
        branches: list[Branch] = []
        taken = set[str]()
        for tip in sorted(predecessors, key=lambda commit: -lengths[commit]):
            if tip not in taken:
                chain = [tip]
                while predecessor := predecessors[chain[-1]]:
                    chain.append(predecessor)
                chain.reverse()
                shared = sum(commit in taken for commit in chain)
                branches.append(Branch(chain[:shared], chain[shared:]))
                taken.update(chain)
        return branches
