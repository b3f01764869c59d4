"""What is needed of an MLflow experiment, by whichever way it is reached."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from runner.mlflow.entry import Metrics

OWN_ARTIFACTS_TAG = "kernrig.artifacts"  # marks the experiments whose files we placed, and so may look for


@dataclass(frozen=True)
class Copy:
    """An MLflow run that holds a series."""

    id: str
    status: str
    start_ms: int
    artifact_uri: str
    is_active: bool
    tags: dict[str, str]
    params: dict[str, str]

    @property
    def folder(self) -> Path | None:
        """Where its artifacts are, if they are plain files."""
        location = urlsplit(self.artifact_uri)
        return Path(unquote(location.path)) if location.scheme == "file" else None

    @property
    def is_whole(self) -> bool:
        lost = self.folder is not None and not (self.folder / "results.jsonl").is_file()
        return self.status != "RUNNING" and not lost


Amendment = tuple[Copy, dict[str, str], Metrics]  # with the tags to set and the metrics to add
