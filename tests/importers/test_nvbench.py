import json

import pytest

from runner.errors import ConfigError
from runner.importers.files import read_files, read_log


def state(n, figures=None, **more):
    summaries = [
        {"tag": f"nv/{tag}", "data": [{"name": "value", "type": "float64", "value": str(value)}]}
        for tag, value in (figures or {}).items()
    ]
    axes = [{"name": "T", "type": "string", "value": "F32"}, {"name": "n", "type": "int64", "value": str(n)}]
    return {"name": f"n={n}", "device": 1, "axis_values": axes, "summaries": summaries or None, **more}


def document(*states, **more):
    return json.dumps({"devices": [{"id": 1, "name": "A"}], "benchmarks": [{"name": "copy", "states": states}], **more})


def test_the_time_is_the_median_where_there_is_one_and_rates_follow_it():
    mean = {"cold/time/gpu/mean": 2e-3, "cold/bw/global/bytes_per_second": 1e9, "batch/time/gpu/mean": 1e-4}
    imported = read_log(document(state(8, mean), state(16, mean | {"cold/time/gpu/median": 1e-3})), "x")
    assert [
        (one.case, one.device, one.metrics["time_us"], one.metrics["bandwidth_gb_s"]) for one in imported.results
    ] == [
        ("copy[T=F32,n=8]", "cuda:1", 2000, 1),
        ("copy[T=F32,n=16]", "cuda:1", 1000, 2),
    ]
    assert "the times are means" in imported.notices[0] and not imported.results[0].checked


def test_an_exception_and_a_state_without_a_time_are_errors():
    skipped = (state(n, is_skipped=True, skip_reason=why) for n, why in enumerate(["Too big", "Unexpected error: x"]))
    results = read_log(document(*skipped, state(2)), "x").results
    assert [result.status for result in results] == ["skipped", "error", "error"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (document(), "holds no results"),
        (document(state(1))[:-5], "not NVBench's JSON"),
        (document(state("many")), "n is 'many'"),
        (document(state(1, {"cold/time/gpu/mean": "nan"})), "not a number"),
        (document(state(1, {"cold/time/gpu/mean": -1})), "the time is -1"),
        (document(state(1), meta={"version": {"json": {"major": 2}}}), "only version 1"),
    ],
    ids=range(6),
)
def test_what_cannot_be_trusted_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        read_log(text, "x")


def test_flags_are_refused_for_one_file_and_get_a_notice_among_several(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(document(state(8)))
    with pytest.raises(ConfigError, match="do not apply"):
        read_files([tmp_path / "a"], "all_reduce")
    notices = read_files([tmp_path / "a", tmp_path / "b"], "all_reduce").notices
    assert f"{tmp_path / 'b'} is NVBench's, so --op and --world-size do not apply to it" in notices
