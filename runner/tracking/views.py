"""Saved views, which open MLflow's UI on overlaid curves. Their format is the UI's own, so a browser test guards it."""

import hashlib
import re
from typing import Any

from runner.results.folder import Run
from runner.tracking.entry import RUN_TAG, STATUS_TAG
from runner.tracking.layout import safe_key

_CHARTED = ("busbw_gb_s", "time_us", "bandwidth_gb_s", "tflops", "items_per_s", "profiled_time_us")
_MAX_AXIS_COLUMNS = 8
_WORKFLOW = "workflowType=machine_learning"  # without it, a new browser lands on the GenAI pages


def folder_ids(runs: list[Run]) -> list[str]:
    """The id of each run, or of its sweep where it is one job among several."""
    return list(dict.fromkeys(run.id if len(runs) == 1 else run.id.partition("/")[0] for run in runs))


def view_key(runs: list[Run]) -> str:
    """Keys sort by time, as ids do, so that the oldest views can be dropped."""
    ids = sorted(run.id for run in runs)
    digest = hashlib.sha256("\n".join(ids).encode()).hexdigest()[:6]
    return f"kernrig-{re.sub(r'[^0-9]', '', ids[-1])[:14]}-{digest}"


def search_filter(runs: list[Run]) -> str | None:
    """None where it takes a list of MLflow's own run ids, since filters have no OR."""
    ids = folder_ids(runs)
    if len(ids) > 1 or not re.fullmatch(r"[\w./-]+", ids[0]):
        return None
    match = f"= '{ids[0]}'" if len(runs) == 1 else f"LIKE '{ids[0]}/%'"
    return f"tags.`{RUN_TAG}` {match} AND tags.`{STATUS_TAG}` != 'skipped'"


def _chart(metric: str, kind: str) -> dict[str, Any]:
    return {
        "uuid": f"{kind}-{metric}",
        "type": kind,
        "metricSectionId": "benchmarks",
        "runsCountToCompare": 100,
        "deleted": False,
        "isGenerated": False,
        "metricKey": metric,
        "selectedMetricKeys": [metric],
        "xAxisKey": "step",
        "xAxisScaleType": "log",
        "scaleType": "log" if metric.endswith("time_us") else "linear",
        "useGlobalXaxisKey": False,
        "lineSmoothness": 0,
        "range": {},
        "selectedXAxisMetricKey": "",
        "yAxisKey": "metric",
        "yAxisExpressions": [],
        "displayPoints": True,
    }


def build_view(runs: list[Run]) -> dict[str, Any]:
    """All of a view but its filter."""
    results = [result for run in runs for result in run.results if result.status != "skipped"]
    along_x = {name for result in results if result.x for name in result.metrics}
    single = {name for result in results if not result.x for name in result.metrics}  # step 0 is off a log scale
    charts = [_chart(name, "LINE") for name in _CHARTED if name in along_x]
    for name in _CHARTED:
        if name in single:
            charts.append(_chart(name if name.startswith("profiled") else f"best.{name}", "BAR"))
    steps = list(dict.fromkeys(result.x for result in results if result.x))
    axes = dict.fromkeys(axis for result in results for axis in result.axes if axis != result.x)
    params = dict.fromkeys(["bench", "device", *map(safe_key, list(axes)[:_MAX_AXIS_COLUMNS])])
    best = [f"best.{name}" for name in _CHARTED if name in along_x | single and not name.startswith("profiled")]
    return {
        "runsHiddenMode": "SHOW_ALL",
        "orderByKey": "tags.`mlflow.runName`",
        "orderByAsc": True,
        "selectedColumns": [
            *(f"metrics.`{name}`" for name in best),
            *(f"params.`{name}`" for name in params),
            f"tags.`{STATUS_TAG}`",
        ],
        "compareRunSections": [
            {
                "uuid": "benchmarks",
                "name": f"Step = {' or '.join(steps[:4])}" if steps else "Benchmarks",
                "display": True,
                "isReordered": True,
                "deleted": False,
                "isGenerated": False,
                "columns": 2,
                "cardHeight": 520,
            }
        ],
        "compareRunCharts": charts,
    }


def runs_link(base: str, experiment_id: str) -> str:
    return f"{base}/#/experiments/{experiment_id}/runs?{_WORKFLOW}"


def curves_link(base: str, experiment_id: str, key: str) -> str:
    return f"{base}/#/experiments/{experiment_id}/runs?viewStateShareKey={key}&compareRunsMode=CHART&{_WORKFLOW}"
