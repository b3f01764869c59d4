"""Where a repository lies has no bearing on whose code a side runs."""

import pytest

from tests.support.repositories import git

WORK = "import time\n\ndef work():\n    time.sleep({})\n"


@pytest.mark.parametrize(
    ("place", "package"), [("ml-packages/project", "lib"), ("project", "my-packages"), ("site-packages/project", "lib")]
)
def test_a_slowdown_is_found_under_a_folder_that_is_named_like_pythons(measure, kernrig, monkeypatch, place, package):
    root = kernrig.write(f"{place}/b.yaml", f"{{kind: python, call: '{package}/f.py:work'}}").parent
    kernrig.write(f"{place}/{package}/f.py", "from helper import work")
    kernrig.write(f"{place}/helper.py", WORK.format(0.0001))
    git(root, "init")
    git(root, "add", "--all")
    git(root, "commit", "--message=Fast")
    kernrig.write(f"{place}/helper.py", WORK.format(0.01))
    monkeypatch.chdir(root)

    (verdict,) = measure("ab", "git:HEAD", ".", "b.yaml", code=1).verdicts
    assert (verdict.verdict, verdict.reason) == ("slower", None)
