import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.errors import BadValue
from runner.units import fit_ranks, format_ranks, parse_ranks

groups = st.sets(st.integers(0, 40), min_size=1) | st.builds(range, st.integers(0, 9), st.just(99), st.integers(1, 16))


@given(groups)
def test_what_is_written_is_read(ranks):
    assert parse_ranks(format_ranks(ranks)) == sorted(ranks)


@given(groups, st.integers(1, 120))
def test_a_group_fits_any_world_and_changes_only_if_it_must(ranks, world_size):
    fitted = fit_ranks(format_ranks(ranks), world_size) or list(range(world_size))
    assert len(set(fitted)) == min(len(ranks), world_size) and max(fitted) < world_size
    assert fitted == sorted(ranks) or max(ranks) >= world_size
    assert fit_ranks(sorted(ranks), world_size) == fit_ranks(format_ranks(ranks), world_size)


@pytest.mark.parametrize("text", ["", "3-1", "0-8:0", "a", "1++2", "-1", "0-99999999"])
def test_what_is_no_list_is_refused(text):
    with pytest.raises(BadValue, match="no list of ranks"):
        parse_ranks(text)
