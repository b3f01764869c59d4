import io

import pytest

from runner.report.console import print_tables
from runner.report.rows import gather_sections
from tests.folders import all_reduce, make_run, make_sweep, result


@pytest.fixture(autouse=True)
def eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def printed(*runs):
    text = io.StringIO()
    print_tables(list(runs), text)
    return text.getvalue()


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_fixed_axes_are_in_the_title_and_each_case_has_a_row(tmp_path):
    lines = rows(printed(make_run(tmp_path, all_reduce(4)[::-1])))
    assert lines[:2] == [
        "all_reduce: world_size=4, dtype=float32, on cpu, checked",
        "size time noise algbw GB/s busbw GB/s",
    ]
    assert lines[3] == "1KiB 101 µs 2.0% 0.0101 0.0152"
    assert [line.split()[0] for line in lines[3:7]] == ["1KiB", "4KiB", "16KiB", "64KiB"]


def test_rounds_show_their_median_and_how_far_apart_they_lie(tmp_path):
    lines = rows(printed(make_run(tmp_path, [result(time_us=time, round=n) for n, time in enumerate([10, 50, 20])])))
    assert "median of 3 rounds" in lines[0]
    assert lines[3] == "20.0 µs 2.0% 200.0%"


def test_a_round_that_was_wrong_takes_the_figures_away(tmp_path):
    text = printed(make_run(tmp_path, [result(), result(round=1, status="wrong", reason="y differs")]))
    assert "wrong: y differs" in text
    assert "µs" not in text


def test_variants_stand_together_with_their_speed_up(tmp_path):
    times = {"naive": 30, "tiled": 10}
    results = [
        result(axes={"variant": variant, "n": n}, time_us=n * time, x="n", baseline="naive")
        for variant, time in times.items()
        for n in (1, 2)
    ]
    assert rows(printed(make_run(tmp_path, results)))[3:6] == [
        "1 naive 30.0 µs 2.0% 1.00x",
        "1 tiled 10.0 µs 2.0% 3.00x",
        "2 naive 60.0 µs 2.0% 1.00x",
    ]


def test_a_wide_table_loses_no_figure_and_no_label(tmp_path):
    counters = {f"counters.counter_number_{n}": 701 + n for n in range(6)}
    axes = [{"model": f"a-rather-long-model-name-{n}", "layout": f"the-layout-called-{n}", "n": n} for n in (1, 2)]
    text = printed(make_run(tmp_path, [result(axes=one, metrics=counters, x="n") for one in axes]))
    assert max(map(len, text.splitlines())) <= 80
    assert all(text.count(str(value)) == 2 for value in counters.values())
    assert "model=a-rather-long-model-name-2" in text


def test_failures_have_reasons_and_culprits_and_warnings_do_not_flood(tmp_path):
    results = [result(axes={"n": n}, warnings=[f"The noise is {n}%. Stop other work."]) for n in range(100)]
    results += [result(axes={"n": 100}, status="timeout", reason="no answer in 5s", culprits=[1, 3])]
    results += [result(axes={"n": n}, status="skipped", reason="needs a GPU") for n in range(101, 111)]
    lines = rows(printed(make_run(tmp_path, results)))
    notes = lines[lines.index("timeout: n=100") :]
    assert notes[1:5] == [
        "no answer in 5s",
        "At fault: ranks 1, 3",
        "skipped: n=101; n=102; n=103; and 7 more",
        "needs a GPU",
    ]
    assert sum("Stop other work" in line for line in lines) == 1


def test_warnings_about_different_ranks_stay_apart(tmp_path):
    late = [(1, "2.00 ms"), (1, "1.10 s"), (3, "2.00 ms")]
    results = [result(axes={"n": n}, warnings=[f"rank {rank} is late by {by}"]) for n, (rank, by) in enumerate(late)]
    assert [line for line in rows(printed(make_run(tmp_path, results))) if "late" in line] == [
        "The first: rank 1 is late by 2.00 ms",
        "rank 3 is late by 2.00 ms",
    ]


def test_a_profiled_time_is_not_called_a_time(tmp_path):
    lines = rows(printed(make_run(tmp_path, [result(time_us=None, metrics={"profiled_time_us": 1500})])))
    assert (lines[1], lines[3]) == ("profiled time", "1.50 ms")
    assert "no measurement" in lines[4]


def test_only_a_device_far_slower_than_its_own_model_is_marked(tmp_path):
    gpus = [("a", 0, "H100", 10), ("a", 1, "H100", 11), ("b", 0, "H100", 22), ("b", 1, "T4", 90)]
    devices = [{"host": host, "device": f"cuda:{index}", "name": model} for host, index, model, _ in gpus]
    results = [result(host=host, device=f"cuda:{index}", time_us=time) for host, index, _, time in gpus]
    lines = rows(printed(make_run(tmp_path, results, environment={"devices": devices})))
    assert [line for line in lines if "slow" in line] == ["b cuda:0 22.0 µs 2.0% slow 2.00x", "slow: b cuda:0"]


def test_runs_and_jobs_are_never_merged(tmp_path):
    old, new = (make_run(tmp_path, [result(time_us=time)]) for time in (10, 30))
    lines = rows(printed(old, new))
    assert lines[:2] == [f"run 1: {old.id}", f"run 2: {new.id}"]
    assert lines[6:8] == ["1 10.0 µs 2.0%", "2 30.0 µs 2.0%"]

    sides = make_sweep(tmp_path, [({"side": "A"}, [result(time_us=10)]), ({"side": "B"}, [result(time_us=30)])])
    assert rows(printed(*sides))[3:5] == ["A 10.0 µs 2.0%", "B 30.0 µs 2.0%"]

    alike = make_sweep(tmp_path, [({}, [result(time_us=10)]), ({}, [result(time_us=30)])])
    assert rows(printed(*alike))[1::3] == ["job time noise", "1 30.0 µs 2.0%"]


def test_users_text_stays_text(tmp_path):
    results = [result("[bold]x\x1b[2J", {"name": name}, warnings=["\x9b31m\x07"]) for name in ("[/red]", "a\nb")]
    text = printed(make_run(tmp_path, results))
    assert all(line.isprintable() for line in text.split("\n"))
    assert "[bold]x\\x1b[2J" in text
    assert "[/red]" in text
    assert "a\\nb" in text


def test_devices_stand_in_their_own_order_whichever_ended_first(tmp_path):
    run = make_run(tmp_path, [result(device=f"cuda:{index}") for index in (10, 2, 0)])
    assert [row.result.device for row in gather_sections([run])[0].rows] == ["cuda:0", "cuda:2", "cuda:10"]
