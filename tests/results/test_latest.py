"""`latest`, after the outputs have been copied and renamed as people and caches do."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.errors import ConfigError
from runner.results.folder import find_folder, list_folders, open_run
from runner.results.writer import RunWriter, in_use, lock_folder
from tests.folders import make_run, result


def copy_following_links(outputs, ignore=None):
    shutil.copytree(outputs, copy := outputs.with_name("copy"), ignore=ignore)
    shutil.rmtree(outputs)
    copy.rename(outputs)


@given(st.lists(st.sampled_from(["run", "copy", "unlink", "rename", "note", "keep only latest"]), max_size=8))
def test_latest_is_the_last_run_and_nothing_is_lost(steps):
    with tempfile.TemporaryDirectory() as folder:
        outputs, ids, notes = Path(folder, "outputs"), [], set()
        latest = outputs / "latest"
        for number, step in enumerate(["run", *steps, "run"]):
            if step == "run":
                time.sleep(0.002)
                ids.append(make_run(outputs, [result()]).id)
                assert latest.is_symlink()
            elif step == "copy" and latest.exists():
                copy_following_links(outputs)
            elif step == "unlink" and latest.is_symlink():
                latest.unlink()
            elif step == "rename" and len(ids) > 1 and (outputs / ids[0]).exists():
                (outputs / ids[0]).rename(outputs / "yesterday")
            elif step == "note" and latest.exists():
                (latest / f"note{number}").touch()
                notes.add(f"note{number}")
            elif step == "keep only latest" and latest.exists():
                copy_following_links(outputs, lambda at, names: {*names} - {"latest"} if at == str(outputs) else ())
                ids, notes = ids[-1:], {path.name for path in latest.glob("note*")}
            assert open_run(find_folder("latest", outputs)).id == ids[-1]
            assert [open_run(path).id for path in list_folders(outputs)] == ids
            assert {path.name for path in outputs.rglob("note*")} == notes


def test_a_folder_that_an_earlier_version_left_in_the_links_place_is_not_believed(tmp_path):
    old = make_run(outputs := tmp_path / "outputs", [result()])
    time.sleep(0.002)
    new = make_run(outputs, [result()])
    (outputs / "latest").unlink()
    shutil.copytree(old.path, outputs / "latest")
    assert find_folder("latest", outputs) == find_folder(outputs / "latest", tmp_path) == new.path


def test_an_older_baseline_does_not_stand_in_for_a_damaged_one(tmp_path):
    for _ in range(2):
        time.sleep(0.002)
        run = make_run(tmp_path, [result()], config={"tags": {"job": "nightly"}})
    (run.path / "run.json").write_text("{")
    with pytest.raises(ConfigError, match="may be the last run with the tag job=nightly"):
        find_folder("tag:job=nightly", tmp_path)


def as_nobody(function):
    if not (pid := os.fork()):
        try:
            os.setuid(65534)
            os._exit(0 if function() else 1)
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_another_users_run_is_seen_to_be_going_or_said_to_be_unreadable():
    def refuses():
        with pytest.raises(ConfigError, match="Permission denied"):
            find_folder("tag:job=nightly", outputs)
        return True

    with tempfile.TemporaryDirectory() as folder:
        (outputs := Path(folder)).chmod(0o755)
        run = make_run(outputs, [result()], config={"tags": {"job": "nightly"}})
        with lock_folder(run.path):
            assert as_nobody(lambda: in_use(run.path))
        assert as_nobody(lambda: not in_use(run.path))
        run.path.chmod(0o700)
        assert as_nobody(refuses)


def test_sync_leaves_out_a_copy_of_a_run_that_has_other_results(kernrig):
    run = make_run(kernrig.folder / "outputs", [result()])
    shutil.copytree(run.path, copy := run.path.with_name("baseline"))
    RunWriter.reopen(open_run(copy)).append(result(time_us=20.0))
    for copied in (1, 0):
        done = kernrig("sync", code=3)
        assert "baseline has the id of" in done.stderr and f"{copied} series copied" in done.stdout
