"""The files of a run's folder, from what a store has of it: its record if that is current, and else its series."""

import json
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from runner.mlflow import record
from runner.mlflow.ownership import LoggedRun
from runner.mlflow.schema import (
    AWAITS_RECORD_TAG,
    COMMIT_TAG,
    CONFIG_ARTIFACT,
    DEVICE_NAME_TAG,
    DIGEST_TAG,
    DIRTY_TAG,
    ORDER_TAG,
    RESULTS_ARTIFACT,
    RUN_TAG,
    SERIES_TAG,
    STATUS_TAG,
    SWEEP_TAG,
)
from runner.results.folder import LACKS_FILE, RESULTS_FILE, RUN_FILE, SWEEP_FILE
from runner.results.records import (
    DeviceInfo,
    Environment,
    Result,
    RunInfo,
    RunStatus,
    SweepInfo,
    as_lines,
    first_problem,
)

if TYPE_CHECKING:
    from runner.mlflow.client import Experiment

_MAX_CONFIG_LENGTH = 1 << 24
_NOT_SWEPT = ("host", "device", "kind", "x")
_LACKS_DELETED = "the series that were deleted in MLflow"
_LACKS_RECORD = (
    "samples, the verdicts of `ab`, candidates after the first 20, the description of the machine and the code, "
    "and any series that was not copied. `kernrig sync`, where the folder is, adds those"
)

Files = dict[str, str]
_Series = list[tuple[LoggedRun, list[Result]]]


def _results_of(experiment: "Experiment", run: LoggedRun) -> list[Result]:
    with experiment.downloaded(run.artifact_uri, RESULTS_ARTIFACT) as path:
        return _parsed(path.read_text(encoding="utf-8"))


def _parsed(lines: str) -> list[Result]:
    try:
        return [Result.model_validate_json(line) for line in lines.split("\n") if line]
    except ValidationError as error:
        raise ValueError(f"a result is damaged: {first_problem(error)}") from None


def _without_deleted(experiment: "Experiment", files: Files, folder_id: str, deleted: list[LoggedRun]) -> Files:
    """Take the results of deleted series out of a record's files."""
    gone = [(run.tags[RUN_TAG], _results_of(experiment, run)) for run in deleted if run.status != "RUNNING"]
    if not gone:
        return files
    kept = dict(files)
    for name in files:
        if name.endswith(RESULTS_FILE):
            job = name.removesuffix(RESULTS_FILE)
            run_id = f"{folder_id}/{job}".rstrip("/")
            results = _parsed(files[name])
            # A curve that is made of several jobs does not name them, so its results tell which they are.
            places = {one.case_key for owner, lost in gone for one in lost if owner == run_id or one in results}
            if places:
                kept[name] = as_lines([result for result in results if result.case_key not in places])
                kept[job + LACKS_FILE] = _LACKS_DELETED
    return kept


def _config_of(experiment: "Experiment", run: LoggedRun) -> dict[str, Any]:
    """Read a series' config. Its length is counted as it unfolds, since YAML's aliases can make a short file huge."""
    from ruamel.yaml import YAML

    with experiment.downloaded(run.artifact_uri, CONFIG_ARTIFACT) as path:
        text = path.read_bytes() if path.stat().st_size <= _MAX_CONFIG_LENGTH else b""
    config = next(YAML(typ="safe", pure=True).load_all(text), None)  # a curve of several jobs has one for each
    length = 0
    for piece in json.JSONEncoder().iterencode(config):
        if (length := length + len(piece)) > _MAX_CONFIG_LENGTH:
            break
    if not isinstance(config, dict) or length > _MAX_CONFIG_LENGTH:
        raise ValueError("its config.yaml is damaged or too long")
    return config


def _environment_of(series: _Series) -> Environment:
    tags = series[0][0].tags
    names = {(one.host, one.device): run.tags.get(DEVICE_NAME_TAG) for run, results in series for one in results[:1]}
    environment = Environment(
        versions={name.removeprefix("version."): value for name, value in tags.items() if name.startswith("version.")},
        devices=[DeviceInfo(host=host, device=device, name=name) for (host, device), name in names.items() if name],
    )
    if len(hosts := {host for host, _ in names}) == 1:
        environment["host"] = hosts.pop()
    if COMMIT_TAG in tags:
        environment |= Environment(git_commit=tags[COMMIT_TAG], git_dirty=tags.get(DIRTY_TAG) == "true")
    return environment


def _swept_of(jobs: dict[str, _Series]) -> dict[str, dict[str, str]]:
    """The params of each job that all its series share, and in which the jobs differ."""
    shared = {job: set.intersection(*(set(run.params.items()) for run, _ in series)) for job, series in jobs.items()}
    common = set.intersection(*shared.values()) - {("side", "A"), ("side", "B")}
    return {
        job: {name: value for name, value in sorted(own - common) if not _is_of_series(name, jobs[job])}
        for job, own in shared.items()
    }


def _is_of_series(param: str, series: _Series) -> bool:
    is_axis = any(param in result.axes for _, results in series for result in results)
    return is_axis or param in _NOT_SWEPT or param.startswith("method.")


def _status_of(active: list[LoggedRun], has_record: bool) -> RunStatus:
    """How a folder's runs have ended. One whose record is yet to come may still be going."""
    statuses = {run.status for run in active if run.status == "RUNNING" or run.tags.get(STATUS_TAG) != "skipped"}
    if has_record or "RUNNING" in statuses or any(AWAITS_RECORD_TAG in run.tags for run in active):
        return "running"
    if "KILLED" in statuses:
        return "interrupted"
    return "failed" if "FAILED" in statuses else "finished"


def _by_job(experiment: "Experiment", folder_id: str, active: list[LoggedRun]) -> dict[str, _Series]:
    """The whole series with their results, by the folder of their job, which is "" for a run that is no sweep."""
    whole = {(run.tags[SERIES_TAG], run.tags.get(DIGEST_TAG)): run for run in active if run.status != "RUNNING"}
    if len(whole) > len({series for series, _ in whole}):
        raise ValueError("one of its series is there twice, with different results")
    numbers = [int(run.job) for run in active if run.job]
    is_sweep = bool(numbers) or any(SWEEP_TAG in run.tags for run in active)
    jobs: dict[str, _Series] = defaultdict(list)
    for run in sorted(whole.values(), key=lambda run: (run.tags.get(ORDER_TAG, ""), run.tags[SERIES_TAG])):
        job = run.job
        if is_sweep and run.tags[RUN_TAG] == folder_id:  # a curve of several jobs stands as one more
            numbers.append(max(numbers, default=-1) + 1)
            job = str(numbers[-1])
        jobs[f"{job}/" if job else ""].append((run, _results_of(experiment, run)))
    return jobs


def _from_series(experiment: "Experiment", folder_id: str, active: list[LoggedRun], status: RunStatus) -> Files:
    jobs = _by_job(experiment, folder_id, active)
    if not jobs:
        begun = RunInfo(id=folder_id, status=status, started=active[0].start_ms / 1000)
        return {RUN_FILE: begun.model_dump_json(), LACKS_FILE: _LACKS_RECORD}
    swept = _swept_of(jobs)
    files = {}
    for job, series in jobs.items():
        first = series[0][0]
        info = RunInfo(
            id=f"{folder_id}/{job}".rstrip("/"),
            status=status,
            config=_config_of(experiment, first),
            environment=_environment_of(series),
            started=first.start_ms / 1000,
            swept={**swept[job]},
        )
        files[job + RUN_FILE] = info.model_dump_json()
        files[job + RESULTS_FILE] = as_lines([result for _, results in series for result in results])
        files[job + LACKS_FILE] = _LACKS_RECORD
    if "" not in jobs:
        is_paired = all(own.get("side") in ("A", "B") for own in swept.values())
        files[SWEEP_FILE] = SweepInfo(id=folder_id, paired=is_paired).model_dump_json()
    return files


def files_of(experiment: "Experiment", folder_id: str, series: list[LoggedRun]) -> Files:
    """The texts of a folder's files, by name. No run in `series` has been replaced, and at least one is active."""
    active = [run for run in series if run.is_active]
    stored = record.download(experiment, series)
    if stored is None or not {run.tags.get(DIGEST_TAG, "") for run in active} <= set(stored.digests):
        return _from_series(experiment, folder_id, active, _status_of(active, has_record=stored is not None))
    shown = {run.tags[SERIES_TAG] for run in active}
    deleted = [run for run in series if run.tags[SERIES_TAG] not in shown]
    return _without_deleted(experiment, stored.files, folder_id, deleted)
