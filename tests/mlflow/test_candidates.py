"""What MLflow gets of many candidates."""

import json

from tests.mlflow.stores import Copy, publish
from tests.report.test_ranking import leader, run_of, variant


def test_the_first_candidates_are_copied_with_the_whole_ranking(outputs, in_process, tmp_path):
    many = [variant(f"c{n}", 50 - n, 200 - 4 * n) for n in range(25)]
    publish([run_of(outputs, *many, leaders=[leader("c24", 3.8), leader("c23", 1.1)])], outputs)
    copy = Copy(outputs)
    logged = {run.data.params["variant"]: run for run in copy.runs()}
    assert len(logged) == 21 and "c0" not in logged
    assert {name for name, run in logged.items() if "speedup" in run.data.metrics} == {"ref", "c24"}
    with open(copy.client.download_artifacts(logged["c24"].info.run_id, "ranking.json", str(tmp_path))) as file:
        assert len(json.load(file)["rankings"][0]["candidates"]) == 25


def test_a_run_copies_its_candidates_once_they_are_ranked(kernrig):
    kernrig.write("tries/mine.py", "def f(x): return x.clamp(min=0)")
    kernrig.write(
        "b.yaml",
        """
        kind: python
        tensors: {x: {shape: [64]}}
        args: [x]
        variants: {ref: {call: torch.relu}, tries: {call: "tries/*.py:f"}}
        """,
    )
    kernrig.quick("b.yaml", "mlflow.enabled=true")
    assert {run.data.params["variant"] for run in Copy(kernrig.folder / "outputs").runs()} == {"ref", "mine"}
