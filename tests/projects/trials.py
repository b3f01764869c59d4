"""Gating random projects with the real command, and judging what it says.

Python reads an environment's .pth files as it starts. So a batch of projects is installed first, and then one process
of that environment gates them all, on a warm fork server. That process is this module.
"""

import json
import os
import subprocess
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from tests.projects.parts import Parts, draw, twin_of
from tests.projects.project import ROOT, Project
from tests.projects.proof import work_ratio
from tests.projects.sources import CASE
from tests.support import warm


@dataclass(frozen=True)
class Trial:
    """What the command said of one project."""

    seed: int
    is_twin: bool
    exit_code: int | None  # None if it raised
    verdicts: dict[str, str]  # by case
    reason: str
    seconds: float

    @property
    def parts(self) -> Parts:
        return parts_of(self.seed, self.is_twin)

    @property
    def verdict(self) -> str:
        return self.verdicts.get(CASE, "no verdict")

    @property
    def is_right(self) -> bool:
        if self.is_twin:
            return self.exit_code == 0 and self.verdict == "same" and set(self.verdicts.values()) == {"same"}
        return self.exit_code == 1 and self.verdict in ("slower", "failed")

    def __str__(self) -> str:
        parts = ", ".join(f"{name}={value}" for name, value in self.parts.chosen().items() if value is not False)
        title = f"seed {self.seed}{', twin' * self.is_twin}: {self.verdict}, exit {self.exit_code}"
        return f"{title}\n  parts: {parts}\n  reason: {self.reason}"


def parts_of(seed: int, is_twin: bool) -> Parts:
    return twin_of(draw(seed)) if is_twin else draw(seed)


def run_batch(seeds: Iterable[int], folder: Path) -> Iterator[Trial]:
    """Make each seed's project and its twin in an empty folder, and gate them."""
    by_python = defaultdict(list)
    for seed in seeds:
        for is_twin in (False, True):
            project = Project(parts_of(seed, is_twin), folder)
            project.start()
            by_python[project.environment.python].append((seed, is_twin))
    env = {**os.environ, "KERNRIG_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "200"}
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        env.pop(name, None)
    for python, projects in by_python.items():
        command = [python, "-P", "-m", "tests.projects.trials", folder, json.dumps(projects)]
        with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as process:
            yield from (Trial(**json.loads(line)) for line in process.stdout)
        if process.returncode:
            raise RuntimeError(f"the process that gates {projects} exited with {process.returncode}")


def _kernrig(project: Project, is_changed: bool) -> subprocess.CompletedProcess:
    folder, words = project.command(is_changed)
    try:
        return warm.run_warm(words, folder, {})
    except Exception:
        return subprocess.CompletedProcess(words, None, "", traceback.format_exc())


def _gate(project: Project) -> Trial:
    parts = project.parts
    if parts.earlier_run:
        _kernrig(project, is_changed=False)
    project.change()
    ratio = work_ratio(project)
    if ratio != (1 if parts.is_twin else 3):
        raise RuntimeError(f"the generator is at fault: {project.home.name} has {ratio} times the work")
    start = time.monotonic()
    done = _kernrig(project, is_changed=True)
    cases = json.loads(done.stdout)["cases"] if done.stdout else []
    verdicts = {case["case"].split()[0]: case["verdict"] for case in cases}
    reasons = dict.fromkeys(f"{case['verdict']} ({case['ratio']}): {case['reason']}" for case in cases)
    reason = " | ".join(reasons) or done.stderr[-1500:]
    return Trial(parts.seed, parts.is_twin, done.returncode, verdicts, reason, round(time.monotonic() - start, 2))


if __name__ == "__main__":
    with warm.hosts:
        for seed, is_twin in json.loads(sys.argv[2]):
            print(json.dumps(asdict(_gate(Project(parts_of(seed, is_twin), Path(sys.argv[1]))))), flush=True)
