"""Seeded faults on a random rank at a random moment: does the run survive each, and name the right rank?"""

import argparse
import contextlib
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

STATUS = {"kill": "crashed", "stop": "timeout", "hang": "timeout", "raise": "error"}
BUILT_IN = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "sendrecv", "barrier"]
DELAYS = ["315ms", "330ms", "1h"]  # against a timeout of 300 ms


def stragglers(count: int, delay: str, seed: int) -> dict:
    generator, points = random.Random(f"{seed} {delay}"), []
    for trial in range(count):
        ranks, op = generator.randint(2, 4), generator.choice(BUILT_IN)
        victim = 0 if op == "broadcast" else generator.randrange(ranks)  # nobody waits for a rank that only receives
        points.append({"trial": trial, "world_size": ranks, "victim": victim, "op": op, "fault": f"late by {delay}"})
    return {
        "kind": "collective",
        "size": "4KiB",
        "points": points,
        "straggler": {"rank": "victim", "delay": delay},
        "measure": {"samples": 20},
        "timeout": {"op": "300ms", "case": "20s"},
    }


def config(count: int, seed: int) -> dict:
    each = count // 2 // len(DELAYS)
    late = {f"late{number}": stragglers(each, delay, seed) for number, delay in enumerate(DELAYS)}
    return {"bench": {"own": strikes(count - each * len(DELAYS), seed), **late}}


def strikes(count: int, seed: int) -> dict:
    generator, points = random.Random(seed), []
    for trial in range(count):
        ranks = generator.randint(2, 4)
        point = {"trial": trial, "world_size": ranks, "victim": generator.randrange(ranks)}
        point["op"] = generator.choice(["all_reduce", "broadcast", "all_gather", "barrier"])
        points.append({**point, "fault": generator.choice(list(STATUS)), "after_ms": generator.randint(1, 250)})
    return {
        "kind": "python",
        "setup": f"{Path(__file__).resolve().parent}/subjects.py:faulty",
        "axes": {"n": 4096},  # as x, it makes each trial a series of its own, so none is given up
        "points": points,
        "tensors": {"x": {"shape": "n", "fill": "zeros"}},
        "measure": {"samples": "auto", "precision": 0, "budget": "1h"},  # only the fault ends a case
        "timeout": {"op": "500ms", "case": "3s"},
    }


def marked(marker: str) -> list[int]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("NCCL_MARKER") == marker:
                found.append(process.pid)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options, marker = parser.parse_args(), secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "faults.yaml").write_text(json.dumps(config(options.faults, options.seed)))
        command = [sys.executable, "-m", "runner", "faults.yaml", "mlflow.enabled=false"]
        env = {**os.environ, "NCCL_MARKER": marker}
        subprocess.run(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, timeout=60 + 10 * options.faults)
        results = [json.loads(line) for line in Path(folder, "outputs/latest/results.jsonl").read_text().splitlines()]
    time.sleep(2)
    left, right, innocent = marked(marker), Counter(), 0
    for result in results:
        axes = result["axes"]
        innocent += bool(set(result["culprits"]) - {axes["victim"]})
        if (result["status"], result["culprits"]) == (STATUS.get(axes["fault"], "timeout"), [axes["victim"]]):
            right[axes["fault"]] += 1
        else:
            print(f"misjudged: {result['case']}: {result['status']}: {result['reason']}")
    print(f"{len(results)} results of {options.faults}; {right.total()} name the right rank and cause: {dict(right)}")
    print(f"{innocent} name an innocent rank; injected: {dict(Counter(each['axes']['fault'] for each in results))}")
    print(f"longest case {max(result['elapsed_s'] for result in results):.1f} s; {len(left)} processes left")
    return bool(left or innocent) or len(results) != options.faults or right.total() < 0.98 * options.faults


if __name__ == "__main__":
    sys.exit(main())
