"""Writing out a commit, with its submodules, as a repository of its own that borrows the user's objects."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from runner.errors import ConfigError
from runner.plan.sources import hash_file
from runner.revisions.git import GitError, git

_SUBMODULE = "160000"
_WHOLE_TREE = ("core.sparseCheckout=false", "core.splitIndex=false", "index.sparse=false", "submodule.recurse=false")


def _git_folder(folder: Path, which: str = "--git-common-dir") -> Path:
    return Path(folder, git(folder, "rev-parse", which))


def _submodules(target: Path, commit: str) -> Iterator[tuple[str, str, str]]:
    """Each one's path, name and commit."""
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
    """`store` is the git folder that has the objects, and `working` the place of its working tree, if it has one."""
    source = (f"--git-dir={store}", f"--work-tree={target}")
    target.mkdir(parents=True, exist_ok=True)
    git(
        target,
        "init",
        "--quiet",
        "--template=",
        f"--object-format={git(target, *source, 'rev-parse', '--show-object-format')}",
    )
    own = target / ".git"
    (own / "objects/info/alternates").write_text(f"{store / 'objects'}\n")
    if (store / "shallow").is_file():
        shutil.copy(store / "shallow", own)
    # The user's repository does the reading, since it knows its filters and where to fetch what a partial clone lacks.
    settings = (word for setting in _WHOLE_TREE for word in ("-c", setting))
    index = {"GIT_INDEX_FILE": str(own / "index")}
    git(target, *source, *settings, "read-tree", "-u", "--reset", commit, env=index, is_long=True)
    (own / "HEAD").write_text(f"{commit}\n")
    tags = git(target, *source, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (own / "packed-refs").write_text(tags and f"{tags}\n", errors="surrogateescape")  # builds take versions from them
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
    _export(_git_folder(root).resolve(), root, commit, target, notice)


def uncommitted(root: Path, left_out: Path) -> list[Path]:
    """The files in which the working tree differs from its commit, without those that git ignores."""
    listed = git(root, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    paths: list[Path] = []
    for path in (root / entry[3:] for entry in listed.split("\0") if entry):
        if (path / ".git").exists():  # a submodule, which may be at another commit too
            paths += [
                *(path / name for name in git(path, "ls-files", "-z").split("\0") if name),
                *uncommitted(path, left_out),
            ]
        elif (
            not path.is_relative_to(left_out)
            and "__pycache__" not in path.parts
            and "-packages" not in str(path.relative_to(root))
        ):
            paths.append(path)
    return paths


def digest_of(paths: list[Path]) -> str:
    return hashlib.sha256(os.fsencode(repr([(str(path), hash_file(path)) for path in paths]))).hexdigest()[:12]


def lay_over(root: Path, paths: list[Path], target: Path) -> None:
    for path in paths:
        copy = target / path.relative_to(root)
        if not copy.is_dir() or copy.is_symlink():
            copy.unlink(missing_ok=True)
        if path.is_file() or path.is_symlink():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy, follow_symlinks=False)
            if not copy.is_symlink():
                copy.chmod(copy.stat().st_mode & 0o700)
