"""Which series MLflow gets of a folder. Jobs of a sweep that differ only along x are joined into one curve."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from runner.mlflow.figures import Figures, figures_of
from runner.mlflow.predictions import predictions_in_words
from runner.results.folder import Run, open_runs, open_sweep
from runner.results.ranking import first_candidates, rankings_of
from runner.results.records import Result, device_models
from runner.results.series import Point, gather_series

_CANDIDATES = 20  # a chart has no room for more, and each costs a third as much as measuring a small one


def jobs_beside(runs: list[Run]) -> list[Run]:
    """All jobs of the sweep that these runs belong to, or the runs themselves if they belong to none."""
    folder = runs[0].path.parent
    if not runs[0].is_job or not open_sweep(folder):
        return runs
    given = {run.id: run for run in runs}  # whose results may have been read already
    return [given.get(job.id, job) for job in open_runs(folder)]


def is_on_sweeps_curve(run: Run, result: Result) -> bool:
    """Whether a result's x is swept, so that its series goes on in other jobs. The sides of a comparison never join."""
    if result.x not in run.info.swept or result.x not in result.axes:
        return False
    sweep = open_sweep(run.path.parent)
    return sweep is not None and not sweep.paired


def _figures_of_job(run: Run) -> list[Figures]:
    """The figures of a run's series. Of many candidates, MLflow gets the first of the ranking."""
    shown = first_candidates(rankings_of([run]), _CANDIDATES)
    predictions = predictions_in_words(run)
    copied = []
    for figures in figures_of(run, gather_series(run.results)):
        first = figures.first
        how = shown.get((run.id, first.bench, first.labels.get("variant", "")), "whole")
        if how != "not":
            prediction = predictions.get((first.bench, first.host, first.device))
            copied.append(replace(figures, speedups=figures.speedups if how == "whole" else {}, prediction=prediction))
    return copied


def own_figures(run: Run) -> list[Figures]:
    """The figures of the series that lie wholly in this run."""
    return [figures for figures in _figures_of_job(run) if not is_on_sweeps_curve(run, figures.first)]


def _swept_beside(run: Run, x: str | None) -> str:
    return repr(sorted((name, value) for name, value in run.info.swept.items() if name != x))


def has_several_hosts(run: Run) -> bool:
    return len(run.info.environment.get("hosts") or ()) > 1


def _curve_key(part: Figures) -> tuple[str, ...]:
    """The key that groups jobs' series into one curve, apart from the host."""
    series = part.series
    model = device_models(part.run.info.environment).get((series.host, series.device)) or ""
    return (series.name, _swept_beside(part.run, part.x), series.device, model)


def _joined(parts: list[Figures], unfinished: list[Run]) -> Figures:
    """Join the parts of a curve. Jobs that repeat an x count as further rounds of its case."""
    first, x = parts[0], parts[0].x
    rounds: dict[int, list[Result]] = defaultdict(list)
    ratios: dict[int, list[float]] = defaultdict(list)
    for part in parts:
        for point in part.series.points:
            rounds[point.step] += point.rounds
        for step, ratio in part.speedups.items():
            ratios[step].append(ratio)
    if first.first.candidate and not all(part.speedups for part in parts):  # the rest would flatter it
        ratios.clear()

    swept = {name: value for name, value in first.run.info.swept.items() if name != x}
    present = {part.run.id for part in parts}
    lacking = [job for job in unfinished if _swept_beside(job, x) == _swept_beside(first.run, x)]
    return Figures(
        run=Run(first.run.path, first.run.info.model_copy(update={"id": first.run.folder_id, "swept": swept})),
        series=replace(first.series, points=tuple(Point(tuple(rounds[step])) for step in sorted(rounds))),
        speedups={step: statistics.geometric_mean(values) for step, values in ratios.items()},
        joined=tuple(parts),
        curve_key=_curve_key(first),
        lacks_jobs=any(job.id not in present for job in lacking),
    )


def curves_of(jobs: Iterable[Run]) -> list[Figures]:
    """The figures of the curves that run across the jobs of one sweep."""
    parts = defaultdict(list)
    unfinished = []
    for job in jobs:
        if not job.is_over:
            unfinished.append(job)
        if any(result.x in job.info.swept for result in job.results):
            for figures in _figures_of_job(job):
                if is_on_sweeps_curve(job, figures.first):
                    host = figures.series.host if has_several_hosts(job) else None  # a queue picks a job's only host
                    parts[_curve_key(figures), host].append(figures)
    return [_joined(of_curve, unfinished) for of_curve in parts.values()]
