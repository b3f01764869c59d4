"""Fixtures for driving the installed command as a user would."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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


def pytest_addoption(parser):
    parser.addoption("--mock-gpu", action="store_true", help="give the tests that are marked mock_gpu pretended GPUs")
    parser.addoption("--gpu-record", metavar="FILE", help="where the GPU tests' card, figures and samples are written")


def pytest_configure(config):
    from tests.support.gpu_record import GpuRecord

    path, is_mock = config.getoption("--gpu-record"), config.getoption("--mock-gpu")
    if path or not is_mock:
        config.pluginmanager.register(
            GpuRecord(path or config.rootpath / "outputs/gpu-tests.json", is_mock), "gpu-record"
        )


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
    """The command, run in an empty folder."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *arguments, code=0, env=None, timeout=240):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, "COLUMNS": "80", **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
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
def kernrig(tmp_path):
    return Kernrig(tmp_path)


@pytest.fixture(scope="session")
def warm_host():
    from runner.launch.host import LocalHost

    with contextlib.closing(LocalHost()) as host:
        yield host


@pytest.fixture
def measure(kernrig, warm_host, monkeypatch):
    """`runner.run`, briefly and without MLflow. Tests share one warm server, which saves an import of torch each."""
    import runner

    monkeypatch.chdir(kernrig.folder)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("runner.runs.hosts.local_host", lambda _=(): contextlib.nullcontext(warm_host))

    def run(*arguments, code=0, quick=True):
        given = {str(argument).partition("=")[0] for argument in arguments}
        defaults = [word for word in (QUICK if quick else QUICK[-1:]) if word.partition("=")[0] not in given]
        finished = runner.run(*map(str, arguments), *defaults)
        assert finished.exit_code == code, [(result.case, result.status, result.reason) for result in finished.results]
        return finished

    return run
