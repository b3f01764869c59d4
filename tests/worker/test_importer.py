"""The code that runs is the code that was meant, and the run says which that was."""

import hashlib
import os
import py_compile

import numpy
import pytest


def gives(call, value, more=""):
    return f"kind: python\ncall: {call}\ncheck: {{expect: {{result: {value}}}}}\n{more}"


@pytest.mark.parametrize("start", ["lib/__init__.py", "lib/unrelated.py"], ids=["package", "namespace"])
def test_what_lies_beside_the_yaml_wins_over_an_installed_copy(measure, kernrig, start):
    for folder, value in (("site-packages", 1), ("work", 2)):
        kernrig.write(f"{folder}/{start}", "")
        kernrig.write(f"{folder}/lib/inner.py", f"VALUE = {value}")
    kernrig.write("work/b.py", "def f():\n    from lib.inner import VALUE\n    return VALUE")
    file = kernrig.write("work/b.yaml", gives("b.py:f", 2, f"env: {{PYTHONPATH: {kernrig.folder}/site-packages}}"))
    (run,) = measure(file).runs
    assert run.info.loaded[f"{kernrig.folder}/work/lib/inner.py"] == hashlib.sha256(b"VALUE = 2").hexdigest()


def test_a_call_and_a_reference_from_two_folders_import_their_own_modules(measure, kernrig):
    for folder, factor in (("old", 2), ("new", 3)):
        kernrig.write(f"{folder}/helper.py", f"FACTOR = {factor}")
        kernrig.write(f"{folder}/op.py", "def f(x):\n    import helper\n    return helper.FACTOR * x")
    text = "kind: python\ncall: new/op.py:f\ntensors: {x: {shape: [9]}}\nargs: [x]\ncheck: {reference: old/op.py:f}"
    assert measure(kernrig.write("b.yaml", text), code=1).results[0].status == "wrong"


def test_bytecode_of_an_earlier_version_is_not_run(measure, kernrig):
    helper = kernrig.write("helper.py", "VALUE = 1")
    py_compile.compile(helper, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    stamp = helper.stat().st_mtime_ns
    helper.write_text("VALUE = 2")
    os.utime(helper, ns=(stamp, stamp))
    kernrig.write("b.py", "from helper import VALUE\ndef f():\n    return VALUE")
    assert measure(kernrig.write("b.yaml", gives("b.py:f", 2))).results[0].checked


SPAWNS = """
    import multiprocessing

    from ..values import VALUE

    def value():
        return VALUE

    def prepare():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found = pool.apply(value)
        return lambda: found
"""


def test_relative_imports_and_spawned_children_work(measure, kernrig):
    kernrig.write("my-project/values.py", "VALUE = 7")
    kernrig.write("my-project/ops/b.py", SPAWNS)
    file = kernrig.write("b.yaml", gives("my-project/ops/b.py:prepare", 7).replace("call:", "setup:"))
    assert measure(file).results[0].status == "ok"


def test_the_versions_of_imported_packages_are_stored(measure, kernrig):
    kernrig.write("b.py", "import numpy, hypothesis\ndef f():\n    return 1")
    (run,) = measure(kernrig.write("b.yaml", gives("b.py:f", 1))).runs
    assert run.info.environment["packages"]["numpy"] == numpy.__version__
    assert "hypothesis" in run.info.environment["packages"] and "pytest" not in run.info.environment["packages"]


def test_code_that_is_saved_during_a_run_gives_no_result(measure, kernrig):
    kernrig.write("helper.py", "VALUE = 1")
    kernrig.write("b.py", "import helper\ndef f():\n    open(helper.__file__, 'w').write('VALUE = 2')")
    file = kernrig.write("b.yaml", "kind: python\ncall: b.py:f\naxes: {n: [1, 2]}\nmeasure: {isolate: true}")
    first, second = measure(file, code=1).results
    assert (first.status, second.status, second.metrics) == ("ok", "error", {})
    assert "helper.py changed during the run" in second.reason


def test_a_benchmarks_folder_holds_for_its_variants(measure, kernrig):
    kernrig.write("src/elsewhere.py", "def work(): pass")
    text = "{kind: python, folder: src, variants: {a: {call: 'elsewhere:work'}}}"
    assert measure(kernrig.write("b.yaml", text)).results[0].status == "ok"
