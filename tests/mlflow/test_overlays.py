"""Opening a view never spoils another."""

import random

import pytest

from runner.results.writer import RunWriter
from tests.folders import make_run, result
from tests.mlflow.stores import Copy, publish

pytestmark = pytest.mark.usefixtures("in_process")


def looks(outputs):
    """The name and colour of each series, by its run's id and its benchmark."""
    return {
        (run.data.tags["kernrig.run"], run.data.params["bench"]): (run.info.run_name, run.data.tags["mlflow.runColor"])
        for run in Copy(outputs).runs()
    }


def test_sync_a_resume_and_a_later_overlay_leave_an_overlay_as_it_was(outputs):
    a, b, c = (make_run(outputs, [result()], config={"tags": {"pr": name}}) for name in "abc")
    publish([c], outputs)
    publish([a, b], outputs)
    before = {key: look for key, look in looks(outputs).items() if key[0] != c.id}
    writer = RunWriter.reopen(b)
    writer.append(result(time_us=5))
    for runs in ([a], [writer.snapshot()], [c, a], [c, writer.snapshot()]):
        publish(runs, outputs)
        assert looks(outputs).items() >= before.items()
    assert sorted(name.split()[0] for name, _ in before.values()) == ["pr=a", "pr=b"]


def test_an_overlay_of_an_earlier_release_keeps_its_words(outputs):
    runs = [make_run(outputs, [result()], config={"tags": {"pr": name}}) for name in "ab"]
    publish(runs, outputs)
    copy, before = Copy(outputs), looks(outputs)
    for run in copy.runs():
        copy.client.delete_tag(run.info.run_id, "overlay.words")
    publish(runs[:1], outputs)
    assert looks(outputs) == before


@pytest.mark.parametrize("seed", range(3))
def test_every_view_ever_opened_keeps_distinct_colours_and_the_words_that_it_needs(outputs, seed):
    rng = random.Random(seed)
    runs = [
        make_run(outputs, [result(name) for name in "xy"[: rng.choice([1, 2])]], config={"tags": tags})
        for tags in ({"pr": str(number % 2), "card": str(number // 2)} for number in range(5))
    ]
    opened = []
    for _ in range(8):
        view = rng.sample(runs, rng.choice([1, 2, 2, 3]))
        publish(view, outputs)
        now = looks(outputs)
        words = {
            key: set(now[key][0].rpartition(" · ")[0].split()) for key in now if key[0] in {run.id for run in view}
        }
        opened.append(words)
        for earlier in opened:
            assert len({now[key][1] for key in earlier}) == len(earlier)
            assert all(earlier[key] <= set(now[key][0].rpartition(" #")[0].split()) for key in earlier)
