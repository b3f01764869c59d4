"""Where the copy goes: which store, and which experiment in it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from runner.config.schema import Mlflow
from runner.errors import ConfigError
from runner.redaction import REDACTED, redact_text
from runner.results.folder import Run

DATABASE_FILE = "mlflow.db"
ARTIFACTS_FOLDER = "mlartifacts"
_DEFAULT_EXPERIMENT = "kernrig"
_STORED_KEYS = ("uri", "experiment")
_SQLITE = "sqlite:///"
_CREDENTIALS = re.compile(r"(?:(?<=://)|^(?!.*://))(?!/).*@", re.DOTALL)


def _bare(uri: str) -> str:
    """A URI without its credentials and its query."""
    return _CREDENTIALS.sub("", uri).partition("?")[0].rstrip("/")


@dataclass(frozen=True)
class Address:
    """A store, and an experiment in it."""

    uri: str | None  # None for the embedded store. It may hold a password.
    experiment: str | None  # None where only its id is given
    output_dir: Path
    experiment_id: str | None = None

    @property
    def database(self) -> Path | None:
        """The store's file, if it is SQLite."""
        if self.uri is None:
            return self.output_dir / DATABASE_FILE
        if self.uri.startswith(_SQLITE):
            return Path(unquote(self.uri.removeprefix(_SQLITE).partition("?")[0])).absolute()
        return None

    @property
    def is_sql(self) -> bool:
        """Whether the store is a database, and not a service."""
        return self.uri is None or bool(re.match(r"(sqlite|postgresql|mysql|mssql)[+:]", self.uri))

    @property
    def folder(self) -> Path:
        """The folder for the files that go with the store."""
        return self.database.parent if self.database else self.output_dir

    @property
    def artifacts(self) -> Path | None:
        """The folder of a database's artifacts, since it keeps no files itself. A server has a place of its own."""
        return self.folder / ARTIFACTS_FOLDER if self.is_sql else None

    @property
    def server(self) -> str | None:
        """The URL of an HTTP server's own UI, without credentials."""
        if self.uri is None or not re.match(r"https?://", self.uri):
            return None
        return _bare(self.uri)

    def redact(self, text: str) -> str:
        """Remove secrets from a text. Libraries also quote the password on its own, outside the URI."""
        text = redact_text(text)
        if credentials := _CREDENTIALS.search(self.uri or ""):
            user, colon, password = credentials[0].removesuffix("@").partition(":")
            secret = password if colon else user
            for part in {secret, unquote(secret), *re.split(r"[/?#@]", secret)} - {""}:
                text = re.sub(rf"(?<![\w.]){re.escape(part)}(?!\w)", REDACTED, text)
        return text

    def __str__(self) -> str:
        if not self.uri:
            return str(self.database)
        return self.server or self.redact(self.uri)


def resolve(settings: Mlflow, output_dir: Path) -> Address:
    """Choose the store and the experiment: by the settings, then by MLflow's variables, and then by default."""
    uri = settings.uri or os.environ.get("MLFLOW_TRACKING_URI") or None
    experiment_id = None if settings.experiment else os.environ.get("MLFLOW_EXPERIMENT_ID") or None
    name = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or None
    if name is None and experiment_id is None:
        name = _DEFAULT_EXPERIMENT
    if name and not name.startswith("/") and re.match(r"databricks(-uc)?(://|$)", uri or ""):
        name = f"/Shared/{name}"  # Databricks knows an experiment only by its path in the workspace
    return Address(uri, name, output_dir.expanduser().resolve(), experiment_id)


def _with_credentials(run: Run, redacted_uri: str) -> str:
    """The URI to use for a stored one, whose credentials have to come from the environment."""
    offered = os.environ.get("MLFLOW_TRACKING_URI", "")
    if _bare(offered) == _bare(redacted_uri):
        return offered
    anonymous = _CREDENTIALS.sub("", redacted_uri)
    if REDACTED not in anonymous and {"MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"} & os.environ.keys():
        return anonymous
    raise ConfigError(
        f"{run.id} was logged to {redacted_uri}, whose credentials are not stored. "
        "Give the whole URI again, as mlflow.uri= or in MLFLOW_TRACKING_URI"
    )


def settings_of(run: Run, given: Mlflow) -> Mlflow:
    """The settings that a stored run was made with, under those that are given now."""
    stored = run.info.config.get("mlflow") or {}
    chosen = {key: getattr(given, key) if key in given.model_fields_set else stored.get(key) for key in _STORED_KEYS}
    if chosen["uri"] and REDACTED in chosen["uri"]:
        chosen["uri"] = _with_credentials(run, chosen["uri"])
    return Mlflow.model_validate(chosen)


def quiet_environment() -> dict[str, str]:
    """The environment of MLflow's processes, in which they call no other host unless the user asks for that."""
    defaults = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_DISABLE_AGENT_HINT": "1",
    }
    return defaults | dict(os.environ)
