"""A server imports a benchmark's installed packages only where no case could tell."""

import itertools
import os
import textwrap

import pytest

from tests.support.watching import install

NUMBERS = itertools.count()
REPORT = "print(os.getpid() != lib.IMPORTER, getattr(lib, 'SEEN', None), file=open('seen', 'a'))"
USES = f"import os\nimport LIB as lib\ndef make(n):\n    {REPORT}\n    return int"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One folder for all tests, so that they share a server. It is filled first, since that would end the server."""
    folder = tmp_path_factory.mktemp("venv") / "site-packages"
    for number in range(40):
        install(folder, f"lib{number}")
    return folder


@pytest.fixture
def seen(measure, kernrig, site):
    """What three workers say: whether another process has imported the package, and what that import saw."""

    def run(package, code=USES, *words):
        name = f"lib{next(NUMBERS)}"
        install(site, name, textwrap.dedent(package).replace("LIB", name))
        kernrig.write("s.py", code.replace("LIB", name))
        path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        variants = "variants: {a: {let: {n: 0}}, b: {let: {n: 1}}, c: {let: {n: 2}}}"
        measure(
            kernrig.write("s.yaml", f"kind: python\nsetup: s.py:make\nenv: {{PYTHONPATH: '{path}'}}\n{variants}"),
            *words,
        )
        return (kernrig.folder / "seen").read_text().splitlines()

    return run


def test_a_package_is_imported_by_the_first_worker_and_then_by_one_server(seen):
    lines = seen("SEEN = os.getpid()")
    assert lines[0].startswith("False") and lines[1].startswith("True") and lines[1] == lines[2]


def test_imports_at_the_head_of_the_function_and_lazy_ones_count(seen):
    code = f"import os\ndef make(n):\n    import LIB\n    lib = LIB.load()\n    {REPORT}\n    return int"
    package = "def load():\n    import lib39\n    return lib39"
    assert seen(package, code) == ["False None", "True None", "True None"]


def test_an_import_sees_the_cases_variables_and_the_case_those_that_it_sets(seen):
    code = USES.replace("    return", "    assert os.environ['LIB_READY']\n    return")
    package = "SEEN = os.environ['TRITON_MODE']; os.environ['LIB_READY'] = '1'"
    assert seen(package, code, "env.TRITON_MODE=[x,y]") == ["False x", "False y", *["True x", "True y"] * 2]


@pytest.mark.parametrize(
    "package",
    [
        "import threading, time; threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
        "import ctypes as c; libc = c.CDLL(None); libc.pthread_create(c.byref(c.c_ulong()), None, libc.pause, None)",
        "import subprocess; CHILD = subprocess.Popen(['sleep', '600'])",
        "FILE = open(__file__)",
        "import torch; torch.relu = lambda x: x",
        "import torch; torch.set_float32_matmul_precision('medium')",
        "import importlib.util as util; util.find_spec('plugin') and __import__('plugin')",
    ],
    ids=["thread", "native thread", "process", "open file", "patch", "switch", "user's module"],
)
def test_an_import_that_leaves_a_trace_stays_in_the_workers(seen, kernrig, package):
    kernrig.write("plugin.py", "")
    assert seen(package) == ["False None"] * 3


def test_the_imports_before_such_a_one_are_still_made(seen):
    code = USES.replace("import LIB as lib", "import lib38 as lib\nimport LIB")
    assert seen("FILE = open(__file__)", code) == ["False None", "True None", "True None"]


@pytest.mark.parametrize(
    "before",
    [
        "os.environ['MODE'] = 'set'",
        "import lib37; _ = lib37.os.environ.setdefault('MODE', 'set')",
        "_ = lib36.set_mode()",
    ],
)
def test_an_import_sees_what_the_code_has_set_before_it(seen, site, before):
    install(site, "lib36", "def set_mode(): os.environ['MODE'] = 'set'")
    code = USES.replace("import LIB", f"import lib36\n{before}\nimport LIB")
    assert seen("SEEN = os.environ.get('MODE')", code) == ["False set"] * 3


def test_an_import_that_only_some_cases_make_stays_theirs(seen):
    code = "import sys\ndef make(n):\n    if n == 0:\n        import LIB\n"
    code += "    print('LIB' in sys.modules, file=open('seen', 'a'))\n    return int"
    assert seen("", code) == ["True", "False", "False"]


def test_a_later_run_imports_anew_since_an_import_may_read_any_file(seen, kernrig, measure):
    kernrig.write("tuning.txt", "old")
    package = "SEEN = open('tuning.txt').read()\ntry:\n    from optional import SEEN\nexcept ImportError:\n    pass"
    assert seen(package)[-1] == "True old"
    for file, text, expected in [("tuning.txt", "new", "True new"), ("optional.py", "SEEN = 'mine'", "False mine")]:
        kernrig.write(file, text)
        measure("s.yaml")
        assert (kernrig.folder / "seen").read_text().splitlines()[-3:] == [expected] * 3


def test_isolate_shares_no_import(seen):
    assert seen("", USES, "measure.isolate=true") == ["False None"] * 3
