"""`kind: pytest`, on real tests with real fixtures."""

import json

import pytest

from tests.conftest import Kernrig

CONFTEST = """
import pytest

def note(text):
    with open("journal", "a") as file:
        print(text, file=file)

def pytest_addoption(parser):
    parser.addoption("--rows", type=int, default=1)

@pytest.fixture(scope="session")
def rows(request):
    note("session up")
    yield request.config.getoption("--rows")
    note("session down")

@pytest.fixture(scope="module", params=["a"])
def table(request, rows):
    yield [request.param] * rows
    note("module down")

@pytest.fixture
def breaks():
    yield
    raise RuntimeError("in the teardown")
"""
TESTS = """
import time
import pytest, torch

@pytest.mark.benchmark(group="tables", min_rounds=3)
def check_fixtures(benchmark, table):
    assert benchmark(len, table) == 7
    benchmark.extra_info["median_s"] = benchmark.stats["median"]

def check_pedantic(benchmark):
    events = []
    def setup():
        time.sleep(0.05)
        events.append("s")
        return ([1],), {}
    def use_up(stack):
        events.append("c")
        return stack.pop()
    assert benchmark.pedantic(use_up, setup=setup, teardown=lambda stack: events.append("t"), rounds=2) == 1
    assert "".join(events) == "sct" * (len(events) // 3)

class TestForms:
    def check_decorator(self, benchmark):
        with torch.no_grad():
            @benchmark
            def result():
                time.sleep(0.002)
                return torch.is_grad_enabled()
        assert result is False

def check_wrong(benchmark):
    assert benchmark(int) == 1

def check_teardown(benchmark, breaks):
    benchmark(int)

def check_unused(benchmark):
    pass

def check_lazy(benchmark):
    benchmark(lambda: (number for number in range(9)))

def check_spent(benchmark):
    benchmark.pedantic(sum, args=(iter(range(999)),), rounds=1)

@pytest.mark.skip(reason="not today")
def check_skip(benchmark):
    benchmark(int)

@pytest.mark.xfail(reason="known")
def check_xfail(benchmark):
    benchmark(lambda: 1 / 0)

@pytest.mark.slow
def check_deselected(benchmark):
    benchmark(int)

def check_no_benchmark():
    raise SystemExit
"""
INI = """
[pytest]
python_functions = check_*
addopts = --benchmark-disable --benchmark-autosave -n 2 -m "not slow" --strict-markers
markers = slow
filterwarnings = error
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    kernrig = Kernrig(tmp_path_factory.mktemp("pytest"))
    for name, text in {"conftest.py": CONFTEST, "tests/test_a.py": TESTS, "pytest.ini": INI}.items():
        kernrig.write(name, text)
    file = kernrig.write("b.yaml", "kind: pytest\nsource: tests/test_a.py\noptions: [--rows=7]")
    kernrig.by_test = {result["axes"]["test"]: result for result in kernrig.quick(file, code=1)}
    return kernrig


def test_fixtures_options_and_notes_work_and_nothing_is_left_behind(ran):
    result = ran.by_test["check_fixtures"]
    assert (result["case"], result["status"]) == ("b[test=check_fixtures,table=a]", "ok"), result["reason"]
    assert (ran.folder / "journal").read_text() == "session up\nmodule down\nsession down\n"
    assert result["method"]["test_group"] == "tables"
    assert result["method"]["extra_info"]["median_s"] == pytest.approx(result["metrics"]["time_us"] / 1e6)
    assert not {".benchmarks", ".pytest_cache"} & {path.name for path in ran.folder.iterdir()}


def test_the_suites_files_are_recorded_as_loaded(ran):
    loaded = json.loads((ran.latest / "run.json").read_text())["loaded"]
    assert {str(ran.folder / "conftest.py"), str(ran.folder / "tests/test_a.py")} <= loaded.keys()


def test_a_set_up_comes_before_every_call_and_is_not_timed(ran):
    result = ran.by_test["check_pedantic"]
    assert result["status"] == "ok", result["reason"]
    assert result["metrics"]["time_min_us"] < 50_000


def test_the_call_is_timed_inside_the_test(ran):
    result = ran.by_test["TestForms::check_decorator"]
    assert result["status"] == "ok" and result["metrics"]["time_min_us"] >= 2000, result["reason"]


@pytest.mark.parametrize(
    ("test", "status", "reason"),
    [
        ("check_wrong", "error", "assert benchmark(int) == 1"),
        ("check_teardown", "error", "in the teardown"),
        ("check_unused", "error", "not used at all"),
        ("check_lazy", "error", "generator"),
        ("check_spent", "error", "ran out"),
        ("check_skip", "skipped", "not today"),
        ("check_xfail", "skipped", "it fails as expected: known"),
    ],
)
def test_what_has_no_true_time_says_why(ran, test, status, reason):
    result = ran.by_test[test]
    assert result["status"] == status and reason in result["reason"] and "time_us" not in result["metrics"]


def test_other_tests_are_left_out(ran):
    assert not {"check_deselected", "check_no_benchmark"} & ran.by_test.keys()
    assert "deselect check_deselected" in ran.last.stderr


PARAMETERS = """
import pathlib
import numpy as np, pytest

@pytest.mark.parametrize("n", [2, 4])
@pytest.mark.parametrize("data", [object(), {1}])
def test_opaque(benchmark, n, data):
    benchmark.extra_info["n"] = benchmark(int, n)

@pytest.mark.parametrize("n,twice", [(2, 4), (3, 6)])
def test_joint(benchmark, n, twice):
    benchmark(int)

@pytest.mark.parametrize("device,dtype,path", [("cpu", np.float32, pathlib.Path(__file__)), ("cpu", object, None)])
def test_names(benchmark, device, dtype, path):
    benchmark(int)
"""


@pytest.fixture
def planned(kernrig):
    kernrig.write("test_p.py", PARAMETERS)

    def planned(*words, keys="", code=0):
        file = kernrig.write("b.yaml", f"kind: pytest\nsource: test_p.py\n{keys}")
        done = kernrig("plan", file, "--json", *words, code=code)
        return done.stderr if code else [row["case"][2:-1] for row in json.loads(done.stdout)]

    return planned


def test_parameters_become_axes_with_names_that_do_not_vary(planned):
    assert sorted(planned("n=2")) == [
        "test=test_joint,n=2,twice=4",
        "test=test_names,param_device=cpu,dtype=float32,path=test_p.py",
        "test=test_names,param_device=cpu,dtype=object,path=None",
        "test=test_opaque,n=2,data=data0",
        "test=test_opaque,n=2,data=data1",
    ]
    assert planned("test=*t", keys="where: twice > 4") == ["test=test_joint,n=3,twice=6"]


def test_a_parameter_that_varies_by_itself_takes_a_new_value(planned, kernrig):
    assert planned("n=9", "test=[test_joint,test_opaque]", code=2).count("no test has test=test_joint") == 1
    planned()
    (result,) = kernrig.quick("b.yaml", "n=9", "data=data1", "test=test_opaque")
    assert (result["axes"]["n"], result["method"]["extra_info"]) == (9, {"n": 9})


@pytest.mark.parametrize(
    ("words", "keys", "message"),
    [
        (["twise=4"], "", "no test has a parameter 'twise'. Did you mean 'twice'?"),
        (["twice=5"], "", "no test has twice=5"),
        ([], "require: [tim_us < 5]", "'tim_us' is no metric"),
        ([], "where: m > 1", "'m'"),
        ([], "args: [1]", "takes no `args`"),
        ([], "options: [--no-such]", "unrecognized arguments: --no-such"),
        ([], "options: [-k, nothing]", "nothing that can be timed"),
        (["bench.b.source=gone"], "", "there is no file or folder"),
    ],
)
def test_mistakes_are_refused(planned, words, keys, message):
    assert message in " ".join(planned(*words, keys=keys, code=2).split())


def test_a_file_that_cannot_be_collected_fails_whatever_is_selected_and_resume_goes_on(kernrig):
    kernrig.write("tests/test_a.py", "import no_such_module")
    kernrig.write("tests/test_b.py", "def test_b(benchmark): benchmark(int)")
    file = kernrig.write("b.yaml", "kind: pytest\nsource: tests")
    good, bad = kernrig.quick(file, "test=test_b", code=1)
    assert (good["case"], good["status"], bad["status"]) == ("b[test=test_b.py::test_b]", "ok", "error")
    assert "No module named 'no_such_module' (test_a.py:1)" in bad["reason"]
    stored = kernrig.latest / "results.jsonl"
    stored.write_text("")
    kernrig("resume", "latest", code=1)
    assert [result["case"] for result in kernrig.results()] == [good["case"], bad["case"]]


@pytest.mark.parametrize(("kind", "module"), [("pytest", "pytest_benchmark"), ("asv", "asv_runner")])
def test_a_missing_extra_is_told_with_its_cure(kernrig, kind, module):
    kernrig.write("site/sitecustomize.py", f"import sys\nsys.modules['{module}'] = None")
    kernrig.write("test_a.py", "")
    file = kernrig.write("b.yaml", f"kind: {kind}\nsource: test_a.py\nenv: {{PYTHONPATH: {kernrig.folder}/site}}")
    assert f"pip install {module.replace('_', '-')}" in " ".join(kernrig(file, code=2).stderr.split())


def test_threads_that_kernrig_wakes_are_not_the_codes(measure, kernrig):
    kernrig.write("test_one.py", "def test_sum(benchmark): benchmark(sum, range(1000))")
    file = kernrig.write("b.yaml", "kind: pytest\nsource: test_one.py\nthreads: 1")
    (result,) = measure(file, "measure.budget=20ms", "measure.warmup=1").results
    assert "threaded" not in result.method
