"""The guard of `ab`: what a side cannot account for fails, and what it can passes.

One round is enough for that. tests/ab/test_generated_projects.py looks at whole verdicts.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
import venv

import pytest

from runner.ab import working_tree
from runner.errors import ConfigError
from tests.support.repositories import git

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
CONFIG = "kind: python\ncall: kernel.py:run\nthreads: 1\nmeasure: {samples: 2, warmup: 1}"
RETURNS = "\naxes: {v: 0}\ncheck: {expect: {result: v}}"
C_FILES = {"work.c": 'int work(void) { return\n#include "cost.anything"\n; }', "cost.anything": "1"}


@pytest.fixture
def project(kernrig, measure, monkeypatch, tmp_path_factory):
    root = kernrig.folder / "a: project"
    root.mkdir()
    git(root, "init", "--initial-branch=main")
    monkeypatch.chdir(root)
    monkeypatch.setenv("KERNRIG_CACHE", str(tmp_path_factory.mktemp("cache")))
    return root


@pytest.fixture
def write(project):
    def write(files):
        for name, text in files.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text)

    return write


@pytest.fixture
def commit(project, write):
    def commit(files):
        write(files if (project / "b.yaml").exists() else {"b.yaml": CONFIG, **files})
        git(project, "add", "--all")
        git(project, "commit", "--allow-empty", "--message=A change")

    return commit


@pytest.fixture
def gate(measure):
    def gate(*words, sides=("git:main", "."), code=0):
        return measure("ab", *sides, "b.yaml", "--max-rounds=1", *words, code=code).verdicts

    return gate


@pytest.fixture
def refusal(gate):
    def refusal(*words, **options):
        (verdict,) = gate(*words, code=1, **options)
        assert verdict.verdict == "failed"
        return verdict.reason

    return refusal


def loading(library):
    return f"import ctypes\ntry:\n    run = ctypes.CDLL({library!r}).work\nexcept OSError:\n    run = int"


@needs_cc
@pytest.mark.parametrize("kept", ["ignored", "untracked", "committed", "outside"])
def test_a_shared_library_fails_if_a_file_of_any_suffix_may_feed_it(project, commit, write, gate, refusal, kept):
    library = str(project.parent / "libwork.so.1") if kept == "outside" else "./libwork.so.1"
    build = f"cc -shared -fPIC work.c -o {library}"
    commit({**C_FILES, "kernel.py": loading(library), ".gitignore": "*.so.1" if kept == "ignored" else ""})
    subprocess.run(build, shell=True, check=True)
    if kept == "committed":
        commit({})
    write({"kernel.py": loading(library) + "\n# a comment"})
    gate()
    write({"cost.anything": "3"})
    assert "libwork.so.1, which may be made from cost.anything" in refusal()
    gate(f"shared={library}")
    if kept == "outside":
        assert "libwork.so.1, which may be made from" in refusal("--build", build)
    else:
        expects = "bench.b.check.expect.result"
        gate("--build", build, sides=(f"git:main {expects}=1", f". {expects}=3"))


@needs_cc
def test_a_program_outside_the_repository_is_shared_too(project, commit, write, refusal):
    program = project.parent / "bin" / "work"
    program.parent.mkdir()
    commit({"main.c": "int main(void) {}", "kernel.py": f"import os\ndef run(): os.system('{program} >/dev/null')"})
    subprocess.run(["cc", "main.c", "-o", program], check=True)
    write({"main.c": "int main(void) { return 0; }"})
    assert f"{program}, which may be made from main.c" in refusal()


def test_a_module_that_the_case_loads_may_feed_a_build_that_names_it(commit, write, gate, refusal):
    commit({"kernel.py": "import made, sizes\nrun = int", "sizes.py": "", "made.py": "", ".gitignore": "made.py"})
    write({"sizes.py": "ROWS = 3"})
    gate()
    commit({"sizes.py": "", "generate.py": "import sizes"})
    write({"sizes.py": "ROWS = 3"})
    assert "made.py, which may be made from sizes.py" in refusal()


def test_a_version_stamp_and_the_metadata_of_an_install_are_no_products(commit, write, gate):
    code = "import _version, importlib.metadata as m\nm.version('lib')\nrun = int"
    commit({"kernel.py": code, ".gitignore": "_version.py\n*.egg-info"})
    write({"notes": "", "_version.py": "", "lib.egg-info/PKG-INFO": "Name: lib\nVersion: 1"})
    gate()


@pytest.mark.parametrize("limit", [0, 5000], ids=["linked", "copied"])
def test_ignored_data_is_shared_unless_it_may_be_generated(project, commit, write, gate, refusal, monkeypatch, limit):
    monkeypatch.setattr(working_tree, "_COPIED_FILES", limit)
    (project.parent / "beside").write_text("")
    code = "def run(): open('data/rows.txt').close(); open('../beside').close()"
    commit({"kernel.py": code, ".gitignore": "data", "data/rows.txt": "1", "recipe": ""})
    os.utime(project / "data/rows.txt", (1, 1))
    write({"recipe": "changed"})
    assert "share the working tree's data/rows.txt" in gate()[0].reason
    write({"recipe": "seq 3 > data/rows.txt"})
    assert "data/rows.txt, which may be made from recipe" in refusal("--build", "true")
    write({"recipe": "changed"})
    write({"data/rows.txt": "3"})
    assert "data/rows.txt, which may be made from recipe" in refusal()
    gate("shared=data")


def test_a_side_that_writes_to_an_ignored_file_leaves_the_users_alone(project, commit, gate):
    commit({"kernel.py": "def run(): open('log', 'a').write('x')", ".gitignore": "log", "log": "mine"})
    gate()
    assert (project / "log").read_text() == "mine"


def test_an_untracked_file_that_side_a_picks_up_fails(project, commit, write, gate, refusal):
    commit({"kernel.py": "import os\ndef run(): return os.path.exists('tuned') and open('tuned').read()"})
    write({"tuned": "fast"})
    assert "side A used tuned, which only the other side has" in refusal()
    git(project, "add", "tuned")
    gate()


@pytest.mark.parametrize("hidden_by", ["output_dir=.", "output_dir=lib", "--assume-unchanged", "--skip-worktree"])
def test_no_setting_leaves_an_edit_out(project, commit, write, gate, hidden_by):
    commit({"b.yaml": CONFIG + RETURNS, "kernel.py": "from lib.core import run", "lib/core.py": "def run(): return 1"})
    write({"lib/core.py": "from lib.added import run", "lib/added.py": "def run(): return 2"})
    if hidden_by.startswith("--"):
        git(project, "update-index", hidden_by, "lib/core.py")
    for _ in range(2):
        gate(*([] if hidden_by.startswith("--") else [hidden_by]), "--build", "true", sides=("git:main v=1", ". v=2"))


@pytest.mark.parametrize("place", ["working tree", "installed"])
def test_a_child_process_cannot_run_another_version(project, commit, write, refusal, place):
    folder = project / "python" if place == "working tree" else project.parent / "site-packages"
    child = f"import sys; sys.dont_write_bytecode = False; sys.path.insert(0, {str(folder)!r}); import lib"
    code = f"import subprocess\ndef run(): subprocess.run([{sys.executable!r}, '-S', '-c', {child!r}], check=True)"
    commit({"kernel.py": code, "python/lib/__init__.py": "", "../site-packages/lib/__init__.py": ""})
    write({"python/lib/__init__.py": "ROWS = 3"})
    assert "python/lib/__init__.py" in refusal(f"env.PYTHONPATH={project.parent}/site-packages")


def test_a_file_that_another_process_opens_once_fails_nothing(project, commit, write, gate):
    os.mkfifo(signal := project.parent / "signal")
    code = f"import os\nif os.path.exists('{signal}'): open('{signal}').read(); os.remove('{signal}')\nrun = int"
    commit({"kernel.py": code, "notes": "old"})
    write({"notes": "new"})

    def edit():
        with signal.open("w"):
            (project / "notes").read_text()

    threading.Thread(target=edit, daemon=True).start()
    gate()
    assert not signal.exists()


TWO = "threads: 1\nbench:\n  one: {kind: python, call: 'kernel.py:run'}\n  two: {kind: python, call: 'kernel.py:%s'%s}"


@pytest.mark.parametrize("words", [[], ["bench=[two,three]"]])
def test_a_revision_uses_its_own_definition_of_a_renamed_function(commit, write, gate, words):
    expects = ", check: {expect: {result: %d}}"
    commit({"b.yaml": TWO % ("old", expects % 1), "kernel.py": "run = int\ndef old(): return 1"})
    three = "\n  three: {kind: python, call: 'kernel.py:added'}"
    write({"b.yaml": TWO % ("new", expects % 2) + three, "kernel.py": "run = added = int\ndef new(): return 2"})
    verdicts = {verdict.case: verdict for verdict in gate(*words)}
    assert verdicts["two"].ratio and "side A uses its own definition of two" in verdicts["two"].reason
    assert verdicts["three"].verdict == "new"


def test_without_a_yaml_of_its_own_a_renamed_function_is_not_new(project, commit, write, gate):
    commit({"kernel.py": "run = int\ndef old(): pass", ".gitignore": "b.yaml"})
    write({"b.yaml": TWO % ("new", ""), "kernel.py": "run = int\ndef old(): pass\ndef new(): pass"})
    assert gate()[1].verdict == "new"
    write({"kernel.py": "run = int\ndef new(): pass"})
    verdict = gate(code=1)[1]
    assert verdict.verdict == "failed" and "kernel.py:old" in verdict.reason


def test_the_base_of_the_working_tree_is_the_merge_base(project, commit, gate):
    commit({"b.yaml": CONFIG + RETURNS, "kernel.py": "def run(): return 1"})
    git(project, "branch", "feature")
    commit({"kernel.py": "def run(): return 2"})
    git(project, "switch", "feature")
    commit({"kernel.py": "def run(): return 3"})
    assert "side A is the merge base" in gate(sides=("git:main v=1", ". v=3"))[0].reason
    assert "diverged" in gate("--exact", sides=("git:main v=2", ". v=3"))[0].reason
    git(project, "checkout", "--orphan", "apart")
    commit({})
    with pytest.raises(ConfigError, match="no merge base"):
        gate()


@needs_cc
def test_a_copied_folder_must_be_built_again(measure, kernrig):
    code = "import ctypes, pathlib\nrun = ctypes.CDLL(str(pathlib.Path(__file__).with_name('libwork.so'))).work"
    for name, text in {**C_FILES, "kernel.py": code, "b.yaml": CONFIG}.items():
        kernrig.write(f"old/{name}", text)
    build = ["cc", "-shared", "-fPIC", "work.c", "-o", "libwork.so"]
    subprocess.run(build, cwd=kernrig.folder / "old", check=True)
    shutil.copytree(kernrig.folder / "old", kernrig.folder / "new")
    kernrig.write("new/cost.anything", "1 /* a comment */")
    words = ("ab", "old/b.yaml", "new/b.yaml", "--max-rounds=1")
    assert "libwork.so, which may be made from cost.anything" in measure(*words, code=1).verdicts[0].reason
    subprocess.run(build, cwd=kernrig.folder / "new", check=True)
    measure(*words)


def test_a_revision_is_not_measured_with_a_product_of_the_working_tree(measure, commit, write):
    commit({"kernel.py": "from made import run", ".gitignore": "made.py", "recipe": "run = int"})
    commit({"recipe": "run = float"})
    write({"made.py": "run = float"})
    old, new = measure("git:HEAD~1..HEAD", "b.yaml", "--steps=2", code=1).results
    assert (old.status, new.status) == ("error", "ok") and "made.py, which may be made from recipe" in old.reason
    assert [result.status for result in measure("git:HEAD~1", "b.yaml", "--build=cp recipe made.py").results] == ["ok"]


def test_python_outside_the_repository_is_shared_unless_it_is_another_projects(commit, write, gate, refusal, project):
    code = f"import runpy\nrun = runpy.run_path('{project.parent}/cache/made.py')['run']"
    commit({"kernel.py": code, "template": "", "../cache/made.py": "run = int"})
    write({"template": "changed"})
    assert "cache/made.py, which may be made from template" in refusal()
    write({"../cache/pyproject.toml": ""})
    gate()


def test_an_unstaged_rename_is_followed_where_only_the_working_tree_has_the_yaml(project, commit, write, gate):
    code = "import math\nimport os\n\ndef run():\n    return %d"
    commit({"b.yaml": CONFIG + RETURNS, "old.py": code % 1, ".gitignore": "b.yaml"})
    (project / "old.py").unlink()
    write({"kernel.py": code % 2})
    assert gate(sides=("git:main v=1", ". v=2"))[0].ratio


def test_an_ignored_cache_must_be_what_each_side_would_write(commit, write, gate, refusal):
    code = "from pathlib import Path\nif not (p := Path('kept')).exists(): p.write_text('%s')\nrun = p.read_text"
    commit({"kernel.py": code % "old", ".gitignore": "kept", "kept": "old"})
    write({"kernel.py": code % "old" + " # a comment"})
    gate()
    write({"kernel.py": code % "new"})
    assert "side B makes kept itself" in refusal()


def test_a_benchmark_that_is_renamed_with_its_function_is_not_new(commit, write, gate):
    commit({"b.yaml": TWO % ("old", ""), "kernel.py": "run = old = int"})
    write({"b.yaml": (TWO % ("new", "")).replace("two", "three"), "kernel.py": "run = new = int"})
    verdict = gate(code=1)[1]
    assert verdict.verdict == "failed" and "its own YAML has two" in verdict.reason


def test_an_axis_that_the_change_renames_excuses_no_other_inputs(commit, write, refusal):
    config = "kind: python\ncall: kernel.py:{0}\naxes: {{{1}: {2}}}\ntensors: {{x: {{shape: [{1}]}}}}\nargs: [x]"
    commit({"b.yaml": config.format("old", "rows", 8), "kernel.py": "old = len"})
    write({"b.yaml": config.format("new", "n", 4), "kernel.py": "new = len"})
    assert "different inputs" in refusal()


@pytest.mark.parametrize("kept", ["", "".join(f"N_{n} = {n}\n" for n in range(20))], ids=["rewritten", "renamed"])
@pytest.mark.parametrize("call", ["core:run", "core/ops.py:run", "kernel.py:run"])
def test_a_lent_package_never_stands_in_for_the_revisions_module(project, commit, write, gate, call, kept):
    commit({"core.py": f"{kept}def run(): return 1", ".gitignore": "b.yaml\noutputs"})
    (project / "core.py").unlink()
    package = {"core/__init__.py": f"{kept}from core.ops import run", "core/ops.py": "def run(): return 2"}
    write({**package, "kernel.py": "from core import run", "b.yaml": CONFIG.replace("kernel.py:run", call)})
    assert gate(code=1)[0].verdict == "failed"  # side A would get the untracked package
    git(project, "add", "--all")
    if call == "core/ops.py:run":
        (verdict,) = gate(code=1)
        assert verdict.verdict == "failed" and "side A lacks" in verdict.reason
    else:
        write({"b.yaml": CONFIG.replace("kernel.py:run", call) + RETURNS})
        assert gate(sides=("git:main v=1", ". v=2"))[0].ratio


def test_a_file_is_not_lent_into_a_folder_that_is_a_file_in_the_revision(project, commit, write, gate):
    commit({"bench": "#!/bin/sh", ".gitignore": "b.yaml\noutputs"})
    (project / "bench").unlink()
    write({"bench/kernel.py": "run = int", "b.yaml": CONFIG.replace("kernel.py", "bench/kernel.py")})
    with pytest.raises(ConfigError, match=r"lacks bench/kernel\.py.* its bench is no folder"):
        gate()


def test_a_build_that_installs_its_checkout_is_told_of_with_the_cure(kernrig, commit, write, gate, capsys):
    environment = kernrig.folder / "environment"
    venv.create(environment)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "rest.pth").write_text(sysconfig.get_path("purelib"))
    setup = "import setuptools\nsetuptools.setup(name='own', packages=['own'], package_dir={'': 'python'})"
    commit({"b.yaml": CONFIG.replace("kernel.py", "own") + RETURNS, "setup.py": setup, ".gitignore": "outputs"})
    commit({"python/own/__init__.py": "def run(): return 1"})
    write({"python/own/__init__.py": "def run(): return 2"})
    python = environment / "bin/python"
    build = f"{shlex.quote(str(python))} -m pip install --no-index --no-build-isolation --editable ."
    words = (f"runtime.python={python}", "--build", build)
    assert gate(*words, "env.PYTHONPATH=python", sides=("git:main v=1", ". v=2"))[0].ratio
    told = " ".join(capsys.readouterr().err.split())
    assert told.count("--build has installed own") == 1 and "env.PYTHONPATH" in told
