"""What the page of `history` says of a line now, and that it has every run."""

import random
import re

import pytest

from runner import api
from runner.report import history
from runner.report.history_state import Category, state_of
from tests.folders import make_run, result
from tests.report.pages import text_of, trend_of


@pytest.mark.parametrize(
    ("times", "dirty", "words", "since"),
    [
        ([10] * 6 + [20] * 6, (), "Still 2 times slower", 6),
        ([10] * 6 + [781] * 6, (), "Still 78 times slower", 6),
        ([10] * 6 + [20] * 6 + [10] * 6, (), "No longer slower. It got 2 times slower", 6),
        ([10] * 6 + [40] * 6 + [15] * 6, (), "Still 1.5 times slower", 6),
        ([10] * 6 + [20] * 6 + [10] * 6 + [30] * 6, (), "Still 3 times slower", 18),
        (
            [10] * 6 + [11] * 6 + [33] * 6,
            (),
            "Still 3.3 times slower, after 2 slowdowns. The largest was 3 times slower",
            12,
        ),
        ([10] * 6 + [20] * 6 + [10], (), "Got 2 times slower, and may be back", 6),
        (
            [10] * 6 + [20] * 6 + [10] * 6,
            range(12, 18),
            "Got 2 times slower, and may be back, as last measured with uncommitted edits",
            6,
        ),
        ([10] * 6 + [20] * 6 + [10] * 6 + [20] * 6, range(12, 18), "Still 2 times slower", 6),
        ([10] * 6 + [20] * 6, range(6, 12), "Still 2 times slower, as last measured with uncommitted edits", 6),
        ([20] * 6 + [10] * 6 + [20] * 6, range(6, 12), "Steady, but for uncommitted edits", None),
        ([10] * 7 + [25], (), "May have got 2.5 times slower", 7),
        ([20] * 6 + [10] * 6, (), "Got 2 times faster", 6),
        ([10] * 6 + [None] + [10] * 3 + [None] * 2, (), "Fails", 10),
        ([None], (), "Fails", 0),
        ([10, 10], (), "Cannot tell whether the time changed", None),
        ([10] * 8, (), "Steady", None),
    ],
)
def test_a_line_says_how_it_stands_now(times, dirty, words, since):
    trend = trend_of(times, dirty=dirty)
    state = state_of(trend)
    assert (state.words, state.since and state.since.run) == (words, None if since is None else f"run-{since}")
    assert f"{words}." in text_of(history.render_page([trend]))


def test_a_branch_is_slower_than_its_ancestors_and_is_named_by_its_tip():
    text = text_of(history.render_page([trend_of([20] * 4, ancestors=[10] * 8)]))
    assert 'on the branch to 0000011fffff "Change number 11" Still 2 times slower.' in text


def test_a_time_without_credit_ends_no_slowdown_and_its_warning_is_in_words():
    warned = {"warnings": ("returns_view",), "warning_texts": (("returns_view", "it is a view"),), "has_credit": False}
    trend = trend_of([10] * 6 + [20] * 6 + [10] * 6, **warned)
    page = history.render_page([trend])
    assert state_of(trend).category is Category.MAY_BE_SLOWER and "it is a view" in page and "returns_view" not in page


@pytest.mark.parametrize("seed", range(30))
def test_a_line_is_still_slower_exactly_if_it_ends_above_an_earlier_level(seed):
    generator = random.Random(seed)
    levels = generator.choices([10, 15, 30, 100], k=generator.randint(1, 5))
    times = [level * generator.gauss(1, 0.005) for level in levels for _ in range(generator.randint(8, 15))]
    state = state_of(trend_of(times))
    assert (state.category is Category.SLOWER) == (levels[-1] > min(levels))
    assert (state.category in (Category.SLOWER, Category.RECOVERED)) == (levels != sorted(levels, reverse=True))
    if state.category is Category.SLOWER:
        assert state.ratio == pytest.approx(levels[-1] / min(levels), rel=0.02)


def test_each_of_a_thousand_runs_has_a_row_also_one_that_failed_long_ago():
    times = [None if number == 300 else 100 + 100 * (number >= 600) for number in range(1000)]
    trend = trend_of(times)
    rows = [text_of(row) for row in re.findall(r"<tr.*?</tr>", history.render_page([trend])) if "<td" in row]
    assert len(rows) == 1000
    for row, run, time in zip(reversed(rows), trend.runs, times, strict=True):
        started = run.started[:19].replace("T", " ")
        assert row.startswith(f"{f'{time} µs' if time else 'failed'} {started} UTC {run.commit[:12]} {run.subject}")


def test_a_run_on_two_hosts_has_two_dots(tmp_path):
    for time_us in [10] * 4 + [20] * 4:
        make_run(tmp_path, [result(time_us=time_us, host=host) for host in "ab"])
    page = history.render_page(api.history(output_dir=tmp_path))
    assert "Still 2 times slower" in page and len(set(re.findall(r'd="M([\d.]+) [^>]*><title>', page))) == 16


@pytest.mark.parametrize("seed", range(30))
def test_any_line_has_a_page_with_a_row_for_each_run(seed):
    generator = random.Random(seed)
    times = [time for _ in range(5) for time in [generator.choice([None, 1, 10, 11, 500])] * generator.randint(1, 6)]
    ancestors = [10] * generator.choice([0, 1, 8])
    dirty = generator.sample(range(30), generator.choice([0, 3, 25]))
    page = history.render_page([trend_of(times, dirty=dirty, ancestors=ancestors)])
    assert len(re.findall(r">run-\d+<", page)) == len(ancestors) + len(times)
    assert not re.search(r"Still [^<]*?(faster|as fast)", page)


def test_the_worst_lines_come_first_and_those_without_room_say_so(monkeypatch):
    monkeypatch.setattr(history, "_MAX_DRAWN_RUNS", 20)
    ends = {
        "recovered": [90] * 6 + [10] * 6,
        "steady": [10] * 6,
        "little": [12] * 6,
        "much": [30] * 6,
        "broken": [None],
    }
    page = history.render_page([trend_of([10] * 6 + end, name) for name, end in ends.items()])
    assert re.findall(r"<h2>(\w+)", page) == ["broken", "much", "little", "recovered", "steady"]
    assert "1 failing, 2 still slower, 1 no longer slower, 1 steady" in page
    assert (page.count("<svg"), page.count("no room for these runs")) == (3, 2)
