"""A repository's working tree, and the checkout that stands in for it."""

import os
from dataclasses import dataclass
from pathlib import Path

_ENDS_OF_A_NAME = ("", "/", os.pathsep, " ")


def name_under(path: str | Path, folder: str | Path) -> str | None:
    """The name that `path` has in `folder`, or None if it lies elsewhere. Links are not followed."""
    return str(Path(path).relative_to(folder)) if Path(path).is_relative_to(folder) else None


@dataclass(frozen=True)
class Tree:
    """Where a side takes the files of a repository from."""

    root: str
    checkout: str
    import_roots: tuple[str, ...] = ()  # the folders under the root that hold its packages

    def in_checkout(self, path: str) -> str | None:
        """Map a path of the working tree into the checkout.

        Any other path gives None, and so does one that the checkout only links to, such as a Python environment.
        """
        for spelling in (os.path.abspath(path), os.path.realpath(path)):
            if name_under(spelling, self.checkout):
                break
            if name := name_under(spelling, self.root):
                place = str(Path(self.checkout, name))
                return None if os.path.realpath(place) == os.path.realpath(path) else place
        return None

    def relocated(self, text: str) -> str:
        """Map the paths in a text, such as a compiler's option or the value of a variable."""
        relocated, *rests = text.split(self.root)
        for rest in rests:
            path = self.root + rest.partition(os.pathsep)[0]
            is_mapped = rest[:1] in _ENDS_OF_A_NAME and (rest[:1] != "/" or self.in_checkout(path))
            relocated += (self.checkout if is_mapped else self.root) + rest
        return relocated
