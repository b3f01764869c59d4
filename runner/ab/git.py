"""Git: asking the user's repository, which is never changed."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import ConfigError
from runner.launch.runtime import under_keeper

# A hook of git's has these set for the repository that runs it.
_OF_ONE_REPOSITORY = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_PREFIX",
    "GIT_OBJECT_DIRECTORY",
)


class GitError(ConfigError):
    """Git failed. The message has what it printed."""


def plain_environment() -> dict[str, str]:
    """This process's environment, without the variables that tie git to one repository."""
    return {name: value for name, value in os.environ.items() if name not in _OF_ONE_REPOSITORY}


def git(
    folder: Path, *words: str | Path, feed: str = "", env: Mapping[str, str] | None = None, is_long: bool = False
) -> str:
    """Run git in `folder`, with `feed` as its input, and return its output.

    `is_long` is for a command that can run filters or fetch, which must not go on once kernrig has ended.
    """
    command = ["git", "--no-optional-locks", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", *words]
    if is_long:
        command = under_keeper(command)
    try:
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        variables = {**plain_environment(), **(env or {})}
        with subprocess.Popen(command, cwd=folder, env=variables, **pipes) as process:
            try:
                output, errors = process.communicate(os.fsencode(feed))
            finally:
                process.terminate()
    except OSError as error:
        raise GitError(f"cannot run git: {error.strerror}") from None
    if process.returncode:
        raise GitError(f"git failed in {folder}: {errors.decode(errors='replace').strip()}")
    return os.fsdecode(output).removesuffix("\n")


@dataclass(frozen=True)
class Repository:
    """The repository whose working tree is at `root`."""

    root: Path

    @classmethod
    def holding(cls, folder: Path) -> "Repository":
        """Find the repository that `folder` lies in."""
        try:
            return cls(Path(git(folder, "rev-parse", "--show-toplevel")).resolve())
        except GitError as error:
            if "not a git repository" not in str(error):
                raise
            raise ConfigError(f"{folder} is in no git repository, so it has no revisions") from None

    def is_shallow(self) -> bool:
        return git(self.root, "rev-parse", "--is-shallow-repository") == "true"

    def find(self, revision: str) -> str | None:
        """The full hash of a revision, or None if the repository lacks it."""
        try:
            return git(self.root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        except GitError:
            return None

    def _how_to_get(self, revision: str) -> str:
        """Advice on a revision that the repository lacks."""
        remotes = git(self.root, "remote").split()
        remote = "origin" if "origin" in remotes or not remotes else remotes[0]
        if self.find(f"{remote}/{revision}"):
            return f"Did you mean git:{remote}/{revision}?"
        if not self.is_shallow():
            return "See `git branch --all` and `git tag`."
        name = revision.removeprefix(f"{remote}/")
        is_relative = any(sign in name for sign in "~^@")
        is_hash = set(name) <= set("0123456789abcdef")
        if is_relative or is_hash:
            branches = f"'+refs/heads/*:refs/remotes/{remote}/*'"
            return f"It is a shallow clone. Mend that with: git fetch --unshallow {remote} {branches}"
        local = f"refs/remotes/{revision}" if name != revision else name
        return f"It is a shallow clone. Mend that with: git fetch --depth=1 {remote} {name}:{local}"

    def commit(self, revision: str) -> str:
        """The full hash of a revision that must exist."""
        if not (commit := self.find(revision)):
            raise ConfigError(f"{self.root} has no revision '{revision}'. {self._how_to_get(revision)}")
        return commit

    def subject(self, commit: str) -> str:
        return git(self.root, "log", "-1", "--no-show-signature", "--format=%h %s", commit)

    def parents(self, commit: str) -> list[str]:
        return git(self.root, "rev-parse", f"{commit}^@").split()

    def merge_base(self, one: str, other: str) -> str | None:
        """The latest commit that both have, if the repository holds one."""
        try:
            return git(self.root, "merge-base", one, other)
        except GitError:
            return None

    def is_ancestor(self, older: str, newer: str) -> bool:
        return not git(self.root, "rev-list", "-1", older, f"^{newer}")

    def ends_of_range(self, older: str, newer: str) -> tuple[str, str]:
        """The full hashes of two revisions, of which the first must come before the second."""
        first, last = self.commit(older), self.commit(newer)
        if first == last or not self.is_ancestor(first, last):
            cure = " It is a shallow clone; mend that with: git fetch --unshallow" if self.is_shallow() else ""
            raise ConfigError(f"{older} does not come before {newer} in its history.{cure}")
        return first, last
