"""What is made from a run folder: its copy in MLflow, and its page."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from runner.config.schema import Mlflow
from runner.report.plots import series_plot
from runner.results.folder import REPORT_FILE, Run, open_runs, open_sweep
from runner.results.series import Series, gather_series
from runner.results.writer import write_atomically
from runner.tracking import layout, views
from runner.tracking.address import DEFAULT_EXPERIMENT, DEFAULT_PORT, resolve
from runner.tracking.connection import Connection, TrackingError


class Publisher:
    """Copies series to one MLflow experiment. A failure is kept in `problem`, and nothing is tried after it."""

    def __init__(self, settings: Mlflow, output_dir: Path) -> None:
        self.address = resolve(settings, output_dir)
        self.problem: str | None = None
        self.copied = 0  # series that were missing or stale
        self._enabled = settings.enabled
        self._connection: Connection | None = None
        self._config = ("", "")  # a run's id, and its config as YAML

    @property
    def _active(self) -> bool:
        return self._enabled and self.problem is None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except TrackingError as error:
            self.problem = str(error)
            self.close()
        except KeyboardInterrupt:
            self.problem = "interrupted"
            self.close(patient=True)
            raise

    def _connect(self) -> Connection:
        self._connection = self._connection or Connection(self.address)
        return self._connection

    def start(self) -> None:
        """Import MLflow and open the store, in the background."""
        if self._active:
            with self._guarded():
                self._connect()

    def wait(self) -> None:
        """Until the background work is over. After any later call returns, too, no CPU is being used."""
        self.experiment_id()

    def experiment_id(self) -> str | None:
        if self._active:
            with self._guarded():
                return self._connect().experiment_id()
        return None

    def copy(self, run: Run, series: list[Series]) -> None:
        """Copy series that have ended. One that is there already is left alone."""
        if not self._active:
            return
        with self._guarded():
            for one in series:
                if self._config[0] != run.id:
                    self._config = (run.id, layout.config_text(run))
                entry = layout.build_entry(run, one, self._config[1], series_plot(one))
                self.copied += self._connect().call("put", entry=entry)

    def complete(self, run: Run, going: bool = False) -> None:
        """Make the copy match the folder. Of a run that is still `going`, only the series that have ended."""
        if not self._active:
            return
        with self._guarded():
            series = gather_series(run.results)
            if going:
                self.copy(run, [one for one in series if one.complete])
                return
            digests = {layout.series_id(run, one): layout.digest(one) for one in series}
            current = set(self._connect().call("reconcile", run_id=run.id, digests=digests))
            self.copy(run, [one for one in series if layout.series_id(run, one) not in current])

    def save_view(self, runs: list[Run]) -> str | None:
        """The key of a view that overlays these runs."""
        if self._active and runs:
            with self._guarded():
                key, search, view = views.view_key(runs), views.search_filter(runs), views.build_view(runs)
                self._connect().call("save_view", key=key, view=view, search=search, run_ids=[run.id for run in runs])
                return key
        return None

    def finish(self, runs: list[Run]) -> str | None:
        """Save the view, let go of the store, and give the line that tells where the curves are."""
        key = self.save_view(runs)
        experiment_id = key and self.experiment_id()
        self.close()
        if not key or not experiment_id:
            return None
        if self.address.server:
            return f"Curves: {views.curves_link(self.address.server, experiment_id, key)}"
        if not self.address.is_sql:
            return f"Curves: in the experiment {self.address.experiment!r} at {self.address}"
        link = views.curves_link(f"http://127.0.0.1:{DEFAULT_PORT}", experiment_id, key)
        return f"Curves: run `{self._ui_command()}` and open {link}"

    def _ui_command(self) -> str:
        words = ["kernrig", "ui"]
        if self.address.output_dir != Path("outputs").resolve():
            inside = self.address.output_dir.is_relative_to(Path.cwd())
            words.append(
                f"output_dir={os.path.relpath(self.address.output_dir) if inside else self.address.output_dir}"
            )
        if self.address.uri and self.address.uri != os.environ.get("MLFLOW_TRACKING_URI"):
            words.append(f"mlflow.uri={self.address}")
        if self.address.experiment != (os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT):
            words.append(f"mlflow.experiment={self.address.experiment}")
        return shlex.join(words)

    def close(self, patient: bool = False) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close(patient)


def write_report(folder: Path) -> None:
    """report.html for a run, or for a sweep and each of its jobs."""
    from runner.report.html import render_html

    runs = open_runs(folder)
    if open_sweep(folder):
        for run in runs:
            write_atomically(run.path / REPORT_FILE, render_html([run]))
    write_atomically(folder / REPORT_FILE, render_html(runs))
