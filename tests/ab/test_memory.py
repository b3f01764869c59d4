"""Peak memory in verdicts, and `fail_on=memory`."""

import csv
import json
import random
import subprocess

import pytest
from junitparser import JUnitXml

from runner.cli.main import main
from runner.errors import ConfigError
from runner.results.verdicts import StoredVerdicts, Verdict
from runner.stats.memory import with_memory
from tests.folders import make_run, result
from tests.mlflow.stores import Copy

MIB = 2**20
CODE = """
    import ctypes, mmap, os, numpy, torch
    from concurrent.futures import ThreadPoolExecutor

    SIZE, KEPT, LOG, count = 32 * 2**20, bytearray(32 * 2**20), [], 0
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

    def nothing(): pass
    def of_torch(): torch.empty(SIZE, dtype=torch.uint8)
    def of_numpy(): numpy.empty(SIZE, dtype="u1")
    def of_bytes(): bytes(SIZE)
    def of_objects(): [bytes(479) for _ in range(SIZE // 520)]
    def of_mmap(): mmap.mmap(-1, SIZE).close()
    def of_library(): ctypes.CDLL(os.path.join(os.path.dirname(__file__), "scratch.so")).work()
    def kept(): KEPT[0]
    def logs(): LOG.append(bytes(1000))

    def of_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(of_numpy).result()

    def now_and_then():
        global count
        count += 1
        if count % 10 == 0:
            of_numpy()

    def of_ctypes():
        libc.free(ctypes.memset(libc.malloc(SIZE + 2**23), 1, SIZE + 2**23))
"""


def test_the_peak_of_a_call_is_seen_whatever_allocates_it(measure, kernrig):
    source = kernrig.write("scratch.c", "#include <stdlib.h>\nvoid work(void) { free(malloc(32 << 20)); }")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-fno-builtin", "-o", "scratch.so", source], cwd=kernrig.folder, check=True
    )
    kernrig.write("m.py", CODE)
    takers = [f"of_{name}" for name in ("torch", "numpy", "bytes", "objects", "mmap", "library", "ctypes")]
    expected = dict.fromkeys([*takers, "of_thread", "kept", "now_and_then"], 32) | {"nothing": 0, "logs": 0}
    variants = {name: {"call": f"m.py:{name}"} for name in expected}
    finished = measure(kernrig.write("b.yaml", json.dumps({"kind": "python", "threads": 1, "variants": variants})))
    seen = {result.axes["variant"]: result.metrics["host_memory_bytes"] / MIB for result in finished.results}
    assert seen == pytest.approx(expected, abs=0.9)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["threads=1", "measure.isolate=true"])
def test_growth_fails_ab_and_every_output_says_so(kernrig, way):
    code = """
        import numpy, time

        def old(): numpy.empty(8), time.sleep(0.002)
        def new(): numpy.empty(2**23), time.sleep(0.002)
    """
    kernrig.write("m.py", code)
    kernrig.write("b.yaml", "kind: python\nvariants: {old: {call: 'm.py:old'}, new: {call: 'm.py:new'}}")
    outputs = [f"-o=v.{ending}" for ending in ("md", "xml", "html", "csv", "json")]
    words = ["b.yaml", way, "--threshold=90%", "--max-rounds=2", "fail_on=memory", *outputs]
    done = kernrig("ab", "variant=old", "variant=new", *words, code=1)
    written = {path.suffix: path.read_text() for path in kernrig.folder.glob("v.*")}

    (case,) = json.loads(written[".json"])["cases"]
    assert case["verdict"] != "slower" and case["memory_failure"] == "grew"
    assert case["memory_ratio"] == pytest.approx(1024, rel=0.01)
    for text in (" ".join(done.stdout.split()), written[".md"], written[".xml"], written[".html"]):
        assert "64.0 MiB" in text and "peak memory grew" in text
    assert "fail_on=memory fails 1 case" in done.stderr
    assert JUnitXml.fromfile(str(kernrig.folder / "v.xml")).failures == 1
    assert float([*csv.DictReader(written[".csv"].splitlines())][-1]["memory_ratio"]) == case["memory_ratio"]
    copies = Copy(kernrig.folder / "outputs").runs()
    assert {run.data.metrics.get("ab.memory_ratio") for run in copies} == {None, case["memory_ratio"]}


def test_a_peak_that_only_one_process_had_fails_nothing(measure, kernrig):
    code = """
        import os, numpy

        def prepare():
            is_first = "B" in os.environ and not os.path.exists(__file__ + ".seen") and open(__file__ + ".seen", "w")
            size = 2**23 if is_first else 1
            return lambda: numpy.empty(size).size
    """
    kernrig.write("m.py", code)
    file = kernrig.write("b.yaml", "kind: python\nsetup: m.py:prepare")
    (verdict,) = measure("ab", "seed=0", "env.B=1", file, "--max-rounds=1", "fail_on=memory").verdicts
    assert (verdict.memory_ratio, verdict.memory_failure) == (1, None)


def stored(*sizes, name="host_memory_bytes", **fields):
    rounds = [result(time_us=10, round=number, **fields) for number in range(len(sizes))]
    return [
        one.model_copy(update={"metrics": one.metrics | {name: size}}) for one, size in zip(rounds, sizes, strict=True)
    ]


@pytest.mark.parametrize(
    ("old", "new", "failure"),
    [
        (stored(100 * MIB), stored(111 * MIB), "grew"),
        (stored(100 * MIB), stored(110 * MIB), None),
        (stored(MIB), stored(2 * MIB), None),
        (stored(0), stored(0), None),
        (stored(0), stored(2 * MIB), "grew"),
        (stored(2 * MIB), stored(0), None),
        (stored(MIB, name="memory_bytes"), stored(9 * MIB, name="memory_bytes"), "grew"),
        (stored(MIB, MIB, 9 * MIB), stored(9 * MIB, 9 * MIB, MIB), None),
        (stored(MIB), [result(time_us=10)], "unknown"),
        (stored(0, name="memory_bytes"), stored(0, name="memory_bytes", method={"no_host_memory": "why"}), "unknown"),
    ],
)
def test_compare_gates_on_memory_only_if_asked(tmp_path, capsys, old, new, failure):
    words = ["compare", *(str(make_run(tmp_path, side).path) for side in (old, new)), "--json"]
    assert main([*words, "fail_on=memory"]) == bool(failure)
    (case,) = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["cases"]
    assert case["memory_failure"] == failure and (not failure or "fail_on=memory" in case["reason"])
    assert main(words) == 0


def test_equal_sides_whose_peaks_vary_seldom_fail():
    generator, verdict = random.Random(0), Verdict("b", "cpu", "same", ratio=1.0)

    def side():
        return stored(*(generator.randrange(100 * MIB) for _ in range(5)))

    assert sum(with_memory(verdict, side(), side(), is_gated=True).fails for _ in range(500)) <= 5


def test_verdicts_from_before_there_was_memory_open():
    (verdict,) = StoredVerdicts.model_validate_json(
        '{"cases": [{"case": "b", "device": "cpu", "verdict": "same"}]}'
    ).cases
    assert verdict.memory_ratio is None and not verdict.fails


def test_a_command_that_compares_no_memory_does_not_ignore_the_gate(measure, kernrig, capsys):
    file = kernrig.write("b.yaml", "fail_on: [memory]\nbench: {b: {kind: python, call: 'time:time'}}")
    for command in ([], ["bisect", "old", "new"]):
        with pytest.raises(ConfigError, match="could never fail"):
            measure(*command, file, "fail_on=memory")
    measure(file)
    assert "fail_on=memory cannot fail this command" in capsys.readouterr().err


def test_many_instant_cases_say_why_they_lack_the_figure(measure, kernrig):
    file = kernrig.write("b.yaml", "kind: python\ncall: time:time\naxes: {n: '1..60:+1'}")
    results = measure(file, "measure.batch=1").results
    spared = [result for result in results if "host_memory_bytes" not in result.metrics]
    assert (
        results[0] not in spared
        and spared
        and all("too briefly" in result.method["no_host_memory"] for result in spared)
    )


def test_the_figure_is_that_of_the_largest_rank(measure, kernrig):
    kernrig.write(
        "m.py", "import torch.distributed as dist\ndef work(): bytes(dist.get_rank() * 2**25), dist.barrier()"
    )
    (result,) = measure(kernrig.write("b.yaml", "kind: python\ncall: m.py:work\naxes: {world_size: 2}")).results
    assert result.metrics["host_memory_bytes"] / MIB == pytest.approx(32, abs=0.9)


@pytest.mark.parametrize(
    "holding",
    [
        "@functools.cache\ndef table(): return numpy.ones(2**22), bytes(2**25)",
        "@functools.lru_cache(8)\ndef table(): return numpy.ones(2**22), bytes(2**25)",
        "table = {key: bytes(2**16) for key in range(1024)}.keys",
        "import pandas\ntable = pandas.DataFrame({'a': numpy.ones(2**23)}).__len__",
        "import io\ntable = io.BytesIO()\ntable.write(bytes(2**26))\ntable = table.tell",
        "table = [[0.0] * 2**13 for _ in range(1024)].copy",
    ],
)
def test_what_a_cache_or_a_long_container_keeps_is_counted(measure, kernrig, holding):
    kernrig.write("m.py", f"import functools, numpy\n{holding}\ndef work(): table()")
    (result,) = measure(kernrig.write("b.yaml", "kind: python\ncall: m.py:work"), "measure.warmup=30ms").results
    assert 64 * MIB <= result.metrics["host_memory_bytes"] < 66 * MIB


def test_a_call_that_keeps_what_it_allocates_fails_the_gate(measure, kernrig):
    kernrig.write("m.py", "seen = []\ndef work(keeps): seen.extend([bytearray(50_000)][:keeps])")
    file = kernrig.write("b.yaml", "kind: python\ncall: m.py:work\naxes: {keeps: 0}\nargs: [keeps]")
    words = (file, "fail_on=memory", "--max-rounds=1", "measure.samples=2", "measure.warmup=2", "measure.batch=1")
    (verdict,) = measure("ab", "keeps=0", "keeps=1", *words, code=1).verdicts
    assert verdict.memory_failure == "grew" and "side B keeps 50," in verdict.reason
    assert measure("ab", "keeps=1 seed=1", "keeps=1 seed=2", *words).verdicts[0].memory_failure is None


GARBAGE = """
    def work(ring):
        first = last = [bytearray(100_000)]
        for _ in range(ring - 1):
            last.append(last := [])
        if ring:
            last.append(first)
"""


def test_what_a_call_leaves_in_a_cycle_counts_as_kept(measure, kernrig):
    kernrig.write("m.py", GARBAGE)
    file = kernrig.write("b.yaml", "kind: python\ncall: m.py:work\naxes: {n: [0, 1, 10]}\nargs: [n]")
    kept = [result.method.get("kept_bytes", 0) for result in measure(file, "measure.warmup=30ms").results]
    assert kept == pytest.approx([0, 100_000, 100_000], rel=0.03)
    words = (file, "fail_on=memory", "--max-rounds=1")
    (verdict,) = measure("ab", "n=0", "n=1", *words, code=1).verdicts
    assert verdict.memory_failure == "grew" and "side B keeps 100," in verdict.reason
    assert measure("ab", "n=1 seed=1", "n=1 seed=2", *words).verdicts[0].memory_failure is None


def test_a_leak_outside_the_state_counts_as_kept_and_a_full_ring_does_not(measure, kernrig):
    code = """
        import collections, ctypes
        ring = collections.deque([b""] * 2, maxlen=2)
        def leaks(): ctypes.pythonapi.Py_IncRef(ctypes.py_object(bytes(50_000)))
        def rotates(): ring.append(bytes(50_000))
    """
    kernrig.write("m.py", code)
    file = kernrig.write("b.yaml", "kind: python\nvariants: {a: {call: 'm.py:leaks'}, b: {call: 'm.py:rotates'}}")
    kept = [result.method.get("kept_bytes", 0) for result in measure(file, "measure.warmup=5").results]
    assert kept == pytest.approx([50_000, 0], rel=0.03)


VISITOR = """
    #include <pthread.h>
    #include <unistd.h>
    int PyGILState_Ensure(void);
    void PyGILState_Release(int);
    static void *visit(void *unused) { for (;;) PyGILState_Release(PyGILState_Ensure()), usleep(3000); }
    void start(void) { pthread_t thread; for (int i = 0; i < 3; i++) pthread_create(&thread, 0, visit, 0); }
"""


def test_a_librarys_thread_may_enter_python_while_memory_is_measured(measure, kernrig):
    """As gloo's does, to free a tensor. Python gives it a thread state, and deletes that when it leaves."""
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "visitor.so", kernrig.write("visitor.c", VISITOR)], check=True)
    kernrig.write("m.py", "import ctypes\nctypes.CDLL('./visitor.so').start()\ndef work(): bytes(2**25)")
    file = kernrig.write("b.yaml", "kind: python\ncall: m.py:work")
    (verdict,) = measure("ab", "seed=1", "seed=2", file, "--max-rounds=1").verdicts
    assert verdict.new_bytes / MIB == pytest.approx(32, abs=0.9)
