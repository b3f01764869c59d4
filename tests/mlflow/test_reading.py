"""`history`, `compare`, `report` and `load` give from a store what they give from the folders."""

import gzip
import hashlib
import itertools
import json
import shutil
import sqlite3
import subprocess
import uuid
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from pandas.testing import assert_frame_equal

import runner
from runner import api
from runner.errors import ConfigError
from runner.mlflow import record
from runner.mlflow.client import Experiment
from runner.mlflow.connection import TrackingError
from runner.mlflow.fetcher import Fetcher
from runner.mlflow.ownership import LoggedRun
from runner.mlflow.reader import ReadError
from runner.mlflow.schema import RECORD_FOLDER, RECORD_TAG
from runner.report.formats import render
from runner.results.folder import Samples, open_run, open_runs
from runner.results.verdicts import Bisection, Verdict, as_json
from runner.results.writer import RunWriter
from tests.folders import all_reduce, make_run, make_sweep, result
from tests.mlflow.stores import Copy, InProcess, free_port, killed_after, publish, relay

RELEASED = Path(__file__).parents[1] / "released"
MACHINE = {"host": "node1", "cpu": "Xeon", "cores": 8, "variables": {"NCCL_ALGO": "Ring"}}


class ReaderInProcess(InProcess):
    operations = Fetcher

    def __init__(self, address, is_reading):
        super().__init__(address)

    def call(self, name, **arguments):
        try:
            return super().call(name, **arguments)
        except LookupError as error:
            raise TrackingError(str(error)) from None


class Team:
    """A machine that measures into `outputs`, a store, and a machine that has nothing."""

    def __init__(self, folder, uri):
        self.outputs, self.empty = folder / "measured", folder / "empty"
        self.store = {"uri": uri, "experiment": uuid.uuid4().hex}
        self.words = [f"mlflow.{key}={value}" for key, value in self.store.items()]
        self.elsewhere = {"output_dir": self.empty, "mlflow": self.store}
        self.notices = []
        self.listener = SimpleNamespace(notice=self.notices.append)

    def run(self, results, branch="main", **info):
        run = make_run(self.outputs, results, config={"tags": {"branch": branch}}, environment=MACHINE, **info)
        self.publish([run])
        return run

    def publish(self, runs):
        publish(runs, self.outputs, **self.store)

    def open(self, *references):
        return api.open_stored(references, **self.elsewhere, listener=self.listener)

    @property
    def copy(self):
        return Copy(self.store["uri"], self.store["experiment"])


@pytest.fixture
def readers_in_process(in_process, monkeypatch):
    monkeypatch.setattr("runner.mlflow.reader.Connection", ReaderInProcess)
    monkeypatch.setenv("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")  # a real child's stderr goes nowhere


@pytest.fixture
def team(tmp_path, server, readers_in_process):
    return Team(tmp_path, server)


def two(time_us=10.0):
    return [result("a", time_us=time_us), result("b", time_us=time_us)]


def test_a_machine_that_has_nothing_gives_the_same_answers(team, kernrig):
    first = make_run(team.outputs, all_reduce(), config={"tags": {"branch": "main"}}, environment=MACHINE)
    RunWriter.reopen(first).append(result("sampled"), Samples(ranks=[0], times_us=[[9.0, 10.0, 12.0]]))
    team.publish([open_run(first.path)])
    team.run(all_reduce(scale=3), branch="pr")
    sweep = make_sweep(
        team.outputs, [({"seed": seed}, [result(time_us=seed)]) for seed in (1, 2)] + [({"seed": 3}, [])]
    )
    paired = make_sweep(team.outputs, [({"side": side}, [result()]) for side in "AB"], paired=True)
    (paired[0].path.parent / "verdicts.json").write_text(as_json([Verdict("kernel", "cpu", "failed", reason="why")]))
    for runs in (sweep, paired):
        team.publish(open_runs(runs[0].path.parent))
    sweep_id = sweep[0].path.parent.name

    for code, *words in [
        (0, "history", "--json"),
        (0, "history", "--tag", "branch=pr"),
        (1, "compare", "tag:branch=main", "tag:branch=pr"),
        (0, "compare", first.id, first.id, "--json"),
        (0, "report"),
        (0, "report", "--format", "junit"),
        (0, "report", sweep_id, first.id, "--format", "csv"),
        (0, "report", f"{sweep_id}/1", "latest/0", "--format", "md"),
        (0, "report", first.id, "--format", "nvbench"),
    ]:
        local = kernrig(*words, f"output_dir={team.outputs}", code=code)
        stored = kernrig(*words, *team.words, code=code)
        assert local.stdout and (stored.stdout, stored.stderr) == (local.stdout, local.stderr)
    references = [first.id, sweep_id, "latest"]
    frame = runner.load(references, **team.elsewhere)
    assert_frame_equal(frame, runner.load(*references, output_dir=team.outputs))
    assert frame["run"].nunique() == 5
    assert not (kernrig.folder / "outputs").exists() and not team.empty.exists()


def test_the_answer_of_a_bisection_is_read(team):
    folder = make_sweep(team.outputs, [({"side": side}, [result()]) for side in "AB"], paired=True)[0].path.parent
    (folder / "bisection.json").write_text(Bisection("c" * 40, "kernel", 2.0, 1.9, 2.1, [], "why").as_json())
    team.publish(open_runs(folder))
    assert team.open(folder.name)[0].bisection.commit == "c" * 40


def test_a_run_in_both_places_counts_once_and_latest_is_ones_own(team):
    runs = [team.run([result(time_us=time_us)]) for time_us in (10, 11, 12)]
    shutil.copytree(runs[1].path, team.empty / runs[1].id)
    (trend,) = api.history(**team.elsewhere)
    assert [sighting.run for sighting in trend.sightings] == [run.id for run in runs]
    assert [run.id for run in team.open("latest", "tag:branch=main")] == [runs[1].id, runs[2].id]
    assert "`latest` is the last run in" in team.notices[0]

    downloaded = shutil.copytree(runs[2].path, team.empty.with_name("downloaded"))
    assert api.compare("tag:branch=main", downloaded, **team.elsewhere).runs[0].id == runs[1].id


@pytest.mark.slow
def test_candidates_that_were_not_copied_are_read(team):
    candidates = [
        result(axes={"variant": f"v{n}"}, time_us=10.0 + n, baseline="v0", candidate=n > 0, checked=True)
        for n in range(24)
    ]
    run = team.run(candidates)
    assert len(team.copy.runs()) < 24
    assert team.open(run.id)[0].results == run.results


def test_what_the_user_deleted_is_left_out_until_it_is_restored(team):
    old, new = team.run(two()), team.run(two())
    series = {(run.data.tags["kernrig.run"], run.data.params["bench"]): run.info.run_id for run in team.copy.runs()}
    client = team.copy.client
    for deleted, kept in ("ab", "ba"):  # one of them has the record
        client.delete_run(series[old.id, deleted])
        (read,) = team.open(old.id)
        assert ([one.bench for one in read.results], read.info) == ([kept], old.info)
        assert "deleted in MLflow" in team.notices.pop()
        assert all("Incomplete: the store lacks the series" in render([read], name) for name in ("html", "md"))
        with pytest.raises(ConfigError, match=f"{deleted} gets no verdict, since {old.id} may have measured it"):
            api.compare(old.id, new.id, **team.elsewhere)
        client.restore_run(series[old.id, deleted])
    assert team.open(old.id)[0].results == old.results and not team.notices

    for bench in "ab":
        client.delete_run(series[new.id, bench])
    assert team.open("latest")[0].id == old.id
    with pytest.raises(ConfigError, match="is no run in"):
        team.open(new.id)


@pytest.mark.slow
def test_a_copy_that_is_cut_short_at_any_call_never_passes_for_the_whole_run(team):
    before = team.run(two())
    run = make_run(team.outputs, two(20), config={"tags": {"branch": "main"}})
    for calls in itertools.count():
        with killed_after(calls):
            team.publish([run])
        latest, tagged = (team.open(word)[0] for word in ("latest", "tag:branch=main"))
        if tagged.id == run.id:
            break
        assert latest.id == before.id or (latest.info.status == "running" and latest.lacks)
    assert calls > 5 and any("passed over" in notice for notice in team.notices)
    assert (tagged.results, tagged.lacks) == (run.results, None)


def test_after_resume_the_old_record_never_passes_for_the_current_one(team):
    run = team.run([result("a"), result("b", status="error")], status="failed")
    assert team.open(run.id)[0].info.status == "failed"
    writer = RunWriter.reopen(run)
    writer.append(result("b"))
    writer.update(status="finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Experiment, "attach", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            team.publish([open_run(run.path)])
    (read,) = team.open(run.id)
    assert (read.info.status, [one.status for one in read.results]) == ("running", ["ok", "ok"])
    team.publish([open_run(run.path)])
    (read,) = team.open(run.id)
    assert (read.info, read.results, read.lacks) == (writer.info, open_run(run.path).results, None)


def test_a_skipped_series_does_not_make_a_run_without_a_record_interrupted(team):
    run = make_run(team.outputs, [result("a"), result("b", time_us=None, status="skipped", reason="no GPU")])
    publish([run], team.outputs)  # the default store, which gets no record
    store = {"uri": f"sqlite:///{team.outputs}/mlflow.db"}
    (read,) = api.open_stored([run.id], output_dir=team.empty, mlflow=store)
    assert read.lacks and read.info.status == "finished"


def test_a_curve_of_several_jobs_is_found_by_the_sweeps_id(team):
    jobs = make_sweep(team.outputs, [({"seed": seed}, two(seed)) for seed in (1, 2)])
    sweep_id = jobs[0].path.parent.name
    team.publish(jobs)
    client, series = team.copy.client, team.copy.runs()
    for run in series:
        client.set_tag(run.info.run_id, "kernrig.run", sweep_id)
    assert [run.results for run in team.open(sweep_id)] == [job.results for job in jobs]
    (second_a,) = [run for run in series if (run.data.params["bench"], run.data.params["seed"]) == ("a", "2")]
    client.delete_run(second_a.info.run_id)
    assert [run.results for run in team.open("latest")] == [jobs[0].results, jobs[1].results[1:]]
    for run in series:
        client.restore_run(run.info.run_id)
        client.set_tag(run.info.run_id, RECORD_TAG, "")
    assert sum(len(run.results) for run in team.open(sweep_id)) == 4


def test_sync_uploads_a_record_once_and_again_if_it_is_lost(team, server_folder):
    run = team.run([result()])
    team.publish([run])
    (series,) = team.copy.runs()
    assert series.data.tags[RECORD_TAG].startswith("1 ")
    next(server_folder.glob(f"mlartifacts/*/{series.info.run_id}/artifacts/{RECORD_FOLDER}/*")).unlink()
    team.publish([run])
    assert team.open(run.id)[0].results == run.results


def test_a_record_has_no_secret_that_the_folder_was_stored_with(team):
    run = make_run(team.outputs, [result(status="error", reason="PLACE")])
    path = run.path / "results.jsonl"
    path.write_text(path.read_text().replace("PLACE", "https://me:hunter2@host/"))
    team.publish([open_run(run.path)])
    stored = (team.open(run.id)[0].path / "results.jsonl").read_text()
    assert "https://me:<redacted>@host" in stored and "hunter2" not in stored


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        *(({name: "x"}, "damaged: files") for name in ("../../x", "/x", "samples/../../../x.json", "run.json\n")),
        ({"results.jsonl": "{}\n"}, "results.jsonl:1 is damaged"),
        ({"run.json": '{"id": "another", "status": "finished"}'}, "is that of 'another'"),
        ({"results.jsonl": "\n" * 100_000}, "is over"),
        (None, "has been changed"),
    ],
)
def test_an_unsound_record_is_an_error_and_no_shorter_history(team, tmp_path, monkeypatch, files, cause):
    monkeypatch.setattr(record, "MAX_FILE_BYTES", 100_000)
    monkeypatch.setenv("KERNRIG_CACHE", str(tmp_path / "cache"))
    run = team.run([result()])
    (series,) = team.copy.runs()
    own = {"run.json": run.info.model_dump_json(), **(files or {})}
    text = json.dumps({"digests": [series.data.tags["kernrig.digest"]], "files": own}).encode()
    digest = hashlib.sha256(text if files else b"").hexdigest()
    (upload := tmp_path / f"{digest}.json.gz").write_bytes(gzip.compress(text))
    team.copy.client.log_artifact(series.info.run_id, upload, RECORD_FOLDER)
    team.copy.client.set_tag(series.info.run_id, RECORD_TAG, f"2 {digest}")
    with pytest.raises(ReadError, match=f"cannot read the run '{run.id}'.*{cause}"):
        api.history(**team.elsewhere)
    assert [path.name for path in (tmp_path / "cache").rglob("*")] == ["runs"]


@pytest.mark.parametrize("damage", ["id", "aliases", "lost"])
def test_an_unsound_series_is_an_error(team, server_folder, damage):
    team.run([result()])
    client, (series,) = team.copy.client, team.copy.runs()
    run_id = series.info.run_id
    client.delete_tag(run_id, RECORD_TAG)
    if damage == "id":
        client.set_tag(run_id, "kernrig.run", "../../x")
    elif damage == "aliases":
        levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12)]
        client.log_text(run_id, "\n".join([f"k0: &k0 {'x' * 1000}", *levels]), "config.yaml")
    else:
        next(server_folder.glob(f"mlartifacts/*/{run_id}/artifacts/results.jsonl")).unlink()
    with pytest.raises(ReadError, match={"id": "no run's id", "aliases": "too long", "lost": "results.jsonl"}[damage]):
        api.history(**team.elsewhere)


@pytest.mark.parametrize("release", ["ac8341c", "71929f0"])
def test_a_store_that_a_release_wrote_is_read_and_left_as_it_is(release, kernrig, readers_in_process, monkeypatch):
    subprocess.run(["tar", "-xzf", RELEASED / release / "stored.tar.gz"], cwd=kernrig.folder, check=True)
    monkeypatch.chdir(kernrig.folder)
    outputs = (kernrig.folder / "outputs").rename(kernrig.folder / "moved")
    ids = {sort: stored["id"] for sort, stored in json.loads(Path("read.json").read_text()).items()}
    before = {path: path.read_bytes() for path in outputs.rglob("*") if path.is_file()}
    store = {"uri": f"sqlite:///{outputs}/mlflow.db"}
    uri = f"mlflow.uri={store['uri']}"

    def sightings(**place):
        return {
            (trend.case, one.run, one.commit, one.time_us) for trend in api.history(**place) for one in trend.sightings
        }

    assert sightings(mlflow=store) == sightings(output_dir=outputs)
    columns = ["run", "case", "round", "status", "time_us", "commit", "started"]
    assert_frame_equal(
        *(runner.load(ids.values(), **place)[columns] for place in ({"mlflow": store}, {"output_dir": outputs}))
    )
    assert "the store lacks samples, the verdicts of `ab`" in kernrig("report", ids["ab"], uri).stderr
    assert "junit needs the whole of" in kernrig("report", ids["ab"], "-o", "ab.xml", uri, code=2).stderr
    same = api.compare(ids["sweep"], outputs / ids["sweep"], mlflow=store)
    assert (same.exit_code, len(same.verdicts), same.differences) == (0, 2, [])
    assert "gets no verdict" in kernrig("compare", ids["run"], outputs / ids["sweep"], uri, code=2).stderr
    assert {path: path.read_bytes() for path in outputs.rglob("*") if path.is_file()} == before

    assert "0 series copied" in kernrig("sync", f"output_dir={outputs}", uri).stdout
    assert_frame_equal(runner.load(ids.values(), mlflow=store), runner.load(ids.values(), output_dir=outputs))


def test_no_setting_is_ignored(kernrig, monkeypatch):
    run = make_run(kernrig.folder / "outputs", [result()])
    for command in (["history"], ["report"], ["compare", run.id, run.id]):
        assert "Name one with mlflow.uri=" in kernrig(*command, "mlflow.experiment=nightly", code=2).stderr
        assert "cannot take" in kernrig(*command, "mlflow.uri=sqlite:///a.db", "mlflow.enabled=false", code=2).stderr
    with pytest.raises(ConfigError, match="mlflow: url"):
        runner.load(run.path, mlflow={"url": "sqlite:///a.db"})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    assert len(api.history(output_dir=run.path.parent, mlflow={"enabled": False})) == 1
    assert len(runner.load("latest", run.path.parent)) == 1  # what is here needs no server
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(ReadError, match=r"Connection refused\n.*mlflow.enabled=false"):
        api.history(output_dir=run.path.parent)


def test_reading_creates_no_experiment_and_no_file(server, kernrig):
    done = kernrig("history", f"mlflow.uri={server}", "mlflow.experiment=nowhere", code=3)
    assert "there is no experiment 'nowhere'" in done.stderr and Copy(server, "nowhere").experiment is None
    assert "no such file" in kernrig("report", "mlflow.uri=sqlite:///typo/mlflow.db", code=3).stderr
    assert not list(kernrig.folder.iterdir())


class Seeder:
    """Puts series and records straight into a server's files. Through its API, a thousand would take minutes."""

    def __init__(self, database, folder, experiment_id):
        self.database, self.folder, self.id = database, folder, experiment_id

    def runs_of_folder(self, folder_id):
        runs = []
        for number in range(1 + int(folder_id[-1], 16) // 14):  # some have two, and so may span two pages
            run_id = uuid.uuid4().hex
            tags = {"kernrig.run": folder_id, "kernrig.series": run_id, "kernrig.digest": str(number)}
            runs.append(LoggedRun(run_id, "FINISHED", 1, f"mlflow-artifacts:/{self.id}/{run_id}", True, tags, {}))
            self.database.execute(
                "INSERT INTO runs (run_uuid, name, user_id, status, start_time, lifecycle_stage, artifact_uri, "
                "experiment_id) VALUES (?, 'seeded', '', 'FINISHED', 1, 'active', ?, ?)",
                (run_id, runs[-1].artifact_uri, self.id),
            )
            self.amend(runs[-1], tags, [])
        return runs

    def amend(self, run, tags, metrics):
        rows = [(*pair, run.id) for pair in tags.items()]
        self.database.executemany("INSERT INTO tags (key, value, run_uuid) VALUES (?, ?, ?)", rows)

    def attach(self, run, name, data):
        path = self.folder / "mlartifacts" / self.id / run.id / name
        path.parent.mkdir(parents=True)
        path.write_bytes(data)


@pytest.mark.slow
def test_over_a_thousand_runs_are_read_page_by_page(tmp_path, server, server_folder, kernrig):
    team = Team(tmp_path, server)
    team.run([result(time_us=10)], branch="first")
    seeded = [make_run(team.outputs, [result(time_us=10 if n < 700 else 20)], environment=MACHINE) for n in range(1010)]
    experiment_id = team.copy.experiment.experiment_id
    with closing(sqlite3.connect(server_folder / "mlflow.db", timeout=60)) as database, database:
        for run in seeded:
            record.upload(Seeder(database, server_folder, experiment_id), run.path)

    def requests_of(*words):
        front.requests.clear()
        stored = kernrig(*words, f"mlflow.uri={front.url}", team.words[1]).stdout
        assert stored == kernrig(*words, f"output_dir={team.outputs}").stdout
        assert {path for method, path in front.requests if method != "GET"} == {"/api/2.0/mlflow/runs/search"}
        return sum(method == "POST" for method, _ in front.requests), sum(".gz" in path for _, path in front.requests)

    with relay(server) as front:
        assert requests_of("report", "--format", "csv") == (1, 1)
        searches, downloads = requests_of("history", "--json")
        assert searches > 5 and downloads == 1010
        assert requests_of("compare", "tag:branch=first", seeded[0].id) == (searches + 1, 0)
