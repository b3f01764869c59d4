import json

import pytest

from runner.results.folder import open_runs
from runner.results.series import gather_points
from tests.nccl_logs import in_place_us, json_log, text_log


def test_a_log_becomes_a_run(kernrig):
    done = kernrig("import", kernrig.write("a.log", text_log()), "mlflow.enabled=false")
    assert "took the in-place columns" in done.stderr
    assert done.stdout.startswith("all_reduce: world_size=4, dtype=float32, on cuda:0, checked")
    assert kernrig.results()[0]["metrics"]["time_us"] == in_place_us(1024)
    assert "<polyline" in (kernrig.latest / "report.html").read_text()


def test_no_secret_of_a_json_log_is_stored(kernrig):
    kernrig("import", kernrig.write("a.json", json_log()), "mlflow.enabled=false")
    stored = "".join(path.read_text() for path in kernrig.latest.iterdir() if path.is_file())
    assert "NCCL_ALGO" in stored
    assert "abcdefgh" not in stored
    assert "someone" not in stored


def test_a_log_that_does_not_tell_its_op_stores_nothing(kernrig):
    assert "Give --op OP" in kernrig("import", kernrig.write("a.log", text_log("all_gather", old=True)), code=2).stderr
    assert "cannot read b.log" in kernrig("import", "b.log", code=2).stderr
    assert not (kernrig.folder / "outputs").exists()


def test_wrong_values_in_the_log_fail_the_import_but_are_kept(kernrig):
    kernrig("import", kernrig.write("a.log", text_log(wrong={1024: "3"})), "mlflow.enabled=false", code=1)
    assert [result["status"] for result in kernrig.results()] == ["wrong", "ok", "ok", "ok"]


def test_several_files_are_one_labelled_run_whose_rates_are_of_the_time_shown(kernrig):
    row = "134217728 33554432 float sum -1" + " {0:.2f} {1:.2f} {2:.2f} 0" * 2
    logs = [kernrig.write(f"{us}.log", row.format(us, 2**27 / us / 1e3, 1.5 * 2**27 / us / 1e3)) for us in (1000, 9000)]
    done = kernrig(
        "import", *logs, "tags.site=east", "env.NCCL_ALGO=Tree", "env.MY_TOKEN=abcdefgh", "mlflow.enabled=false"
    )
    assert "5.00 ms" in done.stdout and "26.8" in done.stdout
    (run,) = open_runs(kernrig.latest)
    assert gather_points(run.results)[0].metrics["busbw_gb_s"] == pytest.approx(1.5 * 2**27 / 5e6, rel=1e-3)
    assert (run.info.config["tags"], run.info.environment["variables"]["NCCL_ALGO"]) == ({"site": "east"}, "Tree")
    assert "abcdefgh" not in json.dumps(run.info.model_dump())
    assert (
        "the log has Ring"
        in kernrig("import", kernrig.write("a.json", json_log()), "env.NCCL_ALGO=Tree", code=2).stderr
    )


def test_a_rounded_size_is_shown_and_told_of(kernrig):
    shown = kernrig("import", kernrig.write("a.log", text_log("all_gather", 3)), "mlflow.enabled=false").stdout
    assert "1,048,560" in shown and "rounded down to 1,008 bytes" in shown
