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
    assert "Give --op OP" in kernrig("import", kernrig.write("a.log", text_log(old=True)), code=2).stderr
    assert "cannot read b.log" in kernrig("import", "b.log", code=2).stderr
    assert not (kernrig.folder / "outputs").exists()


def test_wrong_values_in_the_log_fail_the_import_but_are_kept(kernrig):
    kernrig("import", kernrig.write("a.log", text_log(wrong={1024: "3"})), "mlflow.enabled=false", code=1)
    assert [result["status"] for result in kernrig.results()] == ["wrong", "ok", "ok", "ok"]
