"""Copying the series of runs to MLflow, and saying where to look at them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from runner.config.schema import Mlflow
from runner.mlflow import layout, ui
from runner.mlflow.address import Address, resolve
from runner.mlflow.connection import Connection, TooSlow, TrackingError
from runner.mlflow.curves import curves_of, is_on_sweeps_curve, jobs_beside, own_figures
from runner.mlflow.figures import Figures, figures_of
from runner.mlflow.views import View
from runner.report.plots import series_plot
from runner.report.ranking import render_ranking
from runner.results.folder import RANKING_FILE, Run, is_paired
from runner.results.records import Result
from runner.results.series import Series, gather_series

_INTERRUPTED = "interrupted"


class Spare:
    """Holds MLflow's client from one command until the next."""

    def __init__(self) -> None:
        self._connection: Connection | None = None

    def keep(self, connection: Connection) -> None:
        self.close()
        self._connection = connection

    def take(self, address: Address) -> Connection | None:
        """Give the client, if it can go on with this store."""
        connection, self._connection = self._connection, None
        if connection and not connection.reopen(address):
            connection.close()
            return None
        return connection

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


class Publisher:
    """Copies series to one MLflow experiment. A failure is kept in `problem`, and nothing is tried after it.

    Entering it starts MLflow's client in a child process, which loads while the workers load torch. Call `wait` before
    the first case: from then on the child works only during a call, and so never beside a measurement.

    With `on_delay`, a slow server does not hold up the measuring: the copy is postponed until `finish`. With
    `spare`, the child is taken from there and left there.
    """

    def __init__(
        self,
        settings: Mlflow,
        output_dir: Path,
        on_delay: Callable[[str], None] | None = None,
        spare: Spare | None = None,
    ) -> None:
        self._spare = spare
        self.address = resolve(settings, output_dir)
        self.problem: str | None = None
        self.copied = 0  # series that were missing or stale
        self.deleted = 0  # series that the user deleted in MLflow, and that stay so
        self._note: str | None = None  # on where the store keeps its files
        self._enabled = settings.enabled
        self._on_delay = on_delay
        self._is_postponed = False
        self._connection: Connection | None = None
        self._config_texts: dict[str, str] = {}  # of the latest series' runs, by their ids
        self._completed_sweep: Path | None = None  # whose curves need no second look for each of its jobs

    def __enter__(self) -> Self:
        if self._is_active:
            with self._keeping_failure():
                self._connect()
        return self

    def __exit__(self, *_: object) -> None:
        self._let_go()

    def wait(self) -> None:
        """Wait until the store is open, so that the child uses no more CPU."""
        self.experiment_id()

    def experiment_id(self) -> str | None:
        """MLflow's id of the experiment, or None if the store is not in use."""
        if self._is_active:
            with self._keeping_failure():
                return self._connect().experiment_id()
        return None

    def copy(self, run: Run, series: list[Series], baselines: Iterable[Result] = ()) -> None:
        """Copy series that have ended. One that is there already is left alone, and a sweep's curve has not ended."""
        if self._is_active:
            with self._keeping_failure():
                for figures in figures_of(run, series, baselines):
                    if not is_on_sweeps_curve(run, figures.first):
                        self._put(figures)

    def copy_job(self, run: Run) -> None:
        """Copy the series of a job that has ended, while its sweep may go on."""
        if self._is_active:
            self._update(own_figures(run))

    def complete(self, run: Run, going: bool = False) -> None:
        """Make the copy match the folder. Of a run that is still `going`, copy only the series that have ended."""
        if not self._is_active:
            return
        if not going:
            self.copy_job(run)
            self._copy_curves(run)
        elif not is_paired(run.path.parent):  # a side waits for its verdicts, and a candidate for its ranking
            all_series = gather_series(result for result in run.results if not result.candidate)
            ended = figures_of(run, [series for series in all_series if series.complete], run.results)
            self._update([figures for figures in ended if not is_on_sweeps_curve(run, figures.first)])

    def complete_stopped(self, runs: list[Run]) -> None:
        """Copy the series that had ended when a command was cut short, and what there is of a sweep's curves."""
        if self.problem == _INTERRUPTED:
            self.problem = None
        for run in runs:
            self.complete(run, going=not run.is_over)
            self._copy_curves(run)
        self.record(runs)

    def _copy_curves(self, run: Run) -> None:
        """Copy the curves of a job's sweep, if the job has a part in any."""
        has_part = any(result.x in run.info.swept for result in run.results)
        if self._is_active and has_part and self._completed_sweep != run.path.parent:
            self._update(curves_of(jobs_beside([run])))
            self._completed_sweep = run.path.parent if self._is_active else None

    def _update(self, all_figures: list[Figures]) -> None:
        """Copy those of one run's series that are missing or stale."""
        if not all_figures:
            return
        with self._keeping_failure():
            identities = [layout.identity_of(figures) for figures in all_figures]
            states = self._connect().call("states", run_id=all_figures[0].run.id, identities=identities)
            self.deleted += states.count("deleted")
            outdated = [figures for figures, state in zip(all_figures, states, strict=True) if state == "outdated"]
            ranked = {
                part.run.id: part.run for figures in outdated if figures.first.candidate for part in figures.parts
            }
            ranking = render_ranking(list(ranked.values())) if ranked else None
            for figures in outdated:
                self._put(figures, ranking if figures.first.candidate else None)

    def record(self, runs: list[Run]) -> None:
        """Upload the record of these runs' folder, by which other machines read it. Their series come first."""
        if self._is_active and runs:
            with self._keeping_failure():
                self._note = self._connect().call("record", path=str(runs[0].path.resolve()))

    def save_view(self, runs: list[Run]) -> ui.Links | None:
        """Save a view that overlays these runs."""
        if self._is_active and runs:
            with self._keeping_failure():
                view = View(runs)
                connection = self._connect()
                mlflow_ids = connection.call(
                    "apply_labels",
                    run_ids=view.run_ids,
                    labels=view.labels(),
                    view_key=view.key if view.selects_by_key else None,
                )
                key, workspace = connection.call("save_view", stem=view.key, state=view.state())
                failed = [mlflow_ids[series] for series in view.failed if series in mlflow_ids]
                return ui.Links(
                    connection.experiment_id(), workspace, key, bool(view.charts), view.has_verdicts, failed
                )
        return None

    def finish(self, runs: list[Run]) -> str | None:
        """Save the view, let go of the store, and return the lines that tell where to look."""
        self.record(runs)
        links = self.save_view(runs)
        if self._is_postponed:
            self._is_postponed = False
            self._on_delay = self._spare = None  # this client has another patience than the next command's
            for run in runs:
                self.complete(run)
            self.record(runs)
            links = self.save_view(runs)
        self._let_go()
        note = f"\nnote: {self._note}" if self._note else ""
        return ui.directions(self.address, links) + note if links else None

    @property
    def is_shared(self) -> bool:
        """Whether the copy goes to a store that the user has named, which other machines may read."""
        return self._enabled and self.address.uri is not None

    @property
    def _is_active(self) -> bool:
        return self._enabled and self.problem is None and not self._is_postponed

    @contextlib.contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        """Turn a store's failure into `problem`, or into a postponed copy, so that it costs no result."""
        try:
            yield
        except TooSlow as error:
            assert self._on_delay is not None
            self._is_postponed = True
            self._close()
            self._on_delay(f"note: {self.address} gave {error}, so the copy to MLflow is made after the last case")
        except TrackingError as error:
            self.problem = str(error)
            self._close()
        except KeyboardInterrupt:
            self.problem = _INTERRUPTED
            self._close(graceful=True)
            raise

    def _connect(self) -> Connection:
        if self._connection is None and self._spare:
            self._connection = self._spare.take(self.address)
        if self._connection is None:
            self._connection = Connection(self.address, is_measuring=self._on_delay is not None)
        return self._connection

    def _let_go(self) -> None:
        if self._spare and self._connection:
            self._spare.keep(self._connection)
            self._connection = None
        self._close()

    def _close(self, graceful: bool = False) -> None:
        """End the child process. A postponed copy starts another."""
        connection, self._connection = self._connection, None
        if connection:
            connection.close(graceful)

    def _put(self, figures: Figures, ranking: str | None = None) -> None:
        """Copy one series. A request for each lets other runs at the store between two, and bounds the memory."""
        runs = [part.run for part in figures.parts]
        self._config_texts = {run.id: self._config_texts.get(run.id) or layout.config_text(run) for run in runs}
        config = self._config_texts[runs[0].id]
        if figures.joined:
            config = "".join(f"--- # {run_id}\n{text}" for run_id, text in self._config_texts.items())
        entry = layout.build_entry(figures, config, series_plot(figures.series))
        if ranking:
            entry["texts"][RANKING_FILE] = ranking
        if self._connect().call("put", entry=entry):
            self.copied += 1
