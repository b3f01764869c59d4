"""What a user does in MLflow outlives every copy that kernrig makes, also one that is cut short."""

import itertools
import random
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from runner.mlflow.figures import figures_of
from runner.mlflow.layout import build_entry
from runner.mlflow.schema import AWAITS_RECORD_TAG, RECORD_FOLDER, RECORD_TAG
from runner.report.plots import series_plot
from runner.results.folder import open_run
from runner.results.series import gather_series
from runner.results.writer import RunWriter
from tests.folders import make_run, result
from tests.mlflow.stores import Copy, killed_after, publish

NOTE, NAME, COLOUR, VIEW = "mlflow.note.content", "mlflow.runName", "mlflow.runColor", "mlflow.sharedViewState."
CONFIG = {"tags": {"team": "a", "pr": "1"}, "bench": {"kernel": {"description": "A kernel. " * 9}}}
ALL = 3  # deleted runs too

pytestmark = pytest.mark.usefixtures("in_process")


@dataclass
class Work:
    """What the user has done to the series. A tag that was removed is None."""

    tags: dict = field(default_factory=dict)
    params: dict = field(default_factory=dict)
    points: set = field(default_factory=set)
    files: dict = field(default_factory=dict)


class World:
    """A run of one series, its experiment, and a user who works in that."""

    def __init__(self, outputs, uri):
        self.outputs, self.settings = outputs, {"uri": uri, "experiment": uuid.uuid4().hex}
        self.numbers, self.work = itertools.count(1), Work()
        self.path = make_run(outputs, [], config=CONFIG).path
        self.measure(1)
        self.measure(2, "error")
        self.sync()
        self.copy = Copy(uri or outputs, self.settings["experiment"])
        self.client = self.copy.client

    def measure(self, n, status="ok", **fields):
        number = next(self.numbers)
        log = f"logs/{number}.log"
        (self.path / log).write_text("words")
        reason = None if status == "ok" else f"reason {number}"
        fields = {"x": "n", "series_length": 2, "status": status, "reason": reason, "files": [log], **fields}
        method = {"timer": "host"} if number % 2 else {}
        RunWriter.reopen(open_run(self.path)).append(result("kernel", {"n": n}, number, method=method, **fields))

    def move(self):
        """As `resume --failed` does on another host."""
        before, host = open_run(self.path).results[0].host, f"node-{next(self.numbers)}"
        for n in (1, 2):
            self.measure(n, host=host, replaces_host=before)

    def sync(self, requests=None):
        """Whether it came to its end."""
        run = open_run(self.path)
        with killed_after(requests):
            self.link = publish([run], self.outputs, **self.settings)
            return True
        return False

    def runs(self, view=1):
        runs = self.client.search_runs([self.copy.experiment.experiment_id], run_view_type=view)
        return {run.info.run_id: run for run in runs}

    def tag(self, run_id, name, value):
        if value is not None:
            self.client.set_tag(run_id, name, value)
        elif name in self.client.get_run(run_id).data.tags:
            self.client.delete_tag(run_id, name)
        else:
            return
        self.work.tags[name] = value

    def attach(self, run_id, kind):
        number = next(self.numbers)
        if kind == "param":
            self.work.params[f"p{number}"] = str(number)
            self.client.log_param(run_id, f"p{number}", number)
        elif kind == "metric":
            for name in ("mine", "time_us"):
                self.work.points.add((name, -number, -number))
                self.client.log_metric(run_id, name, -number, step=-number)
        else:
            self.work.files[f"logs/mine {number}.txt"] = str(number)
            self.client.log_text(run_id, str(number), f"logs/mine {number}.txt")

    def work_on_everything(self, run_id):
        tags = {NOTE: "mine", NAME: "mine", COLOUR: "#010203", "added": "1", "team": "b", "pr": None}
        for name, value in tags.items():
            self.tag(run_id, name, value)
        for kind in ("param", "metric", "file"):
            self.attach(run_id, kind)

    def check(self, run_id):
        """The MLflow run has what a first copy of the folder would have, under the user's work, and nothing else."""
        stored, run, work = open_run(self.path), self.client.get_run(run_id), self.work
        (figures,) = figures_of(stored, gather_series(stored.results))
        entry = build_entry(figures, "", series_plot(figures.series))
        assert run.info.status == entry["status"]
        dressed = {NAME, COLOUR, "kernrig.name", "kernrig.colour", RECORD_TAG, AWAITS_RECORD_TAG} - work.tags.keys()
        tags = {name: value for name, value in (entry["tags"] | work.tags).items() if value is not None}
        assert without(run.data.tags, dressed) == without(tags, dressed)
        assert run.info.run_name == work.tags.get(NAME, run.data.tags["kernrig.name"])
        assert run.data.params == entry["params"] | work.params
        points = [point for name in run.data.metrics for point in self.client.get_metric_history(run_id, name)]
        assert sorted((one.key, one.value, one.step) for one in points) == sorted({*entry["metrics"], *work.points})
        names = {*self.copy.artifacts(run), *self.copy.artifacts(run, "logs")} - {"logs", RECORD_FOLDER}
        assert names == entry["texts"].keys() | work.files.keys()
        for name, text in (work.files | {"results.jsonl": entry["texts"]["results.jsonl"]}).items():
            with TemporaryDirectory() as folder:
                assert Path(self.client.download_artifacts(run_id, name, folder)).read_text() == text


def without(tags, names):
    return {name: value for name, value in tags.items() if name not in names}


@pytest.fixture
def make_world(outputs, request):
    def make(store="embedded"):
        return World(outputs, request.getfixturevalue("server") if store == "server" else None)

    return make


def play(world, rng, steps):
    """The user sees what a kill leaves, and works on the newest run of the series that is in view."""
    known = list(world.runs())
    deleted, restored, is_settled = [], {}, True
    for step in range(steps + 1):
        action = rng.choice(["tag", "tag", "attach", "measure", "measure", "move", "kill", "kill", "sync", "delete"])
        action = "sync" if step == steps else rng.choice([action] * 6 + ["restore"])
        active = [run_id for run_id in known if run_id in world.runs() and run_id not in restored]
        if action == "tag" and active:
            name, number = rng.choice([NOTE, NAME, COLOUR, "team", "pr", "added"]), next(world.numbers)
            removes = name not in (NAME, COLOUR) and is_settled and rng.random() < 0.3
            world.tag(active[-1], name, None if removes else f"#{number:06}")
        elif action == "attach" and active:
            world.attach(rng.choice(active), rng.choice(["param", "metric", "file"]))
        elif action == "measure":
            host = open_run(world.path).results[0].host
            world.measure(rng.choice([1, 2]), rng.choice(["ok", "error"]), host=host)
        elif action == "move":
            world.move()
        elif action == "delete" and deleted:
            for run_id in deleted:
                world.client.restore_run(run_id)
            deleted = []
        elif action == "delete":
            for run_id in (deleted := active):
                world.client.delete_run(run_id)
        elif action == "restore" and is_settled and not deleted:
            for run_id in [run_id for run_id in known if run_id not in world.runs()][-1:]:
                world.client.restore_run(run_id)
                restored[run_id] = world.client.get_run(run_id).to_dictionary()
        elif action in ("kill", "sync"):
            is_settled = world.sync(rng.randrange(30) if action == "kill" else None)
            known += [run_id for run_id in world.runs(ALL) if run_id not in known]
            now = world.runs()
            assert {run_id: world.client.get_run(run_id).to_dictionary() for run_id in restored} == restored
            if deleted:
                assert now.keys() == restored.keys()
            elif is_settled:
                (shown,) = now.keys() - restored.keys()
                world.check(shown)


@pytest.mark.parametrize(
    ("store", "seed"),
    [
        *(("embedded", seed) for seed in range(7)),
        *(("server", seed) for seed in range(7, 8)),
        *(pytest.param(("embedded", "server")[seed % 2], seed, marks=pytest.mark.slow) for seed in range(8, 16)),
    ],
)
def test_any_sequence_of_the_users_actions_and_copies_keeps_the_users_work(make_world, store, seed):
    play(make_world(store), random.Random(seed), steps=30)


@pytest.mark.slow
def test_a_copy_may_be_killed_before_any_request(make_world):
    world = make_world()
    world.work_on_everything(*world.runs())
    for requests in itertools.count():
        world.measure(2, ("ok", "error")[requests % 2])
        has_ended = world.sync(requests)
        world.sync()
        (shown,) = world.runs()
        world.check(shown)
        if has_ended:
            break
    assert requests > 20


@pytest.mark.cold
def test_datasets_models_and_child_runs_follow_the_series(make_world, kernrig):
    from mlflow.entities import Dataset, DatasetInput, LoggedModelOutput

    world = make_world()
    (old,), client, experiment = world.runs(), world.client, world.copy.experiment.experiment_id
    model = client.create_logged_model(experiment).model_id
    client.log_inputs(old, [DatasetInput(Dataset("shapes", "1", "local", "{}"), [])])
    client.log_outputs(old, [LoggedModelOutput(model, 0)])
    child = client.create_run(experiment, tags={"mlflow.parentRunId": old}).info.run_id
    world.measure(2)
    kernrig("sync", f"mlflow.experiment={world.settings['experiment']}")
    new = client.get_run(client.get_run(child).data.tags["mlflow.parentRunId"])
    assert world.runs().keys() == {new.info.run_id, child} and new.info.run_id != old
    assert [one.dataset.name for one in new.inputs.dataset_inputs] == ["shapes"]
    assert [one.model_id for one in new.outputs.model_outputs] == [model]


def half_replace(world, is_marked=False):
    """Gives the old run and the new one, at the first moment when both exist, or when the old one has its mark."""
    (old,) = world.runs()
    world.measure(2)
    requests = itertools.count()
    while len(runs := world.runs()) < 2 or is_marked != ("kernrig.replaced_by" in runs[old].data.tags):
        assert not world.sync(next(requests))
    return old, *(runs.keys() - {old})


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("deleted", [[0], [1], [0, 1]])
def test_of_the_two_runs_that_a_kill_left_it_takes_both_to_delete_the_series(make_world, deleted, is_marked):
    world = make_world()
    world.work_on_everything(*world.runs())
    pair = half_replace(world, is_marked)
    for which in deleted:
        world.client.delete_run(pair[which])
    world.sync()
    assert len(world.runs()) == 2 - len(deleted)
    for shown in world.runs():
        world.check(shown)


@pytest.mark.parametrize(("left", "kept"), [("the wh", "the whole"), ("newer", "newer")])
def test_a_file_that_a_kill_cut_short_is_completed_and_a_newer_one_is_kept(make_world, left, kept):
    world = make_world()
    for run_id, text in zip(half_replace(world), ("the whole", left), strict=True):
        world.client.log_text(run_id, text, "mine.txt")
    world.work.files["mine.txt"] = kept
    world.sync()
    world.check(*world.runs())


def test_a_replaced_run_that_the_user_restores_says_that_it_is_old(make_world):
    world = make_world()
    old, new = half_replace(world)
    world.sync()
    world.client.restore_run(old)
    world.sync()
    names = {run_id: run.info.run_name.startswith("(old) ") for run_id, run in world.runs().items()}
    assert names == {old: True, new: False}


def test_a_series_that_moved_in_two_steps_is_one_run_with_the_work_of_both(make_world):
    world = make_world()
    world.work_on_everything(*world.runs())
    world.measure(2, host="node2", replaces_host="node1")
    world.sync()
    by_host = {run.data.params["host"]: run for run in world.runs().values()}
    assert (by_host["node1"].data.tags["added"], by_host["node2"].data.tags.get("added")) == ("1", None)
    world.tag(by_host["node2"].info.run_id, "second", "2")
    world.measure(1, host="node2", replaces_host="node1")
    world.sync()
    (shown,) = world.runs()
    world.check(shown)


@pytest.mark.parametrize("note", ["kernrig's", "extended", "removed"])
def test_a_note_from_before_notes_had_a_hash_is_told_by_its_text(make_world, note):
    world = make_world()
    ((old, run),) = world.runs().items()
    for name in ("kernrig.note", "kernrig.colour"):
        world.client.delete_tag(old, name)
    if note != "kernrig's":
        world.tag(old, NOTE, f"{run.data.tags[NOTE]}\n    flaky" if note == "extended" else None)
    world.measure(2)
    world.sync()
    world.check(*world.runs())


def test_the_experiment_keeps_its_note_and_the_views_that_the_user_saved_or_changed(make_world, monkeypatch):
    monkeypatch.setattr("runner.mlflow.saved_views._KEPT_VIEWS", 1)
    world = make_world()
    experiment = world.copy.experiment
    (ours,) = [name for name in experiment.tags if name.startswith(VIEW)]
    users = {ours: '{"orderByAsc": false}', f"{VIEW}kernrig-mine": "{}", NOTE: "mine", "team": "b"}
    for name, value in users.items():
        world.client.set_experiment_tag(experiment.experiment_id, name, value)
    world.sync()
    for _ in range(3):
        world.path = make_run(world.outputs, [result()]).path
        world.sync()
    tags = world.client.get_experiment(experiment.experiment_id).tags
    assert tags.items() >= users.items()
    added = [name.removeprefix(VIEW) for name in tags.keys() - users.keys() if name.startswith(VIEW)]
    assert len(added) == 2 and any(f"={key}&" in world.link for key in added)


def test_two_lines_keep_one_colour_if_the_user_gave_it_to_both(outputs):
    run = make_run(outputs, [result(name) for name in "abc"])
    publish([run], outputs)
    copy = Copy(outputs)
    first, *others = copy.runs()
    for other in others:
        copy.client.set_tag(other.info.run_id, COLOUR, first.data.tags[COLOUR])
    publish([run], outputs)
    assert [one.data.tags[COLOUR] == first.data.tags[COLOUR] for one in copy.runs()] == [False, True, True]


def test_sync_counts_the_series_that_stay_deleted(kernrig, outputs):
    publish([make_run(outputs, [result("a"), result("b")])], outputs)
    copy = Copy(outputs)
    copy.client.delete_run(copy.runs()[0].info.run_id)
    assert "0 series copied, 1 left deleted" in kernrig("sync").stdout
    assert [run.data.params["bench"] for run in copy.runs()] == ["b"]
