"""The child process's operations for reading: it lays out a store's runs as folders in the cache."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from runner.mlflow import http_errors, ownership, rebuilding
from runner.mlflow.ownership import LoggedRun
from runner.mlflow.schema import DIGEST_TAG, RECORD_TAG, RUN_TAG, SERIES_TAG, StoreSpec, short_hash
from runner.plan.sources import CACHE_KEPT_S
from runner.results.folder import RUN_ID, open_runs
from runner.version import __version__

_DOWNLOADS_AT_ONCE = 4


def _series_to_read(runs: Iterable[LoggedRun]) -> list[LoggedRun]:
    """The series of a folder, deleted ones too. There are none if the user has deleted them all."""
    series = ownership.not_replaced([run for run in runs if SERIES_TAG in run.tags])
    return sorted(series, key=lambda run: run.id) if any(run.is_active for run in series) else []


def _lay_out(files: rebuilding.Files, folder: Path) -> None:
    """Write a folder's files, and check that they open as that run."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    for run in open_runs(folder):
        if run.id != run.path.relative_to(folder.parent).as_posix():
            raise ValueError(f"its record is that of {run.id[:80]!r}")
        _ = run.results, run.verdicts


class Fetcher:
    """The operations that read a store, and change nothing in it. Each is safe to repeat."""

    def __init__(self, spec: StoreSpec, progress: Callable[[], None]) -> None:
        from runner.mlflow.client import Experiment

        self.experiment = Experiment(spec, progress, is_read_only=True)
        self._listed: dict[str, dict[str, LoggedRun]] = defaultdict(dict)  # by folder, and by MLflow's id

    def list_page(self, token: str | None) -> tuple[list[str], str | None]:
        """Read a page of the store's runs. Returns the folders' ids so far, newest first, and the next page's token.

        A run that is added meanwhile makes a page repeat a row, and never lose one.
        """
        runs, token = self.experiment.page_by_folder(token)
        for run in runs:
            self._listed[run.folder_id][run.id] = run
        names = sorted(self._listed, reverse=True)
        return names[:-1] if token else names, token  # the last may go on in the next page

    def fetch(self, folder_ids: list[str], cache: str) -> list[str | None]:
        """The folder of each id. It is None if the store has no such run, or if that has been deleted."""
        Path(cache).mkdir(parents=True, exist_ok=True, mode=0o700)
        pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        return list(pool.map(partial(self._fetch, Path(cache)), folder_ids))

    def evict(self, cache: str) -> None:
        """Remove the folders that have not been read for a long time."""
        with contextlib.suppress(OSError):
            for path in Path(cache).iterdir():
                if path.stat().st_mtime < time.time() - CACHE_KEPT_S:
                    shutil.rmtree(path.rename(path.with_name(f".old-{path.name}")))  # so that no half is ever read

    def _fetch(self, cache: Path, folder_id: str) -> str | None:
        listed = self._listed.get(folder_id)
        series = _series_to_read(listed.values() if listed else self.experiment.runs_of_folder(folder_id))
        if not series:
            return None
        tags = (RUN_TAG, DIGEST_TAG, RECORD_TAG)
        state = [[run.id, run.status, run.is_active, *map(run.tags.get, tags)] for run in series]
        place = cache / short_hash([__version__, json.dumps(state)])
        if not place.is_dir():
            with tempfile.TemporaryDirectory(dir=cache, prefix=".") as draft:
                self._download(folder_id, series, Path(draft))
                try:
                    Path(draft).rename(place)
                except OSError:
                    if not place.is_dir():  # or else another command was quicker
                        raise
        os.utime(place)
        return str(place / folder_id)

    def _download(self, folder_id: str, series: list[LoggedRun], parent: Path) -> None:
        try:
            if not all(re.fullmatch(RUN_ID, run.tags[RUN_TAG]) for run in series):
                raise ValueError(f"its tag {RUN_TAG} is no run's id")
            _lay_out(rebuilding.files_of(self.experiment, folder_id, series), parent / folder_id)
        except Exception as error:
            if http_errors.is_from_server(error):
                raise
            raise LookupError(
                f"cannot read the run {folder_id[:80]!r}: {error}. A run whose series are deleted in MLflow is left out"
            ) from None
