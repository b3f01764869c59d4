"""A series' figures as MLflow's metrics: each at its steps, the summaries, and those that views chart."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.metrics import METRICS, RATES
from runner.mlflow.outcomes import Outcome, outcomes_of
from runner.mlflow.schema import Metrics, safe_key
from runner.results.credit import BEARING_ON_FIGURES, warnings_with
from runner.results.fit import Fit, fit_series
from runner.results.folder import Run
from runner.results.records import Result
from runner.results.series import Point, Series, gather_points, series_key, speedups
from runner.results.verdicts import Verdict
from runner.units import abridged

# What people ask first comes first: which variant is faster, and for a collective its bus bandwidth.
CHARTED = tuple(
    dict.fromkeys(["ab.ratio", "speedup", "busbw_gb_s", *(name for name, metric in METRICS.items() if metric.chart)])
)
MEAN_SPEEDUP = "speedup.geomean"
LAST_AT_TAG = "last.at"
WORST_RATIOS = ("ab.worst_ratio", "ab.worst_low", "ab.worst_high")


def section_of(x: str | None) -> str:
    """The name of the section that holds the charts over an x axis."""
    return safe_key(f"by {x[:100]}") if x else "single"


def chart_key(x: str | None, name: str, at: str | None = None) -> str:
    """The key under which a metric is charted. A chart shows every run that has it, so each x axis needs its own.

    The key is also the only title that MLflow shows, so that of a bar chart names the x that it is `at`.
    """
    return f"{section_of(x)}/{safe_key(name[:80] if at is None else f'{name[:80]} at {at[:30]}')}"


@dataclass(frozen=True)
class Figures:
    """A series of a run, with the figures that are logged for it.

    The run of a curve across jobs is the first of them, under the sweep's id.
    """

    run: Run
    series: Series
    speedups: dict[int, float]  # by step
    outcome: Outcome | None = None  # of `ab`
    prediction: str | None = None  # of a captured call
    joined: tuple["Figures", ...] = ()  # this and the next two are of a curve across jobs
    curve_key: tuple[str, ...] = ()
    lacks_jobs: bool = False

    @property
    def parts(self) -> tuple["Figures", ...]:
        """The series as each of its jobs has it."""
        return self.joined or (self,)

    @property
    def is_complete(self) -> bool:
        return not self.lacks_jobs and all(part.series.complete for part in self.parts)

    @property
    def benchmark(self) -> dict[str, Any]:
        """The stored config of its variant, or else of its benchmark."""
        benchmark: dict[str, Any] = self.run.info.config.get("bench", {}).get(self.first.bench, {})
        return benchmark.get("variants", {}).get(str(self.first.axes.get("variant"))) or benchmark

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

    @property
    def charted(self) -> list[str]:
        """The metrics that get a chart, with the user's own last."""
        return [name for name in dict.fromkeys([*CHARTED, *self.benchmark.get("metrics", ())]) if name in self.curves]

    def label_at(self, step: int) -> str:
        """The value of x at a step, as it was written."""
        result = next(point.result for point in self.series.points if point.step == step)
        return result.label(self.x) if self.x and self.x in result.axes else str(step)

    def caveats(self, briefly: bool = False) -> list[str]:
        """The first sentence of each warning that bears on a figure, with its x unless every x has it.

        `briefly` keeps only the first clause, for a series' name.
        """
        places: dict[str, dict[str, None]] = {}
        for point in self.series.points:
            for text in warnings_with(point.rounds, BEARING_ON_FIGURES).values():
                seen = re.split(r"[.:,] | \(" if briefly else r"\. ", text)[0]
                places.setdefault(seen, {})[self.label_at(point.step)] = None
        limit, everywhere = 2 if briefly else 8, len(self.series.points)
        return [
            seen if len(at) == everywhere else f"{self.x}={abridged(list(at), limit)}: {seen}"
            for seen, at in places.items()
        ]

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
        """The metrics that views chart, under their keys for that, and the summaries that their tables show."""
        metrics: Metrics = []
        for name in self.charted:
            curve = self.curves[name]
            metrics += [(chart_key(self.x, name), value, step) for step, value in curve.items()]
            for step, value in curve.items():
                if self.x and (len(curve) == 1 or step == 0):  # a logarithmic axis has no place for 0
                    metrics.append((chart_key(self.x, name, self.label_at(step)), value, 0))
        if self.speedups:  # over the cases of every job, as in the terminal
            ratios = [ratio for part in self.parts for ratio in part.speedups.values()]
            metrics.append((MEAN_SPEEDUP, statistics.geometric_mean(ratios), 0))
        if worst := self.outcome and self.outcome.worst:
            values = zip(WORST_RATIOS, (worst.ratio, worst.low, worst.high), strict=True)
            metrics += [(name, value, 0) for name, value in values if value]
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
    ratios = {point.result.case_key: ratio for point, ratio in zip(compared, speedups(compared), strict=True)}

    outcomes = outcomes_of(run)
    figures = []
    for curve in series:
        by_step = {}
        for point in curve.points:
            if ratio := ratios.get(point.result.case_key):
                by_step[point.step] = ratio
        figures.append(Figures(run, curve, by_step, outcomes.get(series_key(curve.points[0].result))))
    return figures
