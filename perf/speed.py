"""kernrig's own speed, each figure beside its baseline as the median of interleaved repeats."""

import argparse
import compileall
import importlib.util
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
KERNRIG = [str(Path(sys.executable).with_name("kernrig"))]
BASELINE = [sys.executable, str(HERE / "baselines.py")]
NO_MLFLOW = "mlflow.enabled=false"
# torchrun's store listens on every interface, so it gets a network of its own.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SWEEP = [*KERNRIG, "bench=all_reduce", "device=cpu", "world_size=[2,3,4]", "size=1KiB..1MiB"]
SWEEP += ["measure.warmup=5", "measure.samples=1", "measure.batch=20"]
# With the settings of measure=quick. The script's own import of torch is not counted.
TWICE = """
import time, torch, runner

def seconds(function):
    start = time.perf_counter()
    quick = {"warmup": "20ms", "precision": "5%", "budget": "100ms"}
    frame = runner.bench(function, device="cpu", tensors={"x": {"shape": [4096]}}, args=["x"], measure=quick)
    assert list(frame.status) == ["ok"]
    return time.perf_counter() - start

print([seconds(lambda x: 2 * x), seconds(lambda x: x + x)])
"""

Row = tuple[str, str, bool]  # what, the figures, whether the target is met


def output(*command: str, code: int = 0) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != code:
        sys.exit(f"{command} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def seconds(*command: str, code: int = 0) -> float:
    start = time.perf_counter()
    output(*command, code=code)
    return time.perf_counter() - start


def time_us(*words: str) -> float:
    output(*KERNRIG, *words, NO_MLFLOW)
    return json.loads(Path("outputs/latest/results.jsonl").read_text())["metrics"]["time_us"]


def interleaved(repeats: int, *measures: Callable[[], float]) -> list[list[float]]:
    return [list(column) for column in zip(*([measure() for measure in measures] for _ in range(repeats)), strict=True)]


def medians(repeats: int, *measures: Callable[[], float]) -> list[float]:
    return [statistics.median(column) for column in interleaved(repeats, *measures)]


def benchmark(name: str, rest: str = "") -> str:
    Path(f"{name}.yaml").write_text(f"kind: python\ncall: {HERE}/subjects.py:{name}\ndevice: cpu\n{rest}")
    return f"{name}.yaml"


def ratio(what: str, ours_s: float, theirs_s: float, target: float) -> Row:
    figures = f"{ours_s:.2f} s against {theirs_s:.2f} s: {ours_s / theirs_s:.2f} times, and the target is {target}"
    return what, figures, ours_s / theirs_s <= target


def watch(repeats: int) -> Iterator[Row]:
    """The time ends when the table of the pass, with the last and the best time, has been printed."""
    code = Path("edited.py")
    code.write_text("def scale(x):\n    return 2 * x\n")
    Path("edited.yaml").write_text(
        "{kind: python, call: 'edited.py:scale', device: cpu, tensors: {x: {shape: [4096]}}, args: [x]}"
    )
    words = [*KERNRIG, "edited.yaml", "measure=quick"]
    output(*words)  # makes the store
    with subprocess.Popen([*words, "--watch"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:

        def read_until(start: str) -> None:
            if not any(line.startswith(start) for line in process.stdout):
                sys.exit(f"--watch exited with {process.wait()}")

        def after_a_save() -> float:
            start = time.perf_counter()
            code.write_text(f"{code.read_text()}# edited\n")
            read_until("Pass #")
            took = time.perf_counter() - start
            read_until("Watching")
            return took

        try:
            read_until("Watching")
            cold, warm = medians(repeats, partial(seconds, *words), after_a_save)
        finally:
            process.terminate()
    yield ratio("from a save to the table, against the cold command", warm, cold, 0.2)


def second_bench(repeats: int) -> Iterator[Row]:
    Path("twice.py").write_text(TWICE)
    output(sys.executable, "twice.py")  # makes the store
    pairs = [json.loads(output(sys.executable, "twice.py").splitlines()[-1]) for _ in range(repeats)]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    yield ratio("a second runner.bench, against the first", second, first, 0.15)


def against_a_script(name: str, file: Path, repeats: int) -> list[float]:
    """Both time each case for a second, and ten calls at least. kernrig would stop sooner once it has its precision."""
    words = [*KERNRIG, str(file), "device=cpu", "measure.precision=0"]
    output(*KERNRIG, benchmark("empty"), "measure=quick")  # makes the store
    return medians(repeats, partial(seconds, *words), partial(seconds, *BASELINE, name))


def model(repeats: int) -> Iterator[Row]:
    if not importlib.util.find_spec("transformers"):
        yield "distilgpt2", "not measured, since transformers is missing. Install the extra `perf`", False
        return
    output(sys.executable, "-c", f"import runpy; runpy.run_path('{HERE}/language_model.py')['Logits']('eager')")
    os.environ["HF_HUB_OFFLINE"] = "1"  # it has been downloaded, and the network is not to be timed
    times = against_a_script("model", HERE / "language_model.yaml", min(repeats, 3))
    yield ratio("distilgpt2, against a plain script", *times, 1.4)


def readme(repeats: int) -> Iterator[Row]:
    times = against_a_script("readme", HERE.parent / "examples/distances.yaml", min(repeats, 3))
    yield ratio("the README's example, against a plain script", *times, 1.0)


def forked(repeats: int) -> Iterator[Row]:
    times = medians(repeats, partial(seconds, *SWEEP, NO_MLFLOW), partial(seconds, *BASELINE, "forked"))
    yield ratio("33 cases, against bare forked loops", *times, 1.3)


def sweep(repeats: int) -> Iterator[Row]:
    torchrun = [*ISOLATED, sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    output(*SWEEP)  # makes the store
    ours, logged, bare, launched = medians(
        repeats,
        lambda: seconds(*SWEEP, NO_MLFLOW),
        lambda: seconds(*SWEEP),
        lambda: seconds(*BASELINE, "forked"),
        lambda: sum(seconds(*torchrun, f"--nproc-per-node={ranks}", BASELINE[1], "launched") for ranks in (2, 3, 4)),
    )
    yield (
        "33 cases against torchrun",
        f"{ours:.2f} s against {launched:.2f} s: {launched / ours:.2f} times as fast",
        launched / ours >= 2.5,
    )
    yield "with MLflow", f"{logged:.2f} s against {bare:.2f} s: {logged / bare:.2f} times", logged / bare <= 1.35


def accuracy(repeats: int) -> Iterator[Row]:
    for name in ("spin", "empty"):
        ours, theirs = medians(
            repeats, lambda name=name: time_us(benchmark(name)), lambda name=name: float(output(*BASELINE, name))
        )
        yield (
            name,
            f"{ours:.3f} µs against {theirs:.3f} µs",
            abs(ours / theirs - 1) <= 0.01 if name == "spin" else ours <= 0.1,
        )
    words = ("bench=all_reduce", "device=cpu", "size=16MiB", "measure.warmup=5", "measure.samples=40")
    ours, bare = interleaved(repeats, lambda: time_us(*words) / 1e3, lambda: float(output(*BASELINE, "large")) / 1e3)
    figures = " against ".join(
        f"{statistics.median(side):.2f} ms ({min(side):.2f} to {max(side):.2f})" for side in (ours, bare)
    )
    yield "16 MiB all_reduce", figures, abs(statistics.median(ours) - statistics.median(bare)) <= max(bare) - min(bare)


def many_cases(count: int) -> tuple[float, float]:
    """The run's seconds, and the supervisor's peak memory in MB."""
    words = [
        benchmark("empty", f"axes: {{n: 1..{count}:+1}}"),
        "measure.warmup=0",
        "measure.samples=1",
        "measure.batch=1",
    ]
    start, peak_kb = time.perf_counter(), 0
    process = subprocess.Popen([*KERNRIG, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak_kb = max([peak_kb, *(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))])
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{count} cases exited with {process.returncode}")
    return time.perf_counter() - start, peak_kb / 1e3


def scale(repeats: int) -> Iterator[Row]:
    runs = [[many_cases(count) for count in (1, 2000, 20_000)] for _ in range(min(repeats, 3))]
    one, few, many = (statistics.median(run[index][0] for run in runs) for index in range(3))
    few_ms, many_ms, peak = (few - one) / 2, (many - one) / 20, max(run[2][1] for run in runs)
    yield (
        "cost per case, MLflow on",
        f"{few_ms:.2f} ms over 2,000 and {many_ms:.2f} ms over 20,000",
        few_ms <= 5 and many_ms <= 1.25 * few_ms,
    )
    yield "supervisor's memory", f"{peak:.0f} MB at 20,000 cases", peak < 400

    words = ["bench=barrier", "device=cpu", "world_size=4", "measure.precision=0", "measure.budget=1h"]
    with subprocess.Popen([*KERNRIG, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        time.sleep(10)
        share = psutil.Process(process.pid).cpu_percent(10)
        process.terminate()
    yield "supervisor while 4 ranks sample", f"{share:.1f}% of a core", share < 2


def tracking(repeats: int) -> Iterator[Row]:
    brief = ["measure.warmup=0", "measure.samples=1", "measure.batch=1"]
    Path("series.yaml").write_text(
        f"{{kind: python, call: '{HERE}/subjects.py:empty', device: cpu, axes: {{n: 1, m: 1}}, x: n}}"
    )
    words = [*KERNRIG, "series.yaml", *brief]

    def into_new_store(*more: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return seconds(*words, f"output_dir={folder}", *more)

    output(*words)  # makes the store
    old, new = medians(repeats, partial(seconds, *words), into_new_store)
    yield "a new store", f"{new:.2f} s against {old:.2f} s for an existing one", new - old <= 1

    on, off = medians(min(repeats, 3), *(partial(into_new_store, "m=1..2000:+1", *more) for more in ([], [NO_MLFLOW])))
    figures = f"{(on - off) / 2:.1f} ms: 2,000 series take {on:.1f} s, against {off:.1f} s without MLflow"
    yield "MLflow's cost per series", figures, (on - off) / 2 <= 10


def start_up(repeats: int) -> Iterator[Row]:
    commands = {"--help": 0, "list": 0, "bench=al_reduce": 2, "wrold_size=2": 2}
    torch_s, *ours = medians(
        repeats,
        lambda: seconds(sys.executable, "-c", "import torch"),
        *(lambda word=word, code=code: seconds(*KERNRIG, word, code=code) for word, code in commands.items()),
    )
    for word, took in zip(commands, ours, strict=True):
        yield (
            f"kernrig {word}",
            f"{took:.2f} s against {torch_s:.2f} s to import torch: {took / torch_s:.2f}",
            took <= torch_s / 2,
        )


def planning(repeats: int) -> Iterator[Row]:
    for bench, rest in (("matmul", "dtype=[fp32,bf16]"), ("saxpy", "block=[128,256]")):
        commands = [[*KERNRIG, "plan", f"bench={bench}", rest, f"n=1..{n}:+1", "--json"] for n in (5000, 50_000)]
        few, many = medians(repeats, *(partial(seconds, *command) for command in commands))
        figures = f"{many:.2f} s against {few:.2f} s for 10,000: {many / few:.1f} times"
        yield f"plan of 100,000 {bench} cases", figures, many < 10 and many / few <= 11


def history(repeats: int) -> Iterator[Row]:
    """Each run is a copy of one smoke run with 3% noise on its times. From the 600th on, they are a tenth slower."""
    output(*KERNRIG, NO_MLFLOW)
    info = json.loads(Path("outputs/latest/run.json").read_text())
    lines, noise = Path("outputs/latest/results.jsonl").read_text().splitlines(), random.Random(0)
    for number in range(1000):
        results = [json.loads(line) for line in lines]
        for metrics in (result["metrics"] for result in results if result["status"] == "ok"):
            metrics["time_us"] *= noise.gauss(1.1 if number >= 600 else 1, 0.03)
        (folder := Path("stored", f"{info['id']}-{number}")).mkdir(parents=True)
        (folder / "run.json").write_text(json.dumps(info | {"id": folder.name, "started": info["started"] + number}))
        (folder / "results.jsonl").write_text("".join(f"{json.dumps(result)}\n" for result in results))
    command = [*KERNRIG, "history", "output_dir=stored", "--json"]
    (took,) = medians(repeats, partial(seconds, *command))
    changes = json.loads(output(*command))["changes"]
    yield "history of 1,000 smoke runs", f"{took:.2f} s, and {len(changes)} changes", took < 5 and bool(changes)


def main() -> int:
    to_a_number = (watch, second_bench, model, readme, forked)
    others = (sweep, accuracy, scale, tracking, start_up, planning, history)
    parts = {part.__name__: part for part in (*to_a_number, *others)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=list(parts), action="extend", nargs="+")
    options, all_met = parser.parse_args(), True
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    compileall.compile_dir(HERE.parent / "runner", quiet=1)  # as pip does for an installed copy, and has for torch
    folder = tempfile.mkdtemp()
    os.chdir(folder)
    for name in options.only or parts:
        for what, figures, met in parts[name](options.repeats):
            print(f"{'met' if met else 'MISSED':<8}{what}: {figures}", flush=True)
            all_met &= met
    shutil.rmtree(folder)
    return not all_met


if __name__ == "__main__":
    sys.exit(main())
