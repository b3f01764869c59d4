"""What the commands do, as functions that take requests, return data and print nothing.

A failed case is a result. A bad request raises `runner.errors.ConfigError`. Pass a `Listener` to hear of progress.
Each function imports what it needs, so that a mistake in a config is reported without waiting for the rest.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.request import Request
from runner.config.schema import Mlflow
from runner.errors import ConfigError
from runner.results.folder import LATEST, Run, find_folder, is_outputs_folder
from runner.runs.finished import Finished, Listener
from runner.stats.verdict import DEFAULT_THRESHOLD
from runner.textfiles import expand_home

if TYPE_CHECKING:
    import pandas

    from runner.ab.compare import Comparison
    from runner.draft.capture.config import Captured
    from runner.draft.problems.bundle import ImportedProblems
    from runner.importers.torch_trace import Replay
    from runner.mlflow.reader import Reader
    from runner.plan.case import Case
    from runner.stats.history import Trend

__all__ = [
    "Finished",
    "Listener",
    "Plan",
    "Request",
    "ab",
    "bench",
    "bisect",
    "capture",
    "compare",
    "history",
    "import_log",
    "import_problems",
    "import_trace",
    "load",
    "open_stored",
    "plan",
    "resume",
    "run",
]

Place = str | os.PathLike[str]
Store = Mlflow | Mapping[str, Any] | None  # where to read runs beside `output_dir`, as in {"uri": "http://tracker"}
_SILENT = Listener()


@dataclass(frozen=True)
class Plan:
    """What a request would measure."""

    cases: list[Case]  # empty on a host that only served the first of a launch
    jobs: int
    is_first_trial: bool  # an optimising sweeper will choose the jobs, and this is one that it might


def _reader(output_dir: Place, mlflow: Store, listener: Listener) -> Reader:
    from pydantic import ValidationError

    from runner.mlflow.reader import Reader
    from runner.results.records import first_problem

    try:
        settings = Mlflow.model_validate(mlflow or {})
    except ValidationError as error:
        raise ConfigError(f"mlflow: {first_problem(error)}") from None
    return Reader(Path(output_dir), settings, listener.notice)


def run(
    request: Request, listener: Listener = _SILENT, *, steps: int | None = None, build: str | None = None
) -> Finished:
    """Measure a run, a sweep or an optimising sweeper's trials, and store them.

    `steps` and `build` are for a request that has a `revision`.
    """
    from runner.config.sweep import Jobs

    sweep = Jobs(request)
    if request.revision:
        from runner.ab.revisions import measure_revisions

        return measure_revisions(sweep, request.revision, steps, build, request.recorded(), listener)
    if steps is not None or build:
        raise ConfigError("--steps and --build are for revisions. Name one as git:REV, or a range as git:A..B")
    if sweep.adaptive:
        from runner.runs.optimize import optimize

        return optimize(sweep, request.recorded(), listener)
    if sweep.remote:
        from runner.runs.submit import submit_sweep

        return submit_sweep(sweep, request.recorded(), listener)
    from runner.runs.run import run_sweep

    return run_sweep(sweep, request.recorded(), listener)


def bench(subject: Any = None, /, *, name: str | None = None, listener: Listener = _SILENT, **keys: Any) -> Finished:
    """Measure a function of this process, or a mapping of variants. `keys` are a benchmark's or the root's."""
    from runner.runs.functions import output_dir_in, request_for, using_functions

    with using_functions(output_dir_in(keys)):
        return run(request_for(subject, name, keys), listener)


def plan(request: Request, listener: Listener = _SILENT) -> Plan:
    """Validate a request, compile its sources and list its cases. Nothing is measured or stored."""
    from runner.config.sweep import Jobs

    if request.revision:
        raise ConfigError("a plan is of the working tree, so its request cannot have a revision")
    sweep = Jobs(request)
    jobs = [sweep.trial(None)] if sweep.adaptive else sweep.expand()
    from runner.runs.run import list_cases

    return Plan(list_cases(jobs, listener), len(jobs), sweep.adaptive)


def capture(
    request: Request, config: Place, *, modules: Sequence[str] = (), share: float = 0.95, listener: Listener = _SILENT
) -> Captured:
    """Write a new config of the ops that a request's one case makes, and list them by their times.

    The classes in `modules` are taken whole. The config has the ops that make up `share` of the time in ops.
    """
    from runner.draft.capture.config import capture_to

    return capture_to(request, expand_home(config), modules, share, listener)


def resume(
    run: Place = LATEST,
    *,
    failed: bool = False,
    secrets: Mapping[str, Any] | None = None,
    output_dir: Place = "outputs",
    mlflow: Mlflow | None = None,
    listener: Listener = _SILENT,
) -> Finished:
    """Measure what a stored run lacks; with `failed`, its failures too.

    `secrets` has the values under `env` that were not stored, where the environment lacks them. The keys that `mlflow`
    was given replace the run's own.
    """
    from runner.runs import resume
    from runner.runs.hosts import serve_unless_first

    if served := serve_unless_first((), "`resume`", secrets):  # only the first host has the folder
        return served
    folder = find_folder(os.fspath(run), Path(output_dir))
    return resume.resume(folder, failed, mlflow or Mlflow(), {**os.environ, **(secrets or {})}, listener)


def ab(
    a: Request,
    b: Request,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    max_rounds: int | None = None,
    ignore: Collection[str] = (),
    build: str | None = None,
    exact: bool = False,
    explain: bool = True,
    listener: Listener = _SILENT,
) -> Finished:
    """Measure both sides in turn until each case is decided. The answer is in `verdicts`."""
    from runner.config.sweep import Jobs

    sweeps = (Jobs(a), Jobs(b))
    from runner.ab import driver
    from runner.ab.comparison import Rules

    command_line = a.recorded() if a.command_line else ["kernrig", "ab", a.as_word(), b.as_word()]
    rules = Rules(threshold, max_rounds, ignore, explain)
    return driver.ab(sweeps, (a.revision, b.revision), rules, build, exact, command_line, listener)


def bisect(
    good: str,
    bad: str,
    request: Request,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    max_rounds: int | None = None,
    ignore: Collection[str] = (),
    build: str | None = None,
    explain: bool = True,
    listener: Listener = _SILENT,
) -> Finished:
    """Find the first commit after `good` that is slower. The answer is in `bisection`."""
    from runner.config.sweep import Jobs

    sweep = Jobs(request)
    from runner.ab import bisect
    from runner.ab.comparison import Rules

    command_line = request.recorded()
    if not request.command_line:
        command_line = ["kernrig", "bisect", good, bad, *command_line[1:]]
    return bisect.bisect(
        sweep, (good, bad), Rules(threshold, max_rounds, ignore, explain), build, command_line, listener
    )


def history(
    cases: str = "*",
    *,
    tags: Sequence[str] = (),
    by: str | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    output_dir: Place = "outputs",
    mlflow: Store = None,
    listener: Listener = _SILENT,
) -> list[Trend]:
    """Each case's times over the stored runs, and where they changed. `by` is "commit" or "time"."""
    from runner.ab.history import history_of

    with _reader(output_dir, mlflow, listener) as reader:
        return history_of(cases, tags, by, threshold, reader, listener.notice)


def compare(
    old: Place,
    new: Place,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    ignore: Collection[str] = (),
    fail_on: Collection[str] | None = None,
    output_dir: Place = "outputs",
    mlflow: Store = None,
    listener: Listener = _SILENT,
) -> Comparison:
    """Verdicts from two stored runs or sweeps. `fail_on` is by default that of the new one.

    Two runs that Nsight Compute has profiled get no verdicts. What differs between them is in `profiles`.
    """
    from runner.ab.compare import compare_runs

    with _reader(output_dir, mlflow, listener) as reader:
        newer = reader.find(os.fspath(new))
        older = reader.find(os.fspath(old), other_than=newer)
        return compare_runs(reader.open([older]), reader.open([newer]), threshold, ignore, fail_on)


def import_log(
    *logs: Place,
    op: str | None = None,
    world_size: int | None = None,
    tags: Mapping[str, str] | None = None,
    env: Mapping[str, str] | None = None,
    output_dir: Place = "outputs",
    mlflow: Mlflow | None = None,
    command_line: Sequence[str] = (),
    listener: Listener = _SILENT,
) -> Finished:
    """Make a run from the output of nccl-tests, NVBench or Nsight Compute, with the labels `tags` and `env`.

    `op` and `world_size` are for a log that does not tell them.
    """
    from runner.importers.files import read_files
    from runner.runs.run import store_imported

    imported = read_files([expand_home(log) for log in logs], op, world_size)
    words = Request(command_line=command_line or ("import", *map(str, logs))).recorded()
    labels = {key: dict(given) for key, given in (("tags", tags), ("env", env)) if given}
    return store_imported(imported, labels, mlflow or Mlflow(), Path(output_dir), words, listener)


def import_problems(folder: Place, config: Place, names: Sequence[str] = ()) -> ImportedProblems:
    """Write a new config of a folder's problems of SOL-ExecBench or FlashInfer Trace, or of those in `names`."""
    from runner.draft.problems import bundle

    return bundle.import_problems(expand_home(folder), expand_home(config), names)


def import_trace(trace: Place, *, world_size: int | None = None) -> Replay:
    """The collectives in a trace of torch.profiler, and a config that measures them."""
    from runner.importers.torch_trace import read_trace

    return read_trace(expand_home(trace), world_size)


def open_stored(
    runs: Iterable[Place], *, output_dir: Place = "outputs", mlflow: Store = None, listener: Listener = _SILENT
) -> list[Run]:
    """Open stored runs, each once. A sweep stands for its jobs."""
    with _reader(output_dir, mlflow, listener) as reader:
        return reader.open([reader.find(os.fspath(run)) for run in runs])


def load(
    run: Place | Iterable[Place] = LATEST,
    *more: Place,
    output_dir: Place | None = None,
    mlflow: Store = None,
    listener: Listener = _SILENT,
) -> pandas.DataFrame:
    """The results of runs and sweeps, a row each. A run is what `run()` gave, a folder, an id, "latest" or "tag:".

    A last argument that is a folder of runs is `output_dir`.
    """
    from runner.results.frame import to_frame

    runs = [*([run] if isinstance(run, str | os.PathLike) else run), *more]
    if output_dir is None:
        output_dir = runs.pop() if more and is_outputs_folder(Path(more[-1])) else "outputs"
    return to_frame(open_stored(runs, output_dir=output_dir, mlflow=mlflow, listener=listener))
