"""Real ranks that fail in every way, and who is blamed."""

import time

import psutil
import pytest

from runner.framing import MAX_OUTPUT_BYTES

FAULTS = """
    import ctypes, os, signal, subprocess, sys, time
    import torch
    import torch.distributed as dist

    def strike(fault):
        if fault == "raise":
            raise ValueError("on purpose")
        if fault == "exit":
            sys.exit(0)
        if fault == "vanish":
            os._exit(0)
        if fault == "segfault":
            ctypes.string_at(0)
        if fault in ("kill", "stop"):
            os.kill(os.getpid(), getattr(signal, "SIG" + fault.upper()))
        if fault == "spawn":
            print(subprocess.Popen(["sleep", "600"]).pid)
        while fault == "flood":
            os.write(1, b"x" * 65536)
        while fault == "c_hang":
            ctypes.PyDLL(None).pause()  # with the GIL held
        if fault in ("hang", "spawn"):
            time.sleep(600)

    def double(x, fault):
        strike(fault)
        return 3 * x if fault == "wrong" else 2 * x

    def ranks(x, fault, op):
        calls = iter(range(10**9))

        def call():
            if next(calls) == 2 and dist.get_rank() == 1:
                strike(fault)
            if op == "all_reduce":
                dist.all_reduce(x)
            elif dist.get_rank() == 1:
                dist.send(x, 0), dist.send(x, 2)
            else:
                dist.recv(x, 1)

        return call
"""
ALONE = """
    kind: python
    call: faults.py:double
    axes: {fault: none}
    tensors: {x: {shape: [10]}}
    args: [x, fault]
    check: {expect: {result: 2 * x}}
"""
TOGETHER = """
    kind: python
    setup: faults.py:ranks
    axes: {world_size: 3, fault: none, op: all_reduce}
    x: step
    points: [{step: 0}]
    tensors: {x: {shape: [10], fill: zeros}}
    timeout: {op: 1s}
"""


@pytest.fixture(autouse=True)
def files(kernrig):
    for name, text in {"faults.py": FAULTS, "alone.yaml": ALONE, "together.yaml": TOGETHER}.items():
        kernrig.write(name, text)


def log_of(finished, result, rank):
    return (finished.path / next(name for name in result.files if name.endswith(f".rank{rank}.log"))).read_text()


def test_each_failure_is_a_result_and_the_run_goes_on(measure):
    faults = "fault=[wrong,raise,segfault,none,hang,exit,vanish]"
    finished = measure("alone.yaml", faults, "timeout.case=3s", code=1)
    wrong, raised, crashed, fine, hung, *_ = results = finished.results
    assert [result.status for result in results] == ["wrong", "error", "crashed", "ok", "timeout", "error", "crashed"]
    assert (wrong.metrics, fine.checked) == ({}, True)
    assert raised.reason == "ValueError: on purpose (faults.py:7)"
    assert "SIGSEGV" in crashed.reason
    for result in (raised, crashed, hung):
        assert "in strike" in log_of(finished, result, 0)


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("raise", "error", "ValueError: on purpose"),
        ("kill", "crashed", "SIGKILL"),
        ("stop", "timeout", "stopped answering"),
        ("c_hang", "timeout", "stopped answering"),
        ("hang", "timeout", "did not arrive"),
    ],
)
def test_the_rank_at_fault_is_named_and_not_those_that_waited(measure, fault, status, reason):
    finished = measure("together.yaml", f"fault=[{fault},none]", code=1)
    failed, following = finished.results
    assert (failed.status, failed.culprits, following.status) == (status, [1], "ok")
    assert reason in failed.reason
    for rank in (0, 2) if fault == "kill" else (0, 1, 2):
        assert "faults.py" in log_of(finished, failed, rank)


def test_a_rank_that_hangs_between_samples_is_named_at_the_deadline(measure, kernrig):
    kernrig.write("after.py", "import time, torch.distributed as dist\ndef call(): time.sleep(600 * dist.get_rank())")
    path = kernrig.write("after.yaml", "kind: python\ncall: after.py:call\naxes: {world_size: 2}")
    (result,) = measure(path, "timeout.case=2s", code=1).results
    assert (result.status, result.culprits) == ("timeout", [1])


def test_a_users_blocking_receive_is_under_the_op_timeout_too(measure):
    (result,) = measure("together.yaml", "fault=hang", "op=send", "timeout.case=60s", code=1).results
    assert (result.status, result.culprits, "timeout.op" in result.reason) == ("timeout", [1], True)


@pytest.mark.parametrize(
    ("op", "group", "late"),
    [("barrier", None, 0), ("barrier", "[1,2]", 2), ("barrier", "[0,1,2]", 1), ("sendrecv", None, 2)],
)
def test_a_late_peer_times_the_op_out(measure, kernrig, op, group, late):
    text = (
        f"kind: collective\nop: {op}\nworld_size: 3\ngroup: {group or 'null'}\nstraggler: {{rank: {late}, delay: 1h}}\n"
    )
    path = kernrig.write("late.yaml", text + "size: 1KiB\n" * (op != "barrier"))
    (result,) = measure(path, "timeout.op=300ms", "timeout.case=60s", code=1).results
    assert (result.status, result.culprits) == ("timeout", [late])
    assert "timeout.op=300ms" in result.reason
    assert result.elapsed_s >= 0.3


def test_a_straggler_outside_the_group_is_refused(kernrig):
    text = "{kind: collective, op: barrier, world_size: 3, group: [0, 2], straggler: {rank: 1, delay: 1s}}"
    assert "rank 1 takes no part" in kernrig("plan", kernrig.write("b.yaml", text), code=2).stderr


def test_a_short_op_timeout_does_not_break_a_slow_start_and_init_has_its_own(measure, kernrig):
    slow = """
        import itertools, os, time
        forks = itertools.count(1)
        def count():
            global number
            number = next(forks)
        os.register_at_fork(before=count, after_in_child=lambda: time.sleep(2.5 * (number % 2 == 0 and number > 1)))
    """
    words = ("bench=barrier", f"env.PYTHONPATH={kernrig.write('slow/sitecustomize.py', slow).parent}")
    assert measure(*words, "timeout.op=200ms", "measure.samples=1").results[0].status == "ok"
    (result,) = measure(*words, "timeout.init=1s", code=1).results
    assert (result.status, len(result.culprits), "timeout.init=1s" in result.reason) == ("timeout", 1, True)


def test_ranks_that_are_merely_slow_are_not_blamed(measure):
    (result,) = measure("bench=barrier", "measure.samples=1e7", "timeout.case=2s", code=1).results
    assert (result.status, result.culprits, "still making progress" in result.reason) == ("timeout", [], True)


def test_endless_output_is_capped_and_keeps_the_stack(measure):
    finished = measure("alone.yaml", "fault=[flood,none]", "timeout.case=2s", code=1)
    flooded, following = finished.results
    log = log_of(finished, flooded, 0)
    assert (flooded.status, following.status) == ("timeout", "ok")
    assert len(log) < 2 * MAX_OUTPUT_BYTES
    assert "left out" in log
    assert "in strike" in log


def test_what_a_rank_started_ends_with_it(measure):
    finished = measure("alone.yaml", "fault=spawn", "timeout.case=2s", code=1)
    pid = int(log_of(finished, finished.results[0], 0).split()[0])
    time.sleep(0.2)
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


DAEMON = """
    import pathlib, subprocess, time

    def start():
        pid = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True)
        pathlib.Path("pid.new").write_text(pid)
        pathlib.Path("pid.new").rename("pid")
        time.sleep(600)
"""


@pytest.mark.parametrize("words", [[], ["--profile"]], ids=["forked", "profiled"])
def test_a_workers_daemon_ends_when_the_supervisor_is_killed(kernrig, words):
    kernrig.write("d.py", DAEMON)
    file, deadline = kernrig.write("d.yaml", "kind: python\ncall: d.py:start"), time.monotonic() + 90
    with kernrig.start(file, "mlflow.enabled=false", *words) as supervisor:
        while not (kernrig.folder / "pid").exists() and supervisor.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        daemon = psutil.Process(int((kernrig.folder / "pid").read_text()))
        supervisor.kill()
    _, alive = psutil.wait_procs([daemon], timeout=20)
    for survivor in alive:
        survivor.kill()
    assert not alive
