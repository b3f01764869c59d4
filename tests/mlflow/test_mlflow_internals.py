"""The embedded store's tables are written directly, so these hold them against MLflow's own client."""

import contextlib
import shutil
import sqlite3

import pytest

from runner.mlflow import mlflow_internals, sqlite
from runner.results.folder import Run
from tests.folders import all_reduce, make_run, result
from tests.mlflow.stores import Copy, publish

UNIQUE = ("run_uuid", "artifact_uri", "artifact_location", "creation_time", "last_update_time", "deleted_time")


def rows(database):
    """Of every table, with the run's name for its id, and without times and paths."""
    found = {}
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.row_factory = sqlite3.Row
        names = dict(connection.execute("SELECT run_uuid, name || lifecycle_stage FROM runs").fetchall())

        def plain(row):
            return repr({key: names.get(value, bool(value) if key in UNIQUE else value) for key, value in row.items()})

        for (table,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            found[table] = sorted(plain(dict(row)) for row in connection.execute(f"SELECT * FROM {table}"))
    return found


def test_the_installed_mlflow_has_the_known_tables(empty_store):
    assert mlflow_internals.has_known_tables(empty_store), "MLflow's tables have changed, so every copy is slow"


@pytest.mark.slow
def test_the_rows_and_files_are_those_that_the_client_writes(tmp_path, empty_store):
    results = all_reduce(2) + all_reduce(4, status="timeout") + [result(axes={"odd'": "µ"})]
    run = make_run(tmp_path / "outputs", results, config={"tags": {"a": "b"}})
    stale = Run(make_run(tmp_path / "outputs", results[:1]).path, run.info)
    direct, client = tmp_path / "direct", tmp_path / "client"
    for folder, uri in ((direct, None), (client, f"sqlite:///{client}/mlflow.db")):
        folder.mkdir()
        shutil.copy(empty_store, folder)
        for version in (stale, run):
            publish([version], folder, uri=uri, experiment="new")
    assert rows(direct / "mlflow.db") == rows(client / "mlflow.db")
    assert len(rows(direct / "mlflow.db")["runs"]) == 4

    def files(folder):
        paths = [path for path in (folder / "mlartifacts").rglob("*") if path.is_file()]
        return sorted((path.relative_to(folder).parts[2:], path.read_bytes()) for path in paths)

    assert files(direct) == files(client) != []


@pytest.mark.slow
def test_a_store_with_other_columns_is_left_to_the_client(outputs):
    with contextlib.closing(sqlite3.connect(outputs / "mlflow.db")) as connection:
        connection.execute("ALTER TABLE tags ADD COLUMN newer TEXT")
    assert not mlflow_internals.has_known_tables(outputs / "mlflow.db")
    publish([make_run(outputs, all_reduce())], outputs)
    assert Copy(outputs).statuses() == ["FINISHED"]


@pytest.mark.slow
def test_a_new_store_is_a_copy_of_the_cached_one_unless_that_is_damaged(tmp_path, monkeypatch):
    def create(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        sqlite.create(tmp_path / name / f"{name}.db", tmp_path / "cache")
        with contextlib.closing(sqlite3.connect(f"{name}.db")) as connection:
            return connection.execute("SELECT creation_time, artifact_location FROM experiments").fetchone()

    first, second = create("first"), create("second")
    assert second == (first[0], str(tmp_path / "second/mlruns/0"))
    (cached,) = (tmp_path / "cache").iterdir()
    cached.write_bytes(cached.read_bytes()[:9000])
    assert create("third")[0] > first[0]
    assert mlflow_internals.has_known_tables(cached)
