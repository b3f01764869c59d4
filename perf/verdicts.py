"""How often `kernrig ab` is wrong and how soon it answers, on real runs of CPU matmuls beside a load of its own."""

import argparse
import contextlib
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
MATMUL = f"""
kind: python
call: {ROOT}/perf/subjects.py:products
threads: 1
axes: {{repeats: 20}}
tensors: {{a: {{shape: [96, 96]}}}}
args: [a, repeats]
"""
THREADED = MATMUL.replace("threads: 1", "threads: 2").replace("96, 96", "192, 192")
UNEVEN = f"""
kind: python
setup: {ROOT}/perf/subjects.py:uneven
threads: 1
axes: {{repeats: 4, dear: 1, order: periodic}}
tensors: {{a: {{shape: [96, 96]}}}}
"""
IRREGULAR = UNEVEN.replace("periodic", "random")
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


class Subject(NamedTuple):
    """A benchmark, its side A, and the side B that is slower."""

    text: str
    old: str
    slower: str
    change: str
    must_be_caught: bool = True  # otherwise it must only never pass, since waiting threads leave a verdict open


SUBJECTS = {
    "one-thread": Subject(MATMUL, "repeats=20", "repeats=21", "5% more work"),
    "threaded": Subject(THREADED, "repeats=20", "repeats=24", "20% more work", must_be_caught=False),
    "periodic": Subject(UNEVEN, "dear=1", "dear=2", "20% more work, in every 500th call"),
    "irregular": Subject(IRREGULAR, "dear=1", "dear=2", "20% more work, in a random fifth of the calls"),
}


def trial(subject: Subject, is_slower: bool, seed: int, max_rounds: int) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "b.yaml").write_text(subject.text)
        words = ["ab", subject.old, subject.slower if is_slower else subject.old, "b.yaml", f"seed={seed}"]
        words += ["mlflow.enabled=false", f"--max-rounds={max_rounds}", "--json"]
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


def title(name: str, is_slower: bool) -> str:
    return f"{name}, {SUBJECTS[name].change if is_slower else 'identical'}"


def tell(heading: str, trials: list[Trial]) -> None:
    verdicts, pairs, seconds = zip(*trials, strict=True)
    print(
        f"{heading}: {dict(Counter(verdicts))} in {len(trials)} trials; median {statistics.median(pairs):g} pairs and "
        f"{statistics.median(seconds):.1f} s, mean {statistics.fmean(seconds):.1f} s, longest {max(seconds):.1f} s"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--identical", type=int, default=300, metavar="TRIALS")
    parser.add_argument("--slower", type=int, default=100, metavar="TRIALS")
    parser.add_argument(
        "--load", type=int, default=os.cpu_count(), metavar="PROCESSES", help="each is busy half the time"
    )
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--max-rounds", type=int, default=192)
    parser.add_argument("--minutes", type=float, default=math.inf, help="begin no trial after this long")
    options = parser.parse_args()
    counts = {False: options.identical, True: options.slower}
    order = sorted(
        (seed / count, name, is_slower, seed)
        for name in options.subjects
        for is_slower, count in counts.items()
        for seed in range(count)
    )
    trials: dict[tuple[str, bool], list[Trial]] = defaultdict(list)
    end_s = time.monotonic() + 60 * options.minutes
    with loaded(options.load):
        for _, name, is_slower, seed in itertools.takewhile(lambda _: time.monotonic() < end_s, order):
            trials[name, is_slower].append(last := trial(SUBJECTS[name], is_slower, seed, options.max_rounds))
            print(f"{title(name, is_slower)} {seed}: {last[0]} after {last[1]} pairs, {last[2]:.1f} s", file=sys.stderr)
    targets = {}
    for (name, is_slower), made in sorted(trials.items()):
        tell(title(name, is_slower), made)
        said = Counter(verdict for verdict, _, _ in made)
        if not is_slower:
            alarms = said["slower"] + said["faster"] + said["failed"]
            targets[f"{name}: at most 1% false alarms"] = alarms <= 0.01 * len(made)
        elif SUBJECTS[name].must_be_caught:
            targets[f"{name}: at least 95% of slowdowns caught"] = said["slower"] >= 0.95 * len(made)
        else:
            targets[f"{name}: no slowdown passed"] = not said["same"] + said["faster"]
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return not all(targets.values())


if __name__ == "__main__":
    sys.exit(main())
