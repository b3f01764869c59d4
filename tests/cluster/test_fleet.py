"""Sharing GPUs out among launched processes, and what the hosts must agree on."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.request import Request
from runner.config.sweep import Jobs
from runner.errors import ClusterError
from runner.launch.fleet import share_out
from runner.launch.multinode.handshake import (
    Fingerprint,
    anchors,
    disagreement,
    find_copies,
    fingerprint,
    version_disagreement,
)
from runner.plan.planner import plan_job
from runner.protocol import GpuInfo, Machine


def machine(host, *numbers, **versions):
    gpus = tuple(
        GpuInfo(index=index, name="H100", uuid=f"{host}-{number}", memory_bytes=2**36, sm_count=132, capability=90)
        for index, number in enumerate(numbers)
    )
    return Machine(host=host, cores=8, memory_bytes=2**40, gpus=gpus, versions=versions)


def owned(machines, nodes):
    return [[gpu.uuid for gpu in one.gpus] for one in share_out(machines, nodes)]


def plan(machines, *overrides):
    (job,) = Jobs(Request(overrides=list(overrides))).expand()
    return plan_job(job, lambda _: machines, lambda _: None, {})


@pytest.mark.parametrize("processes", [1, 2, 3, 4, 6])
def test_each_gpu_goes_to_one_process_in_order(processes):
    shares = owned([machine("a", 0, 1, 2, 3)] * processes, [0] * processes)
    assert [uuid for share in shares for uuid in share] == ["a-0", "a-1", "a-2", "a-3"]
    assert shares[0] and max(map(len, shares)) - min(map(len, shares)) <= 1


def test_views_that_overlap_count_no_gpu_twice():
    assert owned([machine("a", 0, 1), machine("a", 1, 2)], [0, 0]) == [["a-0", "a-1"], ["a-2"]]


def test_gpus_that_slurm_binds_to_tasks_stay_apart():
    shared = share_out([machine(host, number) for host in "ab" for number in (0, 1)], [0, 0, 1, 1])
    cases = plan(shared, "bench=copy", "size=1MiB", "device=all")
    places = [(case.host, case.device, case.slots[0].own_device) for case in cases]
    assert places == [(host, f"cuda:{number}", "cuda:0") for host in "ab" for number in (0, 1)]
    (within,) = plan(shared, "suite=acceptance", "bench=within_hosts")
    assert within.axes["split"] == 2 and within.skip is None


@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(0, 3), unique=True)), min_size=1, max_size=6))
def test_whatever_each_process_sees_each_gpu_has_one_owner_and_one_name(processes):
    machines = [machine(f"n{node}", *numbers) for node, numbers in processes]
    shared = share_out(machines, [node for node, _ in processes])
    owned = [(process, seen, gpu) for process, seen in zip(shared, machines, strict=True) for gpu in process.gpus]
    assert sorted(gpu.uuid for *_, gpu in owned) == sorted({gpu.uuid for process in machines for gpu in process.gpus})
    assert len({(process.host, gpu.index) for process, _, gpu in owned}) == len(owned)
    assert all(seen.gpus[gpu.own_index].uuid == gpu.uuid for _, seen, gpu in owned)
    assert [process.host for process in shared] == [process.host for process in machines]


def test_nodes_with_one_name_are_told_apart():
    assert len({one.host for one in share_out([machine("box", 0)] * 2, [0, 1])}) == 2


@pytest.mark.parametrize("per_node", [1, 8])
def test_1024_ranks_are_planned_on_128_hosts(per_node):
    nodes = [node for node in range(128) for _ in range(per_node)]
    shared = share_out([machine(f"n{node}", *range(8)) for node in nodes], nodes)
    small, whole = plan(shared, "bench=all_reduce", "size=1GiB", "world_size=[16,all]")
    assert whole.axes["world_size"] == 1024 and whole.skip is None
    expected = [(f"n{node}", f"cuda:{index}") for node in range(128) for index in range(8)]
    assert [(slot.host, slot.device) for slot in whole.slots] == expected
    assert small.slots == whole.slots[:16]


def test_versions_must_agree():
    alike = [machine("a", torch="2.13", python="3.11"), machine("b", torch="2.13", python="3.12")]
    assert version_disagreement(alike) is None
    assert "c has torch 2.11, and a has 2.13" in version_disagreement([*alike, machine("c", torch="2.11")])
    assert "kernrig 0.0.1" in disagreement(Fingerprint(), Fingerprint(version="0.0.1"))


def copy_of_work(folder, first="x = 1", *overrides):
    for package, text in (("one", first), ("two", "x = 2")):
        (folder / package).mkdir(parents=True)
        (folder / package / "__init__.py").write_text(text)
    (folder / "subjects.py").write_text("import one, two\ndef run(): pass\n")
    (folder / "work.yaml").write_text("{kind: python, call: 'subjects.py:run'}")
    return fingerprint([job.config for job in Jobs(Request(folder / "work.yaml", list(overrides))).expand()])


def test_configs_agree_wherever_their_files_lie(tmp_path):
    ours = copy_of_work(tmp_path / "a")
    assert disagreement(ours, copy_of_work(tmp_path / "b", "x = 1", "output_dir=elsewhere")) is None
    assert "__init__.py" in disagreement(ours, copy_of_work(tmp_path / "c", "x = 3"))
    secret = copy_of_work(tmp_path / "d", "x = 1", "env.MY_TOKEN=swordfish-0123")
    assert "env" in disagreement(ours, secret) and "swordfish" not in secret.model_dump_json()


def test_sweeps_must_have_the_same_jobs_and_their_fingerprint_does_not_grow():
    def sweep(seeds):
        jobs = Jobs(Request(overrides=["bench=barrier", f"seed={seeds}"], multirun=True)).expand()
        return fingerprint([job.config for job in jobs])

    ours = sweep("1,2")
    assert disagreement(ours, sweep("1,2")) is None
    assert disagreement(ours, sweep("2,1")) == "its config differs in seed"
    longer = sweep("range(20)")
    assert "the number of jobs" in disagreement(ours, longer) and longer.keys.keys() == ours.keys.keys()


def test_a_host_without_a_config_finds_its_copies_from_its_working_folder(tmp_path, monkeypatch):
    theirs = copy_of_work(tmp_path / "first")
    their_anchors = [anchors()[0], str(tmp_path / "first")]
    assert find_copies(theirs, their_anchors) == {}
    (tmp_path / "first").rename(tmp_path / "second")
    monkeypatch.chdir(tmp_path / "second")
    assert find_copies(theirs, their_anchors)[f"{tmp_path}/first/subjects.py"] == f"{tmp_path}/second/subjects.py"
    (tmp_path / "second/one/__init__.py").write_text("x = 3")
    with pytest.raises(ClusterError, match="not the same"):
        find_copies(theirs, their_anchors)
