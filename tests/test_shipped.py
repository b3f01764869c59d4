"""Every shipped config runs, and fits the JSON Schema."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import pytest

from runner.config.loader import read_document
from runner.config.schema import json_schema
from runner.metrics import METRICS, is_metric
from runner.plan.placement import NO_GPU

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))
LAUNCHED = ("slurm.yaml", "tune.yaml")  # run by the tests of launchers and sweepers
TRAIN = ("ddp.yaml", "fsdp.yaml", "module.yaml")


def measured_or_needs_a_gpu(results):
    return results and all(
        result.status == "ok" or (result.status, result.reason) == ("skipped", NO_GPU) for result in results
    )


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.name, marks=[pytest.mark.dynamo] if path.name in TRAIN else []) for path in EXAMPLES],
)
def test_examples(measure, path, capsys):
    measure("plan", path, "--json")
    if any(case["skip"] is None for case in json.loads(capsys.readouterr().out)) and path.name not in LAUNCHED:
        assert measured_or_needs_a_gpu(measure(path).results)


@pytest.mark.parametrize("suite", ["smoke", "kernels", "collectives"])
@pytest.mark.slow
def test_suites(measure, suite):
    results = measure(f"suite={suite}", "measure.samples=1").results
    assert measured_or_needs_a_gpu(results)
    assert all(result.checked for result in results if result.status == "ok")
    assert all(is_metric(name) for result in results for name in result.metrics)


def test_the_manual_has_every_metric():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in METRICS if f"`{name}`" not in manual] == []


def test_every_built_in_is_in_a_suite():
    suites = [read_document(path).data["defaults"][0]["bench"] for path in (ROOT / "conf/suite").iterdir()]
    assert {name for suite in suites for name in suite} == {path.stem for path in (ROOT / "conf/bench").glob("*.yaml")}


def test_the_shipped_schema_is_the_models_and_fits_the_shipped_files():
    schema = json.loads((ROOT / "docs/kernrig.schema.json").read_text())
    assert schema == json_schema(), "run: kernrig --schema > docs/kernrig.schema.json"
    validator = jsonschema.Draft202012Validator(schema)
    for path in (*EXAMPLES, ROOT / "conf/config.yaml", *(ROOT / "conf/suite").iterdir()):
        validator.validate(read_document(path).data)
    for path in (ROOT / "conf/bench").glob("*.yaml"):
        validator.validate({"bench": read_document(path).data})
    assert not validator.is_valid({"kind": "python", "tensor": {}})
    assert not validator.is_valid({"measure": {"cache": "lukewarm"}})


def test_a_wheel_holds_conf_and_runs_from_another_folder(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path / "dist"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site = tmp_path / "site-packages"
    zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))).extractall(site)
    shutil.rmtree(tmp_path / "dist")
    script = (
        "import runner; run = runner.run('bench=[saxpy,barrier]', 'n=64', 'measure.samples=1', 'mlflow.enabled=false')"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=site, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    info = json.loads((site / "outputs/latest/run.json").read_text())
    assert info["config"]["bench"]["saxpy"]["source"] == str(site / "runner/conf/bench/saxpy.cu")
    assert (site / "outputs/latest/report.html").is_file()
