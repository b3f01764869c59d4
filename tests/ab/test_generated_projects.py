"""`ab` passes no slowdown in a random project, and passes its harmless twin. perf/gate.py runs hundreds of these."""

import shutil

import pytest

from tests.projects.parts import CHOICES, draw, twin_of
from tests.projects.project import Project
from tests.projects.proof import work_ratio
from tests.projects.trials import Trial, run_batch

SEEDS = (5, 20, 21, 31)
needs_compiler = pytest.mark.skipif(not (shutil.which("cc") and shutil.which("make")), reason="needs cc and make")


@needs_compiler
@pytest.mark.slow
def test_a_slowdown_never_passes_and_its_twin_does(tmp_path):
    trials = list(run_batch(SEEDS, tmp_path))
    assert len(trials) == 2 * len(SEEDS)
    assert not (wrong := [str(trial) for trial in trials if not trial.is_right]), "\n".join(wrong)


@pytest.mark.parametrize("first", [0, 10_000, 104_729, 987_654_321])
def test_three_hundred_seeds_cover_every_part(first):
    projects = [draw(seed) for seed in range(first, first + 300)]
    wanted = {(name, value) for name, values in CHOICES.items() for value in values if value is not None}
    for group in (projects, map(twin_of, projects)):
        missing = wanted - {item for parts in group for item in parts.chosen().items()}
        assert missing <= (set() if group is projects else {("build", "partial")})


def test_a_twin_has_a_change_and_all_that_it_needs():
    twins = [twin_of(draw(seed)) for seed in range(1000)]
    assert all(twin.can_be_measured and (twin.harmless or twin.rename) for twin in twins)


@needs_compiler
def test_the_proof_counts_the_repository_and_not_the_plan(tmp_path):
    plain = {"site": "core", "sides": "tree", "edit": "unstaged", "rename": None, "install": "none", "native": None}
    parts = next(parts for parts in map(draw, range(100_000)) if plain.items() <= vars(parts).items())
    project = Project(parts, tmp_path)
    project.start()
    assert work_ratio(project) == 1
    project.change()
    assert work_ratio(project) == 3


@pytest.mark.parametrize(
    ("is_twin", "exit_code", "verdict"),
    [(False, 0, "same"), (False, 0, "slower"), (False, 1, "new"), (False, None, "failed"), (True, 1, "failed")],
)
def test_a_pass_a_crash_or_a_refusal_is_counted_as_wrong(is_twin, exit_code, verdict):
    assert not Trial(0, is_twin, exit_code, {"work": verdict}, "", 0).is_right
