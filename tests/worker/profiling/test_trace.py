import itertools
import json

import pytest

from runner.worker.profiling.trace import count_collectives


@pytest.mark.dynamo
def test_overlapped_calls_are_counted_exactly_and_drawn_apart(measure):
    words = ("bench=all_reduce,sendrecv", "world_size=3", "size=1KiB", "overlap=true", "trace=200")
    finished = measure(*words)
    for result, events in zip(finished.results, (200, 400), strict=True):
        trace = result.trace
        assert (trace.calls, trace.expected, trace.counted) == (200, [events] * 3, [events] * 3)
        assert [(finished.path / name).is_file() for name in trace.files] == [True] * 3
        assert sum(op["count"] for name, op in trace.ops.items() if name.startswith("gloo:")) == 3 * events

        merged = json.loads((finished.path / trace.merged).read_text())["traceEvents"]
        assert {event["args"]["name"] for event in merged if event["name"] == "process_name"} == {
            "rank 0",
            "rank 1",
            "rank 2",
        }
        operations = [event for event in merged if event["name"].startswith("gloo:")]
        assert len(operations) == 3 * events
        for before, after in itertools.pairwise(sorted(operations, key=lambda e: (e["pid"], e["tid"], e["ts"]))):
            assert (before["pid"], before["tid"]) != (after["pid"], after["tid"]) or before["ts"] + before[
                "dur"
            ] < after["ts"]


@pytest.mark.dynamo
def test_a_mismatch_fails_the_case(measure, kernrig):
    twice = """
        import torch.distributed as dist
        real = dist.broadcast
        dist.broadcast = lambda *args, **kwargs: [real(*args, **kwargs) for _ in range(2)][0]
    """
    folder = kernrig.write("twice/sitecustomize.py", twice).parent
    (result,) = measure("bench=broadcast", "size=64", "trace=3", f"env.PYTHONPATH={folder}", code=1).results
    assert (result.status, result.trace.expected, result.trace.counted) == ("error", [3, 3], [6, 6])


def test_nested_events_of_one_name_all_count_and_lost_ones_show():
    def nested(name, category, count):
        return [{"ph": "X", "cat": category, "name": name, "ts": n, "dur": 1000 - 2 * n} for n in range(count)]

    issued = nested("c10d::some_future_op", "cpu_op", 300)
    assert count_collectives(issued + nested("gloo:future", "user_annotation", 300), "gloo") == 300
    assert count_collectives(issued + nested("gloo:future", "user_annotation", 15), "gloo") == 15
