"""The walk through all that a value can reach."""

import dataclasses
import functools
import logging
from collections import UserDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.worker import state
from runner.worker.state import TooLarge, walk

TABLE = torch.zeros(1)
UNNAMED = torch.zeros(2)


@dataclasses.dataclass
class Fields:
    held: object


class Slots:
    __slots__ = ("held", "unset")

    def __init__(self, held):
        self.held = held


class Reader:
    def __call__(self):
        return TABLE


def closure(held):
    return lambda: held


DATA = [
    lambda held: [1, held],
    lambda held: (held,),
    lambda held: {"key": held},
    lambda held: deque([held]),
    lambda held: UserDict(key=held),
    lambda held: SimpleNamespace(held=held),
    Fields,
    Slots,
]
CALLABLES = [
    closure,
    lambda held: lambda given=held: given,
    lambda held: lambda *, given=held: given,
    lambda held: functools.partial(print, held),
    lambda held: functools.partial(print, end=held),
    lambda held: Fields(held).__repr__,
    lambda held: [held].append,
    lambda held: functools.cache(closure(held)),
    lambda held: torch.no_grad()(closure(held)),
]


def wrapped(wrappers, leaf):
    return functools.reduce(lambda held, wrap: wrap(held), wrappers, leaf)


def paths_to(leaf, value, **options):
    return [path for path, item in walk(value, "value", **options) if item is leaf]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(DATA), max_size=12))
def test_the_path_of_a_leaf_is_the_expression_that_gives_it(wrappers):
    leaf = np.zeros(1)
    value = wrapped(wrappers, leaf)
    (path,) = paths_to(leaf, value)
    assert eval(path, {"value": value}) is leaf


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(DATA + CALLABLES), max_size=8))
def test_callables_are_entered_only_when_asked(wrappers):
    leaf = torch.zeros(1)
    value = wrapped(wrappers, leaf)
    assert paths_to(leaf, value, callables=True)
    assert bool(paths_to(leaf, value)) == all(wrap in DATA for wrap in wrappers)


def test_only_the_globals_that_the_code_names_are_reached():
    assert paths_to(TABLE, Reader(), callables=True) == ["value.__call__.TABLE"]
    assert not paths_to(UNNAMED, Reader(), callables=True)


def test_shared_data_is_walked_in_each_place_and_a_cycle_once():
    shared = [TABLE]
    assert paths_to(TABLE, (shared, shared)) == ["value[0][0]", "value[1][0]"]
    clique = [[TABLE] for _ in range(30)]
    for item in clique:
        item += clique
    assert len(paths_to(TABLE, clique)) == 30


def test_weights_and_optimizer_state_have_readable_paths():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert paths_to(model[0].bias, model) == ["value.0.bias"]
    assert paths_to(optimizer.state[model[0].bias]["exp_avg"], optimizer) == ["value.state[#1]['exp_avg']"]


def test_a_logger_is_a_leaf():
    logger = logging.getLogger("walked")
    assert list(walk([logger], callables=True)) == [("[0]", logger)]


def test_depth_has_no_limit_and_size_is_refused(monkeypatch):
    deep = wrapped([lambda held: [held]] * 2000, TABLE)
    assert len(paths_to(TABLE, deep)) == 1
    monkeypatch.setattr(state, "MAX_VALUES", 100)
    with pytest.raises(TooLarge, match="value holds more than 100 values"):
        paths_to(TABLE, deep)
