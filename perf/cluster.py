"""Bandwidth against a known link, and the work of the supervisor. Run as root: python -m perf.cluster"""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import runner
from runner import protocol
from runner.launch.multinode.detect import Launched
from runner.launch.multinode.messages import Finish, HostMessage, WorkerMessage
from runner.launch.multinode.transport import Link
from tests.cluster.network import PORT, Network, why_no_namespaces

ROOT = Path(__file__).resolve().parent.parent
RATE_MBIT = 200
BEATS = 20_000


def shaped(folder: Path) -> None:
    for count in (2, 3):
        with contextlib.closing(Network(folder / str(count), count)) as network:
            network.shape(RATE_MBIT)
            arguments = ["bench=all_reduce", "world_size=all", "size=[4MiB,16MiB]", "mlflow.enabled=false"]
            for launch in network.torchrun(*arguments):
                launch.wait()
            for result in network.hosts[0].results():
                mbit = result["metrics"]["busbw_gb_s"] * 8000
                print(f"{result['case']}: busbw {mbit:.0f} Mbit/s, {mbit / RATE_MBIT:.0%} of {RATE_MBIT}")


def ranks(folder: Path) -> None:
    common = ["bench=all_reduce", "size=1KiB..512KiB", "measure.warmup=1", "measure.samples=10"]
    for number, count in enumerate((2, 2, 8, 32)):
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            run = runner.run(*common, f"world_size={count}", "mlflow.enabled=false", f"output_dir={folder}")
        wall_s, cpu_s = time.perf_counter() - wall_s, time.process_time() - cpu_s
        passed = sum(result.status == "ok" and result.checked for result in run.results)
        if number:  # the first pays for the imports
            print(f"{count} ranks: {passed} cases checked in {wall_s:.1f} s; the supervisor took {cpu_s:.2f} s of CPU")


def plan(folder: Path) -> None:
    began = time.perf_counter()
    command = [sys.executable, "-m", "runner", "plan", "suite=collectives", "world_size=1024"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    print(f"1,024 ranks: {done.stderr.strip()}, planned in {time.perf_counter() - began:.1f} s")


def messages(folder: Path) -> None:
    """In a namespace, since torch's store listens on every interface."""
    with contextlib.closing(Network(folder, 1)) as network:
        script = "from perf.cluster import carry_beats; carry_beats()"
        print(network.hosts[0].start(sys.executable, "-c", script, folder=ROOT).wait().stdout, end="")


def carry_beats() -> None:
    arrivals: list[float] = []
    greeted, done = threading.Event(), threading.Event()

    def receive(message: HostMessage) -> None:
        if isinstance(message, Finish):
            greeted.set()
        if isinstance(message, WorkerMessage):
            arrivals.append(time.perf_counter())
        if len(arrivals) == BEATS:
            done.set()

    first, second = (Link(Launched(index, 2, "localhost", PORT, True, "perf"), b"key", 60, receive) for index in (0, 1))
    first.send(1, Finish(code=0, reason=None))  # so that the second knows whom it writes to
    assert greeted.wait(120)
    beat = protocol.Beat(progress=(1, 1), waiting=True)
    for _ in range(BEATS):
        second.send(0, WorkerMessage(worker=0, message=beat))
    assert done.wait(120)
    print(f"the first host takes in {BEATS / (arrivals[-1] - arrivals[0]):,.0f} heartbeats a second")
    second.close()
    first.close()


def main() -> None:
    parts = {part.__name__: part for part in (shaped, ranks, plan, messages)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    if only not in ("ranks", "plan") and (problem := why_no_namespaces()):
        sys.exit(problem)
    for name, part in parts.items():
        if only in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))
    print(f"{os.cpu_count()} cores, at a load of {os.getloadavg()[1]:.1f}")


if __name__ == "__main__":
    main()
