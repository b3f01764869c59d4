"""Finding the runs that a command names, in the outputs folder and in the store that the user has named."""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from runner.config.schema import Mlflow
from runner.errors import ConfigError, KernrigError
from runner.mlflow.address import resolve
from runner.mlflow.connection import Connection, TrackingError
from runner.plan.sources import cache_root
from runner.results.folder import (
    LATEST,
    RUN_FILE,
    RUN_ID,
    TAG_PREFIX,
    Run,
    find_folder,
    has_tags,
    latest_tagged,
    list_folders,
    open_runs,
    stored_id,
)
from runner.units import counted

_FOLDERS_AT_ONCE = 50  # a server that is busy has its time anew for each request


class ReadError(KernrigError):
    """A store could not be read."""

    exit_code = 3


class Reader:
    """The runs in `output_dir` and in a store, as folders. A run that is in both is read from `output_dir`.

    There is a store only if the settings or MLFLOW_TRACKING_URI name one. Its client is started once it is needed.
    """

    def __init__(self, output_dir: Path, settings: Mlflow | None, notice: Callable[[str], None]) -> None:
        settings = settings or Mlflow()
        self.output_dir = output_dir
        self._notice = notice
        self._address = resolve(settings, output_dir)
        self._has_store = settings.enabled and self._address.uri is not None
        self._is_store_given = bool(settings.uri or settings.experiment)
        if self._is_store_given and not settings.enabled:
            raise ConfigError("mlflow.enabled=false reads only output_dir, so it cannot take mlflow.uri or .experiment")
        if self._is_store_given and not self._has_store:
            raise ConfigError("mlflow.experiment= chooses among the runs of a store. Name one with mlflow.uri=")
        self._cache = str(cache_root().absolute() / "runs")
        self._connection: Connection | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._connection:
            self._connection.close()

    def __str__(self) -> str:
        if not self._has_store:
            return str(self.output_dir)
        experiment = self._address.experiment or self._address.experiment_id
        return f"{self.output_dir} or the experiment {experiment!r} of {self._address}"

    def all_folders(self) -> list[Path]:
        """Every run and sweep, oldest first."""
        if not self._has_store:
            return list_folders(self.output_dir)
        listed = list(self._newest_first())[::-1]
        missing = [name for name, path in listed if path is None]
        fetched: dict[str, Path | None] = {}
        for start in range(0, len(missing), _FOLDERS_AT_ONCE):
            names = missing[start : start + _FOLDERS_AT_ONCE]
            fetched |= dict(zip(names, self._fetch(names), strict=True))
        return [folder for name, path in listed if (folder := path or fetched[name])]

    def find(self, reference: str, other_than: Path | None = None) -> Path:
        """Find the folder that a RUN names. A tag stands for the latest run that has it, apart from `other_than`."""
        if not self._has_store:
            return find_folder(reference, self.output_dir, other_than)
        if reference.startswith(TAG_PREFIX):
            tag = reference.removeprefix(TAG_PREFIX)
            return latest_tagged(tag, self._candidates_for(tag, other_than), str(self), other_than)
        name, _, job = reference.partition("/")
        is_latest = name == LATEST
        if is_latest and self._is_store_given and list_folders(self.output_dir):
            self._notice(
                f"note: `latest` is the last run in {self.output_dir}, and is the store's only if that has none"
            )
        try:
            return find_folder(reference, self.output_dir)
        except ConfigError:
            is_id = re.fullmatch(RUN_ID, reference)
            if not is_id and not (re.fullmatch(rf"{LATEST}(/\d+)?", reference) and not list_folders(self.output_dir)):
                raise
        folder = next(self._folders_newest_first(), None) if is_latest else self._fetch([name])[0]
        if folder is None or (job and not (folder / job / RUN_FILE).is_file()):
            raise ConfigError(f"'{reference}' is no run in {self}")
        return folder / job

    def open(self, folders: Iterable[Path]) -> list[Run]:
        """Open the runs of these folders, each once."""
        runs = list({run.path: run for folder in dict.fromkeys(folders) for run in open_runs(folder)}.values())
        self.tell_lacks(runs)
        return runs

    def tell_lacks(self, runs: Iterable[Run]) -> None:
        """Say which of these runs the store has only a part of."""
        by_lack: dict[str, dict[str, None]] = defaultdict(dict)
        for run in runs:
            if run.lacks:
                by_lack[run.lacks][run.folder_id] = None
        for lack, names in by_lack.items():
            *others, last = names
            which = f"{last} and {counted(len(others), 'other run')}" if others else last
            self._notice(f"note: of {which}, the store lacks {lack}")

    def _call(self, name: str, **arguments: object) -> Any:
        try:
            if self._connection is None:
                self._connection = Connection(self._address, is_reading=True)
                self._connection.call("evict", cache=self._cache)
            return self._connection.call(name, **arguments)
        except TrackingError as error:
            raise ReadError(f"{error}\nTo read only {self.output_dir}, give mlflow.enabled=false") from None

    def _fetch(self, names: list[str]) -> list[Path | None]:
        return [Path(path) if path else None for path in self._call("fetch", folder_ids=names, cache=self._cache)]

    def _store_ids(self) -> Iterator[str]:
        """The ids of the store's runs and sweeps, newest first. A page is asked for only once it is needed."""
        seen: set[str] = set()
        token = None
        while True:
            names, token = self._call("list_page", token=token)
            yield from (name for name in names if name not in seen)
            seen.update(names)
            if not token:
                return

    def _newest_first(self) -> Iterator[tuple[str, Path | None]]:
        """The id of each run and sweep, with its folder if that is in `output_dir`."""
        local = [(stored_id(folder) or "", folder) for folder in reversed(list_folders(self.output_dir))]
        known = {name for name, _ in local}
        stored = ((name, None) for name in self._store_ids() if name not in known)
        return heapq.merge(local, stored, key=lambda pair: pair[0], reverse=True)

    def _folders_newest_first(self, without: str | None = None) -> Iterator[Path]:
        for name, path in self._newest_first():
            if name != without and (folder := path or self._fetch([name])[0]):
                yield folder

    def _candidates_for(self, tag: str, other_than: Path | None) -> Iterator[Path]:
        """Yield the folders in which to look for a tag, and name each that is passed over for an incomplete copy."""
        for folder in self._folders_newest_first(without=stored_id(other_than) if other_than else None):
            yield folder
            if any(run.lacks and run.info.status == "running" and has_tags(run, [tag]) for run in open_runs(folder)):
                self._notice(f"note: {folder.name} is passed over, since it is still going or its copy is incomplete")
