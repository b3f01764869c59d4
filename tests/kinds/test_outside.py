"""The manual's recipe for a kind, installed as a package."""

import ast
import json
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from runner import plugin

PAGE = Path(__file__).parents[2] / "docs/kinds.md"
FILES = dict(re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE))
KIND, WORKER = "kernrig_einsum/kind.py", "kernrig_einsum/worker.py"


def with_path(folder):
    """The variables under which this folder is searched first, and kernrig is still the one under test."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The variables under which the package is installed."""
    package, site = tmp_path_factory.mktemp("package"), tmp_path_factory.mktemp("site")
    for name, text in FILES.items():
        (package / name).parent.mkdir(exist_ok=True)
        (package / name).write_text(text)
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", f"--target={site}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, package], check=True)
    return with_path(site)


def test_it_runs_beside_a_built_in_kind_and_is_checked(kernrig, installed):
    variants = (
        'variants: {right: {}, wrong: {equation: "ik,jk->ij"}, torch: {kind: python, call: torch.matmul, require: []}}'
    )
    kernrig.write("product.yaml", FILES["product.yaml"] + variants)
    results = kernrig.quick("product.yaml", "n=16", env=installed, code=1)
    assert [(result["kind"], result["status"]) for result in results] == [
        ("einsum", "ok"),
        ("einsum", "wrong"),
        ("python", "ok"),
    ]
    assert results[0]["checked"]
    assert results[0]["metrics"]["calls_per_s"] == pytest.approx(1e6 / results[0]["metrics"]["time_us"])
    assert "einsum" in kernrig("report", "--format=csv").stdout  # without the package


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ik,kj->ij", "ii", "product.yaml:2: bench.product.equation: it needs one term for each"),
        ("equation:", "equaton:", "Did you mean 'equation'?"),
        ("equation: ik,kj->ij", "", "bench.product.equation: this key is required"),
        ("equation:", "op: barrier\nequation:", "has no `op`"),
        ("kind: einsum", "kind: einsun", "Did you mean 'einsum'?"),
    ],
)
def test_its_mistakes_are_told_as_any_others(kernrig, installed, old, new, message):
    kernrig.write("product.yaml", FILES["product.yaml"].replace(old, new))
    assert message in kernrig("plan", "product.yaml", env=installed, code=2).stderr


def test_the_schema_has_its_keys(kernrig, installed):
    keys = json.loads(kernrig("--schema", env=installed).stdout)["$defs"]["Benchmark"]["properties"]
    assert "equation" in keys and "einsum" in str(keys["kind"])


def test_a_kind_that_does_not_load_is_named_with_its_error(kernrig):
    kernrig.write("site/broken-1.dist-info/METADATA", "Name: broken\nVersion: 1\n")
    kernrig.write("site/broken-1.dist-info/entry_points.txt", "[kernrig.kinds]\nbroken = absent:Kind\n")
    told = kernrig("plan", "bench.b.kind=broken", env=with_path("site"), code=2).stderr
    assert "the kind 'broken' cannot be loaded from absent:Kind: ModuleNotFoundError" in told


def as_package(kernrig, files):
    """The variables under which these files are the einsum package."""
    for name, text in files.items():
        kernrig.write(f"site/{name}", text)
    kernrig.write("site/einsum-1.dist-info/METADATA", "Name: einsum\nVersion: 1\n")
    kernrig.write(
        "site/einsum-1.dist-info/entry_points.txt", "[kernrig.kinds]\neinsum = kernrig_einsum.kind:EinsumKind\n"
    )
    kernrig.write("product.yaml", FILES["product.yaml"])
    return with_path(kernrig.folder / "site")


@pytest.mark.parametrize("module", ["runner.config.schema", "runner.config.gone"])
def test_a_spec_with_the_imports_of_an_older_release_is_told_the_cure(kernrig, module):
    old = f"from {module} import TensorBenchmark\n" + FILES[KIND]
    told = kernrig("plan", "product.yaml", env=as_package(kernrig, {KIND: old}), code=2).stderr
    assert module in told and "Import only from runner.plugin" in told


def test_a_builder_with_the_imports_of_an_older_release_is_told_the_cure(kernrig):
    old = "from runner.worker.workloads.base import Workload\n" + FILES[WORKER]
    (result,) = kernrig.quick("product.yaml", "n=16", env=as_package(kernrig, {**FILES, WORKER: old}), code=1)
    assert "runner.worker.workloads" in result["reason"] and "Import only from runner.plugin" in result["reason"]


SUBCLASS = """
from runner.plugin import CaseWarning, Timed, Workload

class build(Workload):
    def __init__(self, context):
        super().__init__(Timed(lambda: None), work={"items": 10})
        self.n = context.names["n"]

    def check(self):
        return "it is off by one" if self.n == 32 else None

    def metrics(self):
        return {"stages": 3}

    def method_after_timing(self):
        return {"order": "optimal"}

    def warnings(self):
        return [CaseWarning(code="no_path", text="it has found no path")]
"""


def test_a_subclass_of_workload_checks_itself_and_adds_to_the_result(kernrig):
    right, wrong = kernrig.quick("product.yaml", env=as_package(kernrig, {**FILES, WORKER: SUBCLASS}), code=1)
    assert (right["status"], right["checked"]) == ("ok", True)
    assert (right["metrics"]["stages"], right["method"]["order"]) == (3, "optimal")
    assert "it has found no path" in right["warnings"]
    assert wrong["status"] == "wrong" and "off by one" in wrong["reason"]


def test_a_check_that_would_never_be_called_is_refused(kernrig):
    worker = FILES[WORKER] + "\nclass Workload(Workload):\n    def check(self): return 'wrong'\n"
    (result,) = kernrig.quick("product.yaml", "n=16", env=as_package(kernrig, {**FILES, WORKER: worker}), code=1)
    assert "its own `check` would never be called" in result["reason"]


MISTAKES = """
from runner.plugin import Timed, Workload

def build(context):
    methods = {
        1: {"check": lambda self: False},
        2: {"check": lambda self: None, "warnings": lambda self: ["careful"]},
        3: {"check": lambda self: None, "metrics": lambda self: {"time_us": 1}},
        4: {},
        5: {"check": lambda self: None},
    }
    return type("Mistaken", (Workload,), methods[context.names["n"]])(Timed(lambda: None))
"""


def test_what_a_workload_gets_wrong_fails_its_own_case(kernrig):
    env = as_package(kernrig, {**FILES, WORKER: MISTAKES})
    *mistaken, last = kernrig.quick("product.yaml", "n=[1,2,3,4,5]", env=env, code=1)
    causes = ["`check` must return None or a text", "warnings", "time_us", "neither `inputs` nor a `check`"]
    assert [(result["status"], cause in result["reason"]) for result, cause in zip(mistaken, causes, strict=True)] == [
        ("error", True)
    ] * 4
    assert last["status"] == "ok"


def test_the_page_uses_nothing_of_kernrig_but_the_plugin_module():
    text = PAGE.read_text()
    assert set(re.findall(r"\brunner\.[\w.]*\w|(?:from|import) runner\b(?!\.)", text)) == {"runner.plugin"}
    imported = {name for names in re.findall(r"from runner.plugin import (.*)", text) for name in names.split(", ")}
    assert imported | set(re.findall(r"`([A-Z][a-z]\w*)`", text)) <= set(plugin.__all__)


def test_each_name_of_the_plugin_module_loads_and_is_seen_by_type_checkers():
    statements = ast.walk(ast.parse(Path(plugin.__file__).read_text()))
    imports = [node for node in statements if isinstance(node, ast.ImportFrom) and node.module.startswith("runner.")]
    modules = {alias.name: node.module for node in imports for alias in node.names}
    assert sorted(modules) == sorted(plugin.__all__)
    for name, module in modules.items():
        assert getattr(plugin, name) is pkgutil.resolve_name(f"{module}:{name}")
    assert not hasattr(plugin, "Checker")


def test_the_first_half_imports_no_torch():
    script = FILES[KIND] + "import sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=PAGE.parents[1], text=True) == "False\n"
