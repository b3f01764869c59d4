import contextlib
import json
import shutil
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runner
from runner.cli.main import main
from runner.errors import ConfigError
from runner.results.folder import find_folder, open_run, read_results
from runner.results.writer import RunWriter, new_folder
from tests.folders import all_reduce, make_run, result

FORMAT_1 = Path(__file__).parent / "format_1"
LINES = b"".join(one.model_dump_json().encode() + b"\n" for one in all_reduce())


def test_a_later_result_replaces_an_earlier_one(tmp_path):
    run = make_run(tmp_path, [result(status="timeout"), result(round=1), result(time_us=5)])
    assert [(one.round, one.metrics["time_us"]) for one in run.results] == [(0, 5), (1, 10)]


@given(st.integers(0, len(LINES)))
def test_a_file_cut_anywhere_keeps_its_whole_lines_and_can_be_added_to(tmp_path, length):
    run = make_run(tmp_path, [])
    (run.path / "results.jsonl").write_bytes(LINES[:length])
    whole = LINES[: length + 1].count(b"\n")
    assert len(read_results(run.path / "results.jsonl")) == whole
    RunWriter.reopen(run).append(result())
    assert len(read_results(run.path / "results.jsonl")) == whole + 1


@given(st.integers(0, len(LINES)), st.binary(max_size=6) | st.sampled_from([b"NaN", b"1e999", b"null", b"[" * 5000]))
def test_any_damage_gives_results_or_our_error(tmp_path, place, junk):
    (tmp_path / "results.jsonl").write_bytes(LINES[:place] + junk + LINES[place + 3 :])
    with contextlib.suppress(ConfigError):
        assert len(read_results(tmp_path / "results.jsonl")) >= 3


def test_damage_before_the_last_line_is_named(tmp_path):
    (tmp_path / "results.jsonl").write_bytes(LINES.replace(b'"ok"', b'"fine"', 1))
    with pytest.raises(ConfigError, match=r"results\.jsonl:1 is damaged: status"):
        read_results(tmp_path / "results.jsonl")


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(ConfigError, match="newer kernrig"):
        open_run(tmp_path)


def test_ids_are_unique_within_a_millisecond(tmp_path, monkeypatch):
    monkeypatch.setattr("runner.results.writer.datetime", SimpleNamespace(now=lambda zone: datetime(2026, 1, 1)))
    assert len({new_folder(tmp_path) for _ in range(1500)}) == 1500  # some of so many draw the same four digits


def test_a_run_is_found_by_folder_id_or_latest(tmp_path):
    run = make_run(tmp_path, [])
    assert {find_folder(name, tmp_path) for name in (run.path, run.id, "latest")} == {run.path}
    with pytest.raises(ConfigError, match="Did you mean 'latest'"):
        find_folder("lates", tmp_path)


def test_a_folder_of_format_1_opens_whole(tmp_path, measure):
    """The fixture is a promise to users. Never rewrite it: add another beside it."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "outputs" / "format_1")
    run = open_run(folder)
    stored = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    for line, opened in zip(stored, run.results, strict=True):
        assert opened.model_dump(mode="json", exclude_unset=True) == line
    assert [one.status for one in run.results] == ["ok", "ok", "skipped", "ok", "wrong"]
    assert [len(row) for row in run.samples(run.results[0]).times_us] == [3, 3]
    assert list(runner.load(folder)["time_us"].dropna()) == [
        one.metrics["time_us"] for one in run.results if one.metrics
    ]
    for form in ("table", "md", "csv", "html", "nvbench"):
        assert main(["report", str(folder), "--format", form]) == 0
    assert runner.run("resume", folder, "mlflow.enabled=false").results == run.results
