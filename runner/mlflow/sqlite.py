"""Creating an SQLite store safely and quickly, and making a stand-in for one that cannot be written."""

import contextlib
import itertools
import os
import shutil
import sqlite3
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from runner.errors import StorageError
from runner.mlflow import mlflow_internals
from runner.mlflow.address import ARTIFACTS_FOLDER, DATABASE_FILE, Address


def relative_uri(database: Path) -> str:
    """For use inside the file's folder. A `?` or `%` in a whole path would open some other file."""
    return f"sqlite:///{quote(database.name)}"


def create(database: Path) -> None:
    """MLflow's migrations leave a broken file when they are cut short, so it only gets its name once it is whole."""
    from mlflow import MlflowClient

    if database.exists() and database.stat().st_size:
        return
    draft = database.with_name(f".draft-{database.name}")
    for stale in (draft, Path(f"{draft}-journal"), Path(f"{database}-journal")):
        stale.unlink(missing_ok=True)
    MlflowClient(relative_uri(draft))
    os.replace(draft, database)


def lock_file(database: Path) -> Path:
    return database.with_name(f".{database.name}.lock")


def is_read_only(database: Path) -> bool:
    """A change also needs the folder, for SQLite's journal, and our lock and the artifacts."""
    needed = (database, database.parent, lock_file(database), database.with_name(ARTIFACTS_FOLDER))
    return any(os.path.exists(path) and not os.access(path, os.W_OK) for path in needed)


def _copy_database(source: Path, target: Path) -> None:
    try:
        with (
            contextlib.closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True, timeout=20)) as original,
            contextlib.closing(sqlite3.connect(target)) as copy,
        ):
            original.backup(copy)  # which is consistent even while the store's owner writes to it
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            raise
        for suffix in ("", "-journal", "-wal"):  # SQLite must write to recover from these, and can in the copy
            if Path(f"{source}{suffix}").exists():
                shutil.copyfile(f"{source}{suffix}", f"{target}{suffix}")


def stand_in(address: Address, scratch: Path) -> Address:
    """A copy of a store in `scratch`. It reads the original's artifacts where they are, and changes nothing there."""
    assert address.database and address.artifacts
    copy = scratch / DATABASE_FILE
    try:
        if address.database.exists() and address.database.stat().st_size:
            _copy_database(address.database, copy)
            mlflow_internals.mend_artifact_paths(copy, address.artifacts.as_uri())
            mlflow_internals.divert_artifacts(copy, scratch / ARTIFACTS_FOLDER)
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"cannot read {address.database} into a temporary copy: {error}") from None
    return replace(address, uri=None, output_dir=scratch)


def refuse_changes(database: Path) -> None:
    """Make every later change fail, so that a note that would be lost with the stand-in is not accepted."""
    refusal = "SELECT RAISE(ABORT, 'This store is read-only, so the change was not saved')"
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("BEGIN")
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        tables = ['"{}"'.format(name.replace('"', '""')) for (name,) in connection.execute(query)]
        for number, (table, event) in enumerate(itertools.product(tables, ("INSERT", "UPDATE", "DELETE"))):
            connection.execute(f"CREATE TRIGGER read_only_{number} BEFORE {event} ON {table} BEGIN {refusal}; END")
