"""What report.html opens with, and its heat maps and charts."""

import io
import re
from html import unescape
from urllib.parse import unquote

import pytest

from runner.report.console import print_tables
from runner.report.formats import render, write_file, write_report
from runner.report.html import render_html, render_page
from runner.results.records import Suspect
from runner.results.verdicts import Verdict
from tests.browser import needs_chromium, open_page
from tests.folders import all_reduce, make_run, make_sweep, result

TUNED = {"bench": {"kernel": {"tensors": {"x": {"shape": ["n", "m"]}}, "check": {"expect": {"result": "x"}}}}}
SUSPECTS = [Suspect(host="node2", reason="its link is slow")]


def curves(count, **fields):
    """A series for each of `count` variants. A later one is slower."""
    return [
        result(axes={"n": n, "variant": f"v{v}"}, time_us=n * (10 + 2 * v), x="n", baseline="v0", **fields)
        for v in range(count)
        for n in (1, 2, 4)
    ]


def failure(**fields):
    return result("broken", status="crashed", reason="SIGSEGV", **fields)


def headings(page):
    return re.findall(r'<h2 id="(\w+)"', page[: page.index("</header>")])


def chart_titles(page):
    return [unescape(title) for title in re.findall(r'<svg[^>]* aria-label="(.*?)"', page)]


def cells(page, kind):
    return re.findall(rf'<td class="{kind}" title="(.*?):', page)


def grid(folder, axes, times, metrics=lambda time: {}):
    """`times` has a row for each value of the first axis. A negative time is that of a case that missed its limit."""
    results = [
        result(
            axes=dict(zip(axes, (row, column), strict=True)),
            time_us=abs(time),
            metrics=metrics(row * column / abs(time)),
            status="ok" if time > 0 else "missed",
            checked=True,
        )
        for row, line in enumerate(times, 1)
        for column, time in enumerate(line, 1)
    ]
    return render_html([make_run(folder, results, config=TUNED)])


def test_a_page_opens_with_failures_then_verdicts_suspects_and_winners(tmp_path):
    run = make_run(tmp_path, [*curves(2), failure()], suspects=SUSPECTS)
    page = render_html([run])
    assert headings(page) == ["failures", "suspects", "winners"]
    top = page[: page.index("</header>")]
    assert "SIGSEGV" in top and "node2: its link is slow" in top and "is fastest in 3 of 3" in top
    assert "<svg" not in top

    verdicts = [Verdict("level", "cpu", "same", 1.0, 0.99, 1.01), Verdict("worse", "cpu", "slower", 2.0, 1.9, 2.1)]
    page = render_page([run], verdicts, None)
    assert headings(page) == ["failures", "verdicts", "suspects"]
    assert "1 slower, 1 same" in page and page.index(">worse<") < page.index(">level<")


def test_a_winner_of_one_round_is_to_be_confirmed(tmp_path):
    assert "rounds=5" in render_html([make_run(tmp_path, curves(2))])
    assert "rounds=5" not in render_html([make_run(tmp_path, curves(2) + curves(2, round=1))])


def test_every_page_links_the_log_that_the_terminal_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [f"logs/broken[n=1] #%.rank{rank}.log" for rank in (0, 1)]
    job, _ = make_sweep(tmp_path, [({"seed": 1}, [failure(files=names, culprits=[1])]), ({"seed": 2}, curves(1))])
    (job.path / "logs").mkdir(exist_ok=True)
    for name in names:
        (job.path / name).write_text("output")
    print_tables([job], terminal := io.StringIO())
    assert f"Log: {job.path.relative_to(tmp_path)}/{names[1]}\n" in terminal.getvalue()

    write_report(job.path.parent)
    elsewhere = tmp_path / "elsewhere/report.html"
    write_file(elsewhere, render([job], "html", path=elsewhere))
    for folder in (job.path, job.path.parent, elsewhere.parent):
        links = re.findall(r'<a href="([^#"]*)">(.*?)</a>', (folder / "report.html").read_text())
        assert [(folder / unquote(href)).resolve() for href, _ in links] == [job.path / name for name in names[::-1]]
        assert [text for _, text in links] == [names[1], "rank 0"]
    assert f'href="{(job.path / names[1]).as_uri()}"' in render([job], "html")


def test_failures_that_differ_only_in_their_figures_are_folded(tmp_path):
    results = [result(axes={"n": n}, status="wrong", reason=f"{n} of 64 values differ") for n in range(5)]
    page = render_html([make_run(tmp_path, [*results, failure()])])
    assert page.count('class="note failed"') == 2 and "<summary>4 more like it" in page


def test_a_grid_marks_its_best_cell_which_is_never_a_failure(tmp_path):
    page = grid(tmp_path, ("block", "warps"), [[30, 10], [-1, 10.1], [40, 50]])
    marked = [cells(page, kind) for kind in ("best", "tied", "failed")]
    assert marked == [["block=1,warps=2"], ["block=2,warps=2"], ["block=2,warps=1"]]


def test_a_grid_over_a_size_has_a_best_cell_for_each_size(tmp_path):
    page = grid(tmp_path, ("n", "block"), [[1, 2], [20, 10], [100, 200]])
    assert cells(page, "best") == ["n=1,block=1", "n=2,block=2", "n=3,block=1"]


def test_an_axis_that_may_be_a_size_is_not_won_by_its_least_value(tmp_path):
    page = render_html([make_run(tmp_path, curves(9))])
    assert cells(page, "best") == [f"variant=v0,n={n}" for n in (1, 2, 4)]


def test_a_grid_from_tritons_interpreter_has_no_best_cell(tmp_path):
    page = render_html([make_run(tmp_path, curves(9, method={"interpreter": True}))])
    assert "none is the best" in page and not cells(page, "best")


def test_a_grid_of_two_sizes_marks_the_best_rate_and_never_the_least_time(tmp_path):
    times = [[1, 1.5], [1.9, 2], [2.9, 3.01]]
    page = grid(tmp_path, ("n", "m"), times, lambda rate: {"tflops": rate})
    assert (cells(page, "best"), cells(page, "tied")) == (["n=2,m=2"], ["n=3,m=2"])
    page = grid(tmp_path, ("n", "m"), times)
    assert "none is the best" in page and not cells(page, "best")


def test_no_two_charts_have_one_title(tmp_path):
    results = [*curves(20), *curves(20, device="cuda:0"), *all_reduce(2), *all_reduce(4)]
    page = render_html([make_run(tmp_path, results)])
    titles = chart_titles(page)
    assert len(set(titles)) == len(titles) > 6
    assert "kernel[device=cpu], variant=v7 to variant=v13: time per call" in titles


def test_curves_and_bars_of_one_benchmark_have_different_titles(tmp_path):
    results = [*curves(2), *(result(axes={"variant": name}) for name in "ab")]
    titles = chart_titles(render_html([make_run(tmp_path, results)]))
    assert len(set(titles)) == len(titles) == 2


def test_medians_set_the_y_range_and_the_band_is_cut(tmp_path):
    def chart(p95):
        page = render_html([make_run(tmp_path, curves(1, metrics={"time_p95_us": p95}))])
        return re.search(r"<svg.*?</svg>", page)[0]

    calm, noisy = chart(41), chart(1e6)
    assert re.sub("<polygon.*?/>", "", calm) == re.sub("<polygon.*?/>", "", noisy)
    assert min(float(y) for y in re.findall(r",(-?[\d.]+)", re.search("<polygon.*?/>", noisy)[0])) > 0


def test_a_curve_without_values_says_so_in_the_legend(tmp_path):
    results = [each.model_copy(update={"status": "skipped", "metrics": {}}) for each in curves(2)[3:]]
    assert "variant=v1 (not measured)" in render_html([make_run(tmp_path, curves(1) + results)])


def test_a_roofline_is_drawn_where_both_peaks_are_known(tmp_path):
    def case(n, tflops, gb_s, **fields):
        shares = {"flops_pct": tflops, "bandwidth_pct": gb_s / 10, "roofline_pct": max(tflops, gb_s / 10)}
        return result(axes={"n": n}, metrics={"tflops": tflops, "bandwidth_gb_s": gb_s, **shares}, x="n", **fields)

    page = render_html([make_run(tmp_path, [case(1, 1, 500), case(2, 80, 100), case(3, 99, 1, status="missed")])])
    assert "kernel: roofline, TFLOP/s" in chart_titles(page)
    assert "peaks of 1,000 GB/s and 100 TFLOP/s" in page and "Highest share of the roofline, 80%: n=2" in page
    assert "roofline" not in render_html([make_run(tmp_path, curves(1, metrics={"tflops": 1, "bandwidth_gb_s": 1}))])


@needs_chromium
@pytest.mark.slow
def test_the_answer_is_on_the_first_screen_and_nothing_is_wider_than_it(tmp_path):
    with open_page() as page:
        for count in (3, 40):
            results = [*curves(count, warnings=["the clock fell"]), failure()]
            write_report(folder := make_run(tmp_path, results, suspects=SUSPECTS).path)
            for width in (1280, 390):
                page.set_viewport_size({"width": width, "height": 800})
                page.goto((folder / "report.html").as_uri())
                assert page.evaluate("document.documentElement.scrollWidth") == width
                assert page.get_by_text("is fastest in 3 of 3").bounding_box()["y"] < 750
                assert page.locator("svg").first.bounding_box()["width"] > 340
                assert not page.get_by_text("the clock fell").is_visible()
                page.locator(".warnings summary").click()
                assert page.get_by_text("the clock fell").is_visible()


@pytest.mark.parametrize("variants", ["a", "ab"])
def test_several_heat_maps_say_that_each_has_its_own_scale(tmp_path, variants):
    results = [
        result(axes={"p": p, "q": q, "variant": name}, checked=True) for name in variants for p in "xy" for q in "xy"
    ]
    page = render_html([make_run(tmp_path, results, config=TUNED)])
    assert page.count("within this map only") == (2 if variants == "ab" else 0)
