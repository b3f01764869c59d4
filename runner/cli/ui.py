"""`kernrig ui`: start MLflow's UI and print the link to the curves."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from runner.cli.args import Parser
from runner.errors import ConfigError
from runner.launch.runtime import scratch_folder

if TYPE_CHECKING:
    from runner.cli.sync import Stores
    from runner.mlflow.links import Links
    from runner.mlflow.publisher import Publisher

_USAGE = "[RUN...] [--port N] [output_dir=DIR] [mlflow.KEY=VALUE]"
_DESCRIPTION = "Start MLflow's UI on 127.0.0.1 and print the link to the curves."
_EPILOG = """\
RUN is a folder, a run's id, or `latest` (the default). The link overlays all
the runs that are named. Where the store is a tracking server (mlflow.uri=), the
link leads to that server, and nothing is started. Ctrl-C stops the UI.

examples:
  kernrig ui
  kernrig ui outputs/OLD outputs/NEW --port 5050
  ssh -L 5000:127.0.0.1:5000 gpu-host    # to look from another machine"""


def _prepare(stores: "Stores", scratch: Path) -> "tuple[Publisher, str | None, Links | None]":
    """Bring the store up to date with the runs, and give its experiment's id and the links to their view.

    For a store that cannot be written, a stand-in is made in `scratch`.
    """
    from runner.cli.sync import is_going
    from runner.mlflow import sqlite
    from runner.mlflow.publisher import Publisher
    from runner.results.folder import LATEST, find_folder, list_folders, open_runs

    references = stores.references or ([LATEST] if list_folders(stores.output_dir) else [])
    folders = [find_folder(word, stores.output_dir) for word in references]
    runs = list({run.path: run for folder in folders for run in open_runs(folder)}.values())
    publisher = Publisher(*(stores.of(runs[-1]) if runs else (stores.settings, stores.output_dir)))
    address = publisher.address
    if not runs and address.database and not address.database.exists():
        raise ConfigError(f"{stores.output_dir} holds no runs. Run `kernrig` first, or give output_dir=")
    if not address.server and not address.is_sql:
        raise ConfigError(f"{address} is neither a database nor an HTTP server. Open that service's own UI")
    if address.database and sqlite.is_read_only(address.database):
        publisher.address = sqlite.stand_in(address, scratch)
        print(f"note: {address} is read-only, so the UI refuses notes and other changes", file=sys.stderr)
    try:
        experiment_id = publisher.experiment_id()
        for run in runs if address.database else ():  # looking never uploads to a store that others share
            publisher.complete(run, is_going(run))
        return publisher, experiment_id, publisher.save_view(runs)
    finally:
        publisher.close()


def _show(words: list[str], asked_port: int | None, scratch: Path) -> int:
    from runner.cli.sync import Stores
    from runner.mlflow import ports, server, sqlite
    from runner.mlflow.links import runs_link

    publisher, experiment_id, links = _prepare(Stores(words), scratch)
    if experiment_id is None or (publisher.problem and publisher.address.database):
        print(f"kernrig: cannot use MLflow: {publisher.problem}", file=sys.stderr)
        return 3
    if publisher.problem:  # a shared store may let this user only read
        print(f"warning: no view of the runs could be saved: {publisher.problem}", file=sys.stderr)

    def print_links(base: str) -> None:
        if links:
            print(links.lines(base))
        print(f"All runs: {runs_link(base, experiment_id)}", flush=True)

    if publisher.address.server:
        print_links(publisher.address.server)
        return 0
    server.require_ui()
    if (database := publisher.address.database) and database.parent == scratch:
        sqlite.refuse_changes(database)
    port = ports.choose_port(asked_port)
    print(f"Starting MLflow's UI on port {port}. Ctrl-C stops it.", file=sys.stderr)
    with server.serving(publisher.address, port) as process:
        print_links(f"http://{ports.HOST}:{port}")
        process.wait()
    return 0


def main(arguments: list[str]) -> int:
    parser = Parser("ui", _USAGE, _DESCRIPTION, _EPILOG)
    parser.add_argument("--port", metavar="N", type=int, help="by default 5000, or the next that is free")
    options = parser.read(arguments)
    if options.port is not None and not 0 < options.port < 65536:
        parser.error(f"--port {options.port} is not between 1 and 65535")
    with scratch_folder("kernrig-ui-") as scratch:
        return _show(options.words, options.port, scratch)
