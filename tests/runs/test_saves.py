"""The ways in which editors and git save a file."""

import shutil
import threading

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
@pytest.mark.parametrize("save", [in_place, by_rename, with_backup, with_its_folder])
def test_a_save_is_seen_again_and_again(file, tmp_path, save, is_linked):
    (tmp_path / "link.py").symlink_to(file)
    watched = tmp_path / "link.py" if is_linked else file
    with Saves() as saves:
        for _ in range(2):
            saves.begin([watched])
            assert not saves.end()
            (saver := threading.Timer(0.05, save, [file])).start()
            assert saves.wait() == [str(watched)]
            saver.join()
            file.write_text("old")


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
