"""Where a repository lies has no bearing on whose code a side runs."""

import shutil

import pytest

from tests.support.repositories import git

WORK = "import time\n\ndef work():\n    time.sleep({})\n"


def remarks_on_code(verdict):
    """A verdict's remarks, without the sides' warnings, which a busy machine brings."""
    return [part for part in (verdict.reason or "").split("; ") if part and not part.startswith(("side A:", "side B:"))]


def commit_fast_then_slow_down(root, name):
    (root / name).write_text(WORK.format(0.0001))
    git(root, "init")
    git(root, "add", "--all")
    git(root, "commit", "--message=Fast")
    (root / name).write_text(WORK.format(0.01))


@pytest.mark.parametrize(
    ("place", "package"), [("ml-packages/project", "lib"), ("project", "my-packages"), ("site-packages/project", "lib")]
)
def test_a_slowdown_is_found_under_a_folder_that_is_named_like_pythons(measure, kernrig, monkeypatch, place, package):
    root = kernrig.write(f"{place}/b.yaml", f"{{kind: python, call: '{package}/f.py:work'}}").parent
    kernrig.write(f"{place}/{package}/f.py", "from helper import work")
    commit_fast_then_slow_down(root, "helper.py")
    monkeypatch.chdir(root)

    (verdict,) = measure("ab", "git:HEAD", ".", "b.yaml", code=1).verdicts
    assert (verdict.verdict, remarks_on_code(verdict)) == ("slower", [])


def slow_down(kernrig, monkeypatch, folder):
    """A repository whose package lies in `folder`, and is a hundred times slower in the working tree."""
    root = kernrig.write("project/b.yaml", "{kind: python, call: 'b.py:work'}").parent
    kernrig.write("project/b.py", "from subject.core import work")
    kernrig.write(f"project/{folder}/subject/__init__.py", "")
    commit_fast_then_slow_down(root, f"{folder}/subject/core.py")
    monkeypatch.chdir(root)
    return root


@pytest.mark.parametrize("more", [[], ["--build", "true"]])
def test_a_tracked_folder_of_packages_is_the_revisions_own(measure, kernrig, monkeypatch, more):
    root = slow_down(kernrig, monkeypatch, "third/site-packages")
    finished = measure("ab", "git:HEAD", ".", "b.yaml", f"env.PYTHONPATH={root}/third/site-packages", *more, code=1)
    assert [(verdict.verdict, remarks_on_code(verdict)) for verdict in finished.verdicts] == [("slower", [])]


@pytest.mark.parametrize("folder", ["copy", "site-packages"])
def test_one_copy_without_metadata_on_both_sides_fails(measure, kernrig, monkeypatch, folder):
    root = slow_down(kernrig, monkeypatch, "python")
    shutil.copytree(root / "python", kernrig.folder / folder)
    (verdict,) = measure("ab", "git:HEAD", ".", "b.yaml", f"env.PYTHONPATH={kernrig.folder / folder}", code=1).verdicts
    assert verdict.verdict == "failed" and "python/subject/core.py, but side A ran the copy" in verdict.reason


def test_a_link_from_the_checkout_into_the_working_tree_is_redirected(measure, kernrig, monkeypatch):
    root = slow_down(kernrig, monkeypatch, "real")
    (root / "subject").symlink_to(root / "real/subject")
    git(root, "add", "subject")
    git(root, "commit", "--message=Link")
    (verdict,) = measure("ab", "git:HEAD", ".", "b.yaml", code=1).verdicts
    assert verdict.verdict == "slower"
