"""Having a worker check, time and capture the one case of a request. Nothing is stored."""

import os
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

from runner.config.job import Job
from runner.config.request import Request
from runner.config.sweep import Jobs
from runner.errors import ConfigError, KernrigError
from runner.launch.multinode.detect import detect_launch
from runner.launch.runtime import scratch_folder
from runner.launch.worker_pool import SourceTracker, WorkerPool
from runner.plan.case import Case
from runner.results.captured import ARCHIVE, INDEX, Capture
from runner.results.writer import RunWriter
from runner.runs.finished import Listener
from runner.runs.hosts import open_hosts
from runner.runs.preflight import check_jobs, plan_jobs
from runner.units import abridged


class CaseFailed(KernrigError):
    """The case that was to be captured did not run, or gave a wrong answer."""

    exit_code = 1


class CapturedCase(NamedTuple):
    """A case with what its call did."""

    job: Job
    case: Case
    capture: Capture
    files: dict[str, bytes]  # the saved tensors and pickles, by the names that `capture` has for them


def _only_job(request: Request) -> Job:
    sweep = Jobs(request)
    if sweep.multirun or request.revision or detect_launch(os.environ):
        raise ConfigError("capture takes one case of the working tree on this host: no sweep, revision or launcher")
    (job,) = sweep.expand()
    if job.config.profile.active:
        raise ConfigError("capture cannot run in profile mode. Profile the config that it writes")
    return job


def _only_case(cases: Sequence[Case]) -> Case:
    first = cases[0]
    if len(cases) > 1:
        alike = [case for case in cases if case.bench == first.bench]
        words = [f"bench={first.bench}"] if len(alike) < len(cases) else []
        for name, label in first.labels.items():
            words += [f"{name}={label}"] if any(case.labels.get(name) != label for case in alike) else []
        words += [f"device={first.device}"] if any(case.device != first.device for case in alike) else []
        raise ConfigError(
            f"capture takes one case, and there are {len(cases):,}: {abridged([case.name for case in cases], 3)}. "
            f"Choose one, as with {' '.join(words) or 'the values of its axes'}"
        )
    if not hasattr(first.benchmark, "module"):
        raise ConfigError(f"capture needs a `python` benchmark, and {first.bench} is a `{first.benchmark.kind}` one")
    if first.benchmark.measure.duration_s:
        raise ConfigError("capture cannot make a soak. Pass measure.duration=null")
    if first.skip:
        raise CaseFailed(f"{first.name} cannot run here: {first.skip}")
    return first


def capture_case(request: Request, classes: Sequence[str], listener: Listener) -> CapturedCase:
    """Capture a request's one case, with the modules of these classes taken whole."""
    job = _only_job(request)
    check_jobs([job])
    with open_hosts([job.config]) as hosts, scratch_folder("kernrig-") as folder:
        try:
            case = _only_case(plan_jobs(hosts.fleet, [job], listener)[0])
            listener.expect(1)
            listener.begin(case.name, new_series=True)
            tracker = SourceTracker(RunWriter.create(folder, "capture"), {})
            with WorkerPool(hosts.fleet, job.config, folder, tracker) as pool:
                result = pool.measure(case, 0, later_passes=["capture"], classes=tuple(classes)).result
        finally:
            listener.idle()
        if result.status not in ("ok", "missed"):
            raise CaseFailed(f"{case.name} was not captured. Its status is {result.status}: {result.reason}")
        with zipfile.ZipFile(next(folder.glob(f"*/*{ARCHIVE}"))) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
    return CapturedCase(job, case, Capture.model_validate_json(files.pop(INDEX)), files)
