"""`kernrig ui`: start MLflow's UI and print the link to the curves."""

import os
import sys
from pathlib import Path

from runner.cli.args import Parser
from runner.cli.sync import StoreArguments, is_going
from runner.errors import ConfigError
from runner.launch.runtime import scratch_folder
from runner.mlflow import mlflow_internals, ui
from runner.mlflow.publisher import Publisher
from runner.results.folder import LATEST, Run, find_folder, list_folders, open_runs

_USAGE = "[RUN...] [--port N] [output_dir=DIR] [mlflow.KEY=VALUE]"
_DESCRIPTION = "Start MLflow's UI on 127.0.0.1 and print the link to the curves."
_EPILOG = """\
RUN is a folder, a run's id, or `latest` (the default). The link overlays all
the runs that are named. Where the store is a tracking server (mlflow.uri=), the
link leads to that server, and nothing is started. Nor is anything where `ui` is
running for the same store. Ctrl-C stops the UI.

examples:
  kernrig ui
  kernrig ui outputs/OLD outputs/NEW --port 5050
  ssh -L 5000:127.0.0.1:5000 gpu-host    # to look from another machine"""


def _chosen_runs(given: StoreArguments) -> list[Run]:
    """The runs that are named, each once, or else the latest if there is one."""
    references = given.references
    if not references and list_folders(given.output_dir):
        references = [LATEST]
    folders = [find_folder(word, given.output_dir) for word in references]
    by_path = {run.path: run for folder in folders for run in open_runs(folder)}
    return list(by_path.values())


def _publisher_for(given: StoreArguments, runs: list[Run], scratch: Path) -> Publisher:
    """A publisher to the runs' store, or to a copy of it in `scratch` if it cannot be written."""
    settings, output_dir = given.store_of(runs[-1]) if runs else (given.settings, given.output_dir)
    publisher = Publisher(settings, output_dir)
    address = publisher.address
    if not runs and address.database and not address.database.exists():
        raise ConfigError(f"{given.output_dir} holds no runs. Run `kernrig` first, or give output_dir=")
    if not address.server and not address.is_sql:
        raise ConfigError(f"{address} is neither a database nor an HTTP server. Open that service's own UI")
    if address.database and ui.is_read_only(address.database):
        publisher.address = ui.temporary_copy(address, scratch)
        print(f"note: {address} is read-only, so the UI refuses notes and other changes", file=sys.stderr)
    return publisher


def _print_links(base: str, experiment_id: str, links: ui.Links | None) -> None:
    if links:
        print(links.lines(base))
    workspace = links.workspace if links else os.environ.get("MLFLOW_WORKSPACE")
    print(f"All runs: {mlflow_internals.Pages(base, experiment_id, workspace).experiment()}", flush=True)


def _show(given: StoreArguments, asked_port: int | None, scratch: Path) -> int:
    """Bring the store up to date with the runs, save their view, and serve the UI until Ctrl-C."""
    runs = _chosen_runs(given)
    with _publisher_for(given, runs, scratch) as publisher:
        address = publisher.address
        experiment_id = publisher.experiment_id()
        if address.database:  # looking never uploads to a store that others share
            for run in runs:
                publisher.complete(run, is_going(run))
        links = publisher.save_view(runs)
    if experiment_id is None or (publisher.problem and address.database):
        print(f"kernrig: cannot use MLflow: {publisher.problem}", file=sys.stderr)
        return 3
    if publisher.problem:  # a shared store may let this user only read
        print(f"warning: no view of the runs could be saved: {publisher.problem}", file=sys.stderr)
    if address.server:
        _print_links(address.server, experiment_id, links)
        return 0

    for port in ui.running_ports(address):
        if asked_port in (None, port) and ui.answers(port):
            print(f"MLflow's UI is showing this store on port {port} already.", file=sys.stderr)
            _print_links(ui.local_url(port), experiment_id, links)
            return 0

    ui.require_installed()
    if address.database and address.database.parent == scratch:
        mlflow_internals.refuse_changes(address.database)
    port = ui.choose_port(asked_port)
    print(f"Starting MLflow's UI on port {port}. Ctrl-C stops it.", file=sys.stderr)
    with ui.serving(address, port) as process:
        _print_links(ui.local_url(port), experiment_id, links)
        process.wait()
    return 0


def main(arguments: list[str]) -> int:
    parser = Parser("ui", _USAGE, _DESCRIPTION, _EPILOG)
    parser.add_argument("--port", metavar="N", type=int, help="by default 5000, or the next that is free")
    options = parser.read(arguments)
    if options.port is not None and not 0 < options.port < 65536:
        parser.error(f"--port {options.port} is not between 1 and 65535")
    with scratch_folder("kernrig-ui-") as scratch:
        return _show(StoreArguments(options.words), options.port, scratch)
