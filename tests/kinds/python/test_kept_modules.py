"""A module is built once for the cases that share its `init`, and each finds it as its constructor left it."""

import pytest

CODE = """
    import functools, os, threading, time, weakref
    import torch

    def note(*words):
        print(*words, os.getpid(), file=open(os.path.dirname(__file__) + "/notes", "a"))

    class Net(torch.nn.Module):
        def __init__(self, width, extra="none"):
            super().__init__()
            note("built")
            self.linear, self.norm = torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width)
            self.table, self.extra, self.size, self.log = torch.zeros(3), extra, None, []
            if extra == "thread":
                assert not any(thread.name == f"not {width}" for thread in threading.enumerate())
                threading.Thread(target=time.sleep, args=[600], daemon=True, name=f"not {5 - width}").start()
            if extra == "iterator":
                self.hidden = iter(range(10**9))
            if extra == "cache":
                self.hidden = functools.lru_cache(int)

        def forward(self, x):
            if self.extra == "state":
                if self.size is None:
                    weight = self.linear.weight
                    start = [weight.sum().item(), weight.stride(), self.table.sum().item(), self.log]
                    note("first", str([*start, self.norm.running_mean.sum().item(), vars(weight)]).replace(" ", ""))
                    self.size, weight.packed, weight.data = len(x), True, weight.data.T.contiguous().T * 2
                    self.table += 1
                    self.log.append(1)
                assert self.size == len(x)
            if self.extra == "hook" and not self.log:
                self.log.append(self.linear.weight.register_hook(abs).id)
            if self.extra == "class":
                self.linear.__class__ = type("Packed", (torch.nn.Linear,), {})
            if self.extra == "keyed":
                vars(functools).setdefault("plans", {})[self.linear.weight] = len(x)
            if self.extra == "weakly":
                vars(functools).setdefault("plans", weakref.WeakKeyDictionary())[self] = len(x)
            return self.norm(self.linear(x))

    def arguments(width):
        return [width]
"""
KEYS = """
    kind: python
    module: net.py:Net
    init: [width, extra]
    threads: 1
    axes: {width: 2, extra: none, dtype: fp32, n: [2, 3, 4]}
    tensors: {x: {shape: [n, 4]}}
    args: [x]
"""


@pytest.fixture
def notes(measure, kernrig):
    """The results, and the words of each note."""
    kernrig.write("net.py", CODE)

    def run(*words, keys=KEYS):
        results = measure(kernrig.write("net.yaml", keys), *words).results
        return results, [line.split() for line in (kernrig.folder / "notes").read_text().splitlines()]

    return run


@pytest.mark.parametrize(
    ("words", "builds", "processes"),
    [
        ([], 1, 1),
        (["dtype=bf16"], 1, 1),
        (["width=[2,3]"], 2, 1),
        (["extra=thread"], 1, 1),
        (["extra=thread", "width=[2,3]"], 2, 2),
        (["extra=iterator"], 3, 1),
        (["extra=cache"], 3, 1),
        (["extra=hook"], 3, 1),
        (["extra=class"], 3, 1),
        (["extra=keyed"], 3, 1),
        (["extra=weakly"], 3, 1),
        (["measure.isolate=true"], 3, 3),
    ],
    ids=str,
)
def test_how_often_a_module_is_built(notes, words, builds, processes):
    results, lines = notes(*words)
    assert {result.status for result in results} == {"ok"} and not any(result.files for result in results)
    assert (len(lines), len({line[-1] for line in lines})) == (builds, processes)


def test_a_function_under_init_counts_by_what_it_asks_for(notes):
    assert len(notes("width=[2,3]", keys=KEYS.replace("[width, extra]", "net.py:arguments") + "    x: n")[1]) == 2


def test_no_case_sees_what_another_has_done_to_the_module(notes):
    _, lines = notes("extra=state", keys=KEYS + "    train: true")
    firsts = [line[1] for line in lines if line[0] == "first"]
    assert sum(line[0] == "built" for line in lines) == 1 and len(firsts) >= 3 and len(set(firsts)) == 1


@pytest.mark.parametrize("check", ["{reference: 'net.py:Net'}", "{variant: a}\n    variants: {a: {}, b: {}}"])
def test_the_reference_is_kept_too_and_the_figures_are_those_of_fresh_workers(notes, check):
    keys = f"{KEYS}    check: {check}"
    kept, lines = notes(keys=keys)
    assert len(lines) == (3 if "variant" in check else 2) and kept[-1].checked
    fresh, _ = notes("measure.isolate=true", keys=keys)
    for ours, theirs in zip(kept, fresh, strict=True):
        assert (ours.checks, ours.inputs) == (theirs.checks, theirs.inputs)
        assert ours.metrics["memory_bytes"] == theirs.metrics["memory_bytes"]


def test_a_setups_code_may_resize_its_buffer_and_a_module_is_told_why_not(measure, kernrig):
    code = """
        import torch

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("workspace", torch.zeros(4))

            def forward(self, x):
                return torch.mul(x, 2, out=self.workspace.resize_(x.shape))

        def setup(x):
            net = Net()
            return lambda: net(x)
    """
    kernrig.write("net.py", code)
    variants = "{a: {setup: 'net.py:setup'}, b: {module: 'net.py:Net', args: [x]}}"
    file = kernrig.write("net.yaml", f"{{kind: python, tensors: {{x: {{shape: [2, 8]}}}}, variants: {variants}}}")
    of_setup, of_module = measure(file, code=1).results
    assert of_setup.status == "ok" and "changed the shape of module.workspace in place" in of_module.reason


PACKAGE = """
    import functools, types
    _mode, plans, options = "default", [], types.SimpleNamespace(level=0)
    lookup = functools.cache(abs)

    def choose(mode):
        global _mode
        _mode = mode
"""
OUTSIDE = """
    import torch, package

    class Net(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.is_new = True
            print("built", file=open("builds", "a"))
            {built}

        def forward(self, x):
            if self.is_new:
                self.is_new = False
                seen = package._mode, package.plans, package.options, getattr(torch.nn, "level", 0)
                print(len(x), seen, file=open("seen", "a"))
                {called}
            return 2 * x

    class Reference(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            {reference}

        def forward(self, x):
            return 2 * x
"""


@pytest.mark.parametrize(
    ("built", "called", "reference", "builds"),
    [
        ("package.choose('fast')", "package.choose('used')", "pass", 4),
        ("package.plans.clear()", "package.plans[:] = [len(x)]", "pass", 4),
        ("torch.nn.level = 1", "torch.nn.level = 2", "pass", 4),
        ("pass", "package.plans[:] = [1]", "package.plans.clear()", 3),
        ("if width == 1: package.options.level = 1", "pass", "pass", 2),
        ("package.choose('fast')", "package.lookup(len(x))", "package.choose('fast')", 2),
    ],
)
def test_a_case_finds_the_packages_as_it_would_alone(kernrig, built, called, reference, builds):
    kernrig.write("site-packages/package.py", PACKAGE)
    code = OUTSIDE.format(built=built, called=called, reference=reference)
    kernrig.write("net.py", f"    import sys; sys.path.append('site-packages'){code}")
    keys = "axes: {width: [1, 2], n: [2, 3]}, tensors: {x: {shape: [n * width**2]}}, args: [x]"
    keys += ", check: {reference: 'net.py:Reference'}"
    kernrig.write("b.yaml", f"{{kind: python, module: 'net.py:Net', init: [width], {keys}}}")
    kernrig.quick("b.yaml")
    count = (kernrig.folder / "builds").read_text().count("built")
    shared = (kernrig.folder / "seen").read_text()
    (kernrig.folder / "seen").unlink()
    kernrig.quick("b.yaml", "measure.isolate=true")
    assert set(shared.splitlines()) == set((kernrig.folder / "seen").read_text().splitlines())
    assert count == builds


def test_a_reference_that_names_another_package_is_kept_too(notes, kernrig):
    kernrig.write("other.py", "import yaml\nfrom net import Net")
    assert len(notes(keys=KEYS + "    check: {reference: 'other.py:Net'}")[1]) == 2
