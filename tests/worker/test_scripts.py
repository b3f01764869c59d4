"""A kernel that is loaded from a script has the values that the script gives it, or is refused."""

import contextlib
import itertools
import os
import sys
import textwrap
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import BadValue
from runner.worker.scripts import ScriptLoader

pytest.importorskip("triton")

# A launch of this kernel notes what its body would see.
HEAD = """
import os, random, sys
import triton, triton.language as tl
import notes

class Kernel(triton.runtime.KernelInterface):
    def __init__(self, fn):
        self.fn, self.warps = fn, 4
    def run(self, *args, **kwargs):
        notes.note((self.fn(), self.warps))

random.seed(0)
SCALE, TABLE, size = 1, [1], 8
STEP = tl.constexpr(1)

class Settings:
    depth = 1
    @classmethod
    def deepen(cls):
        cls.depth += 1
"""
KERNEL = """
def body(): return SCALE, Settings.depth, len(TABLE), os.environ.get('SCRIPT_MODE'), STEP.value
k = Kernel(body)"""
LINES = [
    "SCALE = 2",
    "SCALE = size",
    "SCALE = random.random()",
    "size = 16",
    "Settings.deepen()",
    "TABLE.append(2)",
    "alias = TABLE\nalias.append(3)",
    "os.environ['SCRIPT_MODE'] = 'a'",
    "k.warps = 8",
    "def scale():\n    global SCALE\n    SCALE = 5\nscale()",
    "globals()['SCALE'] = 6",
    "random.random()",
    "STEP.value = 2",
    "other = STEP\nother.value = 3",
    "def change(given):\n    given.value = 4\nchange(STEP)",
    "vars(STEP)['value'] = 5",
    "box = []\nbox.append(STEP)\nbox[0].value = 6",
    "variables = os.environ\nvariables['SCRIPT_MODE'] = 'c'",
    "exec('SCALE = 8')",
]
GUARDS = ["if __name__ == '__main__':", "if size and '__main__' == __name__:", "if __name__ != '__main__': pass\nelse:"]
LAUNCHES = [
    "k[1]()",
    "if __name__ == '__main__':\n    k[1]()",
    "for size in (1, 2):\n    k[size]()",
    "def main():\n    k[1]()\nmain()",
    "def main():\n    TABLE.append(4)\n    k[1]()\nmain()",
    "def main():\n    k.warps = 2\n    k[1]()\nmain()",
    "def main():\n    global SCALE\n    SCALE = 7\n    k[1]()\nmain()",
    "def main():\n    os.environ.update(SCRIPT_MODE='b')\n    k[1]()\nmain()",
    "def main(kernel):\n    kernel.warps = 1\n    kernel[1]()\nmain(k)",
    "def main():\n    Settings.deepen()\n    k[1]()\nmain()",
    "if __name__ == '__main__':\n    TABLE.append(6)\n    k[1]()",
    "rows = TABLE\ndef main():\n    rows.append(5)\n    k[1]()\nmain()",
    "if __name__ == '__main__':\n    SCALE = 9\n    k[1]()",
]
RESTORING = [
    "def helper():\n    global SCALE\n    old, SCALE = SCALE, 3\n    k[1]()\n    SCALE = old",
    "def helper():\n    TABLE.append(3)\n    launch()\n    TABLE.pop()\ndef launch():\n    k[1]()",
    "def helper(given=STEP):\n    old, given.value = given.value, 7\n    k[1]()\n    given.value = old",
    "def helper():\n    old = SCALE\n    globals()['SCALE'] = 3\n    k[1]()\n    globals()['SCALE'] = old",
    "def helper(rows=TABLE):\n    launch = k[1]\n    rows.append(3)\n    launch()\n    rows.pop()",
]
LAUNCHES += [f"{helper}\nhelper()" for helper in RESTORING]
NUMBERS = itertools.count()


@contextlib.contextmanager
def noted():
    seen = []
    sys.modules["notes"] = types.SimpleNamespace(note=seen.append)
    try:
        yield seen
    finally:
        del sys.modules["notes"]
        os.environ.pop("SCRIPT_MODE", None)


def load(folder, text, wanted=("k",)):
    path = folder / f"script{next(NUMBERS)}.py"
    path.write_text(text)
    module, warnings = types.ModuleType(path.stem), []
    ScriptLoader(path.stem, str(path), wanted, warnings).exec_module(module)
    return module, [warning.text.partition(": ")[2] for warning in warnings]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(LINES), max_size=3),
    st.sampled_from(LAUNCHES),
    st.lists(st.sampled_from([*LINES, "raise SystemExit", "1 / 0"]), max_size=2),
)
def test_the_kernel_sees_what_the_scripts_launch_saw_or_is_refused(tmp_path_factory, before, launch, after):
    text = "\n".join([HEAD, KERNEL, *before, launch, *after])
    with noted() as authors, contextlib.suppress(SystemExit, ZeroDivisionError):
        exec(text, {"__name__": "__main__"})
    with noted() as ours:
        try:
            module, _ = load(tmp_path_factory.getbasetemp(), text)
        except BadValue:
            assert after or launch not in LAUNCHES[:4]
            return
        module.k[1]()
    assert ours[-1] == authors[-1]


@pytest.mark.parametrize("line", [line for line in LINES if line not in ("size = 16", "random.random()")])
@pytest.mark.parametrize("opening", [*GUARDS, "for _ in [1]:"])
def test_a_change_is_refused_as_a_part_of_the_scripts_own_run(tmp_path, opening, line):
    above, _, last = line.rpartition("\n")
    with noted(), pytest.raises(BadValue, match="the kernel's values are not known"):
        load(tmp_path, f"{HEAD}{KERNEL}\n{above}\n{opening}\n    {last}\n    k[1]()")


@pytest.mark.parametrize("ending", [*LAUNCHES[-len(RESTORING) :], *RESTORING[:2]])
def test_a_value_that_holds_only_during_the_launch_is_refused(tmp_path, ending):
    with noted(), pytest.raises(BadValue, match="the kernel's values are not known"):
        load(tmp_path, f"{HEAD}{KERNEL}\n{ending}")


@pytest.mark.parametrize(
    "ending",
    [
        f"{RESTORING[0]}\nk[1]()",
        "def choose():\n    global SCALE\n    SCALE = 3\ndef launch():\n    k[SCALE]()",
        "def helper(rows):\n    rows.append(3)\n    rows.pop()\n    k[1]()\nhelper(TABLE)",
    ],
)
def test_a_change_that_no_launch_has_seen_is_not_refused(tmp_path, ending):
    with noted():
        assert load(tmp_path, f"{HEAD}{KERNEL}\n{ending}")[0].body() == (1, 1, 1, None, 1)


@pytest.mark.parametrize(
    "main",
    [
        "settings.choose(3)",
        "from settings import choose; choose(3)",
        "import more_settings",
        "from math import *",
        "sys.modules[__name__].SCALE = 3",
        "os.environ['TRITON_DEBUG'] = '1'",
    ],
)
@pytest.mark.parametrize(
    "imported", ["from settings import OFFSET", "OFFSET = settings.OFFSET", "OFFSET = __import__('settings')"]
)
def test_main_is_refused_if_it_may_change_a_value_out_of_sight(tmp_path, monkeypatch, imported, main):
    (tmp_path / "settings.py").write_text("OFFSET = 1\ndef choose(value): pass")
    (tmp_path / "more_settings.py").write_text("import settings\nsettings.choose(3)")
    monkeypatch.syspath_prepend(tmp_path)
    start = f"{HEAD}import settings\n{imported}\nk = Kernel(lambda: OFFSET)\n{GUARDS[0]}\n    k[1]()\n"
    try:
        with noted():
            load(tmp_path, start)
            with pytest.raises(BadValue, match="is for `__main__`, which never runs, but may change"):
                load(tmp_path, f"{start}    {main}")
    finally:
        del sys.modules["settings"]


@pytest.mark.parametrize(
    "main",
    [
        "print(STEP, SCALE, 'SCRIPT_MODE' in os.environ)",
        "import argparse; given = argparse.Namespace(); given.size = STEP",
        "import argparse; print(vars(argparse.Namespace()))",
        "random.quiet = True",
        "configs.append(2)",
    ],
)
def test_an_ordinary_main_is_not_refused(tmp_path, main):
    made = "sizes = [1]\nconfigs = [*sizes]\nk = Kernel(body) if configs else None\nconfigs = []"
    with noted() as seen:
        load(tmp_path, f"{HEAD}{KERNEL}\n{made}\n{GUARDS[0]}\n    {main}\n    k[1]()")
    assert not seen


@pytest.mark.parametrize(
    ("ending", "left_out"),
    [
        ("def wrapper():\n    k[1]()\nsize = 4", []),
        ("k[1]()", ["1"]),
        ("def wrapper():\n    k[size]()\n    return 1\nout = wrapper()\nprint(out)\nsize = 2\nk[1]()", ["4-5, 7"]),
        ("import no_such_plots\nno_such_plots.show()", ["1-2. Line 1 raised ModuleNotFoundError"]),
        ("sys.exit('done')", ["1. Line 1 raised SystemExit"]),
    ],
)
def test_the_scripts_own_run_is_left_out_and_named(tmp_path, ending, left_out):
    start = f"{HEAD}{KERNEL}\n"
    with noted() as seen:
        _, warnings = load(tmp_path, start + ending)
    assert not seen
    offset = start.count("\n")
    spelled = ["".join(str(int(part) + offset) if part.isdigit() else part for part in text) for text in left_out]
    assert [warning.partition(":")[0] for warning in warnings] == spelled


@pytest.mark.parametrize(
    ("middle", "error"),
    [
        ("assert SCALE == 2", AssertionError),
        ("sys.exit()", SystemExit),
        ("SCALE = no_such_query()", NameError),
        ("os.environ['SCRIPT_MODE'] = no_such_query()", NameError),
        ("from no_such_settings import *", ImportError),
        ("device = no_such_query()\nTABLE.append(device)", BadValue),
        ("other = no_such_query() or STEP\nother.value = 2", BadValue),
    ],
)
def test_a_line_that_bears_on_the_kernel_may_not_fail(tmp_path, middle, error):
    with noted(), pytest.raises(error):
        load(tmp_path, f"{HEAD}{middle}\n{KERNEL}")


def test_the_file_keeps_its_docstring_and_its_future_imports(tmp_path):
    module, warnings = load(tmp_path, '"""Own."""\nfrom __future__ import annotations\n"other"\ndef k(x: Later): pass')
    assert (module.__doc__, module.k.__annotations__, warnings) == ("Own.", {"x": "Later"}, [])


TUTORIAL = """
    import torch, triton, triton.language as tl
    import settings
    from settings import offset

    DEVICE = torch.empty(1, device="no_such_gpu").device

    @triton.jit
    def scale(x, y, N: tl.constexpr):
        at = tl.arange(0, N)
        tl.store(y + at, tl.load(x + at) * FACTOR + offset())

    def launch(x):
        y = torch.empty_like(x)
        scale[(1,)](x, y, len(x))
        return y

    FACTOR = tl.constexpr(3)
    settings.choose(2)
    print(launch(torch.rand(8, device=DEVICE)))

    def reference(x, y):
        return 3 * x + 2

    raise SystemExit("the script ran to its end")
"""
SETTINGS = """
    import triton, triton.language as tl
    OFFSET = tl.constexpr(0)

    def choose(value):
        global OFFSET
        OFFSET = tl.constexpr(value)

    @triton.jit
    def offset():
        return OFFSET
"""


def test_a_tutorials_kernel_is_checked_against_a_reference_in_the_same_file(kernrig):
    kernrig.write("01-scale.py", TUTORIAL)
    kernrig.write("settings.py", textwrap.dedent(SETTINGS))
    kernrig.write(
        "b.yaml",
        """
        kind: triton
        call: 01-scale.py:scale
        env: {TRITON_INTERPRET: 1}
        axes: {n: [8, 16]}
        tensors: {x: {shape: [n]}, y: {shape: [n], fill: output}}
        args: [x, y]
        kwargs: {N: n}
        launch: {grid: 1}
        check: {reference: 01-scale.py:reference}
        """,
    )
    for result in kernrig.quick("b.yaml"):
        assert (result["status"], result["checked"]) == ("ok", True), result["reason"]
        assert any("without these lines of 01-scale.py: 5, 19, 24." in text for text in result["warnings"])


def test_a_script_has_no_arguments_and_is_told_why_a_line_had_to_run(kernrig):
    script = """
        import argparse, torch, triton, triton.language as tl
        parser = argparse.ArgumentParser()
        parser.add_argument("--factor", default=3)
        FACTOR = tl.constexpr(parser.parse_args().factor)
        @triton.jit
        def k(x, y): tl.store(y, tl.load(x) * FACTOR)
        """
    kernrig.write("parses.py", script)
    kernrig.write("fails.py", script + "torch.backends.cudnn.benchmark = 1 / 0")
    kernrig.write(
        "b.yaml",
        """
        kind: triton
        env: {TRITON_INTERPRET: 1}
        tensors: {x: {shape: [1]}, y: {shape: [1], fill: output}}
        args: [x, y]
        launch: {grid: 1}
        check: {expect: {y: 3 * x}}
        variants: {parses: {call: "parses.py:k"}, fails: {call: "fails.py:k"}}
        """,
    )
    parses, fails = kernrig.quick("b.yaml", code=1)
    assert (parses["status"], parses["checked"], fails["status"]) == ("ok", True, "error")
    assert "ZeroDivisionError" in fails["reason"] and "since it changes something in torch" in fails["reason"]
