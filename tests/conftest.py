"""Fixtures for driving the installed command as a user would."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

COMMAND = [sys.executable, "-m", "runner"]
QUICK = ["measure.warmup=1", "measure.samples=3", "timeout.case=90s", "mlflow.enabled=false"]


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
    from runner.execute.local import LocalHost

    with contextlib.closing(LocalHost()) as host:
        yield host


@pytest.fixture
def measure(kernrig, warm_host, monkeypatch):
    """`runner.run`, briefly and without MLflow. Tests share one warm server, which saves an import of torch each."""
    import runner

    monkeypatch.chdir(kernrig.folder)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("runner.pipeline.survey.local_host", lambda _=(): contextlib.nullcontext(warm_host))

    def run(*arguments, code=0, quick=True):
        given = {str(argument).partition("=")[0] for argument in arguments}
        defaults = [word for word in (QUICK if quick else QUICK[-1:]) if word.partition("=")[0] not in given]
        finished = runner.run(*map(str, arguments), *defaults)
        assert finished.exit_code == code, [(result.case, result.status, result.reason) for result in finished.results]
        return finished

    return run
