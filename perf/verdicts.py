"""How often `kernrig ab` is wrong and how soon it answers, on real runs of a CPU matmul beside a load of its own."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BENCHMARK = f"""
kind: python
call: {ROOT}/perf/subjects.py:products
threads: 1
axes: {{repeats: 20}}
tensors: {{a: {{shape: [96, 96]}}}}
args: [a, repeats]
"""
# It works for up to 0.3 s and then rests for up to 0.3 s.
LOAD = """
import random, time
while True:
    end = time.monotonic() + 0.3 * random.random()
    while time.monotonic() < end:
        bytes(2**22)
    time.sleep(0.3 * random.random())
"""
Trial = tuple[str, int, float]


def trial(repeats: int, seed: int) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "b.yaml").write_text(BENCHMARK)
        words = ["ab", "repeats=20", f"repeats={repeats}", "b.yaml", f"seed={seed}", "mlflow.enabled=false", "--json"]
        env, start = {**os.environ, "PYTHONPATH": str(ROOT)}, time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", "runner", *words], cwd=folder, env=env, capture_output=True, text=True
        )
    if not done.stdout:
        raise SystemExit(done.stderr)
    (case,) = json.loads(done.stdout)["cases"]
    return case["verdict"], case["rounds"], time.monotonic() - start


@contextlib.contextmanager
def loaded(processes: int) -> Iterator[None]:
    started = [subprocess.Popen([sys.executable, "-c", LOAD]) for _ in range(processes)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


def tell(title: str, trials: list[Trial]) -> None:
    verdicts, pairs, seconds = zip(*trials, strict=True)
    print(
        f"{title}: {dict(Counter(verdicts))} in {len(trials)} trials; median {statistics.median(pairs):g} pairs and "
        f"{statistics.median(seconds):.1f} s, mean {statistics.fmean(seconds):.1f} s, longest {max(seconds):.1f} s"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--identical", type=int, default=300, metavar="TRIALS")
    parser.add_argument("--slower", type=int, default=100, metavar="TRIALS")
    parser.add_argument(
        "--load", type=int, default=os.cpu_count(), metavar="PROCESSES", help="each is busy half the time"
    )
    options = parser.parse_args()
    found: dict[str, list[Trial]] = defaultdict(list)
    kinds = {"5% more work": (21, options.slower), "identical": (20, options.identical)}
    order = sorted((seed / count, kind, seed) for kind, (_, count) in kinds.items() for seed in range(count))
    with loaded(options.load):
        for _, kind, seed in order:
            found[kind].append(last := trial(kinds[kind][0], seed))
            print(f"{kind} {seed}: {last[0]} after {last[1]} pairs, {last[2]:.1f} s", file=sys.stderr)
    for kind, trials in sorted(found.items()):
        tell(kind, trials)
    slower, same = (Counter(verdict for verdict, _, _ in found[kind]) for kind in kinds)
    targets = {
        "at least 95% of slowdowns caught": slower["slower"] >= 0.95 * options.slower,
        "at most 1% false alarms": same["slower"] + same["faster"] <= 0.01 * options.identical,
    }
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return not all(targets.values())


if __name__ == "__main__":
    sys.exit(main())
