"""A repository's working tree, and the checkout of a revision that stands in for it."""

import os
from dataclasses import dataclass
from pathlib import Path

from runner.installed import OWN_FOLDERS, package_folder

# These list the files that a checkout has for one command only.
BORROWED = ".git/kernrig-borrowed"  # from the working tree
RENAMED = ".git/kernrig-renamed"  # its own, under the names that they were given later


def moved(path: str, source: str, target: str) -> str | None:
    """Return the place under `target` that `path` has under `source`, or None if it is not under `source`."""
    for spelling in (os.path.abspath(path), os.path.realpath(path)):
        if Path(spelling).is_relative_to(source):
            return str(Path(target, Path(spelling).relative_to(source)))
    return None


@dataclass(frozen=True)
class Tree:
    """Where a side of `ab` takes the files of a repository from."""

    root: str
    checkout: str  # the root itself, for the working tree
    import_roots: tuple[str, ...] = ()  # the folders under the root that hold its packages

    def in_checkout(self, path: str) -> str | None:
        """Map a path of the working tree into the checkout. None for any other path, and for installed packages."""
        if self._is_in_environment(path) or moved(path, self.checkout, self.checkout):
            return None
        return moved(path, self.root, self.checkout)

    def _is_in_environment(self, path: str) -> bool:
        """Whether a path is installed inside the working tree. Packages that the revision has too are its own code."""
        packages = package_folder(os.path.abspath(path))
        if not packages or not (counterpart := moved(packages, self.root, self.checkout)):
            return False
        return packages in OWN_FOLDERS or not os.path.isdir(counterpart)

    def in_working_tree(self, path: str) -> str | None:
        """Map a path of the checkout into the working tree. None for any other path."""
        return None if self.root == self.checkout else moved(path, self.checkout, self.root)

    def is_borrowed(self, path: str) -> bool:
        """Whether a file is the working tree's, where it lies or as a copy in the checkout."""
        listed = Path(self.checkout, BORROWED)
        return bool(self.in_checkout(path)) or (listed.is_file() and path in listed.read_text().split("\0"))

    def owns(self, path: str) -> bool:
        """Whether a file is the revision's own."""
        return bool(moved(path, self.checkout, self.checkout)) and not self.is_borrowed(path)

    def name_of(self, path: str) -> str:
        """The path relative to the repository, where it lies in that."""
        return moved(path, self.checkout, "") or moved(path, self.root, "") or path
