import json
from pathlib import Path

import pytest

SUBJECTS = Path(__file__).with_name("subjects.py")


@pytest.fixture
def run(measure, kernrig):
    """Measures a benchmark in which `@name` stands for that name in subjects.py. Gives its results by case."""

    def run(*words, code=0, **keys):
        text = json.dumps({"kind": "python", **keys}).replace('"@', f'"{SUBJECTS}:')
        results = measure(kernrig.write("b.yaml", text), "threads=1", *words, code=code).results
        return {result.case.removeprefix("b").strip("[]"): result for result in results}

    return run
