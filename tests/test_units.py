import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.errors import BadValue
from runner.units import (
    format_size,
    format_time,
    outline_range,
    parse_duration,
    parse_fraction,
    parse_number,
    parse_range,
    parse_value,
)

PIECES = [*"0123456789.*+-_^, :x%eE", "..", "**", "KiB", "m", "B", "µs", "1e999", "999999", "٣", "²", "nan", "inf"]
NUMBER_LIKE = st.one_of(st.text(max_size=12), st.lists(st.sampled_from(PIECES), max_size=9).map("".join))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("1KiB", 1024), ("1kb", 1024), ("1 K", 1024), ("16m", 16 * 2**20), ("1.5G", 3 * 2**29), ("2TiB", 2**41),
        ("8B", 8), ("1e6", 10**6), ("1_000", 1000), ("2**20", 2**20), ("3 * 2**10", 3072), ("010", 10), ("0.25", 0.25),
    ],
)  # fmt: skip
def test_numbers_and_sizes(text, number):
    assert parse_number(text) == number
    assert type(parse_number(text)) is type(number)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("200us", 2e-4),
        ("200µs", 2e-4),
        ("200μs", 2e-4),
        ("5 MS", 0.005),
        ("2", 2),
        ("5m", 300),
        ("1min", 60),
        ("1h", 3600),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("1KiB..1MiB:x4", ["1KiB", "4KiB", "16KiB", "64KiB", "256KiB", "1MiB"]),
        ("1..10", ["1", "2", "4", "8"]),
        ("0..128:+64", ["0", "64", "128"]),
        ("2**2..2**4", ["4", "8", "16"]),
        ("0.1..0.3:+0.1", ["0.1", "0.2", "0.3"]),
    ],
)
def test_ranges(text, labels):
    assert [value.label for value in parse_range(text)] == labels


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_range, "4..2", "empty"),
        (parse_range, "0..8", "never grows"),
        (parse_range, "1..8:4", "step"),
        (parse_range, "1..1e12:+1", "limit"),
        (parse_value, "2^20", r"2\*\*20"),
        (parse_value, "1,024", "one number or a list"),
        (parse_value, "128, 256", "brackets"),
        (parse_number, "9**999999999", "out of range"),
        (parse_duration, "-1s", "negative"),
        (parse_fraction, "3", "3%"),
    ],
)
def test_refusals_name_the_cause(parse, text, cause):
    with pytest.raises(BadValue, match=cause):
        parse(text)


def test_a_value_is_labelled_as_written():
    assert [parse_value(text).label for text in ("70B", "1kib", "1e6", "llama")] == ["70B", "1KiB", "1e6", "llama"]


def test_times_take_a_sensible_unit():
    assert [format_time(time) for time in (0.031, 12.34, 999.9, 2.5e6)] == ["31.0 ns", "12.3 µs", "1.00 ms", "2.50 s"]


@given(st.integers(0, 2**60))
def test_a_size_reads_back(size):
    assert parse_number(format_size(size)) == size


@pytest.mark.parametrize("parse", [parse_number, parse_duration, parse_fraction, parse_value, parse_range])
@given(text=NUMBER_LIKE)
def test_any_text_gives_a_value_or_our_error(parse, text):
    with contextlib.suppress(BadValue):
        assert parse(text) is not None


@given(st.integers(1, 10**6), st.integers(0, 10**9), st.integers(2, 9))
def test_a_range_stays_within_its_ends(first, span, factor):
    values = [value.value for value in parse_range(f"{first}..{first + span}:x{factor}")]
    assert values[0] == first
    assert outline_range(f"{first}..{first + span}:x{factor}") == (len(values), values[:2])
    assert values[-1] <= first + span < values[-1] * factor
