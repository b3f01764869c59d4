"""Putting generated cases through kernrig, each as a benchmark of its own with the default check."""

import json
import sys
import tempfile
from pathlib import Path

from perf.outside.subjects import FAMILIES, Case
from runner import api
from runner.results.records import Result

# kernrig starts a new worker after each wrong answer, so its fork server is made to import the subjects.
IMPORTS = "import perf.outside.subjects, perf.outside.mutator as mutator; mutator.index_functions()"
_SETTINGS = {
    "threads": 1,
    "measure": {"warmup": 1, "samples": 3, "batch": 1, "isolate": False},
    "mlflow": {"enabled": False},
}
_BATCH = 150  # benchmarks in a config, which may have 10,000 values
_FILE = "from perf.outside.subjects import load\n\ncode, reference, inputs = load({!r}, {!r})\n"


def write_config(cases: list[Case], folder: Path, device: str = "cpu") -> Path:
    """Write a benchmark for each of the cases, which have one seed. They are named `case0`, `case1` and so on."""
    benchmarks = {}
    for number, case in enumerate(cases):
        name = f"case{number}"
        (folder / f"{name}.py").write_text(_FILE.format(case[:-1], case.mutation and tuple(case.mutation)))
        keys = FAMILIES[case.family].keys(case, f"{name}.py")
        benchmarks[name] = {"kind": "python", "description": case.name, "axes": {"dtype": case.dtype}, **keys}
    config = folder / "cases.yaml"
    config.write_text(json.dumps({**_SETTINGS, "device": device, "seed": cases[0].seed, "bench": benchmarks}, indent=1))
    return config


def run(cases: list[Case], device: str = "cpu") -> dict[Case, Result]:
    """Give kernrig's result for each case."""
    results = {}
    for start in range(0, len(cases), _BATCH):
        print(f"{start} of {len(cases)} cases", file=sys.stderr)
        batch = cases[start : start + _BATCH]
        with tempfile.TemporaryDirectory() as folder:
            # A folder of its own keeps its modules apart from those of the batch before.
            config = write_config(batch, Path(folder), device)
            finished = api.run(api.Request(str(config), overrides=[f"output_dir={folder}/outputs"]))
            by_name = {result.bench: result for result in finished.results}
        results |= {case: by_name[f"case{number}"] for number, case in enumerate(batch)}
    return results
