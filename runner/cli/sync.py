"""`kernrig sync`: bring MLflow up to date from run folders."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from runner.cli.args import Parser, is_override, store_arguments
from runner.config.schema import Mlflow
from runner.errors import ConfigError
from runner.mlflow.address import Address, resolve, settings_of
from runner.mlflow.publisher import Publisher
from runner.results.folder import SWEEP_FILE, Run, find_folder, list_folders, open_runs, output_dir_of
from runner.results.writer import in_use
from runner.units import counted

_USAGE = "[RUN...] [output_dir=DIR] [mlflow.KEY=VALUE]"
_DESCRIPTION = "Copy to MLflow whatever it lacks of stored runs. Safe to repeat."
_EPILOG = """\
RUN is a folder, a run's id, or `latest`; by default, every run in output_dir.
Each goes to the store that it was made with, unless the arguments name another.

examples:
  kernrig sync    # also rebuilds a deleted store, or mends a moved one
  kernrig sync latest mlflow.uri=http://tracker:5000 mlflow.experiment=nightly"""


class StoreArguments:
    """The arguments of `sync` and `ui`: which runs, and which store they belong in."""

    def __init__(self, words: list[str]) -> None:
        self.references, self.output_dir, self.settings = store_arguments(words)
        self._output_dir_given = any(is_override(word) and word.lstrip("+").startswith("output_dir=") for word in words)
        if not self.settings.enabled:
            raise ConfigError("this command works on MLflow, so it cannot take mlflow.enabled=false")

    def store_of(self, run: Run) -> tuple[Mlflow, Path]:
        """The run's own MLflow settings and outputs folder, but for what the arguments say."""
        output_dir = self.output_dir if self._output_dir_given else output_dir_of(run.path)
        return settings_of(run, self.settings), output_dir


@dataclass
class _Destination:
    """The runs that go to one experiment, by their folders."""

    settings: Mlflow
    folders: dict[Path, list[Run]] = field(default_factory=dict)


def is_going(run: Run) -> bool:
    """Whether a command is still writing to a run, or to its sweep."""
    is_in_sweep = (run.path.parent / SWEEP_FILE).is_file()
    return in_use(run.path) or (is_in_sweep and in_use(run.path.parent))


def _refuse_differing_copy(run: Run, seen: dict[str, Run]) -> None:
    """Refuse a second run with one id and other results. The two would replace each other's series for ever."""
    first = seen.setdefault(run.id, run)
    if first is not run and first.results != run.results:
        raise ConfigError(f"{run.path} has the id of {first.path}, but other results. Sync one of them")


def _copy(publisher: Publisher, folders: list[list[Run]]) -> None:
    """Copy the runs of each folder, save a view of them, and say how that went."""
    for runs in folders:
        for run in runs:
            going = is_going(run)
            if going:
                print(f"kernrig: {run.id} is still going; copying the series that have ended", file=sys.stderr)
            publisher.complete(run, going)
        if runs is not folders[-1]:
            publisher.record(runs)
            publisher.save_view(runs)
    links = publisher.finish(folders[-1])
    if publisher.problem:
        print(f"kernrig: the copy to MLflow is incomplete: {publisher.problem}", file=sys.stderr)
        print("The run folders are unchanged. Run `kernrig sync` again once that is mended.", file=sys.stderr)
    else:
        count = counted(len(folders), "run")
        deleted = f", {publisher.deleted} left deleted as in MLflow" if publisher.deleted else ""
        print(f"{publisher.address} is up to date with {count}: {publisher.copied} series copied{deleted}.\n{links}")


def main(arguments: list[str]) -> int:
    given = StoreArguments(Parser("sync", _USAGE, _DESCRIPTION, _EPILOG).read(arguments).words)
    named = [find_folder(word, given.output_dir) for word in given.references]
    folders = dict.fromkeys(named or list_folders(given.output_dir.resolve()))
    if not folders:
        raise ConfigError(f"{given.output_dir} holds no runs. Name a run's folder, or give output_dir=")

    exit_code = 0
    seen: dict[str, Run] = {}
    destinations: dict[Address, _Destination] = {}
    for folder in folders:
        try:
            runs = [run for run in open_runs(folder) if run.results]
            stores = [given.store_of(run) for run in runs]
            for run in runs:
                _refuse_differing_copy(run, seen)
        except ConfigError as error:
            if named:
                raise
            print(f"kernrig: left out: {error}", file=sys.stderr)  # it must not hold up the rest
            exit_code = 3
            continue
        for run, (settings, output_dir) in zip(runs, stores, strict=True):
            destination = destinations.setdefault(resolve(settings, output_dir), _Destination(settings))
            destination.folders.setdefault(folder, []).append(run)
    if not destinations and not exit_code:
        print("There are no results to copy.")

    for address, destination in destinations.items():
        with Publisher(destination.settings, address.output_dir) as publisher:
            _copy(publisher, list(destination.folders.values()))
        if publisher.problem:
            exit_code = 3
    return exit_code
