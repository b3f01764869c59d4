"""Results as one wide table, with a row for each and the axes and metrics as columns."""

from typing import TYPE_CHECKING

from runner.metrics import RESULT_COLUMNS
from runner.results.folder import Run
from runner.results.records import Result, flatten
from runner.units import AxisValue, Scalar

if TYPE_CHECKING:
    import pandas

_LEADING, _TRAILING = (
    RESULT_COLUMNS[: RESULT_COLUMNS.index("checked")],
    RESULT_COLUMNS[RESULT_COLUMNS.index("checked") :],
)

Cells = dict[str, AxisValue | None]


def _about(run: Run, result: Result) -> Cells:
    info = run.info
    cells: Cells = {"commit": info.environment.get("git_commit"), "started": info.started_iso}
    cells |= {f"tags.{name}": value for name, value in info.config.get("tags", {}).items()}
    if run.winners:
        cells["within_noise"] = "; ".join(run.winners.ties[result.key[:3]]) or None
    if found := run.verdict_on(result):
        cells |= {"verdict": found.verdict, "ratio": found.ratio, "ratio_low": found.low, "ratio_high": found.high}
    return cells


def to_records(runs: list[Run]) -> tuple[list[str], list[Cells]]:
    """The columns, and the rows. An axis that is named like another column becomes `axis.<name>`."""
    pairs = [(run, result) for run in runs for result in run.results]
    metrics = dict.fromkeys(name for _, result in pairs for name in result.metrics)
    taken = {*_LEADING, *_TRAILING, *metrics}
    axes: dict[str, None] = {}
    methods: dict[str, None] = {}
    later: dict[str, None] = {}
    axis_names = {name for run, result in pairs for name in (*result.axes, *run.info.swept)}
    rows = []
    for run, result in pairs:
        swept = {name: value for name, value in run.info.swept.items() if name != "bench"}
        values = {f"axis.{name}" if name in taken else name: value for name, value in (swept | result.axes).items()}
        method: Cells = {**flatten(result.method, "method.")}
        method |= {f"method.{name}": value for name, value in result.method.items() if isinstance(value, Scalar | None)}
        axes |= dict.fromkeys(values)
        methods |= dict.fromkeys(method)
        own: Cells = {name: getattr(result, name) for name in (*_LEADING[1:], "checked", "reason", "elapsed_s")}
        own["culprits"] = " ".join(map(str, result.culprits)) or None
        own["warnings"] = "\n".join(result.warnings) or None
        # These came later, so an axis or a metric of the same name keeps its column.
        about = {
            f"run.{name}" if name in (*axis_names, *metrics) else name: value
            for name, value in _about(run, result).items()
        }
        later |= dict.fromkeys(about)
        rows.append({**method, **values, **result.metrics, **own, **about, "run": run.id})
    return list(dict.fromkeys([*_LEADING, *axes, *metrics, *_TRAILING, *methods, *later])), rows


def to_frame(runs: list[Run]) -> "pandas.DataFrame":
    """What was not measured is NaN."""
    import pandas

    columns, rows = to_records(runs)
    return pandas.DataFrame(rows, columns=columns)
