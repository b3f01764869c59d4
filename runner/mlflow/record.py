"""The record: one file in a store, from which another machine can lay out the folder of a run or a sweep.

It is an artifact of one of the folder's series, named by its hash. A tag is set once the upload is whole.
"""

import gzip
import hashlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

from pydantic import Field, ValidationError

from runner.mlflow import ownership
from runner.mlflow.ownership import LoggedRun
from runner.mlflow.schema import DIGEST_TAG, RECORD_FOLDER, RECORD_TAG
from runner.redaction import redact
from runner.results.folder import (
    BISECTION_FILE,
    RESULTS_FILE,
    RUN_FILE,
    SWEEP_FILE,
    VERDICTS_FILE,
    open_runs,
    open_sweep,
)
from runner.results.records import Record, as_lines, first_problem
from runner.units import format_size

if TYPE_CHECKING:
    from runner.mlflow.client import Experiment

MAX_FILE_BYTES: Final = 1 << 30  # of a download, and of what it unpacks to
_MAX_SAMPLES_BYTES = 1 << 27
_MAX_FILES = 200_000
_SAMPLES = r"samples/[A-Za-z0-9_=-]{1,200}\.json"
_FILE_NAME = rf"^(([0-9]{{1,9}}/)?(run\.json|results\.jsonl|{_SAMPLES})|(sweep|verdicts|bisection)\.json)$"
_TAG_VALUE = re.compile(r"([0-9]{1,9}) ([0-9a-f]{64})")  # which of the folder's records it is, and its hash


class FolderRecord(Record):
    """The contents of a record. No name that it accepts can lead out of the folder."""

    digests: list[str]  # of the series that the store had when it was written
    files: Annotated[dict[Annotated[str, Field(pattern=_FILE_NAME)], str], Field(max_length=_MAX_FILES)]


def _files_of(folder: Path) -> dict[str, str]:
    """The texts that reports and verdicts are made from. Reading them as records has taken their secrets out."""
    files = {}
    if sweep := open_sweep(folder):
        files[SWEEP_FILE] = sweep.model_dump_json()
    samples: dict[str, Path] = {}
    for run in open_runs(folder):
        job = f"{run.path.name}/" if sweep else ""
        files[job + RUN_FILE] = run.info.model_dump_json()
        files[job + RESULTS_FILE] = as_lines(run.results)
        for name, answer in ((VERDICTS_FILE, run.verdicts), (BISECTION_FILE, run.bisection)):
            if answer is not None and name not in files:
                files[name] = json.dumps(redact(json.loads((folder / name).read_bytes())))
        names = [name for result in run.results if re.fullmatch(_SAMPLES, name := result.samples_file or "")]
        samples |= {job + name: path for name in names if (path := run.file(name))}
    fits = len(files) + len(samples) <= _MAX_FILES
    if fits and sum(path.stat().st_size for path in samples.values()) <= _MAX_SAMPLES_BYTES:
        files |= {name: path.read_text(encoding="utf-8", errors="replace") for name, path in samples.items()}
    return files


def latest_record(series: Collection[LoggedRun]) -> tuple[int, str, LoggedRun] | None:
    """The number and the hash of a folder's last record, and the series that has it."""
    matches = [(_TAG_VALUE.fullmatch(run.tags.get(RECORD_TAG, "")), run) for run in series]
    return max(((int(match[1]), match[2], run) for match, run in matches if match), key=lambda r: r[:2], default=None)


def _artifact(digest: str) -> str:
    return f"{RECORD_FOLDER}/{digest}.json.gz"


def upload(experiment: "Experiment", folder: Path) -> None:
    """Give the store a folder's record, unless it has that, or has no series to attach it to."""
    folder_id = (open_sweep(folder) or open_runs(folder)[0].info).id
    series = ownership.not_replaced(experiment.runs_of_folder(folder_id))
    carrier = next((run for run in series if run.is_active), None)
    if carrier is None:
        return
    digests = sorted({run.tags.get(DIGEST_TAG, "") for run in series})
    text = FolderRecord(digests=digests, files=_files_of(folder)).model_dump_json().encode()
    digest = hashlib.sha256(text).hexdigest()
    number, stored_digest, holder = latest_record(series) or (0, None, carrier)
    if digest != stored_digest or not experiment.has_file(holder, _artifact(digest)):
        experiment.attach(carrier, _artifact(digest), gzip.compress(text, compresslevel=1))
        experiment.amend(carrier, {RECORD_TAG: f"{number + 1} {digest}"}, [])


def download(experiment: "Experiment", series: Collection[LoggedRun]) -> FolderRecord | None:
    """Read the last record of a folder, if it has one. Raises ValueError for one that is not sound."""
    if not (latest := latest_record(series)):
        return None
    _, digest, carrier = latest
    with experiment.downloaded(carrier.artifact_uri, _artifact(digest)) as path, gzip.open(path) as file:
        text = file.read(MAX_FILE_BYTES + 1)
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"its record is over {format_size(MAX_FILE_BYTES)}")
    if hashlib.sha256(text).hexdigest() != digest:
        raise ValueError("its record has been changed")
    try:
        return FolderRecord.model_validate_json(text)
    except ValidationError as error:
        raise ValueError(f"its record is damaged: {first_problem(error, depth=1)}") from None
