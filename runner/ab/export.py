"""Writing a commit out as a repository of its own, with its submodules."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from runner.ab.git import GitError, git
from runner.errors import ConfigError

_SUBMODULE = "160000"  # the mode of its entry in a tree
_WHOLE_TREE = ("core.sparseCheckout=false", "core.splitIndex=false", "index.sparse=false", "submodule.recurse=false")


def _git_folder(folder: Path, which: str = "--git-common-dir") -> Path:
    return Path(folder, git(folder, "rev-parse", which))


def _submodules(target: Path, commit: str) -> Iterator[tuple[str, str, str]]:
    """Yield the path, the name and the commit of each submodule."""
    names = {}
    with contextlib.suppress(GitError):
        listed = git(target, "config", "-z", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$")
        pairs = (entry.partition("\n") for entry in listed.split("\0") if entry)
        names = {path: key.removeprefix("submodule.").removesuffix(".path") for key, _, path in pairs}
    for entry in git(target, "ls-tree", "-r", "-z", commit).split("\0"):
        if entry.startswith(_SUBMODULE):
            facts, _, path = entry.partition("\t")
            yield path, names.get(path, path), facts.split()[2]


def _export(store: Path, working: Path, commit: str, target: Path, notice: Callable[[str], None]) -> None:
    """Write out a commit of one repository, and then its submodules.

    `store` is the git folder that has the objects, and `working` the place of its working tree, if it has one.
    """
    source = (f"--git-dir={store}", f"--work-tree={target}")
    target.mkdir(parents=True, exist_ok=True)
    object_format = git(target, *source, "rev-parse", "--show-object-format")
    git(target, "init", "--quiet", "--template=", f"--object-format={object_format}")
    own = target / ".git"
    (own / "objects/info/alternates").write_text(f"{store / 'objects'}\n")
    if (store / "shallow").is_file():
        shutil.copy(store / "shallow", own)
    # The user's repository does the reading, since it knows its filters and where to fetch what a partial clone lacks.
    settings = (word for setting in _WHOLE_TREE for word in ("-c", setting))
    index = {"GIT_INDEX_FILE": str(own / "index")}
    git(target, *source, *settings, "read-tree", "-u", "--reset", commit, env=index, is_long=True)
    # Builds take their versions from the tags.
    tags = git(target, *source, "for-each-ref", "--format=create %(refname) %(objectname)", "refs/tags")
    updates = "".join(f"{line}\n" for line in (f"update HEAD {commit}", *tags.split("\n")) if line)
    git(target, "-c", "core.logAllRefUpdates=false", "update-ref", "--no-deref", "--stdin", feed=updates)
    git(target, "pack-refs", "--all")
    for path, name, wanted in _submodules(target, commit):
        inner = _git_folder(working / path) if (working / path / ".git").exists() else store / "modules" / name
        if not inner.is_dir():
            notice(f"note: the submodule {path} is not set up, so it is empty. See `git submodule update --init`")
            continue
        try:
            git(target, f"--git-dir={inner}", f"--work-tree={target}", "cat-file", "-e", f"{wanted}^{{commit}}")
        except GitError:
            cure = f"git --git-dir={inner} fetch origin {wanted}"
            raise ConfigError(f"the submodule {path} lacks the commit {wanted[:12]}. Mend that with: {cure}") from None
        _export(inner, working / path, wanted, target / path, notice)


def export(root: Path, commit: str, target: Path, notice: Callable[[str], None]) -> None:
    """Write out a commit, with its submodules, as a repository of its own that borrows the user's objects."""
    _export(_git_folder(root).resolve(), root, commit, target, notice)
