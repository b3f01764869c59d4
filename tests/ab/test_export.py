"""Checkouts of a commit, in each of git's formats for references."""

import subprocess

import pytest

from runner.ab.export import export
from runner.results.environment import git_state
from tests.support.repositories import git


def repository(folder, ref_format):
    folder.mkdir()
    git(folder, "init", *(["--ref-format=reftable"] if ref_format == "reftable" else []))
    (folder / "file").write_text(folder.name)
    git(folder, "add", ".")
    git(folder, "commit", "--message=The first")
    git(folder, "tag", "--annotate", f"{folder.name}/größe-1", "--message=A release")
    return folder


@pytest.mark.parametrize(
    ("ref_format", "default"),
    [("files", None), ("reftable", None), ("files", "variable"), ("reftable", "variable"), ("files", "setting")],
)
def test_a_checkout_and_its_submodule_keep_head_and_tags(tmp_path, monkeypatch, ref_format, default):
    has_reftable = not subprocess.run(["git", "init", "-q", "--ref-format=reftable", tmp_path / "try"]).returncode
    if not has_reftable and (ref_format == "reftable" or default):
        pytest.skip("needs git 2.45")
    root, inner = repository(tmp_path / "outer", ref_format), repository(tmp_path / "inner", ref_format)
    if default == "variable":
        monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")
    if default == "setting":
        (tmp_path / "settings").write_text("[init]\ndefaultRefFormat = reftable")
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "settings"))
    git(root, "submodule", "add", str(inner), "inner")
    git(root, "commit", "--message=The second")
    commit, description = git(root, "rev-parse", "HEAD"), git(root, "describe")
    git(root, "commit", "--allow-empty", "--message=The third")

    export(root, commit, checkout := tmp_path / "checkout", print)
    assert git(checkout, "describe", "--dirty") == description
    assert git(checkout / "inner", "describe", "--dirty") == "inner/größe-1"
    assert git_state(checkout).items() >= {"git_commit": commit, "git_dirty": False}.items()
