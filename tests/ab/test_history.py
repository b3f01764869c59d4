"""`history` over real repositories, and the runs of `git:REV` and `git:A..B` that fill it in."""

import itertools
import json
import random

import pytest

import runner
from runner import api
from runner.errors import ConfigError
from runner.stats.ancestry import Ancestry
from tests.folders import make_run, result
from tests.support.repositories import git


class Project:
    """A repository, and runs with made-up times beside it."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys, self._seconds = folder, capsys, itertools.count()
        git(folder, "init", "--initial-branch=main")

    def commit(self, subject="A change"):
        date = f"--date={10**9 + next(self._seconds)}"  # or two branches would get the same commits
        git(self.folder, "commit", "--allow-empty", "--allow-empty-message", f"--message={subject}", date)
        return git(self.folder, "rev-parse", "HEAD")

    def store(self, time_us, commit, dirty=False):
        """Store a run. It has failed if it has no time."""
        fields = {"method": {"timer": "host"}} if time_us else {"status": "error", "reason": "it broke\nbadly"}
        environment = {"git_commit": commit, "git_dirty": dirty}
        return make_run(self.folder / "outputs", [result(time_us=time_us, **fields)], environment=environment).id

    def grow(self, *times_us):
        """Make a commit for each time, and store its run."""
        commits = [self.commit() for _ in times_us]
        for time_us, commit in zip(times_us, commits, strict=True):
            self.store(time_us, commit)
        return commits

    def history(self, *words):
        """The JSON, and all that the terminal shows."""
        self._capsys.readouterr()
        runner.run("history", f"output_dir={self.folder / 'outputs'}", "-o", self.folder / "h.json", *words)
        return json.loads((self.folder / "h.json").read_text()), "".join(self._capsys.readouterr())


@pytest.fixture
def project(kernrig, capsys):
    return Project(kernrig.folder, capsys)


def test_branches_hold_each_commit_once_and_only_after_its_ancestors():
    for seed in range(200):
        generator, parents, ancestors = random.Random(seed), {}, {}
        for name in map(str, range(25)):
            near = list(parents)[-5:]
            parents[name] = generator.sample(near, min(len(near), generator.choice([0, 1, 1, 1, 1, 1, 2, 2, 3])))
            ancestors[name] = set(parents[name]).union(*(ancestors[parent] for parent in parents[name]))
        measured = generator.sample(list(parents), 18)
        wanted, owned = measured[:12], []
        for shared, own in Ancestry(dict.fromkeys(measured, ""), parents).branches(wanted):
            chain = shared + own
            assert set(shared) <= set(owned) and not ancestors[chain[0]] & set(wanted)
            assert all(set(chain[:place]) <= ancestors[commit] for place, commit in enumerate(chain))
            owned += own
        assert sorted(owned) == sorted(wanted)


def test_a_slow_branch_is_held_against_its_ancestors_and_never_against_main(project):
    base = project.grow(10, 10, 10, 10)
    git(project.folder, "switch", "--create", "slow")
    slow = project.grow(20, 20, 20)
    git(project.folder, "switch", "main")
    project.grow(10, 10, 10, 10)
    data, text = project.history()
    (change,) = data["changes"]
    assert (change["previous_commit"], change["commit"], change["blames"]) == (base[-1], slow[0], "commit")
    assert [line["branches_from"] for line in data["lines"]] == [None, base[-1]] and "a branch" in text

    git(project.folder, "merge", "--no-ff", "--no-edit", "slow")
    merge = git(project.folder, "rev-parse", "HEAD")
    project.store(20, merge)
    project.grow(20, 20)
    assert {(change["commit"], change["blames"]) for change in project.history()[0]["changes"]} == {
        (merge, "range"),
        (slow[0], "commit"),
    }


def test_a_change_before_a_fork_is_named_once(project):
    commits = project.grow(10, 10, 10, 10, 20)
    for name in ("a", "b"):
        git(project.folder, "switch", "--create", name, commits[-1])
        project.grow(20, 20, 20)
    assert [change["commit"] for change in project.history()[0]["changes"]] == commits[-1:]


def test_commits_that_the_repository_lacks_are_kept_apart(project):
    project.grow(10, 10, 10)
    for digit in "abcd":
        project.store(30, digit * 40)
    project.grow(10, 10, 10)
    data, text = project.history()
    assert not data["changes"] and [line["runs"] for line in data["lines"]] == [6, 4] and "kept apart" in text
    assert [change["blames"] for change in project.history("--by", "time")[0]["changes"]] == [None, None]
    with pytest.raises(ConfigError, match="use --by time"):
        project.history("--by", "commit")


def test_a_shallow_clone_is_followed_by_time(project):
    commits = project.grow(10, 10, 10, 10, 20, 20, 20, 20)
    (project.folder / ".git/shallow").write_text("".join(f"{commit}\n" for commit in commits))
    data, text = project.history()
    assert [(change["commit"], change["blames"]) for change in data["changes"]] == [(commits[4], None)]
    assert "in the order of time" in text and "no known ancestor" in text


@pytest.mark.parametrize("is_committed_later", [False, True])
def test_uncommitted_edits_blame_no_commit(project, is_committed_later):
    project.grow(10, 10, 10, 10)
    notes = project.commit("Only notes")
    edited = [project.store(20, notes, dirty=True) for _ in range(4)]
    later = project.grow(*[20 if is_committed_later else 10] * 4)
    data, text = project.history()
    expected = [(later[0], False)] if is_committed_later else [(None, True), (None, True)]
    assert [(change["commit"], change["dirty"]) for change in data["changes"]] == expected
    assert data["lines"][0]["dirty_runs"] == edited and "uncommitted edits" in text and notes[:7] not in text


def test_a_change_within_one_commit_does_not_blame_it(project):
    commit = project.commit()
    for time_us in [10] * 4 + [20] * 4:
        project.store(time_us, commit)
    data, text = project.history()
    assert data["changes"][0]["blames"] is None and "no commit is blamed" in text


@pytest.mark.parametrize(
    ("times", "doubt", "words"),
    [
        ([10, 10, 10], "few_runs", "too few runs"),
        ([10, 12, 9, 11, 8.5, 10, 11.5, 9.5], "noisy", "too noisy"),
        ([10] * 7 + [25], "unconfirmed", "it may be slower, 2.500×"),
        ([10] * 8, None, "steady"),
    ],
)
def test_what_the_runs_cannot_tell_is_said_everywhere(project, times, doubt, words):
    project.grow(*times)
    data, text = project.history("-o", project.folder / "h.html")
    assert not data["changes"] and len(data["possible_changes"]) == (doubt == "unconfirmed")
    assert (data["lines"][0]["cannot_tell"], data["lines"][0]["latest_us"]) == (doubt, times[-1])
    on_page = words.replace("slower, 2.500×", "2.5 times slower")
    for shown, said in ((text, words), ((project.folder / "h.html").read_text(), on_page)):
        assert said in shown and ("Cannot tell" in shown) == bool(doubt) and "0 changes" not in shown
        assert f"latest {times[-1]}" in shown


def test_only_the_latest_failures_are_told_of(project):
    project.grow(10, None, 10)
    assert "failed" not in project.history()[1]
    commits = project.grow(None, None)
    data, text = project.history()
    assert len(data["lines"][0]["failed_runs"]) == 2 and "last measured 10" in text
    assert "the latest 2 runs failed" in text and f'{commits[0][:12]} "A change"): error: it broke' in text


def test_a_case_that_never_had_a_time_is_told_of(project):
    project.grow(None)
    assert "the latest run failed" in project.history("-o", project.folder / "h.html")[1]


def test_a_subject_stays_text(project):
    project.grow(10, 10, 10)
    project.store(10, project.commit(""))
    subject = "<script>x</script> \x1b[2J & é"
    project.store(20, project.commit(subject))
    project.grow(20, 20, 20)
    data, text = project.history("-o", project.folder / "h.html")
    page = (project.folder / "h.html").read_text()
    assert data["changes"][0]["subject"] == subject and r"<script>x</script> \x1b[2J & é" in text
    assert "&lt;script&gt;x" in page and "<script" not in page and "\x1b" not in page


def test_clones_in_other_folders_lie_on_one_line(tmp_path):
    for top, option in (("/a/ci-1", "-O2"), ("/b", "-O2"), ("/b", "-O3")):
        bench = {"options": [f"-I{top}/include", option], "env": {"LD_LIBRARY_PATH": f"{top}/lib:/usr/lib"}}
        make_run(tmp_path, [result()], config={"bench": {"kernel": bench}}, environment={"git_folder": top})
    assert [len(trend.sightings) for trend in api.history(output_dir=tmp_path)] == [2, 1]


BENCH = "kind: python\ncall: k.py:work\nthreads: 1\nenv: {PYTHONPATH: '%s'}\nmeasure: {samples: 3, warmup: 1}\n"


def commit_files(kernrig, project, files):
    for name, text in {".gitignore": "outputs\n__pycache__\nmade.py\n", **files}.items():
        kernrig.write(name, text)
    git(kernrig.folder, "add", "--all")
    return project.commit()


def test_a_range_is_measured_past_commits_that_fail(kernrig, project, measure):
    code = "import time, made\n\ndef work():\n    time.sleep(made.SECONDS)\n"
    file = kernrig.write("b.yaml", BENCH % kernrig.folder)
    sources = ["SECONDS = 0.001", "SECONDS = 0.002", "broken", "", "SECONDS = None", "", "SECONDS = 0.03"]
    commits = [commit_files(kernrig, project, {"k.py": code, "source": text, "stamp": ""}) for text in sources]
    kernrig.write("k.py", "raise SystemExit('the working tree')")
    build = "grep -q SECONDS source && cp source made.py && echo built > stamp"
    finished = measure(f"git:{commits[0]}..main", file, "--steps", "4", "--build", build, code=1)
    facts = [(run.info.environment["git_commit"], run.info.environment["git_dirty"]) for run in finished.runs]
    assert facts == [(commit, False) for commit in commits[::2]]
    assert [result.status for result in finished.results] == ["ok", "error", "error", "ok"]
    assert "--build exited with 1" in finished.results[1].reason
    (trend,) = api.history(output_dir=finished.path.parent)
    assert [sighting.commit for sighting in trend.sightings] == commits[::6] and trend.sightings[1].time_us >= 30_000
    with pytest.raises(ConfigError, match="cannot be resumed"):
        api.resume(finished)


def test_a_revision_lies_on_the_line_of_the_working_tree(kernrig, project, measure):
    file = kernrig.write("b.yaml", BENCH % kernrig.folder)
    code = "import time\n\ndef work():\n    time.sleep({})\n"
    old, new = (commit_files(kernrig, project, {"k.py": code.format(seconds)}) for seconds in (0.03, 0.0001))
    measure(file)
    finished = measure("git:HEAD~", file)
    assert (finished.path / "run.json").is_file()
    (trend,) = api.history(output_dir=finished.path.parent)
    assert [sighting.commit for sighting in trend.sightings] == [old, new] and trend.sightings[0].time_us >= 30_000


def test_a_range_follows_the_first_parents_that_have_its_start(project, kernrig, measure):
    file = kernrig.write("b.yaml", BENCH % kernrig.folder)
    commit_files(kernrig, project, {"k.py": "def work(): pass"})
    git(project.folder, "switch", "--create", "side")
    start, _ = project.commit("One"), project.commit("Two")
    git(project.folder, "switch", "main")
    project.commit("Three")
    git(project.folder, "merge", "--no-edit", "side")
    finished = measure(f"git:{start}..", file, "--steps", "9")
    commits = [run.info.environment["git_commit"] for run in finished.runs]
    assert commits == [start, git(project.folder, "rev-parse", "HEAD")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("git:HEAD~2..HEAD", "has 3 commits .* --steps N"),
        ("git:HEAD~2..HEAD --steps 1", "at least 2"),
        ("git:HEAD~2..HEAD --steps many", "invalid int value"),
        ("git:HEAD..HEAD~2 --steps 2", "does not come before"),
        ("git:HEAD~2...HEAD --steps 2", "two dots"),
        ("git:HEAD --steps 2", "is for a range"),
        ("git:HEAD -m seed=1,2", "cannot be a sweep"),
        ("git:HEAD git:main", "name one revision"),
        ("git:nowhere", "has no revision"),
        ("git:HEAD --build false", "--build exited with 1"),
        ("--steps 2", "are for revisions"),
        ("--build make", "are for revisions"),
        ("plan git:HEAD", "cannot stand here"),
    ],
)
def test_what_makes_no_sense_is_refused(kernrig, project, words, message):
    file = kernrig.write("b.yaml", BENCH % kernrig.folder)
    for _ in range(3):
        commit_files(kernrig, project, {"k.py": "def work(): pass"})
    with pytest.raises(ConfigError, match=message):
        runner.run(*words.split(), file, "mlflow.enabled=false", f"output_dir={kernrig.folder / 'outputs'}")
    assert not list(kernrig.folder.glob("outputs/*/run.json"))


def store_with_rows(project, runs):
    for time_us, rows in runs:
        inputs = {"values": {"x": {"form": f"float32[{rows}]", "is_given": True}}}
        measured = result(time_us=time_us, method={"timer": "host"}, inputs=inputs)
        make_run(project.folder / "outputs", [measured], environment={"git_commit": project.commit()})
    return project.history()


def test_a_change_that_came_with_other_inputs_says_so(project):
    data, shown = store_with_rows(project, [(100, 8)] * 4 + [(400, 32)] * 4 + [(1600, 32)] * 4)
    assert [change["inputs"] for change in data["changes"]] == ["x is float32[8] in A and float32[32] in B", None]
    assert shown.count("its inputs changed too") == 1


def test_equal_times_for_fewer_rows_are_not_steady(project):
    assert store_with_rows(project, [(100, 8)] * 8)[0]["lines"][0]["cannot_tell"] is None
    data, shown = store_with_rows(project, [(100, 2)])
    assert data["lines"][0]["cannot_tell"] == "inputs" and "float32[2] in B" in shown and "steady" not in shown.lower()


def test_a_suites_broken_file_is_a_line_only_until_it_is_mended(kernrig, project, measure):
    file = kernrig.write("b.yaml", "kind: asv\nsource: suite.py")
    sound = "def time_it(): pass"
    start, *_ = (commit_files(kernrig, project, {"suite.py": text}) for text in (sound, "def broken(", sound))
    measure(f"git:{start}..HEAD~", file, "--steps", "2", code=1)
    assert "the latest run failed" in project.history()[1]
    measure("git:HEAD", file)
    data, shown = project.history()
    assert len(data["lines"]) == 1 and "failed" not in shown


def test_a_revision_that_fails_fast_is_not_told_to_resume(kernrig, project, measure, capsys):
    commit_files(kernrig, project, {"k.py": "def work(): 1 / 0"})
    measure("git:HEAD", kernrig.write("b.yaml", BENCH % kernrig.folder), "fail_fast=true", code=1)
    told = capsys.readouterr().err
    assert "fail_fast stopped the run" in told and "resume" not in told
