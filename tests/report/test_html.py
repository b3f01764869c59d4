import subprocess
import sys
from xml.etree import ElementTree

import pytest

from runner.errors import StorageError
from runner.report.formats import write_report
from runner.report.html import render_html
from runner.report.plots import series_plot
from runner.results.series import gather_series
from tests.browser import needs_chromium, open_page
from tests.folders import all_reduce, make_run, make_sweep, result

HOSTILE = '</pre></title><script>document.title="taken"</script><img src="http://127.0.0.1:1/x">'


def shapes(results, tag):
    plot = ElementTree.fromstring(series_plot(gather_series(results)[0]))
    return [
        [tuple(map(float, corner.split(","))) for corner in shape.get("points").split()]
        for shape in plot.iterfind(f".//{{*}}{tag}")
    ]


def test_a_curve_has_a_logarithmic_x_and_a_band_around_it():
    results = [result(axes={"n": n}, time_us=time, x="n") for n, time in ((1, 10), (10, 20), (100, 40))]
    ((first, second, third),) = shapes(results, "polyline")
    assert third[0] - second[0] == pytest.approx(second[0] - first[0], abs=0.2)
    assert second[1] - third[1] == pytest.approx(2 * (first[1] - second[1]), abs=0.3)
    ((_, low, _, _, high, _),) = shapes(results, "polygon")
    per_us = (first[1] - second[1]) / 10
    assert ((low[1] - second[1]) / per_us, (second[1] - high[1]) / per_us) == pytest.approx((2, 5), abs=0.05)


def test_a_failed_case_leaves_a_gap():
    results = [result(axes={"n": n}, x="n", status="wrong" if n == 3 else "ok") for n in range(1, 6)]
    assert [len(line) for line in shapes(results, "polyline")] == [2, 2]


@pytest.mark.parametrize("steps", [[0, 1], [-4, 4], [7], [1, 2**100]])
@pytest.mark.parametrize("time_us", [0.004, 1, 3e9])
def test_any_scale_can_be_drawn(steps, time_us):
    results = [result(HOSTILE + "\x01", {"n": n}, time_us, {"tflops": 0}, x="n") for n in steps]
    texts = list(ElementTree.fromstring(series_plot(gather_series(results)[0])).itertext())
    assert "time per call" in texts
    assert "TFLOP/s" not in texts


def test_a_sweep_has_a_page_and_so_has_each_job(tmp_path):
    runs = make_sweep(tmp_path, [({"seed": 1}, all_reduce()), ({"seed": 2}, all_reduce(scale=2))])
    write_report(runs[0].path.parent)
    pages = [(folder / "report.html").read_text() for folder in (runs[0].path, runs[1].path, runs[0].path.parent)]
    assert [page.count("<polyline") for page in pages] == [2, 2, 4]
    assert "seed=2" in pages[2]


def test_a_page_that_cannot_be_written_is_a_storage_error(tmp_path):
    run = make_run(tmp_path, [])
    (run.path / "report.html").mkdir()
    with pytest.raises(StorageError, match=r"report\.html"):
        write_report(run.path)


def test_an_unfinished_run_says_so(tmp_path):
    assert "cases may be missing" in render_html([make_run(tmp_path, all_reduce(), status="interrupted")])


def test_the_end_of_a_run_imports_nothing_heavy(tmp_path):
    script = """
import sys, pathlib, runner.report.console
from runner.mlflow.publisher import Mlflow, Publisher
from runner.report.formats import open_runs, write_report
folder = pathlib.Path(sys.argv[1])
write_report(folder)
with Publisher(Mlflow(enabled=False), folder.parent) as publisher:
    publisher.wait(), publisher.complete(*open_runs(folder))
    print(publisher.finish(open_runs(folder)), {"mlflow", "matplotlib", "pandas", "numpy"} & set(sys.modules))
"""
    run = make_run(tmp_path, all_reduce())
    assert subprocess.check_output([sys.executable, "-c", script, run.path], text=True) == "None set()\n"
    assert not (tmp_path / "mlflow.db").exists()


@needs_chromium
def test_the_page_in_a_browser(tmp_path):
    hostile = result(HOSTILE, {HOSTILE: HOSTILE}, warnings=[HOSTILE], method={HOSTILE: HOSTILE})
    failed = result("broken", status="crashed", reason=f"SIGSEGV {HOSTILE}", culprits=[1])
    environment = {"versions": {"torch": "9.8.7"}, "variables": {"NCCL_X": HOSTILE}}
    old = make_run(tmp_path, [*all_reduce(), hostile, failed], environment=environment)
    (tmp_path / "both.html").write_text(render_html([old, make_run(tmp_path, all_reduce(scale=2))]))
    with open_page() as page:
        page.goto((tmp_path / "both.html").as_uri())
        assert page.title() == "kernrig: 2 runs"
        assert page.locator("script, img").count() == 0
        assert page.locator("#b1 svg").first.locator("polyline").count() == 2
        assert page.locator("#b1 svg").first.bounding_box()["width"] > 400
        assert page.locator(".note.failed pre").inner_text() == f"SIGSEGV {HOSTILE}\nAt fault: rank 1"
        assert page.locator("nav a.failed").inner_text() == "broken"
        text = " ".join(page.locator("body").text_content().split())
    for expected in ("rank 0: 101 µs", "rank 1: 100 µs", "stopprecision", "versions.torch9.8.7", "bus bandwidth"):
        assert expected in text
