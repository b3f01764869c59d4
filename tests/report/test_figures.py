"""The rules of a page's tables, charts and maps, on generated figures."""

import re
from html import unescape

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner.report.formats import render
from runner.report.svg import WIDTH, Canvas, width_of
from runner.report.tables import describe_change
from runner.warning_codes import WARNINGS, Consequence, consequence_of
from tests.folders import make_run, result
from tests.report.pages import SHORT_NAMES, TUNED, page_of, pages, text_of

quick = settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def magnitudes(low, high):
    return st.floats(low, high).map(lambda power: 10**power)


def folds_of(page):
    return re.findall(r'<details class="values">.*?</details>', page, re.S)


@quick
@given(st.lists(st.tuples(magnitudes(-4, 3), magnitudes(0, 13)), min_size=1, max_size=3))
def test_a_page_has_one_unit_for_each_rate_and_its_figures_are_in_it(tmp_path, rates):
    shares = {"bandwidth_gb_s": 10, "bandwidth_pct": 1, "flops_pct": 1, "roofline_pct": 1}
    results = [
        result(f"b{number}", {"n": n, "m": m}, 10, {"tflops": tflops, "items_per_s": items, **shares}, x="n")
        for number, (tflops, items) in enumerate(rates)
        for n in (1, 2)
        for m in (1, 2)
    ]
    config = {"bench": {one.bench: {"tensors": {"x": {"shape": ["n", "m"]}}} for one in results}}
    page = page_of(tmp_path, results, config=config)
    sections = page.split("<section")[1:]
    prefixes = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
    for place, (unit, base) in enumerate((("FLOP/s", 1e12), (" ?items/s", 1))):
        (prefix,) = set(
            re.findall(rf"\b([kMGT]?){unit}", page.replace("of peak FLOP/s", "").replace(" items", "items"))
        )
        for section, values in zip(sections, rates, strict=True):
            cell = re.search(rf'data-heading="{prefix}{unit}">(.*?)<', section)[1]
            assert float(cell) * prefixes[prefix] == pytest.approx(values[place] * base, rel=0.006)


def test_a_warning_that_names_the_peak_sets_the_unit(tmp_path):
    text = WARNINGS["above_peak_flops"].format(peak=0.1)
    warned = result(metrics={"tflops": 0.5}, warnings=[text], warning_codes=["above_peak_flops"])
    assert set(re.findall(r"\wFLOP/s", page_of(tmp_path, [warned]))) == {"TFLOP/s"}


@given(magnitudes(-6, 6))
@settings(derandomize=True)
def test_a_change_in_words_has_its_size_and_direction(ratio):
    if describe_change(ratio) == "about as fast":
        assert ratio == pytest.approx(1, abs=0.006)
    else:
        figure, direction = re.fullmatch(r"([\d,.]+) times (slower|faster)", describe_change(ratio)).groups()
        factor = float(figure.replace(",", ""))
        assert factor > 1 and (factor if direction == "slower" else 1 / factor) == pytest.approx(ratio, rel=0.05)


def test_a_slowdown_is_in_words_on_a_page_and_a_ratio_in_the_terminal(tmp_path):
    results = [result(axes={"variant": name}, time_us=time, baseline="a") for name, time in (("a", 1), ("b", 78.125))]
    run = make_run(tmp_path, results)
    assert ">78 times slower<" in render([run], "html")
    assert "0.0128x" in render([run], "table") and "0.0128x" not in render([run], "md")


def test_no_chart_and_no_table_of_a_benchmark_has_a_ratio_below_one(tmp_path):
    for name, page in pages(tmp_path, SHORT_NAMES).items():
        cells = " ".join(re.findall(r"<(?:td|text)\b[^>]*>([^<]*)", page.split("</header>")[-1]))
        assert not re.findall(r"\b0\.\d+[x×]", cells), name


@quick
@given(st.lists(st.lists(st.none() | magnitudes(-2, 7), min_size=3, max_size=3), min_size=1, max_size=10))
def test_each_marker_of_a_chart_is_in_its_values(tmp_path, curves):
    results = [
        result(axes={"device_kind": f"v{number}", "n": n}, time_us=time, x="n", status="ok" if time else "error")
        for number, times in enumerate(curves)
        for n, time in enumerate(times, 1)
    ]
    charts = re.findall(r"<svg.*?</details>", page_of(tmp_path, results), re.S)
    markers = 0
    for chart in charts:
        tables = dict(re.findall(r"<p><b>(.*?)</b></p>(.*?)</table>", chart, re.S)) or {"": chart.split("</svg>")[1]}
        for name, n, value in re.findall(r"<title>(.*?) ?n=(\d): (.*?)</title>", chart):
            assert f" {n} {value} " in text_of(tables[name]) + " "
            markers += 1
    assert markers == sum(time is not None for times in curves for time in times)


@pytest.mark.parametrize("columns", [2, 20])
def test_a_map_gives_each_cell_and_its_warnings_in_words(tmp_path, columns):
    codes = [code for code in WARNINGS if consequence_of(code) is Consequence.CAVEAT]
    results = [
        result(axes={"p": p, "q": q}, time_us=100 + columns * p + q, checked=True, **warned)
        for p in range(20)
        for q in range(columns)
        for warned in [{"warnings": [f"words number {p}. Some advice"], "warning_codes": [codes[p]]}]
    ]
    figure = re.search(r"<figure>.*?</figure>", page_of(tmp_path, results, config=TUNED), re.S)[0]
    values = text_of(folds_of(figure)[0])
    assert all(
        f"{one.metrics['time_us']} µs" in values and f"words number {one.axes['p']} " in f"{values} " for one in results
    )
    assert "times slower than ★" in values and not any(code in figure for code in codes)


def test_of_equal_times_the_star_and_the_winners_name_the_same(tmp_path):
    results = [result(axes={"p": p, "q": q}, checked=True) for p in "abc" for q in "xy"]
    page = page_of(tmp_path, results, config=TUNED)
    assert f"""data-heading="fastest">{re.search('class="best" title="(.*?):', page)[1]}<""" in page


@given(st.text(st.sampled_from("aWm_,/<> 漢é"), min_size=100, max_size=300))
@settings(derandomize=True)
def test_a_wrapped_name_is_whole_and_fits(name):
    lines = [unescape(line) for line in re.findall(r">([^<]*)</text>", Canvas("", name).finish().svg)]
    assert "".join(lines).replace(" ", "") == name.replace(" ", "")
    assert all(8 + width_of(line) <= WIDTH for line in lines)
