"""Results as one wide table, with a row for each and the axes and metrics as columns."""

from typing import TYPE_CHECKING

from runner.results.flat import flatten
from runner.results.folder import Run
from runner.units import Scalar

if TYPE_CHECKING:
    import pandas

_LEADING = ("run", "case", "bench", "kind", "host", "device", "round", "status")
_TRAILING = ("checked", "reason", "culprits", "warnings", "elapsed_s")

Cells = dict[str, Scalar | None]


def to_records(runs: list[Run]) -> tuple[list[str], list[Cells]]:
    """The columns, and the rows. An axis that is named like another column becomes `axis.<name>`."""
    pairs = [(run, result) for run in runs for result in run.results]
    metrics = dict.fromkeys(name for _, result in pairs for name in result.metrics)
    taken = {*_LEADING, *_TRAILING, *metrics}
    axes: dict[str, None] = {}
    methods: dict[str, None] = {}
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
        rows.append({**method, **values, **result.metrics, **own, "run": run.id})
    return list(dict.fromkeys([*_LEADING, *axes, *metrics, *_TRAILING, *methods])), rows


def to_frame(runs: list[Run]) -> "pandas.DataFrame":
    """What was not measured is NaN."""
    import pandas

    columns, rows = to_records(runs)
    return pandas.DataFrame(rows, columns=columns)
