import gzip
import json

import pytest

from runner import api
from runner.errors import ConfigError
from tests.support.shipped import ROOT


def test_a_real_ddp_step_replays_with_exact_counts_and_sizes(measure, kernrig, capsys):
    finished = measure(ROOT / "examples/ddp.yaml", "trace=3")
    trace, size = finished.results[0].trace, 3 * (256 * 256 + 256) * 4
    assert [tuple(dict(each).values()) for each in trace.collectives] == [("all_reduce", size, "float32", 2, 3)]
    assert "3 × all_reduce of 771KiB float32 on 2 ranks" in capsys.readouterr().out
    packed = kernrig.folder / "rank0.json.gz"
    packed.write_bytes(gzip.compress((finished.path / trace.files[0]).read_bytes()))
    assert "In all: 3 all_reduce" in kernrig("import", packed, "-o", "replay.yaml").stdout
    (replayed,) = measure("replay.yaml").results
    assert (replayed.axes["calls"], replayed.metrics["size_bytes"], replayed.checked) == (3, size, True)
    assert "One step's 3 calls take" in capsys.readouterr().out


def event(name, start, length=10, dims=None, types=None, **arguments):
    shapes = {} if dims is None else {"Input Dims": dims, "Input type": types}
    return {"ph": "X", "cat": "cpu_op", "name": name, "tid": 1, "ts": start, "dur": length, "args": shapes | arguments}


def read(kernrig, *events, cut=None):
    text = json.dumps({"distributedInfo": {"world_size": 8}, "traceEvents": events})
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
        ("all_gather", 64, "bfloat16", 2, 2),
        ("all_reduce", 40, "int64", 4, 1),
        ("broadcast", None, None, 8, 1),
    ]
    assert "no sizes for 1 broadcast" in replay.notices[0] and "broadcast" not in replay.config


@pytest.mark.parametrize(("length", "steps"), [(3, 2), (90, 3)])
def test_a_last_step_without_collectives_counts_only_if_something_happened_in_it(kernrig, length, steps):
    marks = [event(f"ProfilerStep#{number}", 100 * number, each) for number, each in enumerate((100, 100, length))]
    calls = [event("c10d::_allgather_base_", at, 50, [[64], [8]], ["float"] * 2) for at in (5, 105)]
    assert f"steps: {steps}" in read(kernrig, *marks, *calls).config


def test_a_gather_of_one_number_is_replayed_at_the_smallest_size(kernrig):
    replay = read(kernrig, event("c10d::_allgather_base_", 0, 5, [[3], [1]], ["float"] * 2))
    assert replay.calls[0].size_bytes == 12 and "size: 48B" in replay.config and "is raised" in replay.notices[0]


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
