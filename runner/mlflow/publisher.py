"""What is made from a run folder: its copy in MLflow, and its page."""

import contextlib
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from runner.config.schema import Mlflow
from runner.errors import ConfigError
from runner.mlflow import layout, ports
from runner.mlflow.address import resolve
from runner.mlflow.connection import Connection, TooSlow, TrackingError
from runner.mlflow.figures import Figures, figures_of
from runner.mlflow.links import Links
from runner.mlflow.views import View
from runner.report.plots import series_plot
from runner.results.folder import Run
from runner.results.records import Result
from runner.results.series import Series, gather_series


class Publisher:
    """Copies series to one MLflow experiment. A failure is kept in `problem`, and nothing is tried after it.

    With `on_delay`, a slow server does not hold up the measuring: the copy is put off until `finish`.
    """

    def __init__(self, settings: Mlflow, output_dir: Path, on_delay: Callable[[str], None] | None = None) -> None:
        self.address = resolve(settings, output_dir)
        self.problem: str | None = None
        self.copied = 0  # series that were missing or stale
        self.deleted = 0  # series that the user deleted in MLflow, and that stay so
        self._enabled = settings.enabled
        self._on_delay = on_delay
        self._is_put_off = False
        self._connection: Connection | None = None
        self._config = ("", "")  # a run's id, and its config as YAML

    @property
    def _active(self) -> bool:
        return self._enabled and self.problem is None and not self._is_put_off

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except TooSlow as error:
            assert self._on_delay is not None
            self._is_put_off = True
            self.close()
            self._on_delay(f"note: {self.address} gave {error}, so the copy to MLflow is made after the last case")
        except TrackingError as error:
            self.problem = str(error)
            self.close()
        except KeyboardInterrupt:
            self.problem = "interrupted"
            self.close(patient=True)
            raise

    def _connect(self) -> Connection:
        self._connection = self._connection or Connection(self.address, hurried=bool(self._on_delay))
        return self._connection

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Open the store, in the background."""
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

    def _put(self, run: Run, missing: list[Figures]) -> None:
        for figures in missing:
            if self._config[0] != run.id:
                self._config = (run.id, layout.config_text(run))
            entry = layout.build_entry(figures, self._config[1], series_plot(figures.series))
            self.copied += self._connect().call("put", entry=entry)

    def copy(self, run: Run, series: list[Series], baselines: Iterable[Result] = ()) -> None:
        """Copy series that have ended. One that is there already is left alone."""
        if self._active:
            with self._guarded():
                self._put(run, figures_of(run, series, baselines))

    def complete(self, run: Run, going: bool = False) -> None:
        """Make the copy match the folder. Of a run that is still `going`, only the series that have ended."""
        if not self._active:
            return
        series = gather_series(run.results)
        if going:
            self.copy(run, [one for one in series if one.complete], run.results)
            return
        with self._guarded():
            everything = figures_of(run, series)
            states = self._connect().call("survey", run_id=run.id, identities=list(map(layout.identity_of, everything)))
            self.deleted += states.count("deleted")
            self._put(run, [figures for figures, state in zip(everything, states, strict=True) if state == "wanting"])

    def save_view(self, runs: list[Run]) -> Links | None:
        """Save a view that overlays these runs."""
        if self._active and runs:
            with self._guarded():
                view, connection = View(runs), self._connect()
                marked = view.key if view.needs_marks else None
                ids = connection.call("dress", run_ids=[run.id for run in runs], looks=view.looks(), view=marked)
                key = connection.call("save_view", stem=view.key, state=view.state())
                failed = [ids[series] for series in view.failed if series in ids]
                return Links(connection.experiment_id(), key, bool(view.charts), failed)
        return None

    def finish(self, runs: list[Run]) -> str | None:
        """Save the view, let go of the store, and give the lines that tell where to look."""
        links = self.save_view(runs)
        if self._is_put_off:
            self._is_put_off, self._on_delay = False, None
            for run in runs:
                self.complete(run)
            links = self.save_view(runs)
        self.close()
        return self._directions(links) if links else None

    def _directions(self, links: Links) -> str:
        address = self.address
        if address.server:
            return links.lines(address.server)
        if not address.is_sql:
            return f"Curves: in the experiment {address.experiment or address.experiment_id!r} at {address}"
        if port := ports.running_port(address):
            return links.lines(f"http://{ports.HOST}:{port}")
        port = ports.DEFAULT_PORT
        with contextlib.suppress(ConfigError):
            port = ports.choose_port(None)
        return links.lines(f"http://{ports.HOST}:{port}", f"run `{self._ui_command(port)}` and open ")

    def _ui_command(self, port: int) -> str:
        address, words = self.address, ["kernrig", "ui"]
        if port != ports.DEFAULT_PORT:
            words += ["--port", str(port)]
        if address.output_dir != Path("outputs").resolve():
            inside = address.output_dir.is_relative_to(Path.cwd())
            words.append(f"output_dir={os.path.relpath(address.output_dir) if inside else address.output_dir}")
        usual = resolve(Mlflow(), address.output_dir)
        if address.uri != usual.uri:
            words.append(f"mlflow.uri={address}")
        if address.experiment != usual.experiment:
            words.append(f"mlflow.experiment={address.experiment}")
        return shlex.join(words)

    def close(self, patient: bool = False) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close(patient)
