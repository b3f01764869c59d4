"""Whether `ab` and `bisect` find the one commit of 30 that adds a tenth of work, in a project that is installed."""

import argparse
import json
import random
import site
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from tests.support.repositories import git

COMMITS = 30
PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "products"
version = "1"
"""
CODE = """
REVISION = {number}

def multiply(a):
    for _ in range({repeats}):
        a @ a
"""
BENCHMARK = """
kind: python
call: products:multiply
device: cpu
threads: 1
tensors: {a: {shape: [96, 96]}}
args: [a]
"""


def make_history(project: Path, culprit: int) -> list[str]:
    (package := project / "src" / "products").mkdir(parents=True)
    (project / "pyproject.toml").write_text(PROJECT)
    (project / "bench.yaml").write_text(BENCHMARK)
    git(project, "init", "--quiet")
    for number in range(COMMITS):
        (package / "__init__.py").write_text(CODE.format(number=number, repeats=20 if number < culprit else 22))
        git(project, "add", ".")
        git(project, "commit", "--quiet", "--message", f"Revision {number}")
    return git(project, "rev-list", "--reverse", "HEAD").split()


def install(project: Path, folder: Path) -> Path:
    """Gives the Python of a new environment that has this one's packages, and the project in editable mode."""
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    python = folder / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--editable", project], check=True)
    return python


def attempt(folder: Path, seed: int) -> tuple[bool, bool, bool, float]:
    """Whether `ab` fails across the commit and passes before it, whether `bisect` names it, and in how many seconds."""
    project, culprit = folder / "project", random.Random(seed).randrange(2, COMMITS)
    commits = make_history(project, culprit)
    python = install(project, folder / "environment")

    def kernrig(*words: str) -> tuple[int, dict]:
        command = [python, "-m", "runner", *words, "bench.yaml", f"seed={seed}", "mlflow.enabled=false", "--json"]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True)
        if not done.stdout:
            raise SystemExit(done.stderr)
        return done.returncode, json.loads(done.stdout)

    code, across = kernrig("ab", f"git:{commits[culprit - 1]}", f"git:{commits[culprit]}")
    passes = kernrig("ab", f"git:{commits[0]}", f"git:{commits[culprit - 1]}")[0] == 0
    start = time.monotonic()
    named = kernrig("bisect", commits[0], commits[-1])[1]["commit"]
    fails = code == 1 and across["cases"][0]["verdict"] == "slower"
    return fails, passes, named == commits[culprit], time.monotonic() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=10)
    tries, found = parser.parse_args().tries, []
    for seed in range(tries):
        with tempfile.TemporaryDirectory() as folder:
            found.append(attempt(Path(folder), seed))
        print(seed, *found[-1], file=sys.stderr)
    fails, passes, named, seconds = zip(*found, strict=True)
    print(f"Of {tries} tries, ab said slower across the commit in {sum(fails)}, and passed before it in {sum(passes)}")
    print(f"bisect named the commit in {sum(named)}, in a median of {statistics.median(seconds):.0f} s")
    return not (all(fails) and all(passes) and sum(named) >= 0.9 * tries)


if __name__ == "__main__":
    sys.exit(main())
