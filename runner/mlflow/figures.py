"""A series' figures as MLflow's metrics: each at its steps, the summaries, and those that views chart."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from runner.metrics import METRICS, RATES
from runner.mlflow.entry import Metrics
from runner.mlflow.keys import safe_key
from runner.results.folder import Run
from runner.results.records import Result
from runner.results.series import Point, Series, gather_points, speedups
from runner.results.verdicts import Verdict

# What people ask first comes first: which variant is faster, and for a collective its bus bandwidth.
CHARTED = tuple(
    dict.fromkeys(["ab.ratio", "speedup", "busbw_gb_s", *(name for name, metric in METRICS.items() if metric.chart)])
)
MEAN_SPEEDUP = "speedup.geomean"
LAST_AT_TAG = "last.at"


def section_of(x: str | None) -> str:
    return safe_key(f"by {x[:100]}") if x else "single"


def chart_key(x: str | None, name: str, at_zero: bool = False) -> str:
    """A chart shows every run that has its metric, so each x axis needs metrics of its own."""
    return f"{section_of(x)}/{name}{' at 0' if at_zero else ''}"


@dataclass(frozen=True)
class Figures:
    run: Run
    series: Series
    speedups: dict[int, float]  # by step

    @property
    def x(self) -> str | None:
        return self.series.points[0].result.x

    @cached_property
    def verdicts(self) -> dict[int, Verdict]:
        return {point.step: found for point in self.series.points if (found := self.run.verdict_on(point.result))}

    def _of(self, point: Point) -> dict[str, float]:
        values = {name: float(value) for name, value in point.metrics.items() if name != "speedup"}
        if point.step in self.speedups:
            values["speedup"] = self.speedups[point.step]
        if found := self.verdicts.get(point.step):
            ratios = {"ab.ratio": found.ratio, "ab.ratio_low": found.low, "ab.ratio_high": found.high}
            values |= {name: value for name, value in ratios.items() if value}
        return values

    @cached_property
    def curves(self) -> dict[str, dict[int, float]]:
        """Each metric's values, by rising step."""
        curves: dict[str, dict[int, float]] = {}
        for point in self.series.points:
            if abs(point.step) < 2**63:  # a step is an int64
                for name, value in self._of(point).items():
                    curves.setdefault(name, {})[int(point.step)] = value
        return curves

    @cached_property
    def _best_steps(self) -> dict[str, int]:
        curves = {name: self.curves[name] for name in ("time_us", *RATES) if name in self.curves}
        return {name: (max if name in RATES else min)(curve, key=curve.__getitem__) for name, curve in curves.items()}

    def measured(self) -> Metrics:
        metrics = [
            (safe_key(name), value, step) for name, curve in self.curves.items() for step, value in curve.items()
        ]
        return metrics + [(f"best.{name}", self.curves[name][step], 0) for name, step in self._best_steps.items()]

    def for_views(self) -> Metrics:
        metrics: Metrics = []
        for name in CHARTED:
            curve = self.curves.get(name, {})
            metrics += [(chart_key(self.x, name), value, step) for step, value in curve.items()]
            if self.x and 0 in curve:  # a logarithmic axis has no place for it
                metrics.append((chart_key(self.x, name, at_zero=True), curve[0], 0))
        if self.speedups:
            metrics.append((MEAN_SPEEDUP, statistics.geometric_mean(self.speedups.values()), 0))
        return metrics

    def places(self) -> dict[str, str]:
        """Tags that say at which x each figure in MLflow's table was measured."""
        if not (x := self.x):
            return {}
        labels = {point.step: f"{x}={point.result.label(x)}" for point in self.series.points if x in point.result.axes}
        steps = {f"best.{name}.at": step for name, step in self._best_steps.items()}
        if times := self.curves.get("time_us") or self.curves.get("profiled_time_us"):
            steps[LAST_AT_TAG] = max(times)
        return {tag: labels[step] for tag, step in steps.items() if step in labels}


def figures_of(run: Run, series: list[Series], baselines: Iterable[Result] = ()) -> list[Figures]:
    """Speed-ups are worked out from the medians, as the terminal's are. `baselines` may have any that `series` lack."""
    known = [*gather_points(baselines), *(point for one in series for point in one.points)]
    points = [point for point in known if point.result.baseline]
    ratios = {point.result.key[:3]: ratio for point, ratio in zip(points, speedups(points), strict=True)}
    return [
        Figures(run, one, {point.step: ratio for point in one.points if (ratio := ratios.get(point.result.key[:3]))})
        for one in series
    ]
