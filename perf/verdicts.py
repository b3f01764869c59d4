"""How often `kernrig ab` is wrong, on real runs of a CPU matmul: identical sides, and one with 10% more work."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

BENCHMARK = f"""
kind: python
call: {Path(__file__).resolve().parent}/subjects.py:products
threads: 1
axes: {{repeats: 10}}
tensors: {{a: {{shape: [96, 96]}}}}
args: [a, repeats]
"""


def trial(repeats: int, seed: int) -> tuple[str, int, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "products.yaml").write_text(BENCHMARK)
        sides = ["repeats=10", f"repeats={repeats}"]
        command = [
            sys.executable,
            "-m",
            "runner",
            "ab",
            *sides,
            "products.yaml",
            f"seed={seed}",
            "mlflow.enabled=false",
        ]
        start = time.monotonic()
        done = subprocess.run([*command, "--json"], cwd=folder, capture_output=True, text=True)
    if not done.stdout:
        raise SystemExit(done.stderr)
    (case,) = json.loads(done.stdout)["cases"]
    return case["verdict"], case["rounds"], time.monotonic() - start


def measure(title: str, repeats: int, trials: int) -> Counter[str]:
    found = []
    for seed in range(trials):
        found.append(trial(repeats, seed))
        print(f"{title} {seed}: {found[-1][0]} after {found[-1][1]} pairs, {found[-1][2]:.1f} s", file=sys.stderr)
    verdicts, pairs, seconds = zip(*found, strict=True)
    print(
        f"{title}: {dict(Counter(verdicts))} in {trials} trials; median {statistics.median(pairs):g} pairs and "
        f"{statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s",
        flush=True,
    )
    return Counter(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--identical", type=int, default=150, metavar="TRIALS")
    parser.add_argument("--slower", type=int, default=40, metavar="TRIALS")
    options = parser.parse_args()
    slower = measure("10% more work", 11, options.slower)
    same = measure("identical", 10, options.identical)
    targets = {
        "at least 95% of slowdowns caught": slower["slower"] >= 0.95 * options.slower,
        "at most 2% false alarms": same["slower"] + same["faster"] <= 0.02 * options.identical,
        "`same` in at least 75%": same["same"] >= 0.75 * options.identical,
    }
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return not all(targets.values())


if __name__ == "__main__":
    sys.exit(main())
