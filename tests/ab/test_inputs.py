"""The guard on inputs in `ab` and `compare`, on real processes."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from runner.ab.inputs import Expected, allow_for_inputs
from runner.results.verdicts import Verdict
from runner.worker.description import Call, Describer
from tests.conftest import QUICK, Kernrig
from tests.folders import result
from tests.support.repositories import git

HEAD = "import io, itertools, os, tempfile, numpy as np, torch, xml.etree.ElementTree as xml\n"
HEAD += "from torch import nn\ndef f(*args, **kwargs): pass\n"
NET = "class make(nn.Module):\n def __init__(s): super().__init__(); {}\n def forward(s): pass"
SORTS = "def f(x): x.sort()\ndef make(): return ({},)"
CHUNKS = "class C:\n def __len__(s): return sum(map(len, s._parts))\n"
CHUNKS += "def make(): c = C(); c._parts = [[0] * 100 for _ in range({})]; return (c,)"


def gives(old, new, text="def make(): return {}"):
    return "inputs", text.format(old), text.format(new)


def holds(old, new, body="f(x)"):
    return "setup", *(f"def make():\n {made}\n return lambda: {body}" for made in (old, new))


def sets_up(old, new):
    return "setup", f"def make():\n {old}", f"def make():\n {new}"


# The key that names `make`, its two versions, and what the verdict must name.
DIFFERENT = {
    "rows": (*gives("(torch.randn(10, 8),)", "(torch.randn(5, 8),)"), "float32[10, 8] in A and float32[5, 8] in B"),
    "dtype": (*gives("(np.ones(4),)", "(np.ones(4, 'f4'),)"), "float64[4] in A"),
    "values": (*gives("(torch.randn(9),)", "(torch.randn(9).relu(),)"), "arg0 (float32[9]) has other values"),
    "layout": (*gives("(torch.ones(4, 4).T,)", "(torch.ones(4, 4),)"), "with strides [1, 4] in A"),
    "number": (*gives("(1000,)", "(500,)"), "arg0 (int)"),
    "text": (*gives("('ab' * 50,)", "('ab' * 40,)"), "str of 100 in A"),
    "nested": (*gives("([{'n': [1, 2]}],)", "([{'n': [1, 3]}],)"), "[1] (int)"),
    "table": (*gives("(list(range(999)),)", "(list(range(999))[::-1],)"), "sequence of 999"),
    "added": (*gives("(torch.ones(9),)", "(torch.ones(9), 4)"), "only B gets arg1"),
    "sparse": (*gives("(torch.eye(4).to_sparse(),)", "(torch.ones(4, 4).to_sparse(),)"), "other values"),
    "sorted": (*gives("np.random.rand(99)", "np.arange(99.0)", SORTS), "other values"),
    "file": (*gives(*2 * ["(os.path.join(os.path.dirname(__file__), 'data.txt'),)"]), "file of 3 bytes in A"),
    "open_file": (
        *gives(*2 * ["(open(os.path.join(os.path.dirname(__file__), 'data.txt')),)"]),
        "file of 3 bytes in A",
    ),
    "folder": (*gives(*2 * ["(os.path.join(os.path.dirname(__file__), 'data'),)"]), "(folder) has other values"),
    "stream": (*gives("(io.StringIO('a' * 999),)", "(io.StringIO('a' * 99),)"), "(StringIO) has other values"),
    "element": (*gives(*(f"(xml.XML('<a><b>' + '<c/>' * {n} + '</b></a>'),)" for n in (5000, 4000))), "other values"),
    "held_stream": (*holds("x = io.BytesIO(bytes(99))", "x = io.BytesIO(bytes(9))"), "x (BytesIO)"),
    "chunks": (*gives(10, 5, CHUNKS), "arg0 is collection of 1000 in A and collection of 500 in B"),
    "closure": (*holds("x = torch.randn(10)", "x = torch.randn(5)"), "x is float32[10] in A"),
    "closure_number": (*holds("x = 10", "x = 5"), "x (int)"),
    "closure_values": (*holds("x = np.ones(9)", "x = np.zeros(9)"), "x (float64[9])"),
    "renamed": (*sets_up("x = np.ones(10); return lambda: x", "y = np.ones(5); return lambda: y"), "A holds x of 80"),
    "global": ("call", *(f"X = np.ones({n})\ndef make(): f(X)" for n in (10, 5)), "X is float64[10]"),
    "width": ("module", *(NET.format(f"s.a = nn.Linear(4, {n})") for n in (8, 4)), "a.weight is float32[8, 4]"),
    "depth": ("module", *(NET.format(f"s.a = nn.ModuleList([nn.ReLU()] * {n})") for n in (4, 2)), "sequence of 4"),
}
ALIKE = {
    "unchanged": gives(*2 * ["(torch.randn(9), 3, 'a', {'p', 'q', 'r'}, object(), {'k': None})"]),
    "parameter": ("inputs", *(f"def f({name}): pass\ndef make(): return (torch.randn(3),)" for name in "xy")),
    "unseeded": gives(*2 * ["(np.random.default_rng().random(9), os.getpid(), id(f), os.urandom(8))"]),
    "paths": gives(*2 * ["(tempfile.mktemp(), __file__, os.path.dirname(__file__))"]),
    "empty": gives(*(f"(np.full(999, {n}).size, np.empty(999), torch.empty(99))" for n in (1.0, 2.0))),
    "cycle": holds(*(f"torch.empty({n}); x = itertools.cycle([torch.ones(3), {{'p', 'q', 'r'}}])" for n in (1, 99))),
    "generator": gives(*2 * ["((n for n in range(9)),)"]),
    "scratch_argument": gives(
        "(torch.ones(4),)",
        "(torch.zeros(9), torch.ones(4))",
        "def f(*a):\n if a[1:]: a[0].add_(1)\ndef make(): return {}",
    ),
    "scratch": sets_up("x = np.ones(9); return lambda: x", "x, s = np.ones(9), np.empty(99); return lambda: (x, s)"),
    "leftovers": holds("x = torch.full([99], 1.0)", "x = torch.full([99], 2.0)", "x.fill_(3)"),
    "trained": (
        "setup",
        *(
            f"def make():\n net = nn.ModuleDict(dict({layers}))\n sgd = torch.optim.SGD(net.parameters())\n"
            " return lambda: (net, sgd)"
            for layers in ("q=nn.Linear(4, 4), k=nn.Linear(4, 4)", "qk=nn.Linear(4, 8)")
        ),
    ),
    "constant": ("call", *(f"BLOCK = {n}\ndef make(unroll={n}): f(BLOCK)" for n in (64, 128))),
    "fused": (
        "module",
        *(
            NET.format(f"{made}; s.out = nn.Linear(4, 4)")
            for made in ("s.q, s.k = nn.Linear(4, 4), nn.Linear(4, 4)", "torch.rand(1); s.qk = nn.Linear(4, 8)")
        ),
    ),
}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    kernrig, runs = Kernrig(tmp_path_factory.mktemp("inputs")), []
    for side, folder in enumerate(("old", "new")):
        benchmarks = {}
        for name, (key, *sources) in (DIFFERENT | ALIKE).items():
            kernrig.write(f"{folder}/m_{name}.py", HEAD + sources[side])
            callee = {"call": f"m_{name}.py:f"} if key == "inputs" else {}
            benchmarks[name] = {"kind": "python", key: f"m_{name}.py:make", **callee}
        for name in ("data.txt", "data/rows.txt"):
            kernrig.write(f"{folder}/{name}", "abc"[side:])
        kernrig.quick(kernrig.write(f"{folder}/b.yaml", json.dumps({"bench": benchmarks})), "rounds=2", "threads=1")
        runs.append(kernrig.latest)
    return {case["case"]: case for case in json.loads(kernrig("compare", *runs, "--json", code=1).stdout)["cases"]}


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_difference_is_named_and_never_passes(verdicts, name):
    assert verdicts[name]["verdict"] in ("failed", "slower")
    assert DIFFERENT[name][-1] in verdicts[name]["reason"]


@pytest.mark.parametrize("name", ALIKE)
def test_a_change_of_the_code_or_of_chance_is_no_difference(verdicts, name):
    assert verdicts[name]["ratio"] and "different inputs" not in (verdicts[name]["reason"] or "")


def test_an_argument_that_cannot_be_read_is_named(verdicts):
    assert "cannot be read: arg0 (generator)" in verdicts["generator"]["reason"]


@pytest.mark.parametrize(
    ("names", "word"),
    [(["a._b[0]", "a._b[1].c"], "inputs.a._b"), (["a.bc", "a.bd"], "inputs.a"), (["a", "ab"], "inputs")],
)
def test_the_cure_ignores_no_more_than_it_must(names, word):
    old, new = ([result(time_us=1, inputs={"values": {key: {"form": form} for key in names}})] for form in "xy")
    assert f"--ignore {word} if" in allow_for_inputs(Verdict("b", "cpu", "same"), old, new, Expected()).reason


def test_ab_fails_what_nobody_asked_for(kernrig):
    source = HEAD + "def make(n): return (torch.randn(n * {}),)"
    kernrig.write("m.py", source.format(2))
    kernrig.write("b.yaml", "kind: python\ncall: m.py:f\ninputs: m.py:make\naxes: {n: 4}\nthreads: 1")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "base"]):
        git(kernrig.folder, *words)
    kernrig.write("m.py", source.format(1))

    def ab(*words, code=0):
        done = kernrig("ab", *words[:2], "b.yaml", *words[2:], *QUICK, "--max-rounds=2", "--json", code=code)
        return json.loads(done.stdout)["cases"][0]["reason"] or ""

    assert "--ignore inputs.arg0" in ab("git:HEAD", ".", code=1)
    assert "ignored: arg0 is float32[8] in A" in ab("git:HEAD", ".", "--ignore", "inputs.arg0")
    assert "as the sides ask" in ab("n=1", "n=2")
    assert "inputs" not in ab("seed=1", "seed=2")


def described(*args, rounds=2, **kwargs):
    return [result(inputs=Describer(Call(None, args, kwargs), None).finish([])) for _ in range(rounds)]


def judged(old, new, verdict="same", **expected):
    return allow_for_inputs(Verdict("c", "cpu", verdict, ratio=1.0), old, new, Expected(**expected))


def test_what_cannot_be_known_is_said():
    assert judged(described(1), described(2), "slower").verdict == "slower"
    assert judged(described(1, rounds=1), described(2, rounds=1), "faster").verdict == "inconclusive"
    assert judged(described(1), described(2), values="the sides differ in seed").verdict == "same"
    assert judged(described([1]), described([1, 1]), values="the sides differ in seed").verdict == "failed"
    old = judged([result()], described(1))
    assert (old.verdict, old.reason) == ("same", "the inputs were not compared, as side A has no record of them")


def test_no_value_is_stored():
    (stored,) = described(
        "hunter2", {"ann@example.org": 31337, "ann": "bob"}, np.array(["carol"]), api_key="x", rounds=1
    )
    text = stored.inputs.model_dump_json()
    assert [word for word in ("hunter2", "ann", "31337", "bob", "carol") if word in text] == []
    assert stored.inputs.values["api_key"].digest is None


def test_a_long_chain_is_described_in_part():
    chain = None
    for number in range(100_000):
        chain = SimpleNamespace(number=number, rest=chain)
    assert "too many to compare" in judged(described(chain), described(chain)).reason


def nested(draw, changed, leaves, depth=3):
    """Make a random value. The leaf whose number is `changed` differs from what it would have been."""
    if depth and draw.random() < 0.7:
        items = [nested(draw, changed, leaves, depth - 1) for _ in range(draw.randint(1, 3))]
        return draw.choice([list, tuple, lambda items: dict(enumerate(items))])(items)
    number = draw.randint(1, 99) + (len(leaves) == changed)
    leaves.append(number)
    makers = [int, float, str, torch.ones, np.ones, lambda n: torch.full([3], n), lambda n: [n] * 99, lambda n: {n}]
    return draw.choice(makers)(number)


@pytest.mark.parametrize("seed", range(40))
def test_any_one_changed_leaf_is_seen(seed):
    leaves = []
    old = described(nested(random.Random(seed), None, leaves))
    assert judged(old, described(nested(random.Random(seed), None, []))) == Verdict("c", "cpu", "same", ratio=1.0)
    assert judged(old, described(nested(random.Random(seed), seed % len(leaves), []))).verdict == "failed"
