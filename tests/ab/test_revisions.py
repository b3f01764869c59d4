"""`ab` and `bisect` over real repositories, and `runtime.python` over real environments."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest

from runner.ab.git import Repository
from runner.errors import ConfigError
from tests.support.repositories import git
from tests.support.shipped import ROOT

LIB = "import time\n\ndef work():\n    time.sleep({})  # {}\n"


@pytest.fixture
def commit(kernrig):
    git(kernrig.folder, "init", "--initial-branch=main")
    kernrig.write(".gitignore", "outputs\n__pycache__\n")

    def commit(files):
        for name, text in files.items():
            kernrig.write(name, text)
        git(kernrig.folder, "add", "--all")
        git(kernrig.folder, "commit", "--allow-empty", "--message=A change")
        return git(kernrig.folder, "rev-parse", "HEAD")

    return commit


def state_of(folder):
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return {path: content for path, content in files.items() if not {"outputs", "__pycache__"} & set(path.parts)}


EDITABLE = """
import importlib.util, sys

class Finder:
    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "lib" else None

sys.meta_path.append(Finder())
"""


@pytest.mark.parametrize("place", ["lib", "src/lib", "python/lib"])
def test_each_side_imports_its_own_checkout_and_the_repository_stays_as_it_is(measure, kernrig, commit, place, capsys):
    commit({f"{place}/__init__.py": "from lib.core import work", f"{place}/core.py": LIB.format(0.0001, "old")})
    kernrig.write(f"{place}/core.py", LIB.format(0.004, "new"))
    kernrig.write("bench/b.py", "import helper, lib\nwork = lib.work")
    kernrig.write("bench/helper.py", "")
    file = kernrig.write("bench/b.yaml", "kind: python\ncall: b.py:work")
    # An editable install is a finder that leads to the working tree.
    kernrig.write("site-packages/sitecustomize.py", EDITABLE.format(str(kernrig.folder / place / "__init__.py")))
    installed = [f"env.PYTHONPATH={kernrig.folder}/site-packages"] if place == "python/lib" else []
    before = state_of(kernrig.folder)
    finished = measure("ab", "git:main", ".", file, *installed, code=1)
    assert finished.verdicts[0].verdict == "slower" and state_of(kernrig.folder) == before
    told = capsys.readouterr().err
    assert "lacks bench/b.py, bench/helper.py" in told
    old, new = (run.info for run in finished.runs)
    assert (old.environment["git_dirty"], new.environment["git_dirty"]) == (False, True)
    assert not any(map(os.path.exists, (path for path in old.loaded if path.endswith("core.py"))))


def test_a_change_to_other_code_passes(measure, kernrig, commit):
    commit({"lib.py": LIB.format(0, ""), "other.py": "a = 1", "b.yaml": "kind: python\ncall: lib:work"})
    commit({"other.py": "a = 2"})
    (verdict,) = measure("ab", "git:HEAD~1", "git:HEAD", "b.yaml", "--max-rounds=1").verdicts
    assert "the same code" in verdict.reason and "used nothing that the sides differ in: other.py" in verdict.reason


OPTIONAL = "try:\n    from {} import work\nexcept ImportError:\n    from base import work"


@pytest.mark.parametrize("module", ["lib.added", "added"])
def test_a_revision_gets_no_optional_module_that_was_added_later(measure, kernrig, commit, module):
    files = {"lib/__init__.py": f"import made\n{OPTIONAL.format(module)}", "base.py": LIB.format(0.0001, "")}
    commit({**files, "b.yaml": "kind: python\ncall: lib:work", ".gitignore": "outputs\nmade.py", "made.py": ""})
    commit({f"{module.replace('.', '/')}.py": LIB.format(0.004, "")})
    (verdict,) = measure("ab", "git:HEAD~1", "git:HEAD", "b.yaml", code=1).verdicts
    assert verdict.verdict == "slower" and "share the working tree's made.py" in verdict.reason


READER = """
import os, subprocess, sys
def seen():
    child = subprocess.check_output([sys.executable, "-S", "-c", "import lib; print(lib.v)"])
    return int(open("v.txt").read()) + 10 * int(open(os.environ["TABLE"]).read()) + 100 * int(child)
"""


def test_relative_paths_variables_and_children_lead_to_each_sides_own_files(measure, kernrig, commit):
    config = "kind: python\ncall: reader:seen\naxes: {v: 0}\ncheck: {expect: {result: v}}\nenv: {TABLE: '%s/v.txt'}"
    commit({"v.txt": "1", "src/lib.py": "v = 1", "reader.py": READER, "b.yaml": config % kernrig.folder})
    commit({"v.txt": "2", "src/lib.py": "v = 2"})
    finished = measure("ab", "git:HEAD~1 v=111", ". v=222", "b.yaml", "--max-rounds=1")
    assert [(result.status, result.checked) for result in finished.results] == [("ok", True)] * 2


def test_a_case_whose_code_the_old_side_lacks_is_new(measure, commit):
    commit({"old.py": LIB.format(0.001, "")})
    commit({"new.py": LIB.format(0.01, ""), "b.yaml": "kind: python\ncall: new.py:work"})
    (verdict,) = measure("ab", "git:HEAD~1", ".", "b.yaml", "--threshold=90%", code=1).verdicts
    assert verdict.verdict == "new" and "side A lacks new.py" in verdict.reason


KEPT = "".join(f"SETTING_{number} = {number}\n" for number in range(20))


@pytest.mark.parametrize(
    ("old", "new", "kept", "verdict"),
    [
        ("lib/old.py", "lib/new.py", KEPT, "slower"),
        ("lib/old.py", "lib/new.py", "", "failed"),
        ("lib/new.py", "src/lib/new.py", KEPT, "slower"),
        ("lib/new.py", "src/lib/new.py", "", "slower"),
    ],
    ids=["renamed", "rewritten", "moved", "moved and rewritten"],
)
def test_a_slowdown_in_a_renamed_file_is_never_the_same(measure, kernrig, commit, old, new, kept, verdict):
    shared = {"__init__.py": KEPT.lower(), "shared.py": "shared = 1"}
    commit({old: f"{kept}import lib.shared\nwork = int", **{f"lib/{name}": text for name, text in shared.items()}})
    git(kernrig.folder, "rm", "-r", "lib")
    files = {new: f"{kept}from . import shared\n{LIB.format(0.004, '')}", "b.yaml": "kind: python\ncall: lib.new:work"}
    commit(files | {f"{Path(new).parent}/{name}": text for name, text in shared.items()})
    assert measure("ab", "git:HEAD~1", ".", "b.yaml", "--threshold=90%", code=1).verdicts[0].verdict == verdict


def test_a_function_that_was_added_to_its_file_is_new(measure, commit):
    commit({"lib.py": LIB.format(0, ""), "b.yaml": "bench: {a: {kind: python, call: 'lib:work'}}"})
    config = "bench: {a: {kind: python, call: 'lib:work'}, b: {kind: python, call: 'lib:added'}}"
    commit({"lib.py": LIB.format(0, "") + "added = work", "b.yaml": config})
    old, added = measure("ab", "git:HEAD~1", ".", "b.yaml", "--max-rounds=1").verdicts
    assert added.verdict == "new" and "differ in b.yaml, but both use the working tree's" in old.reason


@pytest.mark.parametrize("points", ["points: rows.csv", "variants: {only: {points: rows.csv}}"])
def test_a_changed_file_of_points_is_remarked_on(measure, commit, points):
    commit({"rows.csv": "n\n1", "b.yaml": f"kind: python\ncall: math.sqrt\nargs: [n]\n{points}"})
    commit({"rows.csv": "n\n2"})
    (verdict,) = measure("ab", "git:HEAD~1", ".", "b.yaml", "--max-rounds=1").verdicts
    assert "differ in rows.csv, but both use the working tree's" in verdict.reason


def test_a_whole_path_to_data_that_has_changed_fails(measure, commit):
    config = "kind: python\ncall: numpy.loadtxt\naxes: {table: '${hydra:runtime.cwd}/v.txt'}\nargs: [table]"
    commit({"v.txt": "1", "b.yaml": config})
    commit({"v.txt": "22"})
    (verdict,) = measure("ab", "git:HEAD~1", ".", "b.yaml", code=1).verdicts
    assert verdict.verdict == "failed" and "v.txt, and not its own" in verdict.reason


def test_an_installed_copy_of_what_has_changed_fails(measure, kernrig, commit):
    commit({"python/lib/__init__.py": LIB.format(0, ""), "b.yaml": "kind: python\ncall: lib:work"})
    kernrig.write("python/lib/__init__.py", LIB.format(0, "new"))
    kernrig.write("site-packages/lib/__init__.py", LIB.format(0, ""))
    kernrig.write("site-packages/lib-1.dist-info/METADATA", "Name: lib\nVersion: 1")
    (verdict,) = measure(
        "ab", "git:HEAD", ".", "b.yaml", f"env.PYTHONPATH={kernrig.folder}/site-packages", code=1
    ).verdicts
    assert verdict.verdict == "failed" and "python/lib/__init__.py" in verdict.reason


@pytest.mark.slow
def test_each_revision_is_built_once_with_its_own_submodule(measure, kernrig, commit, tmp_path_factory):
    inner, count = tmp_path_factory.mktemp("inner"), tmp_path_factory.mktemp("count") / "builds"
    git(inner, "init")
    for version in "12":
        (inner / "version.py").write_text(f"def work(): return {version}")
        git(inner, "add", ".")
        git(inner, "commit", "--message=A version")
    git(kernrig.folder, "submodule", "add", str(inner), "inner")
    git(kernrig.folder / "inner", "checkout", "HEAD~1")
    commit({"b.yaml": "kind: python\ncall: built:work\naxes: {v: 1}\ncheck: {expect: {result: v}}"})
    git(kernrig.folder / "inner", "checkout", "-")
    build = f"cp inner/version.py built.py && echo made | tee -a {count}"
    for _ in range(2):
        finished = measure("ab", "git:main v=1", ". v=2", "b.yaml", "--build", build, "--max-rounds=1")
    assert count.read_text() == "made\n" * 2 and not (kernrig.folder / "built.py").exists()
    assert [(run.path / "logs/build.log").read_text() for run in finished.runs] == ["made\n"] * 2
    with pytest.raises(ConfigError, match=r"(?s)--build exited with 3 .*no compiler"):
        measure("ab", "git:main", ".", "b.yaml", "--build", "echo no compiler; exit 3")


@pytest.mark.parametrize("build", [[], ["--build", "touch $STARTED; sleep 100"]])
@pytest.mark.slow
def test_nothing_is_left_after_an_interrupt(kernrig, commit, tmp_path_factory, build):
    scratch, started = tmp_path_factory.mktemp("scratch"), tmp_path_factory.mktemp("flag") / "started"
    code = "import os, time\ndef work():\n    open(os.environ['STARTED'], 'w')\n    time.sleep(100)"
    commit({"lib.py": code, "b.yaml": "kind: python\ncall: lib:work"})
    env = {"TMPDIR": str(scratch), "KERNRIG_CACHE": str(scratch), "STARTED": str(started)}
    process = kernrig.start("ab", "git:main", ".", "b.yaml", "mlflow.enabled=false", *build, env=env)
    while not started.exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=30)
    assert process.returncode == 130 and not list(scratch.rglob("lib.py"))


@pytest.mark.parametrize("revision", ["main", "origin/main", "HEAD~1"])
def test_a_shallow_clone_is_told_the_command_that_mends_it(kernrig, commit, tmp_path_factory, revision):
    commit({"a": "1"})
    git(kernrig.folder, "switch", "--create", "feature")
    commit({"a": "2"})
    git(clone := tmp_path_factory.mktemp("clone"), "clone", "--depth=1", f"file://{kernrig.folder}", ".")
    with pytest.raises(ConfigError, match="shallow") as refusal:
        Repository(clone).commit(revision)
    git(clone, *shlex.split(str(refusal.value).partition(": git ")[2]))
    assert Repository(clone).commit(revision) == git(kernrig.folder, "rev-parse", "main")


def history(commit, slow_from, broken=()):
    """Sleeps that are far apart, so that no verdict depends on the machine's load."""
    texts = ["(" if number in broken else LIB.format(0.02 if number >= slow_from else 0.001, "") for number in range(6)]
    return [commit({"src/lib.py": text, "b.yaml": "kind: python\ncall: lib:work"}) for text in texts]


def bisect(measure, capsys, commits, code=0):
    measure(
        "bisect",
        commits[0],
        commits[-1],
        "b.yaml",
        "--threshold=90%",
        "--json",
        "--build",
        "python3 src/lib.py",
        code=code,
    )
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_bisect_passes_over_what_does_not_build_and_names_the_commit(measure, commit, capsys):
    commits = history(commit, slow_from=4, broken=[2])
    found = bisect(measure, capsys, commits)
    assert (found["commit"], found["case"]) == (commits[4], "b") and 1 < found["low"] <= found["ratio"] <= found["high"]


@pytest.mark.slow
def test_bisect_passes_over_a_branch_that_began_before_the_code(measure, kernrig, commit, capsys):
    commit({"b.yaml": "kind: python\ncall: lib:work"})
    git(kernrig.folder, "branch", "docs")
    good, slow = (commit({"lib.py": LIB.format(sleep_s, "")}) for sleep_s in (0.001, 0.02))
    git(kernrig.folder, "switch", "docs")
    for number in "12":
        commit({"notes": number})
    git(kernrig.folder, "switch", "main")
    git(kernrig.folder, "merge", "docs", "--message=A merge")
    measure("bisect", good, "main", "b.yaml", "--threshold=90%", "--json")
    printed = capsys.readouterr()
    assert json.loads(printed.out)["commit"] == slow


@pytest.mark.slow
def test_bisect_does_not_guess(measure, commit, capsys):
    commits = history(commit, slow_from=3, broken=[2])
    found = bisect(measure, capsys, commits, code=1)
    assert (found["commit"], found["range"]) == (None, commits[2:4])
    assert "not shown to be slower" in bisect(measure, capsys, commits[:2], code=1)["reason"]
    with pytest.raises(ConfigError, match="does not come before"):
        bisect(measure, capsys, commits[::-1])


TORCHS = (
    "torch",
    "numpy",
    "functorch",
    "typing_extensions",
    "sympy",
    "mpmath",
    "networkx",
    "jinja2",
    "filelock",
    "fsspec",
)


def environment(folder, version, packages=TORCHS):
    """It has torch, a package under test, and nothing of kernrig's."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/*/site-packages"))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.lower().startswith(packages):
            (site / path.name).symlink_to(path)
    (site / "subject.py").write_text(LIB.format(0.0001 if version == "1" else 0.004, ""))
    (site / f"subject-{version}.dist-info").mkdir()
    (site / f"subject-{version}.dist-info/METADATA").write_text(f"Name: subject\nVersion: {version}")


@pytest.mark.slow
def test_two_environments_without_kernrig(measure, kernrig):
    environment(kernrig.folder / "old", "1")
    environment(kernrig.folder / "new", "2")
    file = kernrig.write("b.yaml", "kind: python\ncall: subject:work\naxes: {runtime: 3}")
    finished = measure("ab", "runtime.python=old/bin/python", "runtime.python=new", file, "runtime=4", code=1)
    assert (finished.verdicts[0].case, finished.verdicts[0].verdict) == ("b[runtime=4]", "slower")
    assert [run.info.environment["packages"]["subject"] for run in finished.runs] == ["1", "2"]

    for name in ("scipy", "safetensors", "pydantic"):
        kernrig.write("uses.py", f"import {name}\ndef work(): pass")
        (result,) = measure(file, "bench.b.call=uses:work", "runtime.python=old/bin/python", code=1).results
        assert result.status == "error" and name in result.reason


@pytest.mark.slow
def test_an_environment_without_kernrig_can_trace(measure, kernrig):
    environment(kernrig.folder / "old", "1")
    (site,) = kernrig.folder.glob("old/lib/*/site-packages")
    kernrig.write(site / "backports" / "__init__.py", "")  # as conda has it, which hides ours
    (result,) = measure("bench=copy", "size=1KiB", "trace=2", "runtime.python=old").results
    assert result.trace.ops


def test_an_environment_that_cannot_serve_says_what_to_install(measure, kernrig):
    environment(kernrig.folder / "bare", "1", packages=("numpy",))
    with pytest.raises(ConfigError, match=r"workers need torch\. Install with: .*bare/bin/python -m pip install torch"):
        measure("bench=copy", "runtime.python=bare/bin/python")
    with pytest.raises(ConfigError, match="is no Python that can be run"):
        measure("bench=copy", "runtime.python=absent/bin/python")


@pytest.mark.slow
def test_the_manuals_recipes_for_ci(kernrig, commit):
    commit(
        {
            "lib.py": LIB.format(0.001, ""),
            "bench.yaml": "kind: python\ncall: lib:work\nmeasure: {samples: 3, warmup: 1}",
        }
    )
    git(kernrig.folder, "remote", "add", "origin", ".")
    git(kernrig.folder, "switch", "--create", "feature")
    commit({"lib.py": LIB.format(0.0001, "")})
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    pull_request, nightly = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/gating.md").read_text(), re.DOTALL)
    for script in (pull_request, nightly, nightly):
        subprocess.run(["sh", "-e", "-c", script], cwd=kernrig.folder, env=env, check=True)
    assert "1 faster" in (kernrig.folder / "comment.md").read_text()
    assert "over 2 runs" in (kernrig.folder / "history.html").read_text()


@pytest.mark.slow
def test_bisection_says_that_a_commit_changed_the_inputs_and_can_ignore_them(measure, commit):
    code = "import time\ndef make(): return ({},)\ndef work(n): time.sleep({})"
    config = "kind: python\ncall: lib:work\ninputs: lib:make\nthreads: 1"
    steps = [(1, 0.002), (2, 0.002), (2, 0.02)]
    good, _, bad = (commit({"lib.py": code.format(*step), "b.yaml": config}) for step in steps)
    words = ("bisect", good, bad, "b.yaml", "--threshold=90%")
    assert measure(*words, "--ignore", "inputs.arg0").bisection.commit == bad
    worse = commit({"lib.py": code.format(3, 0.1)})
    assert "different inputs: arg0" in measure("bisect", bad, worse, *words[3:]).bisection.reason
