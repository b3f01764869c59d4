"""A series' figures as MLflow's metrics: each at its steps, the summaries, and those that views chart."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from runner.metrics import METRICS, RATES
from runner.mlflow.schema import Metrics, safe_key
from runner.results.fit import Fit, fit_series
from runner.results.folder import Run
from runner.results.ranking import first_candidates, rankings_of
from runner.results.records import Result
from runner.results.series import Point, Series, gather_points, gather_series, speedups
from runner.results.verdicts import Verdict

# What people ask first comes first: which variant is faster, and for a collective its bus bandwidth.
CHARTED = tuple(
    dict.fromkeys(["ab.ratio", "speedup", "busbw_gb_s", *(name for name, metric in METRICS.items() if metric.chart)])
)
MEAN_SPEEDUP = "speedup.geomean"
LAST_AT_TAG = "last.at"
_CANDIDATES = 20  # a chart has no room for more, and each costs a third as much as measuring a small one


def section_of(x: str | None) -> str:
    """The name of the section that holds the charts over an x axis."""
    return safe_key(f"by {x[:100]}") if x else "single"


def chart_key(x: str | None, name: str, at_zero: bool = False) -> str:
    """The key under which a metric is charted. A chart shows every run that has it, so each x axis needs its own."""
    return f"{section_of(x)}/{name}{' at 0' if at_zero else ''}"


@dataclass(frozen=True)
class Figures:
    """A series of a run, with the figures that are logged for it."""

    run: Run
    series: Series
    speedups: dict[int, float]  # by step

    @property
    def first(self) -> Result:
        """The first result, for what all of the series' results share."""
        return self.series.points[0].result

    @property
    def x(self) -> str | None:
        return self.first.x

    @cached_property
    def verdicts(self) -> dict[int, Verdict]:
        """The verdicts of `ab`, by step."""
        verdicts = {point.step: self.run.verdict_on(point.result) for point in self.series.points}
        return {step: verdict for step, verdict in verdicts.items() if verdict}

    def _values_at(self, point: Point) -> dict[str, float]:
        values = {name: float(value) for name, value in point.metrics.items() if name != "speedup"}
        if point.step in self.speedups:
            values["speedup"] = self.speedups[point.step]
        if verdict := self.verdicts.get(point.step):
            ratios = {"ab.ratio": verdict.ratio, "ab.ratio_low": verdict.low, "ab.ratio_high": verdict.high}
            ratios["ab.memory_ratio"] = verdict.memory_ratio
            values |= {name: value for name, value in ratios.items() if value}
        return values

    @cached_property
    def curves(self) -> dict[str, dict[int, float]]:
        """Each metric's values, by rising step."""
        curves: dict[str, dict[int, float]] = {}
        for point in self.series.points:
            if abs(point.step) < 2**63:  # a step is an int64
                for name, value in self._values_at(point).items():
                    curves.setdefault(name, {})[int(point.step)] = value
        return curves

    @cached_property
    def _best_steps(self) -> dict[str, int]:
        """The step of the lowest time, and of the highest value of each rate."""
        steps = {}
        for name in ("time_us", *RATES):
            if curve := self.curves.get(name):
                best = max if name in RATES else min
                steps[name] = best(curve, key=curve.__getitem__)
        return steps

    @cached_property
    def fit(self) -> Fit | None:
        return fit_series(self.series)

    @property
    def fitted(self) -> dict[str, float]:
        """The figures of a collective's fit. A metric of the user's own keeps its name."""
        return {name: value for name, value in self.fit.metrics.items() if name not in self.curves} if self.fit else {}

    def measured(self) -> Metrics:
        """Every metric under its own name, and the best values."""
        metrics: Metrics = []
        for name, curve in self.curves.items():
            metrics += [(safe_key(name), value, step) for step, value in curve.items()]
        metrics += [(f"best.{name}", self.curves[name][step], 0) for name, step in self._best_steps.items()]
        return metrics

    def for_views(self) -> Metrics:
        """The metrics that views chart, under their keys for that, the mean speed-up, and the fit."""
        metrics: Metrics = []
        for name in CHARTED:
            curve = self.curves.get(name, {})
            metrics += [(chart_key(self.x, name), value, step) for step, value in curve.items()]
            if self.x and 0 in curve:  # a logarithmic axis has no place for it
                metrics.append((chart_key(self.x, name, at_zero=True), curve[0], 0))
        if self.speedups:
            metrics.append((MEAN_SPEEDUP, statistics.geometric_mean(self.speedups.values()), 0))
        return metrics + [(name, value, 0) for name, value in self.fitted.items()]

    def location_tags(self) -> dict[str, str]:
        """Tags that say at which x each figure in MLflow's table was measured."""
        x = self.x
        if not x:
            return {}
        labels = {point.step: f"{x}={point.result.label(x)}" for point in self.series.points if x in point.result.axes}
        steps = {f"best.{name}.at": step for name, step in self._best_steps.items()}
        if times := self.curves.get("time_us") or self.curves.get("profiled_time_us"):
            steps[LAST_AT_TAG] = max(times)
        return {tag: labels[step] for tag, step in steps.items() if step in labels}


def figures_of(run: Run, series: list[Series], baselines: Iterable[Result] = ()) -> list[Figures]:
    """Give each series its speed-ups, which come from the medians as the terminal's do.

    `baselines` may have results of baselines that `series` lack.
    """
    points = list(gather_points(baselines))
    for curve in series:
        points += curve.points
    compared = [point for point in points if point.result.baseline]
    ratios = {point.result.key[:3]: ratio for point, ratio in zip(compared, speedups(compared), strict=True)}

    figures = []
    for curve in series:
        by_step = {}
        for point in curve.points:
            if ratio := ratios.get(point.result.key[:3]):
                by_step[point.step] = ratio
        figures.append(Figures(run, curve, by_step))
    return figures


def figures_of_run(run: Run) -> list[Figures]:
    """The figures of all of a run's series that MLflow gets. Of many candidates, it gets the first of the ranking."""
    shown = first_candidates(rankings_of([run]), _CANDIDATES)
    copied = []
    for figures in figures_of(run, gather_series(run.results)):
        how = shown.get((run.id, figures.first.bench, figures.first.labels.get("variant", "")), "whole")
        if how != "not":
            copied.append(figures if how == "whole" else replace(figures, speedups={}))
    return copied
