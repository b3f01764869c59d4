"""Does ten times the input cost each reader about ten times as much, and does each keep its limits in 2 GB?

The larger size is just below the reader's limit, and the command must refuse a fifth more than that.
"""

import argparse
import gzip
import io
import json
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from runner.cli.main import main as kernrig
from tests.nccl_logs import json_log, text_log

MEMORY_CAP_BYTES = 2_000_000 * 1024  # ulimit -v 2000000
BENCHMARK = "kind: python\ncall: time.time\n"
DEBUG_LINE = "node1:900:917 [0] NCCL INFO Channel 00/02 : 0 1 2 3".ljust(127, ".") + "\n"


def written(name: str, pieces: Iterable[str]) -> str:
    with gzip.open(name, "wt", 1) if name.endswith(".gz") else open(name, "w") as file:
        file.writelines(pieces)
    return name


def plan(rest: str, *words: str) -> list[str]:
    return ["plan", written("b.yaml", [BENCHMARK, rest]), *words]


def imported(name: str, pieces: Iterable[str]) -> list[str]:
    return ["import", written(name, pieces), "mlflow.enabled=false"]


def config(values: int) -> list[str]:
    return plan("points:\n" + "".join(f"  - {{m: {row}}}\n" for row in range(max(1, values // 2))))


def override(characters: int) -> list[str]:
    return plan("axes: {m: 1}", f"m={','.join(map(str, range(10_000, 10_001 + characters // 6)))}")


def table(rows: int) -> list[str]:
    lines = (f"{row},{row % 64}KiB,layer{row % 7},0.5,1,2,3,4,5,6\n" for row in range(rows))
    return plan(f"points: {written('p.csv', ['m,size,name,p,a,b,c,d,e,f', chr(10), *lines])}")


def json_rows(rows: int) -> list[str]:
    lines = (json.dumps({"m": row, "name": f"layer{row % 7}", "dims": [2, 3, 4]}) + "\n" for row in range(rows))
    return plan(f"points: {written('p.jsonl', lines)}")


def log_rows(rows: int) -> list[str]:
    return imported("a.log", [text_log()] * max(1, rows // 4))


def log_length(mebibytes: int) -> list[str]:
    return imported("a.log.gz", [text_log(), *[DEBUG_LINE * 8192] * (mebibytes - 1)])


def nccl_json(rows: int) -> list[str]:
    log = json.loads(json_log())
    return imported("a.json", [json.dumps(log | {"results": log["results"] * max(1, rows // 4)})])


def nvbench(values: int) -> list[str]:
    tags = ["nv/cold/time/gpu/mean", *(f"nv/other/{number}" for number in range(18))]
    summaries = [{"tag": tag, "data": [{"name": "value", "type": "float64", "value": "0.001"}]} for tag in tags]
    axes = ([{"name": "n", "type": "int64", "value": str(number)}] for number in range(max(1, values // 140)))
    states = [{"axis_values": axis, "summaries": summaries} for axis in axes]
    return imported("a.json", [json.dumps({"benchmarks": [{"name": "copy", "states": states}]}, indent=2)])


def event(name: str, start: int) -> str:
    shapes = {"Input Dims": [[1024]], "Input type": ["float"], "Concrete Inputs": ["", "1"], "External id": start}
    return json.dumps({"ph": "X", "name": name, "pid": 1, "tid": 1, "ts": start, "dur": 1, "args": shapes}, indent=2)


def trace(events: Iterable[str]) -> list[str]:
    start = '{"distributedInfo": {"world_size": 2}, "traceEvents": [' + event("nccl:all_reduce", 0)
    return ["import", written("t.json.gz", [start, *events, "]}"])]


def collectives(events: int) -> list[str]:
    names = ("c10d::allreduce_", "gloo:all_reduce")
    return trace(f",{event(names[number % 2], 2 * number + 2)}" for number in range(events - 1))


def trace_length(mebibytes: int) -> list[str]:
    other = f",{event('aten::mm', 1)}"
    return trace([other * (2**20 // len(other))] * (mebibytes - 1))


def tensor_header(tensors: int) -> list[str]:
    entries = {
        f"model.layers.{number}.weight": {"dtype": "U8", "shape": [1], "data_offsets": [number, number + 1]}
        for number in range(tensors)
    }
    header = json.dumps(entries).encode()
    Path("w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(tensors))
    return plan("tensors: {w: {file: 'w.safetensors:model.layers.0.weight'}}")


class Reader(NamedTuple):
    command: Callable[[int], list[str]]  # writes an input of this size
    size: int
    unit: str


READERS = [
    Reader(config, 9_900, "values"),
    Reader(override, 130_000, "characters"),
    Reader(table, 99_990, "rows of 10 values"),
    Reader(json_rows, 100_000, "rows"),
    Reader(log_rows, 20_000, "rows"),
    Reader(log_length, 128, "MiB"),
    Reader(nccl_json, 20_000, "rows"),
    Reader(nvbench, 1_990_000, "values"),
    Reader(collectives, 250_000, "events"),
    Reader(trace_length, 4096, "MiB"),
    Reader(tensor_header, 170_000, "tensors"),
]


def timed(smallest: list[str], words: list[str], code: int, repeats: int) -> tuple[float, float]:
    """The supervisor's least CPU seconds for a command, once its modules are loaded, and its peak memory in MB."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    seconds = []
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(io.StringIO()) as errors:
        with chdir("smallest"):
            kernrig(smallest)
        for _ in range(repeats):
            start = time.process_time()
            if kernrig(words) != code:
                raise RuntimeError(f"{words[:2]} did not exit with {code}: {errors.getvalue()[-2000:]}")
            seconds.append(time.process_time() - start)
    peak_kb = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return min(seconds), int(peak_kb) / 1e3


def cost(command: Callable[[int], list[str]], size: int, code: int = 0, repeats: int = 1) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.mkdir("smallest")
        with chdir("smallest"):
            smallest = command(1)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(timed, smallest, command(size), code, repeats).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[reader.command.__name__ for reader in READERS], action="append")
    only, all_met = parser.parse_args().only, True
    for command, size, unit in READERS:
        if only and command.__name__ not in only:
            continue
        (tenth_s, _), (whole_s, peak_mb) = cost(command, size // 10, repeats=2), cost(command, size)
        refusal_s, _ = cost(command, size * 6 // 5, code=2)
        all_met &= (met := whole_s <= 15 * tenth_s and refusal_s <= 15)
        print(
            f"{'met' if met else 'MISSED':<8}{command.__name__}, {size:,} {unit}: {whole_s:.2f} s and {peak_mb:.0f} MB,"
            f" against {tenth_s:.2f} s for a tenth: {whole_s / tenth_s:.1f} times. Refused in {refusal_s:.1f} s",
            flush=True,
        )
    return not all_met


if __name__ == "__main__":
    sys.exit(main())
