import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import api
from runner.errors import ConfigError
from runner.kinds.collective.kind import describe_collectives
from runner.results.traces import as_json
from tests.planning import machine, plan
from tests.support.shipped import ROOT


@pytest.mark.dynamo
def test_a_real_ddp_step_replays_with_exact_counts_and_sizes(measure, kernrig, capsys):
    finished = measure(ROOT / "examples/ddp.yaml", "trace=3")
    trace, size = finished.results[0].trace, 3 * (256 * 256 + 256) * 4
    assert [tuple(dict(each).values()) for each in trace.collectives] == [("all_reduce", size, "float32", 2, 3, None)]
    assert "3 × all_reduce of 771KiB float32 on 2 ranks" in capsys.readouterr().out
    packed = kernrig.folder / "rank0.json.gz"
    packed.write_bytes(gzip.compress((finished.path / trace.files[0]).read_bytes()))
    assert "In all: 3 all_reduce" in kernrig("import", packed, "-o", "replay.yaml").stdout
    (replayed,) = measure("replay.yaml").results
    assert (replayed.axes["calls"], replayed.metrics["size_bytes"], replayed.checked) == (3, size, True)
    assert "One step's 1 call takes" in capsys.readouterr().out
    measure("replay.yaml", "steps=0")
    assert "steps=0 is no number of steps" in (out := capsys.readouterr().out) and "One step's" not in out
    packed.write_bytes(packed.read_bytes()[:-77])
    assert "cut short" in kernrig("import", packed, code=2).stderr


SUBGROUPS = """
import torch.distributed as dist

def step(x, world_size, parts):
    group = dist.new_subgroups(world_size // parts)[0]
    return lambda: dist.all_reduce(x, group=group)
"""


@pytest.mark.parametrize(("parts", "size"), [(1, 4), (2, None)])
@pytest.mark.dynamo
def test_our_own_summary_guesses_no_group(measure, kernrig, parts, size):
    kernrig.write("groups.py", SUBGROUPS)
    text = "{kind: python, setup: 'groups.py:step', tensors: {x: {shape: [8], fill: zeros}}, trace: 2, axes: %s}"
    (result,) = measure(kernrig.write("groups.yaml", text % {"world_size": 4, "parts": parts})).results
    assert [(each.calls, each.size_bytes, each.group_size) for each in result.trace.collectives] == [(2, 32, size)]


def event(name, start, length=10, dims=None, types=None, **arguments):
    shapes = {} if dims is None else {"Input Dims": dims, "Input type": types}
    return {"ph": "X", "cat": "cpu_op", "name": name, "tid": 1, "ts": start, "dur": length, "args": shapes | arguments}


def read(kernrig, *events, cut=None, **info):
    text = json.dumps({"distributedInfo": {"world_size": 8, **info}, "traceEvents": events})
    return api.import_trace(kernrig.write("t.json", text[:cut]))


def test_groups_come_from_shapes_or_from_nccls_record_and_overlapping_calls_count_once_each(kernrig):
    gathers = [event("c10d::_allgather_base_", at, 50, [[8, 4], [4, 4]], ["c10::BFloat16"] * 2) for at in (0, 5)]
    listed = [
        event("c10d::allreduce_", 100, dims=[[]], types=["TensorList"]),
        event("record_param_comms", 101, 5, **{"Group size": 4}),
        event("nccl:all_reduce", 102, 3, [[5]], ["long int"]),
        {**event("nccl:all_reduce", 103, 3, [[7]], ["float"]), "cat": "gpu_user_annotation"},
    ]
    replay = read(kernrig, *listed, *gathers, event("c10d::broadcast_", 200, dims=[[]], types=["TensorList"]))
    assert [tuple(dict(each).values()) for each in replay.calls] == [
        ("all_gather", 64, "bfloat16", 2, 2, None),
        ("all_reduce", 40, "int64", 4, 1, None),
        ("broadcast", None, None, 8, 1, None),
    ]
    assert "no sizes for 1 broadcast" in replay.notices[0] and "broadcast" not in replay.config


@pytest.mark.parametrize(("length", "steps"), [(3, 2), (90, 3)])
def test_a_last_step_without_collectives_counts_only_if_something_happened_in_it(kernrig, length, steps):
    marks = [event(f"ProfilerStep#{number}", 100 * number, each) for number, each in enumerate((100, 100, length))]
    calls = [event("c10d::_allgather_base_", at, 50, [[64], [8]], ["float"] * 2) for at in (5, 105)]
    assert f"steps: {steps}" in read(kernrig, *marks, *calls).config


def test_a_gather_of_one_number_is_replayed_at_the_smallest_size(kernrig):
    replay = read(kernrig, event("c10d::_allgather_base_", 0, 5, [[3], [1]], ["float"] * 2))
    assert replay.calls[0].size_bytes == 12 and "size: 48B" in replay.config and "is raised" in str(replay.notices)


@pytest.mark.parametrize(
    ("events", "cut", "message"),
    [
        ([event("aten::mm", 0)], None, "has no collectives"),
        ([event("c10d::allreduce_", 0)], None, "no shapes.*record_shapes=True"),
        ([event("c10d::allreduce_", 0)], -9, "cut short"),
        ([event("c10d::allreduce_", "soon")], None, "event 1 is not"),
    ],
)
def test_what_a_trace_lacks_is_named(kernrig, events, cut, message):
    with pytest.raises(ConfigError, match=message):
        read(kernrig, *events, cut=cut)


def record(start, name, elements, ranks, **more):
    counts = {"In msg nelems": elements, "Out msg nelems": elements, "dtype": "Float", "Comms Id": 2**64 - 1}
    group = {"Group size": len(ranks), "Process Group Ranks": str(list(ranks)), "Process Group Name": "7"}
    return event("record_param_comms", start, 5, **{"Collective name": name, **counts, **group, **more})


def hosts_in(kernrig, replay, *words):
    cases = plan(kernrig.write("replay.yaml", replay.config), *words, on=[machine(4, host) for host in "ab"])
    groups = (describe_collectives(case.benchmark, case.names(), ())[0].members for case in cases)
    return ["".join(case.slots[rank].host for rank in group) for case, group in zip(cases, groups, strict=True)]


def test_a_group_is_replayed_on_its_own_ranks_and_fitted_into_another_world(kernrig):
    groups = ([1, 5], [4, 5, 6, 7], range(8), [0, 1, 4, 5])
    replay = read(kernrig, *(record(10 * at, "allreduce", 64 - at, ranks) for at, ranks in enumerate(groups)))
    assert hosts_in(kernrig, replay) == ["ab", "bbbb", "aaaabbbb", "aabb"]
    assert hosts_in(kernrig, replay, "world_size=3") == ["aa", "aaa", "aaa", "aaa"]


@pytest.mark.parametrize("told", [{"Global rank start": 1, "Global rank stride": 2}, {}])
def test_a_list_of_ranks_that_torch_cut_short_is_completed(kernrig, told):
    ranks = list(range(1, 128, 2))
    cut = {"Process Group Ranks": f"{str(ranks[:30])[:-1]}, ..., 127]", **told}
    groups = [] if told else [{"pg_name": "7", "ranks": ranks}]
    replay = read(kernrig, record(0, "allreduce", 8, ranks, **cut), world_size=128, pg_config=groups)
    assert replay.calls[0].ranks == "1-127:2"


@pytest.mark.parametrize(("rank", "op", "peer"), [(1, "send", {"Dst Rank": 2}), (2, "recv", {"Src Rank": 1})])
def test_a_peer_in_a_subgroup_is_counted_in_the_world(kernrig, rank, op, peer):
    assert read(kernrig, record(0, op, 8, [1, 2, 3], **peer), rank=rank).calls[0].ranks == "1-2"


@pytest.mark.parametrize("has_shapes", [True, False])
def test_an_uneven_gather_has_the_size_of_all_shares_or_none(kernrig, has_shapes):
    gather = record(0, "all_gather", 100, [0, 1], **{"Out msg nelems": 200})
    shares = [event("nccl:_broadcast_oop", at, 1, [[at * 100]] if has_shapes else None, ["float"]) for at in (1, 3)]
    replay = read(kernrig, gather, *shares, record(10, "allreduce", 8, [0, 1]))
    assert replay.calls[0].size_bytes == (1600 if has_shapes else None)
    assert any("uneven shares in 1 all_gather" in notice for notice in replay.notices)


def test_what_a_call_is_run_as_is_no_other_call_and_is_not_left_over(kernrig):
    monitored = [event("c10d::monitored_barrier_", 0), event("gloo:recv", 1, 2, [[1]], ["int"])]
    batch = [event("nccl:allreduce_coalesced", 20, 2, [[4], [4]], ["float"] * 2), event("nccl:coalesced", 30)]
    replay = read(kernrig, *monitored, *batch)
    assert [each.op for each in replay.calls] == ["all_reduce", "barrier"]
    assert not any("left out" in notice for notice in replay.notices)


def test_a_built_in_ops_trace_is_imported_and_the_merged_one_is_refused(measure):
    finished = measure("bench=all_reduce", "size=1KiB", "trace=3")
    trace = finished.results[0].trace
    assert [(each.size_bytes, each.calls) for each in api.import_trace(finished.path / trace.files[1]).calls] == [
        (1024, 3)
    ]
    with pytest.raises(ConfigError, match="traces of 2 processes"):
        api.import_trace(finished.path / trace.merged)


def test_the_world_is_read_after_the_events_too(kernrig):
    events = [event("nccl:all_reduce", 20 * at, dims=[[4]], types=["float"]) for at in range(10_000)]
    text = json.dumps({"traceEvents": events, "distributedInfo": {"world_size": 16}})
    assert len(text) > 2**20 and "world_size: 16" in api.import_trace(kernrig.write("t.json", text)).config


def test_an_old_traces_calls_are_its_backends_events_and_any_other_is_told_of(kernrig):
    replay = read(
        kernrig,
        event("record_param_comms", 0),
        event("nccl:all_to_all", 1, 5, [[8, 4]], ["float"]),
        event("nccl:all_gather", 20, 5, [[4]], ["float"]),
        event("nccl:coalesced", 30),
        event("nccl:teleport", 50),
        *[{**event("ncclDevKernel_AllReduce", 60), "cat": "kernel"}] * 6,
    )
    assert [(each.op, each.size_bytes) for each in replay.calls] == [("all_gather", 128), ("all_to_all", 128)]
    assert "1 nccl:coalesced, 1 nccl:teleport, 2 NCCL kernel" in replay.notices[0]


@given(st.text('ab ",:{}[]1', max_size=12), st.booleans(), st.booleans())
def test_a_name_is_read_whether_or_not_its_quotes_are_escaped(name, is_escaped, is_old):
    written = json.dumps(name) if is_escaped else f'"{name}"'
    parts = ['"ph": "X", "cat": "cpu_op",', f'"name": {written},', '"pid": 1, "tid": 2,']
    line = " ".join(parts) if is_old else "\n    ".join(parts)
    found = json.loads(as_json(f'{{\n    {line}\n    "ts": 3\n}}'))
    assert (found["name"], found["ts"]) == (name, 3)


@pytest.mark.dynamo
def test_a_step_with_quotes_in_a_range_is_traced_merged_and_imported(measure, kernrig):
    work = """
        import torch, torch.distributed as dist
        def step(x):
            with torch.profiler.record_function('layer "attention" {"n": 1}'):
                dist.all_reduce(x)
                dist.reduce_scatter(x, [x.clone(), x.clone()])
                dist.barrier()
    """
    kernrig.write("work.py", work)
    text = "kind: python\ncall: work.py:step\naxes: {world_size: 2}\ntensors: {x: {shape: [8], fill: zeros}}\nargs: [x]"
    finished = measure(kernrig.write("b.yaml", text), "trace=true")
    trace = finished.results[0].trace
    assert 'layer "attention" {"n": 1}' in trace.ops and json.loads((finished.path / trace.merged).read_text())
    replay = api.import_trace(finished.path / trace.files[0])
    assert [(each.op, each.size_bytes, each.calls) for each in replay.calls] == [
        ("all_reduce", 32, 10),
        ("barrier", None, 10),
        ("reduce_scatter", 64, 10),
    ]
    assert replay.notices == ["the calls are those of 10 steps, and the report divides by that"]
