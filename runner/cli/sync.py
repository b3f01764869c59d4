"""`kernrig sync`: bring MLflow up to date from run folders."""

import sys
from collections import defaultdict
from typing import TYPE_CHECKING

from runner.cli.arguments import Parser
from runner.errors import ConfigError
from runner.units import counted

if TYPE_CHECKING:
    from runner.commands.publishing import Publisher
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
    from runner.cli.stores import is_going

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

    from runner.cli.stores import Stores
    from runner.commands.publishing import Publisher
    from runner.config.schema import Mlflow
    from runner.results.folder import find_folder, list_folders, open_runs
    from runner.tracking.address import Address, resolve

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
