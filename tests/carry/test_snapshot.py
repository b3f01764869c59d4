"""Whatever is done to a module after its import, the changes make a fresh import the same."""

import copy
import importlib
import sys
import types

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner.carry.snapshot import Difference, take_snapshot

SOURCE = """
import collections, ctypes, dataclasses, enum, functools, logging, re, threading, types
from os import environ
from sys import path
import numpy as np, torch

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass(slots=True)
class Tile:
    rows: int = 4

class Config:
    depth = 2
    def __init__(self):
        self.sizes, self.tile = [1, [2]], Tile()

def scaled(by):
    def first(x, offset=0): return by * x + offset
    return first, lambda: by

BLOCK, MISSING, LOCK, LOG, LIBC = 16, object(), threading.Lock(), logging.getLogger("x"), ctypes.CDLL("libm.so.6")
A, B = Config(), Config()
SAME, PAIR, TABLE, BY_NUMBER = A, (1, {"k": [0]}), {"a": 1, "b": {"c": 2}}, {1: [1], 2: [2]}
OPTIONS, KINDS, WORD = types.SimpleNamespace(on=True), {int, "x"}, re.compile("a")
twice, factor = scaled(2)
NET, ARRAY, cached = torch.nn.ReLU(), np.arange(3), functools.cache(scaled)
WEIGHTS, OP, ACT = torch.ones(2), torch.ops.aten.relu, functools.partial(torch.clamp, min=0)
"""
PLACES = (
    "BLOCK A.sizes A.sizes[0] B.sizes[1] A.tile.rows B.extra SAME A B Config.depth PAIR[1]['k'] PAIR TABLE['a'] "
    "TABLE['b']['c'] TABLE['new'] BY_NUMBER[2] BY_NUMBER[3] OPTIONS.on twice.__closure__[0].cell_contents NEW"
)
VALUES = ["1", "1.0", "True", "[1, [2]]", "Config()", "A", "B.sizes", "TABLE", "(1, {'k': [5]})", "{'b': 1, 'a': 1}"]
OTHERS = [
    "del TABLE['a']",
    "del BLOCK",
    "TABLE['a'] = TABLE.pop('a')",
    "A, B = B, A",
    "twice = scaled(3)[0]",
    "twice.__defaults__ = (1,)",
    "KINDS.add(3)",
    "NET.eval()",
    "ARRAY[1] = 7",
    "WEIGHTS.mul_(2)",
    "ACT.keywords['min'] = 1",
    "A.sizes.append(3)",
]
STATEMENTS = st.builds("{} = {}".format, st.sampled_from(PLACES.split()), st.sampled_from(VALUES)) | st.sampled_from(
    OTHERS
)


@pytest.fixture
def fresh_import(tmp_path, monkeypatch):
    (tmp_path / "carried.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    def load():
        sys.modules.pop("carried", None)
        return importlib.import_module("carried")

    yield load
    del sys.modules["carried"]


def shown(value, seen):
    """A value as nested lists, in which an object that is met again is its number."""
    if isinstance(value, tuple):
        return [shown(item, seen) for item in value]
    if not isinstance(value, list | dict | types.SimpleNamespace) and type(value).__name__ != "Config":
        return repr(value) if type(value).__name__ != "Tile" else shown(value.rows, seen)
    if id(value) in seen:
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value
    items = enumerate(value) if isinstance(value, list) else getattr(value, "__dict__", value).items()
    return [(key, shown(item, seen)) for key, item in (sorted(items) if hasattr(value, "__dict__") else items)]


def observed(m):
    names = "BLOCK NEW A B SAME PAIR TABLE BY_NUMBER OPTIONS ARRAY WEIGHTS ACT"
    more = m.Config.depth, m.twice.__closure__[0].cell_contents, m.twice.__defaults__, m.factor(), m.NET.training
    return shown((*(getattr(m, name, "absent") for name in names.split()), *more, len(m.KINDS)), {})


def test_a_module_that_nobody_has_touched_has_no_changes(fresh_import):
    fresh_import()
    snapshot, _ = take_snapshot(["carried"])
    callers = fresh_import()
    callers.cached(1)
    vars(callers)["__compiled_fn_1"] = print  # as torch.compile leaves it
    assert Difference(snapshot).changes == {}


@settings(max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(STATEMENTS, min_size=1, max_size=6))
def test_the_changes_make_a_fresh_import_like_the_callers(fresh_import, statements):
    workers = fresh_import()
    snapshot, _ = take_snapshot(["carried"])
    callers = fresh_import()
    for statement in statements:
        try:
            exec(statement, vars(callers))
        except (AttributeError, LookupError, NameError, TypeError):
            continue
    difference = Difference(snapshot)
    sys.modules["carried"] = workers
    partners = {number: place.get() for number, place in difference.places.items()}
    for place, value in copy.deepcopy(list(difference.changes.items()), partners):
        place.set(value)
    assert observed(workers) == observed(callers)
