"""The manual's recipe for a kind, installed as a package."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/kinds.md"
FILES = dict(re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The variables under which the package is installed."""
    package, site = tmp_path_factory.mktemp("package"), tmp_path_factory.mktemp("site")
    for name, text in FILES.items():
        (package / name).parent.mkdir(exist_ok=True)
        (package / name).write_text(text)
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", f"--target={site}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, package], check=True)
    return {"PYTHONPATH": str(site)}


def test_it_runs_beside_a_built_in_kind_and_is_checked(kernrig, installed):
    variants = (
        'variants: {right: {}, wrong: {equation: "ik,jk->ij"}, torch: {kind: python, call: torch.matmul, require: []}}'
    )
    kernrig.write("product.yaml", FILES["product.yaml"] + variants)
    results = kernrig.quick("product.yaml", "n=16", env=installed, code=1)
    assert [(each["kind"], each["status"]) for each in results] == [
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
    told = kernrig("plan", "bench.b.kind=broken", env={"PYTHONPATH": "site"}, code=2).stderr
    assert "the kind 'broken' cannot be loaded from absent:Kind: ModuleNotFoundError" in told
