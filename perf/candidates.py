"""How long a run of many small candidates takes, side by side with another checkout of kernrig."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODULE = "import torch\n\nclass {}(torch.nn.Module):\n    def forward(self, x):\n        return {}\n"
INPUTS = "\ndef get_inputs():\n    return [torch.randn(64, 64)]\n"
BENCHMARK = """
kind: python
inputs: ref.py:get_inputs
check: {variant: ref}
threads: 1
variants:
  ref: {module: "ref.py:Model"}
"""


def write_problem(folder: Path, count: int, answer: str = "x.clamp(min=0)") -> None:
    """Write the candidates, a config with a `*`, and one that lists them, for a checkout that has no `*`."""
    (folder / "ref.py").write_text(MODULE.format("Model", "x.relu()") + INPUTS)
    (folder / "c").mkdir()
    for number in range(count):
        (folder / f"c/c{number}.py").write_text(MODULE.format("ModelNew", answer))
    (folder / "star.yaml").write_text(BENCHMARK + '  tries: {module: "c/*.py:ModelNew"}\n')
    listed = "".join(f'  c{number}: {{module: "c/c{number}.py:ModelNew"}}\n' for number in range(count))
    (folder / "listed.yaml").write_text(BENCHMARK + listed)


def run_s(checkout: Path, config: Path, count: int, overrides: list[str]) -> float:
    """Run a config into a new store, and make sure that every candidate was measured."""
    with tempfile.TemporaryDirectory() as outputs:
        command = [sys.executable, "-m", "runner", config.name, f"output_dir={outputs}", *overrides]
        environment = {**os.environ, "PYTHONPATH": str(checkout)}
        start = time.perf_counter()
        subprocess.run(command, cwd=config.parent, env=environment, check=True, capture_output=True)
        elapsed_s = time.perf_counter() - start
        results = map(json.loads, Path(outputs, "latest/results.jsonl").read_text().splitlines())
        assert len({result["case"] for result in results if result["status"] == "ok"}) == count + 1
    return elapsed_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout, as `git worktree add --detach FOLDER 71929f0` makes")
    parser.add_argument(
        "overrides", nargs="*", help="for both sides, such as mlflow.enabled=false or measure.samples=10"
    )
    parser.add_argument("--candidates", type=int, default=199)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sides = {"other": (options.other.resolve(), "listed.yaml"), "this": (Path(__file__).parents[1], "star.yaml")}
    times_s: dict[str, list[float]] = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as folder:
        write_problem(Path(folder), options.candidates)
        for _ in range(options.repeats):  # in turn, so that both see the same load
            for side, (checkout, config) in sides.items():
                times_s[side].append(run_s(checkout, Path(folder, config), options.candidates, options.overrides))
                print(f"{side}: {times_s[side][-1]:.1f} s", flush=True)
    print(f"this takes {statistics.median(times_s['this']) / statistics.median(times_s['other']):.2f} of the time")


if __name__ == "__main__":
    main()
