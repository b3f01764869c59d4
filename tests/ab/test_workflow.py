"""The example workflow for GitHub Actions: actionlint reads it, and its shell steps run in a real repository."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.repositories import git
from tests.support.shipped import ROOT

TEXT = (ROOT / "examples/github_workflow.yml").read_text()
JOBS = yaml.safe_load(TEXT)["jobs"]
LIB = "import time\n\ndef work():\n    time.sleep({})\n"
# It stands in for `gh api`, and keeps the comments of pull request 7 in a file.
GH = """
import argparse, json, os, pathlib, subprocess
parser = argparse.ArgumentParser()
for name in ("api", "path", "--method", "--field", "--jq"):
    parser.add_argument(name)
for name in ("--silent", "--paginate"):
    parser.add_argument(name, action="store_true")
given, store = parser.parse_args(), pathlib.Path(os.environ["COMMENTS"])
assert os.environ["GH_TOKEN"] == "token"
comments, path = json.loads(store.read_text()), given.path.removeprefix("repos/us/project/issues/")
body = given.field and pathlib.Path(given.field.removeprefix("body=@")).read_text()
if given.method == "PATCH":
    comments[int(path.removeprefix("comments/"))]["body"] = body
else:
    assert path == "7/comments"
    if given.method == "POST":
        comments.append({"id": len(comments), "user": {"login": "github-actions[bot]"}, "body": body})
    else:
        subprocess.run(["jq", given.jq, store], check=True)
store.write_text(json.dumps(comments))
"""


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_it():
    done = subprocess.run(["actionlint", "-"], input=TEXT, text=True, capture_output=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_no_shell_line_has_an_expression_and_no_job_that_writes_has_the_code():
    for job in JOBS.values():
        assert not any("${{" in step.get("run", "") for step in job["steps"])
        has_code = any("checkout" in step.get("uses", "") for step in job["steps"])
        assert has_code != ("write" in job["permissions"].values())


def run_job(name, folder, env, values):
    """Run the shell steps of a job as GitHub would, and say whether all passed."""
    has_passed = True
    for step in JOBS[name]["steps"]:
        if "run" in step and (has_passed or step.get("if") == "${{ !cancelled() }}"):
            own = {key: values[text[4:-3]] if "${{" in text else text for key, text in step.get("env", {}).items()}
            command = ["bash", "-e", *(["-o", "pipefail"] if "shell" in step else []), "-c", step["run"]]
            has_passed &= not subprocess.run(command, cwd=folder, env={**env, **own}).returncode
    return has_passed


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_it_gates_against_the_merge_base_and_keeps_one_comment(kernrig, tmp_path_factory):
    def commit(files):
        for name, text in files.items():
            kernrig.write(name, text)
        git(kernrig.folder, "add", *files)
        git(kernrig.folder, "commit", "--message=A change")
        return git(kernrig.folder, "rev-parse", "HEAD")

    git(kernrig.folder, "init", "--initial-branch=main")
    config = "kind: python\ncall: lib:work\nmeasure: {samples: 3, warmup: 1}"
    commit({"lib.py": LIB.format(0.005), "bench.yaml": config, "requirements-bench.txt": "pytest"})
    git(kernrig.folder, "branch", "feature")
    base = commit({"lib.py": LIB.format(0.2)})  # against this, the pull request would be faster
    git(kernrig.folder, "switch", "feature")
    tools = tmp_path_factory.mktemp("tools")
    (tools / "gh").write_text(f"#!{sys.executable}{GH}")
    (tools / "gh").chmod(0o755)
    others = [
        {"id": 0, "user": {"login": "someone"}, "body": "<!-- kernrig --> quoted"},
        {"id": 1, "user": {"login": "github-actions[bot]"}, "body": "Coverage"},
    ]
    (tools / "comments").write_text(json.dumps(others))
    values = {"github.event.pull_request.base.sha": base, "github.event.pull_request.number": "7"}
    values["github.token"] = "token"

    for files, passes, words in (
        ({"lib.py": LIB.format(0.04)}, False, "1 slower"),
        ({"lib.py": LIB.format(0)}, True, "1 faster"),
        ({"bench.yaml": "kind: unknown"}, False, "no verdict"),
    ):
        commit(files)
        temporary = tmp_path_factory.mktemp("runner")
        env = {
            **os.environ,
            "PATH": f"{tools}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PIP_NO_INDEX": "1",
            "COMMENTS": str(tools / "comments"),
            "RUNNER_TEMP": str(temporary),
            "GITHUB_REPOSITORY": "us/project",
            "GITHUB_STEP_SUMMARY": str(temporary / "summary"),
        }
        assert run_job("gate", kernrig.folder, env, values) == passes
        assert run_job("comment", temporary, env, values)
        *kept, ours = json.loads((tools / "comments").read_text())
        assert kept == others and words in ours["body"] and words in (temporary / "summary").read_text()
