"""Fixtures for driving the installed command as a user would."""

import compileall
import functools
import gc
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import warm

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"):
    os.environ.pop(name, None)

# Tests expect the CPU on any machine. Those that are marked `gpu` get the GPUs back.
VISIBLE_GPUS = os.environ.setdefault("KERNRIG_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

COMMAND = [sys.executable, "-m", "runner"]
QUICK = ["measure.warmup=1", "measure.samples=3", "timeout.case=90s", "mlflow.enabled=false"]
# The files that take the longest in any suite. Each `make` target prints its slowest tests.
LONGEST = (
    "mock_gpu/test_commands.py",
    "gpu/test_launchers.py",
    "gpu/test_extension.py",
    "gpu/test_corpus.py",
    "worker/compile/test_extension.py",
    "cluster/test_hosts.py",
    "test_docs.py",
    "worker/compile/test_compilers.py",
    "ab/test_revisions.py",
    "corpus/test_corpus.py",
    "worker/check/test_fp8.py",
    "launch/test_faults.py",
    "test_shipped.py",
)


def pytest_addoption(parser):
    parser.addoption("--mock-gpu", action="store_true", help="give the tests that are marked mock_gpu pretended GPUs")
    parser.addoption("--gpu-record", metavar="FILE", help="where the GPU tests' card, figures and samples are written")


def pytest_configure(config):
    from tests.support.gpu_record import GpuRecord

    # Under PYTHONDONTWRITEBYTECODE every process that a test starts would compile the package anew.
    compileall.compile_dir(config.rootpath / "runner", quiet=2)
    path, is_mock = config.getoption("--gpu-record"), config.getoption("--mock-gpu")
    if path or not is_mock:
        config.pluginmanager.register(
            GpuRecord(path or config.rootpath / "outputs/gpu-tests.json", is_mock), "gpu-record"
        )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # the imports make millions of objects that stay, and that no later collection need walk
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)  # Hydra makes so many objects that the default collects all the time
        gc.enable()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # threads that spin for a core which other tests hold are several times slower


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, hand out the long files first and those that start no process last, so that all end together."""
    if not hasattr(config, "workerinput"):
        return
    with_processes = {item.path for item in items if "kernrig" in item.fixturenames or item.get_closest_marker("slow")}
    ranks = {config.rootpath / "tests" / name: rank for rank, name in enumerate(LONGEST)}
    items.sort(key=lambda item: (ranks.get(item.path, len(ranks)), item.path not in with_processes))


def pytest_sessionfinish():
    warm.hosts.close()


@pytest.fixture(autouse=True, scope="session")
def own_build_cache(tmp_path_factory):
    os.environ["KERNRIG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@functools.cache
def describe_machine():
    """As the tests that have GPUs see it."""
    code = "from runner.worker.probe import probe; print(probe().model_dump_json())"
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def describe_gpu():
    return describe_machine()["gpus"][0]


@pytest.fixture(autouse=True, scope="module")  # before the fixtures that a module's tests share
def gpus(request, tmp_path_factory):
    """How many GPUs the commands of this module's tests see: real ones, pretended ones, or none."""
    marks = {mark.name for mark in request.node.iter_markers()} & {"gpu", "mock_gpu"}
    if not marks:
        yield 0
        return
    with pytest.MonkeyPatch.context() as patch:
        if "mock_gpu" in marks and request.config.getoption("--mock-gpu"):
            from tests.mock_gpu.build import environment

            patch.delenv("CUDA_VISIBLE_DEVICES")
            for name, value in environment(tmp_path_factory.mktemp("mock")).items():
                patch.setenv(name, value)
        elif "gpu" not in marks:
            pytest.skip("needs the mock GPU: make test-mock-gpu")
        elif request.config.getoption("--mock-gpu"):
            pytest.skip("needs a real GPU: make test-gpu")
        else:
            patch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE_GPUS)
            if VISIBLE_GPUS == "all":
                patch.delenv("CUDA_VISIBLE_DEVICES")
        if not (machine := describe_machine())["gpus"]:
            assert not request.config.getoption("--mock-gpu"), "the mock GPU is not seen"
            pytest.skip(machine["gpu_problem"] or "needs an NVIDIA GPU")
        if record := request.config.pluginmanager.get_plugin("gpu-record"):
            record.begin(machine, tmp_path_factory.getbasetemp())
        yield len(machine["gpus"])


class Kernrig:
    """The command, run in an empty folder.

    It runs warm: `main` is called in this process, and the workers come from the session's host. It runs cold, as a
    process of its own, from `start`, in a test that is marked `cold`, with variables in `env`, and on a real GPU.
    Only a cold command has a `timeout`; a warm one has its cases' own.
    """

    def __init__(self, folder, cold=False, dynamo=False):
        self.folder = folder
        self.dynamo = dynamo
        self._cold = cold

    def _is_cold(self, env):
        has_real_gpu = os.environ.get("CUDA_VISIBLE_DEVICES") != "" and "MOCK_GPU_BUILT" not in os.environ
        # An import may read any variable, but the mock GPU reads its own in the worker.
        return self._cold or has_real_gpu or any(not name.startswith("MOCK_GPU_") for name in env)

    def __call__(self, *arguments, code=0, env=None, timeout=240):
        words = list(map(str, arguments))
        environment = {**os.environ, "COLUMNS": "80", **(env or {})}
        if self._is_cold(env or {}):
            done = subprocess.run(
                [*COMMAND, *words], cwd=self.folder, env=environment, capture_output=True, text=True, timeout=timeout
            )
        else:
            done = warm.run_warm(words, self.folder, environment, self.dynamo)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def quick(self, *arguments, **options):
        """Measure briefly and without MLflow, and give the results."""
        given = {str(argument).partition("=")[0] for argument in arguments}
        self.last = self(*arguments, *(word for word in QUICK if word.partition("=")[0] not in given), **options)
        return self.results()

    def start(self, *arguments, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        environment = {**os.environ, **(env or {})}
        return subprocess.Popen([*COMMAND, *map(str, arguments)], cwd=self.folder, env=environment, **options)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def by_case(self, *arguments, **options):
        return {result["case"]: result for result in self.quick(*arguments, **options)}

    @property
    def latest(self):
        return (self.folder / "outputs" / "latest").resolve()

    def results(self, run=None):
        files = sorted(Path(run or self.latest).rglob("results.jsonl"))
        return [json.loads(line) for path in files for line in path.read_text().splitlines()]


@pytest.fixture
def kernrig(request, tmp_path):
    marks = {mark.name for mark in request.node.iter_markers()}
    return Kernrig(tmp_path, cold="cold" in marks, dynamo="dynamo" in marks)


@pytest.fixture
def measure(kernrig, monkeypatch):
    """`runner.run`, briefly and without MLflow. The whole test has the warm host, also where it calls `runner.api`."""
    import runner

    monkeypatch.chdir(kernrig.folder)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments, code=0, quick=True):
        given = {str(argument).partition("=")[0] for argument in arguments}
        defaults = [word for word in (QUICK if quick else QUICK[-1:]) if word.partition("=")[0] not in given]
        finished = runner.run(*map(str, arguments), *defaults)
        assert finished.exit_code == code, [(result.case, result.status, result.reason) for result in finished.results]
        return finished

    with warm.warm_host(kernrig.dynamo):
        yield run
