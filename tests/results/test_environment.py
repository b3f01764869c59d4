"""The commit that a run records."""

import json
import os
import subprocess

import pytest

from runner.results.environment import git_state
from tests.support.repositories import git


@pytest.fixture
def checkout(kernrig, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    kernrig.write("sub/b.yaml", "{kind: python, call: time.time}")
    kernrig.write(".gitattributes", "* filter=spy")
    git(kernrig.folder, "init")
    git(kernrig.folder, "add", ".")
    git(kernrig.folder, "commit", "-m", "first")
    return kernrig.folder


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_checkout_gives_its_commit_and_runs_none_of_its_programs(checkout):
    commit = git(checkout, "rev-parse", "HEAD")
    for setting in ("core.fsmonitor", "filter.spy.clean"):
        git(checkout, "config", setting, f"touch {checkout}/ran; cat")
    subprocess.run(["chown", "-R", "12345", checkout], check=True)
    assert git_state(checkout / "sub") == {"git_commit": commit, "git_dirty": False, "git_folder": str(checkout)}
    (checkout / "sub/b.yaml").write_text("{kind: python, call: time.tome}")
    assert git_state(checkout / "sub") == {"git_commit": commit, "git_dirty": True, "git_folder": str(checkout)}
    assert not (checkout / "ran").exists()


def test_where_git_cannot_answer_the_run_says_why(checkout, kernrig):
    (checkout / ".git/index").write_text("damaged")
    kernrig.quick("sub/b.yaml")
    environment = json.loads((kernrig.latest / "run.json").read_text())["environment"]
    assert "git_commit" not in environment and "index" in environment["git_problem"]
    assert "no commit is recorded" in kernrig.last.stderr


def test_outside_a_repository_there_is_nothing_to_say(tmp_path):
    assert git_state(tmp_path) == {}
