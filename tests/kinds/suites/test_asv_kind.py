"""`kind: asv`, on a real suite that is a package."""

import pytest

from runner import api
from tests.conftest import Kernrig

SUITE = """
import time
from ..common import note

def setup(*_):
    note("m")

class UsedUp:
    number = 1
    params = ([3], [len])
    param_names = ["n items", "function"]

    def setup(self, n, function):
        time.sleep(0.05)
        note("s")
        self.stack = [n]

    def time_pop(self, n, function):
        note("c")
        assert self.stack.pop() == 5

    def teardown(self, n, function):
        note("t")
"""
OTHERS = """
import os, sys
from asv_runner.benchmarks.mark import SkipNotImplemented, skip_benchmark, skip_for_params

class Cached:
    params = [object()]

    def setup_cache(self):
        open("made", "w").close()
        return {"k": 1}

    def time_read(self, cache, thing):
        assert cache == {"k": 1} and os.path.exists("made")
        assert not any(finder.find_spec('no_such_module', None) for finder in sys.meta_path)

class Absent:
    def setup(self):
        raise NotImplementedError

    def time_it(self):
        pass

@skip_for_params([(1,)])
def time_decorated(n):
    pass
time_decorated.params = [1]

def time_declines():
    raise SkipNotImplemented("not here")

@skip_benchmark
def time_never():
    pass

def time_raises():
    raise ValueError("broken")

def mem_list(): pass
def peakmem_list(): pass
def track_count(): pass
def timeraw_import(): pass
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    kernrig = Kernrig(tmp_path_factory.mktemp("asv"))
    note = f"def note(text):\n    with open('{kernrig.folder}/journal', 'a') as file:\n        file.write(text)"
    files = {"__init__": "", "common": note, "inner/__init__": "", "inner/stack": SUITE, "others": OTHERS}
    for name, text in {**files, "broken": "def time_it(:"}.items():
        kernrig.write(f"asv/benchmarks/{name}.py", text)
    file = kernrig.write("b.yaml", "kind: asv\nsource: asv/benchmarks")
    kernrig.by_test = {result["axes"]["test"]: result for result in kernrig.quick(file, "n_items=5", code=1)}
    return kernrig


def test_each_call_lies_between_the_set_ups_and_the_teardown_which_are_not_timed(ran):
    result = ran.by_test["inner.stack.UsedUp.time_pop"]
    assert result["status"] == "ok" and result["metrics"]["time_min_us"] < 50_000, result["reason"]
    assert result["case"] == "b[test=inner.stack.UsedUp.time_pop,n_items=5,function=len]"
    journal = (ran.folder / "journal").read_text()
    assert len(journal) > 12 and journal == "msct" * (len(journal) // 4)


def test_the_cache_comes_first_and_its_files_are_in_a_folder_of_their_own(ran):
    result = ran.by_test["others.Cached.time_read"]
    assert (result["status"], result["axes"]["param1"]) == ("ok", "object0"), result["reason"]
    assert not list(ran.folder.rglob("made"))


@pytest.mark.parametrize(
    ("test", "status", "reason"),
    [
        ("others.Absent.time_it", "skipped", "NotImplementedError"),
        ("others.time_decorated", "skipped", "skips these parameters"),
        ("others.time_declines", "skipped", "not here"),
        ("others.time_raises", "error", "ValueError: broken"),
        ("broken", "error", "cannot be collected: SyntaxError"),
    ],
)
def test_what_has_no_time_says_why(ran, test, status, reason):
    assert ran.by_test[test]["status"] == status and reason in ran.by_test[test]["reason"]


def test_other_benchmarks_are_named_as_left_out(ran):
    assert len(ran.by_test) == 7
    assert all(name in ran.last.stderr for name in ("mem_list", "peakmem_list", "track_count", "timeraw_import"))


def test_one_file_of_a_package_runs_with_its_relative_imports(ran, kernrig):
    file = kernrig.write("b.yaml", f"kind: asv\nsource: {ran.folder}/asv/benchmarks/inner/stack.py")
    (result,) = kernrig.quick(file, "n_items=5", "measure.batch=4", code=1)
    assert "set-up before each call, so measure.batch must be 1" in result["reason"]


@pytest.mark.slow
def test_a_benchmarks_timeout_is_its_deadline(kernrig):
    kernrig.write("s.py", "import time\ndef time_hang():\n    time.sleep(999)\ntime_hang.timeout = 0.5")
    kernrig(kernrig.write("b.yaml", "kind: asv\nsource: s.py"), "mlflow.enabled=false", code=1)
    (result,) = kernrig.results()
    assert result["status"] == "timeout" and "timeout.case=10.5" in result["reason"]


def test_the_users_deadline_wins_even_if_it_equals_the_default(kernrig):
    kernrig.write("s.py", "def time_nothing():\n    pass\ntime_nothing.timeout = 0.5")
    config = kernrig.write("b.yaml", "kind: asv\nsource: s.py")
    plans = [api.plan(api.Request(config, given)) for given in ([], ["timeout.case=300s"])]
    assert [plan.cases[0].benchmark.timeout.case_s for plan in plans] == [10.5, 300]
