"""Proof that a project's change is what it claims to be, without kernrig and without a clock.

Each side is taken from the repository, built from clean, and called as its own YAML says. Its work is counted in units.
"""

import json
import os
import shutil
import sys
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy
from ruamel.yaml import YAML

from tests.projects.project import Project, run
from tests.projects.sources import CASE, ROWS, Sources
from tests.support.repositories import git

CALLS = 10
CALLER = f"""
import json, pkgutil, runpy, sys
case = json.loads(sys.argv[1])

def load(target):
    place, name = target.split(":")
    return runpy.run_path(place)[name] if place.endswith(".py") else pkgutil.resolve_name(target)

arguments, rows = (), {ROWS}
if "inputs" in case:
    arguments = load(case["inputs"])()
if "tensors" in case:
    arguments = (range(case["tensors"]["x"]["shape"][0]),)
call = load(case["setup"])() if "setup" in case else load(case["call"])
for x in [*arguments, *(cell.cell_contents for cell in call.__closure__ or ())]:
    rows = len(x)
for _ in range({CALLS}):
    call(*arguments)
print(rows)
"""


def work_ratio(project: Project) -> Fraction:
    """Side B's units of work for each row, over side A's."""
    if project.parts.sides == "tree":
        old, new = git(project.repository, "merge-base", "main", "HEAD"), None
    else:
        old, new = "main", "feature"
    return _units_per_row(project, new, project.new) / _units_per_row(project, old, project.old)


def _units_per_row(project: Project, commit: str | None, sources: Sources) -> Fraction:
    """Count in a copy of the repository. No commit stands for the working tree."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")
        shutil.copytree(project.repository, copy, symlinks=True, ignore=shutil.ignore_patterns(".venv", "__pycache__"))
        top = copy / project.inner
        if commit:
            git(copy, "checkout", "-q", "--force", "--recurse-submodules", "--detach", commit)
            git(copy, "clean", "-q", "--force", "-d")
        if not project.parts.yaml_tracked:
            (top / sources.yaml).parent.mkdir(exist_ok=True)
            (top / sources.yaml).write_text(sources.files[str(sources.yaml)])
        run(["make", "-B"], top)
        root = top / sources.root
        if project.parts.layout == "mapped":
            root = Path(scratch)
            (root / sources.package).symlink_to(top / sources.folder)
        case = YAML(typ="safe").load(top / sources.yaml)["bench"][CASE]
        env = {
            **os.environ,
            "TALLY": "1",
            "PYTHONPATH": os.pathsep.join([str(root), str(Path(numpy.__file__).parents[1])]),
        }
        command = [os.path.realpath(sys.executable), "-S", "-P", "-c", CALLER, json.dumps(case)]
        *units, rows = map(int, run(command, (top / sources.yaml).parent, env=env).split())
    return Fraction(sum(units), rows)
