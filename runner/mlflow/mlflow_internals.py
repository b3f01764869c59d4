"""MLflow's SQLite tables, which are not a public interface.

Its client takes three seconds to load and 40 ms for each series, so the embedded store is written directly. That is
done only while the tables have exactly these columns, and a test holds the rows against those that the client writes.
"""

import contextlib
import shutil
import sqlite3
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from runner.mlflow.entry import RUN_NAME_TAG, SERIES_TAG, Entry, Metrics
from runner.mlflow.experiment import OWN_ARTIFACTS_TAG, Amendment, Copy

COLUMNS = {
    "experiments": "experiment_id name artifact_location lifecycle_stage creation_time last_update_time workspace",
    "experiment_tags": "key value experiment_id",
    "runs": "run_uuid name source_type source_name entry_point_name user_id status start_time end_time source_version "
    "lifecycle_stage artifact_uri experiment_id deleted_time",
    "tags": "key value run_uuid",
    "params": "key value run_uuid",
    "metrics": "key value timestamp run_uuid step is_nan",
    "latest_metrics": "key value timestamp step is_nan run_uuid",
}
_LONGEST_NAME = 500
_VALUES_AT_ONCE = 500


def connect(database: Path) -> sqlite3.Connection:
    return sqlite3.connect(database, timeout=20)


def _now_ms() -> int:
    return int(time.time() * 1000)


def has_known_tables(database: Path) -> bool:
    with contextlib.suppress(sqlite3.Error), contextlib.closing(connect(database)) as connection:
        return all(
            {row[1] for row in connection.execute(f"PRAGMA table_info({table})")} == set(columns.split())
            for table, columns in COLUMNS.items()
        )
    return False


def adopt(database: Path) -> None:
    """An empty store that was copied from elsewhere still keeps the files of its default experiment there."""
    with contextlib.closing(connect(database)) as connection, connection:
        location = str(database.parent / "mlruns/0")
        connection.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = 0", (location,))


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
            if not (copy := Copy(run_id, status, 0, uri, True, {})).is_whole:
                target = folder / uuid.uuid4().hex / "artifacts"
                for path in filter(Path.is_file, copy.folder.rglob("*") if copy.folder else ()):
                    moved = target / path.relative_to(copy.folder or "")
                    moved.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, moved)
                connection.execute("UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", (target.as_uri(), run_id))


class TableExperiment:
    """Each change is one transaction, made after its files are in place."""

    id: str

    def __init__(self, database: Path, location: str, progress: Callable[[], None]) -> None:
        self._connection = connect(database)
        self._location = location
        self._progress = progress

    def open_by_name(self, name: str) -> bool:
        """False where it takes the client: the experiment is deleted, or keeps its files elsewhere."""
        query = "SELECT experiment_id, lifecycle_stage, artifact_location, workspace FROM experiments WHERE name = ?"
        if found := self._connection.execute(query, (name,)).fetchall():
            self.id = str(found[0][0])
            return [row[1:] for row in found] == [("active", self._location, "default")]
        if len(name) > _LONGEST_NAME:
            return False
        with self._connection:
            created = self._connection.execute(
                "INSERT INTO experiments (name, artifact_location, lifecycle_stage, creation_time, last_update_time) "
                "VALUES (:name, :location, 'active', :now, :now)",
                {"name": name, "location": self._location, "now": _now_ms()},
            )
            self.id = str(created.lastrowid)
            self.set_tag(OWN_ARTIFACTS_TAG, "local")
        return True

    def copies(self, tag: str, values: list[str]) -> list[Copy]:
        tags: dict[tuple[str, str, int, str, bool], dict[str, str]] = defaultdict(dict)
        for start in range(0, len(values), _VALUES_AT_ONCE):
            some = values[start : start + _VALUES_AT_ONCE]
            rows = self._connection.execute(
                "SELECT run_uuid, status, start_time, artifact_uri, lifecycle_stage = 'active', key, value "
                "FROM runs JOIN tags USING (run_uuid) WHERE experiment_id = ? AND run_uuid IN "
                f"(SELECT run_uuid FROM tags WHERE key = ? AND value IN ({', '.join('?' * len(some))}))",
                (self.id, tag, *some),
            )
            for row in rows:
                tags[row[:5]][row[5]] = row[6]
        return [Copy(*run, found) for run, found in tags.items()]

    def _write_files(self, folder: Path, entry: Entry) -> None:
        for parent in {(folder / name).parent for name in (*entry["texts"], *entry["files"])}:
            parent.mkdir(parents=True, exist_ok=True)
        for name, source in entry["files"].items():
            self._progress()
            shutil.copyfile(source, folder / name)
        for name, text in entry["texts"].items():
            (folder / name).write_text(text, encoding="utf-8", errors="replace")

    def _add_pairs(self, table: str, run_id: str, pairs: dict[str, str]) -> None:
        rows = [(*pair, run_id) for pair in pairs.items()]
        self._connection.executemany(f"INSERT OR REPLACE INTO {table} (key, value, run_uuid) VALUES (?, ?, ?)", rows)

    def _add_metrics(self, run_id: str, start_ms: int, metrics: Metrics) -> None:
        rows = [(*metric, start_ms, run_id) for metric in sorted(metrics, key=lambda metric: metric[2])]
        latest = {row[0]: row for row in rows}
        for table, some in (("metrics", rows), ("latest_metrics", list(latest.values()))):
            self._connection.executemany(
                f"INSERT OR REPLACE INTO {table} (key, value, step, timestamp, run_uuid, is_nan) "
                "VALUES (?, ?, ?, ?, ?, 0)",
                some,
            )

    def _create_run(self, entry: Entry) -> Copy:
        run_id = uuid.uuid4().hex
        copy = Copy(run_id, "RUNNING", entry["start_ms"], f"{self._location}/{run_id}/artifacts", True, entry["tags"])
        self._connection.execute(
            "INSERT INTO runs (run_uuid, name, status, start_time, artifact_uri, experiment_id, lifecycle_stage, "
            "user_id, source_type, source_name, entry_point_name, source_version) "
            "VALUES (?, ?, ?, ?, ?, ?, 'active', 'unknown', 'UNKNOWN', '', '', '')",
            (run_id, entry["name"], copy.status, copy.start_ms, copy.artifact_uri, self.id),
        )
        self._add_pairs("tags", run_id, copy.tags)
        return copy

    def write(self, entries: list[tuple[Entry, Copy | None]]) -> None:
        with self._connection:
            for entry, unfinished in entries:
                copy = unfinished or self._create_run(entry)
                assert copy.folder is not None
                self._write_files(copy.folder, entry)
                self._add_pairs("params", copy.id, entry["params"])
                self._add_metrics(copy.id, copy.start_ms, entry["metrics"])
                ending = (entry["status"], entry["end_ms"], copy.id)
                self._connection.execute("UPDATE runs SET status = ?, end_time = ? WHERE run_uuid = ?", ending)

    def amend(self, amendments: list[Amendment]) -> None:
        with self._connection:
            for copy, tags, metrics in amendments:
                self._add_pairs("tags", copy.id, tags)
                self._add_metrics(copy.id, copy.start_ms, metrics)
                if name := tags.get(RUN_NAME_TAG):
                    self._connection.execute("UPDATE runs SET name = ? WHERE run_uuid = ?", (name, copy.id))

    def tags(self) -> dict[str, str]:
        query = "SELECT key, value FROM experiment_tags WHERE experiment_id = ?"
        return dict(self._connection.execute(query, (self.id,)))

    def set_tag(self, name: str, value: str) -> None:
        with self._connection:
            statement = "INSERT OR REPLACE INTO experiment_tags (key, value, experiment_id) VALUES (?, ?, ?)"
            self._connection.execute(statement, (name, value, self.id))

    def delete_tag(self, name: str) -> None:
        with self._connection:
            self._connection.execute("DELETE FROM experiment_tags WHERE key = ? AND experiment_id = ?", (name, self.id))
