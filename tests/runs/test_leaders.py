"""The fresh rounds of a ranking's leaders, with real workers."""

import json

import pytest

CONFIG = """
    kind: python
    threads: 1
    tensors: {x: {shape: [n]}}
    axes: {n: 64}
    args: [x]
    check: {reference: torch.relu}
    variants:
      ref: {call: "ref.py:f"}
      tries: {call: "tries/*.py:f"}
"""
# Each process that imports it leaves a mark, and FIRST is true in the first.
CODE = """
    import pathlib, time
    MARKS = pathlib.Path(__file__).with_suffix(".marks")
    FIRST = not MARKS.exists()
    with MARKS.open("a") as file:
        file.write(".")
    def f(x):
        time.sleep({ms} / 1000)
        return {answer}
"""


def write(kernrig, **candidates):
    kernrig.write("b.yaml", CONFIG)
    kernrig.write("ref.py", CODE.format(ms=8, answer="x.relu()"))
    for name, (ms, answer) in candidates.items():
        kernrig.write(f"tries/{name}.py", CODE.format(ms=ms, answer=answer))


def ranking(kernrig):
    (only,) = json.loads((kernrig.latest / "ranking.json").read_text())["rankings"]
    return only, {candidate["name"]: candidate for candidate in only["candidates"]}


@pytest.mark.slow
def test_the_winner_is_the_one_that_is_fast_again(kernrig):
    write(kernrig, lucky=("(0.1 if FIRST else 30)", "x.relu()"), good=(2, "x.relu()"), slow=(20, "x.relu()"))
    results = kernrig.quick("b.yaml", "measure.leaders=1", "n=[64,128]")
    whole, by_name = ranking(kernrig)
    assert whole["winner"] == "good" and by_name["good"]["again"]["low"] > 1
    assert by_name["good"]["again"]["rounds"] >= 6 and by_name["slow"]["again"] is None
    assert by_name["lucky"]["speedup"] < 1 < by_name["lucky"]["first_speedup"]
    assert len(results) == 8


def test_a_leader_that_shows_no_lead_drops_out_early(kernrig):
    write(kernrig, slow=(80, "x.relu()"))
    kernrig.quick("b.yaml")
    whole, by_name = ranking(kernrig)
    assert (whole["winner"], by_name["slow"]["again"]["rounds"]) == (None, 3)


@pytest.mark.slow
def test_a_leader_that_is_wrong_the_next_time_fails_the_run_and_leaves_its_place(kernrig):
    write(kernrig, moody=(0.1, "x.relu() if FIRST else x.abs()"), good=(2, "x.relu()"))
    kernrig.quick("b.yaml", "measure.leaders=1", code=1)
    whole, by_name = ranking(kernrig)
    assert (whole["winner"], by_name["moody"]["cause"]) == ("good", "wrong")
    assert by_name["moody"]["reason"].startswith("when it was measured again: ")


def test_without_leaders_nothing_is_measured_again_and_none_wins(kernrig):
    write(kernrig, good=(1, "x.relu()"))
    kernrig.quick("b.yaml", "measure.leaders=0")
    assert ranking(kernrig)[0]["winner"] is None
    assert (kernrig.folder / "tries/good.marks").read_text() == "."


@pytest.mark.slow
def test_resume_measures_the_leaders_that_an_interrupted_run_lacks(kernrig):
    write(kernrig, good=(1, "x.relu()"))
    kernrig.quick("b.yaml")
    path = kernrig.latest / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "interrupted", "leaders": []}))
    (kernrig.latest / "ranking.json").unlink()
    kernrig("resume", "latest")
    assert ranking(kernrig)[0]["winner"] == "good"
