"""Creating an SQLite store, safely and quickly."""

import contextlib
import importlib.metadata
import os
import shutil
import sqlite3
from pathlib import Path
from urllib.parse import quote

from runner.tracking import mlflow_internals


def relative_uri(database: Path) -> str:
    """For use inside the file's folder. A `?` or `%` in a whole path would open some other file."""
    return f"sqlite:///{quote(database.name)}"


def _cached_store(cache: Path) -> Path | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return cache / f"mlflow-{importlib.metadata.version('mlflow-skinny')}.db"
    return None


def _copy_from_cache(cached: Path, draft: Path) -> bool:
    with contextlib.suppress(OSError, sqlite3.Error):
        shutil.copyfile(cached, draft)
        with contextlib.closing(sqlite3.connect(draft)) as connection:
            is_sound = connection.execute("PRAGMA quick_check").fetchone() == ("ok",)
        if is_sound and mlflow_internals.has_known_tables(draft):
            mlflow_internals.adopt(draft)
            return True
    draft.unlink(missing_ok=True)
    return False


def _keep_in_cache(draft: Path, cached: Path) -> None:
    with contextlib.suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        os.replace(shutil.copyfile(draft, cached.with_suffix(f".{os.getpid()}")), cached)


def create(database: Path, cache: Path) -> None:
    """MLflow's migrations take seconds, so the empty store that they make is kept for the next time.

    They also leave a broken file when they are cut short, so it only gets its name once it is whole.
    """
    if database.exists() and database.stat().st_size:
        return
    draft, cached = database.with_name(f".draft-{database.name}"), _cached_store(cache)
    for stale in (draft, Path(f"{draft}-journal"), Path(f"{database}-journal")):
        stale.unlink(missing_ok=True)
    if not (cached and _copy_from_cache(cached, draft)):
        from mlflow import MlflowClient

        MlflowClient(relative_uri(draft))
        if cached:
            _keep_in_cache(draft, cached)
    os.replace(draft, database)
