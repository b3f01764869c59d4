"""`kernrig sync`: bring MLflow up to date from run folders.

What `sync` and `ui` share: which store a stored run belongs in.
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from runner.cli.args import Parser, is_override, store_arguments
from runner.config.schema import Mlflow
from runner.errors import ConfigError
from runner.mlflow.address import settings_of
from runner.results.folder import SWEEP_FILE, Run, output_dir_of
from runner.results.writer import in_use
from runner.units import counted


class Stores:
    def __init__(self, words: list[str]) -> None:
        self.references, self.output_dir, self.settings = store_arguments(words)
        self._output_dir_given = any(is_override(word) and word.lstrip("+").startswith("output_dir=") for word in words)
        if not self.settings.enabled:
            raise ConfigError("this command works on MLflow, so it cannot take mlflow.enabled=false")

    def of(self, run: Run) -> tuple[Mlflow, Path]:
        """The run's own store and outputs folder, but for what the arguments say."""
        return settings_of(run, self.settings), self.output_dir if self._output_dir_given else output_dir_of(run.path)


def is_going(run: Run) -> bool:
    return in_use(run.path) or ((run.path.parent / SWEEP_FILE).is_file() and in_use(run.path.parent))


if TYPE_CHECKING:
    from runner.mlflow.publisher import Publisher
    from runner.results.folder import Run

_USAGE = "[RUN...] [output_dir=DIR] [mlflow.KEY=VALUE]"
_DESCRIPTION = "Copy to MLflow whatever it lacks of stored runs. Safe to repeat."
_EPILOG = """\
RUN is a folder, a run's id, or `latest`; by default, every run in output_dir.
Each goes to the store that it was made with, unless the arguments name another.

examples:
  kernrig sync    # also rebuilds a deleted store, or mends a moved one
  kernrig sync latest mlflow.uri=http://tracker:5000 mlflow.experiment=nightly"""


def _copy(publisher: "Publisher", folders: "list[list[Run]]") -> None:

    try:
        for runs in folders:
            for run in runs:
                going = is_going(run)
                if going:
                    print(f"kernrig: {run.id} is still going; copying the series that have ended", file=sys.stderr)
                publisher.complete(run, going)
            if runs is not folders[-1]:
                publisher.save_view(runs)
        link = publisher.finish(folders[-1])
    finally:
        publisher.close()
    if publisher.problem:
        print(f"kernrig: the copy to MLflow is incomplete: {publisher.problem}", file=sys.stderr)
        print("The run folders are unchanged. Run `kernrig sync` again once that is mended.", file=sys.stderr)
    else:
        count = counted(len(folders), "run")
        deleted = f", {publisher.deleted} left deleted as in MLflow" if publisher.deleted else ""
        print(f"{publisher.address} is up to date with {count}: {publisher.copied} series copied{deleted}.\n{link}")


def main(arguments: list[str]) -> int:
    options = Parser("sync", _USAGE, _DESCRIPTION, _EPILOG).read(arguments)

    from runner.config.schema import Mlflow
    from runner.mlflow.address import Address, resolve
    from runner.mlflow.publisher import Publisher
    from runner.results.folder import find_folder, list_folders, open_runs

    stores = Stores(options.words)
    named = [find_folder(word, stores.output_dir) for word in stores.references]
    folders = dict.fromkeys(named or list_folders(stores.output_dir.resolve()))
    if not folders:
        raise ConfigError(f"{stores.output_dir} holds no runs. Name a run's folder, or give output_dir=")

    code = 0
    by_id: dict[str, Run] = {}  # two copies that differ would replace each other's series for ever
    work: dict[Address, dict[object, list[Run]]] = defaultdict(lambda: defaultdict(list))
    settings: dict[Address, Mlflow] = {}
    for folder in folders:
        try:
            placed = [(stores.of(run), run) for run in open_runs(folder) if run.results]
            for _, run in placed:
                if (first := by_id.setdefault(run.id, run)) is not run and first.results != run.results:
                    raise ConfigError(f"{run.path} has the id of {first.path}, but other results. Sync one of them")
        except ConfigError as error:
            if named:
                raise
            print(f"kernrig: left out: {error}", file=sys.stderr)  # it must not hold up the rest
            code = 3
            continue
        for (chosen, output_dir), run in placed:
            address = resolve(chosen, output_dir)
            settings[address] = chosen
            work[address][folder].append(run)
    if not work and not code:
        print("There are no results to copy.")
    for address, found in work.items():
        publisher = Publisher(settings[address], address.output_dir)
        _copy(publisher, list(found.values()))
        code = 3 if publisher.problem else code
    return code
