"""Suites under `ab` of two revisions, each of which has its own tests and its own library."""

import pytest

from tests.support.repositories import git

LIBRARY = "import time\n\ndef work(n):\n    time.sleep({})\n"
ONE = {
    "pytest": "@pytest.mark.parametrize('n', [{n}])\ndef test_{name}(benchmark, n):\n    benchmark(lib.work, n)\n",
    "asv": "def time_{name}(n):\n    lib.work(n)\ntime_{name}.params = [{n}]\n",
}


@pytest.fixture(params=ONE)
def gate(request, kernrig, measure):
    """Commit one suite, put another in the working tree, and give the verdicts."""

    def write(tests, sleep_s, head):
        body = "".join(ONE[request.param].format(name=name, n=n) for name, n in tests.items())
        kernrig.write("benchmarks/test_all.py", f"import lib, pytest\n{head}\n{body}")
        kernrig.write("src/lib/__init__.py", LIBRARY.format(sleep_s))

    def gate(old, new, sleep_s=0.0005, heads=("", ""), added=None):
        git(kernrig.folder, "init", "--initial-branch=main")
        kernrig.write(".gitignore", "outputs\n__pycache__\n")
        file = kernrig.write("b.yaml", f"kind: {request.param}\nsource: benchmarks")
        write(old, 0.0005, heads[0])
        git(kernrig.folder, "add", "--all")
        git(kernrig.folder, "commit", "--message=The base")
        write(new, sleep_s, heads[1])
        for name, text in (added or {}).items():
            kernrig.write(name, text)
        git(kernrig.folder, "add", "--all")
        return measure("ab", "git:main", ".", file, code=1).verdicts

    return gate


def test_each_side_runs_its_own_tests_on_its_own_library(gate):
    verdicts = gate({"kept": 1, "gone": 1}, {"kept": 1, "added": 1}, sleep_s=0.02)
    by_name = {verdict.case.rpartition("_")[2].partition(",")[0]: verdict.verdict for verdict in verdicts}
    assert by_name == {"kept": "slower", "gone": "missing", "added": "new"}, verdicts


def test_a_test_whose_parameter_has_changed_is_not_matched(gate):
    assert [verdict.verdict for verdict in gate({"only": 8}, {"only": 4})] == ["missing", "new"]


def test_a_base_that_has_a_suite_is_lent_no_more_of_it(gate):
    text = "import lib.later\ndef test_later(benchmark): benchmark(int)\ndef time_later(): pass"
    verdicts = gate({"gone": 1}, {}, added={"benchmarks/test_later.py": text, "src/lib/later.py": ""})
    assert [verdict.verdict for verdict in verdicts] == ["missing", "new"]


def test_a_test_that_now_gets_less_to_do_does_not_pass(gate, monkeypatch):
    monkeypatch.setitem(ONE, "pytest", "def test_{name}(benchmark):\n    benchmark(lib.work, list(range({n})))\n")
    asv = "class A:\n    def setup(self): self.rows = list(range({n}))\n    def time_{name}(self): lib.work(self.rows)"
    monkeypatch.setitem(ONE, "asv", asv)
    (verdict,) = gate({"only": 800}, {"only": 400})
    assert verdict.verdict == "failed" and "sequence of 800" in verdict.reason


def test_a_base_that_cannot_be_collected_does_not_pass(gate):
    failed, new = gate({"only": 1}, {"only": 1}, heads=("1 / 0", ""))
    assert (failed.verdict, new.verdict) == ("failed", "new") and "ZeroDivisionError" in failed.reason


def test_a_base_from_before_the_suite_is_lent_it_and_runs_its_own_library(kernrig, measure):
    git(kernrig.folder, "init", "--initial-branch=main")
    kernrig.write(".gitignore", "outputs\n__pycache__\n")
    kernrig.write("src/lib/__init__.py", LIBRARY.format(0.0005))
    git(kernrig.folder, "add", "--all")
    git(kernrig.folder, "commit", "--message=The base")
    kernrig.write("src/lib/__init__.py", LIBRARY.format(0.02))
    kernrig.write("conftest.py", "import pytest\n@pytest.fixture\ndef n(): return 1")
    kernrig.write("benchmarks/test_all.py", "import lib\ndef test_work(benchmark, n): benchmark(lib.work, n)")
    file = kernrig.write("b.yaml", "kind: pytest\nsource: benchmarks")
    git(kernrig.folder, "add", "--all")
    (verdict,) = measure("ab", "git:main", ".", file, code=1).verdicts
    assert verdict.verdict == "slower", verdict.reason
