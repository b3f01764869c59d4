"""The ways in which editors and git save a file."""

import shutil
import threading
import time

import pytest

from runner.runs.saves import Saves


def in_place(path):
    path.write_text("new")


def by_rename(path):
    path.with_suffix(".tmp").write_text("new")
    path.with_suffix(".tmp").replace(path)


def with_backup(path):
    path.rename(path.with_suffix(".py~"))
    path.write_text("new")


def by_deleting(path):
    path.unlink()
    time.sleep(0.05)
    with path.open("w") as file:
        time.sleep(0.05)
        file.write("new")


def with_its_folder(path):
    shutil.rmtree(path.parent)
    path.parent.mkdir()
    path.write_text("new")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/k.py").write_text("old")
    return tmp_path / "src/k.py"


@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("save", [in_place, by_rename, with_backup, by_deleting, with_its_folder])
def test_a_save_is_seen_again_and_again(file, tmp_path, monkeypatch, save, is_linked):
    monkeypatch.setattr("runner.runs.saves._HALF_SAVED_S", 60)
    (tmp_path / "link.py").symlink_to(file)
    watched = tmp_path / "link.py" if is_linked else file
    with Saves() as saves:
        for _ in range(2):
            saves.begin([watched])
            assert not saves.end()
            (saver := threading.Timer(0.05, save, [file])).start()
            assert saves.wait(pytest.fail) == [str(watched)] and file.read_text() == "new"
            saver.join()
            file.write_text("old")


@pytest.mark.parametrize("is_in_pass", [False, True])
@pytest.mark.parametrize("moved", ["src", "src/k.py"])
def test_what_is_moved_away_is_named_once_and_its_return_is_a_save(file, tmp_path, monkeypatch, moved, is_in_pass):
    monkeypatch.setattr("runner.runs.saves._HALF_SAVED_S", 0.05)
    place, away, named = tmp_path / moved, tmp_path / "away", []

    def bring_back(gone):
        named.append(gone)
        threading.Timer(0.1, away.rename, [place]).start()

    with Saves() as saves:
        saves.begin([file])
        if is_in_pass:
            place.rename(away)
        assert not saves.end()
        if not is_in_pass:
            threading.Timer(0.05, place.rename, [away]).start()
        assert [saves.wait(bring_back)] == named == [[str(file)]]


def test_only_other_contents_end_a_pass(file):
    edited = threading.Event()
    with Saves() as saves:
        saves.begin([file])
        file.write_text("old")
        file.with_name("other.py").write_text("new")
        assert not saves.end()
        with saves.calling_on_edit(edited.set):
            by_rename(file)
            assert edited.wait(60)


def test_a_file_that_was_saved_before_the_pass_told_of_it_counts(file):
    with Saves() as saves:
        saves.begin([])
        in_place(file)
        saves.add([file])
        assert saves.end() == [str(file)]
