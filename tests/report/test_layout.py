"""Every kind of page in Chromium: nothing is out of view, and a keyboard or a finger reaches every value."""

import random
import string

import pytest

from runner.report.history import render_page
from tests.browser import needs_chromium, open_page
from tests.folders import result
from tests.report.pages import LONG_NAMES, SHORT_NAMES, TUNED, page_of, pages, trend_of

pytestmark = [needs_chromium, pytest.mark.slow]

OUT_OF_VIEW = """() => {
    document.querySelectorAll("details").forEach(fold => fold.open = true);
    const faults = document.documentElement.scrollWidth > innerWidth ? ["the page is too wide"] : [];
    for (const box of document.querySelectorAll(".scroll"))
        if (box.scrollWidth > box.clientWidth + 1) faults.push("scrolls: " + box.textContent.trim().slice(0, 80));
    for (const text of document.querySelectorAll("svg text")) {
        const own = text.getBoundingClientRect(), chart = text.ownerSVGElement.getBoundingClientRect();
        if (own.left < chart.left - 1 || own.right > chart.right + 1) faults.push("cut: " + text.textContent);
    }
    for (const cell of document.querySelectorAll("table:not(.heat) td")) {
        const range = document.createRange();
        range.selectNodeContents(cell);
        if (/^[\\d.]+( .?s|[x%])?$/.test(cell.textContent) && range.getClientRects().length > 1)
            faults.push("broken: " + cell.textContent);
    }
    return faults;
}"""


def faults_of(named_pages):
    faults = {}
    with open_page() as page:
        for name, html in named_pages.items():
            page.set_content(html)
            for width in (1280, 390):
                page.set_viewport_size({"width": width, "height": 800})
                if seen := page.evaluate(OUT_OF_VIEW):
                    faults[name, width] = seen[:3]
    return faults


@pytest.mark.parametrize("names", [SHORT_NAMES, LONG_NAMES], ids=["short", "long"])
def test_no_page_hides_a_figure_or_cuts_a_name(tmp_path, names):
    assert faults_of(pages(tmp_path, names)) == {}


def test_a_small_map_keeps_its_figures_on_a_phone_whatever_its_names(tmp_path):
    results = [result(axes={"p": p, "q": q}, checked=True) for p in LONG_NAMES for q in LONG_NAMES]
    with open_page(width=390) as page:
        page.set_content(page_of(tmp_path, results, config=TUNED))
        sizes = page.locator(".heat td").evaluate_all("cells => cells.map(cell => getComputedStyle(cell).fontSize)")
        assert sizes == ["12px"] * 9


def test_a_table_of_any_names_and_columns_stays_in_view(tmp_path):
    generator = random.Random(0)

    def name():
        letters = generator.choice([string.ascii_lowercase + "_", string.ascii_uppercase, "mw<>:,", "0123456789x"])
        return "".join(generator.choices(letters, k=generator.choice([3, 6, 9, 12, 15, 80])))

    def page():
        axes, metrics = ([f"a{name()}" for _ in range(generator.randint(1, 3))] for _ in range(2))
        figures = {metric: 10 ** generator.uniform(-4, 8) for metric in metrics}
        return page_of(tmp_path, [result(name(), {axis: name() for axis in axes}, 12.5, figures) for _ in range(3)])

    assert faults_of({number: page() for number in range(20)}) == {}


def test_the_keyboard_opens_the_values_of_a_chart(tmp_path):
    with open_page(width=390) as page:
        page.set_content(page_of(tmp_path, [result(axes={"n": n}, time_us=100 * n, x="n") for n in (1, 2, 4)]))
        band = page.get_by_text("360 µs to 500 µs")
        assert not band.is_visible()
        for _ in range(page.locator("nav a").count() + 1):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        assert band.is_visible()


def test_history_answers_on_the_first_screen_and_has_each_run(tmp_path):
    steady = [trend_of([10] * 8, f"steady{number}") for number in range(30)]
    with open_page(width=390, height=700) as page:
        page.set_content(render_page([*steady, trend_of([10] * 8 + [25] * 8)]))
        answer = page.locator(".states li")
        assert answer.inner_text().splitlines() == [
            "kernel on cpu",
            "Still 2.5 times slower. First seen in the run of 2026-03-03 08:00:00 UTC, "
            'at commit 0000008fffff "Change number 8".',
        ]
        assert answer.bounding_box()["y"] + answer.bounding_box()["height"] < 700
        page.locator("#line1 summary", has_text="Each run").click()
        row = page.locator("#line1 tbody tr", has_text="Change number 3").inner_text()
        assert all(part in row for part in ("10.0 µs", "2026-03-01 21:00:00 UTC", "0000003fffff", "run-3"))
