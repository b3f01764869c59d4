"""The order of the GPU tests, and what they share."""

import os
import subprocess
from pathlib import Path

import pytest

from runner.cli.doctor import RUNS
from tests.conftest import COMMAND, Kernrig

HERE = Path(__file__).parent
# The most basic first, so that a run which is cut short has told the most. Any other module comes last.
ORDER = (
    "basics",
    "times",
    "side_streams",
    "kernels",
    "hopper",
    "fp8",
    "launchers",
    "functions",
    "training",
    "counters",
    "corpus",
)
_CORES_TO_SPARE = 8


def pytest_collection_modifyitems(items):
    places = [index for index, item in enumerate(items) if item.path.parent == HERE]
    ranks = {f"test_{name}": rank for rank, name in enumerate(ORDER)}
    ordered = sorted((items[index] for index in places), key=lambda item: ranks.get(item.path.stem, len(ranks)))
    for index, item in zip(places, ordered, strict=True):
        items[index] = item


@pytest.fixture(scope="session")
def background():
    """Commands that run beside the tests."""
    started = []
    yield started
    for process in started:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module", autouse=True)
def early_build(gpus, request, background):
    """A torch extension takes over a minute to build, which cores to spare can do during the other tests."""
    if not (background or request.config.getoption("--mock-gpu")) and len(os.sched_getaffinity(0)) >= _CORES_TO_SPARE:
        background.append(subprocess.Popen([*COMMAND, "plan", HERE / "code/extension.yaml"], stdout=subprocess.DEVNULL))


@pytest.fixture(scope="session")
def known_results():
    return {}


@pytest.fixture(scope="module")
def known(gpus, known_results, tmp_path_factory):
    """The results of the doctor's cases, by benchmark and variant. They are measured once, while the GPUs are seen."""
    if not known_results:
        kernrig = Kernrig(tmp_path_factory.mktemp("known"))
        kernrig(RUNS[1][0].file, "mlflow.enabled=false", code=1)
        known_results.update({result["axes"].get("variant", result["bench"]): result for result in kernrig.results()})
    return known_results
