"""What an SQLite store needs beyond MLflow's client: safe creation, and mending after a move."""

import contextlib
import os
import sqlite3
from pathlib import Path

from mlflow import MlflowClient

from runner.tracking.address import relative_uri

OWN_ARTIFACTS_TAG = "kernrig.artifacts"  # marks the experiments whose files we placed, and so may look for


def create(database: Path) -> None:
    """MLflow's migrations leave a broken file when they are cut short, so it only gets its name once it is whole."""
    if database.exists() and database.stat().st_size:
        return
    draft = database.with_name(f".draft-{database.name}")
    for stale in (draft, Path(f"{draft}-journal"), Path(f"{database}-journal")):
        stale.unlink(missing_ok=True)
    MlflowClient(relative_uri(draft))
    os.replace(draft, database)


def mend_artifact_paths(database: Path, artifacts: Path) -> None:
    """MLflow stores absolute paths, and after a move would list no files and recreate the old folder."""
    location = artifacts.as_uri()
    with contextlib.closing(sqlite3.connect(database, timeout=20)) as connection, connection:
        moved = connection.execute(
            "SELECT experiment_id, artifact_location FROM experiments JOIN experiment_tags USING (experiment_id) "
            "WHERE key = ? AND artifact_location != ?",
            (OWN_ARTIFACTS_TAG, location),
        ).fetchall()
        for experiment_id, old in moved:
            names = {"id": experiment_id, "old": old, "new": location}
            connection.execute(
                "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1) "
                "WHERE experiment_id = :id AND substr(artifact_uri, 1, length(:old)) = :old",
                names,
            )
            connection.execute("UPDATE experiments SET artifact_location = :new WHERE experiment_id = :id", names)
