"""A run whose results another tool measured."""

from collections.abc import Sequence
from pathlib import Path

from runner.config.schema import Mlflow
from runner.errors import ConfigError
from runner.importers.imported import Imported
from runner.redaction import redact_variables
from runner.runs.session import Command, Session


class ImportCommand(Command):
    is_resumable = False

    def __init__(
        self,
        imported: Imported,
        labels: dict[str, dict[str, str]],
        mlflow: Mlflow,
        output_dir: Path,
        words: Sequence[str],
    ) -> None:
        self._imported, self._labels = imported, labels
        recorded, given = imported.environment["variables"], redact_variables(labels.get("env", {}))
        for name in recorded.keys() & given.keys():
            if recorded[name].lower() != given[name].lower():
                raise ConfigError(f"env.{name} is {given[name]}, but the log has {recorded[name]}")
        self._environment = imported.environment | {"variables": {**recorded, **given}}
        self.mlflow, self.output_dir, self.words = mlflow, output_dir, words

    def plan(self, session: Session) -> None:
        for text in self._imported.notices:
            session.listener.notice(f"note: {text}")

    def create_runs(self, session: Session) -> None:
        config = {**self._labels, **({"mlflow": self.mlflow.model_dump()} if self.mlflow.model_fields_set else {})}
        self._writer = session.create_run(0, config=config, environment=self._environment)

    def measure(self, session: Session) -> None:
        for result in self._imported.results:
            self._writer.append(result)
        self._writer.update(status="failed" if any(each.failed for each in self._imported.results) else "finished")
        session.publisher.complete(self._writer.snapshot())
