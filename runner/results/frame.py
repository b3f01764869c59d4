"""Results as one wide table, with a row for each and the axes and metrics as columns."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from runner.metrics import RESULT_COLUMNS
from runner.results.fit import FIT_METRICS, Fit, fits_of
from runner.results.folder import Run
from runner.results.prediction import predictions_of
from runner.results.ranking import rankings_of
from runner.results.records import Result, flatten
from runner.units import AxisValue, Scalar

if TYPE_CHECKING:
    import pandas

# The axes and the metrics stand between these two groups of columns.
_LEADING = RESULT_COLUMNS[: RESULT_COLUMNS.index("checked")]
_TRAILING = RESULT_COLUMNS[RESULT_COLUMNS.index("checked") :]

Cells = dict[str, AxisValue | None]


def _run_cells(run: Run, result: Result, fit: Fit | None) -> Cells:
    """What the run adds to a result's row: its commit, start and tags, and the result's ties, fit and verdict."""
    info = run.info
    cells: Cells = {"commit": info.environment.get("git_commit"), "started": info.started_iso}
    cells |= {f"tags.{name}": value for name, value in info.config.get("tags", {}).items()}
    if run.winners:
        cells["within_noise"] = "; ".join(run.winners.ties[result.case_key]) or None
    if fit:
        cells |= {**{name: fit.metrics.get(name) for name in FIT_METRICS}, "fit": " ".join(fit.lines())}
    if verdict := run.verdict_on(result):
        cells |= {
            "verdict": verdict.verdict,
            "ratio": verdict.ratio,
            "ratio_low": verdict.low,
            "ratio_high": verdict.high,
            "memory_ratio": verdict.memory_ratio,
            "memory_failure": verdict.memory_failure,
        }
    return cells


def _variant_cells(run: Run) -> dict[tuple[str, str], Cells]:
    """What the run says of whole variants, by benchmark and variant: their places, and what they predict."""
    cells: dict[tuple[str, str], Cells] = defaultdict(dict)
    for ranking in rankings_of([run]):
        for one in ranking.candidates:
            cells[ranking.bench, one.name] = {
                "ranking.standing": one.standing,
                "ranking.rank": one.rank,
                "ranking.tied": bool(ranking.ties_of(one)),
                "ranking.speedup": one.speedup,
                "ranking.confirmed": one.is_confirmed,
                "ranking.cause": one.cause,
            }
    predictions = predictions_of([run])
    for prediction in predictions if len({prediction.place for prediction in predictions}) == 1 else ():
        for gain in prediction.gains:
            if len(gain.benches) == 1:
                cells[gain.benches[0], gain.variant]["predicted_speedup"] = prediction.speedup_of(gain)
    return cells


def _result_cells(result: Result) -> Cells:
    cells: Cells = {name: getattr(result, name) for name in (*_LEADING[1:], "checked", "reason", "elapsed_s")}
    cells["culprits"] = " ".join(map(str, result.culprits)) or None
    cells["warnings"] = "\n".join(result.warnings) or None
    return cells


def _method_cells(result: Result) -> Cells:
    """A result's method and its probes. A plain value keeps its type, and any other becomes text."""
    cells: Cells = {**flatten(result.method, "method.")}
    cells |= {f"method.{name}": value for name, value in result.method.items() if isinstance(value, Scalar | None)}
    return cells | flatten(result.checks, "checks.")


def _prefix_taken(cells: Mapping[str, AxisValue | None], taken: set[str], prefix: str) -> Cells:
    return {prefix + name if name in taken else name: value for name, value in cells.items()}


def to_records(runs: list[Run]) -> tuple[list[str], list[Cells]]:
    """The columns and the rows of the table. An axis that is named like another column becomes `axis.<name>`."""
    results = [(run, result) for run in runs for result in run.results]
    metrics = dict.fromkeys(name for _, result in results for name in result.metrics)
    taken_from_axes = {*_LEADING, *_TRAILING, *metrics}
    # The run's columns were added later, so an axis or a metric of the same name keeps its column.
    taken_from_run = {name for run, result in results for name in (*result.axes, *run.info.swept)} | set(metrics)
    axis_columns: dict[str, None] = {}
    method_columns: dict[str, None] = {}
    run_columns: dict[str, None] = {}
    fits = {run.path: fits_of(run) for run in runs}
    of_variants = {run.path: _variant_cells(run) for run in runs}
    rows = []
    for run, result in results:
        swept = {name: value for name, value in run.info.swept.items() if name != "bench"}
        axes = _prefix_taken(swept | result.axes, taken_from_axes, "axis.")
        method = _method_cells(result)
        of_variant = of_variants[run.path].get((result.bench, result.labels.get("variant", "")), {})
        of_run = _run_cells(run, result, fits[run.path].get(result.case_key)) | of_variant
        of_run = _prefix_taken(of_run, taken_from_run, "run.")
        axis_columns |= dict.fromkeys(axes)
        method_columns |= dict.fromkeys(method)
        run_columns |= dict.fromkeys(of_run)
        rows.append({**method, **axes, **result.metrics, **_result_cells(result), **of_run, "run": run.id})
    columns = [*_LEADING, *axis_columns, *metrics, *_TRAILING, *method_columns, *run_columns]
    return list(dict.fromkeys(columns)), rows


def to_frame(runs: list[Run]) -> "pandas.DataFrame":
    """The table as a DataFrame, with NaN for what was not measured."""
    import pandas

    columns, rows = to_records(runs)
    return pandas.DataFrame(rows, columns=columns)
