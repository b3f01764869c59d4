"""The launcher through which a sweeper has kernrig measure its trials. Hydra takes plugins only from this package."""

from collections.abc import Sequence
from typing import Any

from hydra.plugins.launcher import Launcher


class TrialLauncher(Launcher):
    """A launcher that hands each batch of trials whole to the task function, which gives the sweeper their results."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._measure = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Any:
        return self._measure(job_overrides, initial_job_idx)
