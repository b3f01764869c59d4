"""What `sync` and `ui` share: which store a stored run belongs in."""

from pathlib import Path

from runner.cli.arguments import is_override, store_arguments
from runner.config.schema import Mlflow
from runner.errors import ConfigError
from runner.results.folder import SWEEP_FILE, Run, output_dir_of
from runner.results.writer import in_use
from runner.tracking.address import settings_of


class Stores:
    def __init__(self, words: list[str]) -> None:
        self.references, self.output_dir, self.settings = store_arguments(words)
        self._output_dir_given = any(is_override(word) and word.lstrip("+").startswith("output_dir=") for word in words)
        if not self.settings.enabled:
            raise ConfigError("this command works on MLflow, so it cannot take mlflow.enabled=false")

    def of(self, run: Run) -> tuple[Mlflow, Path]:
        """The run's own store and outputs folder, but for what the arguments say."""
        return settings_of(run, self.settings), self.output_dir if self._output_dir_given else output_dir_of(run.path)


def is_going(run: Run) -> bool:
    return in_use(run.path) or ((run.path.parent / SWEEP_FILE).is_file() and in_use(run.path.parent))
