"""MLflow's SQLite tables, which are not a public interface."""

import contextlib
import shutil
import sqlite3
import uuid
from pathlib import Path

from runner.mlflow.entry import SERIES_TAG
from runner.mlflow.experiment import OWN_ARTIFACTS_TAG, Copy


def connect(database: Path) -> sqlite3.Connection:
    return sqlite3.connect(database, timeout=20)


def mend_artifact_paths(database: Path, location: str) -> None:
    """MLflow stores absolute paths, and after a move would list no files and recreate the old folder."""
    with contextlib.closing(connect(database)) as connection, connection:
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


def divert_artifacts(database: Path, folder: Path) -> None:
    """Have all new files go to `folder`. A run that kernrig would add files to moves there, with those that it has."""
    with contextlib.closing(connect(database)) as connection, connection:
        connection.execute("UPDATE experiments SET artifact_location = ?", (folder.as_uri(),))
        query = "SELECT run_uuid, status, artifact_uri FROM runs JOIN tags USING (run_uuid) WHERE key = ?"
        for run_id, status, uri in connection.execute(query, (SERIES_TAG,)).fetchall():
            if not (copy := Copy(run_id, status, 0, uri, True, {}, {})).is_whole:
                target = folder / uuid.uuid4().hex / "artifacts"
                for path in filter(Path.is_file, copy.folder.rglob("*") if copy.folder else ()):
                    moved = target / path.relative_to(copy.folder or "")
                    moved.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, moved)
                connection.execute("UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", (target.as_uri(), run_id))
