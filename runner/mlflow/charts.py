"""The charts of a saved view, in the format of MLflow's UI."""

from collections import defaultdict
from typing import Any

from runner.metrics import METRICS
from runner.mlflow.figures import CHARTED, Figures, chart_key, section_of

_TITLES = {"speedup": "speed-up over the first variant", "ab.ratio": "time of B over time of A"}
_LINEAR_UP_TO = 256  # steps that include 0 and spread wider than this stay on a logarithmic axis
_OTHER_METRICS = "Model metrics"  # where the UI puts a chart of its own for each metric that has none

Json = dict[str, Any]


def _section(name: str, is_open: bool = True) -> Json:
    # With two columns, a laptop's screen leaves each chart 180 px.
    return {"uuid": name, "name": name, "display": is_open, "isReordered": True, "columns": 1, "cardHeight": 440}


def _bars(x: str | None, key: str, title: str) -> Json:
    return {"uuid": key, "type": "BAR", "metricSectionId": section_of(x), "metricKey": key, "displayName": title}


def _lines(x: str, name: str, title: str, logarithmic: bool) -> Json:
    key = chart_key(x, name)
    return _bars(x, key, f"{title} (Step is {x})") | {
        "type": "LINE",
        "selectedMetricKeys": [key],
        "xAxisKey": "step",
        "xAxisScaleType": "log" if logarithmic else "linear",
        "scaleType": "log" if name.endswith("time_us") else "linear",
        "useGlobalXaxisKey": False,
        "lineSmoothness": 0,
        "range": {},
        "selectedXAxisMetricKey": "",
        "yAxisKey": "metric",
        "yAxisExpressions": [],
        "displayPoints": True,
    }


def _charts_of(x: str | None, name: str, having: list[Figures]) -> list[Json]:
    title = _TITLES.get(name) or f"{METRICS[name].chart}{', µs' if name.endswith('_us') else ''}"
    steps = sorted({step for figures in having for step in figures.curves[name]})
    if not x:
        return [_bars(x, chart_key(x, name), title)]
    if len(steps) == 1:
        point = next(point for point in having[0].series.points if point.step == steps[0])
        return [_bars(x, chart_key(x, name), f"{title}, at {x}={point.result.label(x)}")]
    if steps[0] > 0:
        return [_lines(x, name, title, logarithmic=True)]
    if steps[0] < 0 or len(steps) == 2 or steps[-1] <= _LINEAR_UP_TO * steps[1]:
        return [_lines(x, name, title, logarithmic=False)]
    return [_lines(x, name, title, logarithmic=True), _bars(x, chart_key(x, name, at_zero=True), f"{title}, at {x}=0")]


def charts(shown: list[Figures]) -> list[Json]:
    """For each x axis in turn."""
    by_axis: dict[str | None, list[Figures]] = defaultdict(list)
    for figures in shown:
        by_axis[figures.x].append(figures)
    found = []
    for x, alike in by_axis.items():
        for name in CHARTED:
            if having := [figures for figures in alike if name in figures.curves]:
                found += _charts_of(x, name, having)
    return found


def sections(found: list[Json]) -> list[Json]:
    names = dict.fromkeys(chart["metricSectionId"] for chart in found)
    return [*map(_section, names), _section(_OTHER_METRICS, is_open=False)]
