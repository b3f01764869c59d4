"""`kernrig --watch`, as a process whose output is piped."""

import json
import os
import re
import time

import psutil
import pytest

from runner.ab.standings import Standings
from runner.cli.watch import standings_table
from runner.report.tables import Note
from tests.conftest import QUICK
from tests.folders import make_run, result
from tests.support.watching import install, watching

BENCH = """
    kind: python
    call: k.py:scale
    threads: 1
    tensors: {x: {shape: [8]}}
    args: [x]
    check: {expect: {result: 2 * x}}
"""
CODE = "import helper\ndef scale(x): return helper.FACTOR * x"


@pytest.fixture
def project(kernrig):
    kernrig.write("b.yaml", BENCH)
    kernrig.write("k.py", CODE)
    kernrig.write("helper.py", "FACTOR = 2")
    return kernrig


def statuses(kernrig):
    return [json.loads(path.read_text())["status"] for path in sorted(kernrig.folder.glob("outputs/2*/run.json"))]


def test_each_save_is_measured_whatever_the_last_one_did(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    with watching(project, "b.yaml", *QUICK) as watch:
        assert "1 ok" in (text := watch.read_until()) and "Watching 3 files" in text and "Pass #" not in text
        helper = project.folder / "helper.py"
        before = helper.stat()
        os.utime(edited := project.write("edited~", "FACTOR = 3"), ns=(before.st_atime_ns, before.st_mtime_ns))
        edited.replace(helper)  # with the size and the time by which Python would trust its bytecode
        assert "1 wrong" in (text := watch.read_until()) and "Saved: helper.py" in text
        assert "SyntaxError" in watch.save("helper.py", "FACTOR = (")
        assert "SIGABRT" in watch.save("helper.py", "import os; os.abort()", by_rename=True)
        assert "No module named 'later'" in watch.save("helper.py", "from later import FACTOR")
        text = watch.save("later.py", "FACTOR = 2")
        assert "1 ok" in text and re.search(r"Pass #6\n.*time +last +change +best +change\n.*\n  b .* #1 ", text), text
        assert "kernrig: error: " in watch.save("b.yaml", "kind: [")
        assert "2 ok" in watch.save("b.yaml", BENCH + "    axes: {n: [1, 2]}")
        assert "2 ok" in watch.save("later.py", "FACTOR = 2")
        descendants = psutil.Process(watch.process.pid).children(recursive=True)
        assert watch.interrupt() == (130, "")
    assert not psutil.wait_procs(descendants, 20)[1]
    assert statuses(project) == ["finished", *["failed"] * 4, *["finished"] * 3]
    assert "--watch" not in json.loads((project.latest / "run.json").read_text())["command"]


def test_a_file_that_is_gone_is_named_and_measured_when_it_is_back(project):
    helper = project.folder / "helper.py"
    with watching(project, "b.yaml", *QUICK) as watch:
        watch.read_until()
        helper.unlink()
        assert watch.read_until("Gone").startswith("Gone: helper.py. ")
        assert "1 ok" in watch.save("helper.py", "FACTOR = 2")
        moved = (project.folder / "b.yaml").rename(project.folder / "b.old")
        assert watch.read_until("Gone").startswith("Gone: b.yaml. ")
        moved.rename(project.folder / "b.yaml")
        assert "1 ok" in watch.read_until()
    assert statuses(project) == ["finished"] * 3


def test_a_save_during_a_measurement_starts_it_again(project):
    project.write("helper.py", "import os, time\nopen('began', 'w').write(str(os.getpid()))\ntime.sleep(600)")
    with watching(project, "b.yaml", *QUICK[:2], "timeout.case=1h") as watch:
        began = project.folder / "began"
        while not (began.exists() and began.read_text()) and watch.process.poll() is None:
            time.sleep(0.02)
        text = watch.save("helper.py", "FACTOR = 2")
        assert "1 ok" in text and "Curves" in text and "Interrupted" not in text
        assert not psutil.pid_exists(int(began.read_text()))
    assert statuses(project) == ["interrupted", "finished"]


@pytest.mark.slow
def test_each_pass_imports_its_packages_anew_whether_installed_or_editable(project, monkeypatch):
    site = project.folder / "site-packages"
    install(site, "big", "FACTOR = 2")
    project.write("src/mine/__init__.py", "OFFSET = (")
    monkeypatch.setenv("PYTHONPATH", f"{site}:{project.folder / 'src'}:{os.environ.get('PYTHONPATH', '')}".rstrip(":"))
    code = "import os, big, mine\nFACTOR = big.FACTOR + mine.OFFSET\nprint(big.IMPORTER, file=open('importers', 'a'))"
    project.write("helper.py", code)
    with watching(project, "b.yaml", *QUICK) as watch:
        assert "SyntaxError" in watch.read_until()
        assert "1 ok" in watch.save("src/mine/__init__.py", "OFFSET = 0")
        assert "1 wrong" in watch.save("src/mine/__init__.py", "OFFSET = 1")
        assert "1 ok" in watch.save("src/mine/__init__.py", "OFFSET = 0")
        assert "big" in json.loads((project.latest / "run.json").read_text())["environment"]["packages"]
        install(site, "big", "FACTOR = 3")
        assert "1 wrong" in watch.save("k.py", CODE)
    importers = (project.folder / "importers").read_text().split()
    assert len(set(importers)) == len(importers) == 4


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["b.yaml", "git:main"], "cannot go with git:main"),
        (["b.yaml", "--cfg", "job"], "cannot go with --cfg"),
        (["b.yaml", "--steps", "0"], "cannot go with --steps"),
        (["b.yaml", "--profile"], "cannot go with --profile"),
        (["b.yaml", "profile=external"], "under a profiler"),
        (["b.yaml", "-m", "hydra/launcher=submitit_local"], "no sweeper or launcher"),
        (["bench=copy"], "nothing to watch"),
        (["bench=kopy"], "no benchmark named"),
        (["plan", "b.yaml"], "unknown flag --watch"),
    ],
)
def test_what_cannot_be_watched_is_refused(project, words, cause):
    assert cause in project(*words, "--watch", code=2).stderr


def test_a_case_stands_beside_its_last_time_and_its_best(tmp_path):
    standings = Standings()

    def row(number, time_us, **fields):
        run = make_run(tmp_path, [result(time_us=time_us, **{"device": "cuda:0", **fields})])
        return [column.cells[0] for column in standings_table(number, standings.add(number, [run])).figures]

    assert row(1, 100) == ["100 µs", "", "", "", ""]
    assert row(2, 50) == ["50.0 µs", "100 µs", "2 times faster", "100 µs #1", "2 times faster"]
    assert row(3, 51) == ["51.0 µs", "50.0 µs", "1.020× (noise)", "50.0 µs #2", "1.020× (noise)"]
    assert row(4, 1, status="wrong") == ["wrong", "51.0 µs", "", "50.0 µs #2", ""]
    assert row(5, 5, warnings=["a view"], warning_codes=["returns_view"])[2] == "0.098× inconclusive"
    assert row(6, 75, method={"timer": "event"})[3:] == ["50.0 µs #2", "1.5 times slower"]
    assert row(7, 80, method={"timer": "host"})[1:3] == ["75.0 µs", "not comparable"]


def test_a_pass_with_other_arguments_is_not_comparable_however_slow(tmp_path):
    standings = Standings()
    for number, (time_us, digest) in enumerate([(100, "a"), (500, "b"), (600, "b")], 1):
        inputs = {"values": {"n": {"form": "int", "digest": digest, "is_given": True}}}
        run = make_run(tmp_path, [result(time_us=time_us, device="cuda:0", inputs=inputs)])
        row = [column.cells[0] for column in standings_table(number, standings.add(number, [run])).figures]
        assert (row[2] == "not comparable") == (number == 2)
    assert row[3] == "500 µs #2"


def test_a_note_names_the_pass_that_it_is_about(tmp_path):
    standings = Standings()
    for number, text in [(3, "it was noisy"), (5, "it still is")]:
        run = make_run(
            tmp_path, [result(time_us=100, inputs={"values": {}}, warnings=[text], warning_codes=["high_noise"])]
        )
        notes = standings_table(number, standings.add(number, [run])).notes
    assert notes == [Note("note", run.results[0].case, ["pass #3: it was noisy; pass #5: it still is"])]
